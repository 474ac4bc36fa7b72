//! The list of subcommands. Each has one file in `commands/`, with its arguments and a function `run`.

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

use crate::error::Result;
use crate::settings::{GlobalFlags, GlobalSettings};

// The variants are in the order of `store --help`, which `help.rs` divides into groups.
//
// `defer` makes clap set up only the arguments of the chosen subcommand. Setting up the arguments
// of all subcommands would take a tenth of the time of a short run. As a side effect of `defer`, a
// doc comment on a struct of arguments would replace the subcommand's description. So the structs
// of arguments in this crate have plain comments, and no doc comments.
#[derive(clap::Subcommand)]
#[command(defer = true)]
pub(crate) enum StoreCommand {
    /// Run tests on virtual machines or containers, and link `result` to their report
    Vm(vm::VmArguments),
    /// Create default.nix with an example spec (a Nix file that describes a test)
    Init(init::InitArguments),
    /// Build derivations, link `result` to their outputs, and print the output paths
    Build(build::BuildArguments),
    /// Run a command in a sandbox that has the given packages and copies of the given files
    Run(run::RunArguments),
    /// Check that a Puppet, Ansible or shell configuration script is idempotent and converges
    Converge(converge::ConvergeArguments),
    /// Measure how well a Test-Comp test suite covers a C program, like the tool TestCov
    Suite(suite::SuiteArguments),
    /// Boot a test's machines once, and give each client of a socket its own running copy of them
    Forks(forks::ForksArguments),
    /// Merge the code coverage of several test runs into one report
    Coverage(coverage::CoverageArguments),

    /// Print the value of a Nix expression
    Eval(eval::EvalArguments),
    /// Evaluate Nix expressions interactively, with `pkgs` and `lib` in scope
    Repl(repl::ReplArguments),
    /// Record in store.lock the version and hash of each package that an expression needs
    Lock(lock::LockArguments),

    /// Print the log of a build
    Log(log::LogArguments),
    /// Show store objects, their closures and their sizes
    PathInfo(path_info::PathInfoArguments),
    /// Show the chain of references from one store object to another
    WhyDepends(why_depends::WhyDependsArguments),
    /// Draw the dependency graph of a store object or an expression
    Graph(graph::GraphArguments),
    /// Mount the store, or the closures of some objects, read-only until interrupted
    Mount(mount::MountArguments),

    /// Copy files or directories into the store, and print their paths
    Add(add::AddArguments),
    /// Remove the store objects that no link such as `result` and no running process uses
    Gc(gc::GcArguments),
    /// Check store objects for damage, and optionally repair them
    Verify(verify::VerifyArguments),
    /// Write the closures of store objects to one archive
    Export(export::ExportArguments),
    /// Add the contents of an archive from `store export` to the store
    Import(import::ImportArguments),

    /// Sign store objects and cached results, and upload them to a binary cache
    Push(push::PushArguments),
    /// Download the closures of store objects from the binary caches given by --substituter
    Fetch(fetch::FetchArguments),
    /// Run a cache server for other hosts, and for Nix, Bazel, sccache and ccache
    Serve(serve::ServeArguments),
    /// Print the public half of the signing key, and create the key if it does not exist
    Key(key::KeyArguments),

    /// Check that this host has what `store` needs, and say how to fix what is missing
    Doctor(doctor::DoctorArguments),
    /// Write Python type stubs for test scripts, for an editor or a type checker
    Stubs(stubs::StubsArguments),
    /// Print the completion script for a shell
    Completions(completions::CompletionsArguments),
    /// Write the man pages into a directory
    Man(man::ManArguments),

    /// Run one build or test on a remote execution worker; `--remote` uses this internally
    #[command(hide = true)]
    Worker,
}

impl StoreCommand {
    pub(crate) fn run(self, flags: GlobalFlags) -> Result {
        // Some subcommands must work without valid settings, so the settings are loaded only on demand.
        let may_evict = self.may_evict();
        let settings =
            || GlobalSettings::load(flags).map(|loaded| loaded.without_eviction_if(!may_evict));
        match self {
            Self::Vm(arguments) => vm::run(&arguments, &settings()?),
            Self::Init(arguments) => init::run(&arguments, &settings()?),
            Self::Build(arguments) => build::run(&arguments, settings()?),
            Self::Run(arguments) => run::run(&arguments, settings()?),
            Self::Converge(arguments) => converge::run(&arguments, settings()?),
            Self::Suite(arguments) => suite::run(&arguments, settings()?),
            Self::Forks(arguments) => forks::run(&arguments, settings()?),
            Self::Coverage(arguments) => coverage::run(&arguments, settings()?),
            Self::Eval(arguments) => eval::run(&arguments, settings()?),
            Self::Repl(arguments) => repl::run(&arguments, settings()?),
            Self::Lock(arguments) => lock::run(&arguments, settings()?),
            Self::Log(arguments) => log::run(&arguments, settings()?),
            Self::PathInfo(arguments) => path_info::run(&arguments, &settings()?),
            Self::WhyDepends(arguments) => why_depends::run(&arguments, &settings()?),
            Self::Graph(arguments) => graph::run(&arguments, &settings()?),
            Self::Mount(arguments) => mount::run(&arguments, &settings()?),
            Self::Add(arguments) => add::run(&arguments, settings()?),
            Self::Gc(arguments) => gc::run(&arguments, &settings()?),
            Self::Verify(arguments) => verify::run(&arguments, settings()?),
            Self::Export(arguments) => export::run(&arguments, settings()?),
            Self::Import(arguments) => import::run(&arguments, settings()?),
            Self::Push(arguments) => push::run(&arguments, &settings()?),
            Self::Fetch(arguments) => fetch::run(&arguments, settings()?),
            Self::Serve(arguments) => serve::run(&arguments, &settings()?),
            Self::Key(arguments) => key::run(&arguments, &settings()?),
            Self::Doctor(arguments) => doctor::run(&arguments, settings),
            Self::Stubs(arguments) => stubs::run(&arguments, settings()?),
            Self::Completions(arguments) => completions::run(&arguments),
            Self::Man(arguments) => man::run(&arguments),
            Self::Worker => worker::run(),
        }
    }

    /// Returns whether the subcommand may *evict*: collect garbage by itself when the store is too
    /// large or its disk nearly full. Those that only inspect, copy out or repair objects may not.
    fn may_evict(&self) -> bool {
        matches!(
            self,
            Self::Vm(_)
                | Self::Build(_)
                | Self::Run(_)
                | Self::Converge(_)
                | Self::Suite(_)
                | Self::Forks(_)
                | Self::Coverage(_)
                | Self::Eval(_)
                | Self::Repl(_)
                | Self::Lock(_)
                | Self::Add(_)
                | Self::Import(_)
                | Self::Fetch(_)
        )
    }
}
