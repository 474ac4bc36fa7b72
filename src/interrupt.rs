//! Leaves nothing behind, whether the command ends or is interrupted.
//!
//! SIGKILL needs no help: sandboxes and mounts watch for this process's end themselves, and the
//! next command sweeps its scratch folders.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use store_core::{CancellationToken, Context, Result, Store};
use store_eval::Interrupter;

/// The process's store. Whoever holds the lock decides how the process ends.
static STORE: Mutex<Option<Arc<Store>>> = Mutex::new(None);

static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// An interrupt is how this command ends.
static IS_EXPECTED: AtomicBool = AtomicBool::new(false);

/// Takes the next Ctrl-C, in place of the process.
static DIVERSION: Mutex<Option<Interrupter>> = Mutex::new(None);

/// While it lasts, the first Ctrl-C stops only an evaluation. A second ends the process as ever.
pub(crate) struct Diversion(Interrupter);

impl Diversion {
    pub(crate) fn to(evaluation: Interrupter) -> Self {
        *DIVERSION.lock().unwrap_or_else(PoisonError::into_inner) = Some(evaluation.clone());
        Self(evaluation)
    }
}

impl Drop for Diversion {
    fn drop(&mut self) {
        *DIVERSION.lock().unwrap_or_else(PoisonError::into_inner) = None;
        self.0.resume();
    }
}

fn is_diverted(signal: i32) -> bool {
    let mut diversion = DIVERSION.lock().unwrap_or_else(PoisonError::into_inner);
    diversion.take_if(|_| signal == SIGINT).inspect(Interrupter::interrupt).is_some()
}

/// While this lasts and once a test has started, an interrupt only cancels the work, so that the command
/// can write its report. The process then ends when this is dropped, at a second Ctrl-C, or after [`GRACE`].
pub(crate) struct Grace;

const GRACE: Duration = Duration::from_secs(10);

/// A Ctrl-C that follows an interrupt within this time is taken for the same interrupt. GNU timeout and
/// other wrappers signal their child and then its process group, so one interrupt arrives twice.
const DUPLICATE_WINDOW: Duration = Duration::from_millis(500);

/// The token that cancels the work.
static WORK: Mutex<Option<CancellationToken>> = Mutex::new(None);

/// The signal that has cancelled the work, and when it came.
static DEFERRED: OnceLock<(i32, Instant)> = OnceLock::new();

impl Grace {
    pub(crate) fn cancelling(work: CancellationToken) -> Self {
        *WORK.lock().unwrap_or_else(PoisonError::into_inner) = Some(work);
        Self
    }
}

impl Drop for Grace {
    fn drop(&mut self) {
        *WORK.lock().unwrap_or_else(PoisonError::into_inner) = None;
        if let Some(&(signal, _)) = DEFERRED.get() {
            die(signal);
        }
    }
}

pub(crate) fn is_deferred() -> bool {
    DEFERRED.get().is_some()
}

/// Returns whether the process is to go on for now.
fn defer(signal: i32) -> bool {
    if let Some((_, first)) = DEFERRED.get() {
        // Only a person who presses Ctrl-C again is asking to end at once.
        return signal != SIGINT || first.elapsed() < DUPLICATE_WINDOW;
    }
    let mut work = WORK.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(token) = work.take().filter(|_| crate::unfinished::has_started_test()) else {
        return false;
    };
    DEFERRED.get_or_init(|| (signal, Instant::now()));
    token.cancel();
    thread::spawn(move || {
        thread::sleep(GRACE);
        die(signal)
    });
    true
}

/// The signals that ask a program to end. A hangup that `nohup` has had ignored stays so.
pub(crate) fn signals() -> Result<Signals> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    let hangup = (ignored & (1 << (SIGHUP - 1)) == 0).then_some(SIGHUP);
    Signals::new([SIGINT, SIGTERM].into_iter().chain(hangup)).context("handle signals")
}

/// From now on, an interrupt stops every sandbox and closes `store` before the process dies.
pub(crate) fn guard(store: Arc<Store>) -> Result<()> {
    *STORE.lock().unwrap_or_else(PoisonError::into_inner) = Some(store);
    let mut signals = signals()?;
    thread::spawn(move || signals.forever().find(|&it| !is_diverted(it) && !defer(it)).map(die));
    Ok(())
}

fn die(signal: i32) {
    finish();
    if IS_EXPECTED.load(Ordering::Relaxed) {
        std::process::exit(0);
    }
    crate::ui::say("interrupted");
    // Dying of the signal tells a calling shell to stop too.
    let _ = signal_hook::low_level::emulate_default_handler(signal);
    std::process::exit(128 + signal);
}

/// From now on, an interrupt is the command's ordinary end.
pub(crate) fn expect() {
    IS_EXPECTED.store(true, Ordering::Relaxed);
}

/// Has an unfinished file, or a folder of the command's own, removed when the process ends.
pub(crate) fn remove_at_end(file: &Path) {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner).push(file.to_owned());
}

/// Cleans up. It returns only once in a process, so an interrupted command reports no failure.
pub(crate) fn finish() {
    let store = STORE.lock().unwrap_or_else(PoisonError::into_inner);
    crate::ui::close();
    if let Some(store) = &*store {
        store.stop_recording_failures();
    }
    store_sandbox::kill_all();
    store_remote::cancel_all();
    store.iter().for_each(|store| store.close());
    let unfinished = UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner);
    unfinished.iter().for_each(|file| drop(store_core::files::remove(file)));
    std::mem::forget(store);
}
