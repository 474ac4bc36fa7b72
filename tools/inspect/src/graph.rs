//! The graph of references among store objects, and its rendering as DOT, SVG or JSON.
//!
//! A derivation refers to its inputs, so the graph of a derivation shows what a package is built from.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;

use layout::backends::svg::SVGWriter;
use layout::core::base::Orientation;
use layout::core::color::Color;
use layout::core::style::StyleAttr;
use layout::std_shapes::render::get_shape_size;
use layout::std_shapes::shapes::{Arrow, Element, ShapeKind};
use layout::topo::layout::VisualGraph;
use serde_json::json;
use store_core::{Error, Result, Store, StorePath};
use store_eval_host::{name_with_variants, variants_of};

/// A larger graph is not drawn as SVG. Its layout would take long, and nobody could read the picture.
const MAX_SVG_NODES: usize = 500;
const MAX_SVG_EDGES: usize = 2000;
const FONT_SIZE: usize = 14;

/// The closure of some store objects, with an edge for each reference.
pub struct DependencyGraph {
    nodes: Vec<GraphNode>,
}

struct GraphNode {
    path: StorePath,
    /// The indices of the nodes that this object refers to. A reference to itself is left out.
    references: Vec<usize>,
    /// The text in the node's box. Like a store path, it has no character that DOT or XML must escape.
    label: String,
    /// The variants that this derivation is built as. A variant is another way to build a package,
    /// such as `asan`.
    variants: Vec<String>,
    /// Whether a variant or a replaced package (`--replace`) has changed this derivation, directly
    /// or through its inputs.
    is_changed: bool,
}

impl DependencyGraph {
    /// Reads the closure of `objects` from the store.
    pub fn new(store: &Store, objects: &[StorePath]) -> Result<Self> {
        let closure = store.closure(objects)?;
        let indices: HashMap<_, _> = closure.iter().zip(0..).collect();
        let mut nodes = Vec::new();
        for path in &closure {
            let references = store.info(path)?.references;
            let others = references.iter().filter(|reference| *reference != path);
            let label = name_with_variants(store, path, path.name().trim_end_matches(".drv"));
            nodes.push(GraphNode {
                path: path.clone(),
                references: others.map(|reference| indices[reference]).collect(),
                label: label.replace(['"', '\\', '<', '>', '&'], "_"),
                variants: variants_of(store, path),
                is_changed: false,
            });
        }
        Ok(Self { nodes })
    }

    /// Highlights the nodes that are not in `original`, which is the closure of the same expression
    /// evaluated without variants and replacements.
    pub fn mark_changes(&mut self, original: &BTreeSet<StorePath>) {
        for node in &mut self.nodes {
            node.is_changed = !original.contains(&node.path);
        }
    }

    /// Renders the graph in Graphviz's language.
    pub fn to_dot(&self) -> String {
        let mut text =
            "digraph store {\n  rankdir=LR;\n  node [shape=box, style=\"filled,rounded\"];\n"
                .to_owned();
        for node in &self.nodes {
            let GraphNode { path, label, .. } = node;
            let _ = writeln!(
                text,
                "  \"{path}\" [label=\"{label}\", fillcolor=\"{}\"];",
                node.colour()
            );
            for &reference in &node.references {
                let _ = writeln!(text, "  \"{path}\" -> \"{}\";", self.nodes[reference].path);
            }
        }
        text + "}\n"
    }

    pub fn to_json(&self) -> String {
        let nodes = self.nodes.iter().map(|node| {
            let references: Vec<_> =
                node.references.iter().map(|&index| self.nodes[index].path.to_string()).collect();
            json!({
                "path": node.path.to_string(),
                "name": node.name(),
                "references": references,
                "variants": node.variants,
                "changed": node.is_changed,
            })
        });
        format!("{}\n", serde_json::Value::from_iter(nodes))
    }

    /// Lays the graph out and draws it, without needing Graphviz. Fails if the graph is too large.
    pub fn to_svg(&self) -> Result<String> {
        let node_count = self.nodes.len();
        let edge_count: usize = self.nodes.iter().map(|node| node.references.len()).sum();
        if node_count > MAX_SVG_NODES || edge_count > MAX_SVG_EDGES {
            return Err(Error::input(format!(
                "the graph has {node_count} nodes and {edge_count} edges, but an SVG may have at most \
                 {MAX_SVG_NODES} nodes and {MAX_SVG_EDGES} edges"
            ))
            .hint("use --dot and draw the graph with Graphviz, or choose a smaller object"));
        }
        let mut graph = VisualGraph::new(Orientation::LeftToRight);
        let handles: Vec<_> =
            self.nodes.iter().map(|node| graph.add_node(node.to_element())).collect();
        for (node, handle) in self.nodes.iter().zip(&handles) {
            for &reference in &node.references {
                graph.add_edge(Arrow::simple(""), *handle, handles[reference]);
            }
        }
        let mut writer = SVGWriter::new();
        // The three flags would turn on debug output, skip the optimisation, and skip the layout.
        graph.do_it(false, false, false, &mut writer);
        Ok(writer.finalize())
    }
}

impl GraphNode {
    fn name(&self) -> &str {
        self.path.name().trim_end_matches(".drv")
    }

    fn colour(&self) -> &'static str {
        if !self.variants.is_empty() {
            "#ffb95e" // orange
        } else if self.is_changed {
            "#ffe9a8" // yellow
        } else if self.name().starts_with("debian-") {
            "#f6dde4" // pink
        } else if self.path.is_derivation() {
            "#dbe9f6" // blue
        } else {
            "#e4f0dc" // green
        }
    }

    /// Returns the node's box for the layout library.
    fn to_element(&self) -> Element {
        let shape = ShapeKind::new_box(&self.label);
        let mut size = get_shape_size(Orientation::TopToBottom, &shape, FONT_SIZE, false);
        // The library assumes that each letter is as wide as it is high, which makes boxes too wide.
        size.x = size.x * 0.6 + 16.0;
        let style = StyleAttr::new(
            Color::fast("#555555"),
            1,
            Color::from_name(self.colour()),
            6,
            FONT_SIZE,
        );
        Element::create(shape, style, Orientation::TopToBottom, size)
    }
}
