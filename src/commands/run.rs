//! `store run` runs one command in a sandbox or a virtual machine, with some packages and with copies of some files. The work
//! is done by the crate `store-run`.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{self, ExitStatus};
use std::rc::Rc;

use store_core::{GcRoots, Store};
use store_coverage::{CoverageBundle, CoverageSummary};
use store_eval_host::HostServices;
use store_inspect::CoverageReport;
use store_run::{GuestRunner, RunFrontend, RunRequest};

use crate::error::Result;
use crate::flags::coverage::CoverageThreshold;
use crate::flags::link::LinkFlags;
use crate::flags::variants::VariantFlags;
use crate::output::coverage;
use crate::session::Session;
use crate::settings::GlobalSettings;
use crate::{interrupt, terminal};

#[derive(clap::Args)]
#[command(mut_arg("out_link", |link| link.help("The symbolic link to create to the coverage report, if there is one")))]
pub(crate) struct RunArguments {
    /// A package for the sandbox: a Debian package's name, a .deb file, or a Nix file or expression
    #[arg(short, long = "package", value_name = "PKG")]
    packages: Vec<OsString>,
    /// Run the command as root in a virtual machine, instead of in a sandbox; a CMD that is a file of the host is copied in
    #[arg(long)]
    vm: bool,
    /// The package with the virtual machine's kernel, in the same form as for --package [default: Debian's cloud kernel]
    #[arg(long, value_name = "PKG", requires = "vm")]
    kernel: Option<OsString>,
    /// Run the command in this container image instead of in Debian: a reference, or the path of an archive or a layout that starts with `.` or `/`
    #[arg(long, value_name = "REF")]
    image: Option<OsString>,
    /// Give the command a writable copy of this file or directory; with --cache, standard input is empty unless you pass `--input -`
    #[arg(long = "input", value_name = "PATH")]
    inputs: Vec<PathBuf>,
    /// Copy this file or directory out of the sandbox afterwards; if the command has failed, files that would overwrite an --input are left out
    #[arg(long = "output", value_name = "PATH")]
    outputs: Vec<PathBuf>,
    /// Set the environment variable K to V; without V, pass on the variable's current value
    #[arg(long = "env", value_name = "K[=V]")]
    variables: Vec<OsString>,
    /// Pass on the environment variable K without ever storing its value; a run with this flag is never cached
    #[arg(long = "secret-env", value_name = "K")]
    secrets: Vec<OsString>,
    /// Cache a successful run, and replay it when the command, packages, inputs and environment variables are the same
    #[arg(long)]
    cache: bool,
    /// Run the command even if its result is cached
    #[arg(long, requires = "cache")]
    rerun: bool,
    #[command(flatten)]
    link: LinkFlags,
    #[command(flatten)]
    threshold: CoverageThreshold,
    /// The program to run, and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    variants: VariantFlags,
}

pub(crate) fn run(arguments: &RunArguments, settings: GlobalSettings) -> Result {
    let status = run_in_sandbox(arguments, settings)?;
    if !status.success() {
        // The process exits with the command's status. As in a shell, death by signal N gives 128 +
        // N.
        let code = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0));
        interrupt::report_outcome(|| code);
        crate::eviction::finish(false);
        interrupt::clean_up();
        process::exit(code);
    }
    Ok(())
}

fn run_in_sandbox(arguments: &RunArguments, settings: GlobalSettings) -> Result<ExitStatus> {
    let store_directory = settings.store_directory.clone();
    let mut session = Session::in_current_directory(settings)?;
    session.variants = arguments.variants.to_variants();
    if session.variants.has_coverage()
        && let Some(link) = arguments.link.path()
    {
        GcRoots::check_link(link)?;
    }
    let guest = arguments.vm.then_some(GuestRunner::new(terminal::stop_progress));
    session.guest_runner.clone_from(&guest);
    // A program that reads our standard error should get only what the command writes.
    session.test_settings.hides_accelerator = !io::stderr().is_terminal();
    let request = RunRequest {
        image: arguments.image.as_deref(),
        guest: guest.as_ref(),
        kernel: arguments.kernel.as_deref(),
        command: &arguments.command,
        packages: &arguments.packages,
        inputs: &arguments.inputs,
        outputs: &arguments.outputs,
        variables: &arguments.variables,
        secrets: &arguments.secrets,
        cache: arguments.cache,
        rerun: arguments.rerun,
        store_directory: &store_directory,
    };
    let services: Rc<dyn HostServices> = Rc::new(session);
    let frontend =
        TerminalFrontend { link: arguments.link.path(), threshold: &arguments.threshold };
    Ok(store_run::run(&request, &services, &frontend)?)
}

/// Connects a run to the terminal and to the flags about coverage.
struct TerminalFrontend<'a> {
    link: Option<&'a Path>,
    threshold: &'a CoverageThreshold,
}

impl RunFrontend for TerminalFrontend<'_> {
    fn print_message(&self, text: &str) {
        terminal::eprint(text);
    }

    fn stop_progress(&self) {
        terminal::stop_progress();
    }

    fn remove_on_exit(&self, path: &Path) {
        interrupt::remove_on_exit(path);
    }

    fn publish_coverage(
        &self,
        store: &Store,
        add_data: &dyn Fn(&mut CoverageBundle) -> store_core::Result<()>,
    ) -> store_core::Result<CoverageSummary> {
        let CoverageReport { object, summary } = CoverageReport::create(store, add_data)?;
        coverage::print_warnings(&summary);
        if let Some(link) = self.link {
            GcRoots::new(store).add_link(link, &object)?;
        }
        // The table goes to standard error, because standard output belongs to the command.
        let real_path = store.real_path(&object);
        terminal::eprint(
            &coverage::summary_lines(&summary, self.link.unwrap_or(&real_path)).join("\n"),
        );
        Ok(summary)
    }

    fn check_coverage(&self, summary: Option<&CoverageSummary>) -> store_core::Result<()> {
        self.threshold.check(summary)
    }
}
