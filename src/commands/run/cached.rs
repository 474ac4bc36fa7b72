//! `--cache`: replays an earlier run of the command, or else runs it and remembers that.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::process::ExitStatus;
use std::thread;
use std::time::{Duration, Instant};

use store_core::StorePath;

use super::call::Place;
use super::environment::Environment;
use super::inputs::Input;
use super::memory::{self, Memory};
use super::outputs::Origin;
use super::{Arguments, Call, DROP, Run, WORK, streams};
use crate::failure::Result;
use crate::session::Session;
use crate::ui;

/// Inputs that were looked at longer ago are looked at again, before a hit stands for them.
const FRESH: Duration = Duration::from_millis(250);

pub(super) fn execute<'a>(
    arguments: &Arguments,
    call: &Call<'_>,
    session: Session,
    list: &(dyn Fn() -> store_core::Result<Vec<Input<'a>>> + Sync),
) -> Result<ExitStatus> {
    let store = &session.store()?.clone();
    let look = || Ok::<_, store_core::Error>((memory::digests(store, &list()?)?, Instant::now()));
    let (environment, first_look) = thread::scope(|scope| {
        let first_look = scope.spawn(look);
        (
            Environment::realise(&arguments.packages, session),
            first_look.join().expect("hashing does not panic"),
        )
    });
    let environment = environment?;
    let run = Run::new(arguments, call, &environment)?;
    let (stream, typed) = streams::input(call.has_input, &run.scratch.join("input"))?.unzip();
    let (digests, time) = first_look.or_else(|_| look())?;
    let memory = Memory::new(&environment, store, call, &digests, typed);
    memory.fetch_failures()?;
    if !arguments.rerun
        && let Some(object) = memory.recall()?
        && (time.elapsed() < FRESH || look()?.0 == digests)
    {
        return run.replay(&object);
    }
    let inputs = list()?;
    run.record(
        &inputs,
        stream,
        &Memory::new(&environment, store, call, &memory::digests(store, &inputs)?, typed),
    )
}

impl Run<'_> {
    fn record(
        &self,
        inputs: &[Input<'_>],
        stream: Option<File>,
        memory: &Memory<'_>,
    ) -> Result<ExitStatus> {
        let (mut sandbox, copies) = self.prepare(inputs)?;
        let are_as_keyed = inputs.iter().try_for_each(|input| input.listing.check_unchanged());
        stream.map(|stream| sandbox.descriptor(0, stream));
        let limit = self.environment.session().options.limits.log;
        let streams::Recorded { status, lost_reader, is_whole } =
            streams::record(sandbox, &self.folder, limit)?;
        // The report is written among the counters, so they are gathered first.
        let gathered = status.success().then(|| {
            are_as_keyed.and(is_whole).and_then(|()| memory.gather(&self.folder, &copies))
        });
        let ending = self.conclude(status, &self.folder, Origin::Command(&copies));
        if self.has_failed(status) && !lost_reader {
            memory.record_failure()?;
        } else if let Some(source) = gathered.filter(|_| ending.is_ok()) {
            if let Some(message) = memory.record_pass()?.message() {
                ui::say(&format!("warning: the command has passed, but is flaky: {message}"));
            } else if let Err(error) = source.and_then(|source| memory.remember(source)) {
                ui::say(&format!("warning: this run is not remembered: {}", error.message));
            }
        }
        ending
    }

    /// Whether the command itself has failed. An output that cannot be copied to the host does not
    /// count, and neither does `--fail-under`.
    fn has_failed(&self, status: ExitStatus) -> bool {
        let work = self.folder.join(WORK);
        let is_missing = |output: &Place| work.join(&output.inside).symlink_metadata().is_err();
        !status.success()
            || self.call.outputs.iter().any(is_missing)
            || self.measures.as_ref().is_some_and(|it| it.check_findings().is_err())
    }

    fn replay(&self, object: &StorePath) -> Result<ExitStatus> {
        let kept = self.store.check_quickly(object).map(|()| self.store.real_path(object))?;
        self.measures.iter().try_for_each(|it| it.restore(&kept.join(DROP)))?;
        ui::close();
        streams::replay(&kept)?;
        // A program that reads standard error gets just what the command wrote.
        if io::stderr().is_terminal() {
            ui::say("(remembered; --rerun runs it again)");
        }
        self.conclude(ExitStatus::default(), &kept, Origin::Memory(&memory::modes(&kept)?))
    }
}
