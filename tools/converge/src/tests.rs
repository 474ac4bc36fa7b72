//! Tests of how `store converge` plans the orders in which to run a script's actions, and searches
//! for faults. They run on a model of a machine, which has only a few numbered files.

use std::collections::BTreeSet;

use store_agent::tracking::{Change, ChangeKind, Subject};

use super::*;
use crate::runner::{ActionResult, ActionRunner, AssertionStart, FailedAction};
use crate::script::ScriptAction;
use crate::search::FaultKind;

/// What an action does to the model's files.
#[derive(Clone, Copy, Debug)]
enum Effect {
    /// Sets a file to a value.
    Set { file: usize, value: u32 },
    /// Adds 1 to a file, which is not idempotent.
    Increment { file: usize },
    /// Sets `file` to 1, but fails if `other` does not exist.
    Requires { file: usize, other: usize },
    /// Sets `file` to 1, but fails if `other` has a greater value, for example because only `other` exists.
    ConflictsWith { file: usize, other: usize },
}

/// The contents of each file. A file with the value 0 does not exist.
type FileValues = [u32; 16];

#[derive(Default)]
struct ModelMachine {
    /// The effect of each action.
    effects: Vec<Effect>,
    after_sequence: FileValues,
    after_assertion: FileValues,
    last_action_made_changes: bool,
}

fn apply(effect: Effect, files: &mut FileValues) -> ActionResult {
    let failure = ActionResult { status: 1, ..ActionResult::default() };
    let (file, value) = match effect {
        Effect::Requires { other, .. } if files[other] == 0 => return failure,
        Effect::ConflictsWith { file, other } if files[other] > files[file] => return failure,
        Effect::Requires { file, .. } | Effect::ConflictsWith { file, .. } => (file, 1),
        Effect::Set { file, value } => (file, value),
        Effect::Increment { file } => (file, files[file] + 1),
    };
    let mut result = ActionResult::default();
    if files[file] != value {
        files[file] = value;
        let name = file.to_string();
        result.changes.push(Change {
            subject: Subject::File,
            name,
            how: ChangeKind::Content,
            detail: None,
        });
    }
    result
}

impl ActionRunner for ModelMachine {
    fn run_sequence(&mut self, sequence: &[usize]) -> Result<Option<FailedAction>> {
        self.after_sequence = FileValues::default();
        for (position, action) in sequence.iter().enumerate() {
            let result = apply(self.effects[*action], &mut self.after_sequence);
            if result.status != 0 {
                return Ok(Some(FailedAction { position, result }));
            }
            self.last_action_made_changes = !result.is_no_op();
        }
        Ok(None)
    }

    fn assert(
        &mut self,
        action: usize,
        start: AssertionStart,
        _is_faulty: &dyn Fn(usize) -> bool,
    ) -> Result<ActionResult> {
        if start == AssertionStart::Clean {
            self.after_assertion = self.after_sequence;
        }
        Ok(apply(self.effects[action], &mut self.after_assertion))
    }

    fn last_action_made_changes(&self) -> bool {
        self.last_action_made_changes
    }

    fn begin_trial(&mut self) {}

    fn end_trial(&mut self) {}

    fn disable_rollback(&mut self) {}
}

/// Creates actions that are named after their indices, given the dependencies of each.
fn actions_with(dependencies: &[Vec<usize>]) -> Vec<ScriptAction> {
    let action = |(index, after): (usize, &Vec<usize>)| ScriptAction {
        name: index.to_string(),
        after: after.iter().map(usize::to_string).collect(),
        ..ScriptAction::default()
    };
    dependencies.iter().enumerate().map(action).collect()
}

/// Returns dependencies without a cycle. An action may depend on one with a higher index.
fn random_dependencies(random: &mut fastrand::Rng, count: usize) -> Vec<Vec<usize>> {
    let density = random.f32() / 2.0;
    let mut ranks: Vec<_> = (0..count).collect();
    random.shuffle(&mut ranks);
    let dependencies_of = |action: usize| {
        (0..count).filter(|other| ranks[*other] < ranks[action] && random.f32() < density).collect()
    };
    (0..count).map(dependencies_of).collect()
}

