//! What the user asks to evaluate: a file or a piece of Nix code, with attribute paths to select and
//! arguments to pass. The rules follow `nix-build`, except that `pkgs` and `lib` are always available.
//!
//! `pkgs` and `lib` come from the Nix library that is built into `store`. A *spec* is the Nix
//! attribute set that describes a test: its machines and its Python test script.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use store_core::{Context, Error};
use store_eval::{EvalOptions, Evaluator, NixValue, ValueKind};

use crate::error::Result;
use crate::git_ignore::enclosing_repository;
use crate::library;

/// The attributes with which a spec can change the packages that it is given.
const PACKAGE_SETTINGS: [&str; 5] =
    ["replacements", "repositories", "variants", "imports", "config"];

/// A Nix expression as the user gives it on the command line.
#[derive(Clone, Default)]
pub struct Expression {
    /// A file, a directory that has `default.nix`, or Nix code. `None` stands for `./default.nix`.
    pub text: Option<OsString>,
    /// If set, `text` is Nix code even if a file has that name.
    pub is_code: bool,
    /// The attribute paths to select. If there are none, the whole value is used.
    pub attribute_paths: Vec<String>,
    /// Function arguments, as pairs of a name and Nix code.
    pub code_arguments: Vec<(OsString, OsString)>,
    /// Function arguments, as pairs of a name and a literal string.
    pub string_arguments: Vec<(OsString, OsString)>,
    /// Entries of the form `[NAME=]PATH` that are searched for `<NAME>` before `NIX_PATH`.
    pub search_path: Vec<String>,
    /// If set, errors show every stack frame.
    pub show_trace: bool,
}

/// How to evaluate an expression.
#[derive(Clone, Copy, Default)]
pub struct EvalMode {
    /// Computes store paths, but adds nothing to the store.
    pub read_only: bool,
    /// Hides the environment, the clock, and files outside the repository and the search path.
    pub pure: bool,
    /// If the value is a function and there is no argument to pass to it, returns the function instead
    /// of calling it, as `nix-instantiate --eval` does.
    pub keep_functions: bool,
}

