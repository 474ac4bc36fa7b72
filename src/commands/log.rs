//! `store log` prints the log of the build that has produced a store object or an expression's output.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::path::Path;
use std::slice;

use store_core::{Context, Error, Store, StorePath};
use store_eval_host::Expression;

use crate::error::Result;
use crate::flags::expression::ExpressionFlags;
use crate::session::Session;
use crate::settings::GlobalSettings;
use crate::terminal;

const CHUNK_SIZE: u64 = 64 << 10;

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.value_name("PATH|EXPR").help(
    "A store object, its derivation, a link such as `result`, or a Nix file or expression [default: ./default.nix]"
)))]
pub(crate) struct LogArguments {
    #[command(flatten)]
    expression: ExpressionFlags,
}

pub(crate) fn run(arguments: &LogArguments, settings: GlobalSettings) -> Result {
    let store = Store::open_unpinned(&settings.store_directory)?;
    let expression = arguments.expression.to_expression();
    let Some(object) = expression.as_path().and_then(|path| store.object_at(path)) else {
        return print_log_of_expression(&store, &expression, settings);
    };
    if object.is_derivation() {
        return print_log(&store, &object);
    }
    match store.info(&object)?.deriver {
        Some(derivation) => print_log(&store, &derivation),
        None => Err(Error::input(format!("{object} was not built, so it has no log")).into()),
    }
}

fn print_log_of_expression(
    store: &Store,
    expression: &Expression,
    settings: GlobalSettings,
) -> Result {
    let mut session = Session::new(settings, &expression.directory()?);
    session.keep_lock_file = true;
    session.build_options.dry_run = true;
    let evaluation = session.evaluate(expression)?;
    let targets = evaluation.targets()?;
    let [derivation] = &targets[..] else {
        let message =
            format!("the expression holds {}", terminal::pluralise(targets.len(), "derivation"));
        return Err(Error::input(message).hint("choose one with -A").into());
    };
    if !store.log_path(derivation).exists() {
        // The output may be cached from another derivation whose inputs had the same contents. A dry run
        // finds that output, and the output names the derivation that really built it.
        let report = evaluation.realise(slice::from_ref(derivation))?;
        if let Some(output) =
            report.realised.values().flat_map(|realised| realised.outputs.values()).next()
            && let Some(deriver) = store.info(output)?.deriver
        {
            return print_log(store, &deriver);
        }
    }
    print_log(store, derivation)
}

fn print_log(store: &Store, derivation: &StorePath) -> Result {
    let file = store.log_path(derivation);
    if file.exists() {
        return Ok(copy_to_stdout(&file)?);
    }
    let hint = match store.read_derivation(derivation).map(|derivation| derivation.builder) {
        Ok(builder) if builder == "builtin:vm-test" => "a test's logs are in its report",
        Ok(builder) if builder.starts_with(b"builtin:") => {
            "store creates this object itself, without running a program"
        }
        _ => "it has not been built in this store",
    };
    Err(Error::input(format!("there is no log of {derivation}")).hint(hint).into())
}

/// Copies a log to standard output. On a terminal, control characters are replaced. A file or a
/// pipe gets the log byte for byte.
fn copy_to_stdout(file: &Path) -> store_core::Result<()> {
    let mut log = BufReader::new(File::open(file).path_context("read", file)?);
    let is_terminal = io::stdout().is_terminal();
    loop {
        // Each chunk is extended to the end of a line, so that it does not split a UTF-8 character.
        let mut chunk = Vec::new();
        log.by_ref().take(CHUNK_SIZE).read_to_end(&mut chunk).path_context("read", file)?;
        log.by_ref().take(CHUNK_SIZE).read_until(b'\n', &mut chunk).path_context("read", file)?;
        if chunk.is_empty() {
            return Ok(());
        }
        if is_terminal {
            chunk = terminal::sanitise(&String::from_utf8_lossy(&chunk)).into_bytes();
        }
        terminal::print_bytes(&chunk)?;
    }
}
