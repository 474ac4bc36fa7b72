//! One run of one resolved derivation, from its lock to its registered outputs.

mod compressed;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::time::Duration;

use rayon::prelude::*;
use store_core::{
    Built, CancellationToken, CompressedReferences, Derivation, Error, Outputs, Result, StorePath,
    build_text_path, files, output_path_name, own_placeholder,
};

use self::compressed::{input_addressed_paths, search_outputs};
use crate::command::Workshop;
use crate::job::interrupted;
use crate::memory::floats;
use crate::{
    Activity, Builder, Job, Limits, Options, Recorder, Remains, Task, Verdict, compare, held,
};

/// How often to ask whether another command has finished what this one wants too.
const LOCK_RETRY: Duration = Duration::from_millis(10);
/// Notes the names of the derivations whose last build had to keep its input-addressed paths.
const KEEPS_PATHS: &str = "keeps-paths";

/// How a run and the scheduler reach each other.
pub(crate) struct Line<'a> {
    pub options: Options,
    pub cancelled: &'a CancellationToken,
    /// Says that only registering is left, which is mostly waiting for the disk.
    pub free_slot: &'a dyn Fn(),
}

/// A derivation whose inputs are all in the store.
pub(crate) struct Ready {
    pub path: StorePath,
    pub resolved: Derivation,
    /// The path of the resolved derivation, under which its result is remembered.
    pub key: StorePath,
    /// The root file system of a sandboxed build.
    pub root: Option<StorePath>,
    pub task: Task,
    /// How it fetches, if it has a fixed output.
    pub origin: Option<StorePath>,
    /// For a check, the outputs that it has to give again.
    pub earlier: Option<Outputs>,
    /// It is a target of `--check`.
    pub is_check: bool,
    /// For a test, the cache key of the unresolved derivation and the lock file.
    pub shortcut: Option<StorePath>,
}

/// What a run gave.
pub(crate) struct Finished {
    pub outputs: Outputs,
    pub verdict: Verdict,
    pub remembered: bool,
}

/// What is known about the outputs of a run before they are registered. See [`Built`].
struct Produced<'a> {
    candidates: &'a BTreeSet<StorePath>,
    exposed: bool,
    compressed: CompressedReferences,
    keeps_paths: bool,
}

impl Builder {
    /// Sets `remains` if a program fails, and the options ask for that.
    pub(crate) fn run(
        &self,
        ready: &Ready,
        line: &Line<'_>,
        remains: &mut Option<Remains>,
    ) -> Result<Finished> {
        // Whoever held the lock may have been making the same thing. What has to run anyway need not
        // wait for that.
        let may_recall = self.may_recall(&ready.path, &ready.resolved);
        let _lock = may_recall.then(|| self.wait_for_lock(ready, line.cancelled)).transpose()?;
        if ready.earlier.is_none()
            && let Some(outputs) = self.recall(ready)?
        {
            return Ok(Finished { outputs, verdict: Verdict::Passed, remembered: true });
        }
        if let Some(executor) =
            self.executor.as_ref().filter(|_| self.is_delegated(ready, line.options))
        {
            return self.delegate(executor.as_ref(), ready, line);
        }
        let job = self.job(ready, line, false)?;
        let closure = job.closure()?;
        self.inspect(&closure)?;
        let is_refetch = self.is_refetch(ready);
        let result = match (self.builtin(&ready.resolved)?, &ready.root) {
            (Some(builtin), _) => builtin.run(&job).and_then(|verdict| {
                (line.free_slot)();
                let produced = Produced {
                    candidates: &builtin.may_refer_to(&job)?,
                    exposed: false,
                    compressed: CompressedReferences::new(),
                    keeps_paths: false,
                };
                self.finish(ready, &job, verdict, &produced)
            }),
            (None, Some(root)) => self.build(ready, line, job, root, &closure, remains),
            (None, None) => unreachable!("the planner gives every command a root"),
        };
        if ready.earlier.is_none() && !line.cancelled.is_cancelled() {
            self.note_run(ready, matches!(result, Ok(Finished { verdict: Verdict::Passed, .. })));
        }
        result.map_err(|error| match is_refetch && error.message.starts_with("hash mismatch") {
            true => {
                error.hint("the URL or the script has changed, and the hash is still the old one")
            }
            false => error,
        })
    }

