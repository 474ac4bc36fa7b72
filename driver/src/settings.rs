//! The options with which a command runs tests, and the form in which they are sent to a remote
//! worker.
//!
//! A test runs its setup script, `testScript`, and then its scenarios, called *cases*. A case
//! consists of *steps* of Python. A test's machines together are its *network*, and a *fork* is a
//! copy of the network, restored from a snapshot. A *remote worker* is another host that runs tests
//! for this one.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use store_core::{Derivation, Error, Result, StorePath};
use store_machine::Accelerator;

use crate::case_tree::{CaseSpec, CaseTree, SETUP_CASE, SETUP_STEP, StepKeys};
use crate::report::ScriptFailure;

/// The options that apply to all tests of one command.
#[derive(Clone, Default)]
pub struct TestSettings {
    /// The executable of the agent, which is our program that each machine runs as its init.
    pub agent: &'static [u8],
    /// How QEMU runs guests. With `None`, KVM is used if a trial boot shows that it works.
    pub accelerator: Option<Accelerator>,
    /// Ignore cached results, and the snapshots that earlier runs took after steps.
    pub rerun: bool,
    /// Ignore the snapshots of booted machines too, and take them again.
    pub cold: bool,
    /// Run each case this many times.
    pub repeat: Option<u32>,
    /// Run only `testScript`, and then serve forks of the resulting network (`store forks`).
    pub forks: Option<Arc<ForkServerSettings>>,
    /// Open a Python prompt where a test fails.
    pub debug: bool,
    /// Record the traffic of every VLAN in a pcap file.
    pub capture: bool,
    /// Show the machines' consoles, and all output of commands without a rate limit.
    pub verbose: bool,
    /// Leaves out the line that says whether KVM or emulation is used.
    pub hides_accelerator: bool,
    /// How many tests, or forks of tests, may run at once in this process.
    pub jobs: usize,
}

/// The choices that a command makes for individual tests. Each map is keyed by the path of the
/// test's derivation. The default runs every case of every test.
#[derive(Clone, Default)]
pub struct TestSelection {
    /// The names of the cases to run, for the tests of which only some cases are to run. The result
    /// of such a test is not cached as a whole. A test whose cases are all selected should
    /// therefore have no entry here.
    pub cases: HashMap<StorePath, BTreeSet<String>>,
    /// The prefix of a test's lines of output, if it is to differ from the test's own name.
    pub labels: HashMap<StorePath, String>,
    /// Tells the report of a test where in the spec its script is written.
    pub line_locators: HashMap<StorePath, LineLocator>,
}

/// Returns the `FILE:LINE` of the spec that holds the line of the script at which a test failed.
pub type LineLocator = Arc<dyn Fn(&ScriptFailure) -> Option<String> + Send + Sync>;

/// The options of `store forks`, which gives each client of a socket its own copy of a network.
pub struct ForkServerSettings {
    pub listener: UnixListener,
    /// The directory in which each fork gets a subdirectory for its logs and its report.
    pub directory: PathBuf,
    pub on_ready: ReadyCallback,
}

/// Is called with the machines' names once `testScript` has prepared the network.
type ReadyCallback = Box<dyn Fn(Vec<&str>) + Send + Sync>;

/// The options of one test, as they are sent in JSON to the remote worker that runs the test.
#[derive(Serialize, Deserialize)]
struct RemoteTestSettings {
    accelerator: Option<Accelerator>,
    rerun: bool,
    cold: bool,
    cases: Option<BTreeSet<String>>,
    repeat: Option<u32>,
    capture: bool,
    verbose: bool,
    label: Option<String>,
    /// The worker does not have the user's files, so it cannot look these up.
    locations: Vec<LineLocation>,
}

/// Where one line of a test's Python is written.
#[derive(Serialize, Deserialize)]
struct LineLocation {
    /// The case that the line belongs to, or `None` for a line of `testScript`.
    case: Option<String>,
    line: usize,
    /// "FILE:LINE".
    location: String,
}

/// Looks up every line of the Python in the derivation `test`.
fn locate_all_lines(test: &Derivation, locator: &LineLocator) -> Option<Vec<LineLocation>> {
    let script = str::from_utf8(test.variable("testScript")?).ok()?;
    let cases: Vec<CaseSpec> = serde_json::from_slice(test.variable("cases")?).ok()?;
    let tree = CaseTree::new(script, &cases, StepKeys::default(), |keys, _| Ok(*keys)).ok()?;
    let count_lines =
        |step| tree.texts_up_to(step).iter().map(|text| text.split('\n').count()).sum::<usize>();
    let mut locations = Vec::new();
    for (index, case) in tree.cases.iter().enumerate() {
        let first_line = if index == SETUP_CASE { 1 } else { count_lines(SETUP_STEP) + 1 };
        for line in first_line..=count_lines(case.last_step) {
            let position = tree.position_of(Some(index), case.last_step, line)?;
            if let Some(location) = locator(&position) {
                locations.push(LineLocation { case: position.case, line, location });
            }
        }
    }
    Some(locations)
}

