//! The tree of a test's steps.
//!
//! A *step* is a piece of Python. The root of the tree is the setup step, which is the test's
//! option `testScript`. A *case* is one scenario of the test, written as a list of further steps.
//! Each case is therefore a path from the root, and cases that begin with steps of the same text
//! share those steps. Steps and cases are identified by their indices in a [`CaseTree`].

use std::collections::HashMap;
use std::time::Duration;

use serde::Deserialize;
use store_builder::TestPart;
use store_core::Result;
use store_vmimage::CacheKey;

use crate::logs::abbreviate;
use crate::report::ScriptFailure;

/// The index of the step `testScript`.
pub(crate) const SETUP_STEP: usize = 0;
/// The index of the implicit case that consists only of `testScript`. Every test has this case.
pub(crate) const SETUP_CASE: usize = 0;

/// All steps and cases of one test.
pub(crate) struct CaseTree {
    /// Every step comes after its parent.
    pub steps: Vec<TreeStep>,
    pub cases: Vec<TreeCase>,
}

/// One step, which several cases may share.
pub(crate) struct TreeStep {
    /// The step's Python code, after [`normalise_script`].
    pub text: String,
    /// The steps from the setup step up to and including this one.
    pub path: Vec<usize>,
    /// How many different steps follow this one directly.
    pub child_count: usize,
    pub keys: StepKeys,
}

/// The cache keys of one step.
#[derive(Clone, Copy, Default)]
pub(crate) struct StepKeys {
    /// Covers everything that decides whether the step passes.
    pub verdict: CacheKey,
    /// The key of the snapshot after the step. It also covers the host's QEMU and processor, and
    /// the contents of the store objects that the machines can read.
    pub snapshot: CacheKey,
}

/// One case, which is the path from the setup step to `last_step`.
pub(crate) struct TreeCase {
    pub name: String,
    pub last_step: usize,
    /// The time limit for the case's steps after `testScript`.
    pub timeout: Option<Duration>,
}

/// A case as our Nix code in `lib/test` writes it into the derivation's attribute `cases`.
#[derive(Deserialize)]
pub(crate) struct CaseSpec {
    pub name: String,
    pub steps: Vec<String>,
    /// In seconds.
    pub timeout: Option<u64>,
}

impl CaseTree {
    /// Builds the tree. `next_keys` computes a step's keys from its parent's keys and its own text.
    /// The setup step has no parent, so `initial_keys` are used for it.
    pub(crate) fn new(
        test_script: &str,
        specs: &[CaseSpec],
        initial_keys: StepKeys,
        next_keys: impl Fn(&StepKeys, &str) -> Result<StepKeys>,
    ) -> Result<Self> {
        let text = normalise_script(test_script);
        let keys = next_keys(&initial_keys, &text)?;
        let mut steps = vec![TreeStep { text, path: vec![SETUP_STEP], child_count: 0, keys }];
        let mut cases =
            vec![TreeCase { name: "testScript".into(), last_step: SETUP_STEP, timeout: None }];
        let mut step_by_parent_and_text = HashMap::new();
        for spec in specs {
            let mut last_step = SETUP_STEP;
            for text in &spec.steps {
                let text = normalise_script(text);
                let new_step = steps.len();
                let parent = &mut steps[last_step];
                last_step =
                    *step_by_parent_and_text.entry((last_step, text.clone())).or_insert(new_step);
                if last_step == new_step {
                    parent.child_count += 1;
                    let path = [&parent.path[..], &[new_step]].concat();
                    let keys = next_keys(&parent.keys, &text)?;
                    steps.push(TreeStep { text, path, child_count: 0, keys });
                }
            }
            let timeout = spec.timeout.map(Duration::from_secs);
            cases.push(TreeCase { name: spec.name.clone(), last_step, timeout });
        }
        Ok(Self { steps, cases })
    }

    /// Whether the test has any case besides the implicit [`SETUP_CASE`].
    pub(crate) fn has_cases(&self) -> bool {
        self.cases.len() > 1
    }

    /// Returns the steps of a case, starting with the setup step.
    pub(crate) fn steps_of(&self, case: usize) -> &[usize] {
        &self.steps[self.cases[case].last_step].path
    }

    /// Returns the step that follows `step` in `case`. `step` has to be one of the case's steps.
    pub(crate) fn next_step(&self, case: usize, step: usize) -> Option<usize> {
        self.steps_of(case).get(self.steps[step].path.len()).copied()
    }

    /// Returns the text of every step from the setup step up to and including `step`.
    pub(crate) fn texts_up_to(&self, step: usize) -> Vec<&str> {
        self.steps[step].path.iter().map(|&step| &*self.steps[step].text).collect()
    }

    /// Describes a line of the test's Python, so that it can be found in the user's files. `line` is counted
    /// from 1, through all steps up to `step`. Returns `None` if the line is part of a case, and `case` does
    /// not say which.
    pub(crate) fn position_of(
        &self,
        case: Option<usize>,
        step: usize,
        line: usize,
    ) -> Option<ScriptFailure> {
        let mut position = ScriptFailure::at_line(&self.texts_up_to(step), Some(line));
        if position.line_in_step != Some(line) {
            position.case = Some(self.cases[case?].name.clone());
        }
        Some(position)
    }

