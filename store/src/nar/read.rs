//! Reads an archive that is not trusted. It takes only the one form that each tree has.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::tree::is_name;
use crate::{Error, Result, Tree};

/// No name or target of a link is longer.
const LONGEST_WORD: u64 = 4096;

pub enum Member<'a> {
    Folder,
    /// Its `contents` are to be read to their end.
    File {
        executable: bool,
        size: u64,
        contents: &'a mut dyn Read,
    },
    Link(Vec<u8>),
}

/// Gives `each` every member with its path from the top: a folder first, then what it holds, in the
/// order of their names.
pub fn read(
    stream: impl Read,
    mut each: impl FnMut(&Path, Member<'_>) -> Result<()>,
) -> Result<()> {
    let mut reader = Reader(stream);
    if !reader.word().is_ok_and(|word| word == b"nix-archive-1") {
        return Err(Error::failure("it is not a Nix archive (NAR)"));
    }
    // For each open folder, the last name in it.
    let (mut path, mut open) = (PathBuf::new(), Vec::new());
    loop {
        let mut is_closed = !reader.node(&path, &mut each)?;
        open.extend((!is_closed).then(Vec::new));
        if open.len() > Tree::DEPTH_LIMIT + 1 {
            return Err(damaged_nar_error(format!(
                "folders nest more than {} deep",
                Tree::DEPTH_LIMIT
            )));
        }
        let last = loop {
            let Some(last) = open.pop() else { return Ok(()) };
            if is_closed {
                reader.expect(&[")"])?;
                path.pop();
            }
            is_closed = true;
            if reader.either("entry", ")")? {
                break last;
            }
        };
        reader.expect(&["(", "name"])?;
        let name = reader.word()?;
        if !is_name(&name) {
            return Err(damaged_nar_error("an entry has an impossible name"));
        }
        if name <= last {
            return Err(damaged_nar_error("a folder's names are out of order"));
        }
        reader.expect(&["node"])?;
        path.push(OsStr::from_bytes(&name));
        open.push(name);
    }
}

struct Reader<R>(R);

impl<R: Read> Reader<R> {
    /// Reads all of a file or a link, or the start of a folder. Says whether it was a folder.
    fn node(
        &mut self,
        path: &Path,
        each: &mut impl FnMut(&Path, Member<'_>) -> Result<()>,
    ) -> Result<bool> {
        self.expect(&["(", "type"])?;
        match &self.word()?[..] {
            b"regular" => {
                let executable = self.either("executable", "contents")?;
                self.expect(if executable { &["", "contents"] } else { &[] })?;
                let size = self.number()?;
                let mut contents = (&mut self.0).take(size);
                each(path, Member::File { executable, size, contents: &mut contents })?;
                if contents.limit() > 0 {
                    return Err(damaged_nar_error("it is cut off"));
                }
                self.skip_padding(size)?;
            }
            b"symlink" => {
                self.expect(&["target"])?;
                match self.word()? {
                    target if target.is_empty() || target.contains(&0) => {
                        return Err(damaged_nar_error("a link has an impossible target"));
                    }
                    target => each(path, Member::Link(target))?,
                }
            }
            b"directory" => return each(path, Member::Folder).map(|()| true),
            _ => return Err(damaged_nar_error("an entry has an unknown type")),
        }
        self.expect(&[")"]).map(|()| false)
    }

    /// Whether the next word is `first`, if it is not `second`.
    fn either(&mut self, first: &str, second: &str) -> Result<bool> {
        match self.word()? {
            word if word == first.as_bytes() => Ok(true),
            word if word == second.as_bytes() => Ok(false),
            _ => Err(damaged_nar_error(format!("'{second}' is missing"))),
        }
    }

    fn expect(&mut self, words: &[&str]) -> Result<()> {
        words.iter().try_for_each(|word| self.either(word, word).map(drop))
    }

    fn word(&mut self) -> Result<Vec<u8>> {
        let length = self.number()?;
        if length > LONGEST_WORD {
            return Err(damaged_nar_error("a name is too long"));
        }
        let mut word = vec![0; length as usize];
        self.fill(&mut word)?;
        self.skip_padding(length).map(|()| word)
    }

    fn number(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    fn skip_padding(&mut self, length: u64) -> Result<()> {
        let mut padding = [0; 8];
        self.fill(&mut padding[..(length.wrapping_neg() % 8) as usize])?;
        if padding == [0; 8] { Ok(()) } else { Err(damaged_nar_error("its padding is not zero")) }
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.0.read_exact(bytes).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof => damaged_nar_error("it is cut off"),
            _ => damaged_nar_error(cause),
        })
    }
}

pub(crate) fn damaged_nar_error(cause: impl Display) -> Error {
    Error::failure(format!("it is damaged: {cause}"))
}
