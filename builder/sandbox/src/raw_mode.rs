//! Switches the program's own terminal to raw mode and back, for when a sandbox runs interactively.

use std::io;

use parking_lot::Mutex;
use rustix::termios::{self, OptionalActions, Termios};

/// The terminal's original settings. This is `Some` only while the terminal is in raw mode.
static ORIGINAL_SETTINGS: Mutex<Option<Termios>> = Mutex::new(None);

/// Whether the terminal is in raw mode, in which a printed line has to end with `\r\n`.
pub fn is_terminal_raw() -> bool {
    ORIGINAL_SETTINGS.lock().is_some()
}

/// Whether standard input is a terminal that this process may read. A background process that did would be stopped.
pub fn is_in_foreground() -> bool {
    termios::tcgetpgrp(io::stdin()) == Ok(rustix::process::getpgrp())
}

/// Keeps the terminal on standard input in raw mode until it is dropped.
pub struct RawTerminal(());

impl RawTerminal {
    pub fn enable() -> io::Result<Self> {
        enable().map(Self)
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        restore();
    }
}

/// Switches the terminal on standard input to raw mode.
pub(crate) fn enable() -> io::Result<()> {
    let mut settings = termios::tcgetattr(io::stdin())?;
    *ORIGINAL_SETTINGS.lock() = Some(settings.clone());
    settings.make_raw();
    Ok(termios::tcsetattr(io::stdin(), OptionalActions::Now, &settings)?)
}

/// Restores the terminal's original settings, if it is in raw mode.
pub(crate) fn restore() {
    if let Some(settings) = ORIGINAL_SETTINGS.lock().take() {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &settings);
    }
}
