//! A long sorted list of names that get symbols without being interned one by one. A symbol is the
//! number that stands for a name.
//!
//! The Nix set `pkgs`, which has every Debian package, is built on every run, but only a handful of
//! its names are ever used. A catalog keeps such names in one buffer, numbers them by position, and
//! finds them by binary search.

use std::ops::Range;

use super::Symbol;

/// The symbol of a catalog's first name. The symbols of interned names stay below it.
const FIRST_SYMBOL: u32 = 1 << 31;

/// A list of names in which the name at index `n` has the symbol `FIRST_SYMBOL + n`.
#[derive(PartialEq)]
pub(super) struct Catalog {
    /// All names, concatenated.
    text: Vec<u8>,
    /// The offset in `text` at which each name starts, followed by the end of the last name.
    bounds: Vec<u32>,
    /// Whether the names are in strictly ascending order, which [`Self::find`] requires.
    pub(super) is_sorted: bool,
}

impl Catalog {
    pub(super) fn new(names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        // Capacity that is never written costs no memory, whereas growing a buffer would copy it.
        let text = Vec::with_capacity(4 << 20);
        let bounds = Vec::with_capacity(1 << 17);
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

    pub(super) fn symbols(&self) -> impl ExactSizeIterator<Item = Symbol> + use<> {
        (FIRST_SYMBOL..FIRST_SYMBOL + self.len() as u32).map(Symbol)
    }

    pub(super) fn text(&self, symbol: Symbol) -> &[u8] {
        let index = (symbol.0 - FIRST_SYMBOL) as usize;
        &self.text[self.bounds[index] as usize..self.bounds[index + 1] as usize]
    }

    pub(super) fn find(&self, name: &[u8]) -> Option<Symbol> {
        let mut range: Range<u32> = 0..self.len() as u32;
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end);
            match self.text(Symbol(FIRST_SYMBOL + middle)).cmp(name) {
                std::cmp::Ordering::Less => range.start = middle + 1,
                std::cmp::Ordering::Equal => return Some(Symbol(FIRST_SYMBOL + middle)),
                std::cmp::Ordering::Greater => range.end = middle,
            }
        }
        None
    }
}
