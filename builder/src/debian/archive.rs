//! Reads `.deb` files. They may be a stranger's, so none writes outside its target or expands
//! without limit.

use std::cell::Cell;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use rayon::prelude::*;
use store_core::{Context, Derivation, Error, Result, files};

use crate::compression::decompress;
use crate::fetch::layout::{ENTRY_COST, expansion_limit};
use crate::{Activity, Builtin, Job, Task, Verdict};

pub(crate) const BUILTIN: &str = "debian-unpack";

const VERSION: &str = "debian-binary";
const CONTROL: &str = "control.tar";
const DATA: &str = "data.tar";
/// The most of a name or a control file, which are held in memory.
const LONGEST_TEXT: u64 = 1 << 20;

/// Puts the files of the packages in `debs` into one folder. No script of theirs runs.
pub(crate) struct Unpack;

impl Builtin for Unpack {
    fn task(&self, derivation: &Derivation) -> Task {
        Task { activity: Activity::Unpack, name: derivation.name.clone() }
    }

    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        let debs: Vec<_> = super::local::all_files(job)?.into_iter().map(|(_, deb)| deb).collect();
        extract_all(&debs, &job.output("out")?).map(|()| Verdict::Passed)
    }
}

/// Extracts the files of all `debs` into `folder`, and nowhere else.
pub(crate) fn extract_all(debs: &[PathBuf], folder: &Path) -> Result<()> {
    files::create_folder(folder)?;
    let extract = |deb: &PathBuf| extract(deb, folder).path_context("unpack", deb);
    // It has the links from /bin and /lib into /usr, which others' files may have to follow.
    let (first, rest): (Vec<_>, Vec<_>) = debs.iter().partition(|deb| {
        deb.file_name().is_some_and(|name| name.to_string_lossy().contains("base-files_"))
    });
    first.into_iter().try_for_each(extract)?;
    rest.into_par_iter().try_for_each(extract)
}

fn extract(deb: &Path, folder: &Path) -> io::Result<()> {
    let budget = Budget::of(deb)?;
    each_member(deb, &budget, |name, contents| {
        if name != DATA {
            return Ok(());
        }
        let mut archive = tar::Archive::new(contents);
        archive.set_preserve_mtime(false);
        for entry in archive.entries()? {
            let mut entry = entry?;
            budget.spend(ENTRY_COST)?;
            check_kind(entry.header())?;
            check_name(&entry.path_bytes())?;
            let inside: PathBuf = entry.path()?.iter().filter(|part| *part != "/").collect();
            let is_folder = entry.header().entry_type().is_dir();
            // dpkg leaves a link in the place of a folder too. Its mode would be that of its target.
            if is_folder && folder.join(&inside).is_symlink() {
                continue;
            }
            // A folder has to stay open, for its files. `unpack_in` follows no link out of `folder`.
            entry.set_preserve_permissions(true);
            if entry.unpack_in(folder)? && is_folder && entry.header().mode()? & 0o700 != 0o700 {
                let mode = Permissions::from_mode(entry.header().mode()? | 0o700);
                fs::set_permissions(folder.join(inside), mode)?;
            }
        }
        Ok(())
    })
}

/// Writes `deb` again at `target`, not compressed and with the store's time on every file.
///
/// Maintainer scripts record the times of files, in `.pyc` files for one, so those must be what the
/// finished root will show. And this way the decompression runs on all cores, which dpkg's does not.
pub(crate) fn repack(deb: &Path, target: &Path) -> Result<()> {
    let repack = || {
        let budget = Budget::of(deb)?;
        let mut output = ar::Builder::new(BufWriter::new(File::create(target)?));
        each_member(deb, &budget, |name, contents| {
            // The header, which comes first, holds the size.
            let spool = target.with_added_extension("member");
            let mut member =
                File::options().read(true).write(true).create_new(true).open(&spool)?;
            fs::remove_file(spool)?;
            match name {
                DATA => retime(contents, BufWriter::new(&member), &budget)?,
                _ => drop(io::copy(contents, &mut member)?),
            }
            let mut header = ar::Header::new(name.into(), member.stream_position()?);
            header.set_mode(0o100_644);
            member.rewind()?;
            output.append(&header, member)
        })?;
        output.into_inner()?.flush()
    };
    repack().path_context("unpack", deb)
}

/// Reads all of a user's package, and says what is wrong with it.
pub(crate) fn check(deb: &Path) -> Result<()> {
    let budget = Budget::of(deb).path_context("read", deb)?;
    check_within(deb, &budget).map_err(refusal)
}

fn check_within(deb: &Path, budget: &Budget) -> io::Result<()> {
    each_member(deb, budget, |name, contents| {
        if name != VERSION {
            retime(&mut *contents, io::sink(), budget)?;
        }
        // The checksum of a compressed stream is at its very end.
        io::copy(contents, &mut io::sink()).map(drop)
    })
}

