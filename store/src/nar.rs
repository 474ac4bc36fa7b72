//! Nix's archive format, whose hash names sources and content-addressed outputs.

mod read;

pub(crate) use self::read::damaged_nar_error;
pub use self::read::{Member, read};
use crate::{Kind, Result, Tree};

/// Feeds the archive of `tree` to `sink`. `contents` feeds it the bytes of the file at a position,
/// exactly as many as the tree says.
pub(crate) fn write(
    tree: &Tree,
    sink: &mut dyn FnMut(&[u8]),
    contents: impl FnMut(u32, &mut dyn FnMut(&[u8])) -> Result<()>,
) -> Result<()> {
    write_in_order(tree, |folder| tree.children(folder), sink, contents)
}

/// The same, with the children of each folder in the order that `children` gives.
pub(crate) fn write_in_order<I: Iterator<Item = u32>>(
    tree: &Tree,
    children: impl Fn(u32) -> I,
    sink: &mut dyn FnMut(&[u8]),
    mut contents: impl FnMut(u32, &mut dyn FnMut(&[u8])) -> Result<()>,
) -> Result<()> {
    strings(sink, &[b"nix-archive-1"]);
    // For each open folder, the children that are still to come.
    let mut open = Vec::new();
    let mut next = Some(Tree::TOP);
    loop {
        if let Some(position) = next {
            let entry = tree.entry(position);
            if position != Tree::TOP {
                strings(sink, &[b"entry", b"(", b"name", &entry.name, b"node"]);
            }
            strings(sink, &[b"(", b"type"]);
            match &entry.kind {
                Kind::Directory(_) => strings(sink, &[b"directory"]),
                Kind::Symlink(target) => strings(sink, &[b"symlink", b"target", target]),
                Kind::File { size, executable, .. } => {
                    strings(sink, &[b"regular"]);
                    if *executable {
                        strings(sink, &[b"executable", b""]);
                    }
                    strings(sink, &[b"contents"]);
                    sink(&size.to_le_bytes());
                    contents(position, sink)?;
                    pad(sink, *size);
                }
            }
            open.push(children(position));
        } else {
            open.pop();
            strings(sink, if open.is_empty() { &[b")"] } else { &[b")", b")"] });
        }
        match open.last_mut() {
            Some(children) => next = children.next(),
            None => return Ok(()),
        }
    }
}

fn strings(sink: &mut dyn FnMut(&[u8]), strings: &[&[u8]]) {
    for string in strings {
        sink(&(string.len() as u64).to_le_bytes());
        sink(string);
        pad(sink, string.len() as u64);
    }
}

fn pad(sink: &mut dyn FnMut(&[u8]), length: u64) {
    sink(&[0; 8][..(length.wrapping_neg() % 8) as usize]);
}
