//! Python's packages: from requirements, through the lock, to their files.
//!
//! Debian's pip chooses and downloads them, with the user's own settings for it. No URL of an index
//! enters the lock, a derivation or any other object. A package's own code runs only in sandboxes.

mod pip;
mod requirements;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde_json::Value;
use store_core::{
    Context, Derivation, Error, HashAlgorithm, Kind, Output, Result, StorePath, Tree, hash_file,
};

use self::pip::Pip;
pub use self::requirements::Requirements;
use crate::{Activity, Builtin, Debian, Job, Task, Verdict, held};

pub(crate) const BUILTIN: &str = "python-download";
/// Far more than pip's report on one package takes.
const REPORT_LIMIT: u64 = 16 << 20;

/// The SHA-256 of each wheel or source archive, by its name.
pub type PythonFiles = BTreeMap<String, String>;

/// A lock does not say where its files are from, so this process has to have read their requirements.
#[derive(Default)]
pub(crate) struct Provenance {
    /// Those that have led to each file.
    known: Mutex<HashMap<String, Requirements>>,
    /// The sets that are to be pinned anew, once theirs are read.
    pub due: Mutex<HashSet<Vec<String>>>,
}

pub(crate) struct Download(pub Arc<Debian>);

impl Debian {
    /// The files that the lock pins for `requirements`. The two functions are called only to pin.
    ///
    /// `tools` gives a folder with the bare files of Debian's pip. `inspect` gets the name and the
    /// SHA-256 of a source archive that is in the store, has pip look at it in a sandbox, and gives
    /// the object that holds pip's report.
    pub fn python_files(
        &self,
        requirements: &Requirements,
        tools: impl FnOnce() -> Result<PathBuf>,
        inspect: impl FnMut(&str, &str) -> Result<StorePath>,
    ) -> Result<PythonFiles> {
        let (wanted, what) = (requirements.wanted(), requirements.describe());
        let is_due = held(&self.provenance.due).remove(&wanted);
        let files =
            match self.with_lock(|lock| Ok(lock.python(&wanted).filter(|_| !is_due).cloned()))? {
                Some(files) => files,
                None if wanted.is_empty() => PythonFiles::new(),
                None => {
                    self.check_unlocked(&format!("it does not pin {what}"))?;
                    self.check_online(&what)?;
                    // The lock is not held yet, since `inspect` may have to pin Debian's packages.
                    let chosen = self
                        .choose(requirements, &tools()?, inspect)
                        .map_err(|error| error.during(format!("cannot pin {what}")))?;
                    self.with_lock(|lock| {
                        self.extend_lock(lock, &what, |lock| {
                            if is_due || lock.python(&wanted).is_none() {
                                lock.add_python(wanted.clone(), chosen);
                            }
                            Ok(())
                        })?;
                        Ok(lock.python(&wanted).cloned().expect("it was just pinned"))
                    })?
                }
            };
        let mut known = held(&self.provenance.known);
        known.extend(files.keys().map(|file| (file.clone(), requirements.clone())));
        Ok(files)
    }

    /// What pip has downloaded on the way is kept.
    fn choose(
        &self,
        requirements: &Requirements,
        tools: &Path,
        mut inspect: impl FnMut(&str, &str) -> Result<StorePath>,
    ) -> Result<PythonFiles> {
        self.progress.note(&format!("resolving {}", requirements.describe()));
        let pip = Pip::new(&self.store, tools)?;
        let mut metadata = |name: &str, archive: &Path| {
            let report = inspect(name, &self.add_python_file(name, archive)?)?;
            self.read_metadata(&report).map_err(|error| error.during(name))
        };
        let mut files = PythonFiles::new();
        for file in pip.resolve(requirements, &mut metadata)? {
            let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let hash = self.add_python_file(&name, &file)?;
            files.insert(name, hash);
        }
        Ok(files)
    }

    /// Copies a wheel or a source archive into the store, and returns its SHA-256.
    fn add_python_file(&self, name: &str, file: &Path) -> Result<String> {
        if !is_python_file(name) {
            return Err(Error::input(format!("'{name}' is neither a wheel nor a source archive")));
        }
        self.store.add_file(&object_name(name), file)?;
        let hash = hash_file(file, HashAlgorithm::Sha256)?;
        Ok(data_encoding::HEXLOWER.encode(hash.digest_as_bytes()))
    }

    /// The package's metadata in a report of `pip install`.
    fn read_metadata(&self, report: &StorePath) -> Result<Value> {
        let invalid = || Error::failure("its build has left no valid metadata");
        // The package's own code could have left a link here, which would lead to the host's files.
        let tree = self.store.tree(report)?;
        if !matches!(tree.entry(Tree::TOP).kind, Kind::File { size: ..REPORT_LIMIT, .. }) {
            return Err(invalid());
        }
        let file = self.store.real_path(report);
        let report: Value = serde_json::from_slice(&fs::read(&file).path_context("read", &file)?)
            .map_err(|_| invalid())?;
        let metadata = &report["install"][0]["metadata"];
        if metadata["name"].is_string() && metadata["version"].is_string() {
            Ok(metadata.clone())
        } else {
            Err(invalid())
        }
    }
}

impl Builtin for Download {
    fn task(&self, derivation: &Derivation) -> Task {
        Task { activity: Activity::Download { bytes: 0 }, name: derivation.name.clone() }
    }

    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        let (file, target) = (job.text("file")?, job.output("out")?);
        let (Some(Output::Fixed(address)), Some((name, version))) =
            (job.derivation.outputs.get("out"), project_of(file))
        else {
            return Err(Error::input(
                "a download needs a hash, and the name of a wheel or a source archive",
            ));
        };
        self.0.check_online("it")?;
        let known = held(&self.0.provenance.known).get(file).cloned();
        let requirements = known.unwrap_or_default();
        let line = requirements.naming(file).unwrap_or(&format!("{name}=={version}")).to_owned();
        let line = format!("{line} --hash={}", address.hash().to_nix_base16_string());
        let pip = Pip::new(job.store, &job.store.real_path(&job.input("pip")?))?;
        let found = pip.download(&requirements, &line, file).map_err(|error| {
            error.hint("if the index has dropped or changed that file, run `store lock --update`")
        })?;
        fs::copy(found, &target).path_context("create", &target)?;
        store_core::files::set_mode(&target, 0o644).map(|()| Verdict::Passed)
    }
}

/// A store path cannot hold the mark of an epoch.
pub fn object_name(file: &str) -> String {
    file.replace('!', "-")
}

pub(crate) fn is_python_file(file: &str) -> bool {
    let is_plain =
        file.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-+!".contains(&byte));
    is_plain
        && file.len() <= 200
        && file.starts_with(|it: char| it.is_ascii_alphanumeric())
        && project_of(file).is_some()
}

/// Its name and its version.
fn project_of(file: &str) -> Option<(&str, &str)> {
    if let Some(stem) = file.strip_suffix(".whl") {
        let mut parts = stem.split('-');
        return parts.next().zip(parts.next());
    }
    [".tar.gz", ".zip", ".tar.bz2", ".tar.xz", ".tgz"]
        .iter()
        .find_map(|it| file.strip_suffix(it))?
        .rsplit_once('-')
}
