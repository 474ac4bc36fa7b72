//! Tests of the interface for a program that embeds the evaluator: handles, selection, printing,
//! extensions and interrupts.

use std::io;
use std::path::Path;

use store_eval::{ContextElement, EvalOptions, Evaluator, Formals, NixValue, ValueKind};

use crate::{PRELUDE, evaluator, gc_stress_options, print, temp_directory};

fn eval(nix: &Evaluator, text: &str) -> NixValue {
    nix.eval_text(format!("{PRELUDE}\n{text}").as_bytes(), Path::new("/"), &[]).unwrap()
}

#[test]
fn values_can_be_created_and_inspected() {
    let (nix, _) = evaluator(gc_stress_options());
    let list =
        nix.list(&[nix.int(i64::MAX), nix.bool(true), nix.null(), nix.path("/a/../b".as_ref())]);
    let set = nix.set(&[
        ("b", nix.null()),
        ("b", list),
        ("a", nix.apply(eval(&nix, "stringLength"), nix.string("xyz"))),
    ]);
    assert_eq!(nix.print(set).unwrap(), b"{ a = 3; b = [ 9223372036854775807 true null /b ]; }");
    assert_eq!(nix.attr_names(set).unwrap(), ["a", "b"]);
    assert_eq!(nix.as_int(nix.attrs(set).unwrap()[0].1).unwrap(), 3);
    let kinds: Vec<_> =
        nix.as_list(list).unwrap().into_iter().map(|item| nix.kind(item).unwrap()).collect();
    assert_eq!(kinds, [ValueKind::Int, ValueKind::Bool, ValueKind::Null, ValueKind::Path]);
    assert!(nix.attr(set, "c").unwrap().is_none());
    assert_eq!(
        nix.as_bool(list).unwrap_err().message().split(':').next(),
        Some("expected a Boolean but found a list")
    );
}

#[test]
fn variables_stay_lazy() {
    let (nix, _) = evaluator(gc_stress_options());
    let variables = [("broken", nix.delay_text(b"(", Path::new("/"), &[])), ("n", nix.int(1))];
    let run = |text: &str| nix.eval_text(text.as_bytes(), Path::new("/"), &variables);
    assert_eq!(
        nix.print_json(run("[ n (builtins.length [ broken ]) ]").unwrap()).unwrap(),
        b"[1,1]"
    );
    assert!(run("broken").unwrap_err().is_incomplete_input());
    assert!(!run(")").unwrap_err().is_incomplete_input());
}