/// The arguments that are passed automatically if the expression is a function.
pub struct AutoArguments<'a> {
    /// `pkgs` and `lib`. A function gets each of them only if it has that parameter without a default.
    pub library: [(&'a str, NixValue); 2],
    /// The arguments from `--arg` and `--argstr`.
    explicit: Vec<(&'a str, NixValue)>,
}

impl Expression {
    /// Creates an expression from a file name or Nix code, with no attribute paths and no arguments.
    pub fn new(text: impl Into<OsString>) -> Self {
        Self { text: Some(text.into()), ..Self::default() }
    }

    /// Returns the text as a path, unless the text is known to be Nix code. The path need not exist.
    pub fn as_path(&self) -> Option<&Path> {
        if self.is_code { None } else { self.text.as_deref().map(Path::new) }
    }

    /// Returns the file's name without its extension. For `default.nix`, returns the directory's name.
    pub fn name(&self) -> Option<String> {
        let file = self.as_path()?.canonicalize().ok()?;
        let name = if file.ends_with("default.nix") {
            file.parent()?.file_name()
        } else {
            file.file_stem()
        };
        name.map(|name| name.to_string_lossy().into())
    }

    /// Returns the directory of the file to evaluate, or the current directory if the expression is
    /// Nix code.
    pub fn directory(&self) -> store_core::Result<PathBuf> {
        match self.file()? {
            Some(file) if file.is_dir() => Ok(file),
            Some(file) => Ok(file.parent().unwrap_or(&file).to_owned()),
            None => current_directory(),
        }
    }

    /// Creates the values of the automatic arguments. They are evaluated only when they are used.
    pub fn auto_arguments(&self, evaluator: &Evaluator) -> Result<AutoArguments<'_>> {
        let in_library =
            |code: &str| evaluator.delay_text(code.as_bytes(), Path::new(library::DIRECTORY), &[]);
        let library =
            [("pkgs", in_library("import ./. { }")), ("lib", in_library("import ./base"))];
        let directory = current_directory()?;
        let mut explicit = Vec::new();
        for (name, code) in &self.code_arguments {
            let name = argument_name(name)?;
            explicit.push((name, evaluator.delay_text(code.as_bytes(), &directory, &library)));
        }
        for (name, text) in &self.string_arguments {
            explicit.push((argument_name(name)?, evaluator.string(text.as_bytes())));
        }
        Ok(AutoArguments { library, explicit })
    }

    /// Evaluates the expression. Returns one value for each attribute path, or else the whole value.
    pub fn values(
        &self,
        evaluator: &Evaluator,
        arguments: &AutoArguments,
        mode: EvalMode,
    ) -> Result<Vec<NixValue>> {
        let finish = |value| {
            if mode.keep_functions {
                arguments.call_if_any_applies(evaluator, value)
            } else {
                arguments.call(evaluator, value)
            }
        };
        let whole = match self.file()? {
            Some(file) => evaluator.eval_file(&file)?,
            None => self.evaluate_code(evaluator, arguments)?,
        };
        if self.attribute_paths.is_empty() {
            return Ok(vec![finish(whole)?]);
        }
        let whole = arguments.call(evaluator, whole)?;
        let all_arguments = [&arguments.library[..], &arguments.explicit].concat();
        let paths = self.attribute_paths.iter();
        paths.map(|path| finish(evaluator.select(whole, path, &all_arguments)?)).collect()
    }

    fn evaluate_code(&self, evaluator: &Evaluator, arguments: &AutoArguments) -> Result<NixValue> {
        let code = self.text.as_deref().unwrap_or_default().as_bytes();
        let error = match evaluator.eval_text(code, &current_directory()?, &arguments.library) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        // A single unknown word is more likely a misspelt file or a package than a variable.
        let is_word = code.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte));
        if is_word && !self.is_code && error.is_undefined_variable() {
            let word = code.escape_ascii();
            return Err(Error::input(format!("there is no file, directory or variable '{word}'"))
                .hint(format!("for a Debian package, write `pkgs.{word}`"))
                .into());
        }
        Err(error.into())
    }

    /// Returns the absolute path of the file or directory to evaluate, or `None` if the text is Nix code.
    fn file(&self) -> store_core::Result<Option<PathBuf>> {
        if self.is_code {
            return Ok(None);
        }
        let path = Path::new(self.text.as_deref().unwrap_or("default.nix".as_ref()));
        // A pipe such as `/dev/stdin` has no canonical path. The evaluator follows the links itself.
        if path.exists() && !path.is_file() && !path.is_dir() {
            return Ok(Some(current_directory()?.join(path)));
        }
        let text = path.to_string_lossy();
        let has_syntax = text.contains(char::is_whitespace)
            || text.contains(['(', ')', '{', '}', '<', '>', '"']);
        let looks_like_file = !has_syntax && (text.ends_with(".nix") || text.contains('/'));
        match path.canonicalize() {
            Ok(file) => Ok(Some(file)),
            Err(cause) if looks_like_file => {
                Err(Error::input(format!("cannot read {text}: {cause}")).with_source(cause))
            }
            Err(_) => Ok(None),
        }
    }

    /// Returns the evaluator's options for this expression.
    pub(crate) fn evaluator_options(&self, mode: EvalMode) -> Result<EvalOptions> {
        let directory = current_directory()?;
        let mut entries = self.search_path.clone();
        if !mode.pure {
            entries.extend(split_nix_path(&env::var("NIX_PATH").unwrap_or_default()));
        }
        let mut search_path: Vec<(String, PathBuf)> = Vec::new();
        for entry in entries {
            let (prefix, path) = entry.split_once('=').unwrap_or(("", &entry));
            let path = if path.contains("://") { path.into() } else { directory.join(path) };
            search_path.push((prefix.to_owned(), path));
        }
        let mut allowed_paths = Vec::new();
        if mode.pure {
            let directory = self.directory()?;
            allowed_paths.push(enclosing_repository(&directory).unwrap_or(&directory).to_owned());
            allowed_paths
                .extend(search_path.iter().filter_map(|(_, path)| path.canonicalize().ok()));
        }
        Ok(EvalOptions {
            search_path,
            pure: mode.pure,
            allowed_paths,
            show_trace: self.show_trace,
            library: Some(library::DIRECTORY.into()),
            ..EvalOptions::default()
        })
    }
}

