//! The built-in functions with which `lib/converge` finds the files that an Ansible playbook or a
//! Puppet Hiera configuration uses. Only those files are copied into the store. `lib/converge` is
//! the Nix side of `store converge`, which tests configuration management code.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use store_converge::sources;
use store_eval::{Evaluator, NixValue, ValueKind};

use super::string_list;

pub(super) fn register(evaluator: &mut Evaluator) {
    // `__playbookFiles directory playbook inventory extraVars`. The inventory is used only if it is a path.
    evaluator.register("__playbookFiles", 4, |evaluator, arguments| {
        let directory = evaluator.as_path(arguments[0])?;
        let playbook = evaluator.as_path(arguments[1])?;
        let inventory = match evaluator.kind(arguments[2])? {
            ValueKind::Path => Some(evaluator.as_path(arguments[2])?),
            _ => None,
        };
        let extra_vars = evaluator.as_str(arguments[3])?;
        let files =
            sources::playbook_files(&directory, &playbook, inventory.as_deref(), extra_vars);
        Ok(path_list(evaluator, &files))
    });

    // `__hieraFiles configuration`
    evaluator.register("__hieraFiles", 1, |evaluator, arguments| {
        Ok(path_list(evaluator, &sources::hiera_files(&evaluator.as_path(arguments[0])?)))
    });
}

/// Creates a Nix list that has each path as a string.
fn path_list(evaluator: &Evaluator, paths: &BTreeSet<PathBuf>) -> NixValue {
    string_list(evaluator, paths.iter().map(|path| path.as_os_str().as_bytes()))
}
