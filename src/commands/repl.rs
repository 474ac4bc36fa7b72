//! `store repl` evaluates Nix expressions interactively. The loop itself is in the module `crate::repl`.

use store_eval_host::current_directory;

use crate::error::Result;
use crate::flags::expression::ExpressionFlags;
use crate::session::Session;
use crate::settings::GlobalSettings;

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.help(
    "A Nix file, a directory that has default.nix, or a Nix expression, whose attributes are brought into scope"
)))]
pub(crate) struct ReplArguments {
    #[command(flatten)]
    expression: ExpressionFlags,
}

pub(crate) fn run(arguments: &ReplArguments, settings: GlobalSettings) -> Result {
    let expression = arguments.expression.to_expression();
    // Unlike other subcommands, this one does not load `./default.nix` by default.
    let directory =
        if expression.text.is_some() { expression.directory()? } else { current_directory()? };
    crate::repl::run(&expression, Session::new(settings, &directory))
}
