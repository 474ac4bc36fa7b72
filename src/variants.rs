//! `--variant`, `--coverage` and `--replace`, and what `lib/variants` needs from outside Nix.

mod graph;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;

use store_core::{Error, Store, StorePath};
use store_eval::{Evaluator, Value};

use crate::expression::{Evaluation, current_folder};
use crate::failure::Result;
use crate::host::Host;
use crate::primitives::{did_you_mean, host_error, string_list, strings};

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Variants")]
pub(crate) struct Variants {
    /// Count what runs of these packages, wherever they occur
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = name)]
    coverage: Vec<String>,
    /// Build these packages as `coverage`, `asan`, `ubsan`, `debug` or a variant of your own
    #[arg(long = "variant", value_name = "KIND=NAME,…", value_parser = pair)]
    variants: Vec<(String, String)>,
    /// Put a package in the place of this one throughout; EXPR has `pkgs`, `lib` and `old` in scope
    #[arg(long = "replace", value_name = "NAME=EXPR", value_parser = pair)]
    replacements: Vec<(String, String)>,
    /// Ignore those in code too.
    #[arg(skip)]
    is_off: bool,
}

/// The names that an evaluation has been given for packages, and those that some package has had.
#[derive(Default)]
pub(crate) struct Tally {
    asked: BTreeSet<String>,
    matched: BTreeSet<String>,
}

impl Tally {
    pub(crate) fn is_empty(&self) -> bool {
        self.asked.is_empty()
    }
}

fn name(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|it| !it.is_empty()).ok_or("a name is empty")
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (left, right) = text.split_once('=').ok_or("it has no '='")?;
    Ok((name(left)?, name(right).map_err(|_| "nothing follows the '='")?))
}

impl Variants {
    /// What gives the graph as it is written.
    pub(crate) fn off() -> Self {
        Self { is_off: true, ..Self::default() }
    }

    pub(crate) fn has_coverage(&self) -> bool {
        self.named().contains_key("coverage")
    }

    /// The names for each kind.
    fn named(&self) -> BTreeMap<&str, Vec<&str>> {
        let mut named: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let coverage = self.coverage.iter().map(|name| ("coverage", name));
        for (kind, names) in coverage.chain(self.variants.iter().map(|it| (&*it.0, &it.1))) {
            let names = names.split(',').map(str::trim).filter(|name| !name.is_empty());
            named.entry(kind).or_default().extend(names);
        }
        named
    }

    fn to_nix(&self, nix: &Evaluator) -> store_eval::Result<Value> {
        let named = self.named().into_iter().map(|(kind, names)| (kind, string_list(nix, names)));
        let here = current_folder().map_err(|it| host_error(it.0[0].clone()))?;
        let replacements = self.replacements.iter().map(|(name, text)| {
            let is_file = text.ends_with(".nix") || text.ends_with(".deb");
            let value = match here.join(text).canonicalize() {
                Ok(file) => nix.path(&file),
                Err(_) if is_file && !text.contains(' ') => nix.path(&here.join(text)),
                Err(_) => {
                    nix.delay_text(format!("{{ pkgs, lib, old }}: {text}").as_bytes(), &here, &[])
                }
            };
            (name.as_str(), value)
        });
        Ok(nix.set(&[
            ("isOn", nix.bool(!self.is_off)),
            ("variants", nix.set(&Vec::from_iter(named))),
            ("replacements", nix.set(&Vec::from_iter(replacements))),
        ]))
    }
}

