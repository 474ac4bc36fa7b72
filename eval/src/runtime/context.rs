//! What a string can depend on. Each dependency is interned, so a context is a set of numbers.

use std::cell::RefCell;
use std::rc::Rc;

use hashbrown::HashMap;
use store_core::StorePath;

use super::Machine;
use crate::value::{Context, ContextId, Str};

/// One element of a string's context.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Dependency {
    /// A store object that exists, such as a source.
    Path(StorePath),
    /// A derivation with its whole closure and all their outputs, as in `drvPath`.
    Derivation(StorePath),
    /// A named output of a derivation, as in `outPath`.
    Output(StorePath, String),
}

#[derive(Default)]
pub(super) struct Table {
    ids: RefCell<HashMap<Rc<Dependency>, ContextId>>,
    dependencies: RefCell<Vec<Rc<Dependency>>>,
}

impl Machine {
    pub(crate) fn context_id(&self, dependency: Dependency) -> ContextId {
        *self.contexts.ids.borrow_mut().entry(Rc::new(dependency)).or_insert_with_key(
            |dependency| {
                let mut dependencies = self.contexts.dependencies.borrow_mut();
                dependencies.push(dependency.clone());
                ContextId(dependencies.len() as u32 - 1)
            },
        )
    }

    pub(crate) fn dependency(&self, id: ContextId) -> Rc<Dependency> {
        self.contexts.dependencies.borrow()[id.0 as usize].clone()
    }

    pub(crate) fn dependencies(&self, string: Str) -> impl Iterator<Item = Rc<Dependency>> {
        string.context_ids().iter().map(|&id| self.dependency(id))
    }

    /// A string that depends on one thing.
    pub(crate) fn dependent_string(&self, text: &str, dependency: Dependency) -> Str {
        let context = Context::of_sorted(&self.heap, &[self.context_id(dependency)]);
        Str::new(&self.heap, text.as_bytes()).with_context(&self.heap, Some(context))
    }
}
