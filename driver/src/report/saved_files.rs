//! Moves the files that a test script has saved, such as screenshots, into the test's result.
//!
//! The *result* is the directory with the test's report and logs, and the files go to its top level.
//! An entry whose name `store` needs for its own files, such as `index.html`, goes into the
//! result's subdirectory `saved/` instead.

use std::fs;
use std::path::Path;

use store_core::{Context, FileType, HashedFiles, Result, files};

use super::{CAPTURES_DIRECTORY, CASES_DIRECTORY, JSON_FILE, JUNIT_FILE, PAGE_FILE};

/// The directory of a result for the script's files whose names are reserved.
const SAVED_DIRECTORY: &str = "saved";
/// The names that `store` uses in every result. A test that has several scenarios (cases) also
/// reserves [`CASES_DIRECTORY`].
const RESERVED_NAMES: [&str; 9] = [
    JSON_FILE,
    JUNIT_FILE,
    PAGE_FILE,
    CAPTURES_DIRECTORY,
    SAVED_DIRECTORY,
    crate::logs::COVERAGE_SAMPLES_DIRECTORY,
    "machines",
    "script.log",
    crate::logs::MERGED_LOG_FILE,
];

/// Moves the contents of `saved`, the directory that the script wrote to, into `result`.
///
/// `before_moving` may delete files from `saved`. It runs after `sanitise` has made them all readable.
pub(crate) fn move_saved_files(
    saved: &Path,
    result: &Path,
    has_cases: bool,
    before_moving: impl FnOnce() -> Result<()>,
) -> Result<()> {
    sanitise(saved)?;
    before_moving()?;
    for entry in fs::read_dir(saved).path_context("read", saved)?.flatten() {
        let name = entry.file_name();
        let is_reserved = RESERVED_NAMES.iter().any(|reserved| name == *reserved)
            || has_cases && name == CASES_DIRECTORY;
        let directory = if is_reserved { result.join(SAVED_DIRECTORY) } else { result.to_owned() };
        files::create_directory(&directory)?;
        fs::rename(entry.path(), directory.join(name)).path_context("move", &entry.path())?;
    }
    Ok(())
}

/// Frees `name` in a result for the use of `store`, by moving the script's entry of that name to
/// the result's subdirectory `saved/`.
pub(crate) fn move_script_output_aside(result: &Path, name: &str) -> Result<()> {
    let entry = result.join(name);
    if entry.exists() {
        let saved = result.join(SAVED_DIRECTORY);
        files::create_directory(&saved)?;
        fs::rename(&entry, saved.join(name)).path_context("move", &entry)?;
    }
    Ok(())
}

/// Makes the regular files and directories under `top` readable, and deletes all other entries.
///
/// A symbolic link must not reach the result, because it could lead a reader to the host's own files.
fn sanitise(top: &Path) -> Result<()> {
    let mut unwanted = Vec::new();
    let mut visit = |relative: &Path, file_type| {
        let path = top.join(relative);
        match file_type {
            FileType::Regular => files::set_mode(&path, 0o644)?,
            FileType::Directory => files::set_mode(&path, 0o755)?,
            _ => unwanted.push(path),
        }
        // Only directories pass this filter, so the walk reads the contents of no file.
        Ok(file_type == FileType::Directory)
    };
    HashedFiles::read(top, Some(&mut visit))?;
    for path in unwanted {
        files::remove(&path)?;
    }
    Ok(())
}
