//! The host's part in starting jobs in order: it finds the machines that a job waits for, and checks
//! the jobs when a test ends.
//!
//! A *job* is a background program from a machine's option `jobs`. The waiting itself is done by the
//! *agent*, our program inside each machine. A *node* is a machine's place in the network, and lasts
//! through all of that machine's boots.

use std::sync::Arc;
use std::time::{Duration, Instant};

use store_agent::{Job, JobProgress, JobStarter};
use store_core::{Error, Result};

use super::TestNetwork;
use crate::deadline::Deadline;
use crate::node::NetworkNode;

/// How long the end of a test waits for its oneshot jobs, and how long the command `store forks` waits
/// for those and for the entrypoints of images before it takes its snapshot.
const PENDING_TIMEOUT: Duration = Duration::from_secs(900);
/// How long an entrypoint may go on crashing and being restarted at the end of a test.
const CRASH_LOOP_TIMEOUT: Duration = Duration::from_secs(20);
/// An entrypoint on a machine that no longer runs was in a crash loop if it had crashed this often in a row.
const CRASH_LOOP_COUNT: u32 = 3;

/// Returns `node`, followed by the other machines that are off, and that the jobs which start with `node`
/// wait for, directly or indirectly.
pub(super) fn with_dependencies<'a>(
    network: &'a TestNetwork<'_>,
    node: &'a Arc<NetworkNode>,
) -> Vec<&'a Arc<NetworkNode>> {
    let mut nodes = vec![node];
    let mut next = 0;
    while let Some(&node) = nodes.get(next) {
        next += 1;
        let jobs =
            node.manifest.setup.jobs.iter().filter(|job| job.started_by != JobStarter::Script);
        for other in jobs.flat_map(|job| awaited_nodes(network, job)) {
            if !other.is_on() && !nodes.iter().any(|known| Arc::ptr_eq(known, other)) {
                nodes.push(other);
            }
        }
    }
    nodes
}

/// Returns the machines that the option `after` of `job` names.
pub(crate) fn awaited_nodes<'a>(
    network: &'a TestNetwork<'_>,
    job: &'a Job,
) -> impl Iterator<Item = &'a Arc<NetworkNode>> {
    job.after.iter().filter_map(|dependency| network.node(dependency.node()?))
}

/// Checks the jobs at the end of a test. It first waits for the oneshot jobs that have not finished, so that a
/// test cannot pass just before one of them fails.
pub(crate) fn check_at_end(network: &TestNetwork<'_>) -> Result<()> {
    wait_for_pending_jobs(network, |job| job.oneshot)?;
    for node in &network.nodes {
        for job in &node.manifest.setup.jobs {
            if job.oneshot {
                check_not_interrupted(node, &job.name)?;
            } else if job.entrypoint.is_some() {
                check_entrypoint(network, node, &job.name)?;
            }
        }
    }
    Ok(())
}

/// Like [`check_at_end`], for the set-up of the command `store forks`. It also waits until the entrypoints of
/// container images are ready, which every client would otherwise have to do again.
pub(crate) fn check_after_set_up(network: &TestNetwork<'_>) -> Result<()> {
    wait_for_pending_jobs(network, |job| job.entrypoint.is_some())?;
    check_at_end(network)
}

/// Fails if a shutdown has interrupted the oneshot job `name`.
fn check_not_interrupted(node: &NetworkNode, name: &str) -> Result<()> {
    if !node.is_on() && node.log.jobs.progress(name).is_pending() {
        let message =
            format!("{}: it was shut down before its oneshot job {name} had finished", node.name());
        return Err(
            Error::failure(message).hint("call wait_for_job() or stop_job() before the shutdown")
        );
    }
    Ok(())
}

/// Fails if the entrypoint of a container image, which is the job `name`, has crashed without the script's
/// knowledge, and is down or keeps crashing. After a recent restart, this waits to see whether the
/// entrypoint stays up.
fn check_entrypoint(network: &TestNetwork<'_>, node: &NetworkNode, name: &str) -> Result<()> {
    let jobs = &node.log.jobs;
    let Some(first) = jobs.unrecovered_crash(name) else { return Ok(()) };
    let is_running = || node.is_on() && !node.is_paused();
    if first.was_restarted && is_running() {
        network.log.show(&format!(
            "{}: waiting to see whether the restarted entrypoint stays up",
            node.name()
        ));
        let give_up_at = Instant::now() + CRASH_LOOP_TIMEOUT;
        let mut count_before_timeout = first.count;
        network.watchdog.poll(Deadline::NEVER, || {
            let Some(crash) = jobs.unrecovered_crash(name) else { return Ok(Some(())) };
            if Instant::now() < give_up_at {
                count_before_timeout = crash.count;
            }
            let is_decided =
                !crash.was_restarted || !is_running() || crash.count > count_before_timeout;
            Ok(is_decided.then_some(()))
        })?;
    }
    let Some(crash) = jobs.unrecovered_crash(name) else { return Ok(()) };
    let problem = if !crash.was_restarted {
        format!("has failed with status {}", crash.status)
    } else if is_running() || crash.count >= CRASH_LOOP_COUNT {
        format!(
            "has crashed {} times in a row, and its last status was {}",
            crash.count, crash.status
        )
    } else {
        return Ok(());
    };
    let message = format!("{}: the image's entrypoint {problem}", node.name());
    Err(Error::failure(message)
        .hint(format!("if that is expected, call stop_job(\"{name}\") afterwards")))
}

/// Waits until the jobs that `is_wanted` selects, on all running machines, are no longer on their way to
/// being ready.
fn wait_for_pending_jobs(
    network: &TestNetwork<'_>,
    is_wanted: impl Fn(&Job) -> bool,
) -> Result<()> {
    let deadline = Deadline::after(PENDING_TIMEOUT);
    for node in &network.nodes {
        for Job { name, .. } in node.manifest.setup.jobs.iter().filter(|job| is_wanted(job)) {
            let is_pending =
                || node.is_on() && !node.is_paused() && node.log.jobs.progress(name).is_pending();
            if !is_pending() {
                continue;
            }
            let subject = format!("{name}{}", describe_progress(&node.log.jobs.progress(name)));
            let entry = network.timeline.begin(node.name(), "wait_for_job", &subject, None);
            let waited =
                network.watchdog.wait_for_change(deadline, || Ok((!is_pending()).then_some(())));
            let result = waited.and_then(|ended| {
                let detail = describe_progress(&node.log.jobs.progress(name));
                let message = format!(
                    "{}: the job {name} did not become ready within {PENDING_TIMEOUT:?}{detail}",
                    node.name()
                );
                ended.ok_or(Error::failure(message).hint(
                    "if the job is not meant to finish, call stop_job() before the test ends",
                ))
            });
            network.timeline.end(entry, result.as_ref().err().map(|error| error.message.as_str()));
            result?;
        }
    }
    Ok(())
}

/// Says why a job is not ready, in a form that is appended to an error message. The text may be empty.
pub(crate) fn describe_progress(progress: &JobProgress) -> String {
    match progress {
        JobProgress::Waiting(dependency) => format!(": it is waiting for {dependency}"),
        JobProgress::Started(problem) if !problem.is_empty() => format!(": {problem}"),
        JobProgress::Started(_) => ": it is still running".into(),
        _ => String::new(),
    }
}
