//! The C that gives a program its inputs: the `__VERIFIER_` functions that it uses and does not define.

use std::collections::BTreeSet;

use super::labels;
use super::source::Source;

const NONDET: &str = "__VERIFIER_nondet_";
const ERRORS: [&str; 2] = ["reach_error", "__VERIFIER_error"];

/// What the harness needs of the C library. A program's own functions of these names stay its own.
pub(super) const BORROWED: [&str; 11] = [
    "abort", "calloc", "dprintf", "exit", "free", "getchar", "malloc", "realloc", "strtod",
    "strtof", "strtold",
];

/// Each type, with what may follow `__VERIFIER_nondet_` for it.
const TYPES: [(&str, &str); 18] = [
    ("INTEGER(_Bool", "bool _Bool"),
    ("INTEGER(char", "char"),
    ("INTEGER(signed char", "schar s8 int8_t signed_char"),
    ("INTEGER(unsigned char", "uchar u8 U8 uint8_t unsigned_char"),
    ("INTEGER(short", "short s16 int16_t"),
    ("INTEGER(unsigned short", "ushort u16 U16 uint16_t unsigned_short"),
    ("INTEGER(int", "int s32 int32_t"),
    ("INTEGER(unsigned", "uint unsigned u32 U32 uint32_t unsigned_int"),
    ("INTEGER(long", "long ssize_t"),
    ("INTEGER(unsigned long", "ulong size_t pthread_t pointer unsigned_long"),
    ("INTEGER(long long", "longlong long_long s64 int64_t loff_t"),
    ("INTEGER(unsigned long long", "ulonglong unsigned_long_long u64 U64 uint64_t sector_t"),
    ("WIDE(__int128", "int128"),
    ("WIDE(unsigned __int128", "uint128"),
    ("REAL(float, strtof", "float"),
    ("REAL(double, strtod", "double"),
    ("REAL(long double, strtold", "longdouble long_double ldouble"),
    ("TEXT(char *", "string pchar charp"),
];

/// What the program's build is linked with. A call of `target` is its goal.
pub(super) fn for_build(source: &Source<'_>, target: Option<&str>) -> String {
    let target = target.filter(|it| !source.defines(it.as_bytes()));
    let stop =
        target.map(|name| format!("void {name}(void) {{ {} __store_stop(); }}\n", labels::mark(0)));
    [
        include_str!("helpers/sharing.c"),
        include_str!("helpers/inputs.c"),
        "void __store_stop(void) { __store_exit(1); }\n",
        &functions(source, target),
        &stop.unwrap_or_default(),
    ]
    .concat()
}

/// What follows the program's own text in a file that needs nothing else.
pub(super) fn for_covering_test(inputs: &[u8], functions: &str) -> String {
    let escaped = inputs.iter().map(|&byte| match byte {
        b'\n' => "\\n".into(),
        b' '..=b'~' if !b"\"\\?".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    });
    let escaped: String = escaped.collect();
    format!("\n#define STORE_INPUTS \"{escaped}\"\n{}{functions}", include_str!("helpers/inputs.c"))
}

/// Without the function `except`.
pub(super) fn functions(source: &Source<'_>, except: Option<&str>) -> String {
    let names = source.words().filter_map(|it| str::from_utf8(it).ok());
    let names = BTreeSet::from_iter(
        names.filter(|it| it.starts_with("__VERIFIER_") || ERRORS.contains(it)),
    );
    let lacking =
        names.into_iter().filter(|it| !source.defines(it.as_bytes()) && Some(*it) != except);
    let lines = lacking.filter_map(|name| match name.strip_prefix(NONDET) {
        Some("int128" | "uint128") => {
            Some(format!("#ifdef __SIZEOF_INT128__\nSTORE_{}, {name})\n#endif\n", type_of(name)?))
        }
        Some("memory") => Some(format!("STORE_MEMORY({name})\n")),
        Some(_) => Some(format!("STORE_{}, {name})\n", type_of(name)?)),
        None if name == "__VERIFIER_assume" => Some(format!("STORE_ASSUME({name})\n")),
        None => ERRORS.contains(&name).then(|| format!("STORE_ERROR({name})\n")),
    });
    lines.collect()
}

fn type_of(function: &str) -> Option<&'static str> {
    let is_named =
        |names: &str| names.split(' ').any(|it| function.strip_prefix(NONDET) == Some(it));
    TYPES.iter().find(|(_, names)| is_named(names)).map(|(kind, _)| *kind)
}
