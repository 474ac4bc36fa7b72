//! Tests of the grammar, scoping and the operators. Each case is an expression and its printed
//! value, or `error: ` and a part of its error.

use crate::check;

#[test]
fn numbers() {
    check(&[
        ("[ (1 + 2 * 3) (7 / -2) (1 - -1) (- 1 - 1) (2 - 1 - 1) 010 ]", "[ 7 -3 2 -2 0 10 ]"),
        (
            "[ (1 + 0.5) .5 1.e3 1000000.0 0.00001234 123456.7 ]",
            "[ 1.5 0.5 1000 1e+06 1.234e-05 123457 ]",
        ),
        (
            "let n = 1152921504606846975; in [ (n + 1) (n + 1 - 1 == n) ]",
            "[ 1152921504606846976 true ]",
        ),
        ("9223372036854775807 + 1", "error: integer overflow"),
        ("(-9223372036854775807 - 1) / -1", "error: integer overflow"),
        ("9223372036854775808", "error: out of range"),
        ("1.0 / 0", "error: division by zero"),
        ("let n = 9223372036854775807; in length [ (n + 1) ]", "1"),
    ]);
}

#[test]
fn operators() {
    check(&[
        (
            "[ (!true || true) (false -> false -> false) (1 < 2 == true) (!{ } ? a) ]",
            "[ true true true true ]",
        ),
        ("[ (false && throw \"\") (true || throw \"\") ]", "[ false true ]"),
        (
            "[ ([ 1 2 ] < [ 1 3 ]) ([ ] < [ ]) (\"a\" >= \"b\") (1 == 1.0) ]",
            "[ true false false true ]",
        ),
        ("[ 1 ] ++ [ ] ++ [ 2 3 ]", "[ 1 2 3 ]"),
        ("let __sub = a: b: 42; in [ (1 - 1) (-1) ]", "[ 42 42 ]"),
        ("1 == 1 == true", "error: comparisons do not chain"),
        ("{ } < { }", "error: cannot compare a set with a set"),
        ("true && 1", "error: expected a Boolean but found an integer: 1"),
        ("1 + \"a\"", "error: cannot add a string to an integer"),
    ]);
}

#[test]
fn a_function_equals_itself_only_as_a_member() {
    check(&[(
        "let f = x: x; s = { inherit f; }; in [ (f == f) ([ f ] == [ f ]) (s == s) ([ s.f ] == [ s.f ]) (elem f [ f ]) ]",
        "[ false true true false true ]",
    )]);
}

