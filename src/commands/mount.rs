//! `store mount`

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use store_core::Store;
use store_fuse::{Exporter, Mount};

use crate::failure::Result;
use crate::settings::Settings;
use crate::{interrupt, subject, ui};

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
    let objects = subject::objects(&store, paths)?;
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
