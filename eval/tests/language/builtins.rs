//! Tests of the builtins that need no files and no store. Each case is an expression and its
//! printed value, or `error: ` and a part of its error.

use crate::check;

#[test]
fn lists() {
    check(&[
        (
            "[ (head [ 1 2 ]) (tail [ 1 2 ]) (elemAt [ 1 2 ] 1) (concatLists [ [ 1 ] [ ] [ 2 ] ]) ]",
            "[ 1 [ 2 ] 2 [ 1 2 ] ]",
        ),
        ("[ (length (map (_: throw \"\") [ 1 ])) (map (throw \"\") [ ]) ]", "[ 1 [ ] ]"),
        ("foldl' (_: x: x) (throw \"\") [ 1 ]", "1"),
        ("partition (x: x > 1) [ 1 2 3 ]", "{ right = [ 2 3 ]; wrong = [ 1 ]; }"),
        ("sort (a: b: a / 10 < b / 10) [ 21 12 20 11 ]", "[ 12 11 21 20 ]"),
        ("sort (_: _: true) [ 1 2 3 ]", "[ 3 2 1 ]"),
        (
            "catAttrs \"key\" (genericClosure { startSet = [ { key = 6; } { key = 6.0; } ]; operator = x: [ { key = x.key / 2; } ]; })",
            "[ 6 3 1 0 ]",
        ),
        (
            "genericClosure { startSet = [ { key = 1; } { key = \"a\"; } ]; operator = _: [ ]; }",
            "error: cannot compare",
        ),
        ("elemAt [ 1 ] (-1)", "error: index -1 is out of range"),
        ("head [ ]", "error: empty list"),
        ("genList (x: x) (-1)", "error: cannot make a list"),
    ]);
}

