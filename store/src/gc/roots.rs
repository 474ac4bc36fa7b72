//! What keeps objects: links such as `result`, running commands, and programs that use the store's
//! files directly.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use memchr::memmem;

use crate::scratch::{PINS, Pin};
use crate::store::{AREAS, LINKS, OBJECTS, object_named};
use crate::{Context, Result, Store, StorePath, files};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holder {
    Link(PathBuf),
    /// A running `store` command.
    Command,
    /// Any program that runs from the object, has it open, or names it.
    Process(u32),
}

type Roots = BTreeMap<StorePath, Vec<Holder>>;

impl Store {
    /// With `tidy`, forgets the links that no longer lead into the store.
    pub(super) fn find_roots(&self, tidy: bool) -> Result<Roots> {
        let mut roots = Roots::new();
        let mut add = |path: StorePath, holder: Holder| {
            let holders = roots.entry(path).or_default();
            holders.extend((!holders.contains(&holder)).then_some(holder));
        };
        // Commands come first: one that ends meanwhile has made its links by then.
        let mut pins: HashSet<Pin> = HashSet::new();
        for area in self.names_in(AREAS)? {
            let list = files::read_optional(&self.root().join(AREAS).join(area).join(PINS))?;
            pins.extend(list.unwrap_or_default().as_chunks().0);
        }
        if !pins.is_empty() {
            let pinned = self.paths()?.into_iter().filter(|path| pins.contains(path.digest()));
            pinned.for_each(|path| add(path, Holder::Command));
        }
        for name in self.names_in(LINKS)? {
            let note = self.root().join(LINKS).join(name);
            match self.follow_note(&note)? {
                Some((link, path)) => add(path, Holder::Link(link)),
                None if tidy => files::remove(&note)?,
                None => {}
            }
        }
        let prefix = self.root().join(OBJECTS).join("").into_os_string();
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        for id in processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
            if id != std::process::id() {
                mentions(id, prefix.as_bytes()).for_each(|path| add(path, Holder::Process(id)));
            }
        }
        roots.retain(|path, _| self.record_path(path).exists());
        Ok(roots)
    }

    /// The link that a note names, and its object.
    fn follow_note(&self, note: &Path) -> Result<Option<(PathBuf, StorePath)>> {
        let Ok(link) = note.read_link() else { return Ok(None) };
        match link.read_link() {
            // The root may have been moved, with a link left in its old place or none.
            Ok(target) => {
                let named = || object_named(target.file_name()?);
                let is_lost = !target.with_file_name(".").exists();
                let object = self.object_at(&link).or_else(|| named().filter(|_| is_lost));
                Ok(object.map(|object| (link, object)))
            }
            Err(error) => match error.kind() {
                ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidInput => {
                    Ok(None)
                }
                _ => Err(error).path_context("tell what is kept by", &link).map_err(|error| {
                    error.hint(format!("make it readable, or delete {}", note.display()))
                }),
            },
        }
    }
}

/// The objects in whatever a process shows of itself, where `prefix` leads to them.
fn mentions(id: u32, prefix: &[u8]) -> impl Iterator<Item = StorePath> {
    let folder = PathBuf::from(format!("/proc/{id}"));
    let open = fs::read_dir(folder.join("fd")).into_iter().flatten().flatten().map(|it| it.path());
    let links = open.chain(["exe", "cwd"].map(|name| folder.join(name)));
    let targets = links.flat_map(fs::read_link).map(|target| target.into_os_string().into_vec());
    let texts = ["maps", "cmdline", "environ"].map(|name| fs::read(folder.join(name)));
    targets.chain(texts.into_iter().flatten()).flat_map(move |text| {
        let names = memmem::find_iter(&text, prefix).filter_map(|start| {
            let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"+-._?=".contains(byte);
            let name = text[start + prefix.len()..].split(|byte| !is_allowed(byte)).next()?;
            StorePath::from_basename(name).ok()
        });
        names.collect::<Vec<_>>()
    })
}
