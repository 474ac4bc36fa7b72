//! Unpacks the tar and zip archives that `fetchTarball` downloads.
//!
//! The format and the compression are recognised from the file's first bytes, not from its name. In
//! error messages, "it" is the archive, which the caller names.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use store_core::{Context, Error, Result};
use tar::EntryType;

use super::tree_writer::{TreeWriter, damaged_error, too_large_error};
use crate::compression::{decompress, expansion_limit, suffix_of};

/// Unpacks `archive` into the new directory `target`, and returns the top of the unpacked tree. That is
/// the directory in `target` if it is the only entry there, and otherwise `target` itself.
pub(crate) fn unpack(archive: &Path, target: &Path) -> Result<PathBuf> {
    let limit = expansion_limit(archive.metadata().path_context("read", archive)?.len());
    let mut writer = TreeWriter::new(target, limit);
    writer.add_directory(Path::new(""))?;
    let mut file = BufReader::new(File::open(archive).path_context("read", archive)?);
    match file.fill_buf().path_context("read", archive)? {
        [] => return Err(Error::failure("it is empty")),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => unzip(file, &mut writer)?,
        first_bytes => {
            let stream = decompress(suffix_of(first_bytes), &mut file).map_err(damaged_error)?;
            // The stream is limited too, because the tar reader holds long names and other metadata in
            // memory, where the writer cannot count them.
            let mut stream = stream.take(limit);
            let result = untar(&mut stream, &mut writer);
            if stream.limit() == 0 {
                return Err(too_large_error(limit));
            }
            result?;
        }
    }
    let entries = fs::read_dir(target).and_then(|entries| entries.take(2).collect());
    let entries: Vec<fs::DirEntry> = entries.path_context("read", target)?;
    Ok(match &entries[..] {
        [only] if only.file_type().is_ok_and(|kind| kind.is_dir()) => only.path(),
        _ => target.to_owned(),
    })
}

fn untar(stream: impl Read, writer: &mut TreeWriter) -> Result<()> {
    let mut archive = tar::Archive::new(stream);
    for (index, entry) in archive.entries().map_err(damaged_error)?.enumerate() {
        let entry = entry.map_err(|cause| match index {
            0 => Error::failure("it is not a zip or tar archive")
                .hint("a tar archive may be compressed with gzip, xz, zstd or bzip2"),
            _ => damaged_error(cause),
        })?;
        let name = path_from_bytes(&entry.path_bytes());
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            EntryType::XGlobalHeader => {}
            EntryType::Directory => writer.add_directory(&name)?,
            // Before tar had an entry type for directories, it marked them with a trailing slash.
            EntryType::Regular if entry.path_bytes().ends_with(b"/") => {
                writer.add_directory(&name)?;
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let executable = entry.header().mode().map_err(damaged_error)? & 0o100 != 0;
                writer.add_file(&name, executable, entry.size(), entry)?;
            }
            EntryType::Symlink => writer.add_symlink(&name, &target[..])?,
            EntryType::Link => writer.add_hard_link(&name, &path_from_bytes(&target))?,
            _ => {
                let name = name.display();
                return Err(Error::failure(format!(
                    "'{name}' is not a file, a directory or a link"
                )));
            }
        }
    }
    // The compression's checksum comes after the last entry, so the rest of the stream is read too. Errors
    // other than a wrong checksum are ignored, because harmless padding after the stream causes them. Some
    // decoders identify a wrong checksum only by message.
    match io::copy(&mut archive.into_inner(), &mut io::sink()) {
        Err(cause) if cause.kind() == io::ErrorKind::InvalidData => Err(damaged_error(cause)),
        Err(cause) if cause.to_string().contains("checksum") => Err(damaged_error(cause)),
        _ => Ok(()),
    }
}

fn unzip(file: BufReader<File>, writer: &mut TreeWriter) -> Result<()> {
    let mut archive = zip::ZipArchive::new(file).map_err(damaged_error)?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(Error::failure)?;
        let name = path_from_bytes(entry.name_raw());
        if entry.is_dir() {
            writer.add_directory(&name)?;
        } else if entry.is_symlink() {
            writer.add_symlink(&name, entry)?;
        } else {
            let executable = entry.unix_mode().is_some_and(|mode| mode & 0o100 != 0);
            writer.add_file(&name, executable, entry.size(), &mut entry)?;
            // The zip reader verifies an entry's checksum only on the read that reaches its end.
            if entry.read(&mut [0]).map_err(damaged_error)? > 0 {
                return Err(damaged_error(format!(
                    "'{}' is longer than its recorded size",
                    name.display()
                )));
            }
        }
    }
    Ok(())
}

fn path_from_bytes(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}
