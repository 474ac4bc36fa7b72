//! Interned names. Sets are sorted by the number of a name, so a lookup compares no text.

use std::cell::RefCell;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use crate::arena::Arena;
use crate::value::Str;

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

pub(crate) struct Symbols(RefCell<Table>);

#[derive(Default)]
struct Table {
    /// Each entry holds half of its hash, so that growing the table reads no text.
    index: HashTable<(u32, Sym)>,
    texts: Vec<Str>,
    hasher: DefaultHashBuilder,
    arena: Arena,
}

fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl Symbols {
    pub(crate) fn new() -> Self {
        let symbols = Self(RefCell::default());
        symbols.reserve(400);
        for name in KNOWN {
            symbols.intern(name.as_bytes());
        }
        symbols
    }

    pub(crate) fn reserve(&self, additional: usize) {
        let mut table = self.0.borrow_mut();
        table.index.reserve(additional, |entry| widen(entry.0));
        table.texts.reserve(additional);
    }

    pub(crate) fn intern(&self, text: &[u8]) -> Sym {
        let Table { index, texts, hasher, arena } = &mut *self.0.borrow_mut();
        let hash = hasher.hash_one(text) as u32;
        let same =
            |entry: &(u32, Sym)| entry.0 == hash && texts[entry.1.0 as usize].bytes() == text;
        let entry = index.entry(widen(hash), same, |entry| widen(entry.0)).or_insert_with(|| {
            let sym = Sym(texts.len() as u32);
            let string = Str::constant(arena, text);
            string.remember_symbol(sym);
            texts.push(string);
            (hash, sym)
        });
        entry.get().1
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

    /// Like [`Self::of`], but adds no name: one that was never interned is in no set.
    #[inline]
    pub(crate) fn existing(&self, string: Str) -> Option<Sym> {
        string.symbol().or_else(|| {
            let (table, text) = (self.0.borrow(), string.bytes());
            let hash = table.hasher.hash_one(text) as u32;
            let same = |entry: &(u32, Sym)| table.texts[entry.1.0 as usize].bytes() == text;
            let sym = table.index.find(widen(hash), same)?.1;
            string.remember_symbol(sym);
            Some(sym)
        })
    }

    #[inline]
    pub(crate) fn string(&self, sym: Sym) -> Str {
        self.0.borrow().texts[sym.0 as usize]
    }

    pub(crate) fn text(&self, sym: Sym) -> &'static bstr::BStr {
        self.string(sym).bytes().into()
    }
}
