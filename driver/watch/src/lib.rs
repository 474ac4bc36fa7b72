//! Reads the symbols and the DWARF debug information of an x86-64 program or shared library.
//!
//! Test scripts use this in two ways. They list a binary's functions, variables, types and source
//! lines. And they set *watches*, which report each time that a function or a line runs, with the
//! values of some variables, called *captures*. [`Binary::plan`] turns a watch into a
//! [plan](store_agent::monitoring::WatchPlan) of file offsets and memory loads, so the virtual
//! machine (the *guest*) that carries the watch out needs no debugger and no DWARF.
//!
//! This crate knows nothing about machines or the store. The binary may come from a guest, so any
//! part of it may be malformed.

mod capture;
mod disassembly;
mod dwarf;
mod dwarf_expression;
mod elf;
mod error;
mod functions;
mod lines;
mod listing;
mod location;
mod names;
mod plan;
mod scope;
mod syntax;
mod targets;
#[cfg(test)]
mod tests;
mod typed_location;
mod types;

use std::sync::OnceLock;

pub use crate::elf::ElfHeader;
pub use crate::names::demangle;
pub use crate::plan::{DebuggerStopInfo, PlannedWatch, WatchRequest};
use crate::{dwarf::Dwarf, elf::Elf, functions::FunctionCopy};

/// An error is a message for the author of the test script.
pub type Result<T, E = String> = std::result::Result<T, E>;

/// A parsed program or shared library.
pub struct Binary {
    /// The name that error messages use for the binary.
    name: String,
    /// Advice on getting an unoptimised build with debug information. Error messages end with it.
    rebuild_hint: String,
    elf: Elf,
    dwarf: Dwarf,
    /// The result of [`Self::all_functions`], computed on first use.
    functions: OnceLock<Vec<FunctionCopy>>,
}

impl Binary {
    /// Parses the contents of an ELF file.
    ///
    /// `debug` is the contents of the separate debug file that [`ElfHeader::debug_file`] names.
    /// `package` is the name of the package that the binary belongs to, for error messages.
    pub fn new(
        name: &str,
        bytes: Vec<u8>,
        debug: Option<&[u8]>,
        package: Option<&str>,
    ) -> Result<Self> {
        let elf = Elf::new(bytes, debug).map_err(|reason| format!("{name} {reason}"))?;
        let dwarf = Dwarf::new(debug.unwrap_or(&elf.bytes), &elf);
        let rebuild_hint = match package {
            Some(package) => format!("run with `--variant debug={package}`"),
            None => {
                "build it with `-g -O0`, or run with `--variant debug=NAME` for its package".into()
            }
        };
        Ok(Self { name: name.into(), rebuild_hint, elf, dwarf, functions: OnceLock::new() })
    }

    /// Fails if the binary has no debug information. The message says that `feature` needs it.
    fn require_dwarf(&self, feature: &str) -> Result<()> {
        if self.dwarf.units.is_empty() {
            let Self { name, rebuild_hint, .. } = self;
            return Err(format!(
                "{name} has no debug information, which {feature} needs; {rebuild_hint}"
            ));
        }
        Ok(())
    }
}
