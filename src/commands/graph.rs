//! `store graph`

mod svg;

use std::collections::HashMap;
use std::fmt::Write;
use std::path::PathBuf;

use serde_json::json;
use store_core::{ErrorCategory, Store, StorePath, files};

use crate::expression::{Expression, Mode};
use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::ui;
use crate::variants::{self, Variants};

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
    #[command(flatten)]
    variants: Variants,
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
    /// Like the path, it has no character that DOT or XML would have to escape.
    label: String,
    variants: Vec<String>,
    /// The graph without variants and replacements lacks it.
    is_changed: bool,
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
        None => evaluated(&store, arguments, &settings)?,
    };
    let text = match arguments.format() {
        Format::Dot => dot(&nodes),
        Format::Svg => svg::draw(&nodes)?,
        Format::Json => as_json(&nodes),
    };
    Ok(match output.as_ref().filter(|file| *file != "-") {
        Some(file) if file.is_file() || !file.exists() => {
            files::write_atomically(file, text.as_bytes())
                .map_err(|it| it.with_category(ErrorCategory::Input))
        }
        Some(file) => store_core::Context::path_context(std::fs::write(file, text), "write", file),
        None => ui::print_exactly(text.as_bytes()),
    }?)
}

fn evaluated(store: &Store, arguments: &Arguments, settings: &Settings) -> Result<Vec<Node>> {
    let evaluate = |variants| {
        let mut session = Session::new(settings.clone(), &arguments.expression.folder()?);
        (session.keep_lock, session.variants) = (true, variants);
        arguments.expression.evaluate(session, Mode::default())
    };
    let evaluation = evaluate(arguments.variants.clone())?;
    let targets = evaluation.targets()?;
    if targets.is_empty() {
        return Err(store_core::Error::input("the expression holds no derivation").into());
    }
    variants::check(&[(&evaluation, targets.clone())])?;
    let mut nodes = nodes(store, &targets)?;
    if !evaluation.host.tally.borrow().is_empty() {
        let plain = evaluate(Variants::off())?;
        let before = store.closure(&plain.targets()?)?;
        nodes.iter_mut().for_each(|node| node.is_changed = !before.contains(&node.path));
    }
    Ok(nodes)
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
    fn name(&self) -> &str {
        self.path.name().trim_end_matches(".drv")
    }

    fn colour(&self) -> &'static str {
        match self.path.is_derivation() {
            _ if !self.variants.is_empty() => "#ffb95e",
            _ if self.is_changed => "#ffe9a8",
            _ if self.name().starts_with("debian-") => "#f6dde4",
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
        let label = variants::label(store, path, path.name().trim_end_matches(".drv"));
        Ok(Node {
            path: path.clone(),
            references: references.collect(),
            label: label.replace(['"', '\\', '<', '>', '&'], "_"),
            variants: variants::of(store, path),
            is_changed: false,
        })
    });
    nodes.collect()
}

fn dot(nodes: &[Node]) -> String {
    let mut text =
        "digraph store {\n  rankdir=LR;\n  node [shape=box, style=\"filled,rounded\"];\n"
            .to_owned();
    for node in nodes {
        let (path, label, colour) = (&node.path, &node.label, node.colour());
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
        json!({
            "path": node.path.to_string(),
            "name": node.name(),
            "references": references,
            "variants": node.variants,
            "changed": node.is_changed,
        })
    });
    format!("{}\n", json!(described.collect::<Vec<_>>()))
}
