//! Unpacks a NAR (Nix's archive format), which `builtin:fetchurl` downloads when `unpack` is set.

use std::io::Read;

use store_core::Result;
use store_core::nar::{self, NarEntry};

use super::tree_writer::TreeWriter;

/// Reads a NAR from `stream`, and creates its entries with `writer`.
pub(crate) fn unpack(stream: impl Read, writer: &mut TreeWriter) -> Result<()> {
    nar::read(stream, |path, member| match member {
        NarEntry::Directory => writer.add_directory(path),
        NarEntry::File { executable, size, contents } => {
            writer.add_file(path, executable, size, contents)
        }
        NarEntry::Symlink(target) => writer.add_symlink(path, &target[..]),
    })
}
