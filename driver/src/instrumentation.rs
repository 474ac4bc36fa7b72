//! Finds the programs of a test that have coverage counters or a sanitizer.

use std::path::{Path, PathBuf};

use store_agent::ProgramWithCounters;
use store_builder::BuildJob;
use store_core::{EntryKind, Error, Result};
use store_coverage::{ExternalProgram, Instrumentation};
use store_vmimage::{ExternalCoverageProgram, Manifest};

/// What has to be measured in a test that has instrumented programs.
pub(crate) struct TestInstrumentation {
    /// For each machine, the programs whose counters the agent, which is our program inside the
    /// machine, reads from the memory of their processes.
    pub programs_by_machine: Vec<Vec<ProgramWithCounters>>,
    /// The programs of the option `coverage.objects`, which the user has built with coverage
    /// outside `store`.
    pub external_programs: Vec<ExternalProgram>,
}

impl TestInstrumentation {
    /// Returns `None` if no program on any of the machines is instrumented.
    pub(crate) fn find(job: &BuildJob<'_>, manifests: &[Manifest]) -> Result<Option<Self>> {
        let mut programs_by_machine = Vec::new();
        let mut external_programs: Vec<ExternalProgram> = Vec::new();
        for manifest in manifests {
            let mut machine_programs = Vec::new();
            for entry in &manifest.coverage {
                let program = locate_external_program(job, entry)?;
                machine_programs.extend(program.probes()?.into_iter().map(program_for_agent));
                if !external_programs.iter().any(|known| known.paths == program.paths) {
                    external_programs.push(program);
                }
            }
            programs_by_machine.push(machine_programs);
        }
        let has_instrumented_package =
            |manifest: &Manifest| Instrumentation::of(job.store, &manifest.objects).is_any();
        if external_programs.is_empty() && !manifests.iter().any(has_instrumented_package) {
            return Ok(None);
        }
        Ok(Some(Self { programs_by_machine, external_programs }))
    }
}

/// Finds the host's paths for one entry of the option `coverage.objects`.
fn locate_external_program(
    job: &BuildJob<'_>,
    entry: &ExternalCoverageProgram,
) -> Result<ExternalProgram> {
    let (name, path) = locate_input(job, &entry.path)?;
    let (_, sources) = locate_input(job, &entry.sources)?;
    Ok(ExternalProgram { name, paths: vec![path], sources, prefix: entry.prefix.clone() })
}

/// Returns the file name and the host's path of a file or directory within one of the inputs of the
/// test's derivation. Symbolic links are refused, because they could lead to the host's own files.
fn locate_input(job: &BuildJob<'_>, path: &str) -> Result<(String, PathBuf)> {
    let missing = || {
        Error::input(format!("coverage.objects: {path} is not a file or a directory in the store"))
    };
    let (object, relative_path) = job.store.split_path(Path::new(path)).ok_or_else(missing)?;
    let tree = job.store.tree(&job.declared_input(&object.to_string())?)?;
    let index = tree
        .find(relative_path)
        .filter(|index| !matches!(tree.entry(*index).kind, EntryKind::Symlink(..)))
        .ok_or_else(missing)?;
    let name = match relative_path.file_name() {
        Some(name) => name.to_string_lossy().into_owned(),
        None => object.name().into(),
    };
    Ok((name, tree.path_under(&job.store.real_path(&object), index)))
}

fn program_for_agent(probe: store_coverage::CounterProbe) -> ProgramWithCounters {
    let store_coverage::CounterProbe { name, size, start, header, ranges } = probe;
    ProgramWithCounters { name, size, start, header, ranges }
}
