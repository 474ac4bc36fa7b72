//! `store completions`

use clap::CommandFactory;
use clap_complete::Shell;

use crate::failure::Result;
use crate::ui;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The shell that is to source it
    shell: Shell,
}

pub(crate) fn run(arguments: &Arguments) -> Result {
    let mut script = Vec::new();
    clap_complete::generate(
        arguments.shell,
        &mut crate::Arguments::command(),
        "store",
        &mut script,
    );
    Ok(ui::print_exactly(&script)?)
}
