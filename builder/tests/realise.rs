//! Tests of planning, scheduling and cancellation, with a builtin (a builder written in Rust) in
//! place of real builds.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use store_builder::{
    Activity, BuildJob, BuildRootfs, Builder, Builtin, GeneratedDerivation, PackageProvider,
    PackageResolver, Progress, ProgressTask, RealiseOptions, Verdict,
};
use store_core::{
    CancellationToken, Derivation, DerivationOutput, Error, ErrorKind, Result, Store, StorePath,
    TextObject,
};
use tempfile::TempDir;

/// A package provider for derivations that need no packages.
struct NoPackages;

impl PackageProvider for NoPackages {
    fn resolver(&self) -> Box<dyn PackageResolver + '_> {
        Box::new(Self)
    }

    fn fingerprint(&self) -> Result<String> {
        Ok(String::new())
    }

    fn has_pinned_hash(&self, _: &Derivation) -> bool {
        false
    }

    fn rootfs_attribute(&self) -> &str {
        "__rootfs"
    }

    fn rootfs_packages_label(&self) -> &str {
        "packages"
    }

    fn installed_versions(&self, _: &StorePath) -> Option<BTreeMap<String, String>> {
        None
    }
}

impl PackageResolver for NoPackages {
    fn replacement(&mut self, _: &Derivation) -> Result<Option<GeneratedDerivation>> {
        Ok(None)
    }

    fn build_rootfs(&mut self, _: &Derivation) -> Result<BuildRootfs> {
        unreachable!("a builtin needs no root file system")
    }
}

/// A builtin that fails if its derivation is called "fail", waits to be cancelled if it is called "hang",
/// and otherwise writes an empty file.
struct TestBuiltin;

impl Builtin for TestBuiltin {
    fn task(&self, derivation: &Derivation) -> ProgressTask {
        ProgressTask { activity: Activity::Build, name: derivation.name.clone() }
    }

    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        match job.derivation.name.as_str() {
            "fail" => return Err(Error::failure("it was told to fail")),
            "hang" => job.cancellation().sleep(Duration::MAX)?,
            _ => fs::write(job.output("out")?, "").unwrap(),
        }
        Ok(Verdict::Passed)
    }
}

/// Cancels a token at the first note. The only note in these tests says that a lock is being waited for.
struct CancelOnNote(CancellationToken);

impl Progress for CancelOnNote {
    fn queued(&self, _: &ProgressTask) {}
    fn started(&self, _: &ProgressTask) {}
    fn finished(&self, _: &ProgressTask) {}
    fn printed(&self, _: &ProgressTask, _: &str) {}

    fn note(&self, _: &str) {
        self.0.cancel();
    }
}

/// A builder with an empty store.
struct BuilderFixture {
    builder: Builder,
    store: Arc<Store>,
    cancelled_on_note: CancellationToken,
    _directory: TempDir,
}

impl BuilderFixture {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let store = Arc::new(Store::open(&directory.path().join("store")).unwrap());
        let cancelled_on_note = CancellationToken::new();
        let mut builder = Builder::new(
            store.clone(),
            NoPackages,
            Arc::new(CancelOnNote(cancelled_on_note.clone())),
        );
        builder.add_builtin("test", TestBuiltin);
        Self { builder, store, cancelled_on_note, _directory: directory }
    }

    /// Adds an input-addressed derivation for [`TestBuiltin`], and returns its path. `input`, if given,
    /// must be a derivation that has no input of its own.
    fn add_derivation(&self, name: &str, input: Option<&StorePath>) -> StorePath {
        let mut derivation = Derivation {
            name: name.into(),
            outputs: [("out".to_owned(), DerivationOutput::Deferred)].into(),
            system: "builtin".into(),
            builder: "builtin:test".into(),
            ..Derivation::default()
        };
        if let Some(input) = input {
            derivation.input_derivations.insert(input.clone(), ["out".into()].into());
        }
        derivation
            .assign_paths(|input| {
                self.store.read_derivation(input)?.hash_modulo(|_| unreachable!())
            })
            .unwrap();
        let aterm = derivation.to_aterm();
        let path = derivation.path(&aterm).unwrap();
        self.store
            .add_texts(&[TextObject::of_derivation(path.clone(), &derivation, aterm)])
            .unwrap();
        path
    }
}

#[test]
fn a_dry_run_lists_the_work_in_order_and_a_repeated_build_is_a_cache_hit() {
    let fixture = BuilderFixture::new();
    let library = fixture.add_derivation("library", None);
    let targets = [fixture.add_derivation("program", Some(&library))];

    let report = fixture
        .builder
        .realise(&targets, RealiseOptions { dry_run: true, ..RealiseOptions::default() });
    let names: Vec<_> = report.skipped.iter().map(|work| work.task.name.as_str()).collect();
    assert_eq!(names, ["library", "program"]);
    assert!(report.realised.is_empty());

    for is_cache_hit in [false, true] {
        let report = fixture.builder.realise(&targets, RealiseOptions::default());
        assert_eq!(report.realised[&targets[0]].is_cache_hit, is_cache_hit);
    }
}

#[test]
fn keep_going_builds_everything_that_does_not_depend_on_a_failure() {
    let fixture = BuilderFixture::new();
    let failing = fixture.add_derivation("fail", None);
    let targets = [
        fixture.add_derivation("dependant", Some(&failing)),
        fixture.add_derivation("other", None),
    ];
    let report = fixture
        .builder
        .realise(&targets, RealiseOptions { keep_going: true, ..RealiseOptions::default() });
    assert_eq!(
        Vec::from_iter(report.failures.iter().map(|failure| &failure.derivation)),
        [&failing]
    );
    assert_eq!(Vec::from_iter(report.realised.keys()), [&targets[1]]);
}

#[test]
fn a_failure_cancels_the_other_runs() {
    let fixture = BuilderFixture::new();
    let targets = [fixture.add_derivation("hang", None), fixture.add_derivation("fail", None)];
    let report =
        fixture.builder.realise(&targets, RealiseOptions { jobs: 2, ..RealiseOptions::default() });
    assert_eq!(report.failures.len(), 1);
    assert_eq!(report.failures[0].derivation, targets[1]);
}

#[test]
fn cancellation_ends_the_wait_for_a_lock() {
    let fixture = BuilderFixture::new();
    let targets = [fixture.add_derivation("locked", None)];
    let output =
        fixture.store.read_derivation(&targets[0]).unwrap().output_path("out").unwrap().unwrap();
    let lock = fixture.store.lock(&output.to_basename()).unwrap();
    let report = fixture.builder.realise_until(
        &targets,
        RealiseOptions::default(),
        &fixture.cancelled_on_note,
    );
    assert_eq!(report.failures[0].error.kind, ErrorKind::Cancelled);

    // The abandoned wait does not keep the lock once it gets it.
    drop(lock);
    assert_eq!(fixture.builder.realise(&targets, RealiseOptions::default()).realised.len(), 1);
}
