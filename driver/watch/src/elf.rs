//! The parts of an ELF file other than its DWARF: segments, symbols, and how to find a call's frame.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;

use gimli::{BaseAddresses, CfaRule, DebugFrame, EhFrame, UnwindContext, UnwindSection};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{
    Endianness, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, ReadCache, ReadRef,
};
use object::{RelocationFlags, RelocationTarget, elf};
use store_agent::monitoring::{Base, Operand};

use crate::Result;
use crate::dwarf::{Reader, section};

/// What a debugger has to know of a file before it reads that.
pub struct Header {
    /// Where its first mapping would start, were it not moved.
    pub first_address: u64,
    /// Its separate debug information, under `/usr/lib/debug`.
    pub debug_file: Option<String>,
}

pub(crate) struct Elf {
    pub bytes: Vec<u8>,
    /// The addresses of each one that has code, and its offset in the file.
    segments: Vec<(Range<u64>, u64)>,
    pub symbols: Vec<Symbol>,
    /// It has only the symbols that it exports.
    pub is_stripped: bool,
    pub imports: Vec<String>,
    /// By a variable's address here, where the loader puts the one that it really has.
    pub indirections: HashMap<u64, u64>,
    pub is_go: bool,
    frames: (EhFrame<Reader>, DebugFrame<Reader>, BaseAddresses),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Symbol {
    pub address: u64,
    pub name: String,
    pub size: u64,
    /// One of `STT_*`.
    pub kind: u8,
}

impl Header {
    /// `None` for what is not a program or a library.
    pub fn read(file: File) -> Option<Self> {
        let data = ReadCache::new(file);
        let file = parse(&data).ok()?;
        let id = file.build_id().ok().flatten().and_then(<[u8]>::split_first);
        let debug_file = id.map(|(first, rest)| {
            let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
            format!(".build-id/{first:02x}/{rest}.debug")
        });
        let debug_file = debug_file.filter(|_| file.section_by_name(".debug_info").is_none());
        let first_address = loaded(&file).next()?.p_vaddr(file.endian()) & !0xfff;
        Some(Self { first_address, debug_file })
    }
}

impl Elf {
    /// An error is the end of a sentence about the file.
    pub(crate) fn new(bytes: Vec<u8>, debug: Option<&[u8]>) -> Result<Self> {
        if bytes.starts_with(b"#!") {
            let line = bytes[2..].split(|byte| *byte == b'\n').next().unwrap_or_default();
            let line: String = String::from_utf8_lossy(line).trim().chars().take(100).collect();
            return Err(format!(
                "is a script for `{line}`; name that program, or the one that it starts"
            ));
        }
        let (file, debug) = (parse(&bytes[..])?, debug.map(parse).transpose()?);
        let order = file.endian();
        let code = loaded(&file).filter(|it| it.p_flags(order) & elf::PF_X != 0).map(|it| {
            let start = it.p_vaddr(order);
            (start..start.saturating_add(it.p_filesz(order)), it.p_offset(order))
        });
        let full = debug.as_ref().unwrap_or(&file);
        let defined = full.symbols().chain(file.dynamic_symbols()).filter(|it| !it.is_undefined());
        let symbols = defined.filter_map(|it| {
            // The version of a symbol follows its name.
            let name = it.name().ok()?.split('@').next().filter(|name| !name.is_empty())?.into();
            Some(Symbol {
                address: it.address(),
                name,
                size: it.size(),
                kind: it.elf_symbol().st_type(),
            })
        });
        let mut symbols: Vec<_> = symbols.collect();
        symbols.sort();
        symbols.dedup();
        let imports = file.dynamic_symbols().filter(ObjectSymbol::is_undefined);
        let imports = imports.filter_map(|it| it.name().ok().map(str::to_owned)).collect();

        let start = |name| file.section_by_name(name).map_or(0, |section| section.address());
        let bases =
            BaseAddresses::default().set_eh_frame(start(".eh_frame")).set_text(start(".text"));
        let frames =
            (section(&file, ".eh_frame").into(), section(full, ".debug_frame").into(), bases);
        let (segments, indirections) = (code.collect(), indirections(&file));
        let is_stripped = full.symbol_table().is_none();
        let is_go = file.section_by_name(".go.buildinfo").is_some();
        Ok(Self { bytes, segments, symbols, is_stripped, imports, indirections, is_go, frames })
    }

