//! `store forks`

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use serde_json::json;
use store_core::{Context, Error, ErrorCategory};
use store_driver::Forks;

use super::vm;
use crate::expression::{Expression, Mode};
use crate::failure::Result;
use crate::machines::MachineFlags;
use crate::session::Session;
use crate::settings::Settings;
use crate::variants::Variants;
use crate::{interrupt, ui};

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.value_name("SPEC")))]
#[command(mut_arg("rerun", |rerun| rerun.help("Run testScript even if the store has its snapshot")))]
pub(crate) struct Arguments {
    #[command(flatten)]
    expression: Expression,
    /// Where to listen [default: in a folder of its own]
    #[arg(long, value_name = "PATH", help_heading = None)]
    socket: Option<PathBuf>,
    /// End when standard input does, as it does when the caller has gone
    #[arg(long, help_heading = None)]
    until_eof: bool,
    #[command(flatten)]
    machines: MachineFlags,
    /// Print the socket's path and the machines' names as JSON
    #[arg(long, help_heading = None)]
    json: bool,
    #[command(flatten)]
    variants: Variants,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let &Arguments { ref expression, ref socket, until_eof, ref machines, json, ref variants } =
        arguments;
    let mut session = Session::new(settings, &expression.folder()?);
    let scratch = session.store()?.scratch()?;
    // The store's own folder may be too long for a socket's address. Only its owner may enter this one.
    let private = tempfile::Builder::new()
        .prefix("store-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir();
    let private = private.context("create a temporary folder")?;
    let address = socket.clone().unwrap_or_else(|| private.path().join("socket"));
    let listener = UnixListener::bind(private.path().join("socket"))
        .path_context("listen in", private.path())?;
    interrupt::remove_at_end(private.path());
    if let Some(link) = socket {
        std::os::unix::fs::symlink(private.path().join("socket"), link)
            .path_context("create", link)
            .map_err(|it| it.with_category(ErrorCategory::Input))?;
        interrupt::remove_at_end(link);
    }
    let on_ready = Box::new(move |machines: Vec<&str>| {
        let path = address.to_string_lossy();
        let _ = ui::print(if json {
            json!({ "socket": path, "machines": machines }).to_string()
        } else {
            path.into()
        });
    });
    if until_eof {
        std::thread::spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            interrupt::finish();
            std::process::exit(0);
        });
    }
    interrupt::expect();
    ui::keep_plain();
    machines.configure(&mut session);
    session.variants = variants.clone();
    let forks = Forks { listener, folder: scratch.path().to_owned(), on_ready };
    session.tests.forks = Some(Arc::new(forks));

    let evaluation = expression.evaluate_in(Rc::new(session), Mode::default())?;
    let [spec] = evaluation.values[..] else {
        return Err(Error::input("forks are of one spec at a time").into());
    };
    let test = evaluation.only_test(spec)?;
    vm::check(&evaluation, expression, &evaluation.realise(&[evaluation.derivation(test)?])?)
}
