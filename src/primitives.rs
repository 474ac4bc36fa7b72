//! The few functions that the Nix library needs from outside Nix.

use std::cell::RefCell;
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;

use store_eval::{Error, Evaluator, Kind, Value};

use crate::ignored;
use crate::session::Session;

pub(crate) fn register(nix: &mut Evaluator, session: &Rc<Session>) {
    let owner = session.clone();
    nix.register("__debianOffered", 1, move |nix, arguments| {
        let names = owner.debian().and_then(|it| it.offered()).map_err(host_error)?;
        Ok(nix.lazy_set(names, arguments[0]))
    });

    let owner = session.clone();
    nix.register("__debianWithdrawn", 1, move |nix, arguments| {
        let names = owner.debian().and_then(|it| it.withdrawn()).map_err(host_error)?;
        Ok(nix.lazy_set(names, arguments[0]))
    });

    let owner = session.clone();
    nix.register("__debianVersion", 1, move |nix, arguments| {
        let name = nix.as_str(arguments[0])?;
        let version = owner.debian().and_then(|it| it.version(name)).map_err(host_error)?;
        Ok(version.map_or_else(|| nix.null(), |version| nix.string(version)))
    });

    let owner = session.clone();
    nix.register("__debianSourceOf", 1, move |nix, arguments| {
        let name = nix.as_str(arguments[0])?;
        let source = owner.debian().and_then(|it| it.source_of(name)).map_err(host_error)?;
        Ok(source.map_or_else(|| nix.null(), |source| nix.string(source)))
    });

    let owner = session.clone();
    nix.register("__debianSource", 1, move |nix, arguments| {
        let name = nix.as_str(arguments[0])?;
        let (name, source) = owner.debian().and_then(|it| it.source(name)).map_err(host_error)?;
        let files = source.files.iter().map(|it| {
            let (file, size) = (nix.string(&it.file), nix.string(it.size.to_string()));
            nix.set(&[("file", file), ("size", size), ("sha256", nix.string(&it.sha256))])
        });
        Ok(nix.set(&[
            ("name", nix.string(name)),
            ("version", nix.string(&source.version)),
            ("isIndependent", nix.bool(source.independent)),
            ("buildDepends", string_list(nix, &source.build_depends)),
            ("buildDependsIndep", string_list(nix, &source.build_depends_indep)),
            ("files", nix.list(&Vec::from_iter(files))),
        ]))
    });

    let owner = session.clone();
    nix.register("__debianBrought", 2, move |nix, arguments| {
        let set = |list| strings(nix, list).map(|it| it.into_iter().map(String::from).collect());
        let (sources, names) = (set(arguments[0])?, set(arguments[1])?);
        let brought = owner.debian().and_then(|it| it.brought(&sources, &names));
        Ok(string_list(nix, brought.map_err(host_error)?))
    });

    let owner = session.clone();
    nix.register("__repositoryVersions", 1, move |nix, arguments| {
        let json = nix.as_str(arguments[0])?;
        let versions =
            owner.debian().and_then(|it| it.repository_versions(json)).map_err(host_error)?;
        let entries: Vec<_> =
            versions.iter().map(|(name, it)| (name.as_str(), nix.string(it))).collect();
        Ok(nix.set(&entries))
    });

    nix.register("__takesOtherArguments", 1, |nix, arguments| {
        let formals =
            if nix.kind(arguments[0])? == Kind::Set { None } else { nix.formals(arguments[0])? };
        Ok(nix.bool(formals.is_none_or(|formals| formals.ellipsis)))
    });

    let backend = session.backend;
    nix.register("__backend", 1, move |nix, arguments| {
        Ok(backend.map_or(arguments[0], |it| nix.string(it.name())))
    });

    nix.register("__hostHasContainers", 1, |nix, _| {
        Ok(nix.bool(store_driver::describe_containers().is_ok()))
    });

    nix.register("__shown", 1, |nix, arguments| {
        let (path, here) =
            (nix.as_path(arguments[0])?, std::env::current_dir().unwrap_or_default());
        let shown = path.strip_prefix(here).unwrap_or(&path).as_os_str().as_bytes();
        Ok(nix.string(if shown.is_empty() { b"." } else { shown }))
    });

    let accelerator = session.tests.accelerator.map_or(String::new(), |it| format!("{it:?}"));
    nix.register("__accelerator", 1, move |nix, _| Ok(nix.string(accelerator.to_lowercase())));

    let cluster = session.cluster.fingerprint();
    nix.register("__containerHost", 1, move |nix, _| {
        Ok(nix.string(store_driver::container_host() + &cluster))
    });

    nix.register("__harness", 1, |nix, _| Ok(nix.string(env!("STORE_HARNESS"))));

    // Each copy of a folder gets a filter of its own, which Nix knows by its number.
    let filters = Rc::new(RefCell::new(Vec::new()));
    let all = filters.clone();
    nix.register("__newGitFilter", 1, move |nix, _| {
        let mut all = all.borrow_mut();
        all.push(ignored::Filter::default());
        Ok(nix.int(all.len() as i64 - 1))
    });

    nix.register("__gitIgnores", 2, move |nix, arguments| {
        let (number, path) = (nix.as_int(arguments[0])?, nix.as_path(arguments[1])?);
        let ignores = filters.borrow_mut()[number as usize].ignores(&path);
        Ok(nix.bool(ignores.map_err(host_error)?))
    });

    nix.register("__didYouMean", 2, |nix, arguments| {
        let names = strings(nix, arguments[1])?;
        Ok(nix.string(did_you_mean(nix.as_str(arguments[0])?, &names)))
    });
}

pub(crate) fn host_error(error: store_core::Error) -> Error {
    Error::from_host(error.into())
}

pub(crate) fn strings(nix: &Evaluator, list: Value) -> Result<Vec<&str>, Error> {
    nix.as_list(list)?.into_iter().map(|item| nix.as_str(item)).collect()
}

pub(crate) fn string_list(nix: &Evaluator, items: impl IntoIterator<Item: AsRef<[u8]>>) -> Value {
    nix.list(&Vec::from_iter(items.into_iter().map(|item| nix.string(item))))
}

/// A line for the end of a message, or nothing.
pub(crate) fn did_you_mean(wrong: &str, names: &[&str]) -> String {
    let distances = names.iter().map(|name| (strsim::osa_distance(wrong, name), name));
    let mut near: Vec<_> = distances.filter(|(d, _)| *d <= 1 + wrong.len() / 4).collect();
    near.sort();
    let near: Vec<_> = near.iter().take(3).map(|(_, name)| format!("'{name}'")).collect();
    match (near.is_empty(), names.len()) {
        (false, _) => format!("\nhint: did you mean {}?", near.join(" or ")),
        (true, 1..=12) => format!("\nhint: there are {}", names.join(", ")),
        (true, _) => String::new(),
    }
}
