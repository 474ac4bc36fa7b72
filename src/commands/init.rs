//! `store init` creates `default.nix` with an example spec (a Nix file that describes a test), for
//! a new user to start from. Beside a Compose file, the spec runs that file's services. Beside the manifest of
//! a Cargo, npm, Go or Python project, the spec builds and starts that project.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use store_core::{Context, Error, ErrorCategory, files};
use store_eval_host::library;
use store_packages::{ImageBuilder, ProjectSummary};

use crate::error::Result;
use crate::settings::GlobalSettings;
use crate::terminal;

#[derive(clap::Args)]
pub(crate) struct InitArguments {
    /// The directory in which to create default.nix [default: the current directory]
    #[arg(value_name = "DIR")]
    directory: Option<PathBuf>,
}

pub(crate) fn run(arguments: &InitArguments, settings: &GlobalSettings) -> Result {
    let directory = arguments.directory.clone().unwrap_or_default();
    let file = directory.join("default.nix");
    let compose_file =
        store_compose::DEFAULT_FILE_NAMES.into_iter().find(|name| directory.join(name).is_file());
    let spec = match compose_file {
        Some(name) => library::compose_template(name),
        None => project_spec(&directory).unwrap_or_else(|| library::template().into()),
    };
    files::create_directory(&directory)
        .and_then(|()| write_template(&file, &spec))
        .map_err(|error| error.with_category(ErrorCategory::Input))?;
    let command = match &arguments.directory {
        Some(directory) => format!("store vm {}", directory.display()),
        None => "store vm".into(),
    };
    terminal::print(format!("wrote {}; run it with `{command}`", file.display()))?;
    if let Some(name) = compose_file {
        check_compose_file(&directory.join(name), settings)?;
    }
    Ok(())
}

/// Returns a spec for the project in `directory`. If there is a project that cannot be started, this says why.
fn project_spec(directory: &Path) -> Option<String> {
    let problem = match ProjectSummary::find(&Path::new(".").join(directory)) {
        Ok(None) => return None,
        Ok(Some(ProjectSummary { ecosystem, name, command: Some(command) })) => {
            return Some(library::project_template(ecosystem, &name, &command));
        }
        Ok(Some(_)) => Error::input("it has no program to start"),
        Err(error) => error,
    };
    terminal::eprint(&format!(
        "warning: the spec is only an example, and does not use the project here: {problem}"
    ));
    None
}

/// Tells the user what else a Compose file needs before it can run.
fn check_compose_file(file: &Path, settings: &GlobalSettings) -> Result {
    let request = store_compose::Request {
        files: vec![std::path::absolute(file).path_context("read", file)?],
        find_override: true,
        profiles: Vec::new(),
        environment: [].into(),
        process_variable: &|name| std::env::var(name).ok(),
    };
    match store_compose::load(&request) {
        Ok(project) => {
            let built = project.services.iter().filter(|(_, service)| service.build.is_some());
            let names: Vec<_> = built.map(|(name, _)| name.as_str()).collect();
            if !names.is_empty() && settings.image_builder.is_none() {
                terminal::print(format!(
                    "to build the image of {}, {}",
                    names.join(", "),
                    ImageBuilder::HINT
                ))?;
            }
        }
        Err(error) => {
            let error = Error { hint: error.hint.clone(), ..Error::input(&error) };
            terminal::eprint(&format!("warning: {error}"));
        }
    }
    Ok(())
}

/// Writes the example spec, but never overwrites an existing file.
fn write_template(path: &Path, spec: &str) -> store_core::Result<()> {
    match File::create_new(path) {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
            Err(Error::input(format!("there is a {} already", path.display()))
                .hint("name another directory: `store init DIR`"))
        }
        file => {
            file.and_then(|mut file| file.write_all(spec.as_bytes())).path_context("write", path)
        }
    }
}
