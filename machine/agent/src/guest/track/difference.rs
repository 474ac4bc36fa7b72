//! How the files of one moment differ from those of the moment before.

use std::path::Path;
use std::sync::Arc;

use store_agent::tracking::{Change, How, Subject};

use super::tree::{Body, Node, side_by_side};

/// Of a text up to this size, so many lines that differ are shown, up to this length.
const TEXT_LIMIT: u64 = 1 << 20;
const LINES_SHOWN: usize = 6;
const LINE_LIMIT: usize = 200;

/// A folder that has come or gone is one change, for which `tell` is also given `true`.
pub(super) fn compare(
    path: &Path,
    old: &Arc<Node>,
    new: &Arc<Node>,
    tell: &mut dyn FnMut(Change, bool),
) {
    if Arc::ptr_eq(old, new) {
        return;
    }
    let mut note = |how, detail| tell(change(path, how, detail), false);
    if old.kind() != new.kind() {
        return note(How::Replaced, Some(format!("{} → {}", kind(old), kind(new))));
    }
    let (before, now) = (old.stamp, new.stamp);
    if before.mode != now.mode {
        note(How::Mode, Some(format!("{:04o} → {:04o}", before.mode & 0o7777, now.mode & 0o7777)));
    }
    if before.owner != now.owner {
        let [before, now] = [before, now].map(|it| format!("{}:{}", it.owner.0, it.owner.1));
        note(How::Owner, Some(format!("{before} → {now}")));
    }
    if old.attributes != new.attributes {
        note(How::Attributes, None);
    }
    if let Some((old, new)) = old.children(path).zip(new.children(path)) {
        for (name, old, new) in side_by_side(old, new) {
            match (old, new) {
                (Some(old), Some(new)) if Arc::ptr_eq(old, new) => {}
                (Some(old), Some(new)) => compare(&path.join(name), old, new, tell),
                (Some(old), None) => {
                    tell(change(&path.join(name), How::Removed, None), is_folder(old))
                }
                (None, Some(new)) => {
                    tell(change(&path.join(name), How::Added, None), is_folder(new))
                }
                (None, None) => {}
            }
        }
        return;
    }
    // The overlay gives a file a new inode when it first changes in any way.
    let is_rewritten = new.was_written
        || before.modified != now.modified
        || old.is_own && before.inode != now.inode;
    match (&old.body, &new.body, old.holds_the_same(new, path)) {
        (Body::Link(old), Body::Link(new), false) => {
            note(How::Target, Some(format!("{} → {}", old.display(), new.display())));
        }
        (Body::Special, _, false) => note(How::Replaced, None),
        (Body::Link(_) | Body::Special, _, true) => {}
        (.., false) => note(How::Content, Some(contents(path, old, new))),
        (.., true) if is_rewritten => note(How::Rewritten, None),
        _ => {}
    }
}

fn change(path: &Path, how: How, detail: Option<String>) -> Change {
    Change { subject: Subject::File, name: path.to_string_lossy().into(), how, detail }
}

fn is_folder(node: &Node) -> bool {
    node.kind() == libc::S_IFDIR
}

fn kind(node: &Node) -> &'static str {
    match node.body {
        Body::Folder(_) => "folder",
        Body::Link(_) => "link",
        Body::Special => "special file",
        _ => "file",
    }
}

/// The lines between the start and the end that both share, or else the sizes.
fn contents(path: &Path, old: &Node, new: &Node) -> String {
    let text = |it: &Node| {
        let bytes = (it.stamp.size <= TEXT_LIMIT).then(|| it.bytes(path))??;
        String::from_utf8(bytes.into_owned()).ok().filter(|text| !text.contains('\0'))
    };
    let Some((before, now)) = text(old).zip(text(new)) else {
        return format!("{} → {} bytes", old.stamp.size, new.stamp.size);
    };
    let [before, now] = [&before, &now].map(|text| Vec::from_iter(text.split_inclusive('\n')));
    let start = before.iter().zip(&now).take_while(|(a, b)| a == b).count();
    let (before, now) = (&before[start..], &now[start..]);
    let end = before.iter().rev().zip(now.iter().rev()).take_while(|(a, b)| a == b).count();
    let mut shown = Vec::new();
    for (sign, lines, others) in [('-', before, now), ('+', now, before)] {
        let (lines, others) = (&lines[..lines.len() - end], &others[..others.len() - end]);
        let others = std::collections::HashSet::<&&str>::from_iter(others);
        let own = Vec::from_iter(lines.iter().filter(|line| !others.contains(line)));
        // Lines that have only moved are shown all the same.
        let own =
            if own.is_empty() && lines.len() >= others.len() { Vec::from_iter(lines) } else { own };
        let first = own.iter().take(LINES_SHOWN);
        shown.extend(
            first.map(|line| format!("{sign}{:.LINE_LIMIT$}", line.trim_end_matches('\n'))),
        );
        shown.extend(
            (own.len() > LINES_SHOWN).then(|| format!("{sign}… {} more", own.len() - LINES_SHOWN)),
        );
    }
    shown.join("\n")
}
