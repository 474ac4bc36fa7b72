//! The `store` command.

mod amounts;
mod cluster;
mod commands;
mod converge;
mod coverage;
mod expression;
mod failure;
mod host;
mod ignored;
mod interrupt;
mod library;
mod limits;
mod link;
mod machines;
mod outlook;
mod own_key;
mod primitives;
mod python;
mod realise;
mod script;
mod session;
mod settings;
mod sharing;
mod subject;
mod targets;
mod ui;
mod unfinished;
mod variants;

use std::process::ExitCode;

use clap::Parser;

use crate::commands::Command;
use crate::settings::Flags;

/// Builds software into an immutable store, and tests it on networks of virtual machines.
#[derive(Parser)]
#[command(name = "store", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: Flags,
}

fn main() -> ExitCode {
    let Arguments { command, flags } = Arguments::parse_from(commands::words());
    let result = store_eval::with_large_stack(|| command.run(flags));
    interrupt::finish();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}
