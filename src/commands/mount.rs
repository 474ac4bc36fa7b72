//! `store mount`

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use store_core::{Error, Store, StorePath};
use store_fuse::{Exporter, Mount};

use crate::failure::Result;
use crate::settings::Settings;
use crate::{interrupt, ui};

/// As many links as the kernel follows.
const LINK_LIMIT: usize = 40;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Where to mount it
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Show only these objects and what they refer to: logical paths, real paths or links
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub(crate) fn run(Arguments { folder, paths }: &Arguments, settings: &Settings) -> Result {
    // An interrupt is this command's ordinary end, so it handles that itself.
    let mut signals = interrupt::signals()?;
    let store = Arc::new(Store::open(&settings.root)?);
    let objects = paths.iter().map(|path| object(&store, path)).collect::<Result<Vec<_>>>()?;
    let exporter = Exporter::new(store.clone());
    let view = match objects.is_empty() {
        true => exporter.whole_store(),
        false => exporter.objects(store.closure(&objects)?),
    };
    let mount = Mount::new(view, folder)?;
    ui::say(&format!("mounted at {}; interrupt to unmount", folder.display()));
    while signals.pending().next().is_none() && mount.is_mounted() {
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

/// The object that a path is in or leads to. Links inside the store are not followed.
fn object(store: &Store, given: &Path) -> Result<StorePath> {
    let step = |path: &PathBuf| Some(path.parent()?.join(path.read_link().ok()?));
    let chain = std::iter::successors(Some(given.components().collect()), step).take(LINK_LIMIT);
    let found = chain.chain(given.canonicalize()).find_map(|path| Some(store.split_path(&path)?.0));
    Ok(found.ok_or_else(|| Error::input(format!("{} is not in the store", given.display())))?)
}
