//! Validates the files and environment variables that the user gives to `store run`, and decides where
//! each input and output is in the sandbox's work directory.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use store_core::{Context, Error, ErrorCategory, Result};

use crate::request::RunRequest;

/// A program below one of these directories is looked for in the machine or the image, and never on the host.
const SYSTEM_DIRECTORIES: [&str; 8] = [
    "/bin",
    "/nix/store",
    "/sbin",
    "/usr/bin",
    "/usr/lib",
    "/usr/libexec",
    "/usr/local/bin",
    "/usr/sbin",
];

/// The starts of the names of the variables that Cargo and Go give to a test. A program of the host gets them too.
const TEST_VARIABLE_PREFIXES: [&str; 5] =
    ["CARGO_MANIFEST_", "CARGO_PKG_", "GODEBUG", "GOTRACEBACK", "RUST_"];

/// Pairs of an environment variable's name and value.
pub(crate) type Variables = Vec<(OsString, OsString)>;

/// A validated command, with everything that it is given except its packages.
pub(crate) struct Invocation<'a> {
    pub command: &'a [OsString],
    /// The host's file that is to be run in place of the command's first word.
    pub program: Option<PathBuf>,
    pub variables: Variables,
    /// Variables whose values must never be stored.
    pub secrets: Variables,
    /// The inputs, sorted so that a directory comes before its contents.
    pub inputs: Vec<MappedPath>,
    /// The outputs, sorted so that a directory comes before its contents.
    pub outputs: Vec<MappedPath>,
    /// Whether the user has named standard input as an input.
    pub reads_stdin: bool,
}

/// A file or directory that is copied into or out of the sandbox.
pub(crate) struct MappedPath {
    /// The absolute path on the host.
    pub host: PathBuf,
    /// The path in the sandbox, relative to the work directory.
    pub relative: PathBuf,
}

impl<'a> Invocation<'a> {
    /// Validates a request. This is done first, so that a mistake is found before any package is downloaded.
    pub(crate) fn new(request: &RunRequest<'a>, current_directory: &Path) -> Result<Self> {
        // Without `--cache`, the command gets standard input anyway, so a file named `-` takes precedence.
        let is_stdin = |path: &Path| path.as_os_str() == "-" && (request.cache || !path.exists());
        let input_files = request.inputs.iter().filter(|path| !is_stdin(path));
        let inputs = map_paths(input_files, current_directory)?;
        let outputs = map_paths(request.outputs, current_directory)?;
        for MappedPath { host, .. } in &inputs {
            let metadata = read_context(host.metadata(), host)?;
            if !metadata.is_file() && !metadata.is_dir() {
                return Err(Error::input(format!(
                    "{} is neither a file nor a directory",
                    host.display()
                )));
            }
        }
        let program = find_host_program(request, &inputs, current_directory);
        let mut variables = Variables::new();
        if program.is_some() {
            let is_for_tests = |name: &OsStr| {
                TEST_VARIABLE_PREFIXES
                    .iter()
                    .any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
            };
            variables.extend(env::vars_os().filter(|(name, _)| is_for_tests(name)));
        }
        variables.extend(parse_variables(request.variables)?);
        Ok(Self {
            command: request.command,
            program,
            variables,
            secrets: read_secrets(request.secrets)?,
            inputs,
            outputs,
            reads_stdin: request.inputs.iter().any(|path| is_stdin(path)),
        })
    }

    /// Returns the host paths of the outputs that are not also named as inputs.
    pub(crate) fn pure_outputs(&self) -> impl Iterator<Item = &Path> {
        let outputs = self.outputs.iter().map(|output| output.host.as_path());
        outputs.filter(|output| self.inputs.iter().all(|input| input.host != *output))
    }
}

/// In a virtual machine or an image, a command may name a program of the host, such as a test that Cargo has built.
/// Returns that file, unless it is among the inputs already, or is in a directory that every system has.
fn find_host_program(
    request: &RunRequest<'_>,
    inputs: &[MappedPath],
    current_directory: &Path,
) -> Option<PathBuf> {
    let word = Path::new(request.command.first()?);
    if (request.guest.is_none() && request.image.is_none())
        || !word.as_os_str().as_bytes().contains(&b'/')
    {
        return None;
    }
    let path = resolve_parent_components(&current_directory.join(word));
    let is_system_program = SYSTEM_DIRECTORIES.iter().any(|directory| path.starts_with(directory));
    let is_copied = |input: &MappedPath| {
        path.starts_with(&input.host) && !store_eval_host::may_be_ignored(&path)
    };
    if is_system_program || (word.is_relative() && inputs.iter().any(is_copied)) {
        return None;
    }
    path.canonicalize().ok().filter(|file| file.is_file())
}

