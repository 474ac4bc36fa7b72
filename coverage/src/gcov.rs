//! gcc's notes (`.gcno`), from gcc 12 on: each function's graph of blocks, and the lines of those.

mod counting;
mod data;

use std::collections::HashMap;
use std::ops::Range;

pub(crate) use self::data::{Data, MAGIC as DATA_MAGIC};
use crate::Parsed;
use crate::reader::{NONSENSE, Reader};
use crate::unit::intern;

const FUNCTION: u32 = 0x0100_0000;
const BLOCKS: u32 = 0x0141_0000;
const ARCS: u32 = 0x0143_0000;
const LINES: u32 = 0x0145_0000;

pub(crate) struct Notes {
    header: Header,
    pub files: Vec<String>,
    pub size: usize,
    functions: Vec<Function>,
    /// Where each function's counters go, in the order in which a running program has them.
    layout: Vec<Range<usize>>,
    lines: Vec<counting::Line>,
}

/// A counter file repeats it.
#[derive(Clone, Copy, PartialEq)]
struct Header {
    version: u32,
    stamp: u32,
    checksum: u32,
}

#[derive(Default)]
struct Function {
    /// Its number, and the checksums of its place and of its graph.
    identity: [u32; 3],
    name: String,
    /// The compiler has made it up.
    is_artificial: bool,
    file: usize,
    start: u32,
    end: u32,
    counters: Range<usize>,
    /// The first is the entry, and the second the exit.
    blocks: Vec<Block>,
    arcs: Vec<Arc>,
    /// The arcs that have no counter, each with a block whose other arcs are known by then.
    solution: Vec<(usize, usize)>,
}

#[derive(Clone, Default)]
struct Block {
    entering: Vec<usize>,
    leaving: Vec<usize>,
    /// Each is a file and some of its lines.
    places: Vec<(usize, Vec<u32>)>,
}

struct Arc {
    from: usize,
    to: usize,
    is_counted: bool,
    /// It stands for a call that does not return.
    is_fake: bool,
    falls_through: bool,
}

impl Notes {
    /// `map` has a line of name and number of counters for each function of a running program.
    pub(crate) fn read(bytes: &[u8], map: Option<&[u8]>) -> Parsed<Self> {
        let mut reader = Reader(bytes);
        let (header, folder) = (Header::read(&mut reader, b"oncg")?, text(&mut reader)?);
        reader.u32()?;
        let (mut files, mut functions) = (Vec::new(), Vec::<Function>::new());
        let mut file = |path: &str| match path.starts_with('/') {
            true => intern(&mut files, path),
            false => intern(&mut files, &format!("{folder}/{path}")),
        };
        while !reader.is_empty() {
            let (tag, length) = (reader.u32()?, reader.u32()?);
            let mut record = Reader(reader.bytes(length as usize)?);
            match (tag, functions.last_mut()) {
                (FUNCTION, _) => functions.push(Function::read(record, &mut file)?),
                (BLOCKS, Some(function)) if function.blocks.is_empty() => {
                    let count = record.u32()? as usize;
                    // All blocks but the exit have a record of arcs, which comes next.
                    if !(2..=2 + reader.0.len() / 12).contains(&count) {
                        return Err(NONSENSE);
                    }
                    function.blocks = vec![Block::default(); count];
                }
                (ARCS, Some(function)) => function.read_arcs(record)?,
                (LINES, Some(function)) => function.read_lines(record, &mut file)?,
                _ => {}
            }
        }
        let mut size = 0;
        for function in &mut functions {
            function.counters =
                size..size + function.arcs.iter().filter(|it| it.is_counted).count();
            size = function.counters.end;
            function.solution = function.solve()?;
        }
        let layout = layout(&functions, &String::from_utf8_lossy(map.unwrap_or_default()))?;
        Ok(Self { header, files, size, lines: counting::lines(&functions), functions, layout })
    }

