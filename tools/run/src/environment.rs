//! Builds the packages that the user gives to `store run`, and creates a sandbox that has them, in which
//! the user's command runs.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::Path;
use std::rc::Rc;

use store_builder::materialise;
use store_core::{Context, Error, Result, Store, StorePath};
use store_eval::{NixValue, ValueKind};
use store_eval_host::{
    ErrorList, EvalMode, Evaluation, Expression, HostServices, current_directory, did_you_mean,
    library,
};
use store_sandbox::{Mount, Sandbox, SandboxRootfs};

use crate::invocation::Variables;

/// The user and group that the command runs as inside the sandbox.
const USER_ID: u32 = 1000;
const GROUP_ID: u32 = 100;
const DEFAULT_VARIABLES: [(&str, &str); 4] =
    [("HOME", "/tmp"), ("USER", "user"), ("LANG", "C.UTF-8"), ("TZ", "UTC")];

/// The two store objects that determine all the software which the command sees.
pub(crate) struct RunEnvironment {
    /// A file of `NAME=VALUE` lines with search paths such as `PATH`. It refers to the packages.
    pub search_paths: StorePath,
    /// The root file system, in which the Debian packages are installed.
    pub rootfs: StorePath,
}

impl RunEnvironment {
    /// Evaluates and builds `packages`, which are the values of `--package`.
    pub(crate) fn realise(
        packages: &[OsString],
        services: Rc<dyn HostServices>,
    ) -> Result<Self, ErrorList> {
        let evaluation =
            Evaluation::without_values(&Expression::default(), services, EvalMode::default())?;
        let evaluator = &evaluation.evaluator;
        let mut values = Vec::new();
        for package in packages {
            values.push(evaluate_package(&evaluation, package)?);
        }
        let packages = evaluator.list(&values);
        let function =
            evaluator.eval_file(&Path::new(library::DIRECTORY).join("pkgs/environment.nix"))?;
        let targets = evaluation.derivations_in(evaluator.call(function, &[packages])?)?;
        let report = evaluation.realise(&targets)?;
        evaluation.check(&report)?;
        let output = |index: usize| report.realised[&targets[index]].outputs["out"].clone();
        Ok(Self { search_paths: output(0), rootfs: output(1) })
    }

    /// Returns the store objects that the command sees in `/nix/store`.
    pub(crate) fn visible_objects(&self, store: &Store) -> Result<BTreeSet<StorePath>> {
        store.closure([&self.search_paths])
    }

    /// Creates a sandbox that runs `command`. If several of `variables` have one name, the last wins.
    pub(crate) fn sandbox(
        &self,
        store: &Store,
        command: &[OsString],
        variables: Variables,
    ) -> Result<Sandbox> {
        let rootfs = materialise(store, &self.rootfs)?;
        // `env` looks the program up in `PATH`. Like a shell, it exits with 126 or 127 if that fails.
        let mut sandbox = Sandbox::new(SandboxRootfs::ReadOnly(rootfs.clone()), "/usr/bin/env");
        sandbox.args(["--"]).args(command);
        sandbox.user(USER_ID, GROUP_ID).mount("/etc/passwd", Mount::Text(passwd_file(&rootfs)?));
        for object in self.visible_objects(store)? {
            sandbox.mount(object.to_string(), Mount::ReadOnly(store.real_path(&object)));
        }

        let file = store.real_path(&self.search_paths);
        let text = fs::read_to_string(&file).path_context("read", &file)?;
        let search_paths = text
            .lines()
            .filter(|line| !line.starts_with('#'))
            .filter_map(|line| line.split_once('='));
        let mut all_variables = BTreeMap::<OsString, OsString>::new();
        for (name, value) in DEFAULT_VARIABLES.into_iter().chain(search_paths) {
            all_variables.insert(name.into(), value.into());
        }
        all_variables.extend(variables);
        for (name, value) in all_variables {
            sandbox.env(name, value);
        }
        Ok(sandbox)
    }
}

/// Evaluates one value of `--package` to a derivation or a list of derivations.
fn evaluate_package(evaluation: &Evaluation, argument: &OsStr) -> Result<NixValue, ErrorList> {
    let evaluator = &evaluation.evaluator;
    let text = argument.to_string_lossy();
    let is_word = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte));

    if text.ends_with(".deb")
        && (is_word || Path::new(argument).exists() || text.starts_with(['.', '/']))
    {
        let file = current_directory()?.join(argument).canonicalize().map_err(|cause| {
            Error::input(format!("cannot read {text}: {cause}")).with_source(cause)
        })?;
        return Ok(
            evaluator.call(evaluation.pkgs_attribute("localDeb")?, &[evaluator.path(&file)])?
        );
    }
    if is_word && !text.starts_with('.') && !text.starts_with("pkgs.") && !text.ends_with(".nix") {
        return debian_package(evaluation, &text);
    }

    let expression = Expression::new(argument);
    let arguments = expression.auto_arguments(evaluator)?;
    let value = expression.values(evaluator, &arguments, EvalMode::default())?[0];
    let has_right_type =
        evaluator.is_derivation(value)? || evaluator.kind(value)? == ValueKind::List;
    if !has_right_type || evaluation.derivations_in(value)?.is_empty() {
        return Err(Error::input(format!(
            "{text} is neither a derivation nor a list of derivations"
        ))
        .into());
    }
    Ok(value)
}

fn debian_package(evaluation: &Evaluation, name: &str) -> Result<NixValue, ErrorList> {
    let packages = evaluation.pkgs_attribute("debian")?;
    if let Some(package) = evaluation.evaluator.attr(packages, name)? {
        return Ok(package);
    }
    let names = evaluation.evaluator.attr_names(packages)?;
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let mut error =
        Error::input(format!("Debian has no package '{name}'{}", did_you_mean(name, &names)));
    if Path::new(name).exists() {
        error = error.hint(format!("for the file or directory of that name, write ./{name}"));
    }
    Err(error.into())
}

/// Returns the `/etc/passwd` of a root file system, with a line added for the user who runs the command.
fn passwd_file(rootfs: &Path) -> Result<Vec<u8>> {
    let mut text = store_builder::read_passwd(rootfs)?;
    text.extend(format!("user:x:{USER_ID}:{GROUP_ID}::/tmp:/bin/bash\n").bytes());
    Ok(text)
}
