//! `store graph`

mod svg;

use std::collections::HashMap;
use std::fmt::Write;
use std::path::PathBuf;

use serde_json::json;
use store_core::{Blame, Store, StorePath, files};

use crate::expression::{Expression, Mode};
use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::ui;

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.value_name("PATH|EXPR").help(
    "An object, for what it refers to, or a derivation, package or spec, for what it is built from [default: ./default.nix]"
)))]
pub(crate) struct Arguments {
    #[command(flatten)]
    expression: Expression,
    /// [default: that of the output's name, or else dot]
    #[arg(long, value_enum, group = "kind")]
    format: Option<Format>,
    /// The same as --format dot
    #[arg(long, group = "kind")]
    dot: bool,
    /// The same as --format svg
    #[arg(long, group = "kind")]
    svg: bool,
    /// The same as --format json
    #[arg(long, group = "kind")]
    json: bool,
    /// Write to this file, and not to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Dot,
    Svg,
    Json,
}

struct Node {
    path: StorePath,
    /// The positions of those that it refers to, apart from itself.
    references: Vec<usize>,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let Arguments { expression, output, .. } = arguments;
    let store = Store::open_to_look(&settings.root)?;
    output.iter().try_for_each(|file| crate::subject::check_output(&store, file))?;
    let ending = output.as_ref().and_then(|file| file.extension()?.to_str());
    if let Some(ending @ ("png" | "pdf" | "jpg")) = ending {
        let problem =
            store_core::Error::input(format!("a graph is DOT, SVG or JSON, not {ending}"));
        return Err(problem
            .hint(format!("Graphviz makes one: `store graph … | dot -T{ending}`"))
            .into());
    }
    let nodes = match expression.as_path().and_then(|path| store.object_at(path)) {
        Some(object) => nodes(&store, &[object])?,
        None => {
            let mut session = Session::new(settings, &expression.folder()?);
            session.keep_lock = true;
            let evaluation = expression.evaluate(session, Mode::default())?;
            match evaluation.targets()? {
                none if none.is_empty() => {
                    return Err(
                        store_core::Error::input("the expression holds no derivation").into()
                    );
                }
                targets => nodes(&store, &targets)?,
            }
        }
    };
    let text = match arguments.format() {
        Format::Dot => dot(&nodes),
        Format::Svg => svg::draw(&nodes)?,
        Format::Json => as_json(&nodes),
    };
    Ok(match output.as_ref().filter(|file| *file != "-") {
        Some(file) if file.is_file() || !file.exists() => {
            files::write_atomically(file, text.as_bytes()).map_err(|it| it.blaming(Blame::Input))
        }
        Some(file) => store_core::Context::at(std::fs::write(file, text), "write", file),
        None => ui::print_exactly(text.as_bytes()),
    }?)
}

impl Arguments {
    fn format(&self) -> Format {
        let flags = [(self.dot, Format::Dot), (self.svg, Format::Svg), (self.json, Format::Json)];
        let flagged = flags.into_iter().find_map(|(is_set, format)| is_set.then_some(format));
        let ending = self.output.as_ref().and_then(|file| file.extension()?.to_str());
        let named = ending.and_then(|ending| clap::ValueEnum::from_str(ending, true).ok());
        self.format.or(flagged).or(named).unwrap_or(Format::Dot)
    }
}

impl Node {
    /// Like the path, it has no character that DOT or XML would have to escape.
    fn label(&self) -> &str {
        self.path.name().trim_end_matches(".drv")
    }

    fn colour(&self) -> &'static str {
        match self.path.is_derivation() {
            _ if self.label().starts_with("debian-") => "#f6dde4",
            true => "#dbe9f6",
            false => "#e4f0dc",
        }
    }
}

fn nodes(store: &Store, tops: &[StorePath]) -> Result<Vec<Node>> {
    let closure = store.closure(tops)?;
    let positions: HashMap<_, _> = closure.iter().zip(0..).collect();
    let nodes = closure.iter().map(|path| {
        let references = store.info(path)?.references;
        let references = references.iter().filter(|it| *it != path).map(|it| positions[it]);
        Ok(Node { path: path.clone(), references: references.collect() })
    });
    nodes.collect()
}

fn dot(nodes: &[Node]) -> String {
    let mut text =
        "digraph store {\n  rankdir=LR;\n  node [shape=box, style=\"filled,rounded\"];\n"
            .to_owned();
    for node in nodes {
        let (path, label, colour) = (&node.path, node.label(), node.colour());
        let _ = writeln!(text, "  \"{path}\" [label=\"{label}\", fillcolor=\"{colour}\"];");
        for reference in &node.references {
            let _ = writeln!(text, "  \"{path}\" -> \"{}\";", nodes[*reference].path);
        }
    }
    text + "}\n"
}

fn as_json(nodes: &[Node]) -> String {
    let described = nodes.iter().map(|node| {
        let references: Vec<_> =
            node.references.iter().map(|at| nodes[*at].path.to_string()).collect();
        json!({ "path": node.path.to_string(), "name": node.label(), "references": references })
    });
    format!("{}\n", json!(described.collect::<Vec<_>>()))
}
