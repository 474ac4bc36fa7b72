//! Gathers what has happened in a network (a test's machines and what they share): at the end of
//! each step of the test, and for its report.
//!
//! A *step* is one piece of a test's Python: its setup script `testScript`, or a part of one of the
//! scenarios (*cases*) that follow it. A *watch* is a breakpoint that a test script sets on a
//! function or a source line of a program in a machine. Each time that a thread gets there is a
//! *hit*. An *event* is the record of one hit. The *timeline* is the report's list of what happened
//! when.

use store_core::Result;

use super::{TestNetwork, measurements, run_in_parallel};
use crate::coverage;
use crate::logs::COVERAGE_SAMPLES_DIRECTORY;
use crate::logs::abbreviate;
use crate::report::{InterfaceRecord, TestReport, WatchEventRecord, WatchRecord};
use crate::watches::WatchEnd;

/// The timeline gets at most this many events of one watch in each step.
const MAX_EVENTS_PER_STEP: usize = 200;

/// Brings the events of watches and the coverage counters to the host at the end of a step.
///
/// Call this while the machines still run, and before a snapshot is taken. What is collected then
/// belongs to this step alone.
pub(crate) fn collect_measurements(network: &TestNetwork<'_>, step: usize) -> Result<()> {
    for node in &network.nodes {
        measurements::flush_watches(network, node)?;
    }
    add_watch_events_to_timeline(network);
    save_counters(network, &coverage::step_id(network.context, step))
}

/// Fails if a step has failed although its Python raised no exception: a machine has crashed, a
/// timeout has passed, or a JUnit file that the script has imported into the report has a failed
/// test.
pub(crate) fn check_step_passed(network: &TestNetwork<'_>) -> Result<()> {
    network.watchdog.check_now()?;
    network.timeline.check_imported_tests()
}

/// Returns a report of what has happened so far. It has no name and no verdict yet.
pub(crate) fn report(network: &TestNetwork<'_>) -> TestReport {
    add_watch_events_to_timeline(network);
    let timeline = network.timeline.record();
    TestReport {
        seconds: timeline.elapsed.as_secs_f64(),
        accelerator: network.context.backends.accelerator_name(),
        machines: network.nodes.iter().map(|node| node.name().to_owned()).collect(),
        network: network
            .nodes
            .iter()
            .flat_map(|node| InterfaceRecord::of_machine(&node.manifest))
            .collect(),
        calls: timeline.calls,
        subtests: timeline.subtests,
        watches: summarise_watches(network),
        events: timeline.watch_events,
        ..TestReport::default()
    }
}

/// Writes the coverage counters of a step among the logs, so that the counters are saved along with
/// the logs in snapshots and in cached results.
pub(crate) fn save_counters(network: &TestNetwork<'_>, step_id: &str) -> Result<()> {
    if network.context.instrumentation.is_some() {
        run_in_parallel(&network.nodes, |node| measurements::fetch_counters(network, node))?;
        // This notices a machine that has just gone off, and reads its last counters. If the check
        // fails, the caller's next check fails again.
        let _ = network.watchdog.check_now();
    }
    let directory = network.log.directory.join(COVERAGE_SAMPLES_DIRECTORY);
    for node in &network.nodes {
        let sample = node.log.counters.lock().take_sample();
        sample.write(&directory, step_id, node.name())?;
    }
    Ok(())
}

/// Adds the events of watches that have arrived since the last call.
fn add_watch_events_to_timeline(network: &TestNetwork<'_>) {
    // Events have times on the network's clock, but the timeline counts from its own start.
    let timeline_start =
        network.clock.now().as_secs_f64() - network.timeline.elapsed().as_secs_f64();
    for node in &network.nodes {
        for watch in &mut node.log.watches.table().watches {
            let first_new = std::mem::replace(&mut watch.reported_count, watch.events.len());
            let new_events = watch.events[first_new..].iter().take(MAX_EVENTS_PER_STEP);
            network.timeline.add_watch_events(new_events.map(|event| WatchEventRecord {
                machine: node.name().into(),
                place: watch.place.clone(),
                time: (event.time as f64 / 1e9 - timeline_start).max(0.0),
                pid: event.pid,
                values: abbreviate(&watch.describe_values(event)),
                held: event.hold.is_some(),
            }));
        }
    }
}

fn summarise_watches(network: &TestNetwork<'_>) -> Vec<WatchRecord> {
    let mut summaries = Vec::new();
    for node in &network.nodes {
        for watch in &node.log.watches.table().watches {
            if watch.end == Some(WatchEnd::Refused) {
                continue;
            }
            summaries.push(WatchRecord {
                case: None,
                machine: node.name().into(),
                binary: watch.binary.clone(),
                place: watch.place.clone(),
                count: watch.hit_count,
                lost: watch.lost_count,
                programs: watch.programs.iter().cloned().collect(),
            });
        }
    }
    summaries
}
