//! `store log`

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::path::Path;

use store_core::{Context, Error, Store, StorePath};

use crate::expression::{Expression, Mode};
use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::ui;

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.value_name("PATH|EXPR").help(
    "An object or its derivation, a link such as `result`, or what `store build` takes [default: ./default.nix]"
)))]
pub(crate) struct Arguments {
    #[command(flatten)]
    expression: Expression,
}

pub(crate) fn run(Arguments { expression }: &Arguments, settings: Settings) -> Result {
    let store = Store::open_to_look(&settings.root)?;
    if let Some(object) = expression.as_path().and_then(|path| store.object_at(path)) {
        let derivation = match object.is_derivation() {
            true => Some(object.clone()),
            false => store.info(&object)?.deriver,
        };
        let not_built = || Error::input(format!("{object} was not built, so it has no log"));
        return print(&store, &derivation.ok_or_else(not_built)?);
    }
    let mut session = Session::new(settings, &expression.folder()?);
    (session.keep_lock, session.options.dry_run) = (true, true);
    let evaluation = expression.evaluate(session, Mode::default())?;
    let [mut derivation] = <[_; 1]>::try_from(evaluation.targets()?).map_err(|all| {
        Error::input(format!("the expression holds {}", ui::count(all.len(), "derivation")))
            .hint("choose one with -A")
    })?;
    // Its result may be remembered from another derivation, whose inputs came out the same.
    if !store.log_path(&derivation).exists() {
        let report = evaluation.realise(std::slice::from_ref(&derivation))?;
        let output = report.realised.values().flat_map(|it| it.outputs.values()).next();
        let deriver =
            output.map(|output| store.info(output)).transpose()?.and_then(|it| it.deriver);
        derivation = deriver.unwrap_or(derivation);
    }
    print(&store, &derivation)
}

fn print(store: &Store, derivation: &StorePath) -> Result {
    let path = store.log_path(derivation);
    if path.exists() {
        return Ok(copy_out(&path)?);
    }
    let hint = match store.read_derivation(derivation).map(|it| it.builder) {
        Ok(builder) if builder == "builtin:vm-test" => "a test's logs are in its report",
        Ok(builder) if builder.starts_with(b"builtin:") => {
            "store makes it without running a program"
        }
        _ => "it has not been built in this store",
    };
    Err(Error::input(format!("there is no log of {derivation}")).hint(hint).into())
}

/// A terminal gets it as text, and anything else byte for byte.
fn copy_out(path: &Path) -> store_core::Result<()> {
    let (mut log, is_terminal) =
        (BufReader::new(File::open(path).path_context("read", path)?), io::stdout().is_terminal());
    loop {
        let mut piece = Vec::new();
        log.by_ref().take(64 << 10).read_to_end(&mut piece).path_context("read", path)?;
        log.by_ref().take(64 << 10).read_until(b'\n', &mut piece).path_context("read", path)?;
        match is_terminal {
            _ if piece.is_empty() => return Ok(()),
            true => ui::print_exactly(ui::harmless(&String::from_utf8_lossy(&piece)).as_bytes())?,
            false => ui::print_exactly(&piece)?,
        }
    }
}
