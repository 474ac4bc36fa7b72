//! The elements of string contexts. A string's context records which store paths and derivation
//! outputs the string refers to. Each element is interned here, so a context is only a set of
//! integers.

use std::cell::RefCell;
use std::rc::Rc;

use hashbrown::HashMap;
use store_core::StorePath;

use crate::Interpreter;
use crate::value::{ContextId, NixString, StringContext};

/// One element of a string's context.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ContextElement {
    /// A store object that exists, such as a source.
    Path(StorePath),
    /// A derivation with its whole closure and all outputs in that closure. This is the context of
    /// `drvPath`.
    Derivation(StorePath),
    /// A derivation and the name of one of its outputs. This is the context of `outPath`.
    Output(StorePath, String),
}

/// Maps each context element to its id and back.
#[derive(Default)]
pub(crate) struct ContextTable {
    ids: RefCell<HashMap<Rc<ContextElement>, ContextId>>,
    dependencies: RefCell<Vec<Rc<ContextElement>>>,
}

impl Interpreter {
    /// Interns a context element.
    pub(crate) fn context_id(&self, dependency: ContextElement) -> ContextId {
        let mut ids = self.contexts.ids.borrow_mut();
        *ids.entry(Rc::new(dependency)).or_insert_with_key(|dependency| {
            let mut dependencies = self.contexts.dependencies.borrow_mut();
            dependencies.push(dependency.clone());
            ContextId(dependencies.len() as u32 - 1)
        })
    }

    pub(crate) fn dependency(&self, id: ContextId) -> Rc<ContextElement> {
        self.contexts.dependencies.borrow()[id.0 as usize].clone()
    }

    /// Returns the elements of a string's context.
    pub(crate) fn dependencies(
        &self,
        string: NixString,
    ) -> impl Iterator<Item = Rc<ContextElement>> {
        string.context_ids().iter().map(|&id| self.dependency(id))
    }

    /// Creates a string whose context has one element.
    pub(crate) fn string_with_dependency(
        &self,
        text: &str,
        dependency: ContextElement,
    ) -> NixString {
        let context = StringContext::from_sorted(&self.heap, &[self.context_id(dependency)]);
        NixString::new(&self.heap, text.as_bytes()).with_context(&self.heap, Some(context))
    }
}
