//! The counters and the findings of a command whose packages are instrumented.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use store_agent::{COUNTERS, DROP, FINDINGS, is_finding};
use store_core::{Context, Error, Source, Store, StorePath, files};
use store_coverage::{Instrumented, Share, Summary, Test, archives};
use store_sandbox::{Mount, Sandbox};

use crate::failure::Result;
use crate::{coverage, ui};

/// What a report calls the command, and the place where it has run.
const NAME: &str = "run";

pub(super) struct Measures<'a> {
    store: &'a Store,
    objects: BTreeSet<StorePath>,
    root: &'a StorePath,
    folder: PathBuf,
}

impl<'a> Measures<'a> {
    /// `None` if no program would write to `folder`.
    pub(super) fn of(
        store: &'a Store,
        objects: BTreeSet<StorePath>,
        root: &'a StorePath,
        folder: PathBuf,
    ) -> Option<Self> {
        Instrumented::of(store, &objects).is_any().then_some(Self { store, objects, root, folder })
    }

    /// Lets programs in `sandbox` write to the folder, which is new.
    pub(super) fn prepare(&self, sandbox: &mut Sandbox) -> Result {
        for name in [COUNTERS, FINDINGS] {
            files::create_folder(&self.folder.join(name))?;
            sandbox.mount(Path::new(DROP).join(name), Mount::Writable(self.folder.join(name)));
        }
        Ok(())
    }

    /// Fills the folder with what an earlier run has left in `kept`.
    pub(super) fn restore(&self, kept: &Path) -> Result {
        let tree = Source::read(kept, None)?.tree;
        Ok(tree.create(&self.folder, |at, path, _, _| {
            fs::copy(tree.path_under(kept, at), path).map(drop).path_context("create", path)
        })?)
    }

    /// Links and sums up the report, if there is anything to count.
    pub(super) fn report(&self, link: Option<&Path>) -> Result<Option<Summary>> {
        let archives = archives(self.store, &self.objects, self.root)?;
        if archives.is_empty() {
            return Ok(None);
        }
        let share = Share::of_folder(&self.folder.join(COUNTERS), |_| true)?;
        // Another run is another step, unless it has counted the same.
        let mut hasher = blake3::Hasher::new();
        share.files.iter().for_each(|file| _ = hasher.update(&file.bytes));
        let step = hasher.finalize().to_hex()[..16].to_owned();
        share.write(&self.folder, &step, NAME)?;
        let test = Test {
            name: NAME.into(),
            machines: vec![NAME.into()],
            cases: vec![],
            steps: vec![step],
        };
        let (summary, result) = coverage::report(self.store, |bundle| {
            archives.iter().try_for_each(|bytes| bundle.add_archive(bytes))?;
            Ok(bundle.add_test(&test, std::slice::from_ref(&self.folder))?)
        })?;
        link.map(|link| self.store.link(link, &result)).transpose()?;
        // Standard output is the command's.
        ui::say(
            &coverage::lines(&summary, link.unwrap_or(&self.store.real_path(&result))).join("\n"),
        );
        Ok(Some(summary))
    }

    pub(super) fn check_findings(&self) -> Result {
        let logs = Share::of_folder(&self.folder.join(FINDINGS), |_| true)?.files;
        let logs = logs.iter().map(|it| String::from_utf8_lossy(&it.bytes));
        match String::from_iter(logs.filter(|it| is_finding(it))).trim() {
            "" => Ok(()),
            text => Err(Error::failure(format!("a sanitizer has found a fault:\n{text}")).into()),
        }
    }
}
