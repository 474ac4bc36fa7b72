//! Reads pip's requirements, just far enough to separate *what* is required from *where* it is downloaded.
//!
//! What is required goes into the lock file `store.lock`, where it is the key under which the chosen files
//! are recorded. Index options and URLs may hold credentials, so they stay in memory, and no error message
//! quotes a line.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use store_core::{Context, Error, ErrorCategory, Result, files};

use super::distribution::is_distribution_name;

/// The long names of pip's options that say where to find packages.
const INDEX_OPTIONS: [&str; 5] =
    ["--index-url", "--extra-index-url", "--no-index", "--find-links", "--trusted-host"];
/// pip's short options, each with its long name.
const SHORT_OPTIONS: [(&str, &str); 5] = [
    ("-i", "--index-url"),
    ("-f", "--find-links"),
    ("-r", "--requirement"),
    ("-c", "--constraint"),
    ("-e", "--editable"),
];
/// How many files may be read through `-r` and `-c`. This stops a file that includes itself.
const MAX_FILES: usize = 256;

/// The contents of a requirements file for pip, and of the files that it includes.
#[derive(Clone, Default)]
pub struct Requirements {
    /// The top-level file, or `None` if the requirements were given as a list of lines.
    file: Option<PathBuf>,
    /// The requirements and constraints as the lock file has them, with each URL cut down to its file name.
    lock_lines: BTreeSet<String>,
    /// The lines that have one of the [`INDEX_OPTIONS`]. They may hold credentials.
    index_options: Vec<String>,
    /// All other lines to pass to pip. They may hold credentials too.
    lines: Vec<String>,
    files_read: usize,
}

/// Describes the text that is being parsed.
#[derive(Clone, Copy)]
struct TextOrigin<'a> {
    /// What comes before the line number in an error message.
    error_prefix: &'a str,
    /// The directory from which the relative paths in options start.
    directory: &'a Path,
    /// Whether the text is a constraints file, whose lines limit versions but install nothing.
    is_constraints: bool,
}

impl Requirements {
    /// Reads a requirements file, and the files that it includes.
    pub fn read(file: &Path) -> Result<Self> {
        let mut requirements = Self { file: Some(file.to_owned()), ..Self::default() };
        requirements.add_file(file, false)?;
        Ok(requirements)
    }

    /// Parses requirements that were given as a list of lines.
    pub fn from_lines(lines: &[&str]) -> Result<Self> {
        let mut requirements = Self::default();
        let origin =
            TextOrigin { error_prefix: "", directory: Path::new("/"), is_constraints: false };
        requirements
            .add_text(&lines.join("\n"), origin)
            .map_err(|error| error.during("requirements"))?;
        Ok(requirements)
    }

    /// Returns the sorted lines that identify these requirements in the lock file.
    pub(super) fn lock_lines(&self) -> Vec<String> {
        self.lock_lines.iter().cloned().collect()
    }

    /// Returns what to call these requirements in a message.
    pub(super) fn describe(&self) -> String {
        match self.file().and_then(Path::file_name) {
            Some(name) => format!("what is in {}", name.display()),
            None => "what pythonEnv requires".into(),
        }
    }

    pub(super) fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// Returns the directory in which pip runs, and from which the relative paths of wheels start.
    pub(super) fn directory(&self) -> &Path {
        self.file().and_then(Path::parent).unwrap_or(Path::new("/"))
    }

    /// Returns the lines that say where to find packages.
    pub(super) fn index_options(&self) -> String {
        self.index_options.join("\n")
    }

    /// Returns the text of a requirements file that is equivalent to these requirements.
    pub(super) fn text(&self) -> String {
        format!("{}\n{}\n", self.index_options(), self.lines.join("\n"))
    }

    /// Returns the path or URL of the file `file_name`, if a line names that file directly.
    pub(super) fn location_of(&self, file_name: &str) -> Option<&str> {
        let words = self.lines.iter().flat_map(|line| line.split_whitespace());
        words.map(|word| word.trim_end_matches(';')).find(|word| file_name_of(word) == file_name)
    }

    fn add_file(&mut self, file: &Path, is_constraints: bool) -> Result<()> {
        self.files_read += 1;
        if self.files_read > MAX_FILES {
            return Err(Error::input(format!(
                "{} includes itself, or too many others",
                file.display()
            )));
        }
        let bytes = std::fs::read(file)
            .path_context("read", file)
            .map_err(|error| error.with_category(ErrorCategory::Input))?;
        let error_prefix = &format!("{}:", file.display());
        let origin =
            TextOrigin { error_prefix, directory: file.parent().unwrap_or(file), is_constraints };
        self.add_text(&decode(&bytes), origin)
    }

    /// Joins continued lines, removes comments, and adds each remaining line.
    fn add_text(&mut self, text: &str, origin: TextOrigin<'_>) -> Result<()> {
        let mut joined = String::new();
        // The extra empty line ends a last line that has a trailing backslash.
        for (line_number, line) in (1..).zip(text.lines().chain([""])) {
            let is_comment = line.trim_start().starts_with('#');
            if !is_comment {
                if let Some(continued) = line.strip_suffix('\\') {
                    joined += continued;
                    continue;
                }
                joined += line;
            }
            let words: Vec<_> =
                joined.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
            if !words.is_empty() {
                self.add_line(words.join(" "), line_number, origin)?;
            }
            joined.clear();
        }
        Ok(())
    }

