//! What Git ignores in a folder, which is seldom meant to be a source.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::ui;

/// Warns if `folder`, which is about to be copied whole, holds such files.
pub(crate) fn warn_of_copy(folder: &Path, advice: &str) {
    const SHOWN: usize = 3;
    let own = Some(folder.join(".git")).filter(|git| git.exists());
    let all: Vec<_> = ask_git(folder).unwrap_or_default().into_iter().chain(own).collect();
    if all.is_empty() || folder.is_symlink() {
        return;
    }
    let names = all.iter().take(SHOWN).flat_map(|path| path.strip_prefix(folder));
    let more = (all.len() > SHOWN).then(|| format!("and {} more", all.len() - SHOWN));
    let names: Vec<_> = names.map(|name| name.display().to_string()).chain(more).collect();
    ui::say(&format!(
        "warning: {} is copied whole into the store, with files that Git ignores ({}). They may \
         hold secrets, and no other checkout will get a hit on what is built from it.\nhint: {advice}",
        folder.display(),
        names.join(", "),
    ));
}

/// The topmost paths under `folder` that Git ignores.
pub(crate) fn paths(folder: &Path) -> Vec<PathBuf> {
    ask_git(folder).unwrap_or_else(|problem| {
        let folder = folder.display();
        ui::say(&format!(
            "warning: cannot ask Git what to ignore in {folder}, so all is kept: {problem}"
        ));
        Vec::new()
    })
}

/// Only Git knows which files are tracked in spite of a pattern.
fn ask_git(folder: &Path) -> Result<Vec<PathBuf>, String> {
    if !folder.is_dir() || !folder.ancestors().any(|above| above.join(".git").exists()) {
        return Ok(Vec::new());
    }
    let mut git = Command::new("git");
    git.args(["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]);
    // A Git hook sets these for its own repository and folder.
    git.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").env_remove("GIT_INDEX_FILE");
    let output = git.current_dir(folder).output().map_err(|error| error.to_string())?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or("").into());
    }
    let names = output.stdout.split(|byte| *byte == 0).map(OsStr::from_bytes);
    let paths = names.map(|name| folder.join(name).components().collect::<PathBuf>());
    // A folder that was named although it is ignored is taken whole.
    Ok(paths.filter(|path| path != folder).collect())
}
