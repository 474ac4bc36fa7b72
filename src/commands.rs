//! One file for each command: its arguments, and one function that runs it.

mod add;
mod build;
mod completions;
mod converge;
mod coverage;
mod doctor;
mod eval;
mod export;
mod fetch;
mod forks;
mod gc;
mod graph;
mod import;
mod init;
mod key;
mod lock;
mod log;
mod man;
mod mount;
mod path_info;
mod push;
mod repl;
mod run;
mod serve;
mod stubs;
mod suite;
mod verify;
mod vm;
mod why_depends;
mod worker;

use std::ffi::OsString;
use std::path::PathBuf;

use crate::cluster::ClusterFlags;
use crate::failure::Result;
use crate::limits::LimitSettings;
use crate::link::LinkFlags;
use crate::session::Session;
use crate::settings::{Flags, Settings};
use crate::variants::Variants;

// Building the arguments of all commands would be a tenth of a short run. A doc comment on a struct
// of arguments replaces its command's description, so those have plain comments.
#[derive(clap::Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
    /// Print the value of a Nix expression
    Eval(eval::Arguments),
    /// Build derivations, link `result`, and print their outputs' paths
    Build(build::Arguments),
    /// Run tests on virtual machines, and link `result` to their report
    Vm(vm::Arguments),
    /// Prepare a spec's network, and give each client of a socket its own fork of it
    Forks(forks::Arguments),
    /// Find out whether a configuration script is idempotent, and converges
    Converge(converge::Arguments),
    /// Run a Test-Comp suite against a C program, with TestCov's flags and files
    Suite(suite::Arguments),
    /// Write a first spec, as default.nix
    Init(init::Arguments),
    /// Write the types of the script API, for an editor or a type checker
    Stubs(stubs::Arguments),
    /// Run a command in a sandbox, with some packages and copies of some files
    Run(run::Arguments),
    /// Merge the coverage of several results into one report
    Coverage(coverage::Arguments),
    /// Copy files or folders into the store, and print their paths
    Add(add::Arguments),
    /// Print the log of a build
    Log(log::Arguments),
    /// Show objects, their closures and their sizes
    PathInfo(path_info::Arguments),
    /// Show why one object needs another
    WhyDepends(why_depends::Arguments),
    /// Draw what an object refers to, or what an expression is built from
    Graph(graph::Arguments),
    /// Remove the objects that no link and no running process keeps
    Gc(gc::Arguments),
    /// Check that objects still hold what they did, and mend those that do not
    Verify(verify::Arguments),
    /// Write closures to one file
    Export(export::Arguments),
    /// Add what `store export` wrote
    Import(import::Arguments),
    /// Send results, packages and roots to a cache, signed
    Push(push::Arguments),
    /// Get objects, with all that they refer to, from the caches of --substituter
    Fetch(fetch::Arguments),
    /// Be a cache for other hosts, and for Nix, Bazel, sccache and ccache, in a store of its own
    Serve(serve::Arguments),
    /// Print the public key that other hosts have to trust, and make the key if need be
    Key(key::Arguments),
    /// Mount the store, or some closures, read-only until interrupted
    Mount(mount::Arguments),
    /// Pin in store.lock the Debian packages that an expression needs
    Lock(lock::Arguments),
    /// Evaluate Nix at a prompt, with `pkgs` and `lib` in scope
    Repl(repl::Arguments),
    /// Say what this host can do, and how to mend what it cannot
    Doctor(doctor::Arguments),
    /// Print the completions for a shell
    Completions(completions::Arguments),
    /// Write the man pages into a folder
    Man(man::Arguments),
    /// What `--remote` has a cluster run
    #[command(hide = true)]
    Worker,
}

// What `build` and `vm` share.
#[derive(clap::Args)]
struct Building {
    /// How many builds and tests to run at once [default: the number of cores, and 64 on a cluster]
    #[arg(short, long, value_name = "N", value_parser = jobs)]
    jobs: Option<usize>,
    /// After a failure, go on with what does not depend on it
    #[arg(short, long)]
    keep_going: bool,
    #[command(flatten)]
    link: LinkFlags,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Say what would be downloaded and built, and do none of it
    #[arg(long)]
    dry_run: bool,
    /// Say why each thing has to be built
    #[arg(long)]
    explain: bool,
    /// Show all that builds and guests print, as they do
    #[arg(short = 'L', long)]
    print_build_logs: bool,
    #[command(flatten)]
    limits: LimitSettings,
    #[command(flatten)]
    variants: Variants,
    #[command(flatten)]
    cluster: ClusterFlags,
}

