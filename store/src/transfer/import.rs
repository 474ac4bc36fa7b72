//! Reads an exported closure. Nothing is registered until all of it has been read and checked.
//!
//! No name in the archive becomes a path: files are named by their digests and by checked trees.
//! The records come first and say how large everything is, so a bomb is refused before it expands.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read};

use rayon::prelude::*;

use super::{MARK, VERSION, no_room, room};
use crate::blobs::{self, Blob};
use crate::files::SparseWriter;
use crate::register::Staged;
use crate::store::{BLOBS, REALISATIONS, RECORDS};
use crate::{
    Context, Digest, Error, ObjectInfo, Outputs, Result, Scratch, Source, Store, StorePath, Tree,
    realisations, record,
};

/// For all records and realisations together.
const METADATA_LIMIT: u64 = 1 << 30;
/// For all files together, with each copy of a content counted, since each is hashed.
const SIZE_LIMIT: u64 = 1 << 40;
/// What a folder takes on the disk.
const FOLDER_COST: u64 = 4096;

#[derive(Debug)]
pub struct Imported {
    /// The objects that no other in the archive refers to.
    pub tops: Vec<StorePath>,
    pub objects: usize,
    /// How many of them the store lacked.
    pub added: usize,
}

struct Import<'a> {
    store: &'a Store,
    scratch: Scratch,
    /// Whether another refers to it.
    objects: BTreeMap<StorePath, bool>,
    new: Vec<(ObjectInfo, Tree)>,
    /// The blobs that are still to come: the size of each, and whether it has to be kept.
    awaited: HashMap<Digest, (u64, bool)>,
    realisations: Vec<(StorePath, Outputs)>,
    /// What is left of each limit.
    metadata: u64,
    entries: u64,
    size: u64,
    room: u64,
}

impl Store {
    pub fn import(&self, input: impl Read) -> Result<Imported> {
        let room = room(self)?;
        let mut import = Import {
            store: self,
            scratch: self.scratch()?,
            objects: BTreeMap::new(),
            new: Vec::new(),
            awaited: HashMap::new(),
            realisations: Vec::new(),
            metadata: METADATA_LIMIT,
            entries: Tree::ENTRY_LIMIT as u64,
            size: SIZE_LIMIT,
            room,
        };
        let mut input = BufReader::new(input);
        // The decoder would take an empty file for one that is cut off.
        if input.fill_buf().map_err(broken)?.is_empty() {
            return Err(foreign());
        }
        import.read(zstd::Decoder::with_buffer(input).map_err(broken)?)?;
        import.finish()
    }
}

