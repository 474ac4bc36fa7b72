//! Collects the coverage counters and sanitizer logs of a command that `store run` has run.
//!
//! Programs that were built with `--coverage` or with a sanitizer write these files to fixed paths.
//! This module mounts a directory of the host at those paths, and reads it afterwards.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, slice};

use store_agent::{COUNTERS_DIR, EXIT_COUNTERS_DIR, FINDINGS_DIR, INSTRUMENTATION_DIR, is_finding};
use store_core::{Context, Error, ErrorKind, HashedFiles, Result, Store, StorePath, files};
use store_coverage::{
    CounterSample, CoverageSummary, Instrumentation, MeasuredTest, find_archives,
};
use store_sandbox::{Mount, Sandbox};

use crate::environment::RunEnvironment;
use crate::request::RunFrontend;

/// A coverage report is organised by test and by machine. A command appears as both under this name.
const REPORT_NAME: &str = "run";
const SUBDIRECTORIES: [&str; 3] = [COUNTERS_DIR, EXIT_COUNTERS_DIR, FINDINGS_DIR];

/// The directory to which one command's instrumented programs write, and the packages that they come from.
pub(crate) struct RunInstrumentation<'a> {
    store: &'a Store,
    /// The store objects that the command sees.
    objects: BTreeSet<StorePath>,
    rootfs: &'a StorePath,
    directory: PathBuf,
}

impl<'a> RunInstrumentation<'a> {
    /// Returns `None` if no package in `environment` is instrumented. `directory` must not exist yet.
    pub(crate) fn detect(
        store: &'a Store,
        environment: &'a RunEnvironment,
        directory: PathBuf,
    ) -> Result<Option<Self>> {
        let objects = environment.visible_objects(store)?;
        if !Instrumentation::of(store, &objects).is_any() {
            return Ok(None);
        }
        Ok(Some(Self { store, objects, rootfs: &environment.rootfs, directory }))
    }

    /// Creates the directory, and lets the programs in `sandbox` write to it.
    pub(crate) fn mount(&self, sandbox: &mut Sandbox) -> Result<()> {
        self.create()?;
        for name in SUBDIRECTORIES {
            sandbox.mount(
                Path::new(INSTRUMENTATION_DIR).join(name),
                Mount::Writable(self.directory.join(name)),
            );
        }
        Ok(())
    }

    /// Creates the directory, and returns the subdirectory in which to save the counters from a virtual machine.
    pub(crate) fn create(&self) -> Result<PathBuf> {
        for name in SUBDIRECTORIES {
            files::create_directory(&self.directory.join(name))?;
        }
        Ok(self.directory.join(COUNTERS_DIR))
    }

    /// Creates the directory as a copy of `cached`, which is the same directory in a cached result.
    pub(crate) fn restore(&self, cached: &Path) -> Result<()> {
        let tree = HashedFiles::read(cached, None)?.tree;
        tree.create(&self.directory, |index, path, _, _| {
            fs::copy(tree.path_under(cached, index), path).map(drop).path_context("create", path)
        })
    }

    /// Asks `frontend` to create and show a coverage report. Returns `None` if no package has
    /// coverage counters.
    pub(crate) fn publish_coverage(
        &self,
        frontend: &dyn RunFrontend,
    ) -> Result<Option<CoverageSummary>> {
        // An archive holds one package's sources, and the compiler's description of its counters.
        let archives = find_archives(self.store, &self.objects, self.rootfs)?;
        if archives.is_empty() {
            return Ok(None);
        }
        let mut counters = CounterSample::default();
        for name in [COUNTERS_DIR, EXIT_COUNTERS_DIR] {
            counters
                .files
                .extend(CounterSample::from_directory(&self.directory.join(name), |_| true)?.files);
        }
        // A report divides a test into named steps, and counts steps of the same name only once.
        // The run is one step, which is named after the hash of its counters. When reports are
        // merged, different runs then count separately, and cached replays of one run count once.
        let mut hasher = blake3::Hasher::new();
        for file in &counters.files {
            hasher.update(&file.bytes);
        }
        let step = hasher.finalize().to_hex()[..16].to_owned();
        counters.write(&self.directory, &step, REPORT_NAME)?;
        let test = MeasuredTest {
            name: REPORT_NAME.into(),
            machines: vec![REPORT_NAME.into()],
            cases: Vec::new(),
            steps: vec![step],
        };
        let summary = frontend.publish_coverage(self.store, &|bundle| {
            for archive in &archives {
                bundle.add_archive(archive)?;
            }
            bundle.add_test(&test, slice::from_ref(&self.directory))
        })?;
        Ok(Some(summary))
    }

    /// Fails if a sanitizer has logged a bug.
    pub(crate) fn check_sanitizers(&self) -> Result<()> {
        let logs =
            CounterSample::from_directory(&self.directory.join(FINDINGS_DIR), |_| true)?.files;
        let logs = logs.iter().map(|log| String::from_utf8_lossy(&log.bytes));
        let findings: String = logs.filter(|log| is_finding(log)).collect();
        match findings.trim() {
            "" => Ok(()),
            findings => Err(Error::failure(format!("a sanitizer has found a fault:\n{findings}"))
                .with_kind(ErrorKind::SanitizerFinding)),
        }
    }
}
