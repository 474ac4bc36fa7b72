//! The tree of a test's steps. Cases that begin with steps of the same text share those.

use std::collections::HashMap;
use std::time::Duration;

use serde::Deserialize;
use store_core::Result;
use store_vmimage::Key;

use crate::logs::brief;

/// The step `testScript`, and the case that ends with it.
pub(crate) const ROOT: usize = 0;

pub(crate) struct Plan {
    /// Each comes after its parent.
    pub steps: Vec<Step>,
    pub cases: Vec<Case>,
}

pub(crate) struct Step {
    /// Without a line end at its end.
    pub text: String,
    /// The steps that lead to it, and itself.
    pub path: Vec<usize>,
    /// How many steps follow it directly.
    pub children: usize,
    pub keys: Keys,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Keys {
    /// All that a verdict on the step depends on.
    pub verdict: Key,
    /// That, and all that a snapshot after it has to fit.
    pub state: Key,
}

pub(crate) struct Case {
    pub name: String,
    /// Its last step.
    pub last: usize,
    pub timeout: Option<Duration>,
}

/// As the Nix library writes it.
#[derive(Deserialize)]
pub(crate) struct Written {
    pub name: String,
    pub steps: Vec<String>,
    pub timeout: Option<u64>,
}

impl Plan {
    /// `after` gives a step's keys from those of the step before, and its text.
    pub(crate) fn new(
        script: &str,
        written: &[Written],
        start: Keys,
        after: impl Fn(&Keys, &str) -> Result<Keys>,
    ) -> Result<Self> {
        let text = tidy(script);
        let mut steps =
            vec![Step { keys: after(&start, &text)?, text, path: vec![ROOT], children: 0 }];
        let mut cases = vec![Case { name: "testScript".into(), last: ROOT, timeout: None }];
        let mut known = HashMap::new();
        for Written { name, steps: texts, timeout } in written {
            let mut last = ROOT;
            for text in texts.iter().map(|text| tidy(text)) {
                let (new, parent) = (steps.len(), &mut steps[last]);
                last = *known.entry((last, text.clone())).or_insert(new);
                if last == new {
                    parent.children += 1;
                    let path = [&parent.path[..], &[new]].concat();
                    let keys = after(&parent.keys, &text)?;
                    steps.push(Step { text, path, children: 0, keys });
                }
            }
            cases.push(Case {
                name: name.clone(),
                last,
                timeout: timeout.map(Duration::from_secs),
            });
        }
        Ok(Self { steps, cases })
    }

    pub(crate) fn has_cases(&self) -> bool {
        self.cases.len() > 1
    }

    pub(crate) fn path_of(&self, case: usize) -> &[usize] {
        &self.steps[self.cases[case].last].path
    }

    /// The step of a case that follows `step`, which is one of its own.
    pub(crate) fn next(&self, case: usize, step: usize) -> Option<usize> {
        self.path_of(case).get(self.steps[step].path.len()).copied()
    }

    /// Of a step and of all before it.
    pub(crate) fn texts(&self, step: usize) -> Vec<&str> {
        self.steps[step].path.iter().map(|&step| &*self.steps[step].text).collect()
    }

    /// Such as "step 2 (`server.crash()`)".
    pub(crate) fn describe(&self, step: usize) -> String {
        let Step { text, path, .. } = &self.steps[step];
        match step {
            ROOT => "testScript".into(),
            _ if text.trim().contains('\n') => {
                format!("step {} (from `{}`)", path.len() - 1, brief(text))
            }
            _ => format!("step {} (`{}`)", path.len() - 1, brief(text)),
        }
    }

    /// The key under which a case's pass is remembered.
    pub(crate) fn key_of(&self, case: usize) -> Key {
        let Case { name, last, timeout } = &self.cases[case];
        self.steps[*last].keys.verdict.with(&(case == ROOT, self.has_cases(), name, timeout))
    }
}

/// Python counts lines as this leaves them.
pub(crate) fn tidy(text: &str) -> String {
    text.trim_start_matches('\u{feff}').trim_end().replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use store_agent::tracking::matches;

    use super::*;

    #[test]
    fn cases_share_a_step_only_after_the_same_steps() {
        let written = ["a b c", "a b\n d", "a", "b c", "a b c"].map(|steps| Written {
            name: steps.into(),
            steps: steps.split(' ').map(String::from).collect(),
            timeout: None,
        });
        let after =
            |keys: &Keys, text: &str| Ok(Keys { verdict: keys.verdict.with(text), ..*keys });
        let plan = Plan::new("", &written, Keys::default(), after).unwrap();
        let paths: Vec<_> = (1..=5).map(|case| plan.path_of(case)).collect();
        assert_eq!(paths, [&[0, 1, 2, 3][..], &[0, 1, 2, 4], &[0, 1], &[0, 5, 6], &[0, 1, 2, 3]]);
        assert_ne!(plan.steps[3].keys.verdict, plan.steps[6].keys.verdict);
    }

    #[test]
    fn patterns() {
        let names = ["", "a", "ab", "aéb", "ba"];
        let found =
            |pattern| names.into_iter().filter(|it| matches(pattern, it)).collect::<Vec<_>>();
        assert_eq!(found("*"), names);
        assert_eq!(found("a*b"), ["ab", "aéb"]);
        assert_eq!(found("a?b"), ["aéb"]);
        assert_eq!(found("a"), ["a"]);
    }
}
