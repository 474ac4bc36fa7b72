//! The argument `EXPR` and its flags, which every subcommand that evaluates Nix code takes.

use std::ffi::OsString;

use store_eval_host::Expression;

#[derive(clap::Args)]
pub(crate) struct ExpressionFlags {
    /// A Nix file, a directory that has default.nix, or a Nix expression [default: ./default.nix]
    #[arg(value_name = "EXPR", allow_negative_numbers = true)]
    text: Option<OsString>,
    /// Treat the positional argument as a Nix expression, even if a file has that name
    #[arg(short = 'E', long = "expr", requires = "text")]
    is_code: bool,
    /// Select this attribute path from the value of the Nix file or expression; may be repeated
    #[arg(short = 'A', long = "attr", value_name = "ATTR")]
    attribute_paths: Vec<String>,
    /// If the Nix file or expression is a function, pass it the value of EXPR as the argument NAME
    #[arg(long, num_args = 2, value_names = ["NAME", "EXPR"], allow_hyphen_values = true)]
    arg: Vec<OsString>,
    /// If the Nix file or expression is a function, pass it STRING as the argument NAME
    #[arg(long, num_args = 2, value_names = ["NAME", "STRING"], allow_hyphen_values = true)]
    argstr: Vec<OsString>,
    /// Add an entry to the search path that `import <NAME>` uses, ahead of NIX_PATH
    #[arg(short = 'I', long = "include", value_name = "[NAME=]PATH")]
    include: Vec<String>,
    /// Show the full stack trace of an evaluation error
    #[arg(long)]
    show_trace: bool,
}

impl ExpressionFlags {
    pub(crate) fn to_expression(&self) -> Expression {
        Expression {
            text: self.text.clone(),
            is_code: self.is_code,
            attribute_paths: self.attribute_paths.clone(),
            code_arguments: pairs(&self.arg),
            string_arguments: pairs(&self.argstr),
            search_path: self.include.clone(),
            show_trace: self.show_trace,
        }
    }
}

/// Groups the values of a flag that takes two values, which clap delivers as one flat list.
fn pairs(values: &[OsString]) -> Vec<(OsString, OsString)> {
    values.chunks_exact(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect()
}
