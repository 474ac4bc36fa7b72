//! Runs the host's `git` program, isolated from the settings that could change a fetched tree.
//!
//! Text from a Nix expression is passed only where Git cannot mistake it for an option.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use bstr::ByteSlice;
use store_core::{Context, Error, Result};

use crate::log::error_kind_in_log;

/// The mode that Git lists for a submodule.
pub(super) const SUBMODULE_MODE: &str = "160000";

/// Variables that select a repository. They are removed because Git sets them when it runs a hook, and this
/// program may be running in a hook.
const REPOSITORY_VARIABLES: [&str; 7] = [
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_WORK_TREE",
];
/// Settings that keep the user's own attributes file from changing a tree, and that keep Git from
/// starting background processes.
const CONFIG_OVERRIDES: [&str; 4] =
    ["core.attributesFile=/dev/null", "core.fsmonitor=", "gc.auto=0", "maintenance.auto=false"];

/// Runs Git commands in one local repository.
pub(super) struct Git {
    /// The absolute path of the work tree, or of the repository itself if that is bare.
    directory: PathBuf,
    is_bare: bool,
}

/// One entry in the output of `git ls-tree -z` or `git ls-files --stage -z`.
pub(super) struct ListedEntry<'a> {
    /// The fields before the path. The first is the mode, and `ls-tree` has the object's hash third.
    pub fields: Vec<&'a str>,
    pub path: &'a Path,
}

impl Git {
    pub(super) fn in_work_tree(directory: &Path) -> Self {
        Self { directory: directory.to_owned(), is_bare: false }
    }

    pub(super) fn bare(directory: &Path) -> Self {
        Self { directory: directory.to_owned(), is_bare: true }
    }

    /// Prepares a Git command for this repository. The repository is named explicitly, so that Git does
    /// not look for one in parent directories.
    pub(super) fn command(&self, args: &[&str]) -> Command {
        let mut command = isolated_git();
        command.arg("-C").arg(&self.directory);
        command.arg(if self.is_bare { "--git-dir=." } else { "--git-dir=.git" }).args(args);
        command
    }

    /// Runs a Git command, and returns its standard output.
    pub(super) fn bytes(&self, args: &[&str]) -> Result<Vec<u8>> {
        run(&mut self.command(args), &[])
    }

    /// Runs a Git command, and returns its standard output as text without the final newline.
    pub(super) fn text(&self, args: &[&str]) -> Result<String> {
        Ok(self.bytes(args)?.to_str_lossy().trim_end().to_owned())
    }

    /// Like [`Self::text`], for a command that exits with status 1 when it finds nothing.
    pub(super) fn optional_text(&self, args: &[&str]) -> Result<Option<String>> {
        let output = capture_output(&mut self.command(args), &[])?;
        if output.status.code() == Some(1) {
            return Ok(None);
        }
        Ok(Some(stdout_or_error(output)?.to_str_lossy().trim_end().to_owned()))
    }

    /// Returns the hash that a ref or other revision names. As in Nix, an annotated tag gives the hash
    /// of the tag object and not of its commit.
    pub(super) fn resolve(&self, name: &str) -> Result<Option<String>> {
        self.optional_text(&["rev-parse", "--quiet", "--verify", "--end-of-options", name])
    }

    pub(super) fn has_commit(&self, rev: &str) -> Result<bool> {
        Ok(self.resolve(&format!("{rev}^{{commit}}"))?.is_some())
    }

    /// Returns the number of commits that are reachable from `rev`, including `rev` itself.
    pub(super) fn count_commits(&self, rev: &str) -> Result<u64> {
        self.number(&["rev-list", "--count", "--end-of-options", rev, "--"])
    }

    /// Returns the time of a commit, in seconds since 1970.
    pub(super) fn commit_time(&self, rev: &str) -> Result<u64> {
        self.number(&["rev-list", "-1", "--timestamp", "--end-of-options", rev, "--"])
    }

    /// Returns the URL of each submodule, by its path. `source` tells `git config` where `.gitmodules` is:
    /// `["--file", PATH]` or `["--blob", OBJECT]`.
    pub(super) fn submodule_urls(&self, source: [&str; 2]) -> Result<BTreeMap<PathBuf, String>> {
        let args = ["config", "-z", source[0], source[1], "--get-regexp", r"^submodule\."];
        let text = self.optional_text(&args)?.unwrap_or_default();
        let settings: BTreeMap<_, _> =
            text.split('\0').filter_map(|setting| setting.split_once('\n')).collect();
        let mut urls = BTreeMap::new();
        for (key, path) in &settings {
            let Some(section) = key.strip_suffix(".path") else { continue };
            let url = settings.get(format!("{section}.url").as_str()).copied().unwrap_or_default();
            urls.insert(PathBuf::from(path), url.to_owned());
        }
        Ok(urls)
    }