#[test]
fn strings() {
    check(&[
        (r#""a\n\${b} $${c} \q$""#, r#""a\n\${b} $\${c} q$""#),
        ("\"a\r\nb\rc\"", r#""a\nb\nc""#),
        ("''\n  a\n    b\n\n  ${\"c\"}\n ''", r#""a\n  b\n\nc\n""#),
        ("''''${a} ''' ''\\t $${b} '$''", r#""\${a} '' \t $\${b} '$""#),
        ("''\n   a\n ''\\ b''", r#""  a\n b""#),
        ("''\r\n  a\r\n''", r#""\r\n  a\r\n""#),
        (r#""${{ __toString = s: s.x; x = "a"; }}${{ outPath = "b"; }}""#, r#""ab""#),
        ("[ x:x http://a/b?c=d ]", r#"[ "x:x" "http://a/b?c=d" ]"#),
        (r#""${1}""#, "error: cannot coerce an integer to a string"),
        ("\"a", "error: this string is never closed"),
        ("1 /* a", "error: this comment is never closed"),
    ]);
}

#[test]
fn paths() {
    check(&[
        (
            r#"[ a/2 ./a/../b /. ./a${"b"}/c /${"a"} (/a + "/../b" + /c) ]"#,
            "[ /a/2 /b / /ab/c /a /b/c ]",
        ),
        ("./a/", "error: cannot end with a slash"),
        (r#"/a + toFile "b" """#, "error: cannot be appended to a path"),
    ]);
}

#[test]
fn sets() {
    check(&[
        (
            "{ a.b = 1; a = { c = 2; }; a.d.e = 3; ${null} = 4; }",
            "{ a = { b = 1; c = 2; d = { e = 3; }; }; }",
        ),
        (
            r#"{ or = 1; "if" = 2; "a b" = 3; "" = 4; }"#,
            r#"{ "" = 4; "a b" = 3; "if" = 2; or = 1; }"#,
        ),
        ("rec { a = b; b = 1; ${\"c\" + \"\"} = a; }", "{ a = 1; b = 1; c = 1; }"),
        ("(rec { a = 1; b = a; __overrides.a = 2; }).b", "2"),
        (
            "{ a = { inherit ({ x = 1; }) x; }; a = { inherit ({ y = 2; }) y; }; }",
            "{ a = { x = 1; y = 2; }; }",
        ),
        ("[ ({ }.a.b or 1) ((1).a or 2) (1 ? a) ({ a = throw \"\"; } ? a) ]", "[ 1 2 false true ]"),
        ("{ a.b = 1; a.b = 2; }", "error: attribute 'a.b' is already defined"),
        ("{ a = 1; ${\"a\" + \"\"} = 2; }", "error: attribute 'a' is already defined"),
        ("let ${\"a\" + \"\"} = 1; in 1", "error: cannot define a name that is computed"),
    ]);
    let many: String = (0..40).map(|n| format!("a{n}.x = {n}; ")).collect();
    check(&[
        (&format!("{{ {many} a3.y = 0; }}.a3"), "{ x = 3; y = 0; }"),
        (&format!("{{ {many} a39 = 0; }}"), "error: attribute 'a39' is already defined"),
    ]);
}

#[test]
fn scopes() {
    check(&[
        ("let a = 1; in with { a = 2; b = 3; c = 4; }; with { b = 5; }; [ a b c ]", "[ 1 5 4 ]"),
        ("[ (with { a = 1; }; x: a) (with { a = 2; }; let b = a; in b) ]", "[ <LAMBDA> 2 ]"),
        ("let a = 1; in let inherit a; inherit (s) b; s.b = a + 1; in [ a b ]", "[ 1 2 ]"),
        ("with throw \"\"; 1", "1"),
        ("let true = 1; in true", "1"),
        ("let { a = 1; body = a; }", "1"),
        ("let or = 1; f = x: x; in f or", "1"),
        ("let a = b; b = a; in a", "error: infinite recursion"),
    ]);
}

#[test]
fn functions() {
    check(&[
        ("({ a ? b, b ? 1 }@all: [ a all ]) { }", "[ 1 { } ]"),
        ("(x: y: x: x) 1 2 3", "3"),
        ("let f = a: b: c: d: e: g: [ a c g ]; h = f 1 2; in h 3 4 5 6", "[ 1 3 6 ]"),
        ("{ __functor = self: a: b: self.n + a + b; n = 1; } 2 3", "6"),
        ("let f = x: let f = y: y + 1; in f x; in f 1", "2"),
        (
            "let f = n: fs: if n == 0 then fs else f (n - 1) (fs ++ [ (_: n) ]); in map (g: g 0) (f 3 [ ])",
            "[ 3 2 1 ]",
        ),
        ("[ map (map 1) ((a: b: a) 1) derivation ]", "[ <PRIMOP> <PRIMOP-APP> <LAMBDA> <LAMBDA> ]"),
        ("{ a, a }: 1", "error: two arguments named 'a'"),
        ("({ }: 1) 2", "error: expected a set as the argument"),
        ("1 2", "error: expected a function but found an integer"),
    ]);
}

#[test]
fn printing_marks_repeated_values() {
    check(&[
        ("let a = { b = a; }; in a", "{ b = «repeated»; }"),
        ("let l = [ 1 ]; in [ l l ((x: x) l) ]", "[ [ 1 ] «repeated» [ 1 ] ]"),
        ("map (_: { a = 1; }) [ 1 2 ]", "[ { a = 1; } { a = 1; } ]"),
    ]);
}
