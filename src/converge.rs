//! What `lib/converge` needs from outside Nix: the lists of the files that a script uses.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use store_converge::sources;
use store_eval::{Evaluator, Kind, Value};

use crate::primitives::string_list;

pub(crate) fn register(nix: &mut Evaluator) {
    nix.register("__playbookFiles", 4, |nix, arguments| {
        let (top, playbook) = (nix.as_path(arguments[0])?, nix.as_path(arguments[1])?);
        let inventory = match nix.kind(arguments[2])? {
            Kind::Path => Some(nix.as_path(arguments[2])?),
            _ => None,
        };
        let extra_vars = nix.as_str(arguments[3])?;
        Ok(path_list(nix, &sources::of_playbook(&top, &playbook, inventory.as_deref(), extra_vars)))
    });

    nix.register("__hieraFiles", 1, |nix, arguments| {
        Ok(path_list(nix, &sources::of_hiera(&nix.as_path(arguments[0])?)))
    });
}

fn path_list(nix: &Evaluator, paths: &BTreeSet<PathBuf>) -> Value {
    string_list(nix, paths.iter().map(|path| path.as_os_str().as_bytes()))
}
