//! The link that keeps a command's result.

use std::path::{Path, PathBuf};

use store_core::{Result, Store, StorePath, files};

#[derive(clap::Args)]
pub(crate) struct LinkFlags {
    /// The link to the result
    #[arg(short, long, value_name = "LINK", default_value = "result")]
    out_link: PathBuf,
    /// Make no link
    #[arg(long, conflicts_with = "out_link")]
    no_link: bool,
}

impl LinkFlags {
    pub(crate) fn path(&self) -> Option<&Path> {
        Some(&*self.out_link).filter(|_| !self.no_link)
    }
}

/// As Nix names them: result, result-dev, result-2, result-2-dev. `number` counts from 1.
pub(crate) fn name(link: &Path, number: usize, output: &str) -> PathBuf {
    let mut name = link.components().collect::<PathBuf>().into_os_string();
    if number > 1 {
        name.push(format!("-{number}"));
    }
    if output != "out" {
        name.push(format!("-{output}"));
    }
    name.into()
}

/// Gives each of the objects a link.
pub(crate) fn all(store: &Store, link: &Path, objects: &[StorePath]) -> Result<()> {
    (1..).zip(objects).try_for_each(|(number, it)| store.link(&name(link, number, "out"), it))
}

/// However a run ends, an earlier run's report must not pass for its own.
pub(crate) fn remove_report(link: &Path) -> Result<()> {
    Store::check_link(link)?;
    if link.join("junit.xml").exists() { files::remove(link) } else { Ok(()) }
}
