//! Compares two scans of a machine's file tree, and describes each change for the user.
//!
//! A *scan* is a tree that records the machine's files at one moment. The root file system is an
//! overlay: its *lower* layer is read-only, and its *upper* layer has everything that was written.

use std::path::Path;
use std::sync::Arc;

use store_agent::tracking::{Change, ChangeKind, Subject};

use super::tree::{Contents, FileNode, side_by_side};

/// The largest file for which differing lines are shown.
const MAX_TEXT_SIZE: u64 = 1 << 20;
/// How many removed lines, and how many added lines, are shown for one file.
const MAX_LINES: usize = 6;
const MAX_LINE_LENGTH: usize = 200;

/// Calls `report` for each change at or under `path`. An added or removed directory is a single
/// change, for which the second argument of `report` is true.
pub(super) fn compare(
    path: &Path,
    old: &Arc<FileNode>,
    new: &Arc<FileNode>,
    report: &mut dyn FnMut(Change, bool),
) {
    if Arc::ptr_eq(old, new) {
        return;
    }
    let mut report_here = |how, detail| report(change(path, how, detail), false);
    if old.kind() != new.kind() {
        return report_here(
            ChangeKind::Replaced,
            Some(format!("{} → {}", kind_name(old), kind_name(new))),
        );
    }
    let before = old.metadata;
    let now = new.metadata;
    if before.mode != now.mode {
        report_here(
            ChangeKind::Mode,
            Some(format!("{:04o} → {:04o}", before.mode & 0o7777, now.mode & 0o7777)),
        );
    }
    if before.owner != now.owner {
        let [before, now] =
            [before, now].map(|metadata| format!("{}:{}", metadata.owner.0, metadata.owner.1));
        report_here(ChangeKind::Owner, Some(format!("{before} → {now}")));
    }
    if old.attributes != new.attributes {
        report_here(ChangeKind::Attributes, None);
    }
    if let Some((old, new)) = old.children(path).zip(new.children(path)) {
        for (name, old, new) in side_by_side(old, new) {
            match (old, new) {
                (Some(old), Some(new)) if Arc::ptr_eq(old, new) => {}
                (Some(old), Some(new)) => compare(&path.join(name), old, new, report),
                (Some(old), None) => {
                    report(change(&path.join(name), ChangeKind::Removed, None), is_directory(old));
                }
                (None, Some(new)) => {
                    report(change(&path.join(name), ChangeKind::Added, None), is_directory(new));
                }
                (None, None) => {}
            }
        }
        return;
    }
    // A new inode shows that a file was replaced, but only if the old file was writable. The
    // overlay gives a file of the lower layer a new inode when it first changes in any way.
    let is_rewritten = new.was_written
        || before.modified != now.modified
        || old.may_differ_from_lower_layer && before.inode != now.inode;
    match (&old.contents, &new.contents, old.has_same_contents(new, path)) {
        (Contents::Link(old), Contents::Link(new), false) => {
            report_here(ChangeKind::Target, Some(format!("{} → {}", old.display(), new.display())));
        }
        (Contents::Special, _, false) => report_here(ChangeKind::Replaced, None),
        (Contents::Link(_) | Contents::Special, _, true) => {}
        (.., false) => {
            report_here(ChangeKind::Content, Some(describe_content_change(path, old, new)));
        }
        (.., true) if is_rewritten => report_here(ChangeKind::Rewritten, None),
        _ => {}
    }
}

fn change(path: &Path, how: ChangeKind, detail: Option<String>) -> Change {
    Change { subject: Subject::File, name: path.to_string_lossy().into(), how, detail }
}

fn is_directory(node: &FileNode) -> bool {
    node.kind() == libc::S_IFDIR
}

fn kind_name(node: &FileNode) -> &'static str {
    match node.contents {
        Contents::Directory(_) => "directory",
        Contents::Link(_) => "link",
        Contents::Special => "special file",
        _ => "file",
    }
}

/// Describes how a file's contents differ: the changed lines of a text file, or else the two sizes.
fn describe_content_change(path: &Path, old: &FileNode, new: &FileNode) -> String {
    let text = |node: &FileNode| {
        if node.metadata.size > MAX_TEXT_SIZE {
            return None;
        }
        let text = String::from_utf8(node.bytes(path)?.into_owned()).ok()?;
        if text.contains('\0') { None } else { Some(text) }
    };
    match text(old).zip(text(new)) {
        Some((before, now)) => changed_lines(&before, &now),
        None => format!("{} → {} bytes", old.metadata.size, new.metadata.size),
    }
}

