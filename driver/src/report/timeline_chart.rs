//! Lays out the timeline on a test's report page.
//!
//! The timeline has a horizontal lane for the subtests, one for the script's calls that involve no
//! machine, one for each machine, and one for each function or source line on which the script has
//! set a *watch*. A watch is a breakpoint, and has an *event* each time that a program gets there.
//! Bars and markers link to rows of the page's tables. Positions and widths are percentages of the
//! script's duration.

use askama::Template;

use super::{CallRecord, SUBTEST_CALL, TestReport, WatchEventRecord};
use crate::logs::abbreviate;

#[derive(Template)]
#[template(path = "timeline_chart.html")]
pub(super) struct TimelineChart<'a> {
    lanes: Vec<Lane<'a>>,
    /// The times that label the axis, in seconds.
    axis_labels: [f64; 5],
}

/// A lane of calls, and the lanes of watch events that are drawn below it.
struct Lane<'a> {
    title: &'a str,
    bars: Vec<CallBar>,
    event_lanes: Vec<EventLane<'a>>,
}

struct CallBar {
    /// The index of the call in the report.
    index: usize,
    /// The CSS class that gives the bar its colour.
    class: &'static str,
    label: String,
    seconds: f64,
    left: f64,
    width: f64,
}

/// The events of all watches on one place (a function or a source line) in one machine.
struct EventLane<'a> {
    place: &'a str,
    markers: Vec<EventMarker<'a>>,
}

struct EventMarker<'a> {
    /// The index of the event in the report.
    index: usize,
    event: &'a WatchEventRecord,
    left: f64,
}

impl<'a> TimelineChart<'a> {
    /// `calls` are the calls to draw, each with its index in the report. Returns `None` if there
    /// are no calls.
    pub(super) fn new(report: &'a TestReport, calls: &[(usize, &CallRecord)]) -> Option<Self> {
        if calls.is_empty() {
            return None;
        }
        let duration = report.script_duration().max(0.001);
        let bars = |belongs_in_lane: &dyn Fn(&CallRecord) -> bool| -> Vec<CallBar> {
            let own_calls = calls.iter().filter(|(_, record)| belongs_in_lane(record));
            own_calls.map(|(index, record)| CallBar::new(*index, record, duration)).collect()
        };

        let mut lanes = Vec::new();
        let subtests = bars(&|record| record.call == SUBTEST_CALL);
        let script = bars(&|record| record.machine.is_empty() && record.call != SUBTEST_CALL);
        for (title, bars) in [("Subtests", subtests), ("Script", script)] {
            if !bars.is_empty() {
                lanes.push(Lane { title, bars, event_lanes: Vec::new() });
            }
        }
        for machine in &report.machines {
            lanes.push(Lane {
                title: machine,
                bars: bars(&|record| record.machine == *machine),
                event_lanes: event_lanes(report, machine, duration),
            });
        }
        let axis_labels = [0.0, 0.25, 0.5, 0.75, 1.0].map(|fraction| fraction * duration);
        Some(Self { lanes, axis_labels })
    }
}

impl CallBar {
    fn new(index: usize, record: &CallRecord, script_duration: f64) -> Self {
        let class = if !record.passed {
            "failed"
        } else if record.call == "start" {
            "start"
        } else if record.call.starts_with("wait_") {
            "wait"
        } else {
            ""
        };
        let method = if record.call == SUBTEST_CALL { "" } else { &record.call };
        Self {
            index,
            class,
            label: format!("{method} {}", abbreviate(&record.subject)).trim().to_owned(),
            seconds: record.seconds,
            left: 100.0 * record.start / script_duration,
            width: 100.0 * record.seconds / script_duration,
        }
    }

    /// Whether the bar is wide enough to show its label. A narrower bar has only a tooltip.
    fn fits_label(&self) -> bool {
        self.width >= 4.0
    }
}

/// Groups one machine's watch events by their place, in the order of each place's first event.
fn event_lanes<'a>(
    report: &'a TestReport,
    machine: &str,
    script_duration: f64,
) -> Vec<EventLane<'a>> {
    let mut lanes: Vec<EventLane<'a>> = Vec::new();
    for (index, event) in report.events.iter().enumerate() {
        if event.machine != machine {
            continue;
        }
        let left = (100.0 * event.time / script_duration).min(100.0);
        let marker = EventMarker { index, event, left };
        match lanes.iter_mut().find(|lane| lane.place == event.place) {
            Some(lane) => lane.markers.push(marker),
            None => lanes.push(EventLane { place: &event.place, markers: vec![marker] }),
        }
    }
    lanes
}
