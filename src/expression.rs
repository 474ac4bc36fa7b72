//! The `EXPR` of a command line, with its `-A`, `--arg`, `--argstr` and `-I`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use store_core::{Context, Error};
use store_eval::{Evaluator, Kind, Options, Value};

use crate::failure::Result;
use crate::host::Host;
use crate::session::Session;
use crate::{library, primitives, python, variants};

#[derive(clap::Args, Clone, Default)]
pub(crate) struct Expression {
    /// A file, a folder with default.nix, or an expression [default: ./default.nix]
    #[arg(value_name = "EXPR", allow_negative_numbers = true)]
    text: Option<OsString>,
    /// Take EXPR for an expression, even if a file has that name
    #[arg(short = 'E', long = "expr", requires = "text")]
    is_expression: bool,
    /// Select this attribute path
    #[arg(short = 'A', long = "attr", value_name = "ATTR")]
    attributes: Vec<String>,
    /// Pass the value of an expression to the function
    #[arg(long, num_args = 2, value_names = ["NAME", "EXPR"], allow_hyphen_values = true)]
    arg: Vec<OsString>,
    /// Pass a string to the function
    #[arg(long, num_args = 2, value_names = ["NAME", "STRING"], allow_hyphen_values = true)]
    argstr: Vec<OsString>,
    /// Look for <NAME> here, before NIX_PATH
    #[arg(short = 'I', long = "include", value_name = "[NAME=]PATH")]
    include: Vec<String>,
    /// Show every frame of an error
    #[arg(long)]
    show_trace: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Mode {
    pub read_only: bool,
    pub pure: bool,
    /// Leave a function that needs nothing of us uncalled, as `nix-instantiate --eval` does.
    pub keep_functions: bool,
}

pub(crate) struct Evaluation {
    pub nix: Evaluator,
    pub host: Rc<Host>,
    /// One for each `-A`, or the whole.
    pub values: Vec<Value>,
}

/// What the command line offers to a function.
pub(crate) struct Inputs<'a> {
    /// `pkgs` and `lib`.
    pub ours: [(&'a str, Value); 2],
    given: Vec<(&'a str, Value)>,
}

impl Expression {
    pub(crate) fn of(text: impl Into<OsString>) -> Self {
        Self { text: Some(text.into()), ..Self::default() }
    }

    /// Another, with the same flags.
    pub(crate) fn with_text(&self, text: &OsStr) -> Self {
        Self { text: Some(text.into()), ..self.clone() }
    }

    pub(crate) fn attributes(&self) -> &[String] {
        &self.attributes
    }

    pub(crate) fn is_given(&self) -> bool {
        self.text.is_some()
    }

    /// Its text, if that may be a path.
    pub(crate) fn as_path(&self) -> Option<&Path> {
        self.text.as_deref().filter(|_| !self.is_expression).map(Path::new)
    }

    /// That of its file, or of the folder whose `default.nix` that is.
    pub(crate) fn name(&self) -> Option<String> {
        let file = self.as_path()?.canonicalize().ok()?;
        let name = if file.ends_with("default.nix") {
            file.parent()?.file_name()
        } else {
            file.file_stem()
        };
        name.map(|name| name.to_string_lossy().into())
    }

    /// The folder of the entry file, or the current one.
    pub(crate) fn folder(&self) -> Result<PathBuf> {
        match self.file()? {
            Some(file) if file.is_dir() => Ok(file),
            Some(file) => Ok(file.parent().unwrap_or(&file).to_owned()),
            None => current_folder(),
        }
    }

    pub(crate) fn evaluate(&self, session: Session, mode: Mode) -> Result<Evaluation> {
        self.evaluate_in(Rc::new(session), mode)
    }

    pub(crate) fn evaluate_in(&self, session: Rc<Session>, mode: Mode) -> Result<Evaluation> {
        let evaluation = self.start(session, mode)?;
        let values = self.values(&evaluation.nix, &self.inputs(&evaluation.nix)?, mode)?;
        Ok(Evaluation { values, ..evaluation })
    }

    /// An evaluation that has no values yet.
    pub(crate) fn start(&self, session: Rc<Session>, mode: Mode) -> Result<Evaluation> {
        let host = Rc::new(Host::new(session.clone(), mode.read_only));
        let mut nix = Evaluator::new(host.clone(), self.options(mode, &current_folder()?)?);
        primitives::register(&mut nix, &session);
        variants::register(&mut nix, &host);
        python::register(&mut nix, &host);
        crate::converge::register(&mut nix);
        Ok(Evaluation { nix, host, values: Vec::new() })
    }

    pub(crate) fn inputs(&self, nix: &Evaluator) -> Result<Inputs<'_>> {
        let import = |file: &str| nix.delay_text(file.as_bytes(), Path::new(library::FOLDER), &[]);
        let ours = [("pkgs", import("import ./. { }")), ("lib", import("import ./base"))];
        let here = current_folder()?;
        let expressions =
            pairs(&self.arg).map(|p| p.map(|(n, t)| (n, nix.delay_text(t, &here, &ours))));
        let strings = pairs(&self.argstr).map(|pair| pair.map(|(n, text)| (n, nix.string(text))));
        Ok(Inputs { ours, given: expressions.chain(strings).collect::<Result<_>>()? })
    }

    /// One for each `-A`, or the whole.
    pub(crate) fn values(
        &self,
        nix: &Evaluator,
        inputs: &Inputs,
        mode: Mode,
    ) -> Result<Vec<Value>> {
        let whole = match (self.file()?, &self.text) {
            (Some(file), _) => nix.eval_file(&file)?,
            (None, text) => {
                let text = text.as_deref().unwrap_or_default().as_bytes();
                let is_word =
                    text.iter().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(it));
                match nix.eval_text(text, &current_folder()?, &inputs.ours) {
                    Err(error)
                        if is_word
                            && !self.is_expression
                            && error.message().starts_with("undefined") =>
                    {
                        let word = text.escape_ascii();
                        return Err(Error::input(format!(
                            "there is no file, folder or variable '{word}'"
                        ))
                        .hint(format!("a Debian package is written `pkgs.{word}`"))
                        .into());
                    }
                    value => value?,
                }
            }
        };
        if self.attributes.is_empty() {
            return Ok(vec![inputs.call(nix, whole, !mode.keep_functions)?]);
        }
        let whole = inputs.call(nix, whole, true)?;
        let arguments = [&inputs.ours[..], &inputs.given].concat();
        let select = |path: &String| {
            inputs.call(nix, nix.select(whole, path, &arguments)?, !mode.keep_functions)
        };
        self.attributes.iter().map(select).collect()
    }

    /// `None` if it is an expression.
    fn file(&self) -> Result<Option<PathBuf>> {
        let path = Path::new(self.text.as_deref().unwrap_or("default.nix".as_ref()));
        let text = path.to_string_lossy();
        let is_code = text.contains(|c: char| c.is_whitespace() || "(){}<>\"".contains(c));
        let means_file = !is_code && (text.ends_with(".nix") || text.contains('/'));
        match path.canonicalize() {
            _ if self.is_expression => Ok(None),
            // The evaluator follows links itself, and a pipe has no other name.
            _ if path.exists() && !path.is_file() && !path.is_dir() => {
                Ok(Some(current_folder()?.join(path)))
            }
            Ok(file) => Ok(Some(file)),
            Err(cause) if means_file => {
                Err(Error::input(format!("cannot read {text}: {cause}")).into())
            }
            Err(_) => Ok(None),
        }
    }

    fn options(&self, mode: Mode, here: &Path) -> Result<Options> {
        let nix_path = env::var("NIX_PATH").ok().filter(|_| !mode.pure).unwrap_or_default();
        // The colon of a URL separates nothing.
        let nix_path = nix_path.replace("://", "\0");
        let nix_path =
            nix_path.split(':').filter(|e| !e.is_empty()).map(|e| e.replace('\0', "://"));
        let entries = self.include.iter().cloned().chain(nix_path).map(|entry| {
            let (prefix, path) = entry.split_once('=').unwrap_or(("", &entry));
            (prefix.to_owned(), if path.contains("://") { path.into() } else { here.join(path) })
        });
        let search_path: Vec<(_, PathBuf)> = entries.collect();
        let mut allowed_paths = Vec::new();
        if mode.pure {
            let folder = self.folder()?;
            let repository = folder.ancestors().find(|folder| folder.join(".git").exists());
            allowed_paths.push(repository.unwrap_or(&folder).to_owned());
            allowed_paths
                .extend(search_path.iter().filter_map(|(_, path)| path.canonicalize().ok()));
        }
        Ok(Options {
            search_path,
            pure: mode.pure,
            allowed_paths,
            show_trace: self.show_trace,
            library: Some(library::FOLDER.into()),
            ..Options::default()
        })
    }
}

impl Inputs<'_> {
    /// A function gets `pkgs` and `lib` only if it has no default for them. One that takes nothing
    /// of ours is called only with `always`.
    pub(crate) fn call(&self, nix: &Evaluator, value: Value, always: bool) -> Result<Value> {
        let names = nix.formals(value)?.map(|formals| formals.names).unwrap_or_default();
        let needed =
            self.ours.iter().filter(|(name, _)| names.contains(&(name.to_string(), false)));
        let arguments: Vec<_> = needed.chain(&self.given).copied().collect();
        if !always && arguments.is_empty() {
            return Ok(value);
        }
        let result = nix.auto_call(value, &arguments)?;
        let takes_ours =
            names.contains(&("pkgs".into(), false)) && self.given.iter().all(|it| it.0 != "pkgs");
        if !takes_ours || !is_spec(nix, result)? {
            return Ok(result);
        }
        // A spec's own settings join the `pkgs` that it is called with.
        let mut may_have_settings = false;
        for name in ["replacements", "repositories", "variants", "imports", "config"] {
            may_have_settings |= nix.attr(result, name)?.is_some();
        }
        if !may_have_settings {
            return Ok(result);
        }
        let text = b"import ./. (import ./test/package-settings.nix spec)";
        let pkgs = nix.delay_text(text, Path::new(library::FOLDER), &[("spec", result)]);
        let arguments =
            arguments.into_iter().map(|(name, it)| (name, if name == "pkgs" { pkgs } else { it }));
        Ok(nix.auto_call(value, &arguments.collect::<Vec<_>>())?)
    }
}

pub(crate) fn is_spec(nix: &Evaluator, value: Value) -> Result<bool> {
    let has = |name| nix.attr(value, name).map(|attribute| attribute.is_some());
    Ok(nix.kind(value)? == Kind::Set && (has("testScript")? || has("nodes")? || has("cases")?))
}

/// The names and texts of a flag that takes both.
fn pairs(words: &[OsString]) -> impl Iterator<Item = Result<(&str, &[u8])>> {
    words.chunks_exact(2).map(|pair| match pair[0].to_str() {
        Some(name) => Ok((name, pair[1].as_bytes())),
        None => Err(Error::input(format!("the name {} is not UTF-8", pair[0].display())).into()),
    })
}

pub(crate) fn current_folder() -> Result<PathBuf> {
    Ok(env::current_dir().context("find the current folder")?)
}