pub(crate) fn register(nix: &mut Evaluator, host: &Rc<Host>) {
    let variants = host.session.variants.clone();
    let replaced = variants.replacements.iter().map(|(name, _)| name.as_str());
    let names = variants.named().into_values().flatten().chain(replaced);
    host.tally.borrow_mut().asked.extend(names.map(String::from));
    nix.register("__commandLine", 1, move |nix, _| variants.to_nix(nix));

    type Field = fn(&mut Tally) -> &mut BTreeSet<String>;
    let notes: [(_, Field); 2] =
        [("__noteAsked", |it| &mut it.asked), ("__noteMatched", |it| &mut it.matched)];
    for (name, field) in notes {
        let host = host.clone();
        // Each says whether there is any.
        nix.register(name, 1, move |nix, arguments| {
            let names = strings(nix, arguments[0])?;
            field(&mut host.tally.borrow_mut()).extend(names.iter().map(|it| it.to_string()));
            Ok(nix.bool(!names.is_empty()))
        });
    }

    let owner = host.clone();
    nix.register("__namesIn", 1, move |nix, arguments| {
        let tops = graph::derivations(nix.context(arguments[0])?);
        let graph::Names { own, debian } = graph::names(&owner, tops).map_err(host_error)?;
        Ok(nix.set(&[("own", string_list(nix, own)), ("debian", string_list(nix, debian))]))
    });

    let owner = host.clone();
    nix.register("__sourceOrigins", 1, move |nix, arguments| {
        let mut lines = String::new();
        for path in graph::derivations(nix.context(arguments[0])?) {
            for source in owner.derivation(&path).map_err(host_error)?.input_sources {
                let Some(origin) = owner.origin(&source) else { continue };
                lines += &format!("{source}\t{}\n", in_repository(&owner, &origin));
            }
        }
        Ok(nix.string(lines))
    });

    let owner = host.clone();
    nix.register("__inRepository", 1, move |nix, arguments| {
        Ok(nix.string(in_repository(&owner, &nix.as_path(arguments[0])?)))
    });

    let owner = host.clone();
    nix.register("__repository", 1, move |nix, _| Ok(nix.path(owner.session.repository())));
}

/// The kinds that a derivation is built as.
pub(crate) fn of(store: &Store, path: &StorePath) -> Vec<String> {
    let derivation = path.is_derivation().then(|| store.read_derivation(path).ok()).flatten();
    let kinds = derivation.and_then(|it| graph::attribute(&it, "__variants")).unwrap_or_default();
    kinds.split_whitespace().map(String::from).collect()
}

/// Such as "libfoo (asan, coverage)".
pub(crate) fn label(store: &Store, path: &StorePath, name: &str) -> String {
    match of(store, path).join(", ") {
        none if none.is_empty() => name.to_owned(),
        kinds => format!("{name} ({kinds})"),
    }
}

/// What a report calls a file or folder of the host's. It is the same in every checkout.
fn in_repository(host: &Host, path: &Path) -> String {
    let other = || path.ancestors().find(|folder| folder.join(".git").exists()).or(path.parent());
    let own = path.strip_prefix(host.session.repository()).ok();
    let inside = own.or_else(|| path.strip_prefix(other()?).ok()).unwrap_or(path);
    let name = inside.to_string_lossy().replace(char::is_control, "?");
    if name.is_empty() { ".".into() } else { name }
}

/// Fails if a name has matched no package in any of these evaluations of these derivations.
pub(crate) fn check(all: &[(&Evaluation, Vec<StorePath>)]) -> Result {
    let tallies = || all.iter().map(|(it, _)| RefCell::borrow(&it.host.tally));
    let mut asked = tallies().flat_map(|tally| tally.asked.clone());
    let Some(name) = asked.find(|name| !tallies().any(|it| it.matched.contains(name))) else {
        return Ok(());
    };
    let mut names = graph::Names::default();
    for (evaluation, targets) in all {
        let found = graph::names(&evaluation.host, targets.clone())?;
        names.own.extend(found.own);
        names.debian.extend(found.debian);
    }
    let near = names.own.union(&names.debian).map(String::as_str);
    let near = did_you_mean(&name, &Vec::from_iter(near));
    let mut message = format!("no package here is called '{name}'");
    for (whose, names) in [("your own", names.own), ("Debian's", names.debian)] {
        if !names.is_empty() {
            message += &format!("\n  {whose}: {}", Vec::from_iter(names).join(", "));
        }
    }
    Err(Error::input(message + if near.contains("you mean") { &near } else { "" }).into())
}
