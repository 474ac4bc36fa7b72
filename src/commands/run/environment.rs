//! From the packages of a command line to a sandbox that has them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::Path;
use std::rc::Rc;

use store_builder::materialise;
use store_core::{Context, Error, Store, StorePath};
use store_eval::{Kind, Value};
use store_sandbox::{Mount, Root, Sandbox};

use super::call::Variables;
use crate::expression::{Evaluation, Expression, Mode, current_folder};
use crate::failure::Result;
use crate::library;
use crate::session::Session;

const USER: (u32, u32) = (1000, 100);
const DEFAULTS: [(&str, &str); 4] =
    [("HOME", "/tmp"), ("USER", "user"), ("LANG", "C.UTF-8"), ("TZ", "UTC")];

/// Its two objects stand for all that the packages bring.
pub(super) struct Environment {
    evaluation: Evaluation,
    /// A file of search paths, which refers to the packages.
    pub variables: StorePath,
    pub root: StorePath,
}

impl Environment {
    pub(super) fn realise(packages: &[OsString], session: Session) -> Result<Self> {
        let evaluation = Expression::default().start(Rc::new(session), Mode::default())?;
        let nix = &evaluation.nix;
        let packages = packages.iter().map(|text| package(&evaluation, text));
        let packages = nix.list(&packages.collect::<Result<Vec<_>>>()?);
        let function = nix.eval_file(&Path::new(library::FOLDER).join("pkgs/environment.nix"))?;
        let targets = evaluation.derivations(nix.call(function, &[packages])?)?;
        let report = evaluation.realise(&targets)?;
        evaluation.check(&report)?;
        let [variables, root] = [0, 1].map(|n| report.realised[&targets[n]].outputs["out"].clone());
        Ok(Self { evaluation, variables, root })
    }

    pub(super) fn store(&self) -> Result<&Store> {
        Ok(self.evaluation.host.session.store()?)
    }

    pub(super) fn session(&self) -> &Session {
        &self.evaluation.host.session
    }

    /// All that the command sees in the store.
    pub(super) fn objects(&self) -> Result<BTreeSet<StorePath>> {
        Ok(self.store()?.closure([&self.variables])?)
    }

    /// Of two variables with one name, the later counts.
    pub(super) fn sandbox(&self, command: &[OsString], given: Variables) -> Result<Sandbox> {
        let store = self.store()?;
        let root = materialise(store, &self.root)?;
        // It finds the program on the PATH, and has a shell's statuses for one that cannot be run.
        let mut sandbox = Sandbox::new(Root::ReadOnly(root.clone()), "/usr/bin/env");
        sandbox.args(["--"]).args(command);
        sandbox.user(USER.0, USER.1).mount("/etc/passwd", Mount::Text(users(&root)?));
        for object in self.objects()? {
            sandbox.mount(object.to_string(), Mount::ReadOnly(store.real_path(&object)));
        }
        let file = store.real_path(&self.variables);
        let paths = fs::read_to_string(&file).path_context("read", &file)?;
        let paths = paths.lines().filter(|l| !l.starts_with('#')).filter_map(|l| l.split_once('='));
        let ours =
            DEFAULTS.into_iter().chain(paths).map(|(name, value)| (name.into(), value.into()));
        for (name, value) in ours.chain(given).collect::<BTreeMap<OsString, OsString>>() {
            sandbox.env(name, value);
        }
        Ok(sandbox)
    }
}

/// A derivation, or a list of them.
fn package(evaluation: &Evaluation, text: &OsStr) -> Result<Value> {
    let nix = &evaluation.nix;
    let word = text.to_string_lossy();
    let helper = |name| {
        let pkgs = nix.call(nix.eval_file(Path::new(library::FOLDER))?, &[nix.set(&[])])?;
        nix.required_attr(pkgs, name)
    };
    let is_word = word.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
    if word.ends_with(".deb")
        && (is_word || Path::new(text).exists() || word.starts_with(['.', '/']))
    {
        let file = current_folder()?.join(text).canonicalize();
        let file = file.map_err(|cause| Error::input(format!("cannot read {word}: {cause}")))?;
        return Ok(nix.call(helper("localDeb")?, &[nix.path(&file)])?);
    }
    if is_word && !word.starts_with('.') && !word.starts_with("pkgs.") && !word.ends_with(".nix") {
        let packages = helper("debian")?;
        if let Some(package) = nix.attr(packages, &word)? {
            return Ok(package);
        }
        let names = nix.attr_names(packages)?;
        let near = crate::primitives::did_you_mean(
            &word,
            &names.iter().map(String::as_str).collect::<Vec<_>>(),
        );
        let error = Error::input(format!("Debian has no package '{word}'{near}"));
        return Err(match Path::new(text).exists() {
            true => error.hint(format!("for the file or folder of that name, write ./{word}")),
            false => error,
        }
        .into());
    }
    let expression = Expression::of(text);
    let value = expression.values(nix, &expression.inputs(nix)?, Mode::default())?[0];
    if !nix.is_derivation(value)? && nix.kind(value)? != Kind::List
        || evaluation.derivations(value)?.is_empty()
    {
        return Err(Error::input(format!("{word} gives no derivation, and no list of them")).into());
    }
    Ok(value)
}

/// The root's users, and the one that runs the command.
fn users(root: &Path) -> Result<Vec<u8>> {
    let mut text = store_builder::users(root)?;
    text.extend(format!("user:x:{}:{}::/tmp:/bin/bash\n", USER.0, USER.1).bytes());
    Ok(text)
}
