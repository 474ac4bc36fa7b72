//! A long sorted list of names that get their numbers without being interned one by one.
//!
//! The set of all packages is built on every run, and a handful of its names are ever used.

use std::ops::Range;

use super::Sym;

/// The number of a catalog's first name. Interned names stay below it.
const FIRST: u32 = 1 << 31;

#[derive(PartialEq)]
pub(super) struct Catalog {
    text: Vec<u8>,
    /// Where each name starts, and where the last one ends.
    bounds: Vec<u32>,
    /// Whether the names ascend strictly, so that they can be searched.
    pub(super) is_sorted: bool,
}

impl Catalog {
    pub(super) fn new(names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        // Room that is never written costs nothing, while growing would copy.
        let (text, bounds) = (Vec::with_capacity(4 << 20), Vec::with_capacity(1 << 17));
        let mut catalog = Self { text, bounds, is_sorted: true };
        catalog.bounds.push(0);
        let mut previous = 0;
        for name in names {
            let name = name.as_ref();
            catalog.is_sorted &= catalog.len() == 0 || &catalog.text[previous..] < name;
            previous = catalog.text.len();
            catalog.text.extend_from_slice(name);
            catalog.bounds.push(catalog.text.len().try_into().expect("names fill less than 4 GiB"));
        }
        catalog
    }

    pub(super) fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    pub(super) fn symbols(&self) -> impl ExactSizeIterator<Item = Sym> + use<> {
        (FIRST..FIRST + self.len() as u32).map(Sym)
    }

    pub(super) fn text(&self, sym: Sym) -> &[u8] {
        let index = (sym.0 - FIRST) as usize;
        &self.text[self.bounds[index] as usize..self.bounds[index + 1] as usize]
    }

    pub(super) fn find(&self, name: &[u8]) -> Option<Sym> {
        let mut range: Range<u32> = 0..self.len() as u32;
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end);
            match self.text(Sym(FIRST + middle)).cmp(name) {
                std::cmp::Ordering::Less => range.start = middle + 1,
                std::cmp::Ordering::Equal => return Some(Sym(FIRST + middle)),
                std::cmp::Ordering::Greater => range.end = middle,
            }
        }
        None
    }
}