fn plan_for(dependencies: &[Vec<usize>], pairwise: bool) -> (DependencyOrder, CheckPlan) {
    let actions = actions_with(dependencies);
    let order = DependencyOrder::new(&actions).unwrap();
    let plan = CheckPlan::new(&order, &PendingChecks::new(&order, &actions), pairwise);
    (order, plan)
}

fn search(effects: &[Effect], dependencies: &[Vec<usize>], pairwise: bool) -> SearchResult {
    let actions = actions_with(dependencies);
    let order = DependencyOrder::new(&actions).unwrap();
    let checks = PendingChecks::new(&order, &actions);
    let mut machine = ModelMachine { effects: effects.into(), ..ModelMachine::default() };
    FaultSearch::new(&mut machine, &actions, order, checks, &|_| {}).run(pairwise)
}

#[test]
fn a_plan_respects_dependencies_and_asserts_each_pair_once() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let count = random.usize(1..12);
        let (order, plan) = plan_for(&random_dependencies(&mut random, count), seed % 2 == 0);
        let mut asserted_pairs = Vec::new();
        let mut run_in_isolation = BTreeSet::new();
        for (case, sequence) in plan.cases.iter().zip(plan.sequences()) {
            for (position, step) in case.iter().enumerate() {
                let before = &sequence[..position];
                let dependencies = order.dependencies(step.action);
                assert!(dependencies.iter().all(|action| before.contains(action)), "{seed}");
                for &action in &step.asserted {
                    assert!(sequence[..=position].contains(&action), "{seed}");
                    asserted_pairs.push((action, step.action));
                }
                if before.iter().all(|action| order.is_ancestor(*action, step.action)) {
                    run_in_isolation.insert(step.action);
                }
            }
        }
        asserted_pairs.sort_unstable();
        let all_pairs = (0..count).flat_map(|action| (0..count).map(move |last| (action, last)));
        let expected: Vec<_> =
            all_pairs.filter(|&(action, last)| !order.is_ancestor(last, action)).collect();
        assert_eq!(asserted_pairs, expected, "{seed}");
        assert_eq!(run_in_isolation.len(), count, "{seed}");
    }
}

#[test]
fn a_plan_for_many_actions_has_few_cases_and_steps() {
    // Returns the numbers of cases and of unshared steps, for 100 actions in so many independent chains.
    let plan_size = |chains: usize| {
        let dependencies: Vec<Vec<usize>> =
            (0..100_usize).map(|action| action.checked_sub(chains).into_iter().collect()).collect();
        let (_, plan) = plan_for(&dependencies, false);
        (plan.cases.len(), plan.cases.iter().flatten().filter(|step| !step.is_shared).count())
    };
    assert_eq!(plan_size(1), (1, 100));
    assert!(plan_size(2).0 <= 3);
    // Without any dependencies, each action has to come first once.
    assert_eq!(plan_size(100), (100, 298));
}

