//! `store completions` prints the script that makes a shell complete the subcommands and flags of `store`.

use clap::CommandFactory;
use clap_complete::Shell;

use crate::error::Result;
use crate::{CommandLine, terminal};

#[derive(clap::Args)]
pub(crate) struct CompletionsArguments {
    /// The shell to print the completion script for
    shell: Shell,
}

pub(crate) fn run(arguments: &CompletionsArguments) -> Result {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut CommandLine::command(), "store", &mut script);
    Ok(terminal::print_bytes(&script)?)
}
