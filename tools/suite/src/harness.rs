//! Generates the harness: the C code that feeds a test's inputs to the program under test.
//!
//! A program from Test-Comp, the competition on software testing, gets its inputs by calling
//! functions such as `__VERIFIER_nondet_int`, which it declares but does not define. The harness
//! defines them with the macros in `helpers/inputs.c`.

use std::collections::BTreeSet;

use crate::c_source::CSource;
use crate::instrument::mark_statement;

const INPUT_FUNCTION_PREFIX: &str = "__VERIFIER_nondet_";
/// The functions that a program calls when it has found an error.
const ERROR_FUNCTIONS: [&str; 2] = ["reach_error", "__VERIFIER_error"];

/// The functions of the C library that the harness calls. If a program defines one of these itself, that
/// definition is made local, so that the harness still gets the library's.
pub(super) const LIBC_FUNCTIONS: [&str; 11] = [
    "abort", "calloc", "dprintf", "exit", "free", "getchar", "malloc", "realloc", "strtod",
    "strtof", "strtold",
];

/// Says how to define the input functions that return one C type.
struct InputType {
    /// The macro from `helpers/inputs.c` that defines such a function.
    definer: &'static str,
    /// The macro's arguments before the function's name: the type and, for a floating-point type, its parser.
    arguments: &'static str,
    /// What may follow `__VERIFIER_nondet_` in the function's name, separated by spaces.
    suffixes: &'static str,
}

#[rustfmt::skip]
const INPUT_TYPES: [InputType; 18] = [
    InputType { definer: "STORE_INTEGER", arguments: "_Bool", suffixes: "bool _Bool" },
    InputType { definer: "STORE_INTEGER", arguments: "char", suffixes: "char" },
    InputType { definer: "STORE_INTEGER", arguments: "signed char", suffixes: "schar s8 int8_t signed_char" },
    InputType { definer: "STORE_INTEGER", arguments: "unsigned char", suffixes: "uchar u8 U8 uint8_t unsigned_char" },
    InputType { definer: "STORE_INTEGER", arguments: "short", suffixes: "short s16 int16_t" },
    InputType { definer: "STORE_INTEGER", arguments: "unsigned short", suffixes: "ushort u16 U16 uint16_t unsigned_short" },
    InputType { definer: "STORE_INTEGER", arguments: "int", suffixes: "int s32 int32_t" },
    InputType { definer: "STORE_INTEGER", arguments: "unsigned", suffixes: "uint unsigned u32 U32 uint32_t unsigned_int" },
    InputType { definer: "STORE_INTEGER", arguments: "long", suffixes: "long ssize_t" },
    InputType { definer: "STORE_INTEGER", arguments: "unsigned long", suffixes: "ulong size_t pthread_t pointer unsigned_long" },
    InputType { definer: "STORE_INTEGER", arguments: "long long", suffixes: "longlong long_long s64 int64_t loff_t" },
    InputType { definer: "STORE_INTEGER", arguments: "unsigned long long", suffixes: "ulonglong unsigned_long_long u64 U64 uint64_t sector_t" },
    InputType { definer: "STORE_WIDE", arguments: "__int128", suffixes: "int128" },
    InputType { definer: "STORE_WIDE", arguments: "unsigned __int128", suffixes: "uint128" },
    InputType { definer: "STORE_REAL", arguments: "float, strtof", suffixes: "float" },
    InputType { definer: "STORE_REAL", arguments: "double, strtod", suffixes: "double" },
    InputType { definer: "STORE_REAL", arguments: "long double, strtold", suffixes: "longdouble long_double ldouble" },
    InputType { definer: "STORE_TEXT", arguments: "char *", suffixes: "string pchar charp" },
];

/// Returns the harness that the instrumented program is linked with. It reads the inputs from stdin.
///
/// `goal_function` is the function that the suite is meant to reach, if there is one. If the
/// program does not define it, the harness does.
pub(super) fn linked_harness(source: &CSource<'_>, goal_function: Option<&str>) -> String {
    let undefined_goal = goal_function.filter(|name| !source.defines_function(name.as_bytes()));
    let mut code = [
        include_str!("helpers/shared_counters.c"),
        include_str!("helpers/inputs.c"),
        "void __store_stop(void) { __store_exit(1); }\n",
        &missing_definitions(source, undefined_goal),
    ]
    .concat();
    if let Some(name) = undefined_goal {
        code += &format!("void {name}(void) {{ {} __store_stop(); }}\n", mark_statement(0));
    }
    code
}

/// Returns a harness that has one test's `inputs` built in. Appended to the program's own text, it makes a
/// single file that replays the test. `definitions` is the result of [`missing_definitions`].
pub(super) fn standalone_harness(inputs: &[u8], definitions: &str) -> String {
    let mut literal = String::new();
    for &byte in inputs {
        match byte {
            b'\n' => literal += "\\n",
            // A question mark could be part of a trigraph.
            b' '..=b'~' if !b"\"\\?".contains(&byte) => literal.push(char::from(byte)),
            _ => literal += &format!("\\{byte:03o}"),
        }
    }
    format!(
        "\n#define STORE_INPUTS \"{literal}\"\n{}{definitions}",
        include_str!("helpers/inputs.c")
    )
}

/// Returns definitions of the Test-Comp functions that the program mentions but does not define, other
/// than the function `except`.
pub(super) fn missing_definitions(source: &CSource<'_>, except: Option<&str>) -> String {
    let names: BTreeSet<_> = source
        .words()
        .filter_map(|word| str::from_utf8(word).ok())
        .filter(|name| name.starts_with("__VERIFIER_") || ERROR_FUNCTIONS.contains(name))
        .collect();
    let is_missing =
        |name: &&str| !source.defines_function(name.as_bytes()) && Some(*name) != except;
    names.into_iter().filter(is_missing).filter_map(definition_of).collect()
}

/// Returns the use of a macro that defines the function `name`, or `None` if the function is not known.
fn definition_of(name: &str) -> Option<String> {
    if ERROR_FUNCTIONS.contains(&name) {
        return Some(format!("STORE_ERROR({name})\n"));
    }
    if name == "__VERIFIER_assume" {
        return Some(format!("STORE_ASSUME({name})\n"));
    }
    let suffix = name.strip_prefix(INPUT_FUNCTION_PREFIX)?;
    if suffix == "memory" {
        return Some(format!("STORE_MEMORY({name})\n"));
    }
    let InputType { definer, arguments, .. } = INPUT_TYPES
        .iter()
        .find(|input_type| input_type.suffixes.split(' ').any(|known| known == suffix))?;
    let definition = format!("{definer}({arguments}, {name})\n");
    if matches!(suffix, "int128" | "uint128") {
        // These types do not exist in 32-bit programs.
        return Some(format!("#ifdef __SIZEOF_INT128__\n{definition}#endif\n"));
    }
    Some(definition)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_functions_that_the_program_lacks_are_defined() {
        let text = b"void reach_error() {} int main() { __VERIFIER_assume(__VERIFIER_nondet_u8());
            __VERIFIER_nondet_float(); __VERIFIER_nondet_unknown(); __VERIFIER_error(); }";
        let expected = "STORE_ASSUME(__VERIFIER_assume)\nSTORE_REAL(float, strtof, __VERIFIER_nondet_float)\n\
                        STORE_INTEGER(unsigned char, __VERIFIER_nondet_u8)\n";
        let source = CSource::parse(text).unwrap();
        assert_eq!(missing_definitions(&source, Some("__VERIFIER_error")), expected);
    }
}
