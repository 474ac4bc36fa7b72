//! `store graph` draws what a store object refers to, or what a Nix expression is built from.

use std::fs;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use store_core::{Context, Error, ErrorCategory, Store, files};
use store_eval_host::{Expression, Variants, check_variant_names};
use store_inspect::DependencyGraph;

use crate::error::Result;
use crate::flags::expression::ExpressionFlags;
use crate::flags::variants::VariantFlags;
use crate::object_arguments::check_output_file;
use crate::session::Session;
use crate::settings::GlobalSettings;
use crate::terminal;

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.value_name("PATH|EXPR").help(
    "A store object, to draw its references; or a derivation, package or test, to draw its build inputs [default: ./default.nix]"
)))]
pub(crate) struct GraphArguments {
    #[command(flatten)]
    expression: ExpressionFlags,
    /// The output format [default: the extension of --output, or else dot]
    #[arg(long, value_enum, group = "kind")]
    format: Option<GraphFormat>,
    /// The same as --format dot
    #[arg(long, group = "kind")]
    dot: bool,
    /// The same as --format svg
    #[arg(long, group = "kind")]
    svg: bool,
    /// The same as --format json
    #[arg(long, group = "kind")]
    json: bool,
    /// Write the graph to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    variants: VariantFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum GraphFormat {
    Dot,
    Svg,
    Json,
}

pub(crate) fn run(arguments: &GraphArguments, settings: &GlobalSettings) -> Result {
    let store = Store::open_unpinned(&settings.store_directory)?;
    if let Some(file) = &arguments.output {
        check_output_file(&store, file)?;
    }
    let format = arguments.format()?;
    let expression = arguments.expression.to_expression();
    let graph = match expression.as_path().and_then(|path| store.object_at(path)) {
        Some(object) => DependencyGraph::new(&store, &[object])?,
        None => {
            graph_of_expression(&store, &expression, arguments.variants.to_variants(), settings)?
        }
    };
    let text = match format {
        GraphFormat::Dot => graph.to_dot(),
        GraphFormat::Svg => graph.to_svg()?,
        GraphFormat::Json => graph.to_json(),
    };
    Ok(write_output(arguments.output.as_deref(), &text)?)
}

impl GraphArguments {
    fn format(&self) -> store_core::Result<GraphFormat> {
        let extension = self.output.as_ref().and_then(|file| file.extension()?.to_str());
        if let Some(extension @ ("png" | "pdf" | "jpg")) = extension {
            return Err(Error::input(format!(
                "a graph can be written as DOT, SVG or JSON, but not as {extension}"
            ))
            .hint(format!("Graphviz can convert the graph: `store graph … | dot -T{extension}`")));
        }
        let shorthands = [
            (self.dot, GraphFormat::Dot),
            (self.svg, GraphFormat::Svg),
            (self.json, GraphFormat::Json),
        ];
        let from_shorthand =
            shorthands.into_iter().find_map(|(is_set, format)| is_set.then_some(format));
        let from_extension =
            extension.and_then(|extension| GraphFormat::from_str(extension, true).ok());
        Ok(self.format.or(from_shorthand).or(from_extension).unwrap_or(GraphFormat::Dot))
    }
}

fn graph_of_expression(
    store: &Store,
    expression: &Expression,
    variants: Variants,
    settings: &GlobalSettings,
) -> Result<DependencyGraph> {
    let evaluate = |variants| {
        let mut session = Session::new(settings.clone(), &expression.directory()?);
        session.keep_lock_file = true;
        session.variants = variants;
        session.evaluate(expression)
    };
    let evaluation = evaluate(variants)?;
    let targets = evaluation.targets()?;
    if targets.is_empty() {
        return Err(Error::input("the expression holds no derivation").into());
    }
    check_variant_names(&[(&evaluation, targets.clone())])?;
    let mut graph = DependencyGraph::new(store, &targets)?;
    // If some packages are built differently (`--variant`) or replaced, highlight what that changes.
    if evaluation.has_variants() {
        let original = evaluate(Variants::disabled())?;
        graph.mark_changes(&store.closure(&original.targets()?)?);
    }
    Ok(graph)
}

fn write_output(file: Option<&Path>, text: &str) -> store_core::Result<()> {
    let Some(file) = file.filter(|file| *file != Path::new("-")) else {
        return terminal::print_bytes(text.as_bytes());
    };
    // A pipe or a device is written directly.
    if file.exists() && !file.is_file() {
        return fs::write(file, text).path_context("write", file);
    }
    files::write_atomically(file, text.as_bytes())
        .map_err(|error| error.with_category(ErrorCategory::Input))
}
