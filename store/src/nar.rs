//! Writes and reads NARs (Nix archives), the canonical serialisation of a file tree. The store
//! paths of sources and of content-addressed outputs are derived from the hashes of their NARs.
//!
//! A NAR is a sequence of strings. Each string is its length as a 64-bit little-endian number, then
//! its bytes, then zeros up to a multiple of 8 bytes.

mod read;

pub(crate) use self::read::damaged_nar_error;
pub use self::read::{NarEntry, read};
use crate::{EntryKind, Result, Tree};

/// Passes the NAR of `tree` to `sink`. `write_file` is called with a file's index in `tree` and
/// with a sink. It must pass the file's bytes to that sink, exactly as many bytes as the tree
/// states.
pub(crate) fn write(
    tree: &Tree,
    sink: &mut dyn FnMut(&[u8]),
    write_file: impl FnMut(u32, &mut dyn FnMut(&[u8])) -> Result<()>,
) -> Result<()> {
    write_in_order(tree, |directory| tree.children(directory), sink, write_file)
}

/// Like [`write`], but the children of each entry are written in the order that `children` returns.
pub(crate) fn write_in_order<I: Iterator<Item = u32>>(
    tree: &Tree,
    children: impl Fn(u32) -> I,
    sink: &mut dyn FnMut(&[u8]),
    mut write_file: impl FnMut(u32, &mut dyn FnMut(&[u8])) -> Result<()>,
) -> Result<()> {
    write_strings(sink, &[b"nix-archive-1"]);
    start_node(tree, Tree::TOP, sink, &mut write_file)?;
    // For each node that has been started but not closed, its children that are still to be
    // written.
    let mut open_nodes = vec![children(Tree::TOP)];
    while let Some(remaining_children) = open_nodes.last_mut() {
        if let Some(child) = remaining_children.next() {
            write_strings(sink, &[b"entry", b"(", b"name", &tree.entry(child).name, b"node"]);
            start_node(tree, child, sink, &mut write_file)?;
            open_nodes.push(children(child));
            continue;
        }
        open_nodes.pop();
        write_strings(sink, &[b")"]);
        if !open_nodes.is_empty() {
            // This closes the directory entry around the node.
            write_strings(sink, &[b")"]);
        }
    }
    Ok(())
}

/// Writes a node, except for its children and its closing parenthesis.
fn start_node(
    tree: &Tree,
    position: u32,
    sink: &mut dyn FnMut(&[u8]),
    write_file: &mut impl FnMut(u32, &mut dyn FnMut(&[u8])) -> Result<()>,
) -> Result<()> {
    write_strings(sink, &[b"(", b"type"]);
    match &tree.entry(position).kind {
        EntryKind::Directory(_) => write_strings(sink, &[b"directory"]),
        EntryKind::Symlink(target) => write_strings(sink, &[b"symlink", b"target", target]),
        EntryKind::File { size, executable, .. } => {
            write_strings(sink, &[b"regular"]);
            if *executable {
                write_strings(sink, &[b"executable", b""]);
            }
            write_strings(sink, &[b"contents"]);
            sink(&size.to_le_bytes());
            write_file(position, sink)?;
            write_padding(sink, *size);
        }
    }
    Ok(())
}

fn write_strings(sink: &mut dyn FnMut(&[u8]), strings: &[&[u8]]) {
    for string in strings {
        sink(&(string.len() as u64).to_le_bytes());
        sink(string);
        write_padding(sink, string.len() as u64);
    }
}

fn write_padding(sink: &mut dyn FnMut(&[u8]), length: u64) {
    sink(&[0; 8][..padding_length(length)]);
}

/// Returns the number of zeros that follow a string of `length` bytes.
fn padding_length(length: u64) -> usize {
    (length.wrapping_neg() % 8) as usize
}