    /// Returns which of `paths` have the attribute `export-ignore`. The Boolean beside each path is true
    /// for a directory. The attribute files are read from `index`, or else from the repository's own index.
    pub(super) fn export_ignored<'a>(
        &self,
        paths: impl Iterator<Item = (&'a Path, bool)>,
        index: Option<&Path>,
    ) -> Result<HashSet<PathBuf>> {
        let mut input = Vec::new();
        for (path, is_directory) in paths {
            input.extend(path.as_os_str().as_bytes());
            // In Nix, a pattern that ends in a slash matches only a directory that exists on disk.
            let is_directory = is_directory && !self.is_bare && self.directory.join(path).is_dir();
            input.extend(if is_directory { &b"/\0"[..] } else { b"\0" });
        }
        let mut check = self.command(&["check-attr", "--cached", "-z", "--stdin", "export-ignore"]);
        if let Some(index) = index {
            check.env("GIT_INDEX_FILE", index);
        }
        let output = run(&mut check, &input)?;
        // For each path, the output has three fields: the path, the attribute and its value.
        let fields: Vec<_> = output.split(|byte| *byte == 0).collect();
        let ignored = fields.chunks_exact(3).filter(|fields| fields[2] == b"set");
        Ok(ignored.map(|fields| OsStr::from_bytes(fields[0]).into()).collect())
    }

    /// Runs a Git command whose output starts with a number.
    fn number(&self, args: &[&str]) -> Result<u64> {
        let line = self.text(args)?;
        line.split(' ').next().unwrap_or_default().parse().context("understand git's answer")
    }
}

/// Parses the output of `git ls-tree -z` or `git ls-files --stage -z`.
pub(super) fn parse_listing(listing: &[u8]) -> impl Iterator<Item = ListedEntry<'_>> {
    listing.split(|byte| *byte == 0).filter_map(|line| {
        let (fields, path) = line.split_once_str("\t")?;
        Some(ListedEntry {
            fields: fields.to_str().ok()?.split(' ').collect(),
            path: Path::new(OsStr::from_bytes(path)),
        })
    })
}

/// Fails unless `name` is a valid name for a branch or tag.
pub(super) fn check_reference(name: &str) -> Result<()> {
    let full_name = format!("refs/heads/{name}");
    if name.contains('\0')
        || !capture_output(isolated_git().args(["check-ref-format", &full_name]), &[])?
            .status
            .success()
    {
        return Err(Error::input(format!("'{name}' cannot name a branch or tag")));
    }
    Ok(())
}

/// Runs a Git command with `input` as its standard input, and returns its standard output.
pub(super) fn run(command: &mut Command, input: &[u8]) -> Result<Vec<u8>> {
    stdout_or_error(capture_output(command, input)?)
}

/// Starts a Git command with pipes for all three standard streams.
pub(super) fn spawn(command: &mut Command) -> Result<Child> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    match command.spawn() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(Error::host("git is not installed").hint("install git, or use 'fetchTarball'"))
        }
        result => result.context("run git"),
    }
}

fn isolated_git() -> Command {
    let mut command = Command::new("git");
    for name in REPOSITORY_VARIABLES {
        command.env_remove(name);
    }
    // Git's other transports, such as `ext::`, run a program that the URL names.
    command.env("GIT_ALLOW_PROTOCOL", "file:git:http:https:ssh");
    command.env("GIT_ATTR_NOSYSTEM", "1").env("LC_ALL", "C");
    command.args(["--no-optional-locks", "--no-replace-objects"]);
    command.args(CONFIG_OVERRIDES.iter().flat_map(|setting| ["-c", setting]));
    command
}

fn capture_output(command: &mut Command, input: &[u8]) -> Result<Output> {
    let mut child = spawn(command)?;
    let mut stdin = child.stdin.take().expect("it is piped");
    std::thread::scope(|scope| {
        // A failed write is ignored, because Git's exit status says why it stopped reading.
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().context("run git")
    })
}

/// Returns the standard output of a command that has succeeded, or else an error with its messages.
fn stdout_or_error(output: Output) -> Result<Vec<u8>> {
    if output.status.success() {
        return Ok(output.stdout);
    }
    let text = output.stderr.to_str_lossy();
    let lines: Vec<_> =
        text.trim().lines().map(|line| line.trim_start_matches("fatal: ")).collect();
    let error = Error::input(format!("git says: {}", lines.join("\n  ")));
    Err(error.with_kind(error_kind_in_log(&output.stderr)))
}