    /// Adds one logical line, whose words are separated by single spaces.
    fn add_line(&mut self, line: String, line_number: usize, origin: TextOrigin<'_>) -> Result<()> {
        let line_error = |problem: &str| {
            Error::input(format!("{}{line_number}: {problem}", origin.error_prefix))
        };
        match parse_option(&line) {
            // A relative directory is made absolute, because the line may be from an included file.
            Some(("--find-links", value))
                if !value.contains(['"', '\'']) && origin.directory.join(value).exists() =>
            {
                self.index_options
                    .push(format!("--find-links '{}'", origin.directory.join(value).display()));
            }
            Some((name, _)) if INDEX_OPTIONS.contains(&name) => self.index_options.push(line),
            Some((name @ ("--requirement" | "--constraint"), value)) => {
                if value.contains("://") {
                    return Err(line_error("requirements at a URL cannot be pinned")
                        .hint("keep a copy beside this file"));
                }
                let file = origin.directory.join(value.trim_matches(['"', '\'']));
                let is_constraints = name == "--constraint";
                if is_constraints {
                    self.lines.push(format!("--constraint '{}'", file.display()));
                }
                self.add_file(&file, is_constraints)?;
            }
            _ if names_source_tree(&line) => {
                return Err(line_error("a directory or a repository cannot be pinned by its hash")
                    .hint("make a wheel with `pip wheel` and name that file, or build the project with pkgs.mkDerivation"));
            }
            _ => {
                self.lock_lines.insert(self.lock_line(&line, origin.is_constraints));
                if !origin.is_constraints {
                    self.lines.push(line);
                }
            }
        }
        Ok(())
    }

    /// Returns the form that a requirement or a constraint has in the lock file.
    fn lock_line(&self, line: &str, is_constraint: bool) -> String {
        let mut words = Vec::new();
        if is_constraint {
            words.push("--constraint".to_owned());
        }
        for word in line.split(' ') {
            words.push(if word.contains("://") { file_name_of(word) } else { word.to_owned() });
        }
        // A local wheel can be rebuilt under the same name, so a hash of its contents is appended.
        for word in line.split(' ').filter(|word| is_distribution_name(&file_name_of(word))) {
            let path = word.trim_start_matches("file://").split(['[', ';']).next().unwrap_or(word);
            if let Ok(digest) = files::digest(&self.directory().join(path)) {
                words.push(format!("# {:.16}", digest.to_string()));
            }
        }
        words.join(" ")
    }
}

/// If `line` starts with an option, returns the option's long name and its value.
fn parse_option(line: &str) -> Option<(&str, &str)> {
    for (short_name, long_name) in SHORT_OPTIONS {
        if let Some(value) = line.strip_prefix(short_name) {
            return Some((long_name, value.trim()));
        }
    }
    if !line.starts_with("--") {
        return None;
    }
    let (name, value) = line.split_once([' ', '=']).unwrap_or((line, ""));
    Some((name, value.trim()))
}

/// Whether `line` requires a directory or a version control repository, instead of a file or a name.
fn names_source_tree(line: &str) -> bool {
    if matches!(parse_option(line), Some(("--editable", _))) {
        return true;
    }
    let before_markers = line.split(';').next().unwrap_or(line);
    let is_location = |word: &&str| word.contains("://") || word.starts_with(['.', '/']);
    let location = before_markers.split_whitespace().find(is_location);
    location.is_some_and(|location| !is_distribution_name(&file_name_of(location)))
}

/// Returns the last component of a path or URL, without a query, extras or environment markers.
fn file_name_of(location: &str) -> String {
    let path = location.split(['#', '?']).next().unwrap_or(location);
    let last_component = path.rsplit(['/', '@']).next().unwrap_or(path);
    let name = last_component.split(['[', ';']).next().unwrap_or("");
    percent_decode_str(name).decode_utf8_lossy().into_owned()
}

/// Decodes a file according to its byte order mark. PowerShell saves the output of `pip freeze` as UTF-16.
fn decode(bytes: &[u8]) -> String {
    let decode_utf16 = |rest: &[u8], code_unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(rest.as_chunks().0.iter().copied().map(code_unit)))
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lines_for_the_lock_file_have_no_urls() {
        let text = "# note \\\r\n-ihttp://u:secret@host/simple\r\n--extra-index-url=http://secret@host\r\n\r\n\
            b  >= 1 # why\r\na==1 \\\r\n  --hash=sha256:00\r\nc @ http://u:secret@host/x/c-1%2Bx-py3-none-any.whl?secret#a ; os_name == 'posix'";
        let utf16 = [0xff, 0xfe].into_iter().chain(text.encode_utf16().flat_map(u16::to_le_bytes));
        let requirements = Requirements::from_lines(&[&decode(&Vec::from_iter(utf16))]).unwrap();
        let expected =
            ["a==1 --hash=sha256:00", "b >= 1", "c @ c-1+x-py3-none-any.whl ; os_name == 'posix'"];
        assert_eq!(requirements.lock_lines(), expected);
        assert_eq!(requirements.index_options().lines().count(), 2);
        assert!(
            requirements
                .location_of("c-1+x-py3-none-any.whl")
                .unwrap()
                .starts_with("http://u:secret@")
        );
    }

    #[test]
    fn a_local_wheel_is_identified_by_its_contents() {
        let directory = tempfile::tempdir().unwrap();
        let wheel = directory.path().join("a-1-py3-none-any.whl");
        let [first, second] = ["1", "2"].map(|bytes| {
            std::fs::write(&wheel, bytes).unwrap();
            Requirements::from_lines(&[wheel.to_str().unwrap()]).unwrap().lock_lines()
        });
        assert_ne!(first, second);
    }

    #[test]
    fn a_requirement_that_cannot_be_hashed_is_refused() {
        for line in [
            ".",
            "-e .",
            "../lib",
            "x @ git+https://secret@host/x.git@main",
            "-r http://host/more.txt",
        ] {
            let error = Requirements::from_lines(&["a", line]).err().expect(line).message;
            assert!(error.starts_with("requirements: 2: ") && !error.contains("secret"), "{error}");
        }
    }
}