impl Import<'_> {
    fn read(&mut self, input: impl Read) -> Result<()> {
        let mut archive = tar::Archive::new(input);
        // Left to itself, the library would read a long name of any size into memory.
        let mut members = archive.entries().map_err(broken)?.raw(true);
        let mark = match members.next() {
            Some(Err(cause)) if cause.kind() == std::io::ErrorKind::UnexpectedEof => {
                return Err(broken("it is cut off"));
            }
            first => first.and_then(Result::ok).filter(|it| *it.path_bytes() == *MARK.as_bytes()),
        };
        let mark = mark.ok_or_else(foreign)?;
        if self.small(mark)? != VERSION.as_bytes() {
            return Err(Error::input("it has a newer format").hint("upgrade store"));
        }
        let mut long_name = None;
        for member in members {
            let member = member.map_err(broken)?;
            let name = long_name.take().unwrap_or_else(|| member.path_bytes().into_owned());
            let name = String::from_utf8_lossy(&name[..name.len().min(512)]).into_owned();
            match name.trim_end_matches('\0').split_once('/') {
                _ if member.header().entry_type().is_gnu_longname() => {
                    long_name = Some(self.small(member)?);
                }
                Some((RECORDS, _)) => self.small(member).and_then(|it| self.add_record(&it))?,
                Some((BLOBS, digest)) => self.add_blob(digest, member)?,
                Some((REALISATIONS, name)) => {
                    let derivation = StorePath::from_basename(name.as_bytes()).ok();
                    let both = derivation.zip(realisations::decode(&self.small(member)?));
                    let both =
                        both.filter(|(_, it)| it.values().all(|it| self.objects.contains_key(it)));
                    self.realisations.push(both.ok_or_else(|| broken("a realisation is wrong"))?);
                }
                _ => return Err(broken(format!("it holds '{name}'"))),
            }
        }
        // zstd's checksum comes last.
        io::copy(&mut archive.into_inner().take(1 << 20), &mut io::sink()).map_err(broken)?;
        if self.awaited.is_empty() { Ok(()) } else { Err(broken("some of its files are missing")) }
    }

    fn add_record(&mut self, bytes: &[u8]) -> Result<()> {
        let (mut info, tree) = record::decode(bytes).ok_or_else(|| broken("a record is wrong"))?;
        spend(&mut self.entries, tree.count().into(), "entries")?;
        spend(&mut self.size, tree.file_bytes(), "bytes")?;
        for reference in info.references.iter().filter(|path| **path != info.path) {
            let lacking = || broken(format!("it lacks {reference}"));
            *self.objects.get_mut(reference).ok_or_else(lacking)? = true;
        }
        if self.objects.insert(info.path.clone(), false).is_some() {
            return Err(broken(format!("it has {} twice", info.path)));
        }
        let is_new = !self.store.contains(&info.path)?;
        let mut cost = 0;
        for entry in tree.entries() {
            if let Some(blob) = Blob::of(&entry.kind) {
                let (size, keep) = self.awaited.entry(blob.digest).or_insert((blob.size, false));
                cost += if is_new && !*keep { *size } else { 0 };
                *keep |= is_new;
            }
            cost += if is_new && entry.kind.is_directory() { FOLDER_COST } else { 0 };
        }
        self.room = self.room.checked_sub(cost).ok_or_else(no_room)?;
        if is_new {
            info.registered = record::now();
            self.new.push((info, tree));
        }
        Ok(())
    }

    fn add_blob(&mut self, name: &str, mut member: tar::Entry<'_, impl Read>) -> Result<()> {
        let digest = blake3::Hash::from_hex(name).map(Digest::from).map_err(broken)?;
        let awaited = self.awaited.remove(&digest).filter(|(size, _)| *size == member.size());
        let (_, keep) = awaited.ok_or_else(|| broken("it holds a file that no record has"))?;
        if !keep {
            return Ok(());
        }
        let path = self.scratch.join(blobs::file_name(&digest, false));
        let (mut file, mut chunk) = (SparseWriter::create(&path)?, Vec::new());
        while member.by_ref().take(256 << 10).read_to_end(&mut chunk).map_err(broken)? > 0 {
            file.write(&chunk)?;
            chunk.clear();
        }
        if file.finish()? == digest { Ok(()) } else { Err(broken("a file has other bytes")) }
    }

    fn small(&mut self, mut member: tar::Entry<'_, impl Read>) -> Result<Vec<u8>> {
        spend(&mut self.metadata, member.size().saturating_add(512), "bytes of records")?;
        let mut bytes = Vec::new();
        member.read_to_end(&mut bytes).map_err(broken)?;
        Ok(bytes)
    }

    fn finish(self) -> Result<Imported> {
        let Self { store, scratch, objects, new, realisations, .. } = self;
        // A mode belongs to an inode, so a content that is wanted with both needs two.
        let mut modes: HashMap<Digest, [bool; 2]> = HashMap::new();
        for blob in new.iter().flat_map(|(_, tree)| Blob::all_of(tree).into_keys()) {
            modes.entry(blob.digest).or_default()[usize::from(blob.executable)] = true;
        }
        let file = |digest: &Digest, executable| scratch.join(blobs::file_name(digest, executable));
        for (digest, [plain, executable]) in modes {
            let (from, to) = (file(&digest, false), file(&digest, true));
            match (plain, executable) {
                (true, true) => std::fs::copy(&from, &to).map(drop).path_context("create", &to)?,
                (false, true) => std::fs::rename(&from, &to).path_context("create", &to)?,
                _ => {}
            }
        }
        let staged = new.into_par_iter().map(|(info, tree)| {
            let location = scratch.join(info.path.to_basename());
            store.lay_out(&tree, &location, |blob| file(&blob.digest, blob.executable))?;
            let contents = Source::hash(&location, tree).ok();
            let contents = contents.filter(|contents| info.describes(contents));
            let wrong = || broken(format!("{} is not what its record says", info.path));
            Ok(Staged { contents: contents.ok_or_else(wrong)?, info })
        });
        let staged: Vec<_> = staged.collect::<Result<_>>()?;
        let added = staged.len();
        store.register(staged)?;
        for (derivation, outputs) in realisations {
            if store.realisation(&derivation)?.is_none() && !store.is_revoked(&derivation) {
                store.add_realisation(&derivation, &outputs)?;
            }
        }
        let tops = objects.iter().filter(|(_, is_needed)| !**is_needed).map(|(it, _)| it.clone());
        Ok(Imported { tops: tops.collect(), objects: objects.len(), added })
    }
}

fn spend(left: &mut u64, amount: u64, what: &str) -> Result<()> {
    let past = || Error::input(format!("it expands past the limit on {what}"));
    *left = left.checked_sub(amount).ok_or_else(past)?;
    Ok(())
}

fn foreign() -> Error {
    Error::input("it was not written by `store export`")
}

fn broken(cause: impl Display) -> Error {
    Error::input(format!("it is damaged: {cause}"))
}
