//! The plan and the search, on a model of a machine: a few numbered files.

use std::collections::BTreeSet;

use store_agent::tracking::{self, Change, How};

use super::search::{Kind, Outcome};
use super::walker::{Run, Subject};
use super::*;
use crate::script::Action;

#[derive(Clone, Copy, Debug)]
enum Deed {
    /// Gives a file this value, unless it has that.
    Ensure(usize, u32),
    Append(usize),
    /// The same as `Ensure` with 1, but it fails without the second file.
    Needs(usize, usize),
    /// The same, but it fails if there is the second file and not the first.
    Shuns(usize, usize),
}

type Files = [u32; 16];

struct Model {
    deeds: Vec<Deed>,
    files: Files,
    on_top: Files,
    has_changed: bool,
}

fn perform(deed: Deed, files: &mut Files) -> Run {
    let (file, value) = match deed {
        Deed::Needs(_, other) if files[other] == 0 => return Run { status: 1, ..Run::default() },
        Deed::Shuns(file, other) if files[other] > files[file] => {
            return Run { status: 1, ..Run::default() };
        }
        Deed::Needs(file, _) | Deed::Shuns(file, _) => (file, 1),
        Deed::Ensure(file, value) => (file, value),
        Deed::Append(file) => (file, files[file] + 1),
    };
    let change = Change {
        subject: tracking::Subject::File,
        name: file.to_string(),
        how: How::Content,
        detail: None,
    };
    let has_changed = std::mem::replace(&mut files[file], value) != value;
    Run { changes: Vec::from_iter(has_changed.then_some(change)), ..Run::default() }
}

impl Subject for Model {
    fn reach(&mut self, path: &[usize]) -> Result<Option<(usize, Run)>> {
        self.files = Files::default();
        for (at, action) in path.iter().enumerate() {
            let run = perform(self.deeds[*action], &mut self.files);
            if run.status != 0 {
                return Ok(Some((at, run)));
            }
            self.has_changed = !run.holds();
        }
        Ok(None)
    }

    fn assert(&mut self, action: usize, on_top: bool, _: &dyn Fn(usize) -> bool) -> Result<Run> {
        self.on_top = if on_top { self.on_top } else { self.files };
        Ok(perform(self.deeds[action], &mut self.on_top))
    }

    fn has_changed(&self) -> bool {
        self.has_changed
    }

    fn begin_trial(&mut self) {}

    fn end_trial(&mut self) {}

    fn distrust(&mut self) {}
}

fn actions(after: &[Vec<usize>]) -> Vec<Action> {
    let action = |(number, after): (usize, &Vec<usize>)| Action {
        name: number.to_string(),
        after: after.iter().map(usize::to_string).collect(),
        ..Action::default()
    };
    after.iter().enumerate().map(action).collect()
}

/// With no cycle, and not in an order in which they can run.
fn random_order(random: &mut fastrand::Rng, count: usize) -> Vec<Vec<usize>> {
    let (mut ranks, density) = (Vec::from_iter(0..count), random.f32() / 2.0);
    random.shuffle(&mut ranks);
    let after = |it: usize| {
        (0..count).filter(|other| ranks[*other] < ranks[it] && random.f32() < density).collect()
    };
    (0..count).map(after).collect()
}

fn search(deeds: &[Deed], after: &[Vec<usize>], pairwise: bool) -> Outcome {
    let (actions, files) = (actions(after), Files::default());
    let (order, mut model) = (
        Order::new(&actions).unwrap(),
        Model { deeds: deeds.into(), files, on_top: files, has_changed: false },
    );
    let goals = Goals::new(&order, &actions);
    Search::new(&mut model, &actions, order, goals, &|_, _| {}).run(pairwise)
}

fn found(outcome: &Outcome) -> BTreeSet<(Kind, usize, Option<usize>)> {
    outcome.faults.iter().map(|it| (it.kind, it.action, it.by)).collect()
}

#[test]
fn a_plan_keeps_the_order_and_asserts_each_pair_once() {
    for seed in 0..300 {
        let (mut random, pairwise) = (fastrand::Rng::with_seed(seed), seed % 2 == 0);
        let count = random.usize(1..12);
        let actions = actions(&random_order(&mut random, count));
        let order = Order::new(&actions).unwrap();
        let plan = Plan::new(&order, &Goals::new(&order, &actions), pairwise);
        let (mut pairs, mut alone) = (Vec::new(), BTreeSet::new());
        for (case, path) in plan.cases.iter().zip(plan.paths()) {
            for (at, step) in case.iter().enumerate() {
                assert!(
                    order.after(step.action).iter().all(|it| path[..at].contains(it)),
                    "{seed}"
                );
                assert!(step.asserted.iter().all(|it| path[..=at].contains(it)), "{seed}");
                pairs.extend(step.asserted.iter().map(|it| (*it, step.action)));
                alone.extend(
                    path[..at]
                        .iter()
                        .all(|it| order.is_ancestor(*it, step.action))
                        .then_some(step.action),
                );
            }
        }
        pairs.sort_unstable();
        let wanted = (0..count)
            .flat_map(|a| (0..count).map(move |b| (a, b)))
            .filter(|&(a, b)| !order.is_ancestor(b, a));
        assert_eq!((pairs, alone.len()), (wanted.collect(), count), "{seed}");
    }
}