    /// Names a step for a message, such as "step 2 (`server.crash()`)".
    pub(crate) fn describe_step(&self, step: usize) -> String {
        if step == SETUP_STEP {
            return "testScript".into();
        }
        let TreeStep { text, path, .. } = &self.steps[step];
        let number = path.len() - 1;
        if text.trim().contains('\n') {
            format!("step {number} (from `{}`)", abbreviate(text))
        } else {
            format!("step {number} (`{}`)", abbreviate(text))
        }
    }

    /// Returns the cache key of a case's passing result.
    pub(crate) fn case_key(&self, case: usize) -> CacheKey {
        let TreeCase { name, last_step, timeout } = &self.cases[case];
        let identity = (case == SETUP_CASE, self.has_cases(), name, timeout);
        self.steps[*last_step].keys.verdict.with(&identity)
    }

    /// Returns the name under which the store's failure history records the passes and failures of
    /// a step. The history calls a step or a case a *part* of its test.
    pub(crate) fn step_part(&self, step: usize) -> TestPart {
        TestPart {
            position: format!("step {step}"),
            hash: self.steps[step].keys.verdict.short_hex(),
        }
    }

    /// Returns the name under which the failure history records the passes and failures of a case.
    pub(crate) fn case_part(&self, case: usize) -> TestPart {
        TestPart { position: format!("case {case}"), hash: self.case_key(case).short_hex() }
    }

    /// Returns the parts of a case's steps, followed by the part of the case itself.
    pub(crate) fn parts_of_case(&self, case: usize) -> Vec<TestPart> {
        let step_parts = self.steps_of(case).iter().map(|&step| self.step_part(step));
        step_parts.chain([self.case_part(case)]).collect()
    }
}

/// Removes a byte order mark and trailing white space, and turns all line endings into `\n`, so
/// that Python and this crate number the lines alike.
pub(crate) fn normalise_script(text: &str) -> String {
    text.trim_start_matches('\u{feff}').trim_end().replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use crate::test_support::{case_spec, tree_of, tree_of_specs};

    #[test]
    fn cases_share_a_step_only_after_the_same_steps() {
        let tree = tree_of("", &["a b c", "a b\n d", "a", "b c", "a b c"]);
        let paths: Vec<_> = (1..=5).map(|case| tree.steps_of(case)).collect();
        assert_eq!(paths, [&[0, 1, 2, 3][..], &[0, 1, 2, 4], &[0, 1], &[0, 5, 6], &[0, 1, 2, 3]]);
        assert_ne!(tree.steps[3].keys.verdict, tree.steps[6].keys.verdict);
        let child_counts: Vec<_> = tree.steps.iter().map(|step| step.child_count).collect();
        assert_eq!(child_counts, [2, 1, 2, 0, 0, 1, 0]);
    }

    #[test]
    fn the_next_step_depends_on_the_case() {
        let tree = tree_of("", &["a b", "a c", "a"]);
        assert_eq!([1, 2, 3].map(|case| tree.next_step(case, 1)), [Some(2), Some(3), None]);
    }

    #[test]
    fn a_step_is_described_by_its_depth_and_first_line() {
        let tree = tree_of("setup()", &["a", "b c\nd"]);
        let descriptions = [0, 2, 3].map(|step| tree.describe_step(step));
        assert_eq!(descriptions, ["testScript", "step 1 (`b`)", "step 2 (from `c …`)"]);
    }

    #[test]
    fn the_key_of_a_case_does_not_depend_on_other_cases() {
        let key = tree_of("setup()", &["a b"]).case_key(1);
        assert_eq!(tree_of("setup()", &["x", "a c", "a b"]).case_key(3), key);
    }

    #[test]
    fn the_key_of_a_case_covers_its_setup_name_steps_and_timeout() {
        let key = |script, case| tree_of_specs(script, &[case]).case_key(1);
        let original = key("setup()", case_spec("name", "a b", None));
        assert_ne!(key("other()", case_spec("name", "a b", None)), original);
        assert_ne!(key("setup()", case_spec("other", "a b", None)), original);
        assert_ne!(key("setup()", case_spec("name", "x b", None)), original);
        assert_ne!(key("setup()", case_spec("name", "a b", Some(1))), original);
    }

    #[test]
    fn case_patterns_match_whole_names() {
        let names = ["", "a", "ab", "aéb", "ba"];
        let matching = |pattern| -> Vec<_> {
            names
                .into_iter()
                .filter(|name| store_agent::tracking::glob_matches(pattern, name))
                .collect()
        };
        assert_eq!(matching("*"), names);
        assert_eq!(matching("a*b"), ["ab", "aéb"]);
        assert_eq!(matching("a?b"), ["aéb"]);
        assert_eq!(matching("a"), ["a"]);
    }
}
