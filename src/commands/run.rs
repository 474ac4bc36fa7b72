//! `store run`

mod cached;
mod call;
mod environment;
mod inputs;
mod measures;
mod memory;
mod outputs;
mod streams;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{self, ExitStatus};

use store_builder::sandbox_error;
use store_core::{Scratch, Store, files};
use store_coverage::Summary;
use store_sandbox::{Mount, Sandbox};

use self::call::Call;
use self::environment::Environment;
use self::inputs::{Copies, Input};
use self::measures::Measures;
use self::outputs::Origin;
use crate::coverage::Threshold;
use crate::expression::current_folder;
use crate::failure::Result;
use crate::link::LinkFlags;
use crate::session::Session;
use crate::settings::Settings;
use crate::variants::Variants;
use crate::{interrupt, ui};

/// Where the command starts.
const FOLDER: &str = "/work";
/// What that folder and the one for counters are called in a run's own, and in its remembered result.
const WORK: &str = "work";
const DROP: &str = "drop";

#[derive(clap::Args)]
#[command(mut_arg("out_link", |link| link.help("The link to the report, if there is coverage")))]
pub(crate) struct Arguments {
    /// The name of a Debian package, a .deb file, or a file or expression that gives a derivation
    #[arg(short, long = "package", value_name = "PKG")]
    packages: Vec<OsString>,
    /// Give the command a writable copy of this file or folder; with --cache, - is standard input
    #[arg(long = "input", value_name = "PATH")]
    inputs: Vec<PathBuf>,
    /// Copy this file or folder back; a command that fails replaces none of its inputs
    #[arg(long = "output", value_name = "PATH")]
    outputs: Vec<PathBuf>,
    /// Set a variable, or pass on its value
    #[arg(long = "env", value_name = "K[=V]")]
    variables: Vec<OsString>,
    /// Pass on a variable whose value is never stored; such a run is never cached
    #[arg(long = "secret-env", value_name = "K")]
    secrets: Vec<OsString>,
    /// Remember a run that succeeds, and replay it when all that it was given is the same
    #[arg(long)]
    cache: bool,
    /// Run it even if it is remembered
    #[arg(long, requires = "cache")]
    rerun: bool,
    #[command(flatten)]
    link: LinkFlags,
    #[command(flatten)]
    threshold: Threshold,
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    variants: Variants,
}

/// One run, from when its packages are there.
struct Run<'a> {
    arguments: &'a Arguments,
    call: &'a Call<'a>,
    environment: &'a Environment,
    store: &'a Store,
    scratch: Scratch,
    /// In that. It holds all that may be remembered.
    folder: PathBuf,
    measures: Option<Measures<'a>>,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let status = execute(arguments, settings)?;
    if !status.success() {
        interrupt::finish();
        process::exit(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)));
    }
    Ok(())
}

fn execute(arguments: &Arguments, settings: Settings) -> Result<ExitStatus> {
    let (here, root) = (current_folder()?, settings.root.clone());
    let call = &Call::new(arguments, &here)?;
    let mut session = Session::new(settings, &here);
    session.variants = arguments.variants.clone();
    // What an earlier run has made would else change the key of the next.
    let hidden = Vec::from_iter(call.products().filter(|_| arguments.cache).chain([&*root]));
    let list = || inputs::list(&call.inputs, &hidden);
    if arguments.cache {
        if call.secrets.is_empty() {
            return cached::execute(arguments, call, session, &list);
        }
        // A cache key without the secret would replay what another secret produced, and a key
        // with it would let a reader of the cache test guesses. The output may also encode it.
        ui::say("warning: a run with --secret-env is never cached");
    }
    let environment = Environment::realise(&arguments.packages, session)?;
    let run = Run::new(arguments, call, &environment)?;
    let (sandbox, copies) = run.prepare(&list()?)?;
    let status = sandbox.run_attached().map_err(sandbox_error)?;
    run.conclude(status, &run.folder, Origin::Command(&copies))
}

impl<'a> Run<'a> {
    fn new(
        arguments: &'a Arguments,
        call: &'a Call<'a>,
        environment: &'a Environment,
    ) -> Result<Self> {
        let store = environment.store()?;
        let scratch = store.scratch()?;
        let folder = scratch.join("run");
        files::create_folder(&folder)?;
        let measures =
            Measures::of(store, environment.objects()?, &environment.root, folder.join(DROP));
        arguments
            .link
            .path()
            .filter(|_| arguments.variants.has_coverage())
            .map(Store::check_link)
            .transpose()?;
        Ok(Self { arguments, call, environment, store, scratch, folder, measures })
    }

    fn prepare(&self, inputs: &[Input<'_>]) -> Result<(Sandbox, Copies)> {
        let (work, temporary) = (self.folder.join(WORK), self.scratch.join("tmp"));
        files::create_folder(&temporary)?;
        let copies = Copies::make(inputs, &work, self.arguments.cache)?;
        let Call { command, variables, secrets, .. } = self.call;
        let mut sandbox = self.environment.sandbox(command, [&variables[..], secrets].concat())?;
        sandbox.mount("/tmp", Mount::Writable(temporary));
        sandbox.mount(FOLDER, Mount::Writable(work)).current_dir(FOLDER);
        self.measures.iter().try_for_each(|it| it.prepare(&mut sandbox))?;
        ui::close();
        Ok((sandbox, copies))
    }

    /// Reports the coverage and copies the outputs back. A sanitizer's finding fails the run.
    fn conclude(
        &self,
        status: ExitStatus,
        folder: &Path,
        origin: Origin<'_>,
    ) -> Result<ExitStatus> {
        let measured = self.check_measures();
        let work = folder.join(WORK);
        if status.success() && measured.is_ok() {
            outputs::copy_back(&self.call.outputs, &work, origin)?;
        } else if let Origin::Command(copies) = origin {
            outputs::copy_back_after_failure(&self.call.outputs, &work, copies);
        }
        let summary = measured?;
        if status.success() {
            self.arguments.threshold.check(summary.as_ref())?;
        }
        Ok(status)
    }

    /// Writes the coverage report, if there is one, and fails if a sanitizer has found a fault.
    fn check_measures(&self) -> Result<Option<Summary>> {
        let Some(measures) = &self.measures else { return Ok(None) };
        let summary = measures.report(self.arguments.link.path())?;
        measures.check_findings()?;
        Ok(summary)
    }
}
