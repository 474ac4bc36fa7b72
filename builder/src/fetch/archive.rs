//! Unpacks tar and zip archives, which it tells apart by their first bytes.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use store_core::{Context, Error, Result};
use tar::EntryType;

use super::layout::{Layout, damaged, expansion_limit, too_large};
use crate::compression::{decompress, suffix_of};

/// Unpacks into the new folder `target`. Returns that, or the one folder which is all that it holds.
pub(crate) fn unpack(archive: &Path, target: &Path) -> Result<PathBuf> {
    let limit = expansion_limit(archive.metadata().path_context("read", archive)?.len());
    let mut layout = Layout::new(target, limit);
    layout.folder(Path::new(""))?;
    let mut file = BufReader::new(File::open(archive).path_context("read", archive)?);
    match file.fill_buf().path_context("read", archive)? {
        [] => return Err(Error::failure("it is empty")),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => unzip(file, &mut layout)?,
        start => {
            let stream = decompress(suffix_of(start), &mut file).map_err(damaged)?;
            // Long names and the like are read into memory, where the layout cannot count them.
            let mut stream = stream.take(limit);
            let unpacked = untar(&mut stream, &mut layout);
            if stream.limit() == 0 { Err(too_large(limit)) } else { unpacked }?;
        }
    }
    let entries = fs::read_dir(target).and_then(|entries| entries.take(2).collect());
    let entries: Vec<fs::DirEntry> = entries.path_context("read", target)?;
    Ok(match &entries[..] {
        [only] if only.file_type().is_ok_and(|kind| kind.is_dir()) => only.path(),
        _ => target.to_owned(),
    })
}

fn untar(stream: impl Read, layout: &mut Layout) -> Result<()> {
    let mut archive = tar::Archive::new(stream);
    for (number, entry) in archive.entries().map_err(damaged)?.enumerate() {
        let entry = entry.map_err(|cause| match number {
            0 => Error::failure("it is not a zip or tar archive")
                .hint("a tar archive may be compressed with gzip, xz, zstd or bzip2"),
            _ => damaged(cause),
        })?;
        let name = path(&entry.path_bytes());
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            EntryType::XGlobalHeader => {}
            EntryType::Directory => layout.folder(&name)?,
            // Before tar had a type for folders, it marked them so.
            EntryType::Regular if entry.path_bytes().ends_with(b"/") => layout.folder(&name)?,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let executable = entry.header().mode().map_err(damaged)? & 0o100 != 0;
                layout.file(&name, executable, entry.size(), entry)?;
            }
            EntryType::Symlink => layout.link(&name, &target[..])?,
            EntryType::Link => layout.copy(&name, &path(&target))?,
            _ => {
                let name = name.display();
                return Err(Error::failure(format!("'{name}' is not a file, a folder or a link")));
            }
        }
    }
    // The compression's checksum comes after the last entry. Padding after that is harmless.
    match io::copy(&mut archive.into_inner(), &mut io::sink()) {
        Err(cause) if cause.kind() == io::ErrorKind::InvalidData => Err(damaged(cause)),
        Err(cause) if cause.to_string().contains("checksum") => Err(damaged(cause)),
        _ => Ok(()),
    }
}

fn unzip(file: BufReader<File>, layout: &mut Layout) -> Result<()> {
    let mut archive = zip::ZipArchive::new(file).map_err(damaged)?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(Error::failure)?;
        let name = path(entry.name_raw());
        if entry.is_dir() {
            layout.folder(&name)?;
        } else if entry.is_symlink() {
            layout.link(&name, entry)?;
        } else {
            let executable = entry.unix_mode().is_some_and(|mode| mode & 0o100 != 0);
            layout.file(&name, executable, entry.size(), &mut entry)?;
            // The checksum is compared by the read that finds the end.
            if entry.read(&mut [0]).map_err(damaged)? > 0 {
                return Err(damaged(format!("'{}' is longer than it says", name.display())));
            }
        }
    }
    Ok(())
}

fn path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}