/// The text of a package's control file.
pub(crate) fn control(deb: &Path) -> Result<String> {
    let mut text = None;
    let budget = Budget::of(deb).path_context("read", deb)?;
    let read = each_member(deb, &budget, |name, contents| {
        if name != CONTROL {
            return Ok(());
        }
        for entry in tar::Archive::new(contents).entries()?.raw(true) {
            let mut entry = entry?;
            if matches!(&*entry.path_bytes(), b"control" | b"./control") {
                text = Some(String::from_utf8_lossy(&read_short(&mut entry)?).into_owned());
            }
        }
        Ok(())
    });
    read.and_then(|()| text.ok_or(io::Error::other("it has no control file"))).map_err(refusal)
}

fn refusal(cause: io::Error) -> Error {
    Error::input(format!("it is not a usable Debian package: {cause}"))
}

fn retime(input: impl Read, output: impl Write, budget: &Budget) -> io::Result<()> {
    let mut output = tar::Builder::new(output);
    let mut has_long_name = false;
    for entry in tar::Archive::new(input).entries()?.raw(true) {
        let mut entry = entry?;
        let mut header = entry.header().clone();
        budget.spend(ENTRY_COST)?;
        check_kind(&header)?;
        header.set_mtime(1);
        header.set_cksum();
        if header.entry_type().is_gnu_longname() {
            let name = read_short(&mut entry)?;
            check_name(name.strip_suffix(b"\0").unwrap_or(&name))?;
            output.append(&header, name.as_slice())?;
            has_long_name = true;
            continue;
        }
        // After a long name, the header has a part of that, which may end anywhere.
        if !header.entry_type().is_gnu_longlink() && !std::mem::take(&mut has_long_name) {
            check_name(&header.path_bytes())?;
        }
        output.append(&header, entry)?;
    }
    output.into_inner()?.flush()
}

/// A sparse file is larger than its bytes in the archive, and dpkg takes none.
fn check_kind(header: &tar::Header) -> io::Result<()> {
    match header.entry_type().is_gnu_sparse() {
        true => Err(io::Error::other("it holds a sparse file")),
        false => Ok(()),
    }
}

fn check_name(name: &[u8]) -> io::Result<()> {
    match name.split_str("/").any(|part| part == b"..") {
        true => Err(io::Error::other(format!("'{}' leads out of it", name.as_bstr()))),
        false => Ok(()),
    }
}

fn read_short(entry: &mut tar::Entry<impl Read>) -> io::Result<Vec<u8>> {
    if entry.size() > LONGEST_TEXT {
        return Err(io::Error::other("a name or its control file is too long"));
    }
    let mut bytes = Vec::new();
    entry.read_to_end(&mut bytes).map(|_| bytes)
}

/// Passes on the three members that make a package, in order, each decompressed and under its name
/// without the suffix for that.
fn each_member(
    deb: &Path,
    budget: &Budget,
    mut each: impl FnMut(&str, &mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    let mut file = BufReader::new(File::open(deb)?);
    let size = file.get_ref().metadata()?.len();
    if !file.fill_buf()?.starts_with(b"!<arch>\n") {
        return Err(io::Error::other("it does not start like one"));
    }
    file.consume(8);
    for expected in [VERSION, CONTROL, DATA] {
        let (name, length) = loop {
            let (name, length) = member_header(&mut file)
                .ok_or_else(|| io::Error::other(format!("it has no {expected}")))?;
            if file.stream_position()? + length > size {
                return Err(io::Error::other("it is cut short"));
            }
            // deb(5) keeps such names for members that may be ignored.
            if !name.starts_with('_') {
                break (name, length);
            }
            file.seek_relative(length.next_multiple_of(2) as i64)?;
        };
        let misplaced = || io::Error::other(format!("it has '{name}' in the place of {expected}"));
        let compression = name.strip_prefix(expected).ok_or_else(misplaced)?;
        let next = file.stream_position()? + length.next_multiple_of(2);
        let mut member = file.by_ref().take(length);
        each(expected, &mut Metered(decompress(compression, &mut member)?, budget))?;
        file.seek(SeekFrom::Start(next))?;
    }
    Ok(())
}

/// The name and size of the next member. The reader of the crate `ar` would take the size of a table
/// of names on trust, and allocate that.
fn member_header(file: &mut impl Read) -> Option<(String, u64)> {
    let mut header = [0; 60];
    file.read_exact(&mut header).ok().filter(|()| header.ends_with(b"`\n"))?;
    let name = header[..16].to_str().ok()?.trim_end().trim_end_matches('/');
    Some((name.to_owned(), header[48..58].to_str().ok()?.trim_end().parse().ok()?))
}

/// How far a package may still expand, in bytes.
struct Budget {
    limit: u64,
    used: Cell<u64>,
}

impl Budget {
    fn of(deb: &Path) -> io::Result<Self> {
        Ok(Self { limit: expansion_limit(deb.metadata()?.len()), used: Cell::new(0) })
    }

    fn spend(&self, bytes: u64) -> io::Result<()> {
        self.used.set(self.used.get() + bytes);
        if self.used.get() > self.limit {
            let limit = self.limit >> 20;
            return Err(io::Error::other(format!("it expands past its limit of {limit} MiB")));
        }
        Ok(())
    }
}

struct Metered<'a, R>(R, &'a Budget);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.spend(length as u64).map(|()| length)
    }
}

#[cfg(test)]
mod tests;
