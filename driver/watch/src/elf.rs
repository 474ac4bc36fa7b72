//! Reads the parts of an ELF file other than its tree of debug information: the code segments, the
//! symbols, and the unwind tables that locate a call's stack frame.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use gimli::{BaseAddresses, CfaRule, DebugFrame, EhFrame, UnwindContext, UnwindSection};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{
    Endianness, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, ReadCache, ReadRef,
};
use object::{RelocationFlags, RelocationTarget, elf};
use store_agent::monitoring::{Base, Operand};

use crate::Result;

/// The contents of a section, in the form that `gimli` reads.
pub(crate) type SectionReader = gimli::EndianArcSlice<gimli::LittleEndian>;

/// A compressed section is ignored if it claims to expand to more than this many times its size.
const MAX_COMPRESSION_RATIO: u64 = 200;

/// The facts about an ELF file that are needed before the whole file is read.
pub struct ElfHeader {
    /// The address at which the file's first mapping starts, if the file is not relocated.
    pub first_address: u64,
    /// The path of the separate debug file, relative to `/usr/lib/debug`. It is `None` if the file
    /// has its own debug information, or has no build ID.
    pub debug_file: Option<String>,
}

/// A parsed ELF file. Addresses are those in the file, before any relocation.
pub(crate) struct Elf {
    pub bytes: Vec<u8>,
    code_segments: Vec<CodeSegment>,
    /// The defined symbols, sorted by address.
    pub symbols: Vec<ElfSymbol>,
    /// Whether the only symbols are the exported ones.
    pub is_stripped: bool,
    /// The names of the symbols that the file takes from libraries.
    pub imports: Vec<String>,
    /// Maps a variable's address in this file to the slot of the global offset table in which the
    /// dynamic loader puts its real address.
    pub got_slots: HashMap<u64, u64>,
    /// Whether the Go toolchain built the file.
    pub is_go: bool,
    unwind: UnwindTables,
}

/// An executable segment.
struct CodeSegment {
    addresses: Range<u64>,
    file_offset: u64,
}

/// The call frame information. `eh_frame` is tried first.
struct UnwindTables {
    eh_frame: EhFrame<SectionReader>,
    debug_frame: DebugFrame<SectionReader>,
    bases: BaseAddresses,
}

/// A defined symbol. Its name is still mangled, and has no version suffix.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ElfSymbol {
    pub address: u64,
    pub name: String,
    pub size: u64,
    /// The symbol's type, which is one of the `STT_*` constants.
    pub kind: u8,
}

impl ElfHeader {
    /// Reads only the headers of a file. Returns `None` if it is not an x86-64 program or library.
    pub fn read(file: File) -> Option<Self> {
        let data = ReadCache::new(file);
        let file = parse(&data).ok()?;
        let mut debug_file = None;
        if let Ok(Some([first, rest @ ..])) = file.build_id()
            && file.section_by_name(".debug_info").is_none()
        {
            let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
            debug_file = Some(format!(".build-id/{first:02x}/{rest}.debug"));
        }
        let first_address = loaded_segments(&file).next()?.p_vaddr(file.endian()) & !0xfff;
        Some(Self { first_address, debug_file })
    }
}

impl Elf {
    /// Parses a binary and its optional separate debug file. An error is the end of a sentence
    /// whose subject is the file, such as "is not a program".
    pub(crate) fn new(bytes: Vec<u8>, debug: Option<&[u8]>) -> Result<Self> {
        if bytes.starts_with(b"#!") {
            let line = bytes[2..].split(|byte| *byte == b'\n').next().unwrap_or_default();
            let line: String = String::from_utf8_lossy(line).trim().chars().take(100).collect();
            return Err(format!(
                "is a script for `{line}`; name that program, or the one that it starts"
            ));
        }
        let file = parse(&bytes[..])?;
        let debug = debug.map(parse).transpose()?;
        let debug_source = debug.as_ref().unwrap_or(&file);

        let imports = file
            .dynamic_symbols()
            .filter(ObjectSymbol::is_undefined)
            .filter_map(|symbol| symbol.name().ok().map(str::to_owned))
            .collect();
        let section_address =
            |name| file.section_by_name(name).map_or(0, |section| section.address());
        let unwind = UnwindTables {
            eh_frame: read_section(&file, ".eh_frame").into(),
            debug_frame: read_section(debug_source, ".debug_frame").into(),
            bases: BaseAddresses::default()
                .set_eh_frame(section_address(".eh_frame"))
                .set_text(section_address(".text")),
        };
        Ok(Self {
            code_segments: code_segments(&file),
            symbols: defined_symbols(&file, debug_source),
            is_stripped: debug_source.symbol_table().is_none(),
            imports,
            got_slots: got_slots(&file),
            is_go: file.section_by_name(".go.buildinfo").is_some(),
            unwind,
            bytes,
        })
    }

    /// Returns the symbols of variables, including thread-local ones.
    pub(crate) fn variables(&self) -> impl Iterator<Item = &ElfSymbol> {
        self.symbols.iter().filter(|symbol| [elf::STT_OBJECT, elf::STT_TLS].contains(&symbol.kind))
    }

    /// Converts the address of an instruction to an offset in the file. Returns `None` for an
    /// address outside the code, and for 0, which the linker gives to discarded code.
    pub(crate) fn file_offset(&self, address: u64) -> Option<u64> {
        if address == 0 {
            return None;
        }
        let segment =
            self.code_segments.iter().find(|segment| segment.addresses.contains(&address))?;
        segment.file_offset.checked_add(address - segment.addresses.start)
    }