    /// Runs a derivation's builder in a sandbox. It runs again if a compressed file turns out to
    /// name the provisional path of an output.
    fn build<'a>(
        &'a self,
        ready: &'a Ready,
        line: &Line<'a>,
        mut job: Job<'a>,
        root: &StorePath,
        closure: &BTreeSet<StorePath>,
        remains: &mut Option<Remains>,
    ) -> Result<Finished> {
        let (notes, name) = (self.store.notes(KEEPS_PATHS), &ready.resolved.name);
        let is_floating = floats(&ready.resolved);
        let mut keeps_paths = is_floating
            && match &ready.earlier {
                Some(earlier) => *earlier == input_addressed_paths(&ready.resolved)?,
                None => notes.read(name) == Some(true),
            };
        // The note only saves a run. It must not decide which paths the outputs get.
        let mut is_guess = keeps_paths && ready.earlier.is_none();
        if keeps_paths {
            job = self.job(ready, line, true)?;
        }
        loop {
            let workshop = Workshop::new(&job, root, closure)?;
            let findings = workshop.build(&job).and_then(|()| search_outputs(&job, closure));
            let reason_to_repeat = match findings.as_ref().map(|it| &it.obstacle) {
                Ok(Some(obstacle)) if is_floating && !keeps_paths => {
                    Some(format!("under an input-addressed path: the compressed file {obstacle}"))
                }
                Ok(None) if is_guess => Some("since it can now be content-addressed".to_owned()),
                _ => None,
            };
            if let Some(reason) = reason_to_repeat {
                self.progress.note(&format!("{} is built again, {reason}", ready.task.name));
                (keeps_paths, is_guess) = (!keeps_paths, false);
                notes.write(name, &keeps_paths);
                job = self.job(ready, line, keeps_paths)?;
                continue;
            }
            let result = findings.and_then(|findings| {
                (line.free_slot)();
                let (exposed, compressed) = (workshop.has_network, findings.references);
                let produced = Produced { candidates: closure, exposed, compressed, keeps_paths };
                self.finish(ready, &job, Verdict::Passed, &produced)
            });
            if result.is_err() && line.options.keep_remains {
                *remains = Some(Remains { workshop, outputs: job.folder });
            }
            return result;
        }
    }

    /// Registers what a run has left, or compares it with what an earlier one gave.
    fn finish(
        &self,
        ready: &Ready,
        job: &Job<'_>,
        verdict: Verdict,
        produced: &Produced<'_>,
    ) -> Result<Finished> {
        if let (Verdict::Failed(error), false) = (&verdict, floats(&ready.resolved)) {
            // An object at a path that the derivation decides would be taken for a pass.
            return Err(error.clone());
        }
        let built = Built {
            derivation: &ready.resolved,
            derivation_path: &ready.path,
            outputs: &job.outputs,
            folder: job.folder.path(),
            candidates: produced.candidates,
            required: &job.runtime_inputs(),
            exposed: produced.exposed,
            compressed: &produced.compressed,
            keeps_paths: produced.keeps_paths,
        };
        if let (Some(earlier), Verdict::Passed) = (&ready.earlier, &verdict) {
            // A report holds times, so of a test only the verdict can be the same.
            if ready.task.activity != Activity::Test
                && let later = self.store.compare_outputs(&built, earlier)?
                && !later.is_empty()
            {
                return Err(compare::mismatch(&self.store, earlier, &later)?);
            }
            return Ok(Finished { outputs: earlier.clone(), verdict, remembered: false });
        }
        let outputs = self.store.add_outputs(&built)?;
        let extras = held(&job.extras).clone();
        self.remember(ready, &outputs, &verdict, extras)?;
        Ok(Finished { outputs, verdict, remembered: false })
    }

    fn wait_for_lock(&self, ready: &Ready, cancelled: &CancellationToken) -> Result<File> {
        // Derivations that differ only in a fetch may have the same outputs.
        let first = ready.resolved.outputs.keys().next();
        let known = first.map(|name| ready.resolved.output_path(name)).transpose()?.flatten();
        let name = known.as_ref().unwrap_or(&ready.key).to_basename();
        for attempt in 0_u64.. {
            if let Some(lock) = self.store.try_lock(&name)? {
                return Ok(lock);
            }
            if cancelled.is_cancelled() {
                break;
            }
            if attempt == 50 {
                self.progress
                    .note(&format!("waiting for another command to finish {}", ready.task.name));
            }
            std::thread::sleep(LOCK_RETRY);
        }
        Err(interrupted())
    }

    /// Fails if an object has been changed by hand: what was made from it would be remembered.
    pub fn inspect(&self, objects: &BTreeSet<StorePath>) -> Result<()> {
        let inspected = || held(&self.inspected);
        let new: Vec<_> = objects.iter().filter(|object| !inspected().contains(*object)).collect();
        new.into_par_iter().with_max_len(1).try_for_each(|object| {
            self.store.check_quickly(object)?;
            inspected().insert(object.clone());
            Ok(())
        })
    }

    /// With `keeps_paths`, floating outputs are built under their input-addressed paths.
    fn job<'a>(&'a self, ready: &'a Ready, line: &Line<'a>, keeps_paths: bool) -> Result<Job<'a>> {
        let mut derivation = ready.resolved.clone();
        let mut outputs = Outputs::new();
        for name in derivation.outputs.keys() {
            let path = derivation.output_path(name)?;
            outputs.insert(name.clone(), path.map_or_else(|| provisional(&derivation, name), Ok)?);
        }
        if keeps_paths {
            outputs = input_addressed_paths(&derivation)?;
        }
        let paths = outputs.iter().map(|(name, path)| (own_placeholder(name), path.to_string()));
        derivation.fill_placeholders(&paths.collect::<BTreeMap<_, _>>());
        let folder = self.store.scratch()?;
        files::set_mode(folder.path(), 0o775)?;
        let (store, progress) = (self.store.as_ref(), &self.progress);
        let limits = if ready.root.is_some() { line.options.limits } else { Limits::default() };
        let (path, task, cancelled) = (&ready.path, &ready.task, line.cancelled);
        let (builder, extras) = (self, Default::default());
        Ok(Job {
            store,
            progress,
            derivation,
            path,
            builder,
            extras,
            outputs,
            folder,
            task,
            limits,
            cancelled,
            host_fault: Default::default(),
            recorder: self.history_keys_of(ready)?.map(|keys| Recorder::new(store, keys)),
            is_check: ready.is_check,
        })
    }
}

/// The path under which a floating output is built. It follows from the name alone, so that a
/// checksum which covers it, such as a build ID, is the same whenever the code is.
fn provisional(derivation: &Derivation, output: &str) -> Result<StorePath> {
    let name = output_path_name(&derivation.name, output).map_err(Error::input)?;
    build_text_path(&name, b"a floating output before it has a path", []).map_err(Error::input)
}
