//! Results on standard output, and progress on standard error: a live line on a terminal, and plain
//! lines elsewhere.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use store_builder::{Activity, Progress, Task};
use store_core::{Context, Result};

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);

pub(crate) struct Ui;

#[derive(Default)]
struct State {
    running: Vec<Task>,
    /// In bytes: what has been downloaded, and that with what is still to be.
    downloaded: u64,
    to_download: u64,
    line: Option<ProgressBar>,
    closed: bool,
}

/// Writes a result, and a newline.
pub(crate) fn print(text: impl AsRef<[u8]>) -> Result<()> {
    print_exactly(&[text.as_ref(), b"\n"].concat())
}

pub(crate) fn print_exactly(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.to("write the result"),
    }
}

/// Writes lines to standard error. They may quote a guest or a build, so none steers the terminal.
pub(crate) fn say(text: &str) {
    state().say(text);
}

/// Takes the live line away, and shows no more progress.
pub(crate) fn close() {
    let mut state = state();
    state.closed = true;
    state.redraw();
}

impl Progress for Ui {
    fn queued(&self, task: &Task) {
        if let Activity::Download { bytes } = task.activity {
            state().to_download += bytes;
        }
    }

    fn started(&self, task: &Task) {
        let mut state = state();
        if task.activity == Activity::Quiet || state.closed {
            return;
        }
        if !matches!(task.activity, Activity::Download { .. }) {
            state.say(&describe(task));
        } else if !io::stderr().is_terminal() {
            state.say(&(describe(task) + &state.downloads()));
        }
        state.running.push(task.clone());
        state.redraw();
    }

    fn finished(&self, task: &Task) {
        let mut state = state();
        if let Activity::Download { bytes } = task.activity {
            state.downloaded += bytes;
        }
        if let Some(index) = state.running.iter().position(|running| running == task) {
            state.running.remove(index);
            state.redraw();
        }
    }

    fn note(&self, line: &str) {
        let state = state();
        if !state.closed {
            state.say(line);
        }
    }
}

impl State {
    fn say(&self, text: &str) {
        let text = text.strip_suffix('\r').unwrap_or(text).replace("\r\n", "\n");
        let is_harmless = |c: char| !c.is_control() || c == '\n' || c == '\t';
        let text =
            text.chars().map(|c| if is_harmless(c) { c } else { char::REPLACEMENT_CHARACTER });
        let text: String = text.chain(['\n']).collect();
        // With standard error gone there is nobody left to tell.
        let write = || drop(io::stderr().write_all(text.as_bytes()));
        self.line.as_ref().map_or_else(write, |line| line.suspend(write));
    }

    /// For the end of a line. Not every download knows its size.
    fn downloads(&self) -> String {
        match self.to_download {
            0 => String::new(),
            all => format!(" ({} of {} done)", HumanBytes(self.downloaded), HumanBytes(all)),
        }
    }

    fn redraw(&mut self) {
        if self.running.is_empty() || self.closed || !io::stderr().is_terminal() {
            self.line.take().inspect(|line| line.finish_and_clear());
            return;
        }
        let others =
            self.running.iter().filter(|t| !matches!(t.activity, Activity::Download { .. }));
        let mut parts: Vec<_> = others.map(describe).collect();
        if parts.len() < self.running.len() {
            parts.insert(0, format!("downloading{}", self.downloads()));
        }
        let line = self.line.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}");
            let line = ProgressBar::new_spinner().with_style(style.expect("the template is valid"));
            line.enable_steady_tick(Duration::from_millis(120));
            line
        });
        line.set_message(parts.join(", "));
    }
}

/// Such as "building greetd".
pub(crate) fn describe(task: &Task) -> String {
    let verb = match task.activity {
        Activity::Download { .. } => "downloading",
        Activity::Unpack => "unpacking",
        Activity::Install => "installing",
        Activity::Quiet | Activity::Build => "building",
        Activity::Test => "testing",
    };
    format!("{verb} {}", task.name)
}

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}