/// Lists the removed and the added lines, ignoring the start and the end that both texts share.
fn changed_lines(before: &str, now: &str) -> String {
    let [before, now] = [before, now].map(|text| Vec::from_iter(text.split_inclusive('\n')));
    let common_start = before.iter().zip(&now).take_while(|(old, new)| old == new).count();
    let [before, now] = [&before, &now].map(|lines| &lines[common_start..]);
    let common_end =
        before.iter().rev().zip(now.iter().rev()).take_while(|(old, new)| old == new).count();
    let [before, now] = [before, now].map(|lines| &lines[..lines.len() - common_end]);

    let mut shown = Vec::new();
    for (sign, lines, other_side) in [('-', before, now), ('+', now, before)] {
        let other_side = std::collections::HashSet::<&&str>::from_iter(other_side);
        let mut changed = Vec::from_iter(lines.iter().filter(|line| !other_side.contains(line)));
        // If lines were only reordered or repeated, they are all shown.
        if changed.is_empty() && lines.len() >= other_side.len() {
            changed = Vec::from_iter(lines);
        }
        for line in changed.iter().take(MAX_LINES) {
            shown.push(format!("{sign}{:.MAX_LINE_LENGTH$}", line.trim_end_matches('\n')));
        }
        if changed.len() > MAX_LINES {
            shown.push(format!("{sign}… {} more", changed.len() - MAX_LINES));
        }
    }
    shown.join("\n")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::super::tree::{CopiedBytes, DirectoryEntries, Metadata};
    use super::*;

    fn node(mode: u32, size: usize, contents: Contents) -> Arc<FileNode> {
        let metadata = Metadata { mode, size: size as u64, ..Metadata::default() };
        Arc::new(FileNode {
            metadata,
            attributes: BTreeMap::new(),
            contents,
            may_differ_from_lower_layer: true,
            was_written: false,
        })
    }

    fn file(mode: u32, text: &str) -> Arc<FileNode> {
        node(libc::S_IFREG | mode, text.len(), Contents::Copy(CopiedBytes::new(text.into())))
    }

    fn directory<const N: usize>(entries: [(&str, Arc<FileNode>); N]) -> Arc<FileNode> {
        let children = DirectoryEntries::from(entries.map(|(name, node)| (name.into(), node)));
        node(libc::S_IFDIR, 0, Contents::Directory(children.into()))
    }

    #[track_caller]
    fn check(old: Arc<FileNode>, new: Arc<FileNode>, expected: &[&str]) {
        let mut changes = Vec::new();
        compare(Path::new("/"), &old, &new, &mut |change, _| {
            let detail = change.detail.unwrap_or_default();
            changes.push(format!("{} {:?} {detail}", change.name, change.how).trim().to_owned());
        });
        assert_eq!(changes, expected);
    }

    #[test]
    fn a_new_directory_is_one_change() {
        let old = directory([("gone", file(0o644, "")), ("same", file(0o644, "a"))]);
        let new = directory([
            ("new", directory([("inner", file(0o644, ""))])),
            ("same", file(0o644, "a")),
        ]);
        check(old, new, &["/gone Removed", "/new Added"]);
    }

    #[test]
    fn mode_and_content_are_separate_changes() {
        check(
            file(0o644, "a\nb\nc\n"),
            file(0o600, "a\nB\nc\n"),
            &["/ Mode 0644 → 0600", "/ Content -b\n+B"],
        );
        check(file(0o644, "\0"), file(0o644, "\0\0"), &["/ Content 1 → 2 bytes"]);
    }

    #[test]
    fn writing_the_same_bytes_is_a_rewrite() {
        let mut rewritten = file(0o644, "a");
        Arc::get_mut(&mut rewritten).unwrap().was_written = true;
        check(file(0o644, "a"), rewritten, &["/ Rewritten"]);
    }

    #[test]
    fn reordered_lines_are_shown_and_long_lists_are_cut() {
        assert_eq!(changed_lines("a\nb\n", "b\na\n"), "-a\n-b\n+b\n+a");
        assert!(changed_lines("", &"x\n".repeat(8)).ends_with("+x\n+… 2 more"));
    }
}
