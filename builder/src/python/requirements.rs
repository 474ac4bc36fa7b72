//! Reads pip's requirements, as far as it takes to tell what is wanted from where it is to be had.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use store_core::{Context, Error, ErrorCategory, Result, files};

/// The options that say where packages are, each in its long form.
const SOURCES: [&str; 5] =
    ["--index-url", "--extra-index-url", "--no-index", "--find-links", "--trusted-host"];
const SHORT: [(&str, &str); 5] = [
    ("-i", "--index-url"),
    ("-f", "--find-links"),
    ("-r", "--requirement"),
    ("-c", "--constraint"),
    ("-e", "--editable"),
];
const MOST_FILES: usize = 256;

#[derive(Clone, Default)]
pub struct Requirements {
    /// `None` if they were given as lines.
    file: Option<PathBuf>,
    /// As the lock has them.
    wanted: BTreeSet<String>,
    /// These and the next may hold credentials.
    sources: Vec<String>,
    /// Each line that is no source, as it is written.
    lines: Vec<String>,
    files_read: usize,
}

impl Requirements {
    pub fn read(file: &Path) -> Result<Self> {
        let mut requirements = Self { file: Some(file.to_owned()), ..Self::default() };
        requirements.add_file(file, false).map(|()| requirements)
    }

    pub fn of_lines(lines: &[&str]) -> Result<Self> {
        let mut requirements = Self::default();
        requirements
            .add_text(&lines.join("\n"), Path::new("/"), false)
            .map_err(|it| it.during("requirements"))?;
        Ok(requirements)
    }

    pub(super) fn wanted(&self) -> Vec<String> {
        self.wanted.iter().cloned().collect()
    }

    pub(super) fn describe(&self) -> String {
        let name = self.file.as_deref().and_then(Path::file_name);
        name.map_or("what pythonEnv requires".into(), |name| {
            format!("what is in {}", name.display())
        })
    }

    pub(super) fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// From where relative paths start.
    pub(super) fn folder(&self) -> &Path {
        self.file().and_then(Path::parent).unwrap_or(Path::new("/"))
    }

    pub(super) fn sources(&self) -> String {
        self.sources.join("\n")
    }

    pub(super) fn text(&self) -> String {
        format!("{}\n{}\n", self.sources(), self.lines.join("\n"))
    }

    /// The path or the URL that a line gives for a file.
    pub(super) fn naming(&self, file: &str) -> Option<&str> {
        let words = self.lines.iter().flat_map(|line| line.split_whitespace());
        words.map(|word| word.trim_end_matches(';')).find(|word| last_name(word) == file)
    }

    fn add_file(&mut self, file: &Path, constrains: bool) -> Result<()> {
        self.files_read += 1;
        if self.files_read > MOST_FILES {
            return Err(Error::input(format!(
                "{} includes itself, or too many others",
                file.display()
            )));
        }
        let bytes = std::fs::read(file)
            .path_context("read", file)
            .map_err(|it| it.with_category(ErrorCategory::Input))?;
        self.add_text(&decode(&bytes), file.parent().unwrap_or(file), constrains).map_err(|error| {
            match error.message.starts_with(|first: char| first.is_ascii_digit()) {
                true => Error { message: format!("{}:{}", file.display(), error.message), ..error },
                false => error,
            }
        })
    }