#[test]
fn selection_calls_the_functions_along_the_path() {
    let (nix, _) = evaluator(gc_stress_options());
    let function = eval(&nix, r#"{ x, y ? 2 }: { "a.b" = { ... }@all: [ (x + y) all.z ]; }"#);
    let arguments = [("x", nix.int(1)), ("z", nix.string("z"))];
    let names = vec![("x".to_owned(), false), ("y".to_owned(), true)];
    assert_eq!(nix.formals(function).unwrap(), Some(Formals { names, ellipsis: false }));
    assert_eq!(nix.as_int(nix.select(function, r#""a.b".0"#, &arguments).unwrap()).unwrap(), 3);
    assert_eq!(
        nix.print_raw(nix.select(function, r#""a.b".1"#, &arguments).unwrap()).unwrap(),
        b"z"
    );
    assert!(
        nix.select(function, r#""a.b".2"#, &arguments)
            .unwrap_err()
            .message()
            .contains("out of range")
    );
    assert!(nix.auto_call(function, &[]).unwrap_err().to_string().contains("--arg x"));
}

#[test]
fn shallow_printing_limits_depth_and_shows_errors_inline() {
    let (nix, _) = evaluator(gc_stress_options());
    let value = eval(&nix, r#"{ a.b = 1; b = throw "no"; c = 1 + 1; d = 0; }"#);
    assert_eq!(
        nix.print_shallow(value, 1, 3).unwrap(),
        "{ a = { ... }; b = «error: no»; c = 2; «1 more» }".as_bytes()
    );
}

#[test]
fn traces_and_warnings_reach_the_host() {
    let (nix, host) = evaluator(gc_stress_options());
    eval(&nix, r#"trace "a" (trace [ 1 (throw "") ] (warn "b" 1))"#);
    assert_eq!(*host.log.borrow(), ["trace: a", "trace: [ 1 «thunk» ]", "warning: b"]);
}

#[test]
fn a_host_error_can_be_downcast() {
    let (nix, _) = evaluator(gc_stress_options());
    let error = print(&nix, Path::new("/"), "tryEval (readFile (drv { }))").unwrap_err();
    assert_eq!(
        error.host_error().unwrap().downcast_ref::<io::Error>().unwrap().kind(),
        io::ErrorKind::Other
    );
}

#[test]
fn a_derivation_records_where_its_attributes_are_defined() {
    let (nix, _) = evaluator(gc_stress_options());
    let value =
        eval(&nix, "drv (intersectAttrs { a = 0; } (removeAttrs {\n a = 1; b = 2; } [ \"b\" ]))");
    assert!(nix.is_derivation(value).unwrap());
    let context = nix.context(nix.coerce_to_string(value).unwrap()).unwrap();
    let [ContextElement::Output(path, output)] = &context[..] else { panic!("{context:?}") };
    let locations = nix.derivation_locations(path);
    assert_eq!(output, "out");
    assert_eq!(locations.keys().collect::<Vec<_>>(), ["a", "builder", "name", "system"]);
    assert_eq!(locations["a"].to_string(), "«string»:3:2");
    assert_eq!(nix.attr_location(value, "a").unwrap().as_ref(), Some(&locations["a"]));
}

#[test]
fn only_the_library_sees_an_extension() {
    let directory = temp_directory(&[("lib/default.nix", b"__join \"a\"")]);
    let (mut nix, _) = evaluator(EvalOptions {
        library: Some(directory.path().join("lib")),
        ..gc_stress_options()
    });
    nix.register("__join", 2, |nix, args| {
        Ok(nix.string([nix.as_str(args[0])?, nix.as_str(args[1])?].concat()))
    });
    let run = |text| print(&nix, directory.path(), text);
    assert_eq!(
        run(r#"[ (import ./lib "b") (tryEval (import ./lib (throw ""))).success ]"#).unwrap(),
        r#"[ "ab" false ]"#
    );
    assert_eq!(run("__join").unwrap_err().message(), "undefined variable '__join'");
}

#[test]
fn a_large_lazy_set_behaves_like_an_ordinary_set() {
    let mut sorted: Vec<String> = (0..3000)
        .map(|n| format!("lib{n}"))
        .chain(["curl", "name", "old"].map(String::from))
        .collect();
    sorted.sort();
    let shuffled: Vec<String> = sorted.iter().rev().chain(&sorted[..9]).cloned().collect();
    let (nix, _) = evaluator(EvalOptions::default());
    let function = eval(&nix, r#"name: "${name}!""#);
    let old = eval(&nix, "{ old = 0; lib7 = 0; other = 0; }");
    // The evaluator keeps one large sorted list of names in a special table. The first round
    // creates that table, the second reuses it, and the third, being unsorted, has to intern each
    // name.
    for names in [&sorted, &sorted, &shuffled] {
        let variables = [("pkgs", nix.lazy_set(names, function)), ("few", old)];
        let run =
            |text: &str| nix.print(nix.eval_text(text.as_bytes(), Path::new("/"), &variables)?);
        assert_eq!(
            run(r#"with pkgs; [ curl name pkgs.${"lib" + "42"} (pkgs ? nope) ]"#).unwrap(),
            br#"[ "curl!" "name!" "lib42!" false ]"#
        );
        assert_eq!(
            run("builtins.intersectAttrs few pkgs").unwrap(),
            br#"{ lib7 = "lib7!"; old = "old!"; }"#
        );
        assert_eq!(
            run("with pkgs // few // { lib9 = 1; }; [ lib7 lib8 lib9 ]").unwrap(),
            br#"[ 0 "lib8!" 1 ]"#
        );
        assert_eq!(nix.attr_names(variables[0].1).unwrap(), sorted);
        for typo in ["pkgs.crul", "with pkgs; [ crul ]"] {
            assert!(run(typo).unwrap_err().to_string().contains("did you mean 'curl'?"));
        }
    }
}

#[test]
fn an_interrupted_value_can_be_evaluated_again() {
    let (nix, _) = evaluator(gc_stress_options());
    let set = eval(&nix, "let f = n: if n == 0 then 7 else f (n - 1); in { a = tryEval (f 9); }");
    nix.interrupter().interrupt();
    assert_eq!(nix.print(set).unwrap_err().message(), "interrupted");
    assert_eq!(nix.print_shallow(set, 2, 2).unwrap_err().message(), "interrupted");
    nix.interrupter().resume();
    assert_eq!(nix.print(set).unwrap(), b"{ a = { success = true; value = 7; }; }");
}

#[test]
fn a_thrown_message_says_whether_it_starts_with_a_position() {
    let (nix, _) = evaluator(gc_stress_options());
    let throw = |message| print(&nix, Path::new("/"), &format!("throw \"{message}\"")).unwrap_err();
    assert!(throw("spec.nix:3: no such option").starts_with_position());
    assert!(throw("spec.nix:3:7: no such option").starts_with_position());
    assert!(!throw("no such option: a:3").starts_with_position());
    assert_eq!(throw("error: no such option").message(), "no such option");
}
