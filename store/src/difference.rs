//! Compares two [`Tree`]s, which are listings of an object's files and their hashes, to tell the
//! user how a damaged or rebuilt object differs.

use std::path::PathBuf;

use crate::{EntryKind, Tree};

/// An entry in which two trees differ. A directory that only one tree has is one difference,
/// whatever it contains.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TreeDifference {
    /// The entry's path inside the object. The empty path is the object itself.
    pub path: PathBuf,
    pub change: EntryChange,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EntryChange {
    Added,
    Removed,
    Changed { old: EntryKind, new: EntryKind },
}

impl Tree {
    /// Returns the changes that turn this tree into `new`, sorted by path.
    pub fn differences(&self, new: &Self) -> Vec<TreeDifference> {
        let mut differences = Vec::new();
        // Each pair has the indices of one path in the old and in the new tree.
        let mut pending = vec![(Self::TOP, Self::TOP)];
        while let Some((old_position, new_position)) = pending.pop() {
            let old_kind = &self.entry(old_position).kind;
            let new_kind = &new.entry(new_position).kind;
            if !old_kind.is_directory() || !new_kind.is_directory() {
                if old_kind != new_kind {
                    let change =
                        EntryChange::Changed { old: old_kind.clone(), new: new_kind.clone() };
                    differences.push(TreeDifference { path: self.path(old_position), change });
                }
                continue;
            }
            for child in self.children(old_position) {
                if let Some(new_child) = new.child(new_position, &self.entry(child).name) {
                    pending.push((child, new_child));
                } else {
                    differences.push(TreeDifference {
                        path: self.path(child),
                        change: EntryChange::Removed,
                    });
                }
            }
            for child in new.children(new_position) {
                if self.child(old_position, &new.entry(child).name).is_none() {
                    differences
                        .push(TreeDifference { path: new.path(child), change: EntryChange::Added });
                }
            }
        }
        differences.sort_by(|left, right| left.path.cmp(&right.path));
        differences
    }
}

impl TreeDifference {
    /// Describes the first few differences, as in "src/a.c changed, src/b.c was added, and 3 more".
    pub fn summary(differences: &[Self]) -> String {
        const MAX_SHOWN: usize = 3;
        let mut clauses = Vec::new();
        for Self { path, change } in differences.iter().take(MAX_SHOWN) {
            let verb = match change {
                EntryChange::Added => "was added",
                EntryChange::Removed => "was removed",
                EntryChange::Changed { .. } => "changed",
            };
            let name = path.to_string_lossy();
            let subject = if name.is_empty() { "its contents" } else { &name };
            clauses.push(format!("{subject} {verb}"));
        }
        if differences.len() > MAX_SHOWN {
            clauses.push(format!("and {} more", differences.len() - MAX_SHOWN));
        }
        clauses.join(", ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds a directory of symlinks from their names and targets.
    fn symlinks(links: &[(&str, &str)]) -> Tree {
        let entry =
            |&(name, target): &(&str, &str)| (name.into(), EntryKind::Symlink(target.into()));
        Tree::build(EntryKind::DIRECTORY, |_| Ok(links.iter().map(entry).collect())).unwrap()
    }

    #[test]
    fn the_summary_names_the_first_three_differences() {
        let old = symlinks(&[("a", "1"), ("b", "1"), ("same", "1")]);
        let new = symlinks(&[("a", "2"), ("c", "1"), ("d", "1"), ("same", "1")]);
        let summary = TreeDifference::summary(&old.differences(&new));
        assert_eq!(summary, "a changed, b was removed, c was added, and 1 more");
    }
}
