//! Unpacks a NAR (Nix's archive format), which `builtin:fetchurl` downloads when `unpack` is set.

use std::io::Read;

use store_core::Result;
use store_core::nar::{self, NarEntry};

use super::tree_writer::TreeWriter;

/// Reads a NAR from `stream`, and creates its entries with `writer`.
pub(crate) fn unpack(stream: impl Read, writer: &mut TreeWriter) -> Result<()> {
    nar::read(stream, |path, member| match member {
        Member::Directory => writer.add_directory(path),
        Member::File { executable, size, contents } => {
            writer.add_file(path, executable, size, contents)
        }
        Member::Symlink(target) => writer.add_symlink(path, &target[..]),
    })
}
