//! Reads `.deb` files.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use store_core::{Context, Derivation, Result, StorePath, files};

use crate::compression::decompress;
use crate::{Activity, Builtin, Job, Task, Verdict};

pub(crate) const BUILTIN: &str = "debian-unpack";

/// Puts the files of the packages in `debs` into one folder. No script of theirs runs.
pub(crate) struct Unpack;

impl Builtin for Unpack {
    fn task(&self, derivation: &Derivation) -> Task {
        Task { activity: Activity::Unpack, name: derivation.name.clone() }
    }

    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        let real = |deb: &StorePath| job.store.real_path(deb);
        let debs: Vec<_> = job.inputs("debs")?.iter().map(real).collect();
        extract_all(&debs, &job.output("out")?).map(|()| Verdict::Passed)
    }
}

/// Extracts the files of all `debs` into `folder`, and nowhere else.
pub(crate) fn extract_all(debs: &[PathBuf], folder: &Path) -> Result<()> {
    files::create_folder(folder)?;
    let extract = |deb: &PathBuf| extract(deb, folder).at("unpack", deb);
    // It has the links from /bin and /lib into /usr, which others' files may have to follow.
    let (first, rest): (Vec<_>, Vec<_>) = debs.iter().partition(|deb| {
        deb.file_name().is_some_and(|name| name.to_string_lossy().contains("base-files_"))
    });
    first.into_iter().try_for_each(extract)?;
    rest.into_par_iter().try_for_each(extract)
}

fn extract(deb: &Path, folder: &Path) -> io::Result<()> {
    each_member(deb, |name, contents| {
        let Some(compression) = name.strip_prefix("data.tar") else { return Ok(()) };
        let mut archive = tar::Archive::new(decompress(compression, contents)?);
        archive.set_preserve_permissions(true);
        archive.set_preserve_mtime(false);
        archive.unpack(folder)
    })
}

/// Writes `deb` again at `target`, not compressed and with the store's time on every file.
///
/// Maintainer scripts record the times of files, in `.pyc` files for one, so those must be what the
/// finished root will show. And this way the decompression runs on all cores, which dpkg's does not.
pub(crate) fn repack(deb: &Path, target: &Path) -> Result<()> {
    let repack = || {
        let mut output = ar::Builder::new(BufWriter::new(File::create(target)?));
        each_member(deb, |name, contents| {
            let (name, compression) =
                name.split_at(name.find(".tar").map_or(name.len(), |at| at + 4));
            // The header, which comes first, holds the size.
            let spool = target.with_extension("member");
            let mut member =
                File::options().read(true).write(true).create_new(true).open(&spool)?;
            std::fs::remove_file(spool)?;
            let mut contents = decompress(compression, contents)?;
            if name == "data.tar" {
                retime(contents, BufWriter::new(&member))?;
            } else {
                io::copy(&mut contents, &mut member)?;
            }
            let mut header = ar::Header::new(name.into(), member.stream_position()?);
            header.set_mode(0o100_644);
            member.rewind()?;
            output.append(&header, member)
        })?;
        output.into_inner()?.flush()
    };
    repack().at("unpack", deb)
}

fn retime(input: impl Read, output: impl Write) -> io::Result<()> {
    let mut output = tar::Builder::new(output);
    for entry in tar::Archive::new(input).entries()?.raw(true) {
        let entry = entry?;
        let mut header = entry.header().clone();
        header.set_mtime(1);
        header.set_cksum();
        output.append(&header, entry)?;
    }
    output.into_inner()?.flush()
}

fn each_member(
    deb: &Path,
    mut each: impl FnMut(&str, &mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    let mut archive = ar::Archive::new(BufReader::new(File::open(deb)?));
    while let Some(member) = archive.next_entry() {
        let mut member = member?;
        let name = String::from_utf8_lossy(member.header().identifier()).into_owned();
        each(&name, &mut member)?;
    }
    Ok(())
}
