//! Draws the plan of `store converge` as a state transition graph, in SVG and in Graphviz's DOT.
//!
//! The plan lists the orders in which to run a configuration script's actions (its shell commands,
//! Puppet resources or Ansible tasks). A state is a set of actions that have run, and an edge runs
//! one more action. So sequences that run the same actions in different orders meet in one state.
//! States with equally many actions share a row.

use std::collections::{BTreeMap, HashMap};

use askama::Template;

use super::ConvergeReport;
use crate::plan::CheckPlan;

// Lengths in pixels.
const COLUMN_WIDTH: usize = 220;
const ROW_HEIGHT: usize = 70;
const VERTICAL_MARGIN: usize = 15;
/// An edge's label is cut to this many characters.
const MAX_LABEL_LENGTH: usize = 30;

pub(super) struct StateGraph<'a> {
    /// The position of each state. The first state is the one in which no action has run.
    states: Vec<Position>,
    /// The edges, by the indices of the states that they lead from and to.
    edges: BTreeMap<(usize, usize), Transition<'a>>,
}

#[derive(Clone, Copy)]
struct Position {
    x: usize,
    y: usize,
}

struct Transition<'a> {
    action: &'a str,
    /// The actions that are run again afterwards, to check that they then change nothing.
    asserted: Vec<&'a str>,
}

impl<'a> StateGraph<'a> {
    pub(super) fn new(report: &'a ConvergeReport, plan: &CheckPlan) -> Self {
        let name = |action: usize| report.actions[action].name.as_str();
        let position = |row: usize, column: usize| Position {
            x: COLUMN_WIDTH / 2 + COLUMN_WIDTH * column,
            y: VERTICAL_MARGIN + ROW_HEIGHT * row,
        };
        let mut states = vec![position(0, 0)];
        let mut edges = BTreeMap::new();
        let mut state_by_actions = HashMap::new();
        let mut states_per_row = vec![0; report.actions.len() + 1];
        for case in &plan.cases {
            let mut from = 0;
            // One bit for each action that has run.
            let mut has_run = vec![0_u64; report.actions.len().div_ceil(64)];
            for (row, step) in (1..).zip(case) {
                has_run[step.action / 64] |= 1 << (step.action % 64);
                let to = *state_by_actions.entry(has_run.clone()).or_insert_with(|| {
                    states.push(position(row, states_per_row[row]));
                    states_per_row[row] += 1;
                    states.len() - 1
                });
                let edge = edges
                    .entry((from, to))
                    .or_insert(Transition { action: name(step.action), asserted: Vec::new() });
                edge.asserted.extend(step.asserted.iter().map(|action| name(*action)));
                from = to;
            }
        }
        Self { states, edges }
    }

    pub(super) fn to_dot(&self) -> String {
        let escape =
            |text: &str| text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        let mut dot = String::from("digraph {\n  node [shape=point];\n");
        for ((from, to), Transition { action, asserted }) in &self.edges {
            dot += &format!(
                "  {from} -> {to} [label=\"{}\", tooltip=\"assert {}\"];\n",
                escape(action),
                escape(&asserted.join(", "))
            );
        }
        dot + "}\n"
    }

    pub(super) fn to_svg(&self) -> String {
        let edges = self.edges.iter().map(|((from, to), transition)| {
            EdgeShape::new(self.states[*from], self.states[*to], transition)
        });
        store_markup::render(&GraphSvg {
            width: self.states.iter().map(|state| state.x).max().unwrap_or(0) + COLUMN_WIDTH / 2,
            height: self.states.iter().map(|state| state.y).max().unwrap_or(0) + VERTICAL_MARGIN,
            states: &self.states,
            edges: edges.collect(),
        })
    }
}

#[derive(Template)]
#[template(path = "graph.svg", escape = "html")]
struct GraphSvg<'a> {
    width: usize,
    height: usize,
    states: &'a [Position],
    edges: Vec<EdgeShape>,
}

struct EdgeShape {
    from: Position,
    to: Position,
    label: String,
    label_position: Position,
    tooltip: String,
}

impl EdgeShape {
    fn new(from: Position, to: Position, Transition { action, asserted }: &Transition<'_>) -> Self {
        // A vertical edge has its label in the middle, and a slanted edge three quarters of the way along.
        // That keeps the labels of edges with a common state apart.
        let quarters = if from.x == to.x { 2 } else { 3 };
        let along = |start: usize, end: usize| (start * (4 - quarters) + end * quarters) / 4;
        let asserted = if asserted.is_empty() { "nothing".into() } else { asserted.join(", ") };
        Self {
            from,
            to,
            label: action.chars().take(MAX_LABEL_LENGTH).collect(),
            label_position: Position { x: along(from.x, to.x), y: along(from.y, to.y) },
            tooltip: format!("run {action}; assert {asserted}"),
        }
    }
}
