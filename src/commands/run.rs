//! `store run`

mod environment;
mod inputs;
mod measures;
mod outputs;

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Component, Path, PathBuf};
use std::process::{self, ExitStatus};

use store_builder::sandbox_error;
use store_core::{Error, Store, files};
use store_sandbox::Mount;

use self::environment::Environment;
use self::inputs::Copies;
use self::measures::Measures;
use crate::coverage::Threshold;
use crate::expression::current_folder;
use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::variants::Variants;
use crate::{interrupt, ui};

/// Where the command starts.
const FOLDER: &str = "/work";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The name of a Debian package, a .deb file, or a file or expression that gives a derivation
    #[arg(short, long = "package", value_name = "PKG")]
    packages: Vec<OsString>,
    /// Give the command a writable copy of this file or folder
    #[arg(long = "input", value_name = "PATH")]
    inputs: Vec<PathBuf>,
    /// Copy this file or folder back if the command succeeds
    #[arg(long = "output", value_name = "PATH")]
    outputs: Vec<PathBuf>,
    /// Set a variable, or pass on its value
    #[arg(long = "env", value_name = "K[=V]")]
    variables: Vec<OsString>,
    /// Pass on a variable whose value is never stored
    #[arg(long = "secret-env", value_name = "K")]
    secrets: Vec<OsString>,
    /// The link to the report, if there is coverage
    #[arg(short, long, value_name = "LINK", default_value = "result")]
    out_link: PathBuf,
    /// Make no link
    #[arg(long, conflicts_with = "out_link")]
    no_link: bool,
    #[command(flatten)]
    threshold: Threshold,
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    variants: Variants,
}

/// A file or folder that goes in or comes out.
struct Place {
    host: PathBuf,
    /// From the command's folder.
    inside: PathBuf,
}

type Variables = Vec<(OsString, OsString)>;

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let status = execute(arguments, settings)?;
    if !status.success() {
        interrupt::finish();
        process::exit(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)));
    }
    Ok(())
}

fn execute(arguments: &Arguments, settings: Settings) -> Result<ExitStatus> {
    let here = current_folder()?;
    let (inputs, outputs) = (places(&arguments.inputs, &here)?, places(&arguments.outputs, &here)?);
    inputs::check(&inputs)?;
    let (variables, secrets) = (variables(&arguments.variables)?, secrets(&arguments.secrets)?);

    let mut session = Session::new(settings, &here);
    session.variants = arguments.variants.clone();
    let environment = Environment::realise(&arguments.packages, session)?;
    let store = environment.store()?;
    let scratch = store.scratch()?;
    let [work, temporary] = ["work", "tmp"].map(|name| scratch.join(name));
    files::create_folder(&temporary)?;
    let copies = Copies::make(&inputs, &work, store.root())?;

    let mut sandbox = environment.sandbox(&arguments.command, [variables, secrets].concat())?;
    sandbox.mount("/tmp", Mount::Writable(temporary));
    sandbox.mount(FOLDER, Mount::Writable(work.clone())).current_dir(FOLDER);
    let (objects, root) = (environment.objects()?, &environment.root);
    let measures = Measures::prepare(store, objects, root, scratch.join("drop"), &mut sandbox)?;
    let link = Some(&*arguments.out_link).filter(|_| !arguments.no_link);
    link.filter(|_| arguments.variants.has_coverage()).map(Store::check_link).transpose()?;
    ui::close();
    let status = sandbox.run_attached().map_err(sandbox_error)?;
    let summary = measures.as_ref().map(|it| it.report(link)).transpose()?.flatten();
    measures.iter().try_for_each(Measures::check_findings)?;
    if status.success() {
        outputs::copy_back(&outputs, &work, &copies)?;
        arguments.threshold.check(summary.as_ref())?;
    }
    Ok(status)
}

/// A path below the current folder keeps its place, and any other goes by its last name.
fn places(paths: &[PathBuf], here: &Path) -> Result<Vec<Place>> {
    let mut places: Vec<Place> = Vec::new();
    for path in paths {
        let mut host = PathBuf::new();
        for component in here.join(path).components() {
            match component {
                Component::ParentDir => {
                    host = host.canonicalize().unwrap_or(host);
                    host.pop();
                }
                component => host.push(component),
            }
        }
        let inside = host.strip_prefix(here).ok().or(host.file_name().map(Path::new));
        let inside =
            inside.ok_or_else(|| Error::input("/ cannot be an input or an output"))?.into();
        let place = Place { host, inside };
        // One place may lie in another, if it does so on the host too.
        let strays = |inner: &Place, outer: &Place| {
            let rest = inner.inside.strip_prefix(&outer.inside);
            rest.is_ok_and(|rest| outer.host.join(rest) != inner.host)
                && (outer.host != here || here.join(&inner.inside).exists())
        };
        if let Some(other) = places.iter().find(|o| strays(o, &place) || strays(&place, o)) {
            let (first, second) = (other.host.display(), place.host.display());
            let problem = format!("{first} and {second} would be in one place for the command");
            return Err(Error::input(problem).hint("run from a folder that holds both").into());
        }
        places.push(place);
    }
    // A folder comes before what is in it.
    places.sort_by(|a, b| a.inside.cmp(&b.inside));
    places.dedup_by(|a, b| a.inside == b.inside);
    Ok(places)
}

/// A variable that has no value here has none for the command.
fn variables(words: &[OsString]) -> Result<Variables> {
    let mut variables = Variables::new();
    for word in words {
        let mut parts = word.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        let name = parts.next().filter(|name| !name.is_empty());
        let name = name.ok_or_else(|| Error::input("--env needs the name of a variable"))?;
        let value = parts.next().map(OsStr::to_owned).or_else(|| env::var_os(name));
        variables.extend(value.map(|value| (name.to_owned(), value)));
    }
    Ok(variables)
}

fn secrets(names: &[OsString]) -> Result<Variables> {
    let secret = |name: &OsString| {
        if name.is_empty() || name.as_bytes().contains(&b'=') {
            return Err(Error::input("--secret-env takes only the name of a variable")
                .hint("others can read a command line, so export the value instead"));
        }
        let unset = || Error::input(format!("--secret-env: {} is not set", name.display()));
        Ok((name.clone(), env::var_os(name).ok_or_else(unset)?))
    };
    Ok(names.iter().map(secret).collect::<Result<_, _>>()?)
}
