//! Telling what changes in a machine, and taking it back.

use serde::{Deserialize, Serialize};

/// A folder for the host's own use. Nothing in it is tracked.
pub const DESK: &str = "/run/store/desk";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Tracking {
    /// Writes a file of this name in [`DESK`].
    Give(String, #[serde(with = "serde_bytes")] Vec<u8>),
    /// Takes a first look, which is mark 0. What matches the noise is never told.
    Begin(Vec<Ignore>),
    /// Gives the encoded [`Sight`] of what has changed since the last look.
    Look,
    /// Makes the last look the mark of this number, in the place of that and all later ones.
    Mark(usize),
    /// Puts all back as it was at that mark. The status is 0 if that could be done.
    Return(usize),
}

/// A pattern of names whose changes are noise.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Ignore {
    pub subject: Subject,
    pub pattern: String,
    pub scope: Scope,
}

/// Which changes of the matching names are noise.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scope {
    Everything,
    /// Files may come, go and change. Permissions still count, and so do the topmost folders.
    Contents,
    /// A file may be written again with the same bytes.
    Rewrites,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Sight {
    pub changes: Vec<Change>,
    /// How many more there are.
    pub omitted: usize,
    /// Not even noise has changed.
    pub is_same: bool,
    /// Processes run that are not noise.
    pub has_programs: bool,
    /// One of those processes is new, and is not the child of another.
    pub has_new_program: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub subject: Subject,
    /// A path, a command line, or the like.
    pub name: String,
    pub how: How,
    /// Such as "0644 → 0600", or the lines that differ.
    pub detail: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Subject {
    File,
    Unit,
    Process,
    Port,
    Mount,
    Route,
    Interface,
    Address,
    Sysctl,
    Hostname,
    Firewall,
    /// A rule of policy routing.
    Rule,
    Neighbour,
    /// A qdisc, a class or a filter of traffic control.
    Traffic,
    Module,
    /// A block device, or a swap area.
    Device,
    /// A System V message queue, semaphore set or shared memory segment.
    Ipc,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum How {
    Added,
    Removed,
    /// Another has taken its place, under the same name.
    Replaced,
    Content,
    /// With the same bytes.
    Rewritten,
    Mode,
    Owner,
    /// What a link leads to.
    Target,
    /// Extended attributes, such as capabilities and ACLs.
    Attributes,
}

impl Ignore {
    /// Whether a change is noise. `is_folder` says that a folder has been added or removed.
    pub fn covers(&self, change: &Change, is_folder: bool) -> bool {
        if change.subject != self.subject || !matches(&self.pattern, &change.name) {
            return false;
        }
        match self.scope {
            Scope::Everything => true,
            Scope::Rewrites => change.how == How::Rewritten,
            Scope::Contents if is_folder => {
                change.name.rsplit_once('/').is_some_and(|(above, _)| matches(&self.pattern, above))
            }
            Scope::Contents => !matches!(change.how, How::Mode | How::Owner | How::Attributes),
        }
    }
}

/// Whether a name matches a pattern, in which `*` is any text and `?` any character.
pub fn matches(pattern: &str, name: &str) -> bool {
    let (mut pattern, mut name, mut last_star) = (pattern.chars(), name.chars(), None);
    loop {
        let (wanted, mut after) = (pattern.next(), name.clone());
        match (wanted, after.next()) {
            (Some('*'), _) => last_star = Some((pattern.clone(), name.clone())),
            (None, None) => return true,
            (Some(wanted), Some(found)) if wanted == '?' || wanted == found => name = after,
            // That star takes one more character.
            _ => match &mut last_star {
                Some((rest, from)) if !from.as_str().is_empty() => {
                    from.next();
                    (pattern, name) = (rest.clone(), from.clone());
                }
                _ => return false,
            },
        }
    }
}
