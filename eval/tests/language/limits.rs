//! Tests of deep, endless and very large programs.
//!
//! The tests of stack overflows run on the test thread's own small stack, so that they end sooner.
//! None of these tests collects garbage at every allocation, because they allocate millions of
//! values.

use std::path::Path;

use store_eval::{EvalOptions, with_large_stack};

/// Checks pairs of an expression and its printed value, or `error: ` and a part of its error.
#[track_caller]
fn check(cases: &[(&str, &str)]) {
    crate::check_once(Path::new("/"), &EvalOptions::default(), cases);
}

#[test]
fn deep_syntax_is_an_error() {
    let forms = [
        ("(", "1", ")"),
        ("[", "", "]"),
        ("x: ", "1", ""),
        ("!", "true", ""),
        ("\"${", "\"\"", "}\""),
        ("", "1", "+1"),
        ("{a=", "1", ";}"),
    ];
    for (opening, middle, closing) in forms {
        let text = [opening.repeat(200_000), middle.into(), closing.repeat(200_000)].concat();
        check(&[(&text, "error: nested too deeply")]);
    }
    check(&[(&format!("{{ {}a = 1; }}", "a.".repeat(200_000)), "error: nested too deeply")]);
}

#[test]
fn endless_recursion_is_an_error() {
    let texts = [
        "let f = x: 1 + f x; in f 1",
        "let f = x: { a = f x; }; in f 1",
        "let f = x: [ (f x) ]; in f 1 == f 2",
        "let a = [ b ]; b = [ a ]; in a < b",
        "let a = { inherit a; }; in toJSON a",
        "let a = { outPath = a; }; in toString a",
        "let a = [ a ]; in toString a",
        "let a = { __functor = a; }; in a 1",
        "{ __functor = self: self; } 1",
        "let f = x: addErrorContext \"note\" (f x); in f 1",
        "let key = [ key ]; in genericClosure { startSet = [ { inherit key; } ]; operator = _: [ ]; }",
    ];
    check(&texts.map(|text| (text, "error: stack overflow")));
    check(&[
        ("let f = x: f x; in f 1", "error: 'f' called itself 20000000 times"),
        ("let f = l: builtins.seq l (f (l ++ [ 1 ])); in f [ ]", "error: endless recursion"),
    ]);
}

#[test]
fn oversized_values_are_refused() {
    with_large_stack(|| {
        check(&[
            ("genList (x: x) 100000000000", "error: the limit is 268435456"),
            (
                r#"fromJSON (concatStringsSep "" (genList (_: "[") 100000))"#,
                "error: nested too deeply",
            ),
            ("let a = [ a ]; in toXML a", "error: nested too deeply"),
            (r#"match "(a{1000}){1000}" """#, "error: too large"),
        ]);
    });
}

#[test]
fn deep_and_long_programs_run() {
    with_large_stack(|| {
        check(&[
            ("let f = n: if n == 0 then 0 else 1 + f (n - 1); in f 200000", "200000"),
            ("length (foldl' (list: _: [ list ]) [ ] (genList (x: x) 1000000))", "1"),
            (r#"match "(a|aa)*b" (concatStringsSep "" (genList (_: "a") 200000))"#, "null"),
        ]);
    });
}

/// Exercises the search and the sort that large sets use. The names have long common prefixes, and
/// the subsets have both evenly and unevenly spread symbols.
#[test]
fn large_sets_are_searched_and_listed() {
    let text = |test| {
        format!(
            r#"let numbers = genList (n: n) 6000;
            name = n: substring 0 (bitAnd n 127) "{}" + "-${{toString n}}";
            whole = listToAttrs (map (n: {{ name = name n; value = n; }}) numbers);
            holds = keep: let
              set = removeAttrs whole (map name (filter (n: !keep n) numbers));
              kept = filter keep numbers;
            in {test};
            in all holds [ (n: true) (n: bitAnd n 1 == 1) (n: n < 1500 || n == 5990) (n: n == 9 || n > 4500) ]"#,
            "x".repeat(100)
        )
    };
    check(&[
        (&text("all (n: set.${name n} or null == (if keep n then n else null)) numbers"), "true"),
        (&text("attrNames set == sort lessThan (map name kept)"), "true"),
        (&text("intersectAttrs set whole == set && whole // set == whole"), "true"),
    ]);
}

/// Each iteration creates a reference cycle, which only a tracing collector can free.
#[test]
fn a_long_loop_reuses_its_memory() {
    let (nix, _) = crate::evaluator(EvalOptions::default());
    let text = "let go = n: sum: let f = x: if x then sum + n else f true; next = f false; in
        if n == 0 then sum else builtins.seq next (go (n - 1) next); in go 10000000 0";
    assert_eq!(crate::print(&nix, Path::new("/"), text).unwrap(), "50000005000000");
    assert!(nix.heap_size() < 32 << 20, "the heap grew to {} bytes", nix.heap_size());
}
