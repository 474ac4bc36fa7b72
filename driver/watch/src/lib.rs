//! What a program or a library says of itself, in its symbols and its DWARF: as lists for a script,
//! and as the [plan](store_agent::monitoring::Plan) of a watch.
//!
//! It knows x86-64, and nothing of machines or of the store. The file may come from a guest, so any
//! part of it may be nonsense.

mod capture;
mod code;
mod dwarf;
mod elf;
mod functions;
mod lines;
mod listing;
mod location;
mod names;
mod object;
mod plan;
mod scope;
mod spots;
mod syntax;
#[cfg(test)]
mod tests;
mod types;

use std::sync::OnceLock;

pub use crate::elf::Header;
pub use crate::names::demangle;
pub use crate::plan::{Planned, Stops, Wish};
use crate::{dwarf::Dwarf, elf::Elf, functions::Function};

/// An error is a sentence for the script's author.
pub type Result<T, E = String> = std::result::Result<T, E>;

pub struct Binary {
    /// For messages.
    name: String,
    /// The way out where it lacks debug information, or is optimised.
    remedy: String,
    elf: Elf,
    dwarf: Dwarf,
    functions: OnceLock<Vec<Function>>,
}

impl Binary {
    /// `debug` is the file that [`Header::debug_file`] names. `package` is the one that it is a part of.
    pub fn new(
        name: &str,
        bytes: Vec<u8>,
        debug: Option<&[u8]>,
        package: Option<&str>,
    ) -> Result<Self> {
        let elf = Elf::new(bytes, debug).map_err(|why| format!("{name} {why}"))?;
        let dwarf = Dwarf::new(debug.unwrap_or(&elf.bytes), &elf);
        let remedy = match package {
            Some(package) => format!("run with `--variant debug={package}`"),
            None => {
                "build it with `-g -O0`, or run with `--variant debug=NAME` for its package".into()
            }
        };
        Ok(Self { name: name.into(), remedy, elf, dwarf, functions: OnceLock::new() })
    }

    /// Fails if it has no debug information, which `what` needs.
    fn need_dwarf(&self, what: &str) -> Result<()> {
        let Self { name, remedy, .. } = self;
        match self.dwarf.units.is_empty() {
            true => Err(format!("{name} has no debug information, which {what} needs; {remedy}")),
            false => Ok(()),
        }
    }
}
