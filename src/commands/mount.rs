//! `store mount` shows the store, or some closures in it, as a read-only FUSE file system.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use store_core::Store;
use store_fuse::{Exporter, FuseMount};

use crate::error::Result;
use crate::object_arguments::resolve_objects;
use crate::settings::GlobalSettings;
use crate::{interrupt, terminal};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub(crate) struct MountArguments {
    /// The mount point
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Show only the closures of these objects: store paths, or links such as `result`
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub(crate) fn run(arguments: &MountArguments, settings: &GlobalSettings) -> Result {
    // A signal is the normal way to end this subcommand. So it waits for the signal itself, and
    // does not install the handler from `interrupt`, which would report an interruption.
    let mut signals = interrupt::termination_signals()?;
    let store = Arc::new(Store::open(&settings.store_directory)?);
    let objects = resolve_objects(&store, &arguments.paths)?;
    let exporter = Exporter::new(store.clone());
    let view = if objects.is_empty() {
        exporter.whole_store_view()
    } else {
        exporter.objects_view(store.closure(&objects)?)
    };
    let mount = FuseMount::new(view, &arguments.directory)?;
    terminal::eprint(&format!(
        "mounted at {}; press Ctrl-C to unmount",
        arguments.directory.display()
    ));
    // The user may also unmount the file system with another program. `FuseMount` has no event for
    // that, so this polls.
    while signals.pending().next().is_none() && mount.is_mounted() {
        thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}
