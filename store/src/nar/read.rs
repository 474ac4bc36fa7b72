//! Parses an untrusted NAR from a stream. Only the canonical encoding of a tree is accepted, so
//! names must be valid, unique and sorted, and padding must be zero.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::padding_length;
use crate::tree::is_valid_name;
use crate::{Error, Result, Tree};

/// The limit on the length of every string other than a file's contents.
const MAX_STRING_LENGTH: u64 = 4096;

/// An entry of a NAR that is being read.
pub enum NarEntry<'a> {
    Directory,
    /// A regular file. The callback must read `contents` to the end.
    File {
        executable: bool,
        size: u64,
        contents: &'a mut dyn Read,
    },
    /// A symlink, with its target.
    Symlink(Vec<u8>),
}

/// Calls `on_entry` with each entry of a NAR and its relative path. The first entry has the empty
/// path. A directory comes before its children, which are sorted by name.
pub fn read(
    stream: impl Read,
    mut on_entry: impl FnMut(&Path, NarEntry<'_>) -> Result<()>,
) -> Result<()> {
    let mut reader = NarReader(stream);
    if !reader.read_string().is_ok_and(|magic| magic == b"nix-archive-1") {
        return Err(Error::failure("it is not a Nix archive (NAR)"));
    }
    let mut path = PathBuf::new();
    if reader.read_node(&path, &mut on_entry)? == NodeState::Closed {
        return Ok(());
    }
    // For each open directory, the name of its latest entry.
    let mut latest_names = vec![Vec::new()];
    while let Some(latest_name) = latest_names.last_mut() {
        let state = if reader.read_either("entry", ")")? == "entry" {
            let name = reader.read_entry_name(latest_name)?;
            path.push(OsStr::from_bytes(&name));
            *latest_name = name;
            reader.read_node(&path, &mut on_entry)?
        } else {
            latest_names.pop();
            NodeState::Closed
        };
        if state == NodeState::OpenDirectory {
            if latest_names.len() > Tree::DEPTH_LIMIT {
                let problem = format!("directories nest more than {} deep", Tree::DEPTH_LIMIT);
                return Err(damaged_nar_error(problem));
            }
            latest_names.push(Vec::new());
        } else if !latest_names.is_empty() {
            // This closes the directory entry around the node.
            reader.expect(&[")"])?;
            path.pop();
        }
    }
    Ok(())
}

struct NarReader<R>(R);

/// How much of a node has been read.
#[derive(PartialEq, Eq)]
enum NodeState {
    /// The node is a directory, and its entries come next.
    OpenDirectory,
    /// The whole node has been read, including its closing parenthesis.
    Closed,
}

impl<R: Read> NarReader<R> {
    /// Reads a directory entry from after the string `entry` to the start of its node.
    fn read_entry_name(&mut self, previous_name: &[u8]) -> Result<Vec<u8>> {
        self.expect(&["(", "name"])?;
        let name = self.read_string()?;
        if !is_valid_name(&name) {
            return Err(damaged_nar_error("an entry has an invalid name"));
        }
        if name.as_slice() <= previous_name {
            return Err(damaged_nar_error("the names in a directory are out of order"));
        }
        self.expect(&["node"])?;
        Ok(name)
    }

    /// Reads a whole file or symlink, or the start of a directory.
    fn read_node(
        &mut self,
        path: &Path,
        on_entry: &mut impl FnMut(&Path, NarEntry<'_>) -> Result<()>,
    ) -> Result<NodeState> {
        self.expect(&["(", "type"])?;
        match &self.read_string()?[..] {
            b"regular" => {
                let executable = self.read_either("executable", "contents")? == "executable";
                if executable {
                    self.expect(&["", "contents"])?;
                }
                let size = self.read_u64()?;
                let mut contents = (&mut self.0).take(size);
                on_entry(path, NarEntry::File { executable, size, contents: &mut contents })?;
                if contents.limit() > 0 {
                    return Err(damaged_nar_error("it is cut off"));
                }
                self.read_padding(size)?;
            }
            b"symlink" => {
                self.expect(&["target"])?;
                let target = self.read_string()?;
                if target.is_empty() || target.contains(&0) {
                    return Err(damaged_nar_error("a link has an invalid target"));
                }
                on_entry(path, NarEntry::Symlink(target))?;
            }
            b"directory" => {
                on_entry(path, NarEntry::Directory)?;
                return Ok(NodeState::OpenDirectory);
            }
            _ => return Err(damaged_nar_error("an entry has an unknown type")),
        }
        self.expect(&[")"])?;
        Ok(NodeState::Closed)
    }

    /// Reads a string that must be `first` or `second`, and returns it.
    fn read_either<'a>(&mut self, first: &'a str, second: &'a str) -> Result<&'a str> {
        let string = self.read_string()?;
        let matching = [first, second].into_iter().find(|choice| choice.as_bytes() == string);
        matching.ok_or_else(|| damaged_nar_error(format!("'{second}' is missing")))
    }

    fn expect(&mut self, expected_strings: &[&str]) -> Result<()> {
        for expected in expected_strings {
            if self.read_string()? != expected.as_bytes() {
                return Err(damaged_nar_error(format!("'{expected}' is missing")));
            }
        }
        Ok(())
    }

    fn read_string(&mut self) -> Result<Vec<u8>> {
        let length = self.read_u64()?;
        if length > MAX_STRING_LENGTH {
            return Err(damaged_nar_error("a name is too long"));
        }
        let mut string = vec![0; length as usize];
        self.read_exact(&mut string)?;
        self.read_padding(length)?;
        Ok(string)
    }

    fn read_u64(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.read_exact(&mut bytes)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Reads the zeros that follow a string of `length` bytes.
    fn read_padding(&mut self, length: u64) -> Result<()> {
        let mut padding = [0; 8];
        self.read_exact(&mut padding[..padding_length(length)])?;
        if padding != [0; 8] {
            return Err(damaged_nar_error("its padding is not zero"));
        }
        Ok(())
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.0.read_exact(buffer).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => damaged_nar_error("it is cut off"),
            _ => damaged_nar_error(&cause).with_source(cause),
        })
    }
}

/// Creates the error for an invalid NAR. The caller prefixes the message with the NAR's name.
pub(crate) fn damaged_nar_error(cause: impl Display) -> Error {
    Error::failure(format!("it is damaged: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nar::write_strings;

    /// Encodes the space-separated strings as a NAR, and returns the paths of its entries.
    fn paths_in(strings: &str) -> Result<Vec<String>> {
        let strings: Vec<_> = strings.split_whitespace().map(str::as_bytes).collect();
        let mut nar = Vec::new();
        write_strings(&mut |bytes| nar.extend_from_slice(bytes), &strings);
        let mut paths = Vec::new();
        read(&nar[..], |path, _| {
            paths.push(path.display().to_string());
            Ok(())
        })?;
        Ok(paths)
    }

    const NESTED: &str = "nix-archive-1 ( type directory
        entry ( name a node ( type directory entry ( name x node ( type symlink target t ) ) ) )
        entry ( name b node ( type directory ) ) )";

    #[test]
    fn entries_are_reported_depth_first() {
        assert_eq!(paths_in(NESTED).unwrap(), ["", "a", "a/x", "b"]);
        assert_eq!(paths_in("nix-archive-1 ( type symlink target t )").unwrap(), [""]);
    }

    #[test]
    fn only_a_complete_canonical_nar_is_accepted() {
        for (nar, expected) in [
            (NESTED.replace("name b", "name a"), "out of order"),
            (NESTED.replace("name x", "name .."), "invalid name"),
            (NESTED.replace("name x", "name x/y"), "invalid name"),
            (NESTED.strip_suffix(')').unwrap().to_owned(), "cut off"),
        ] {
            let error = paths_in(&nar).unwrap_err();
            assert!(error.message.contains(expected), "{error}");
        }
    }
}
