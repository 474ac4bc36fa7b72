//! Describes how the outputs of two runs of one derivation differ, when `--check` finds that they do.

use std::fmt::Write;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::Duration;

use similar::TextDiff;
use store_core::{Digest, EntryChange, EntryKind, Error, Outputs, Result, Store, TreeDifference};

/// How many differing files are described for each output.
const MAX_FILES: usize = 20;
/// How many lines of a text diff are shown, and how many characters of each.
const MAX_DIFF_LINES: usize = 20;
const MAX_LINE_LENGTH: usize = 160;
/// A file that has more bytes than this is compared as binary data, even if it is text.
const MAX_TEXT_SIZE: u64 = 4 << 20;
/// How many bytes are shown from where two binary files first differ.
const EXCERPT_LENGTH: usize = 24;

/// Returns the error for a failed `--check`. `first_run` has the cached outputs, and `second_run` has
/// those outputs of the new run that differ from them.
pub(crate) fn mismatch_error(
    store: &Store,
    first_run: &Outputs,
    second_run: &Outputs,
) -> Result<Error> {
    let mut message = "a second build gave other bytes".to_owned();
    let mut path_pairs = Vec::new();
    for (output, second) in second_run {
        let first = &first_run[output];
        let differences = store.tree(first)?.differences(&store.tree(second)?);
        for TreeDifference { path, change } in differences.iter().take(MAX_FILES) {
            let file: PathBuf = Path::new(&format!("${output}")).iter().chain(path).collect();
            let _ = write!(message, "\n  {}: {}", file.display(), describe_change(store, change));
        }
        if differences.len() > MAX_FILES {
            let _ = write!(message, "\n  and {} more in ${output}", differences.len() - MAX_FILES);
        }
        path_pairs.push(format!(
            "{} with {}",
            store.real_path(first).display(),
            store.real_path(second).display()
        ));
    }
    Ok(Error::failure(message).hint(format!("compare {}", path_pairs.join(", and "))))
}

fn describe_change(store: &Store, change: &EntryChange) -> String {
    let (old, new) = match change {
        EntryChange::Added => return "only in the second".into(),
        EntryChange::Removed => return "only in the first".into(),
        EntryChange::Changed { old, new } => (old, new),
    };
    if let Some(old_file) = StoredFile::of(store, old)
        && let Some(new_file) = StoredFile::of(store, new)
        && old_file.digest != new_file.digest
    {
        return describe_contents(&old_file, &new_file);
    }
    format!("{}, then {}", describe_kind(old), describe_kind(new))
}

/// A regular file of an output.
struct StoredFile {
    /// Where the file's contents can be read on the host.
    path: PathBuf,
    size: u64,
    digest: Digest,
}

impl StoredFile {
    /// Returns `None` unless `kind` is a regular file.
    fn of(store: &Store, kind: &EntryKind) -> Option<Self> {
        let EntryKind::File { size, digest, executable } = *kind else { return None };
        // The store keeps the contents of each file in a blob, but has no blob for an empty file.
        let path =
            if size == 0 { "/dev/null".into() } else { store.blob_path(&digest, executable) };
        Some(Self { path, size, digest })
    }
}

fn describe_contents(old: &StoredFile, new: &StoredFile) -> String {
    if old.size.max(new.size) <= MAX_TEXT_SIZE
        && let Some(old_text) = read_text(&old.path)
        && let Some(new_text) = read_text(&new.path)
    {
        return diff_lines(&old_text, &new_text);
    }
    let difference = diff_bytes(&old.path, &new.path).unwrap_or_else(|error| error.to_string());
    if old.size == new.size {
        difference
    } else {
        format!("{} bytes, then {}; {difference}", old.size, new.size)
    }
}

fn describe_kind(kind: &EntryKind) -> String {
    match kind {
        EntryKind::Directory(_) => "a directory".into(),
        EntryKind::File { executable: true, .. } => "an executable file".into(),
        EntryKind::File { .. } => "a plain file".into(),
        EntryKind::Symlink(target) => format!("a link to {target}"),
    }
}

/// Returns `None` unless the file is UTF-8 without null bytes.
fn read_text(path: &Path) -> Option<String> {
    fs::read_to_string(path).ok().filter(|text| !text.contains('\0'))
}

/// Shows the start of a unified diff of two texts.
fn diff_lines(old: &str, new: &str) -> String {
    let diff = TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(old, new);
    let diff = diff.unified_diff().context_radius(1).missing_newline_hint(false).to_string();
    let mut description = "its lines differ".to_owned();
    let mut lines = diff.lines();
    for line in lines.by_ref().take(MAX_DIFF_LINES) {
        description += "\n    ";
        description.extend(line.chars().take(MAX_LINE_LENGTH));
    }
    if lines.next().is_some() {
        description += "\n    …";
    }
    description
}

/// Shows the offset at which two files first differ, and an excerpt of each from there.
fn diff_bytes(old: &Path, new: &Path) -> io::Result<String> {
    let mut old = BufReader::new(File::open(old)?);
    let mut new = BufReader::new(File::open(new)?);
    let mut offset = 0;
    loop {
        let old_bytes = old.fill_buf()?;
        let new_bytes = new.fill_buf()?;
        let common_length =
            old_bytes.iter().zip(new_bytes).take_while(|(old, new)| old == new).count();
        if common_length == 0 {
            let [old, new] = [old_bytes, new_bytes]
                .map(|bytes| bytes[..bytes.len().min(EXCERPT_LENGTH)].escape_ascii());
            return Ok(format!("its bytes differ from offset {offset}\n    -{old}\n    +{new}"));
        }
        old.consume(common_length);
        new.consume(common_length);
        offset += common_length as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_diff_is_truncated() {
        assert_eq!(diff_lines("a\n", "b\n"), "its lines differ\n    @@ -1 +1 @@\n    -a\n    +b");
        let long_diff = diff_lines("", &"line\n".repeat(100));
        assert_eq!(long_diff.lines().count(), MAX_DIFF_LINES + 2);
        assert!(long_diff.ends_with('…'));
    }
}
