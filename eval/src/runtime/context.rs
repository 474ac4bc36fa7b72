//! The elements of string contexts. A string's context records which store paths and derivation
//! outputs the string refers to. Each element is interned here, so a context is only a set of
//! integers.

use std::cell::RefCell;
use std::rc::Rc;

use hashbrown::HashMap;
use store_core::StorePath;

use crate::value::{ContextId, NixString};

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
    elements: RefCell<Vec<Rc<ContextElement>>>,
}

impl ContextTable {
    /// Interns a context element.
    pub(crate) fn intern(&self, element: ContextElement) -> ContextId {
        let mut ids = self.ids.borrow_mut();
        *ids.entry(Rc::new(element)).or_insert_with_key(|element| {
            let mut elements = self.elements.borrow_mut();
            elements.push(element.clone());
            ContextId(elements.len() as u32 - 1)
        })
    }

    pub(crate) fn element(&self, id: ContextId) -> Rc<ContextElement> {
        self.elements.borrow()[id.0 as usize].clone()
    }

    /// Returns the elements of a string's context.
    pub(crate) fn elements_of(
        &self,
        string: NixString,
    ) -> impl Iterator<Item = Rc<ContextElement>> {
        string.context_ids().iter().map(|&id| self.element(id))
    }
}
