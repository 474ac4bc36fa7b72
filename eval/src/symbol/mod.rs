//! Interned names. Sets are sorted by the number of a name, so a lookup compares no text.

mod catalog;

use std::cell::{OnceCell, RefCell};
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashMap, HashTable};

use crate::arena::Arena;
use crate::value::Str;
use catalog::Catalog;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Sym(pub(crate) u32);

macro_rules! known_names {
    ($($constant:ident $text:literal)*) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Known { $($constant),* }
        impl Sym { $(pub(crate) const $constant: Sym = Sym(Known::$constant as u32);)* }
        const KNOWN: &[&str] = &[$($text),*];
    };
}

known_names! {
    EMPTY "" NAME "name" VALUE "value" TYPE "type" OUT_PATH "outPath" DRV_PATH "drvPath"
    OUTPUT_NAME "outputName" OUTPUTS "outputs" OUT "out" ALL "all" DRV_ATTRS "drvAttrs"
    DERIVATION "derivation" FUNCTOR "__functor" TO_STRING "__toString" OVERRIDES "__overrides"
    STRUCTURED_ATTRS "__structuredAttrs" IGNORE_NULLS "__ignoreNulls" IMPURE "__impure"
    CONTENT_ADDRESSED "__contentAddressed" ARGS "args" BUILDER "builder" SYSTEM "system"
    OUTPUT_HASH "outputHash" OUTPUT_HASH_ALGO "outputHashAlgo" OUTPUT_HASH_MODE "outputHashMode"
    KEY "key" SUCCESS "success" RIGHT "right" WRONG "wrong" FILE "file" LINE "line" COLUMN "column"
    PATH "path" PREFIX "prefix" BODY "body" OR "or" BUILTINS "builtins" CUR_POS "__curPos"
    SUB "__sub" MUL "__mul" DIV "__div" LESS_THAN "__lessThan" FIND_FILE "__findFile"
    NIX_PATH "__nixPath" INT "int" BOOL "bool" STRING "string" NULL "null" SET "set" LIST "list"
    LAMBDA "lambda" FLOAT "float"
}

/// Fewer names than this are simply interned.
const SMALLEST_CATALOG: usize = 1000;

#[derive(Default)]
pub(crate) struct Symbols {
    table: RefCell<Table>,
    /// With it go, in order, the numbers that it would give to names that had one before it came.
    catalog: OnceCell<(Catalog, Vec<(Sym, Sym)>)>,
}

#[derive(Default)]
struct Table {
    /// Each entry holds half of its hash, so that growing the table reads no text.
    index: HashTable<(u32, Sym)>,
    texts: Vec<Str>,
    /// Those names of the catalog that were needed as strings.
    catalog_texts: HashMap<Sym, Str>,
    hasher: DefaultHashBuilder,
    arena: Arena,
}

fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

fn spelled(arena: &Arena, text: &[u8], sym: Sym) -> Str {
    let string = Str::constant(arena, text);
    string.remember_symbol(sym);
    string
}

impl Symbols {
    pub(crate) fn new() -> Self {
        let symbols = Self::default();
        symbols.table.borrow_mut().index.reserve(400, |entry| widen(entry.0));
        for name in KNOWN {
            symbols.intern(name.as_bytes());
        }
        symbols
    }

    pub(crate) fn intern(&self, text: &[u8]) -> Sym {
        self.find(text).unwrap_or_else(|hash| {
            let Table { index, texts, arena, .. } = &mut *self.table.borrow_mut();
            let sym = Sym(texts.len() as u32);
            texts.push(spelled(arena, text, sym));
            index.insert_unique(widen(hash), (hash, sym), |entry| widen(entry.0));
            sym
        })
    }

    /// Returns the numbers of many names, ascending and distinct. It is quickest on sorted names.
    pub(crate) fn intern_all(&self, names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<Sym> {
        let names = Catalog::new(names);
        let fits = self.catalog.get().is_none_or(|(catalog, _)| *catalog == names);
        if !(fits && names.is_sorted && names.len() >= SMALLEST_CATALOG) {
            let mut all: Vec<Sym> =
                names.symbols().map(|sym| self.intern(names.text(sym))).collect();
            all.sort();
            all.dedup();
            return all;
        }
        let (catalog, older) = self.catalog.get_or_init(|| {
            let table = self.table.borrow();
            let shared = |(own, text): (u32, &Str)| Some((names.find(text.bytes())?, Sym(own)));
            let mut older: Vec<_> = (0..).zip(&table.texts).filter_map(shared).collect();
            older.sort_unstable();
            (names, older)
        });
        let mut all = Vec::with_capacity(catalog.len());
        all.extend(older.iter().map(|&(_, own)| own));
        all.sort_unstable();
        let mut unused = older.iter().map(|&(unused, _)| unused).peekable();
        all.extend(catalog.symbols().filter(|sym| unused.next_if_eq(sym).is_none()));
        all
    }

    /// Returns the number of a name, or else its hash.
    #[inline(always)]
    fn find(&self, text: &[u8]) -> Result<Sym, u32> {
        let table = self.table.borrow();
        let hash = table.hasher.hash_one(text) as u32;
        let same = |&(other, sym): &(u32, Sym)| {
            other == hash && table.texts[sym.0 as usize].bytes() == text
        };
        let interned = table.index.find(widen(hash), same).map(|entry| entry.1);
        interned.or_else(|| self.catalog.get()?.0.find(text)).ok_or(hash)
    }

    /// The name that a string spells.
    #[inline]
    pub(crate) fn of(&self, string: Str) -> Sym {
        string.symbol().unwrap_or_else(|| {
            let sym = self.intern(string.bytes());
            string.remember_symbol(sym);
            sym
        })
    }

    /// Like [`Self::of`], but adds no name: one that has no number is in no set.
    #[inline]
    pub(crate) fn existing(&self, string: Str) -> Option<Sym> {
        string
            .symbol()
            .or_else(|| self.find(string.bytes()).ok().inspect(|&sym| string.remember_symbol(sym)))
    }

    #[inline]
    pub(crate) fn string(&self, sym: Sym) -> Str {
        self.interned(sym).unwrap_or_else(|| self.catalog_string(sym))
    }

    pub(crate) fn text(&self, sym: Sym) -> &bstr::BStr {
        self.interned(sym).map_or_else(|| self.catalog_text(sym), |string| string.bytes()).into()
    }

    #[inline(always)]
    fn interned(&self, sym: Sym) -> Option<Str> {
        self.table.borrow().texts.get(sym.0 as usize).copied()
    }

    fn catalog_text(&self, sym: Sym) -> &[u8] {
        self.catalog.get().expect("the name is not interned").0.text(sym)
    }

    #[inline(never)]
    fn catalog_string(&self, sym: Sym) -> Str {
        let Table { catalog_texts, arena, .. } = &mut *self.table.borrow_mut();
        *catalog_texts.entry(sym).or_insert_with(|| spelled(arena, self.catalog_text(sym), sym))
    }
}
