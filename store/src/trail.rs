//! What an object was made with, though it does not refer to it. It keeps nothing from the
//! collector, and only says what else is worth sending with the object.

use crate::{Store, StorePath};

const TRAIL: &str = "trail";
/// Each edit that changes nothing in the object gives it another.
const MOST_SHORTCUTS: usize = 16;

#[derive(Default)]
pub struct Trail {
    /// What its last run was given, or has left beside it. They need not be here.
    pub inputs: Vec<StorePath>,
    /// The keys that have led to it.
    pub shortcuts: Vec<StorePath>,
}

impl Store {
    pub fn trail(&self, object: &StorePath) -> Trail {
        let lists: Option<[Vec<String>; 2]> = self.notes(TRAIL).read(object.to_basename());
        let paths = |list: Vec<String>| list.iter().flat_map(|path| path.parse()).collect();
        lists
            .map(|it| it.map(paths))
            .map_or_else(Trail::default, |[inputs, shortcuts]| Trail { inputs, shortcuts })
    }

    pub fn note_inputs(&self, object: &StorePath, inputs: Vec<StorePath>) {
        self.write_trail(object, &Trail { inputs, ..self.trail(object) });
    }

    pub(crate) fn note_shortcut(&self, object: &StorePath, key: &StorePath) {
        let mut trail = self.trail(object);
        if !trail.shortcuts.contains(key) {
            trail.shortcuts.insert(0, key.clone());
            trail.shortcuts.truncate(MOST_SHORTCUTS);
            self.write_trail(object, &trail);
        }
    }

    fn write_trail(&self, object: &StorePath, Trail { inputs, shortcuts }: &Trail) {
        let lists =
            [inputs, shortcuts].map(|list| Vec::from_iter(list.iter().map(StorePath::to_string)));
        self.notes(TRAIL).write(object.to_basename(), &lists);
    }
}