    /// No error quotes a line.
    fn add_text(&mut self, text: &str, folder: &Path, constrains: bool) -> Result<()> {
        let mut pending = String::new();
        for (number, line) in (1..).zip(text.lines().chain([""])) {
            if let Some(start) =
                line.strip_suffix('\\').filter(|it| !it.trim_start().starts_with('#'))
            {
                pending += start;
                continue;
            }
            let whole = std::mem::take(&mut pending)
                + if line.trim_start().starts_with('#') { "" } else { line };
            let words: Vec<_> =
                whole.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
            let (line, refuse) =
                (words.join(" "), |why: &str| Error::input(format!("{number}: {why}")));
            match option(&line) {
                _ if line.is_empty() => {}
                Some((name, _)) if SOURCES.contains(&name) => {
                    self.sources.push(match option(&line) {
                        Some(("--find-links", value))
                            if !value.contains(['"', '\'']) && folder.join(value).exists() =>
                        {
                            format!("--find-links '{}'", folder.join(value).display())
                        }
                        _ => line,
                    })
                }
                Some(("--requirement" | "--constraint", value)) if value.contains("://") => {
                    return Err(refuse("requirements at a URL cannot be pinned")
                        .hint("keep a copy beside this file"));
                }
                Some((name @ ("--requirement" | "--constraint"), value)) => {
                    let (file, constrains) =
                        (folder.join(value.trim_matches(['"', '\''])), name == "--constraint");
                    self.lines.extend(constrains.then(|| format!("{name} '{}'", file.display())));
                    self.add_file(&file, constrains)?;
                }
                _ if is_project(&line) => {
                    return Err(refuse("a folder or a repository cannot be pinned by its hash")
                        .hint("name a wheel of it, which `pip wheel` makes, or build it with pkgs.mkDerivation"));
                }
                _ => {
                    let plain = words
                        .iter()
                        .map(|it| if it.contains("://") { last_name(it) } else { it.to_string() });
                    let start = constrains.then(|| "--constraint".to_owned());
                    // A wheel of the user's own is rebuilt under the same name.
                    let own = words.iter().filter(|word| super::is_python_file(&last_name(word)));
                    let own = own.map(|word| {
                        word.trim_start_matches("file://").split(['[', ';']).next().unwrap_or(word)
                    });
                    let own = own
                        .flat_map(|path| files::digest(&self.folder().join(path)))
                        .map(|it| format!("# {:.16}", it.to_string()));
                    let wanted =
                        Vec::from_iter(start.into_iter().chain(plain).chain(own)).join(" ");
                    self.wanted.insert(wanted);
                    self.lines.extend((!constrains).then_some(line));
                }
            }
        }
        Ok(())
    }
}

/// The long name of the option that a line starts with, and its value.
fn option(line: &str) -> Option<(&str, &str)> {
    let short = SHORT.iter().find_map(|(short, long)| Some((*long, line.strip_prefix(short)?)));
    let long = || line.starts_with("--").then(|| line.split_once([' ', '=']).unwrap_or((line, "")));
    short.or_else(long).map(|(name, value)| (name, value.trim()))
}

fn is_project(line: &str) -> bool {
    let is_place = |word: &str| word.contains("://") || word.starts_with(['.', '/']);
    let place =
        line.split(';').next().unwrap_or(line).split_whitespace().find(|word| is_place(word));
    matches!(option(line), Some(("--editable", _)))
        || place.is_some_and(|it| !super::is_python_file(&last_name(it)))
}

/// Of a path or a URL, without any extras.
fn last_name(word: &str) -> String {
    let path = word.split(['#', '?']).next().unwrap_or(word);
    let name =
        path.rsplit(['/', '@']).next().unwrap_or(path).split(['[', ';']).next().unwrap_or("");
    percent_decode_str(name).decode_utf8_lossy().into_owned()
}

/// PowerShell saves what `pip freeze` prints as UTF-16.
fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(rest.as_chunks().0.iter().copied().map(unit)))
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_wanted_says_nothing_of_where_it_is() {
        let text = "# note \\\r\n-ihttp://u:secret@host/simple\r\n--extra-index-url=http://secret@host\r\n\r\n\
            b  >= 1 # why\r\na==1 \\\r\n  --hash=sha256:00\r\nc @ http://u:secret@host/x/c-1%2Bx-py3-none-any.whl?secret#a ; os_name == 'posix'";
        let wide = [0xff, 0xfe].into_iter().chain(text.encode_utf16().flat_map(u16::to_le_bytes));
        let requirements = Requirements::of_lines(&[&decode(&Vec::from_iter(wide))]).unwrap();
        let expected =
            ["a==1 --hash=sha256:00", "b >= 1", "c @ c-1+x-py3-none-any.whl ; os_name == 'posix'"];
        assert_eq!(requirements.wanted(), expected);
        assert_eq!(requirements.sources().lines().count(), 2);
        assert!(
            requirements.naming("c-1+x-py3-none-any.whl").unwrap().starts_with("http://u:secret@")
        );
    }

    #[test]
    fn a_wheel_of_ones_own_is_wanted_by_its_bytes() {
        let folder = tempfile::tempdir().unwrap();
        let wheel = folder.path().join("a-1-py3-none-any.whl");
        let [first, second] = ["1", "2"].map(|bytes| {
            std::fs::write(&wheel, bytes).unwrap();
            Requirements::of_lines(&[wheel.to_str().unwrap()]).unwrap().wanted()
        });
        assert_ne!(first, second);
    }

    #[test]
    fn what_has_no_hash_is_refused() {
        for line in [
            ".",
            "-e .",
            "../lib",
            "x @ git+https://secret@host/x.git@main",
            "-r http://host/more.txt",
        ] {
            let error = Requirements::of_lines(&["a", line]).err().expect(line).message;
            assert!(error.starts_with("requirements: 2: ") && !error.contains("secret"), "{error}");
        }
    }
}