/// The command line, in which TestCov's `-32` and `-64` have the second dash that a long flag needs.
pub(crate) fn words() -> impl Iterator<Item = OsString> {
    let mut command = None;
    std::env::args_os().map(move |word| {
        let text = word.to_str().unwrap_or_default();
        if command.is_none() && <Command as clap::Subcommand>::has_subcommand(text) {
            command = Some(text.to_owned());
        }
        match (command.as_deref(), text) {
            (Some("suite"), "-32" | "-64") => format!("-{text}").into(),
            _ => word,
        }
    })
}

impl Command {
    pub(crate) fn run(self, flags: Flags) -> Result {
        let settings = || Settings::load(flags);
        match self {
            Self::Worker => worker::run(),
            Self::Completions(arguments) => completions::run(&arguments),
            Self::Man(arguments) => man::run(&arguments),
            Self::Eval(arguments) => eval::run(&arguments, settings()?),
            Self::Build(arguments) => build::run(&arguments, settings()?),
            Self::Vm(arguments) => vm::run(&arguments, settings()?),
            Self::Forks(arguments) => forks::run(&arguments, settings()?),
            Self::Converge(arguments) => converge::run(&arguments, settings()?),
            Self::Suite(arguments) => suite::run(&arguments, settings()?),
            Self::Init(arguments) => init::run(&arguments),
            Self::Stubs(arguments) => stubs::run(&arguments, settings()?),
            Self::Run(arguments) => run::run(&arguments, settings()?),
            Self::Coverage(arguments) => coverage::run(&arguments, settings()?),
            Self::Add(arguments) => add::run(&arguments, settings()?),
            Self::Log(arguments) => log::run(&arguments, settings()?),
            Self::PathInfo(arguments) => path_info::run(&arguments, &settings()?),
            Self::WhyDepends(arguments) => why_depends::run(&arguments, &settings()?),
            Self::Graph(arguments) => graph::run(&arguments, settings()?),
            Self::Gc(arguments) => gc::run(&arguments, &settings()?),
            Self::Verify(arguments) => verify::run(&arguments, settings()?),
            Self::Export(arguments) => export::run(&arguments, settings()?),
            Self::Import(arguments) => import::run(&arguments, settings()?),
            Self::Push(arguments) => push::run(&arguments, &settings()?),
            Self::Fetch(arguments) => fetch::run(&arguments, &settings()?),
            Self::Serve(arguments) => serve::run(&arguments, &settings()?),
            Self::Key(arguments) => key::run(&arguments, &settings()?),
            Self::Mount(arguments) => mount::run(&arguments, &settings()?),
            Self::Lock(arguments) => lock::run(&arguments, settings()?),
            Self::Repl(arguments) => repl::run(&arguments, settings()?),
            Self::Doctor(arguments) => doctor::run(&arguments, settings()?),
        }
    }
}

impl Building {
    fn configure(&self, session: &mut Session) {
        session.options.jobs = self.jobs.unwrap_or(session.options.jobs);
        session.options.remote_jobs = self.jobs.unwrap_or(crate::cluster::DEFAULT_JOBS);
        session.cluster = self.cluster.clone();
        session.options.keep_going = self.keep_going;
        session.options.explain = self.explain;
        session.options.dry_run = self.dry_run;
        session.keep_lock = self.dry_run;
        session.options.limits = self.limits.over(session.options.limits);
        session.variants = self.variants.clone();
        crate::ui::show_logs(self.print_build_logs);
    }

    /// `None` if none is wanted.
    fn link(&self) -> Option<PathBuf> {
        self.link.path().filter(|_| !self.dry_run).map(|link| link.components().collect())
    }
}

/// The value of `-j`.
fn jobs(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|it| *it > 0).ok_or("give a number from 1")
}