    /// Returns the machine code at a range of addresses, cut short at the end of the file.
    pub(crate) fn code(&self, range: &Range<u64>) -> Option<&[u8]> {
        let rest = self.bytes.get(self.file_offset(range.start)? as usize..)?;
        Some(&rest[..rest.len().min(range.end.checked_sub(range.start)? as usize)])
    }

    /// Returns the addresses of the function that contains `address`. If the compiler has split the
    /// function, only the part that contains `address` is returned.
    pub(crate) fn function_range(&self, address: u64) -> Option<Range<u64>> {
        let UnwindTables { eh_frame, debug_frame, bases } = &self.unwind;
        let entry = eh_frame
            .fde_for_address(bases, address, EhFrame::cie_from_offset)
            .or_else(|_| debug_frame.fde_for_address(bases, address, DebugFrame::cie_from_offset))
            .ok()?;
        Some(entry.initial_address()..entry.end_address())
    }

    /// Returns how to compute the canonical frame address at an instruction. That address is the
    /// value that the stack pointer had before the current function was called.
    pub(crate) fn frame_address(&self, address: u64) -> Option<Operand> {
        let UnwindTables { eh_frame, debug_frame, bases } = &self.unwind;
        frame_address_in(eh_frame, bases, address)
            .or_else(|| frame_address_in(debug_frame, bases, address))
    }
}

/// Parses an ELF file, and checks that it is a linked binary for x86-64.
pub(crate) fn parse<'a, R: ReadRef<'a>>(data: R) -> Result<ElfFile64<'a, Endianness, R>> {
    if let Ok(file) = ElfFile64::parse(data)
        && file.architecture() == object::Architecture::X86_64
        && file.kind() != object::ObjectKind::Relocatable
    {
        return Ok(file);
    }
    Err("is not a program or a shared library for x86-64".into())
}

/// Returns the decompressed contents of a section. A missing or damaged section reads as empty.
pub(crate) fn read_section(file: &ElfFile64<'_>, name: &str) -> SectionReader {
    let bytes = file
        .section_by_name(name)
        .and_then(|section| section.compressed_data().ok())
        .filter(|stored| {
            stored.uncompressed_size / MAX_COMPRESSION_RATIO <= stored.data.len() as u64
        })
        .and_then(|stored| stored.decompress().ok())
        .unwrap_or_default();
    SectionReader::new(Arc::from(&*bytes), gimli::LittleEndian)
}

fn loaded_segments<'a, R: ReadRef<'a>>(
    file: &ElfFile64<'a, Endianness, R>,
) -> impl Iterator<Item = &'a elf::ProgramHeader64<Endianness>> {
    file.elf_program_headers().iter().filter(|header| header.p_type(file.endian()) == elf::PT_LOAD)
}

fn code_segments(file: &ElfFile64<'_>) -> Vec<CodeSegment> {
    let endian = file.endian();
    loaded_segments(file)
        .filter(|header| header.p_flags(endian) & elf::PF_X != 0)
        .map(|header| {
            let start = header.p_vaddr(endian);
            CodeSegment {
                addresses: start..start.saturating_add(header.p_filesz(endian)),
                file_offset: header.p_offset(endian),
            }
        })
        .collect()
}

/// Merges the full symbol table of `debug_source` with the dynamic symbols of `file`.
fn defined_symbols<'a>(file: &ElfFile64<'a>, debug_source: &ElfFile64<'a>) -> Vec<ElfSymbol> {
    let mut symbols = Vec::new();
    for symbol in debug_source.symbols().chain(file.dynamic_symbols()) {
        let Ok(name) = symbol.name() else { continue };
        // A symbol's version follows its name, after an `@`.
        let name = name.split_once('@').map_or(name, |(name, _version)| name);
        if !symbol.is_undefined() && !name.is_empty() {
            symbols.push(ElfSymbol {
                address: symbol.address(),
                name: name.into(),
                size: symbol.size(),
                kind: symbol.elf_symbol().st_type(),
            });
        }
    }
    symbols.sort();
    symbols.dedup();
    symbols
}

/// Finds the global offset table's slot for each variable that the file defines and exports.
///
/// A program that refers to a library's variable gets its own copy of it, and the library then uses
/// that copy too. So the live value may not be at the variable's address in the library.
fn got_slots(file: &ElfFile64<'_>) -> HashMap<u64, u64> {
    let wanted = RelocationFlags::Elf { r_type: elf::R_X86_64_GLOB_DAT };
    let mut slots = HashMap::new();
    let Some(relocations) = file.dynamic_relocations() else { return slots };
    let Some(symbols) = file.dynamic_symbol_table() else { return slots };
    for (slot, relocation) in relocations {
        if relocation.flags() == wanted
            && let RelocationTarget::Symbol(index) = relocation.target()
            && let Ok(symbol) = symbols.symbol_by_index(index)
            && !symbol.is_undefined()
        {
            slots.insert(symbol.address(), slot);
        }
    }
    slots
}

/// Looks up the canonical frame address in one unwind table. Only a general-purpose register plus
/// an offset is supported.
fn frame_address_in<S: UnwindSection<SectionReader>>(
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