    /// The symbols of data, with those that are a thread's own.
    pub(crate) fn variables(&self) -> impl Iterator<Item = &Symbol> {
        self.symbols.iter().filter(|it| [elf::STT_OBJECT, elf::STT_TLS].contains(&it.kind))
    }

    /// In the file, for an address of code.
    pub(crate) fn offset(&self, address: u64) -> Option<u64> {
        let (range, offset) = self.segments.iter().find(|(range, _)| range.contains(&address))?;
        offset.checked_add(address - range.start).filter(|_| address != 0)
    }

    pub(crate) fn code(&self, range: &Range<u64>) -> Option<&[u8]> {
        let rest = self.bytes.get(self.offset(range.start)? as usize..)?;
        Some(&rest[..rest.len().min(range.end.checked_sub(range.start)? as usize)])
    }

    /// The function around an address, or the part of it that lies there.
    pub(crate) fn extent(&self, address: u64) -> Option<Range<u64>> {
        let (usual, other, bases) = &self.frames;
        let entry = usual.fde_for_address(bases, address, EhFrame::cie_from_offset);
        let entry =
            entry.or_else(|_| other.fde_for_address(bases, address, DebugFrame::cie_from_offset));
        entry.ok().map(|entry| entry.initial_address()..entry.end_address())
    }

    /// The stack pointer before the call that has led to this address.
    pub(crate) fn frame(&self, address: u64) -> Option<Operand> {
        let (usual, other, bases) = &self.frames;
        frame(usual, bases, address).or_else(|| frame(other, bases, address))
    }
}

pub(crate) fn parse<'a, R: ReadRef<'a>>(data: R) -> Result<ElfFile64<'a, Endianness, R>> {
    let file =
        ElfFile64::parse(data).ok().filter(|it| it.architecture() == object::Architecture::X86_64);
    let file = file.filter(|it| it.kind() != object::ObjectKind::Relocatable);
    file.ok_or_else(|| "is not a program or a shared library for x86-64".into())
}

fn loaded<'a, R: ReadRef<'a>>(
    file: &ElfFile64<'a, Endianness, R>,
) -> impl Iterator<Item = &'a elf::ProgramHeader64<Endianness>> {
    file.elf_program_headers().iter().filter(|it| it.p_type(file.endian()) == elf::PT_LOAD)
}

/// A program that names a library's variable gets a copy of it, which the library then uses too.
fn indirections(file: &ElfFile64<'_>) -> HashMap<u64, u64> {
    let wanted = RelocationFlags::Elf { r_type: elf::R_X86_64_GLOB_DAT };
    let all = file.dynamic_relocations().into_iter().flatten();
    let slots = all.filter(|(_, it)| it.flags() == wanted).filter_map(|(slot, it)| {
        let RelocationTarget::Symbol(index) = it.target() else { return None };
        let symbol = file.dynamic_symbol_table()?.symbol_by_index(index).ok()?;
        (!symbol.is_undefined()).then(|| (symbol.address(), slot))
    });
    slots.collect()
}

fn frame<S: UnwindSection<Reader>>(
    table: &S,
    bases: &BaseAddresses,
    address: u64,
) -> Option<Operand> {
    let context = &mut UnwindContext::new();
    match *table.unwind_info_for_address(bases, context, address, S::cie_from_offset).ok()?.cfa() {
        CfaRule::RegisterAndOffset { register, offset } if register.0 < 16 => {
            Some(Operand::new(Base::Register(register.0), offset))
        }
        _ => None,
    }
}
