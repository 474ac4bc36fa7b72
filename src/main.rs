//! The `store` command. This crate contains only the command line: it parses arguments and settings,
//! connects the other crates, and writes to the terminal. Each subcommand has a file in `commands/`.

mod commands;
mod error;
mod eviction;
mod flags;
mod help;
mod interrupt;
mod object_arguments;
mod output;
mod placeholder_report;
mod progress;
mod repl;
mod session;
mod settings;
mod static_glibc;
mod terminal;

use std::ffi::OsString;
use std::{env, process};

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::StoreCommand;
use crate::error::CommandError;
use crate::settings::GlobalFlags;

/// Builds software into an immutable store, and tests it on networks of virtual machines.
#[derive(Parser)]
#[command(name = "store", version)]
struct CommandLine {
    #[command(subcommand)]
    command: StoreCommand,
    #[command(flatten)]
    flags: GlobalFlags,
}

fn main() {
    static_glibc::use_only_built_in_name_services();
    let CommandLine { command, flags } = parse_command_line();
    store_http::report_pauses_with(terminal::eprint);
    let result = store_eval::with_large_stack(|| command.run(flags));
    let ran_out_of_space = result.as_ref().is_err_and(CommandError::ran_out_of_space);
    let status = interrupt::report_outcome(|| {
        result.map_or_else(|error| error.print().exit_status(), |()| 0)
    });
    eviction::finish(ran_out_of_space);
    interrupt::clean_up();
    process::exit(status)
}

/// Parses the process's arguments. Exits if they are wrong, or if they ask for help or the version.
fn parse_command_line() -> CommandLine {
    CommandLine::try_parse_from(arguments()).unwrap_or_else(|error| {
        // clap also reports `--help` as an error. So the arguments are parsed again here, with a
        // help text that lists the subcommands in groups. A run that needs no help thus spends no
        // time on building that text.
        let command = help::group_commands(CommandLine::command());
        command.try_get_matches_from(arguments()).err().unwrap_or(error).exit()
    })
}

/// Returns the process's arguments. `store suite` imitates the tool TestCov, and so accepts `-32`
/// and `-64`. These are flags that clap cannot parse, so they are rewritten here to `--32` and
/// `--64`.
fn arguments() -> impl Iterator<Item = OsString> {
    let mut subcommand = None;
    env::args_os().map(move |argument| {
        let text = argument.to_str().unwrap_or_default();
        if subcommand.is_none() && StoreCommand::has_subcommand(text) {
            subcommand = Some(text.to_owned());
        }
        if subcommand.as_deref() == Some("suite") && matches!(text, "-32" | "-64") {
            return format!("-{text}").into();
        }
        argument
    })
}
