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
    /// Each with the last line that it printed.
    running: Vec<(Task, String)>,
    /// Of the tasks that are not downloads.
    done: usize,
    queued: usize,
    shows_logs: bool,
    /// In bytes: what has been downloaded, and that with what is still to be.
    downloaded: u64,
    to_download: u64,
    line: Option<ProgressBar>,
    closed: bool,
    /// Something else may write to the terminal.
    is_plain: bool,
}

/// Writes a result, and a newline.
pub(crate) fn print(text: impl AsRef<[u8]>) -> Result<()> {
    print_exactly(&[text.as_ref(), b"\n"].concat())
}

pub(crate) fn print_exactly(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("write the result"),
    }
}

/// Writes lines to standard error. They may quote a guest or a build, so none steers the terminal.
pub(crate) fn say(text: &str) {
    state().say(text);
}

/// Whether to show each line that a build prints.
pub(crate) fn show_logs(shows: bool) {
    state().shows_logs = shows;
}

/// From now on there is no live line.
pub(crate) fn keep_plain() {
    state().is_plain = true;
}

/// Text that cannot steer a terminal.
pub(crate) fn harmless(text: &str) -> String {
    let is_harmless = |c: char| !c.is_control() || c == '\n' || c == '\t';
    let text = text.replace("\r\n", "\n");
    text.chars().map(|c| if is_harmless(c) { c } else { char::REPLACEMENT_CHARACTER }).collect()
}

/// A bar for so many steps, which shows only on a terminal and goes when it is dropped.
pub(crate) fn bar(what: &'static str, steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {pos}/{len} {wide_bar}");
    ProgressBar::new(steps as u64)
        .with_style(style.expect("the template is valid"))
        .with_message(what)
}

/// Such as "1 object" and "2 objects".
pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Takes the live line away, and shows no more progress.
pub(crate) fn close() {
    let mut state = state();
    state.closed = true;
    state.redraw();
}

impl Progress for Ui {
    fn queued(&self, task: &Task) {
        match task.activity {
            Activity::Download { bytes } => state().to_download += bytes,
            Activity::Quiet => {}
            _ => state().queued += 1,
        }
    }

    fn started(&self, task: &Task) {
        if task.activity == Activity::Test {
            crate::unfinished::test_has_started();
        }
        let mut state = state();
        if task.activity == Activity::Quiet || state.closed {
            return;
        }
        if !matches!(task.activity, Activity::Download { .. }) {
            state.say(&describe(task));
        } else if !io::stderr().is_terminal() {
            state.say(&(describe(task) + &state.downloads()));
        }
        state.running.push((task.clone(), String::new()));
        state.redraw();
    }

    fn finished(&self, task: &Task) {
        let mut state = state();
        match task.activity {
            Activity::Download { bytes } => state.downloaded += bytes,
            Activity::Quiet => {}
            _ => state.done += 1,
        }
        if let Some(index) = state.running.iter().position(|(running, _)| running == task) {
            state.running.remove(index);
            state.redraw();
        }
    }

    fn printed(&self, task: &Task, lines: &str) {
        let mut state = state();
        if state.shows_logs && !state.closed {
            let lines: Vec<_> =
                lines.lines().map(|line| format!("{}> {line}", task.name)).collect();
            state.say(&lines.join("\n"));
        } else if state.line.is_some()
            && let Some(last) = lines.rsplit(['\n', '\r']).map(str::trim).find(|it| !it.is_empty())
            && let Some((_, shown)) = state.running.iter_mut().find(|(running, _)| running == task)
        {
            *shown = harmless(last).replace('\t', " ").chars().take(200).collect();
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
        let text = harmless(text.strip_suffix('\r').unwrap_or(text)) + "\n";
        let is_raw = store_sandbox::is_raw() && io::stderr().is_terminal();
        let text = if is_raw { text.replace('\n', "\r\n") } else { text };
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
        if self.running.is_empty() || self.closed || self.is_plain || !io::stderr().is_terminal() {
            self.line.take().inspect(|line| line.finish_and_clear());
            return;
        }
        let is_download = |task: &Task| matches!(task.activity, Activity::Download { .. });
        let others = self.running.iter().filter(|(task, _)| !is_download(task));
        let mut parts: Vec<_> = others.clone().map(|(task, _)| describe(task)).collect();
        if parts.len() < self.running.len() {
            parts.insert(0, format!("downloading{}", self.downloads()));
        }
        let count = if self.queued > 1 {
            format!("[{}/{}] ", self.done, self.queued)
        } else {
            String::new()
        };
        let said = others.map(|(_, line)| line).find(|line| !line.is_empty());
        let message =
            count + &parts.join(", ") + &said.map_or(String::new(), |it| format!(": {it}"));
        let line = self.line.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}");
            let line = ProgressBar::new_spinner().with_style(style.expect("the template is valid"));
            line.enable_steady_tick(Duration::from_millis(120));
            line
        });
        line.set_message(message);
    }
}

/// Such as "building greetd".
pub(crate) fn describe(task: &Task) -> String {
    let verb = match task.activity {
        Activity::Download { .. } => "downloading",
        Activity::Fetch => "fetching",
        Activity::Push => "pushing",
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
