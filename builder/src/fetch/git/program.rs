//! Asks the host's `git`. Users' text reaches it only where it cannot be taken for an option.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use bstr::ByteSlice;
use store_core::{Context, Error, Result};

/// A Git hook sets these for its own repository.
const INHERITED: [&str; 7] = [
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_WORK_TREE",
];
/// Nothing goes on in the background, and the user's own attributes change no tree.
const SETTINGS: [&str; 4] =
    ["core.attributesFile=/dev/null", "core.fsmonitor=", "gc.auto=0", "maintenance.auto=false"];

/// One repository.
pub(super) struct Git {
    /// It is absolute.
    folder: PathBuf,
    is_bare: bool,
}

impl Git {
    pub(super) fn in_work_tree(top: &Path) -> Self {
        Self { folder: top.to_owned(), is_bare: false }
    }

    pub(super) fn bare(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), is_bare: true }
    }

    pub(super) fn command(&self, args: &[&str]) -> Command {
        let mut command = git();
        command.arg("-C").arg(&self.folder);
        command.arg(if self.is_bare { "--git-dir=." } else { "--git-dir=.git" }).args(args);
        command
    }

    pub(super) fn bytes(&self, args: &[&str]) -> Result<Vec<u8>> {
        run(&mut self.command(args), &[])
    }

    pub(super) fn line(&self, args: &[&str]) -> Result<String> {
        Ok(self.bytes(args)?.to_str_lossy().trim_end().to_owned())
    }

    /// For a question to which Git answers "none" with status 1.
    pub(super) fn optional(&self, args: &[&str]) -> Result<Option<String>> {
        let output = output(&mut self.command(args), &[])?;
        if output.status.code() == Some(1) {
            return Ok(None);
        }
        Ok(Some(checked(output)?.to_str_lossy().trim_end().to_owned()))
    }

    /// The hash that a name stands for. As in Nix, that of an annotated tag is the tag's own.
    pub(super) fn resolve(&self, name: &str) -> Result<Option<String>> {
        self.optional(&["rev-parse", "--quiet", "--verify", "--end-of-options", name])
    }

    pub(super) fn has_commit(&self, rev: &str) -> Result<bool> {
        Ok(self.resolve(&format!("{rev}^{{commit}}"))?.is_some())
    }

    /// The number of a commit's ancestors, itself included.
    pub(super) fn count(&self, rev: &str) -> Result<u64> {
        self.number(&["rev-list", "--count", "--end-of-options", rev, "--"])
    }

    pub(super) fn time(&self, rev: &str) -> Result<u64> {
        self.number(&["rev-list", "-1", "--timestamp", "--end-of-options", rev, "--"])
    }

    /// The path and URL of each submodule. `source` has the options that say where they are listed.
    pub(super) fn submodules(&self, source: [&str; 2]) -> Result<BTreeMap<PathBuf, String>> {
        let args = ["config", "-z", source[0], source[1], "--get-regexp", r"^submodule\."];
        let text = self.optional(&args)?.unwrap_or_default();
        let entries: BTreeMap<_, _> = text.split('\0').filter_map(|e| e.split_once('\n')).collect();
        let modules = entries.iter().filter_map(|(key, path)| {
            let url = entries.get(format!("{}.url", key.strip_suffix(".path")?).as_str());
            Some((PathBuf::from(path), url.copied().unwrap_or_default().to_owned()))
        });
        Ok(modules.collect())
    }

    /// Those of `paths` that have `export-ignore`, by the attribute files in an index.
    pub(super) fn export_ignored<'a>(
        &self,
        paths: impl Iterator<Item = (&'a Path, bool)>,
        index: Option<&Path>,
    ) -> Result<HashSet<PathBuf>> {
        let mut input = Vec::new();
        for (path, is_folder) in paths {
            input.extend(path.as_os_str().as_bytes());
            // In Nix, a pattern that ends in a slash matches only what is a folder on disk.
            let is_folder = is_folder && !self.is_bare && self.folder.join(path).is_dir();
            input.extend(if is_folder { &b"/\0"[..] } else { b"\0" });
        }
        let mut check = self.command(&["check-attr", "--cached", "-z", "--stdin", "export-ignore"]);
        let answer = run(check.envs(index.map(|index| ("GIT_INDEX_FILE", index))), &input)?;
        let fields: Vec<_> = answer.split(|byte| *byte == 0).collect();
        let ignored = fields.chunks_exact(3).filter(|fields| fields[2] == b"set");
        Ok(ignored.map(|fields| OsStr::from_bytes(fields[0]).into()).collect())
    }

    fn number(&self, args: &[&str]) -> Result<u64> {
        let line = self.line(args)?;
        line.split(' ').next().unwrap_or_default().parse().context("understand git's answer")
    }
}

/// One line of `ls-tree -z` or `ls-files --stage -z`: its words, of which the mode is first, and
/// its path.
pub(super) fn listed(listing: &[u8]) -> impl Iterator<Item = (Vec<&str>, &Path)> {
    listing.split(|byte| *byte == 0).filter_map(|line| {
        let (words, path) = line.split_once_str("\t")?;
        Some((words.to_str().ok()?.split(' ').collect(), Path::new(OsStr::from_bytes(path))))
    })
}

pub(super) fn check_reference(name: &str) -> Result<()> {
    let full = format!("refs/heads/{name}");
    if name.contains('\0')
        || !output(git().args(["check-ref-format", &full]), &[])?.status.success()
    {
        return Err(Error::input(format!("'{name}' cannot name a branch or tag")));
    }
    Ok(())
}

/// Returns what the command printed, if it succeeds.
pub(super) fn run(command: &mut Command, input: &[u8]) -> Result<Vec<u8>> {
    checked(output(command, input)?)
}

pub(super) fn spawn(command: &mut Command) -> Result<Child> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    match command.spawn() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(Error::host("git is not installed").hint("install git, or use 'fetchTarball'"))
        }
        result => result.context("run git"),
    }
}

fn git() -> Command {
    let mut command = Command::new("git");
    for name in INHERITED {
        command.env_remove(name);
    }
    // Other transports run whatever program the URL names.
    command.env("GIT_ALLOW_PROTOCOL", "file:git:http:https:ssh");
    command.env("GIT_ATTR_NOSYSTEM", "1").env("LC_ALL", "C");
    command.args(["--no-optional-locks", "--no-replace-objects"]);
    command.args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
    command
}

fn output(command: &mut Command, input: &[u8]) -> Result<Output> {
    let mut child = spawn(command)?;
    let mut stdin = child.stdin.take().expect("it is piped");
    std::thread::scope(|scope| {
        // If Git stops reading, its status says why.
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().context("run git")
    })
}

fn checked(output: Output) -> Result<Vec<u8>> {
    if output.status.success() {
        return Ok(output.stdout);
    }
    let text = output.stderr.to_str_lossy();
    let lines: Vec<_> = text.trim().lines().map(|l| l.trim_start_matches("fatal: ")).collect();
    Err(Error::input(format!("git says: {}", lines.join("\n  "))))
}