    /// Brings the counters of a running program into the order of the notes.
    pub(crate) fn arrange(&self, mut running: &[i64]) -> Option<Vec<i64>> {
        let mut counters = vec![0; self.size];
        for range in &self.layout {
            counters[range.clone()].copy_from_slice(running.split_off(..range.len())?);
        }
        running.is_empty().then_some(counters)
    }

    /// The file that was compiled, as far as the names tell.
    pub(crate) fn main_file(&self) -> Option<&str> {
        let is_header =
            |file: &&String| file.rsplit('.').next().is_some_and(|it| it.starts_with('h'));
        self.files.iter().find(|file| !is_header(file)).or(self.files.first()).map(String::as_str)
    }
}

impl Header {
    fn read(reader: &mut Reader<'_>, magic: &[u8; 4]) -> Parsed<Self> {
        if reader.array()? != *magic {
            return Err(NONSENSE);
        }
        let version = reader.u32()?;
        // "B42*" is 14.2.
        if version.to_be_bytes()[..2] < b"B2"[..] {
            return Err("it is from a gcc older than 12");
        }
        Ok(Self { version, stamp: reader.u32()?, checksum: reader.u32()? })
    }
}

impl Function {
    fn read(mut record: Reader<'_>, file: &mut impl FnMut(&str) -> usize) -> Parsed<Self> {
        let identity = [record.u32()?, record.u32()?, record.u32()?];
        let (name, is_artificial) = (text(&mut record)?, record.u32()? != 0);
        let (file, start) = (file(&text(&mut record)?), record.u32()?);
        let (_column, end) = (record.u32()?, record.u32()?);
        Ok(Self { identity, name, is_artificial, file, start, end, ..Self::default() })
    }

    fn block(&self, record: &mut Reader<'_>) -> Parsed<usize> {
        Some(record.u32()? as usize).filter(|block| *block < self.blocks.len()).ok_or(NONSENSE)
    }

    fn read_arcs(&mut self, mut record: Reader<'_>) -> Parsed<()> {
        let from = self.block(&mut record)?;
        while !record.is_empty() {
            let (to, flags) = (self.block(&mut record)?, record.u32()?);
            self.blocks[from].leaving.push(self.arcs.len());
            self.blocks[to].entering.push(self.arcs.len());
            let [is_on_tree, is_fake, falls_through] = [1, 2, 4].map(|flag| flags & flag != 0);
            self.arcs.push(Arc { from, to, is_counted: !is_on_tree, is_fake, falls_through });
        }
        Ok(())
    }

    fn read_lines(
        &mut self,
        mut record: Reader<'_>,
        file: &mut impl FnMut(&str) -> usize,
    ) -> Parsed<()> {
        let block = self.block(&mut record)?;
        let places = &mut self.blocks[block].places;
        loop {
            match record.u32()? {
                0 => match text(&mut record)? {
                    end if end.is_empty() => return Ok(()),
                    path => places.push((file(&path), Vec::new())),
                },
                line => places.last_mut().ok_or(NONSENSE)?.1.push(line),
            }
        }
    }
}

fn layout(functions: &[Function], map: &str) -> Parsed<Vec<Range<usize>>> {
    // A star marks a name that the source has given to the assembler.
    let named = functions.iter().map(|it| (it.name.trim_start_matches('*'), &it.counters));
    let named: HashMap<_, _> = named.collect();
    let ranges = map.lines().map(|line| {
        let (name, count) = line.rsplit_once(' ')?;
        named.get(name).copied().filter(|it| count.parse() == Ok(it.len())).cloned()
    });
    ranges.collect::<Option<_>>().ok_or("it does not fit the counters that were compiled")
}

fn text(reader: &mut Reader<'_>) -> Parsed<String> {
    let length = reader.u32()? as usize;
    let bytes = reader.bytes(length)?.split(|byte| *byte == 0).next().unwrap_or_default();
    Ok(String::from_utf8_lossy(bytes).into_owned())
}
