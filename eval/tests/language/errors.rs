//! Tests of the complete text of errors: the message, the source excerpt, the hint and the trace.

use store_eval::EvalOptions;

use crate::{evaluator, temp_directory};

/// A stand-in for the built-in Nix library, whose positions errors treat specially.
const LIBRARY: &[u8] = b"{\n  need = set: set.name;\n  refuse = why: throw why;\n}";

/// Evaluates `text` as the file `a.nix`, with the library in `./lib`, and compares the whole error.
#[track_caller]
fn check(text: &str, expected: &str) {
    check_with(&EvalOptions::default(), text, expected);
}

/// Like [`check`], with other options. It runs with and without a collection at every allocation.
#[track_caller]
fn check_with(options: &EvalOptions, text: &str, expected: &str) {
    let directory = temp_directory(&[("a.nix", text.as_bytes()), ("lib/default.nix", LIBRARY)]);
    for collect_at_every_allocation in [false, true] {
        let library = Some(directory.path().join("lib"));
        let (nix, _) =
            evaluator(EvalOptions { library, collect_at_every_allocation, ..options.clone() });
        let error = nix
            .eval_file(&directory.path().join("a.nix"))
            .and_then(|value| nix.print(value))
            .unwrap_err();
        let found = error.to_string().replace(&format!("{}/", directory.path().display()), "");
        assert_eq!(found, expected, "\n{found}");
    }
}

#[test]
fn a_syntax_error_points_at_its_token() {
    check(
        "{\r\n\t\"é\" = 1\r\n}",
        "\
syntax error: unexpected '}', expected ';'
  at a.nix:3:1
    3 | }
      | ^",
    );
}

#[test]
fn a_misspelled_name_gets_a_suggestion_and_an_attribute_path() {
    check(
        "let pkgs.curl = 1; in\n{ \"é\" = [ pkgs.crul ]; }",
        "\
attribute 'crul' is missing
  at a.nix:2:17
    2 | { \"é\" = [ pkgs.crul ]; }
      |                ^
  did you mean 'curl'?
  while evaluating the attribute 'é' at a.nix:2:3
  in the value at \"é\".0",
    );
    check(
        "with { curl = 1; }; crul",
        "\
undefined variable 'crul'
  at a.nix:1:21
    1 | with { curl = 1; }; crul
      |                     ^
  did you mean 'curl'?",
    );
}

#[test]
fn a_wrong_argument_names_the_function() {
    check(
        "let f = { name }: 1; in f { nmae = 1; }",
        "\
the function 'f' was called without its argument 'name'
  at a.nix:1:25
    1 | let f = { name }: 1; in f { nmae = 1; }
      |                         ^
  is it misspelled as 'nmae'?
  the argument is declared at a.nix:1:11",
    );
}

#[test]
fn an_error_in_the_library_shows_the_users_line_first() {
    check(
        "with import ./lib;\nneed { }",
        "\
attribute 'name' is missing
  at a.nix:2:1
    2 | need { }
      | ^
  the set is empty
  raised at <store>/default.nix:2:19",
    );
}

#[test]
fn repeated_frames_are_hidden_without_show_trace() {
    let text = "let f = n: if n == 0 then throw \"no\" else 1 + f (n - 1); in\nf 3";
    let head = "\
no
  at a.nix:1:27
    1 | let f = n: if n == 0 then throw \"no\" else 1 + f (n - 1); in
      |                           ^";
    let inner = "\n  while calling 'f' at a.nix:1:47";
    let outer = "\n  while calling 'f' at a.nix:2:1";
    check(text, &format!("{head}{inner}{outer}\n  (2 more frames; --show-trace shows them)"));
    check_with(
        &EvalOptions { show_trace: true, ..EvalOptions::default() },
        text,
        &format!("{head}{inner}{inner}{inner}{outer}"),
    );
}

#[test]
fn a_forgotten_semicolon_is_named_and_wide_characters_keep_the_caret_in_place() {
    check(
        "{ a = \"日本\" b = 2; }",
        "\
syntax error: unexpected '=', expected ';'
  at a.nix:1:18
    1 | { a = \"日本\" b = 2; }
      |                ^
  is the ';' missing before this name, or is '==' meant?",
    );
}
