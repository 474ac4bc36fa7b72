//! What has one array of counters: a translation unit of gcc's, or a whole program of LLVM's or Go's.

use std::collections::BTreeMap;

use crate::{Parsed, gcov, go, llvm};

/// No source file is longer.
pub(crate) const LINE_LIMIT: u32 = 1 << 22;

pub(crate) struct Unit {
    /// As counter files name it.
    pub id: String,
    pub code: Code,
}

pub(crate) enum Code {
    Gcov(gcov::Notes),
    Llvm(llvm::Module),
    Go(go::Meta),
}

/// One thing in a source file that can be reached.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Point<Name> {
    Line(u32),
    Function {
        line: u32,
        name: Name,
        end: u32,
    },
    /// The branches of a line are numbered from 0.
    Branch {
        line: u32,
        number: u32,
        is_exception: bool,
    },
}

/// Is given the position of a file among [`Unit::files`], a point in it, and a count.
pub(crate) type Sink<'a, 'b> = &'b mut dyn FnMut(usize, Point<&'a str>, i64);

impl Unit {
    /// Reads the file `name` of a package's notes. `None` if that only accompanies another.
    pub(crate) fn read(name: &str, all: &BTreeMap<String, Vec<u8>>) -> Parsed<Option<Self>> {
        let ((stem, kind), bytes) = (name.rsplit_once('.').unwrap_or_default(), &all[name]);
        let (id, code) = match kind {
            "gcno" => {
                let map = all.get(&format!("{stem}.map")).map(Vec::as_slice);
                (stem.to_owned(), Code::Gcov(gcov::Notes::read(bytes, map)?))
            }
            "elf" | "llvm" => {
                let sections = match kind {
                    "elf" => llvm::Sections::of_program(bytes)?,
                    _ => postcard::from_bytes(bytes).or(Err(crate::reader::NONSENSE))?,
                };
                (sections.id(), Code::Llvm(llvm::Module::read(&sections)?))
            }
            "covmeta" => go::Meta::read(bytes).map(|meta| (meta.id.clone(), Code::Go(meta)))?,
            "unstarted" => return Err("a Go program lists its code only when it starts"),
            _ => return Ok(None),
        };
        Ok(Some(Self { id, code }))
    }

    /// The paths of its sources, as the compiler saw them.
    pub(crate) fn files(&self) -> &[String] {
        match &self.code {
            Code::Gcov(notes) => &notes.files,
            Code::Llvm(module) => &module.files,
            Code::Go(meta) => &meta.files,
        }
    }

    /// How many counters it has.
    pub(crate) fn size(&self) -> usize {
        match &self.code {
            Code::Gcov(notes) => notes.size,
            Code::Llvm(module) => module.size,
            Code::Go(meta) => meta.size,
        }
    }

    /// Gives the same points in the same order, whatever the counters are. A count may be negative
    /// if the program was halfway through a function.
    pub(crate) fn visit<'a>(&'a self, counters: &[i64], sink: Sink<'a, '_>) {
        match &self.code {
            Code::Gcov(notes) => notes.visit(counters, sink),
            Code::Llvm(module) => module.visit(counters, sink),
            Code::Go(meta) => meta.visit(counters, sink),
        }
    }
}

impl<Name> Point<Name> {
    pub(crate) fn line(&self) -> u32 {
        match self {
            Self::Line(line) | Self::Function { line, .. } | Self::Branch { line, .. } => *line,
        }
    }

    /// Its position among lines, functions and branches.
    pub(crate) fn measure(&self) -> usize {
        match self {
            Self::Line(_) => 0,
            Self::Function { .. } => 1,
            Self::Branch { .. } => 2,
        }
    }
}

impl Point<&str> {
    pub(crate) fn owned(self) -> Point<String> {
        match self {
            Self::Line(line) => Point::Line(line),
            Self::Function { line, name, end } => Point::Function { line, name: name.into(), end },
            Self::Branch { line, number, is_exception } => {
                Point::Branch { line, number, is_exception }
            }
        }
    }
}

/// The position of `path` in `files`, to which it is added if need be.
pub(crate) fn intern(files: &mut Vec<String>, path: &str) -> usize {
    files.iter().rposition(|known| known == path).unwrap_or_else(|| {
        files.push(path.to_owned());
        files.len() - 1
    })
}
