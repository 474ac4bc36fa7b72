//! Builds the packages that the user gives to `store run`, and creates a sandbox that has them, in which
//! the user's command runs.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::slice;

use store_builder::{materialise, mount_passwd};
use store_core::{Context, Error, Result, Store, StorePath};
use store_eval::{NixValue, ValueKind};
use store_eval_host::{
    ErrorList, EvalMode, Evaluation, Expression, HostServices, current_directory, did_you_mean,
    library,
};
use store_sandbox::{Mount, Sandbox, SandboxRootfs};

use crate::invocation::{Invocation, Variables};
use crate::request::RunRequest;

/// The user and group that the command runs as inside the sandbox.
const USER_ID: u32 = 1000;
const GROUP_ID: u32 = 100;
const SANDBOX_VARIABLES: [(&str, &str); 2] = [("HOME", "/tmp"), ("USER", "user")];
const GUEST_VARIABLES: [(&str, &str); 2] = [("HOME", "/root"), ("USER", "root")];
const COMMON_VARIABLES: [(&str, &str); 2] = [("LANG", "C.UTF-8"), ("TZ", "UTC")];

/// The store objects that determine all the software which the command sees.
pub(crate) struct RunEnvironment {
    /// A file of `NAME=VALUE` lines with search paths such as `PATH`. It refers to the packages.
    pub search_paths: StorePath,
    /// The root file system, in which the Debian packages are installed, or that of the image.
    pub rootfs: StorePath,
    /// The store's copy of the host's file that is to be run.
    pub program: Option<StorePath>,
    /// The BusyBox that starts the command in an image.
    tools: Option<StorePath>,
    /// The files of the kernel that the user has chosen.
    kernel: Option<StorePath>,
    /// The derivation that runs the command, if that is to happen in a guest (a virtual machine).
    guest: Option<StorePath>,
    evaluation: Evaluation,
}

impl RunEnvironment {
    /// Evaluates and builds the packages, the image and the kernel of `request`.
    pub(crate) fn realise(
        request: &RunRequest<'_>,
        invocation: &Invocation<'_>,
        services: Rc<dyn HostServices>,
    ) -> Result<Self, ErrorList> {
        let evaluation =
            Evaluation::without_values(&Expression::default(), services, EvalMode::default())?;
        let evaluator = &evaluation.evaluator;
        let function =
            evaluator.eval_file(&Path::new(library::DIRECTORY).join("pkgs/environment.nix"))?;
        let result =
            evaluator.call(function, &[evaluate_arguments(&evaluation, request, invocation)?])?;
        let attribute = |name| -> Result<Option<NixValue>, ErrorList> {
            let value = evaluator.required_attr(result, name)?;
            Ok((evaluator.kind(value)? != ValueKind::Null).then_some(value))
        };
        let mut derivations = BTreeMap::new();
        for name in ["variables", "root", "tools", "kernelFiles"] {
            if let Some(value) = attribute(name)? {
                derivations.insert(name, evaluation.derivation_path(value)?);
            }
        }
        let mut program = None;
        if let Some(value) = attribute("program")? {
            program = Some(evaluator.as_str(value)?.parse().map_err(Error::input)?);
        }
        let mut guest = None;
        if request.guest.is_some() {
            guest = Some(evaluation.derivation_path(evaluator.required_attr(result, "guest")?)?);
        }

        let report = evaluation.realise(&Vec::from_iter(derivations.values().cloned()))?;
        evaluation.check(&report)?;
        let output =
            |name| derivations.get(name).map(|path| report.realised[path].outputs["out"].clone());
        Ok(Self {
            search_paths: output("variables").expect("it is never null"),
            rootfs: output("root").expect("it is never null"),
            program,
            tools: output("tools"),
            kernel: output("kernelFiles"),
            guest,
            evaluation,
        })
    }

    /// Realises the derivation that starts a guest, and returns its output. Returns `None` if the command runs in a
    /// sandbox instead.
    pub(crate) fn realise_guest(&self) -> Result<Option<StorePath>, ErrorList> {
        let Some(derivation) = &self.guest else { return Ok(None) };
        let report = self.evaluation.realise(slice::from_ref(derivation))?;
        self.evaluation.check(&report)?;
        Ok(Some(report.realised[derivation].outputs["out"].clone()))
    }

