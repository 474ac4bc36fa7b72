//! The host's copies of machines' programs and libraries. Most are in the store, and need no copying.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use store_core::{Kind, Result, Root, Scratch, Store, StorePath, Tree};
use store_vmimage::Manifest;
use store_watch::Binary;

use crate::held;

/// What the agent says of a file that is as the store has it.
const UNCHANGED: &str = "1.0";

#[derive(Default)]
pub(crate) struct Binaries {
    roots: Mutex<HashMap<StorePath, Arc<Root>>>,
    /// What machines have written themselves, by the machine, the path and its time of change.
    pub copies: Mutex<HashMap<[String; 3], Scratch>>,
    /// By the path in the machine, and those on the host of it and of its debug information.
    pub parsed: Mutex<HashMap<Files, Arc<Binary>>>,
}

pub(crate) type Files = (String, PathBuf, Option<PathBuf>);

impl Binaries {
    /// Where the store has a machine's file, which has last been changed at `stamp`.
    pub(crate) fn find(
        &self,
        store: &Store,
        machine: &Manifest,
        path: &str,
        stamp: &str,
    ) -> Result<Option<PathBuf>> {
        Ok(match store.split_path(Path::new(path)) {
            Some((object, inside)) if machine.objects.contains(&object) => {
                blob(store, &store.tree(&object)?, inside)
            }
            _ if stamp == UNCHANGED => blob(
                store,
                &self.root(store, machine)?.tree,
                Path::new(path.trim_start_matches('/')),
            ),
            _ => None,
        })
    }

    /// What `--variant` calls the package that has a file.
    pub(crate) fn package(&self, store: &Store, machine: &Manifest, path: &str) -> Option<String> {
        if let Some((object, inside)) = store.split_path(Path::new(path)) {
            let is_installed =
                ["bin", "sbin", "lib", "libexec"].iter().any(|it| inside.starts_with(it));
            return is_installed.then(|| object.name().to_owned());
        }
        let tree = &self.root(store, machine).ok()?.tree;
        tree.children(tree.find(Path::new("var/lib/dpkg/info"))?).find_map(|at| {
            let name = tree.entry(at).name.to_string();
            let package = name.strip_suffix(".list")?.split(':').next()?;
            let list = fs::read_to_string(blob(store, tree, &tree.path(at))?).ok()?;
            list.lines().any(|line| line == path).then(|| package.to_owned())
        })
    }

    fn root(&self, store: &Store, machine: &Manifest) -> Result<Arc<Root>> {
        let roots = &mut *held(&self.roots);
        if !roots.contains_key(&machine.root) {
            roots.insert(machine.root.clone(), Root::load(store, &machine.root)?.into());
        }
        Ok(roots[&machine.root].clone())
    }
}

fn blob(store: &Store, tree: &Tree, path: &Path) -> Option<PathBuf> {
    match &tree.entry(tree.find(path)?).kind {
        Kind::File { size: 1.., executable, digest } => Some(store.blob_path(digest, *executable)),
        _ => None,
    }
}
