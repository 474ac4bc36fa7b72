//! Unpacks Nix's archive format, in which `builtin:fetchurl` gets whole trees.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use store_core::{Error, Result};

use super::layout::{Layout, damaged};

/// No name or target of a link is longer.
const LONGEST_WORD: u64 = 4096;

pub(crate) fn unpack(stream: impl Read, layout: &mut Layout) -> Result<()> {
    let mut reader = Reader(stream);
    reader.expect(&["nix-archive-1"]).map_err(|_| Error::work("it is not a Nix archive (NAR)"))?;
    reader.node(Path::new(""), layout)
}

struct Reader<R>(R);

impl<R: Read> Reader<R> {
    /// The recursion ends where the file system finds a path too long.
    fn node(&mut self, path: &Path, layout: &mut Layout) -> Result<()> {
        self.expect(&["(", "type"])?;
        match &self.word()?[..] {
            b"regular" => {
                let executable = self.either("executable", "contents")?;
                self.expect(if executable { &["", "contents"] } else { &[] })?;
                let size = self.number()?;
                layout.file(path, executable, size, &mut self.0)?;
                self.skip_padding(size)?;
            }
            b"symlink" => {
                self.expect(&["target"])?;
                layout.link(path, &self.word()?[..])?;
            }
            b"directory" => {
                layout.folder(path)?;
                while self.either("entry", ")")? {
                    self.expect(&["(", "name"])?;
                    let name = self.word()?;
                    if matches!(&name[..], b"" | b"." | b"..") || name.contains(&b'/') {
                        return Err(damaged("an entry has an impossible name"));
                    }
                    self.expect(&["node"])?;
                    self.node(&path.join(OsStr::from_bytes(&name)), layout)?;
                    self.expect(&[")"])?;
                }
                return Ok(());
            }
            _ => return Err(damaged("an entry has an unknown type")),
        }
        self.expect(&[")"])
    }

    /// Whether the next word is `first`, if it is not `second`.
    fn either(&mut self, first: &str, second: &str) -> Result<bool> {
        match self.word()? {
            word if word == first.as_bytes() => Ok(true),
            word if word == second.as_bytes() => Ok(false),
            _ => Err(damaged(format!("'{second}' is missing"))),
        }
    }

    fn expect(&mut self, words: &[&str]) -> Result<()> {
        words.iter().try_for_each(|word| self.either(word, word).map(drop))
    }

    fn word(&mut self) -> Result<Vec<u8>> {
        let length = self.number()?;
        if length > LONGEST_WORD {
            return Err(damaged("a name is too long"));
        }
        let mut word = vec![0; length as usize];
        self.0.read_exact(&mut word).map_err(damaged)?;
        self.skip_padding(length).map(|()| word)
    }

    fn number(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes).map_err(damaged)?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn skip_padding(&mut self, length: u64) -> Result<()> {
        self.0.read_exact(&mut [0; 8][..(length.wrapping_neg() % 8) as usize]).map_err(damaged)
    }
}
