//! What the builder tells a person while it works. Showing it is left to the caller.

/// The kinds of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// Too small to mention.
    Quiet,
    Download {
        bytes: u64,
    },
    /// From a cache.
    Fetch,
    /// To a cache.
    Push,
    Unpack,
    Install,
    Build,
    Test,
}

/// One piece of work.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task {
    pub activity: Activity,
    pub name: String,
}

pub trait Progress: Send + Sync {
    /// The task is ready, and starts when there is room.
    fn queued(&self, task: &Task);
    fn started(&self, task: &Task);
    fn finished(&self, task: &Task);
    /// Whole lines of a task's log.
    fn printed(&self, task: &Task, lines: &str);
    /// A line that stays on the screen.
    fn note(&self, line: &str);
}
