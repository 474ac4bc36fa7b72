//! One network and one script, on their way from a snapshot or from nothing to the end of a case.

mod walk;

use std::sync::Arc;

use store_core::{Error, ErrorCategory, Result};
use store_vmimage::Snapshot;

use self::walk::{Stop, Walk};
use crate::explore::{Explorer, Fork, Goal, Task};
use crate::logs::{Log, brief};
use crate::network::Network;
use crate::plan::ROOT;
use crate::protocol::Ending;
use crate::results::{Failed, Trace};
use crate::rig::Rig;
use crate::script::{Mode, Script};

/// Looks for mistakes in the steps of these cases before anything boots, and says whether there is
/// none. Otherwise the test has its result.
pub(crate) fn check(explorer: &Explorer<'_>, goals: &[Goal]) -> Result<bool> {
    let (rig, folder) = (explorer.rig, explorer.rig.job.store.scratch()?);
    let firsts = goals.iter().filter(|goal| goal.attempt == 0);
    let cases: Vec<_> = [ROOT].into_iter().chain(firsts.map(|goal| goal.case)).collect();
    let steps: Vec<_> = cases.iter().map(|&case| rig.plan.cases[case].last).collect();
    let log = Log::new(rig.job.progress.clone(), &rig.label, folder.path(), false);
    let (script, network) = (Script::start(rig, Mode::Check, &log)?, Network::new(rig, &log)?);
    let ending = script.serve(&network, &steps, None, &mut |_| Ok(().into()))?;
    script.stop();
    let (error, line, at) = match ending {
        Ending::Refused(error, line, at) => (error, line, at.min(cases.len() - 1)),
        Ending::Failed(error, _) => return Err(error),
        _ => return Ok(true),
    };
    let mut failed = Failed::new(&rig.plan, steps[at], error, line);
    failed.failure.case = (cases[at] != ROOT).then(|| rig.plan.cases[cases[at]].name.clone());
    explorer.results.refuse(goals, Trace::new(folder.path(), &network), failed).map(|()| false)
}

/// An error is one of the host's, and no verdict on the test.
pub(crate) fn run(explorer: &Explorer<'_>, mut task: Task) -> Result<()> {
    let rig = explorer.rig;
    rig.job.check_wanted()?;
    while let Some(fork) = task.from.take_if(|fork| !explorer.can_replay(fork.step)) {
        task.from.clone_from(&fork.before);
    }
    let (_room, folder) = (rig.make_room()?, rig.job.store.scratch()?);
    if task.prompt_at.is_none() && !rig.is_prompt() && rig.elapsed() > rig.limit {
        // These cases have had no chance to run, so they have not failed.
        explorer.note_late_task();
        return Ok(());
    }
    let log = Log::new(rig.job.progress.clone(), &rig.label, folder.path(), rig.settings.verbose);
    let mode = mode(rig, &task);
    // Python starts while the machines are restored.
    let (script, network) = (Script::start(rig, mode, &log)?, Network::new(rig, &log)?);
    if rig.settings.capture {
        network.capture();
    }
    if mode == Mode::Prompt {
        network.forgive();
    }
    let (from, mut walk) = (task.from.clone(), Walk::new(explorer, &network, &script, task));
    let check: &[_] = if rig.plan.has_cases() { &[] } else { &[ROOT] };
    let ending = walk.restore().and_then(|()| {
        script.serve(&network, check, from.as_ref().map(|it| it.step), &mut |why| walk.next(why))
    });
    let Stop { task, step, is_running, is_step_to_blame, trace } = walk.end();
    let saved = script.saved();
    let _saved = script.stop();

    let is_late = rig.elapsed() >= rig.limit;
    let ending =
        ending.or_else(|error| if is_late { Ok(Ending::Failed(error, None)) } else { Err(error) });
    let failure = match (ending, from) {
        (Ok(Ending::Diverged(depth, why)), Some(fork)) => {
            return retry_unreplayed(explorer, task, &fork, depth, &why);
        }
        (Err(error) | Ok(Ending::Failed(error, _)), Some(fork)) if !is_running && !is_late => {
            return retry_damaged(explorer, task, &fork, &error);
        }
        (Err(error), _) => return Err(error),
        (Ok(Ending::Failed(error, line) | Ending::Refused(error, line, _)), _) => {
            if error.category == ErrorCategory::Host {
                rig.job.abort(error.clone());
            }
            if task.prompt_at.is_none() {
                explorer.results.record_failure(&task.goals, is_step_to_blame.then_some(step))?;
            }
            // The whole message waits for all other cases.
            rig.plan.has_cases().then(|| log.show(&format!("failed: {}", brief(&error.message))));
            // Neither a counter nor a watch that cannot be read may cost the report of this failure.
            if rig.job.is_wanted()
                && let Err(problem) = network.gather(step)
            {
                log.show(&format!("warning: {}", problem.message));
            }
            let message = network.diagnose(&error.message);
            let failed = Failed::new(&rig.plan, step, Error { message, ..error }, line);
            Some(if is_step_to_blame { failed } else { failed.alone() })
        }
        (Ok(_), _) => None,
    };
    let stopped = network.stop();
    if task.prompt_at.is_none() {
        let failure = failure.map(|failed| failed.after(task.from));
        (Trace { report: network.report(), ..trace }.with_saved(rig, &saved))
            .and_then(|trace| explorer.results.conclude(&task.goals, &trace, failure))
            .map_err(|error| error.with_category(ErrorCategory::Host))?;
    }
    stopped
}

fn mode(rig: &Rig<'_>, task: &Task) -> Mode {
    match rig.settings.debug && (task.from.is_none() || task.prompt_at.is_some()) {
        _ if rig.is_prompt() => Mode::Prompt,
        true => Mode::Debug,
        false => Mode::Run,
    }
}

fn retry_damaged(explorer: &Explorer<'_>, task: Task, fork: &Arc<Fork>, why: &Error) -> Result<()> {
    let Rig { job, plan, .. } = explorer.rig;
    job.check_wanted()?;
    let step = plan.describe(fork.step);
    explorer.rig.note(&format!("the snapshot after {step} is dropped: {}", why.message));
    Snapshot::forget(job.store, &plan.steps[fork.step].keys.state)?;
    if !fork.is_old {
        // Making it again would help no more.
        explorer.give_up_replaying(fork.step);
    }
    explorer.add(Task { from: fork.before.clone(), ..task });
    Ok(())
}

fn retry_unreplayed(
    explorer: &Explorer<'_>,
    task: Task,
    fork: &Arc<Fork>,
    depth: usize,
    why: &str,
) -> Result<()> {
    let Rig { job, plan, .. } = explorer.rig;
    let step = *plan.steps[fork.step].path.get(depth).unwrap_or(&fork.step);
    if explorer.give_up_replaying(step) {
        let step = plan.describe(step);
        explorer
            .rig
            .note(&format!("each case runs {step} for itself: when it was replayed, {why}"));
    }
    Snapshot::forget(job.store, &plan.steps[fork.step].keys.state)?;
    explorer.add(task);
    Ok(())
}