impl AutoArguments<'_> {
    /// Calls `value` with the arguments if it is a function. Any other value is returned unchanged.
    pub fn call(&self, evaluator: &Evaluator, value: NixValue) -> Result<NixValue> {
        let mut arguments = self.required_library_arguments(evaluator, value)?;
        let gets_library_pkgs = arguments.iter().any(|(name, _)| *name == "pkgs")
            && self.explicit.iter().all(|(name, _)| *name != "pkgs");
        arguments.extend(&self.explicit);
        let result = evaluator.auto_call(value, &arguments)?;
        if !gets_library_pkgs || !is_spec(evaluator, result)? {
            return Ok(result);
        }

        // A spec can have settings, such as building a package with a sanitizer, that change its
        // own `pkgs`. If it has any, the function is called a second time with a `pkgs` that
        // applies them.
        let mut may_have_settings = false;
        for name in PACKAGE_SETTINGS {
            may_have_settings |= evaluator.attr(result, name)?.is_some();
        }
        if !may_have_settings {
            return Ok(result);
        }
        let code = b"import ./. (import ./test/package-settings.nix spec)";
        let pkgs = evaluator.delay_text(code, Path::new(library::DIRECTORY), &[("spec", result)]);
        for (name, argument) in &mut arguments {
            if *name == "pkgs" {
                *argument = pkgs;
            }
        }
        Ok(evaluator.auto_call(value, &arguments)?)
    }

    /// Returns whether `value` is a function with a set pattern, and there is an argument for each
    /// parameter that has no default.
    pub(crate) fn can_call(&self, evaluator: &Evaluator, value: NixValue) -> Result<bool> {
        let Some(formals) = evaluator.formals(value)? else { return Ok(false) };
        let is_given = |parameter: &str| {
            self.library.iter().chain(&self.explicit).any(|(name, _)| *name == parameter)
        };
        Ok(formals.names.iter().all(|(name, has_default)| *has_default || is_given(name)))
    }

    /// Works like [`call`](Self::call), but leaves a function uncalled if there is no argument for it.
    fn call_if_any_applies(&self, evaluator: &Evaluator, value: NixValue) -> Result<NixValue> {
        if self.required_library_arguments(evaluator, value)?.is_empty() && self.explicit.is_empty()
        {
            return Ok(value);
        }
        self.call(evaluator, value)
    }

    /// Returns those of `pkgs` and `lib` that `function` takes and has no default for.
    fn required_library_arguments(
        &self,
        evaluator: &Evaluator,
        function: NixValue,
    ) -> Result<Vec<(&str, NixValue)>> {
        let parameters =
            evaluator.formals(function)?.map(|formals| formals.names).unwrap_or_default();
        let is_required = |name: &str| {
            parameters.iter().any(|(parameter, has_default)| parameter == name && !has_default)
        };
        Ok(self.library.into_iter().filter(|(name, _)| is_required(name)).collect())
    }
}

/// Returns whether a value is a spec, which is the attribute set that describes a test.
pub(crate) fn is_spec(evaluator: &Evaluator, value: NixValue) -> Result<bool> {
    let has = |name| evaluator.attr(value, name).map(|attribute| attribute.is_some());
    if evaluator.kind(value)? != ValueKind::Set {
        return Ok(false);
    }
    if has("testScript")? || has("nodes")? || has("cases")? {
        return Ok(true);
    }
    // In a set of several specs, `compose` may be the name of one of them.
    let Some(compose) = evaluator.attr(value, "compose")? else { return Ok(false) };
    Ok(matches!(evaluator.kind(compose)?, ValueKind::Path | ValueKind::List))
}

pub fn current_directory() -> store_core::Result<PathBuf> {
    env::current_dir().context("find the current directory")
}

fn argument_name(name: &OsString) -> store_core::Result<&str> {
    name.to_str().ok_or_else(|| Error::input(format!("the name {} is not UTF-8", name.display())))
}

/// Splits the value of `NIX_PATH` at each colon, except the colon in a URL's `://`.
fn split_nix_path(nix_path: &str) -> Vec<String> {
    // An environment variable cannot contain a NUL, so that can stand in for `://` during the split.
    let protected = nix_path.replace("://", "\0");
    let entries = protected.split(':').filter(|entry| !entry.is_empty());
    entries.map(|entry| entry.replace('\0', "://")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nix_path_is_not_split_inside_a_url() {
        assert_eq!(split_nix_path("a=/x::b=https://host/y:/z"), ["a=/x", "b=https://host/y", "/z"]);
    }
}
