//! Symbols, which are interned attribute and variable names. Sets are sorted by symbol, so a lookup
//! compares no text.

mod catalog;
pub(crate) mod table;

/// The number of an interned name. The order of symbols is not alphabetical.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Symbol(pub(crate) u32);

/// Defines a constant for each name that the evaluator itself uses. The symbol table interns these
/// names first and in this order, so their numbers are known at compile time.
macro_rules! known_names {
    ($($constant:ident $text:literal)*) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Known { $($constant),* }
        impl Symbol { $(pub(crate) const $constant: Symbol = Symbol(Known::$constant as u32);)* }
        const KNOWN_NAMES: &[&str] = &[$($text),*];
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
