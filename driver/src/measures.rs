//! What is instrumented in a test, and the report on that.

use std::path::{Path, PathBuf};

use store_agent::Probe;
use store_builder::Job;
use store_core::{Error, Result, files};
use store_coverage::{Bundle, Case, FOLDER, Instrumented, Outside, Summary, Test, archives};
use store_vmimage::{Manifest, Measured};

use crate::plan::ROOT;
use crate::report::set_aside;
use crate::rig::Rig;

/// The folder of a branch's logs that has the shares of its steps.
pub(crate) const SHARES: &str = ".shares";

pub(crate) struct Measures {
    /// For each machine.
    pub probes: Vec<Vec<Probe>>,
    outside: Vec<Outside>,
}

impl Measures {
    /// `None` if nothing is instrumented.
    pub(crate) fn of(job: &Job<'_>, manifests: &[Manifest]) -> Result<Option<Self>> {
        let (mut probes, mut outside) = (Vec::new(), Vec::<Outside>::new());
        for manifest in manifests {
            let mut own = Vec::new();
            for it in manifest.coverage.iter().map(|it| locate(job, it)) {
                let it = it?;
                own.extend(it.probes()?.into_iter().map(probe));
                if !outside.iter().any(|known| known.paths == it.paths) {
                    outside.push(it);
                }
            }
            probes.push(own);
        }
        let is_any = |it: &Manifest| Instrumented::of(job.store, &it.objects).is_any();
        Ok((!outside.is_empty() || manifests.iter().any(is_any))
            .then_some(Self { probes, outside }))
    }

    /// Turns the shares in the result `out`, and in the folders of its cases, into its report.
    pub(crate) fn report(
        &self,
        rig: &Rig<'_>,
        out: &Path,
        cases: &[(usize, PathBuf)],
    ) -> Result<Option<Summary>> {
        let folders = [out].into_iter().chain(cases.iter().map(|it| &*it.1));
        let folders: Vec<_> = folders.map(|it| it.join(SHARES)).collect();
        let found = rig.manifests.iter().map(|it| archives(rig.job.store, &it.objects, &it.root));
        let mut bundle = None;
        for archives in found {
            let archives = archives?;
            if bundle.is_none() && (!archives.is_empty() || !self.outside.is_empty()) {
                bundle =
                    Some(set_aside(out, FOLDER).and_then(|()| Bundle::create(&out.join(FOLDER)))?);
            }
            bundle
                .iter_mut()
                .try_for_each(|it| archives.iter().try_for_each(|bytes| it.add_archive(bytes)))?;
        }
        let cases = cases.iter().map(|(case, _)| Case {
            name: rig.plan.cases[*case].name.clone(),
            steps: rig.plan.path_of(*case)[1..].iter().map(|step| step_name(rig, *step)).collect(),
        });
        let test = Test {
            name: rig.name.into(),
            machines: rig.manifests.iter().map(|it| it.name.clone()).collect(),
            cases: cases.collect(),
            steps: vec![step_name(rig, ROOT)],
        };
        let summary = bundle.map(|mut bundle| {
            bundle.add_test(&test, &folders)?;
            bundle.add_outside(&self.outside).and_then(|()| bundle.report())
        });
        folders.iter().try_for_each(|folder| files::remove(folder))?;
        summary.transpose()
    }
}

/// The same in every run that has this step.
pub(crate) fn step_name(rig: &Rig<'_>, step: usize) -> String {
    let key = rig.plan.steps[step].keys.verdict;
    let key = if rig.plan.has_cases() { key } else { key.with(rig.job.path) };
    key.path().to_basename().chars().take(16).collect()
}

/// No link is followed: it would lead to the host's files.
fn locate(job: &Job<'_>, measured: &Measured) -> Result<Outside> {
    let real = |path: &str| {
        let missing =
            || Error::input(format!("coverage.objects: {path} is no file or folder in the store"));
        let (object, inside) = job.store.split_path(Path::new(path)).ok_or_else(missing)?;
        let tree = job.store.tree(&job.declared(&object.to_string())?)?;
        let found = tree
            .find(inside)
            .filter(|at| !matches!(tree.entry(*at).kind, store_core::Kind::Symlink(..)));
        let name =
            inside.file_name().map_or(object.name().into(), |it| it.to_string_lossy().into_owned());
        Ok::<_, Error>((
            name,
            tree.path_under(&job.store.real_path(&object), found.ok_or_else(missing)?),
        ))
    };
    let ((name, path), (_, sources)) = (real(&measured.path)?, real(&measured.sources)?);
    Ok(Outside { name, paths: vec![path], sources, prefix: measured.prefix.clone() })
}

fn probe(it: store_coverage::Probe) -> Probe {
    Probe { name: it.name, size: it.size, start: it.start, header: it.header, ranges: it.ranges }
}
