//! The symbol table, which maps the text of each attribute or variable name to a number, its
//! *symbol*, and back.
//!
//! Most names are interned in a hash table. One very large sorted list of names, in practice the
//! names of all Debian packages, can instead be added in bulk as a [`Catalog`].

use std::cell::{OnceCell, RefCell};
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashMap, HashTable};

use super::catalog::Catalog;
use super::{KNOWN_NAMES, Symbol};
use crate::arena::Arena;
use crate::value::NixString;

/// A list with fewer names than this is interned name by name.
const MIN_CATALOG_SIZE: usize = 1000;

/// The names that one evaluation has seen.
#[derive(Default)]
pub(crate) struct SymbolTable {
    table: RefCell<InternedNames>,
    catalog: OnceCell<AddedCatalog>,
}

/// The table's catalog, once there is one.
struct AddedCatalog {
    names: Catalog,
    /// The catalog's names that were interned before the catalog was added, sorted. Such a name keeps
    /// its earlier symbol. Each pair has the unused catalog symbol, and then the earlier symbol.
    already_interned: Vec<(Symbol, Symbol)>,
}

/// The hash table of the names that were interned one by one.
#[derive(Default)]
struct InternedNames {
    /// Finds a symbol by its text. Each entry holds 32 bits of the text's hash, so that growing the
    /// table reads no text.
    index: HashTable<(u32, Symbol)>,
    /// The text of each interned name, indexed by its symbol.
    texts: Vec<NixString>,
    /// The catalog's names that have been needed as Nix strings.
    catalog_texts: HashMap<Symbol, NixString>,
    hasher: DefaultHashBuilder,
    arena: Arena,
}

/// Expands a stored 32-bit hash to the 64 bits that the hash table uses.
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

/// Creates a constant string that already knows its symbol.
fn symbol_string(arena: &Arena, text: &[u8], symbol: Symbol) -> NixString {
    let string = NixString::constant(arena, text);
    string.cache_symbol(symbol);
    string
}

impl SymbolTable {
    /// Creates a table that holds the predefined symbols.
    pub(crate) fn new() -> Self {
        let symbols = Self::default();
        symbols.table.borrow_mut().index.reserve(400, |&(hash, _)| widen(hash));
        for name in KNOWN_NAMES {
            symbols.intern(name.as_bytes());
        }
        symbols
    }

    pub(crate) fn intern(&self, text: &[u8]) -> Symbol {
        self.find(text).unwrap_or_else(|hash| {
            let InternedNames { index, texts, arena, .. } = &mut *self.table.borrow_mut();
            let symbol = Symbol(texts.len() as u32);
            texts.push(symbol_string(arena, text, symbol));
            index.insert_unique(widen(hash), (hash, symbol), |&(hash, _)| widen(hash));
            symbol
        })
    }

    /// Returns the symbols of many names, in ascending order and without duplicates. The first long
    /// sorted list becomes the catalog, which is much faster than interning each name.
    pub(crate) fn intern_all(
        &self,
        names: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Vec<Symbol> {
        let names = Catalog::new(names);
        let can_use_catalog = self.catalog.get().is_none_or(|catalog| catalog.names == names);
        if !(can_use_catalog && names.is_sorted && names.len() >= MIN_CATALOG_SIZE) {
            let mut all: Vec<Symbol> =
                names.symbols().map(|symbol| self.intern(names.text(symbol))).collect();
            all.sort();
            all.dedup();
            return all;
        }
        let AddedCatalog { names: catalog, already_interned } = self.catalog.get_or_init(|| {
            let table = self.table.borrow();
            let shared = |(interned, text): (u32, &NixString)| {
                Some((names.find(text.bytes())?, Symbol(interned)))
            };
            let mut already_interned: Vec<_> = (0..).zip(&table.texts).filter_map(shared).collect();
            already_interned.sort_unstable();
            AddedCatalog { names, already_interned }
        });
        let mut all = Vec::with_capacity(catalog.len());
        all.extend(already_interned.iter().map(|&(_, interned)| interned));
        all.sort_unstable();
        let mut unused = already_interned.iter().map(|&(unused, _)| unused).peekable();
        all.extend(catalog.symbols().filter(|symbol| unused.next_if_eq(symbol).is_none()));
        all
    }

    /// Returns the symbol of a name. If the name has no symbol, the error holds the name's hash.
    #[inline(always)]
    fn find(&self, text: &[u8]) -> Result<Symbol, u32> {
        let table = self.table.borrow();
        let hash = table.hasher.hash_one(text) as u32;
        let same = |&(other, symbol): &(u32, Symbol)| {
            other == hash && table.texts[symbol.0 as usize].bytes() == text
        };
        let interned = table.index.find(widen(hash), same).map(|&(_, symbol)| symbol);
        interned.or_else(|| self.catalog.get()?.names.find(text)).ok_or(hash)
    }

    /// Interns a string's text, and caches the symbol in the string.
    #[inline]
    pub(crate) fn intern_string(&self, string: NixString) -> Symbol {
        string.symbol().unwrap_or_else(|| {
            let symbol = self.intern(string.bytes());
            string.cache_symbol(symbol);
            symbol
        })
    }

    /// Like [`Self::intern_string`], but returns `None` instead of adding a name. A name without a
    /// symbol cannot be in any set.
    #[inline]
    pub(crate) fn lookup_string(&self, string: NixString) -> Option<Symbol> {
        if let Some(symbol) = string.symbol() {
            return Some(symbol);
        }
        let symbol = self.find(string.bytes()).ok()?;
        string.cache_symbol(symbol);
        Some(symbol)
    }

    /// Returns a symbol's text as a Nix string, which is never garbage-collected.
    #[inline]
    pub(crate) fn string(&self, symbol: Symbol) -> NixString {
        self.interned(symbol).unwrap_or_else(|| self.catalog_string(symbol))
    }

    pub(crate) fn text(&self, symbol: Symbol) -> &bstr::BStr {
        self.interned(symbol)
            .map_or_else(|| self.catalog_text(symbol), |string| string.bytes())
            .into()
    }

    #[inline(always)]
    fn interned(&self, symbol: Symbol) -> Option<NixString> {
        self.table.borrow().texts.get(symbol.0 as usize).copied()
    }

    fn catalog_text(&self, symbol: Symbol) -> &[u8] {
        self.catalog.get().expect("the name is not interned").names.text(symbol)
    }

    #[inline(never)]
    fn catalog_string(&self, symbol: Symbol) -> NixString {
        let InternedNames { catalog_texts, arena, .. } = &mut *self.table.borrow_mut();
        *catalog_texts
            .entry(symbol)
            .or_insert_with(|| symbol_string(arena, self.catalog_text(symbol), symbol))
    }
}