impl TestSettings {
    /// Returns the JSON that a remote worker needs to run `test`. Returns `None` if the test has to
    /// run on this host, because a person or another tool is to use its machines.
    pub(crate) fn for_worker(
        &self,
        test: &StorePath,
        derivation: &Derivation,
        selection: &TestSelection,
    ) -> Option<String> {
        if self.debug || self.forks.is_some() {
            return None;
        }
        let locator = selection.line_locators.get(test);
        let remote = RemoteTestSettings {
            accelerator: self.accelerator,
            rerun: self.rerun,
            cold: self.cold,
            cases: selection.cases.get(test).cloned(),
            repeat: self.repeat,
            capture: self.capture,
            verbose: self.verbose,
            label: selection.labels.get(test).cloned(),
            locations: locator
                .and_then(|locator| locate_all_lines(derivation, locator))
                .unwrap_or_default(),
        };
        serde_json::to_string(&remote).ok()
    }

    /// On a remote worker, applies the JSON that the client has sent for `test`.
    pub fn with_remote_settings(
        self,
        test: &StorePath,
        json: &str,
    ) -> Result<(Self, TestSelection)> {
        let RemoteTestSettings {
            accelerator,
            rerun,
            cold,
            cases,
            repeat,
            capture,
            verbose,
            label,
            locations,
        } = serde_json::from_str(json).map_err(|cause| Error::input(&cause).with_source(cause))?;
        let mut selection = TestSelection::default();
        if let Some(cases) = cases {
            selection.cases.insert(test.clone(), cases);
        }
        if let Some(label) = label {
            selection.labels.insert(test.clone(), label);
        }
        let locations: HashMap<_, _> =
            locations.into_iter().map(|entry| ((entry.case, entry.line), entry.location)).collect();
        let locator = move |position: &ScriptFailure| {
            locations.get(&(position.case.clone(), position.line?)).cloned()
        };
        selection.line_locators.insert(test.clone(), Arc::new(locator));
        Ok((Self { accelerator, rerun, cold, repeat, capture, verbose, ..self }, selection))
    }
}

#[cfg(test)]
mod tests {
    use store_vmimage::CacheKey;

    use super::*;

    #[test]
    fn a_worker_gets_the_selection_of_its_own_test_and_keeps_its_job_limit() {
        let [test, other_test] = ["a", "b"].map(|name| CacheKey::default().with(name).path());
        let mut selection = TestSelection::default();
        selection.cases.insert(test.clone(), ["one".to_owned()].into());
        selection.labels.insert(other_test, "other".into());
        let client = TestSettings { repeat: Some(3), jobs: 1, ..TestSettings::default() };
        selection
            .line_locators
            .insert(test.clone(), Arc::new(|position| position.source_line.clone()));
        let mut derivation = Derivation::default();
        derivation.env.insert("testScript".into(), "a\nb".into());
        derivation.env.insert("cases".into(), r#"[{"name": "one", "steps": ["c", "d"]}]"#.into());
        let json = client.for_worker(&test, &derivation, &selection).unwrap();

        let worker = TestSettings { jobs: 8, ..TestSettings::default() };
        let (worker, received) = worker.with_remote_settings(&test, &json).unwrap();
        assert_eq!((worker.repeat, worker.jobs), (Some(3), 8));
        assert_eq!(received.cases, selection.cases);
        assert!(received.labels.is_empty());
        for (case, line, expected) in [(None, 2, "b"), (Some("one".into()), 4, "d")] {
            let position = ScriptFailure { case, line: Some(line), ..ScriptFailure::default() };
            assert_eq!(received.line_locators[&test](&position).unwrap(), expected);
        }
    }

    #[test]
    fn a_test_that_is_debugged_stays_on_this_host() {
        let settings = TestSettings { debug: true, ..TestSettings::default() };
        assert_eq!(
            settings.for_worker(
                &CacheKey::default().path(),
                &Derivation::default(),
                &TestSelection::default()
            ),
            None
        );
    }
}
