//! Shows how the outputs of two runs of one derivation differ.

use std::fmt::Write;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::time::Duration;

use similar::TextDiff;
use store_core::{Change, Difference, Digest, Error, Kind, Outputs, Result, Store};

const MOST_FILES: usize = 20;
const MOST_LINES: usize = 20;
const LONGEST_LINE: usize = 160;
/// A larger file is compared as bytes.
const TEXT_LIMIT: u64 = 4 << 20;
/// How many bytes are shown where two files first differ.
const EXCERPT: usize = 24;

/// The error for a check that gave the outputs `later`, where those differ from `earlier`.
pub(crate) fn mismatch(store: &Store, earlier: &Outputs, later: &Outputs) -> Result<Error> {
    let (mut text, mut pairs) = ("a second build gave other bytes".to_owned(), Vec::new());
    for (output, second) in later {
        let first = &earlier[output];
        let differences = store.tree(first)?.differences(&store.tree(second)?);
        for Difference { path, change } in differences.iter().take(MOST_FILES) {
            let name =
                Path::new(&format!("${output}")).iter().chain(path).collect::<std::path::PathBuf>();
            let _ = write!(text, "\n  {}: {}", name.display(), describe(store, change));
        }
        if let more @ 1.. = differences.len().saturating_sub(MOST_FILES) {
            let _ = write!(text, "\n  and {more} more in ${output}");
        }
        let [first, second] = [first, second].map(|path| store.real_path(path));
        pairs.push(format!("{} with {}", first.display(), second.display()));
    }
    Ok(Error::failure(text).hint(format!("compare {}", pairs.join(", and "))))
}

fn describe(store: &Store, change: &Change) -> String {
    let (old, new) = match change {
        Change::Added => return "only in the second".into(),
        Change::Removed => return "only in the first".into(),
        Change::Changed { old, new } => (old, new),
    };
    let file = |size: u64, digest: &Digest, executable| match size {
        0 => "/dev/null".into(),
        _ => store.blob_path(digest, executable),
    };
    match (old, new) {
        (
            Kind::File { size: a, digest: first, executable: x },
            Kind::File { size: b, digest: second, executable: y },
        ) if first != second => {
            let (first, second) = (file(*a, first, *x), file(*b, second, *y));
            let lines = (*a.max(b) <= TEXT_LIMIT).then(|| lines(&first, &second)).flatten();
            let sizes = if a == b { String::new() } else { format!("{a} bytes, then {b}; ") };
            lines.unwrap_or_else(|| {
                sizes + &bytes(&first, &second).unwrap_or_else(|e| e.to_string())
            })
        }
        _ => format!("{}, then {}", kind(old), kind(new)),
    }
}

fn kind(kind: &Kind) -> String {
    match kind {
        Kind::Directory(_) => "a folder".into(),
        Kind::File { executable: true, .. } => "an executable file".into(),
        Kind::File { .. } => "a plain file".into(),
        Kind::Symlink(target) => format!("a link to {target}"),
    }
}

/// `None` unless both are text.
fn lines(first: &Path, second: &Path) -> Option<String> {
    let text = |path| fs::read_to_string(path).ok().filter(|text| !text.contains('\0'));
    let (first, second) = (text(first)?, text(second)?);
    let diff = TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(&first, &second);
    let diff = diff.unified_diff().context_radius(1).missing_newline_hint(false).to_string();
    let shown = diff.lines().take(MOST_LINES).map(|line| line.chars().take(LONGEST_LINE).collect());
    let more = diff.lines().nth(MOST_LINES).map(|_| "…".to_owned());
    Some(
        shown
            .chain(more)
            .fold("its lines differ".into(), |all, line: String| all + "\n    " + &line),
    )
}

fn bytes(first: &Path, second: &Path) -> std::io::Result<String> {
    let (mut first, mut second) =
        (BufReader::new(File::open(first)?), BufReader::new(File::open(second)?));
    let mut offset = 0;
    loop {
        let (a, b) = (first.fill_buf()?, second.fill_buf()?);
        let same = a.iter().zip(b).take_while(|(a, b)| a == b).count();
        if same == 0 {
            let [a, b] = [a, b].map(|bytes| bytes[..bytes.len().min(EXCERPT)].escape_ascii());
            return Ok(format!("its bytes differ from offset {offset}\n    -{a}\n    +{b}"));
        }
        first.consume(same);
        second.consume(same);
        offset += same as u64;
    }
}
