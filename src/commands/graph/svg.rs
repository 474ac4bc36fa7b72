//! Draws a graph without Graphviz.

use layout::backends::svg::SVGWriter;
use layout::core::base::Orientation;
use layout::core::color::Color;
use layout::core::style::StyleAttr;
use layout::std_shapes::render::get_shape_size;
use layout::std_shapes::shapes::{Arrow, Element, ShapeKind};
use layout::topo::layout::VisualGraph;
use store_core::{Error, Result};

use super::Node;

/// Past these, laying out takes long, and nobody could read the picture.
const MOST_NODES: usize = 500;
const MOST_EDGES: usize = 2000;
const FONT_SIZE: usize = 14;

pub(super) fn draw(nodes: &[Node]) -> Result<String> {
    let edges: usize = nodes.iter().map(|node| node.references.len()).sum();
    if nodes.len() > MOST_NODES || edges > MOST_EDGES {
        let count = nodes.len();
        return Err(Error::input(format!(
            "the graph has {count} nodes and {edges} edges; a picture may have {MOST_NODES} and {MOST_EDGES}"
        ))
        .hint("give the DOT to Graphviz, or draw a part"));
    }
    let mut graph = VisualGraph::new(Orientation::LeftToRight);
    let handles = nodes.iter().map(|node| {
        let shape = ShapeKind::new_box(&node.label);
        let mut size = get_shape_size(Orientation::TopToBottom, &shape, FONT_SIZE, false);
        // The library takes each letter to be as wide as it is high.
        size.x = size.x * 0.6 + 16.0;
        let look = StyleAttr::new(
            Color::fast("#555555"),
            1,
            Color::from_name(node.colour()),
            6,
            FONT_SIZE,
        );
        graph.add_node(Element::create(shape, look, Orientation::TopToBottom, size))
    });
    let handles: Vec<_> = handles.collect();
    for (node, from) in nodes.iter().zip(&handles) {
        for to in &node.references {
            graph.add_edge(Arrow::simple(""), *from, handles[*to]);
        }
    }
    let mut picture = SVGWriter::new();
    graph.do_it(false, false, false, &mut picture);
    Ok(picture.finalize())
}