#[test]
fn faults_among_correct_actions_are_each_found_once_in_their_shortest_sequence() {
    let mut effects: Vec<_> = (0..10).map(|file| Effect::Set { file, value: 1 }).collect();
    // Action 0 is not idempotent, actions 1 and 2 undo each other, and action 3 needs action 4.
    effects[0] = Effect::Increment { file: 0 };
    effects[2] = Effect::Set { file: 1, value: 2 };
    effects[3] = Effect::Requires { file: 3, other: 4 };
    for seed in 0..300 {
        let dependencies = random_dependencies(&mut fastrand::Rng::with_seed(seed), 10);
        let order = DependencyOrder::new(&actions_with(&dependencies)).unwrap();
        let result = search(&effects, &dependencies, seed % 2 == 0);
        if order.is_ancestor(3, 4) {
            assert!(result.untested.contains(&3) && result.untested.contains(&4), "{seed}");
            continue;
        }

        let mut expected = BTreeSet::from([(0, FaultKind::Idempotence, None)]);
        for (action, culprit) in [(1, 2), (2, 1)] {
            if !order.is_ancestor(culprit, action) {
                expected.insert((action, FaultKind::Preservation, Some(culprit)));
            }
        }
        if !order.is_ancestor(4, 3) {
            expected.insert((3, FaultKind::Failure, None));
        }
        let found: BTreeSet<_> = result.faults.iter().map(|fault| fault.identity()).collect();
        assert!(found.is_subset(&expected), "{seed}: {found:?}");
        for &(action, _, culprit) in expected.difference(&found) {
            // The dependency that the search adds between 4 and 3 can also fix the order of 1 and 2.
            let is_ruled_out = culprit.is_some_and(|culprit| order.is_ancestor(culprit, 4))
                && order.is_ancestor(3, action);
            assert!(is_ruled_out, "{seed}: {found:?}");
        }
        assert_eq!(result.faults.len(), found.len(), "{seed}");
        assert!(result.unconfirmed.is_empty(), "{seed}");
        for fault in result.faults.iter().filter(|fault| fault.kind == FaultKind::Failure) {
            assert_eq!(fault.missing_dependencies, [4], "{seed}");
            assert_eq!(fault.sequence, order.sequence_for([3]), "{seed}");
        }
    }
}

#[test]
fn three_conflicting_actions_give_a_fault_for_each_ordered_pair() {
    let effects = [1, 2, 3].map(|value| Effect::Set { file: 0, value });
    assert_eq!(search(&effects, &vec![Vec::new(); 3], false).faults.len(), 6);
}

#[test]
fn one_failure_hides_no_other() {
    let effects = [
        Effect::Requires { file: 0, other: 1 },
        Effect::Requires { file: 1, other: 2 },
        Effect::Set { file: 2, value: 1 },
        Effect::ConflictsWith { file: 3, other: 2 },
    ];
    let mut result = search(&effects, &vec![Vec::new(); 4], false);
    assert!(result.untested.is_empty());
    result.faults.sort_by_key(|fault| fault.action);
    let [first, second, third] = &result.faults[..] else { panic!("expected three faults") };
    assert!(first.action == 0 && first.missing_dependencies.contains(&1));
    assert_eq!(second.identity(), (1, FaultKind::Failure, None));
    assert!(second.missing_dependencies == [2] && second.sequence == [1]);
    assert_eq!(third.identity(), (3, FaultKind::Failure, Some(2)));
    assert!(third.missing_dependencies.is_empty() && third.sequence == [2, 3]);
}

#[test]
fn the_search_of_a_random_script_ends_and_reports_only_real_faults() {
    for seed in 0..1000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut effects = Vec::new();
        for _ in 0..random.usize(1..8) {
            let file = random.usize(..5);
            let other = random.usize(..5);
            let choices = [
                Effect::Set { file, value: 1 },
                Effect::Set { file, value: other as u32 },
                Effect::Increment { file },
                Effect::Requires { file, other },
                Effect::ConflictsWith { file, other },
            ];
            effects.push(choices[random.usize(..choices.len())]);
        }
        let result =
            search(&effects, &random_dependencies(&mut random, effects.len()), seed % 2 == 0);
        assert!(result.error.is_none() && result.unconfirmed.is_empty(), "{seed}");
        for fault in result.faults {
            let mut files = FileValues::default();
            let failures: i32 = fault
                .sequence
                .iter()
                .map(|action| apply(effects[*action], &mut files).status)
                .sum();
            assert_eq!(failures, i32::from(fault.kind == FaultKind::Failure), "{seed}");
            assert!(!apply(effects[fault.action], &mut files).is_no_op(), "{seed}");
        }
    }
}

#[test]
fn the_manual_lists_the_changes_that_are_ignored_by_default() {
    for (_, _, patterns) in ignore::DEFAULT_PATTERNS {
        let row = format!("| `{}` |", patterns.join("`, `"));
        assert!(include_str!("../../../docs/guides/converge.md").contains(&row), "{row}");
    }
}
