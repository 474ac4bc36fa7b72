//! The built-in functions that the Nix library in `lib/` needs in addition to Nix's own.
//!
//! These functions are called *primitives*. The library calls them by global names that start with
//! two underscores, and users' code cannot see them. A primitive that needs no argument takes one
//! and ignores it.

mod converge;
mod debian;
mod images;
mod projects;
mod python;
mod variants;

use std::cell::RefCell;
use std::env;
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;

use store_eval::{Error, Evaluator, NixValue, ValueKind};

use crate::git_ignore::GitIgnoreFilter;
use crate::host::StoreHost;
use crate::services::HostSettings;
use crate::suggestions::did_you_mean;

/// Defines all primitives in `evaluator`.
pub(crate) fn register(evaluator: &mut Evaluator, host: &Rc<StoreHost>) {
    debian::register(evaluator, host);
    register_test_settings(evaluator, &host.settings);
    register_git_filter(evaluator);
    register_utilities(evaluator);
    variants::register(evaluator, host);
    python::register(evaluator, host);
    projects::register(evaluator, host);
    images::register(evaluator, host);
    converge::register(evaluator);
}

/// Defines the primitives that tell the library how and where tests will run.
fn register_test_settings(evaluator: &mut Evaluator, settings: &HostSettings) {
    // `__backend default` returns the value of `--backend`, which chooses between VMs and
    // containers, or else `default`.
    let backend = settings.backend;
    evaluator.register("__backend", 1, move |evaluator, arguments| {
        Ok(backend.map_or(arguments[0], |name| evaluator.string(name)))
    });

    // `__hostHasContainers` returns whether this host can run containers with several users and systemd.
    evaluator.register("__hostHasContainers", 1, |evaluator, _| {
        Ok(evaluator.bool(store_driver::describe_containers().is_ok()))
    });

    // `__accelerator` returns QEMU's accelerator, "kvm" or "tcg", or the empty string if the user
    // has not chosen.
    let accelerator = match settings.accelerator {
        Some(accelerator) => format!("{accelerator:?}").to_lowercase(),
        None => String::new(),
    };
    evaluator.register("__accelerator", 1, move |evaluator, _| Ok(evaluator.string(&accelerator)));

    // `__containerHost` describes the kernel that containers will run on, for the cache key of a test.
    let cluster = settings.cluster_fingerprint.clone();
    evaluator.register("__containerHost", 1, move |evaluator, _| {
        Ok(evaluator.string(store_driver::container_host() + &cluster))
    });

    // `__harness` returns the hash of the sources of `store`, also for the cache key of a test.
    let source_hash = settings.source_hash;
    evaluator.register("__harness", 1, move |evaluator, _| Ok(evaluator.string(source_hash)));
}

/// Defines the primitives with which `lib.cleanSource` leaves out the files that Git ignores.
fn register_git_filter(evaluator: &mut Evaluator) {
    // Each copy of a directory needs its own filter. Nix code refers to a filter by its index.
    let filters = Rc::new(RefCell::new(Vec::new()));

    let shared_filters = filters.clone();
    evaluator.register("__newGitFilter", 1, move |evaluator, _| {
        let mut filters = shared_filters.borrow_mut();
        filters.push(GitIgnoreFilter::default());
        Ok(evaluator.int(filters.len() as i64 - 1))
    });

    // `__gitIgnores filter path` returns whether Git ignores `path`. `filter` is from `__newGitFilter`.
    evaluator.register("__gitIgnores", 2, move |evaluator, arguments| {
        let index = evaluator.as_int(arguments[0])?;
        let path = evaluator.as_path(arguments[1])?;
        let is_ignored = filters.borrow_mut()[index as usize].ignores(&path);
        Ok(evaluator.bool(is_ignored.map_err(to_eval_error)?))
    });
}

fn register_utilities(evaluator: &mut Evaluator) {
    // `__takesOtherArguments function` returns false only for a function with a set pattern that lacks `...`.
    evaluator.register("__takesOtherArguments", 1, |evaluator, arguments| {
        let is_functor = evaluator.kind(arguments[0])? == ValueKind::Set;
        let formals = if is_functor { None } else { evaluator.formals(arguments[0])? };
        Ok(evaluator.bool(formals.is_none_or(|formals| formals.ellipsis)))
    });

    // `__shown path` formats a path for a message, relative to the current directory if it is inside it.
    evaluator.register("__shown", 1, |evaluator, arguments| {
        let path = evaluator.as_path(arguments[0])?;
        let current_directory = env::current_dir().unwrap_or_default();
        let relative = path.strip_prefix(current_directory).unwrap_or(&path).as_os_str().as_bytes();
        Ok(evaluator.string(if relative.is_empty() { b"." } else { relative }))
    });

    // `__didYouMean wrong names` returns a hint to append to an error message.
    evaluator.register("__didYouMean", 2, |evaluator, arguments| {
        let names = as_strings(evaluator, arguments[1])?;
        Ok(evaluator.string(did_you_mean(evaluator.as_str(arguments[0])?, &names)))
    });
}

/// Wraps an error so that a primitive can return it. The original can be recovered with `host_error`.
fn to_eval_error(error: store_core::Error) -> Error {
    Error::from_host(error.into())
}

/// Converts a Nix list of strings to Rust.
pub(crate) fn as_strings(evaluator: &Evaluator, list: NixValue) -> Result<Vec<&str>, Error> {
    evaluator.as_list(list)?.into_iter().map(|item| evaluator.as_str(item)).collect()
}

/// Creates a Nix list of strings.
fn string_list(evaluator: &Evaluator, items: impl IntoIterator<Item: AsRef<[u8]>>) -> NixValue {
    let strings: Vec<_> = items.into_iter().map(|item| evaluator.string(item)).collect();
    evaluator.list(&strings)
}
