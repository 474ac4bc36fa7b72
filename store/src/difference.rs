//! Where two trees differ.

use std::path::PathBuf;

use crate::{Kind, Tree};

/// One entry. A folder that only one tree has stands for all that it holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    /// From the top; empty for the top itself.
    pub path: PathBuf,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Added,
    Removed,
    Changed { old: Kind, new: Kind },
}

impl Tree {
    /// What would turn this tree into `new`, in the order of the paths.
    pub fn differences(&self, new: &Self) -> Vec<Difference> {
        let mut found = Vec::new();
        let mut pairs = vec![(Self::TOP, Self::TOP)];
        while let Some((before, after)) = pairs.pop() {
            let kinds = (&self.entry(before).kind, &new.entry(after).kind);
            if !(kinds.0.is_directory() && kinds.1.is_directory()) {
                if kinds.0 != kinds.1 {
                    let change = Change::Changed { old: kinds.0.clone(), new: kinds.1.clone() };
                    found.push(Difference { path: self.path(before), change });
                }
                continue;
            }
            for child in self.children(before) {
                match new.child(after, &self.entry(child).name) {
                    Some(twin) => pairs.push((child, twin)),
                    None => {
                        found.push(Difference { path: self.path(child), change: Change::Removed })
                    }
                }
            }
            let is_new = |child: &u32| self.child(before, &new.entry(*child).name).is_none();
            let added = new.children(after).filter(is_new);
            found.extend(added.map(|at| Difference { path: new.path(at), change: Change::Added }));
        }
        found.sort_by(|a, b| a.path.cmp(&b.path));
        found
    }
}

impl Difference {
    /// The first few of a list, such as "src/a.c changed, src/b.c was added, and 3 more".
    pub fn summary(all: &[Self]) -> String {
        const SHOWN: usize = 3;
        let shown = all.iter().take(SHOWN).map(|Self { path, change }| {
            let verb = match change {
                Change::Added => "was added",
                Change::Removed => "was removed",
                Change::Changed { .. } => "changed",
            };
            let name = path.to_string_lossy();
            format!("{} {verb}", if name.is_empty() { "its contents" } else { &name })
        });
        let more = (all.len() > SHOWN).then(|| format!("and {} more", all.len() - SHOWN));
        shown.chain(more).collect::<Vec<_>>().join(", ")
    }
}
