//! One file for each command: its arguments, and one function that runs it.

mod add;
mod build;
mod doctor;
mod eval;
mod lock;
mod mount;
mod repl;
mod vm;

use std::num::NonZero;
use std::path::PathBuf;

use crate::failure::Result;
use crate::session::Session;
use crate::settings::{Flags, Settings};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print the value of a Nix expression
    Eval(eval::Arguments),
    /// Build derivations, link `result`, and print their outputs' paths
    Build(build::Arguments),
    /// Run a test on virtual machines, and link `result` to its report
    Vm(vm::Arguments),
    /// Copy files or folders into the store, and print their paths
    Add(add::Arguments),
    /// Mount the store, or some closures, read-only until interrupted
    Mount(mount::Arguments),
    /// Pin in store.lock the Debian packages that an expression needs
    Lock(lock::Arguments),
    /// Evaluate Nix at a prompt, with `pkgs` and `lib` in scope
    Repl(repl::Arguments),
    /// Say what this host can do, and how to mend what it cannot
    Doctor(doctor::Arguments),
}

/// What `build` and `vm` share.
#[derive(clap::Args)]
struct Building {
    /// How many builds to run at once [default: the number of cores]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZero<usize>>,
    /// After a failure, go on with what does not depend on it
    #[arg(short, long)]
    keep_going: bool,
    /// The link to the result
    #[arg(short, long, value_name = "LINK", default_value = "result")]
    out_link: PathBuf,
    /// Make no link
    #[arg(long, conflicts_with = "out_link")]
    no_link: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl Command {
    pub(crate) fn run(self, flags: Flags) -> Result {
        let settings = Settings::load(flags)?;
        match self {
            Self::Eval(arguments) => eval::run(&arguments, settings),
            Self::Build(arguments) => build::run(&arguments, settings),
            Self::Vm(arguments) => vm::run(&arguments, settings),
            Self::Add(arguments) => add::run(&arguments, settings),
            Self::Mount(arguments) => mount::run(&arguments, &settings),
            Self::Lock(arguments) => lock::run(&arguments, settings),
            Self::Repl(arguments) => repl::run(&arguments, settings),
            Self::Doctor(arguments) => doctor::run(&arguments, settings),
        }
    }
}

impl Building {
    fn configure(&self, session: &mut Session) {
        session.options.jobs = self.jobs.map_or(session.options.jobs, usize::from);
        session.options.keep_going = self.keep_going;
    }

    /// The link's name with `suffix`, unless none is wanted.
    fn link(&self, suffix: &str) -> Option<PathBuf> {
        let mut name = self.out_link.components().collect::<PathBuf>().into_os_string();
        name.push(suffix);
        (!self.no_link).then(|| name.into())
    }
}