/// Decides where each of `paths` is in the work directory. A path below the current directory keeps its
/// relative path. Any other path is put directly in the work directory, under its last component.
fn map_paths<'a>(
    paths: impl IntoIterator<Item = &'a PathBuf>,
    current_directory: &Path,
) -> Result<Vec<MappedPath>> {
    // A path may be inside another in the sandbox only if it is at the same position on the host. The
    // exception is that a path from elsewhere may be added to the current directory under an unused name.
    let collides = |inner: &MappedPath, outer: &MappedPath| {
        let Ok(rest) = inner.relative.strip_prefix(&outer.relative) else { return false };
        outer.host.join(rest) != inner.host
            && (outer.host != current_directory || current_directory.join(&inner.relative).exists())
    };
    let mut mapped: Vec<MappedPath> = Vec::new();
    for path in paths {
        let host = resolve_parent_components(&current_directory.join(path));
        let relative = host
            .strip_prefix(current_directory)
            .ok()
            .or(host.file_name().map(Path::new))
            .ok_or_else(|| Error::input("/ cannot be an input or an output"))?
            .to_owned();
        let new = MappedPath { host, relative };
        if let Some(old) = mapped.iter().find(|old| collides(old, &new) || collides(&new, old)) {
            let message = format!(
                "{} and {} would be in one place for the command",
                old.host.display(),
                new.host.display()
            );
            return Err(Error::input(message).hint("run from a directory that contains both"));
        }
        mapped.push(new);
    }
    mapped.sort_by(|left, right| left.relative.cmp(&right.relative));
    mapped.dedup_by(|left, right| left.relative == right.relative);
    Ok(mapped)
}

/// Removes each `..` from a path as the kernel would, by first resolving the symbolic links before it.
fn resolve_parent_components(path: &Path) -> PathBuf {
    let mut resolved = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            resolved = resolved.canonicalize().unwrap_or(resolved);
            resolved.pop();
        } else {
            resolved.push(component);
        }
    }
    resolved
}

/// Parses the values of `--env`. A bare name that is not set in this process is not set for the command.
fn parse_variables(arguments: &[OsString]) -> Result<Variables> {
    let mut variables = Variables::new();
    for argument in arguments {
        let mut parts = argument.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        let Some(name) = parts.next().filter(|name| !name.is_empty()) else {
            return Err(Error::input("--env needs the name of a variable"));
        };
        if let Some(value) = parts.next().map(OsStr::to_owned).or_else(|| env::var_os(name)) {
            variables.push((name.to_owned(), value));
        }
    }
    Ok(variables)
}

/// Looks up the variables of `--secret-env` in this process's environment.
fn read_secrets(names: &[OsString]) -> Result<Variables> {
    let mut secrets = Variables::new();
    for name in names {
        if name.is_empty() || name.as_bytes().contains(&b'=') {
            return Err(Error::input("--secret-env takes only the name of a variable")
                .hint("other users can read a command line, so export the value instead"));
        }
        let Some(value) = env::var_os(name) else {
            return Err(Error::input(format!("--secret-env: {} is not set", name.display())));
        };
        secrets.push((name.clone(), value));
    }
    Ok(secrets)
}

/// Adds the path to the error of a failed read. The error counts as a mistake in the user's input,
/// because the user has named the file.
pub(crate) fn read_context<T>(result: std::io::Result<T>, path: &Path) -> Result<T> {
    result.path_context("read", path).map_err(|error| error.with_category(ErrorCategory::Input))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the paths in the sandbox, for a run from a directory that does not exist.
    fn relative_paths(paths: &[&str]) -> Result<Vec<String>> {
        let paths: Vec<_> = paths.iter().map(PathBuf::from).collect();
        let mapped = map_paths(&paths, Path::new("/nonexistent/project"))?;
        Ok(mapped.iter().map(|path| path.relative.display().to_string()).collect())
    }

    #[test]
    fn a_path_outside_the_current_directory_keeps_only_its_last_component() {
        let paths = relative_paths(&["src/main.c", "../other/data", "src", "./src"]).unwrap();
        assert_eq!(paths, ["data", "src", "src/main.c"]);
    }

    #[test]
    fn two_host_paths_cannot_have_the_same_path_in_the_sandbox() {
        assert!(relative_paths(&["data", "../other/data"]).is_err());
        assert!(relative_paths(&["data/file", "../other/data"]).is_err());
        assert!(relative_paths(&["/"]).is_err());
        assert_eq!(relative_paths(&[".", "../other/data"]).unwrap(), ["", "data"]);
    }

    #[test]
    fn a_variable_is_split_at_its_first_equals_sign() {
        let variables = parse_variables(&["A=b=c".into(), "STORE_TEST_UNSET".into()]).unwrap();
        assert_eq!(variables, [("A".into(), "b=c".into())]);
        assert!(parse_variables(&["=b".into()]).is_err());
    }

    #[test]
    fn a_secret_with_a_value_is_refused_without_quoting_the_value() {
        let error = read_secrets(&["TOKEN=hunter2".into()]).unwrap_err();
        assert!(!error.to_string().contains("hunter2"));
    }
}
