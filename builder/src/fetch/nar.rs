//! Unpacks Nix's archive format, in which `builtin:fetchurl` gets whole trees.

use std::io::Read;

use store_core::Result;
use store_core::nar::{self, Member};

use super::layout::Layout;

pub(crate) fn unpack(stream: impl Read, layout: &mut Layout) -> Result<()> {
    nar::read(stream, |path, member| match member {
        Member::Folder => layout.folder(path),
        Member::File { executable, size, contents } => {
            layout.file(path, executable, size, contents)
        }
        Member::Link(target) => layout.link(path, &target[..]),
    })
}
