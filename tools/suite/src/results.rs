//! The results of a test suite's run, and the summary of them that `store suite` prints.
//!
//! A goal is one thing that the suite should cover, such as a branch of the program.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use store_coverage::PointSet;

use crate::CoverageGoal;
use crate::execution::{Execution, Termination, TestRun};

/// The results of the tests that have run so far.
#[derive(Default)]
pub struct SuiteResults {
    /// The results of the suite's first tests, in the suite's order.
    pub(super) tests: Vec<TestRecord>,
    /// The number of tests in the suite, including those that have not run.
    pub(super) suite_size: usize,
    /// The number of goals. It is set once the program has been built, unless the suite is empty.
    pub(super) goal_count: Option<usize>,
    /// The goals that any test has reached.
    pub(super) reached: PointSet,
    /// Each distinct set of goals that a test has reached. Tests with equal sets share one copy.
    distinct_sets: HashSet<Arc<PointSet>>,
}

/// The result of one test.
pub(super) struct TestRecord {
    pub execution: Execution,
    /// The goals that this test reached.
    pub reached: Arc<PointSet>,
    /// The number of goals that this test and all tests before it have reached together.
    pub accumulated: u32,
    is_cached: bool,
}

impl SuiteResults {
    /// Adds the result of the suite's next test.
    pub(super) fn push(&mut self, TestRun { execution, reached, is_cached }: TestRun) {
        self.reached.union_with(&reached);
        let reached =
            self.distinct_sets.get(&reached).cloned().unwrap_or_else(|| Arc::new(reached));
        self.distinct_sets.insert(reached.clone());
        self.tests.push(TestRecord {
            execution,
            reached,
            accumulated: self.reached.count(),
            is_cached,
        });
    }

    pub(super) fn has_reached_all_goals(&self) -> bool {
        self.reached.count() as usize == self.goal_count.unwrap_or(0)
    }

    /// Converts a number of goals to a percentage with two decimal places. With no goals at all, it is 100.
    pub(super) fn percent(&self, goals: u32) -> f64 {
        let Some(total @ 1..) = self.goal_count else { return 100.0 };
        format!("{:.2}", f64::from(goals) / total as f64 * 100.0).parse().unwrap_or(0.0)
    }

    /// Returns a line that says how many tests were executed, how many results were cached, and how many
    /// tests ended in each unusual way.
    pub fn statistics(&self) -> String {
        let mut counts_by_termination = BTreeMap::<_, usize>::new();
        for TestRecord { execution, .. } in &self.tests {
            if execution.termination != Termination::Exit {
                *counts_by_termination.entry(execution.termination.describe()).or_default() += 1;
            }
        }
        let cached = self.tests.iter().filter(|test| test.is_cached).count();
        let mut line = format!("executed: {}; remembered: {cached}", self.tests.len() - cached);
        for (termination, count) in counts_by_termination {
            line += &format!("; {termination}: {count}");
        }
        line
    }

    /// Returns the closing lines, exactly as TestCov (the tool that `store suite` replaces) prints
    /// them. `has_error` says whether the run failed.
    pub fn summary(&self, goal: &CoverageGoal, has_error: bool) -> String {
        let coverage = match self.goal_count {
            Some(0) if !self.tests.is_empty() => "Coverage: 100%\nNumber of goals: 0".into(),
            Some(goals) if !self.tests.is_empty() => {
                format!(
                    "Coverage: {:?}%\nNumber of goals: {goals}",
                    self.percent(self.reached.count())
                )
            }
            _ => "No coverage information available".into(),
        };
        format!(
            "---Results---\nTests run: {}\nTests in suite: {}\n{coverage}\nResult: {}",
            self.tests.len(),
            self.suite_size,
            self.verdict(goal, has_error)
        )
    }

    fn verdict(&self, goal: &CoverageGoal, has_error: bool) -> &'static str {
        let has_hit_limit = || self.tests.iter().any(|test| test.execution.termination.is_limit());
        if goal.is_call() && self.reached.count() > 0 {
            if has_error { "ERROR (TRUE)" } else { "TRUE" }
        } else if has_error {
            "ERROR"
        } else if goal.is_call() || has_hit_limit() {
            "UNKNOWN"
        } else {
            "DONE"
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the results of one test that reached `hits` of three goals.
    fn results_of(termination: Termination, hits: [u64; 3]) -> SuiteResults {
        let mut results =
            SuiteResults { suite_size: 2, goal_count: Some(3), ..SuiteResults::default() };
        let execution = Execution {
            termination,
            return_code: 0,
            cpu_seconds: 0.0,
            wall_seconds: 0.0,
            peak_memory: 0,
        };
        results.push(TestRun { execution, reached: PointSet::from_hits(&hits), is_cached: false });
        results
    }

    #[test]
    fn the_summary_has_the_form_of_testcov() {
        let results = results_of(Termination::NoMoreInputs, [1, 1, 0]);
        let expected = "---Results---\nTests run: 1\nTests in suite: 2\nCoverage: 66.67%\n\
                        Number of goals: 3\nResult: DONE";
        assert_eq!(results.summary(&CoverageGoal::Branches, false), expected);
        assert_eq!(results.statistics(), "executed: 1; remembered: 0; inputs ran out: 1");
    }

    #[test]
    fn the_verdict_depends_on_the_goal_on_limits_and_on_errors() {
        let call = CoverageGoal::Call("reach_error".into());
        let reached = results_of(Termination::Exit, [1, 0, 0]);
        assert_eq!(
            [false, true].map(|has_error| reached.verdict(&call, has_error)),
            ["TRUE", "ERROR (TRUE)"]
        );
        assert_eq!(reached.verdict(&CoverageGoal::Branches, true), "ERROR");
        assert_eq!(results_of(Termination::Exit, [0; 3]).verdict(&call, false), "UNKNOWN");
        assert_eq!(
            results_of(Termination::TimeLimit, [1; 3]).verdict(&CoverageGoal::Branches, false),
            "UNKNOWN"
        );
    }
}
