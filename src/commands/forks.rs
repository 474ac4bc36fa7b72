//! `store forks` boots the machines of a spec (a Nix file that describes a test), runs the test
//! script once, and then listens on a Unix socket. Each client of the socket, such as the pytest
//! plugin, gets its own *fork*: an independent running copy of the machines, in the state in which
//! the script left them.

use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::{io, process, thread};

use serde_json::json;
use store_core::{Context, Error, ErrorCategory};
use store_driver::{ForkServerSettings, TestSelection};
use store_eval_host::{
    EvalMode, Evaluation, HostServices, check_variant_names, current_directory, find_tests,
    is_test_failure,
};

use crate::error::{CommandError, Result};
use crate::flags::expression::ExpressionFlags;
use crate::flags::machines::MachineFlags;
use crate::flags::variants::VariantFlags;
use crate::session::Session;
use crate::settings::GlobalSettings;
use crate::{eviction, interrupt, output, terminal};

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.value_name("SPEC").help(
    "The test's spec: a Nix file, a directory that has default.nix, or a Nix expression [default: ./default.nix]"
)))]
#[command(mut_arg("rerun", |rerun| rerun.help("Run testScript even if a snapshot of the machines after it is cached")))]
pub(crate) struct ForksArguments {
    #[command(flatten)]
    expression: ExpressionFlags,
    /// The path of the socket to listen on [default: a path in a new temporary directory]
    #[arg(long, value_name = "PATH", help_heading = None)]
    socket: Option<PathBuf>,
    /// Exit when standard input is closed, for example because the calling process has ended
    #[arg(long, help_heading = None)]
    until_eof: bool,
    #[command(flatten)]
    machines: MachineFlags,
    /// Print the socket's path and the machines' names as JSON
    #[arg(long, help_heading = None)]
    json: bool,
    #[command(flatten)]
    variants: VariantFlags,
}

pub(crate) fn run(arguments: &ForksArguments, settings: GlobalSettings) -> Result {
    let expression = arguments.expression.to_expression();
    let mut session = Session::new(settings, &expression.directory()?);
    let scratch = session.store()?.scratch()?;

    // A path in the store directory may be too long for a socket address. So the socket is in a private
    // temporary directory, and the path from `--socket` is a symbolic link to it.
    let socket_directory = tempfile::Builder::new()
        .prefix("store-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir()
        .context("create a temporary directory")?;
    let socket = socket_directory.path().join("socket");
    let listener =
        UnixListener::bind(&socket).path_context("listen in", socket_directory.path())?;
    interrupt::remove_on_exit(socket_directory.path());
    if let Some(link) = &arguments.socket {
        symlink(&socket, link)
            .path_context("create", link)
            .map_err(|error| error.with_category(ErrorCategory::Input))?;
        interrupt::remove_on_exit(link);
    }

    let address = arguments.socket.as_ref().unwrap_or(&socket).to_string_lossy().into_owned();
    let as_json = arguments.json;
    let on_ready = Box::new(move |machines: Vec<&str>| {
        // This subcommand usually ends by a signal, and so never reaches the eviction in `main`.
        eviction::finish_building();
        let _ = if as_json {
            output::print_json(&json!({ "socket": address, "machines": machines }))
        } else {
            terminal::print(&address)
        };
    });
    if arguments.until_eof {
        thread::spawn(exit_at_end_of_stdin);
    }
    interrupt::treat_signal_as_success();
    terminal::disable_status_line();
    arguments.machines.apply_to(&mut session);
    session.variants = arguments.variants.to_variants();
    session.test_settings.forks = Some(Arc::new(ForkServerSettings {
        listener,
        directory: scratch.path().to_owned(),
        on_ready,
    }));

    let session = Rc::new(session);
    let evaluation = Evaluation::new(&expression, session.clone(), EvalMode::default())?;
    let [spec] = evaluation.values[..] else {
        return Err(Error::input("`store forks` takes one spec at a time").into());
    };
    let targets = vec![evaluation.derivation_path(evaluation.require_test(spec)?)?];
    let tests = find_tests(&evaluation, &expression, false)?;
    check_variant_names(&[(&evaluation, targets.clone())])?;
    let mut selection = TestSelection::default();
    selection
        .line_locators
        .insert(targets[0].clone(), tests[0].line_locator(&current_directory()?));
    // The clients are served inside this call, as part of running the test's derivation.
    let report = session.new_builder(selection)?.realise(&targets, session.build_options);
    if let Some(failure) = report.failures.iter().find(|failure| is_test_failure(failure)) {
        return Err(CommandError::Unprinted(tests[0].errors(evaluation.store()?, failure)));
    }
    Ok(evaluation.check(&report)?)
}

fn exit_at_end_of_stdin() {
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    interrupt::clean_up();
    process::exit(0);
}
