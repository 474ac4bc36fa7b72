//! What all commands have in common that `store run --vm` sends to its virtual machine.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

/// The name of the machine in `lib/pkgs/environment.nix`.
pub(super) const MACHINE: &str = "machine";

/// Quotes any bytes as one word of bash.
pub(super) fn shell_quote(word: &OsStr) -> String {
    format!("$'{}'", word.as_bytes().escape_ascii())
}