    /// Returns the store objects that the command can use.
    pub(crate) fn visible_objects(&self, store: &Store) -> Result<BTreeSet<StorePath>> {
        store.closure([&self.search_paths].into_iter().chain(&self.program).chain(&self.kernel))
    }

    /// Returns the words of the command, with the store's copy in place of a program of the host.
    pub(crate) fn command_line(&self, invocation: &Invocation<'_>) -> Vec<OsString> {
        let mut words = invocation.command.to_vec();
        if let Some(program) = &self.program {
            words[0] = program.to_string().into();
        }
        words
    }

    /// Returns the command's environment variables. The user's own replace any others of the same name.
    pub(crate) fn variables(
        &self,
        store: &Store,
        invocation: &Invocation<'_>,
    ) -> Result<Variables> {
        let file = store.real_path(&self.search_paths);
        let text = fs::read_to_string(&file).path_context("read", &file)?;
        let from_file = text
            .lines()
            .filter(|line| !line.starts_with('#'))
            .filter_map(|line| line.split_once('='));
        let account_variables =
            if self.guest.is_some() { GUEST_VARIABLES } else { SANDBOX_VARIABLES };
        let mut variables = BTreeMap::<OsString, OsString>::new();
        for (name, value) in COMMON_VARIABLES.into_iter().chain(from_file).chain(account_variables)
        {
            variables.insert(name.into(), value.into());
        }
        variables.extend(invocation.variables.iter().chain(&invocation.secrets).cloned());
        Ok(variables.into_iter().collect())
    }

    /// Creates a sandbox that runs the command.
    pub(crate) fn sandbox(&self, store: &Store, invocation: &Invocation<'_>) -> Result<Sandbox> {
        let rootfs = materialise(store, &self.rootfs)?;
        // `env` looks the program up in `PATH`. Like a shell, it exits with 126 or 127 if that fails.
        let env =
            self.tools.as_ref().map_or("/usr/bin/env".into(), |tools| format!("{tools}/bin/env"));
        let mut sandbox = Sandbox::new(SandboxRootfs::ReadOnly(rootfs.clone()), env);
        sandbox.args(["--"]).args(self.command_line(invocation)).user(USER_ID, GROUP_ID);
        if let Some(passwd) =
            mount_passwd(&rootfs, &format!("user:x:{USER_ID}:{GROUP_ID}::/tmp:/bin/bash"))?
        {
            sandbox.mount("/etc/passwd", passwd);
        }
        for object in self.visible_objects(store)? {
            sandbox.mount(object.to_string(), Mount::ReadOnly(store.real_path(&object)));
        }
        for (name, value) in self.variables(store, invocation)? {
            sandbox.env(name, value);
        }
        Ok(sandbox)
    }
}

/// Returns the argument of `lib/pkgs/environment.nix`.
fn evaluate_arguments(
    evaluation: &Evaluation,
    request: &RunRequest<'_>,
    invocation: &Invocation<'_>,
) -> Result<NixValue, ErrorList> {
    let evaluator = &evaluation.evaluator;
    let mut packages = Vec::new();
    for package in request.packages {
        packages.push(evaluate_package(evaluation, package)?);
    }
    let kernel = request.kernel.map(|kernel| evaluate_package(evaluation, kernel)).transpose()?;
    let mut image = evaluator.null();
    if let Some(text) = request.image {
        // No reference to an image starts with a dot or a slash.
        image = if text.as_bytes().starts_with(b".") || text.as_bytes().starts_with(b"/") {
            evaluator.path(&Path::new(text).canonicalize().map_err(|cause| {
                Error::input(format!("cannot read {}: {cause}", text.display())).with_source(cause)
            })?)
        } else {
            evaluator.string(text.as_bytes())
        };
    }
    Ok(evaluator.set(&[
        ("packages", evaluator.list(&packages)),
        ("image", image),
        ("kernel", kernel.unwrap_or(evaluator.null())),
        (
            "program",
            invocation.program.as_ref().map_or(evaluator.null(), |path| evaluator.path(path)),
        ),
    ]))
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