#[test]
fn sets() {
    check(&[
        (
            "attrNames { b = 1; abcdefghz = 1; abcdefgha = 1; A = 1; }",
            r#"[ "A" "abcdefgha" "abcdefghz" "b" ]"#,
        ),
        (r#"listToAttrs [ { name = "a"; value = 1; } { name = "a"; } ]"#, "{ a = 1; }"),
        (r#"removeAttrs { a = 1; b = 2; c = 3; } [ "c" "x" "a" "a" ]"#, "{ b = 2; }"),
        ("intersectAttrs { a = 0; z = 0; } { a = 1; b = 2; }", "{ a = 1; }"),
        (
            "zipAttrsWith (n: v: [ n ] ++ v) [ { a = 1; } { a = 2; b = 3; } ]",
            r#"{ a = [ "a" 1 2 ]; b = [ "b" 3 ]; }"#,
        ),
        ("groupBy typeOf [ 1 null 2 ]", "{ int = [ 1 2 ]; null = [ null ]; }"),
        ("attrNames (mapAttrs 1 { a = 1; })", r#"[ "a" ]"#),
        (
            "[ (functionArgs ({ a, b ? 1 }: 1)) (functionArgs derivation) ]",
            "[ { a = false; b = true; } { outputs = true; } ]",
        ),
    ]);
}

#[test]
fn strings() {
    check(&[
        ("toString [ 1 [ ] [ 2.5 ] null true false /a ]", r#""1 2.500000  1  /a""#),
        (
            r#"[ (substring 1 (-1) "abc") (substring 9 1 "abc") (stringLength "é") ]"#,
            r#"[ "bc" "" 2 ]"#,
        ),
        (r#"replaceStrings [ "a" "" "b" ] [ "x" "-" (throw "") ] "ab""#, r#""x-b-""#),
        (r#"map dirOf [ "a//b" "/a" "a" "//" /a/b ]"#, r#"[ "a" "/" "." "//" /a ]"#),
        (r#"map baseNameOf [ "a/b/" "a//" /a/b ]"#, r#"[ "b" "" "b" ]"#),
        (r#"map (compareVersions "1.0") [ "1.0pre" "1.0a" "1.00" "1.1" ]"#, "[ 1 -1 0 -1 ]"),
        (
            r#"[ (splitVersion "1..a2-b") (parseDrvName "a-b-1-c") ]"#,
            r#"[ [ "1" "a" "2" "b" ] { name = "a-b"; version = "1-c"; } ]"#,
        ),
    ]);
}

#[test]
fn regular_expressions() {
    check(&[
        (r#"match "([[:alpha:]]+)-([0-9]{1,2})(x)?" "ab-12""#, r#"[ "ab" "12" null ]"#),
        (
            r#"[ (match "a" "ab") (match "[]a\\]+" "]\\") (match "(a|ab)(c|bcd)" "abcd") ]"#,
            r#"[ null [ ] [ "a" "bcd" ] ]"#,
        ),
        (r#"[ (match "(a*)*" "aa") (match "(a|b*)+c" "abc") ]"#, r#"[ [ "" ] [ "" ] ]"#),
        (r#"split "a|ab" "xaby""#, r#"[ "x" [ ] "y" ]"#),
        (r#"split "a*" "bac""#, r#"[ "" [ ] "b" [ ] "" [ ] "c" [ ] "" ]"#),
        (r#"split "^a" "aa""#, r#"[ "" [ ] "a" ]"#),
        (r#"match "\\d" "1""#, "error: a backslash may stand only before"),
        (r#"match "(a" "a""#, "error: never closed"),
    ]);
}

#[test]
fn json_toml_and_xml() {
    check(&[
        (
            "toJSON [ 1.0 0.1 1.0e15 0.00001 { b = null; a = { outPath = 1; }; } ]",
            r#""[1.0,0.1,1e+15,1e-05,{\"a\":1,\"b\":null}]""#,
        ),
        (
            r#"fromJSON ''[-0, -0.0, 1e2, "\" -0\u00e9", {"a": 1, "a": 2}]''"#,
            r#"[ 0 -0 100 "\" -0é" { a = 2; } ]"#,
        ),
        (
            r#"fromTOML "a = 0xff\n[[b]]\nc.d = 1_0.5""#,
            "{ a = 255; b = [ { c = { d = 10.5; }; } ]; }",
        ),
        (
            r#"substring 39 99 (toXML { a = "<"; })"#,
            r#""<expr>\n  <attrs>\n    <attr name=\"a\">\n      <string value=\"&lt;\" />\n    </attr>\n  </attrs>\n</expr>\n""#,
        ),
        (
            "toJSON [ 580.22269 (-0.001) 0.0 1200.0 1.0e23 ]",
            r#""[580.2226899999999,-0.001,0.0,1200.0,9.999999999999999e+22]""#,
        ),
        ("toJSON { a = x: x; }", "error: cannot convert a function to JSON"),
        (r#"toJSON (substring 0 1 "é")"#, "error: not valid UTF-8"),
        (r#"fromJSON "9223372036854775808""#, "error: out of range"),
        (r#"fromJSON ''"\u0000"''"#, "error: NUL byte"),
        (r#"fromTOML "a = 1\nb = ""#, "error: at line 2"),
        (r#"fromTOML "a = 2020-01-01""#, "error: date or time"),
    ]);
}

#[test]
fn hashes() {
    check(&[
        (r#"hashString "md5" "abc""#, r#""900150983cd24fb0d6963f7d28e17f72""#),
        (
            r#"foldl' (hash: toHashFormat: convertHash { inherit hash toHashFormat; hashAlgo = "md5"; }) (hashString "md5" "abc") [ "nix32" "base64" "base16" "sri" ]"#,
            r#""md5-kAFQmDzST7DWlj99KOF/cg==""#,
        ),
        (
            r#"convertHash { hash = "md5-kAFQmDzST7DWlj99KOF/ch"; toHashFormat = "base64"; }"#,
            r#""kAFQmDzST7DWlj99KOF/cg==""#,
        ),
        (r#"convertHash { hash = "sha1:00"; toHashFormat = "sri"; }"#, "error: wrong length"),
        (r#"hashString "blake3" """#, "error: unknown hash algorithm"),
    ]);
}

#[test]
fn errors_strictness_and_rounding() {
    check(&[
        (
            "map (x: (tryEval x).success) [ (throw \"\") (assert false; 1) <absent> [ (throw \"\") ] ]",
            "[ false false false true ]",
        ),
        ("let a = throw \"\"; in [ (tryEval a).success (tryEval a).success ]", "[ false false ]"),
        ("let a = [ a ]; in deepSeq a 1", "1"),
        ("[ (ceil 1.5) (floor (-1.5)) (bitAnd 6 3) (builtins ? getFlake) ]", "[ 2 -2 2 false ]"),
        ("tryEval (abort \"stop\")", "error: evaluation aborted: stop"),
        ("tryEval { }.a", "error: attribute 'a' is missing"),
        ("deepSeq { a = [ (throw \"deep\") ]; } 1", "error: deep"),
        ("builtins.getFlake \"a\"", "error: flakes are not supported"),
        ("fetchTree { }", "error: flakes are not supported"),
    ]);
}

#[test]
fn a_selected_builtin_gets_a_new_identity() {
    check(&[
        ("[ builtins.add ] == [ builtins.add ]", "false"),
        ("let f = builtins.add; in [ f ] == [ f ]", "true"),
        ("let f = x: x; in sort (_: _: false) [ f ] == [ f ]", "true"),
    ]);
}

#[test]
fn experimental_builtins_are_absent_and_say_why() {
    check(&[("builtins ? outputOf", "false"), ("builtins.fetchClosure", "error: not supported")]);
}
