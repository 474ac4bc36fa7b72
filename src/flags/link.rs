//! The flags for the result link, and helpers that name and create such links.
//!
//! A result link is a symbolic link, usually `./result`, to a store object. It also protects that
//! object from garbage collection.

use std::path::{Path, PathBuf};

use store_core::{GcRoots, Result, Store, StorePath, files};

#[derive(clap::Args)]
pub(crate) struct LinkFlags {
    /// The symbolic link to create to the result
    #[arg(short, long, value_name = "LINK", default_value = "result")]
    out_link: PathBuf,
    /// Do not create a link to the result
    #[arg(long, conflicts_with = "out_link")]
    no_link: bool,
}

impl LinkFlags {
    /// Returns the path of the link, or `None` if no link is to be made.
    pub(crate) fn path(&self) -> Option<&Path> {
        if self.no_link { None } else { Some(&self.out_link) }
    }
}

/// Returns the path of the link for one output of the `number`th derivation, counted from 1. The names
/// are those of `nix-build`: `result`, `result-dev`, `result-2`, `result-2-dev`.
pub(crate) fn numbered_link(link: &Path, number: usize, output: &str) -> PathBuf {
    let mut name = link.components().collect::<PathBuf>().into_os_string();
    if number > 1 {
        name.push(format!("-{number}"));
    }
    if output != "out" {
        name.push(format!("-{output}"));
    }
    name.into()
}

/// Creates the links `LINK`, `LINK-2` and so on, one for each object.
pub(crate) fn link_all(store: &Store, link: &Path, objects: &[StorePath]) -> Result<()> {
    for (number, object) in (1..).zip(objects) {
        GcRoots::new(store).add_link(&numbered_link(link, number, "out"), object)?;
    }
    Ok(())
}

/// Checks that `link` can be created, and removes it if it leads to a test report. Call this before a
/// test run, so that an earlier report cannot be mistaken for the new one, however the run ends.
pub(crate) fn remove_old_report(link: &Path) -> Result<()> {
    GcRoots::check_link(link)?;
    if link.join("junit.xml").exists() {
        files::remove(link)?;
    }
    Ok(())
}
