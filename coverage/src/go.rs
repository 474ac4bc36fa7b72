//! What `go build -cover` gives: a program's blocks (`covmeta.*`), and their counters (`covcounters.*`).

use std::collections::BTreeMap;

use crate::Parsed;
use crate::reader::{NONSENSE, Reader, SHORT, hex};
use crate::unit::{LINE_LIMIT, Point, Sink, intern};

pub(crate) const META_MAGIC: &[u8; 4] = b"\0cvm";
pub(crate) const COUNTERS_MAGIC: &[u8; 4] = b"\0cwm";
/// Ours. The hash of the meta-data follows, and then the counters as a running program has them.
pub(crate) const MEMORY_MAGIC: &[u8; 8] = b"store-go";

pub(crate) struct Meta {
    pub id: String,
    pub files: Vec<String>,
    pub size: usize,
    /// The hash of each package, which its program holds too.
    pub hashes: Vec<[u8; 16]>,
    packages: Vec<Vec<Function>>,
}

struct Function {
    name: String,
    file: usize,
    first: usize,
    /// The first and the last line of each block.
    blocks: Vec<(u32, u32)>,
}

/// The functions that have run, each with the position of its package and its own.
pub(crate) struct Counters {
    pub id: String,
    functions: Vec<(u32, u32, Vec<u32>)>,
}

impl Meta {
    pub(crate) fn read(bytes: &[u8]) -> Parsed<Self> {
        let mut reader = Reader(bytes);
        let (_magic_and_version, length, count) = (reader.u64()?, reader.u64()?, reader.u64()?);
        if length != bytes.len() as u64 {
            return Err(SHORT);
        }
        let (id, _rest) = (hex(reader.bytes(16)?), reader.bytes(16)?);
        let mut meta = Self { id, files: vec![], size: 0, hashes: vec![], packages: vec![] };
        for _ in 0..count {
            meta.read_package(bytes.get(reader.u64()? as usize..).ok_or(SHORT)?)?;
        }
        Ok(meta)
    }

    fn read_package(&mut self, bytes: &[u8]) -> Parsed<()> {
        let mut reader = Reader(bytes);
        let (_length_and_names, hash) = (reader.bytes(16)?, reader.array()?);
        let (_padding_and_files, count) = (reader.u64()?, reader.u32()?);
        let mut offsets = Reader(reader.bytes(4 * count as usize)?);
        let strings = (0..reader.count()?).map(|_| reader.text()).collect::<Parsed<Vec<_>>>()?;
        let mut functions = Vec::new();
        while !offsets.is_empty() {
            let mut reader = Reader(bytes.get(offsets.u32()? as usize..).ok_or(SHORT)?);
            let count = reader.count()?;
            let mut string = || strings.get(reader.small()? as usize).ok_or(NONSENSE);
            let (name, file) = (string()?.clone(), intern(&mut self.files, string()?));
            let blocks = (0..count).map(|_| {
                let (start, _, end) = (reader.small()?, reader.small()?, reader.small()?);
                let (_column, statements) = (reader.small()?, reader.small()?);
                // Such a range is empty.
                let end = if statements == 0 { 0 } else { end };
                if end < LINE_LIMIT { Ok((start, end)) } else { Err(NONSENSE) }
            });
            functions.push(Function {
                name,
                file,
                first: self.size,
                blocks: blocks.collect::<Parsed<_>>()?,
            });
            self.size += count;
        }
        self.hashes.push(hash);
        self.packages.push(functions);
        Ok(())
    }

    pub(crate) fn arrange(&self, counters: &Counters) -> Option<Vec<i64>> {
        let mut all = vec![0; self.size];
        for (package, function, own) in &counters.functions {
            let function = self.packages.get(*package as usize)?.get(*function as usize)?;
            let place = all[function.first..]
                .get_mut(..own.len())
                .filter(|_| own.len() == function.blocks.len())?;
            place.iter_mut().zip(own).for_each(|(sum, count)| *sum += i64::from(*count));
        }
        Some(all)
    }

    /// Go counts blocks, and no branches. A line has the highest count of its blocks.
    pub(crate) fn visit<'a>(&'a self, counters: &[i64], sink: Sink<'a, '_>) {
        let mut lines = BTreeMap::new();
        for Function { name, file, first, blocks } in self.packages.iter().flatten() {
            let Some(line) = blocks.iter().map(|it| it.0).min() else { continue };
            let end = blocks.iter().map(|it| it.1).fold(line, u32::max);
            sink(*file, Point::Function { line, name, end }, counters[*first]);
            for (&(start, end), count) in blocks.iter().zip(&counters[*first..]) {
                for line in start..=end {
                    let highest = lines.entry((*file, line)).or_insert(0);
                    *highest = *count.max(highest);
                }
            }
        }
        lines.into_iter().for_each(|((file, line), count)| sink(file, Point::Line(line), count));
    }
}

impl Counters {
    /// Reads the file that a program writes when it ends.
    pub(crate) fn read(bytes: &[u8]) -> Parsed<Self> {
        let mut footer = Reader(&bytes[bytes.len().saturating_sub(16)..]);
        if footer.array()? != *COUNTERS_MAGIC {
            return Err(SHORT);
        }
        let (mut reader, mut functions) = (Reader(bytes), Vec::new());
        let (_magic_and_version, id) = (reader.u64()?, hex(reader.bytes(16)?));
        let is_plain = reader.array::<8>()?[0] == 1;
        for _ in 0..footer.u32().and_then(|_padding| footer.u32())? {
            let (count, strings, arguments) = (reader.u64()?, reader.u32()?, reader.u32()?);
            reader.bytes(strings as usize + arguments as usize)?;
            reader.bytes((bytes.len() - reader.0.len()).wrapping_neg() % 4)?;
            let mut next = || if is_plain { reader.u32() } else { reader.small() };
            for _ in 0..count {
                let (size, package, function) = (next()?, next()?, next()?);
                functions.push((
                    package,
                    function,
                    (0..size).map(|_| next()).collect::<Parsed<_>>()?,
                ));
            }
            reader.bytes(16)?;
        }
        Ok(Self { id, functions })
    }

    /// There, a function that has not run is all zeros, and packages are numbered from 1.
    pub(crate) fn read_memory(bytes: &[u8]) -> Parsed<Self> {
        let (mut reader, mut functions) = (Reader(bytes), Vec::new());
        let (_magic, id) = (reader.u64()?, hex(reader.bytes(16)?));
        while let Ok(size) = reader.u32() {
            if size != 0 {
                let (package, function) = (reader.u32()? as i32, reader.u32()?);
                let own = (0..size).map(|_| reader.u32()).collect::<Parsed<_>>()?;
                // The others are of Go's runtime, or have only just been entered.
                functions.extend((package > 0).then(|| (package as u32 - 1, function, own)));
            }
        }
        Ok(Self { id, functions })
    }
}