#[test]
fn few_paths_do() {
    let cases = |after: &[Vec<usize>]| {
        let order = Order::new(&actions(after)).unwrap();
        let plan = Plan::new(&order, &Goals::new(&order, &actions(after)), false);
        (plan.cases.len(), plan.cases.iter().flatten().filter(|it| !it.is_shared).count())
    };
    let chains = |count: usize| {
        Vec::from_iter((0..100_usize).map(|it| Vec::from_iter(it.checked_sub(count))))
    };
    assert_eq!(cases(&chains(1)), (1, 100));
    assert!(cases(&chains(2)).0 <= 3);
    // Each has to come first once.
    assert_eq!(cases(&chains(100)), (100, 298));
}

#[test]
fn faults_among_sound_actions_are_each_found_once_in_their_shortest_order() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let after = random_order(&mut random, 10);
        let order = Order::new(&actions(&after)).unwrap();
        let mut deeds = Vec::from_iter((0..10).map(|it| Deed::Ensure(it, 1)));
        (deeds[0], deeds[2], deeds[3]) = (Deed::Append(0), Deed::Ensure(1, 2), Deed::Needs(3, 4));
        let mut wanted = BTreeSet::from([(Kind::Idempotence, 0, None)]);
        wanted.extend(
            [(1, 2), (2, 1)]
                .into_iter()
                .filter(|&(a, b)| !order.is_ancestor(b, a))
                .map(|(a, b)| (Kind::Preservation, a, Some(b))),
        );
        wanted.extend((!order.is_ancestor(4, 3)).then_some((Kind::Failure, 3, None)));
        let outcome = search(&deeds, &after, seed % 2 == 0);
        if order.is_ancestor(3, 4) {
            assert!(outcome.untested.contains(&3) && outcome.untested.contains(&4), "{seed}");
            continue;
        }
        // What 3 needs may also settle the order of 1 and 2.
        let is_settled = |it: &(Kind, usize, Option<usize>)| {
            it.2.is_some_and(|by| order.is_ancestor(by, 4) && order.is_ancestor(3, it.1))
        };
        let missed = Vec::from_iter(
            wanted.difference(&found(&outcome)).copied().filter(|it| !is_settled(it)),
        );
        assert!(
            missed.is_empty() && found(&outcome).is_subset(&wanted),
            "{seed}: {:?}",
            found(&outcome)
        );
        assert_eq!(
            (outcome.faults.len(), outcome.doubts.len()),
            (found(&outcome).len(), 0),
            "{seed}"
        );
        for fault in outcome.faults.iter().filter(|it| it.kind == Kind::Failure) {
            assert_eq!(
                (&fault.needs[..], &fault.path),
                (&[4][..], &order.leading_to([3])),
                "{seed}"
            );
        }
    }
}

#[test]
fn one_fault_hides_no_other() {
    let free = [Vec::new(), Vec::new(), Vec::new(), Vec::new()];
    let conflict = [1, 2, 3].map(|value| Deed::Ensure(0, value));
    assert_eq!(search(&conflict, &free[..3], false).faults.len(), 6);

    let chain = search(
        &[Deed::Needs(0, 1), Deed::Needs(1, 2), Deed::Ensure(2, 1), Deed::Shuns(3, 2)],
        &free,
        false,
    );
    let mut failures = Vec::from_iter(
        chain.faults.iter().map(|it| (it.action, it.by, it.needs.clone(), it.path.clone())),
    );
    failures.sort();
    assert_eq!(failures[0].0, 0);
    assert!(failures[0].2.contains(&1));
    assert_eq!(failures[1..], [(1, None, vec![2], vec![1]), (3, Some(2), vec![], vec![2, 3])]);
    assert_eq!(chain.untested, [0; 0]);
}

#[test]
fn any_script_is_searched_to_its_end_and_each_finding_is_true() {
    for seed in 0..1000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let deeds = Vec::from_iter((0..random.usize(1..8)).map(|_| {
            let (a, b) = (random.usize(..5), random.usize(..5));
            [
                Deed::Ensure(a, 1),
                Deed::Ensure(a, b as u32),
                Deed::Append(a),
                Deed::Needs(a, b),
                Deed::Shuns(a, b),
            ][random.usize(..5)]
        }));
        let outcome = search(&deeds, &random_order(&mut random, deeds.len()), seed % 2 == 0);
        assert!(outcome.error.is_none() && outcome.doubts.is_empty(), "{seed}");
        for fault in outcome.faults {
            let mut files = Files::default();
            let runs =
                Vec::from_iter(fault.path.iter().map(|it| perform(deeds[*it], &mut files).status));
            assert_eq!(runs.iter().sum::<i32>(), i32::from(fault.kind == Kind::Failure), "{seed}");
            assert!(!perform(deeds[fault.action], &mut files).holds(), "{seed}");
        }
    }
}

#[test]
fn the_manual_lists_the_default_noise() {
    for (_, _, patterns) in noise::DEFAULTS {
        let row = format!("| `{}` |", patterns.join("`, `"));
        assert!(include_str!("../../../docs/guides/converge.md").contains(&row), "{row}");
    }
}
