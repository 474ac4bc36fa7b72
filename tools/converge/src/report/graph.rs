//! The state transition graph of a plan. Paths that have run the same actions meet.

use std::collections::{BTreeMap, HashMap};

use store_markup::escape;

use super::Report;
use crate::plan::Plan;

/// In pixels, for a state and for a step.
const COLUMN: usize = 220;
const ROW: usize = 70;
const LABEL_LIMIT: usize = 30;

pub(super) struct Graph<'a> {
    /// The row and the column of each state.
    states: Vec<(usize, usize)>,
    /// By the states that it joins, each edge's action and what is asserted after it.
    edges: BTreeMap<(usize, usize), (&'a str, Vec<&'a str>)>,
}

impl<'a> Graph<'a> {
    pub(super) fn new(report: &'a Report, plan: &Plan) -> Self {
        let (mut graph, name) =
            (Self { states: vec![(0, 0)], edges: BTreeMap::new() }, |it: usize| {
                &*report.actions[it].name
            });
        let (mut known, mut widths) = (HashMap::new(), vec![0; report.actions.len() + 1]);
        for case in &plan.cases {
            let (mut from, mut done) = (0, vec![0_u64; report.actions.len().div_ceil(64)]);
            for (row, step) in (1..).zip(case) {
                done[step.action / 64] |= 1 << (step.action % 64);
                let to = *known.entry(done.clone()).or_insert_with(|| {
                    widths[row] += 1;
                    graph.states.push((row, widths[row] - 1));
                    graph.states.len() - 1
                });
                let edge = graph.edges.entry((from, to)).or_insert((name(step.action), Vec::new()));
                edge.1.extend(step.asserted.iter().map(|it| name(*it)));
                from = to;
            }
        }
        graph
    }

    pub(super) fn dot(&self) -> String {
        let quoted =
            |text: &str| text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        let edges = self.edges.iter().map(|((from, to), (action, asserted))| {
            format!(
                "  {from} -> {to} [label=\"{}\", tooltip=\"assert {}\"];\n",
                quoted(action),
                quoted(&asserted.join(", "))
            )
        });
        format!("digraph {{\n  node [shape=point];\n{}}}\n", edges.collect::<String>())
    }

    pub(super) fn svg(&self) -> String {
        let place = |state: usize| {
            (COLUMN / 2 + COLUMN * self.states[state].1, 15 + ROW * self.states[state].0)
        };
        let all = (0..self.states.len()).map(place);
        let (width, height) =
            all.clone().fold((0, 0), |most, it| (most.0.max(it.0), most.1.max(it.1)));
        let (mut lines, mut labels) = (String::new(), String::new());
        for ((from, to), (action, asserted)) in &self.edges {
            let ((x1, y1), (x2, y2)) = (place(*from), place(*to));
            let asserted = if asserted.is_empty() { "nothing".into() } else { asserted.join(", ") };
            let title =
                format!("<title>{}</title>", escape(&format!("run {action}; assert {asserted}")));
            let label = escape(&format!("{action:.LABEL_LIMIT$}"));
            // The edges that lead to one state from several sides have their labels apart.
            let share = if x1 == x2 { 2 } else { 3 };
            let (x, y) = ((x1 * (4 - share) + x2 * share) / 4, (y1 * (4 - share) + y2 * share) / 4);
            lines += &format!(
                "<line x1=\"{x1}\" y1=\"{y1}\" x2=\"{x2}\" y2=\"{y2}\" stroke=\"#888\">{title}</line>\n"
            );
            labels += &format!(
                "<text class=\"small\" x=\"{x}\" y=\"{y}\" text-anchor=\"middle\">{label}{title}</text>\n"
            );
        }
        let dots: String = all
            .map(|(x, y)| format!("<circle cx=\"{x}\" cy=\"{y}\" r=\"5\" fill=\"#48c\"/>\n"))
            .collect();
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{}\" height=\"{}\" font-family=\"sans-serif\" font-size=\"12\">\n{lines}{dots}{labels}</svg>\n",
            width + COLUMN / 2,
            height + 15
        )
    }
}
