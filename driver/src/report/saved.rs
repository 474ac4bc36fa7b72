//! The files that a script has saved, on their way into its result.

use std::fs;
use std::path::Path;

use store_core::{Context, FileType, Result, Source, files};

use super::{CAPTURES, CASES, JSON, JUNIT, PAGE};
use crate::measures::SHARES;

/// The folder for a file of the script's whose name is one of ours.
const SAVED: &str = "saved";

/// Moves what the script has saved into the result. Only folders and files come along: a link
/// could lead a reader to the host's own. `thin_out` may remove some of those first.
pub(crate) fn adopt_files(
    saved: &Path,
    result: &Path,
    has_cases: bool,
    thin_out: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut unwanted = Vec::new();
    let mut sift = |path: &Path, kind| {
        let is_wanted = matches!(kind, FileType::Regular | FileType::Directory);
        unwanted.extend((!is_wanted).then(|| saved.join(path)));
        // Whatever modes the script has set, the files have to be read.
        if is_wanted {
            files::set_mode(
                &saved.join(path),
                if kind == FileType::Regular { 0o644 } else { 0o755 },
            )?;
        }
        Ok(kind == FileType::Directory)
    };
    Source::read(saved, Some(&mut sift))?;
    unwanted.iter().try_for_each(|path| files::remove(path)).and_then(|()| thin_out())?;
    let ours = [JSON, JUNIT, PAGE, CAPTURES, SAVED, SHARES, "machines", "script.log"];
    for entry in fs::read_dir(saved).path_context("read", saved)?.flatten() {
        let is_taken = ours.iter().any(|name| entry.file_name() == *name)
            || has_cases && entry.file_name() == CASES;
        let folder = if is_taken { result.join(SAVED) } else { result.to_owned() };
        files::create_folder(&folder)?;
        fs::rename(entry.path(), folder.join(entry.file_name()))
            .path_context("move", &entry.path())?;
    }
    Ok(())
}

/// Makes room in a result for a folder of ours, if the script has saved something by its name.
pub(crate) fn set_aside(result: &Path, name: &str) -> Result<()> {
    let (old, saved) = (result.join(name), result.join(SAVED));
    if old.exists() {
        files::create_folder(&saved)?;
        fs::rename(&old, saved.join(name)).path_context("move", &old)?;
    }
    Ok(())
}
