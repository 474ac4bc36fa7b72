//! One object as Nix's archive. It is unpacked, hashed and listed in one pass over its bytes.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bstr::BString;

use super::{Claim, in_layers, no_room, room};
use crate::files::{Short, SparseWriter};
use crate::nar::{self, Member, damaged};
use crate::register::Staged;
use crate::source::sha256;
use crate::{
    Context, Digest, Error, ErrorCategory, Kind, ObjectInfo, Result, Scratch, Source, Store,
    StorePath, Tree, files,
};

const CHUNK: usize = 256 << 10;

/// An object that is all that its claim says, and is not in the store yet.
pub struct Arrival {
    claim: Claim,
    object: Staged,
    scratch: Scratch,
}

struct Unpacker<'a> {
    store: &'a Store,
    top: &'a Path,
    /// What each folder holds. The top is in the folder `None`.
    children: HashMap<Option<PathBuf>, Vec<(BString, Kind)>>,
    entries: usize,
    buffer: Vec<u8>,
}

/// Shows all that is read to `observer`, and keeps the first failure.
struct Observed<'a, R> {
    source: R,
    observer: &'a mut dyn FnMut(&[u8]),
    failure: Option<String>,
}

impl Arrival {
    pub fn entries(&self) -> u32 {
        self.object.contents.tree.count()
    }
}

impl Store {
    /// An error blames the work if the archive is at fault.
    pub fn unpack(&self, claim: &Claim, archive: impl Read) -> Result<Arrival> {
        if claim.nar_size > room(self)? {
            return Err(no_room());
        }
        let scratch = self.scratch()?;
        let location = scratch.join("object");
        let size = claim.nar_size.clamp(1, CHUNK as u64) as usize;
        let mut unpacker = Unpacker {
            store: self,
            top: &location,
            children: HashMap::new(),
            entries: 0,
            buffer: vec![0; size],
        };
        let (nar_hash, nar_size) = sha256(claim.nar_size, |observer| {
            let source = archive.take(claim.nar_size.saturating_add(1));
            let mut stream =
                BufReader::with_capacity(size, Observed { source, observer, failure: None });
            let read = nar::read(&mut stream, |path, member| unpacker.add(path, member));
            let has_more = read.is_ok() && stream.read(&mut [0]).is_ok_and(|length| length > 0);
            match stream.into_inner() {
                Observed { failure: Some(failure), .. } => Err(Error::failure(failure)),
                it if has_more || it.source.limit() == 0 => {
                    Err(damaged("it is longer than it was said to be"))
                }
                _ => read,
            }
        })?;
        if (&nar_hash, nar_size) != (&claim.nar_hash, claim.nar_size) {
            return Err(Error::failure("its archive does not have the hash that it was said to"));
        }
        let contents = Source { tree: unpacker.finish()?, location, nar_hash, nar_size };
        let address = claim.content_address.as_ref().filter(|_| claim.has_own_address());
        let (references, deriver) = (claim.references.clone(), claim.deriver.clone());
        let info = ObjectInfo {
            references,
            deriver,
            ..ObjectInfo::new(claim.path.clone(), &contents, address)
        };
        if address.is_some() && !info.describes(&contents) {
            return Err(Error::failure("its contents do not have its content address"));
        }
        Ok(Arrival { claim: claim.clone(), object: Staged { info, contents }, scratch })
    }

    /// Registers them, in any order. What else they refer to has to be here.
    pub fn admit(&self, arrivals: Vec<Arrival>) -> Result<()> {
        let ordered = in_layers(arrivals, |it| &it.claim)?.into_iter().flatten();
        let (objects, _folders): (_, Vec<_>) = ordered.map(|it| (it.object, it.scratch)).unzip();
        self.register(objects)
    }

    /// If a file has changed, this fails before the archive is whole.
    pub fn write_nar(&self, path: &StorePath, mut output: impl Write) -> Result<()> {
        let (tree, real, failure) = (
            self.tree(path)?,
            self.real_path(path),
            std::cell::OnceCell::<Arc<std::io::Error>>::new(),
        );
        let check = || match failure.get() {
            Some(error) => Err(Arc::clone(error)).context("write the archive"),
            None => Ok(()),
        };
        let mut sink = |bytes: &[u8]| {
            if failure.get().is_none() {
                output.write_all(bytes).unwrap_or_else(|cause| _ = failure.set(Arc::new(cause)));
            }
        };
        nar::write(&tree, &mut sink, |position, sink| {
            let (file, mut hasher) = (tree.locate(&real, position)?, blake3::Hasher::new());
            let Kind::File { size, digest, .. } = tree.entry(position).kind else { return Ok(()) };
            let changed = || crate::store::damaged(path, "one of its files has changed");
            files::read_chunks(&file, |chunk| {
                if hasher.update(chunk).count() > size {
                    return Err(changed());
                }
                sink(chunk);
                check()
            })?;
            if Digest::from(hasher.finalize()) == digest { Ok(()) } else { Err(changed()) }
        })?;
        check()
    }
}

impl Unpacker<'_> {
    /// The reader has seen to it that each name is new, and that only folders hold any.
    fn add(&mut self, name: &Path, member: Member<'_>) -> Result<()> {
        self.entries += 1;
        if self.entries > Tree::ENTRY_LIMIT {
            return Err(damaged(format!("it has more than {} entries", Tree::ENTRY_LIMIT)));
        }
        let path =
            Short::new(if self.entries == 1 { self.top.to_owned() } else { self.top.join(name) })?;
        let kind = match member {
            Member::Folder => {
                fs::create_dir(&*path).map(|()| Kind::DIRECTORY).path_context("create", name)?
            }
            Member::Link(target) => {
                std::os::unix::fs::symlink(OsStr::from_bytes(&target), &*path)
                    .path_context("create", name)?;
                Kind::Symlink(target.into())
            }
            Member::File { executable, size, contents } => {
                let mut file = SparseWriter::create(&path)?;
                while let length @ 1.. = contents.read(&mut self.buffer).map_err(damaged)? {
                    file.write(&self.buffer[..length])?;
                }
                self.store.flusher.count_file(self.store.root())?;
                Kind::File { size, executable, digest: file.finish()? }
            }
        };
        let entry = (name.file_name().unwrap_or_default().as_bytes().into(), kind);
        self.children.entry(name.parent().map(Path::to_owned)).or_default().push(entry);
        Ok(())
    }

    fn finish(mut self) -> Result<Tree> {
        let (_, top) =
            self.children.remove(&None).and_then(|mut it| it.pop()).expect("an archive has a top");
        Tree::build(top, |folder| {
            Ok(self.children.remove(&Some(folder.to_owned())).unwrap_or_default())
        })
        .map_err(|error| error.with_category(ErrorCategory::Failure))
    }
}

impl<R: Read> Read for Observed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = self.source.read(buffer).inspect(|length| (self.observer)(&buffer[..*length]));
        result.inspect_err(|cause| {
            self.failure.get_or_insert_with(|| match cause.kind() {
                ErrorKind::UnexpectedEof => "its archive is cut off".into(),
                _ => format!("its archive cannot be read: {cause}"),
            });
        })
    }
}
