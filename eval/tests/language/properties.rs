//! Property tests of the evaluator, on random input from a fixed seed.

use std::collections::BTreeMap;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use store_eval::EvalOptions;

use crate::generator::ProgramGenerator;
use crate::{evaluator, gc_stress_options, print};

/// Pieces of Nix syntax. Random sequences of them reach more of the parser than random bytes do.
const FRAGMENTS: &[&str] = &[
    "\"", "''", "'", "$", "${", "}", "{", "[", "]", "(", ")", "\\", "/", "./", "~", "<", ">", "/*",
    "*/", "#", "\n", "\r", " ", ".", "...", ":", "@", ",", ";", "=", "?", "-", "+", "!", "1", "0",
    "e", "a", "é", "\0", "or ", "let ", "in ", "rec ", "inherit ", "with ", "if ", "then ",
    "else ", "assert ",
];

/// Writes a map as a Nix set, exactly as the evaluator prints that set.
fn literal(entries: &BTreeMap<u8, u8>) -> String {
    let entries: String =
        entries.iter().map(|(name, value)| format!("n{name:03} = {value}; ")).collect();
    format!("{{ {entries}}}")
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_parser_accepts_or_reports_a_position(
        texts in prop::collection::vec(prop::collection::vec(prop::sample::select(FRAGMENTS), 0..12), 40),
        bytes in prop::collection::vec(any::<u8>(), 0..40),
    ) {
        let (nix, _) = evaluator(EvalOptions::default());
        for text in texts.iter().map(|parts| parts.concat().into_bytes()).chain([bytes]) {
            let result = nix.eval_text(&[b"_: ", &text[..]].concat(), Path::new("/"), &[]);
            prop_assert!(result.err().is_none_or(|error| error.location().is_some()));
        }
    }

    #[test]
    fn collecting_garbage_changes_no_result(seed in any::<u64>()) {
        let mut generator = ProgramGenerator::new(seed);
        let text = if seed % 4 == 0 { generator.derivations() } else { generator.expression() };
        let run = |options| print(&evaluator(options).0, Path::new("/"), &text).map_err(|error| error.to_string());
        prop_assert_eq!(run(gc_stress_options()), run(EvalOptions::default()));
    }

    #[test]
    fn a_printed_string_reads_back_as_itself(text in "[a\"\\\\${}'\n\r\té]{0,12}") {
        let (nix, _) = evaluator(gc_stress_options());
        let printed = nix.print(nix.string(&text)).unwrap();
        prop_assert_eq!(nix.as_str(nix.eval_text(&printed, Path::new("/"), &[]).unwrap()).unwrap(), text);
    }

    #[test]
    fn update_agrees_with_a_map(
        large in prop::collection::btree_map(0..80u8, any::<u8>(), 0..60),
        small in prop::collection::btree_map(0..80u8, any::<u8>(), 0..6),
    ) {
        let (nix, _) = evaluator(gc_stress_options());
        for (left, right) in [(&large, &small), (&small, &large)] {
            let merged = left.iter().chain(right).map(|(name, value)| (*name, *value)).collect();
            let text = format!("{} // {}", literal(left), literal(right));
            prop_assert_eq!(print(&nix, Path::new("/"), &text).unwrap(), literal(&merged));
        }
    }

    #[test]
    fn any_regular_expression_is_refused_or_splits_without_loss(pattern in r"[ab.*+?|()\[\]{},1^$\\:-]{0,8}") {
        let (nix, _) = evaluator(gc_stress_options());
        let program = br#"with builtins; let text = "ab-aab1"; in
            seq (split pattern text) (concatStringsSep "" (map (x: if isList x then head x else x) (split "(${pattern})" text)))"#;
        match nix.eval_text(program, Path::new("/"), &[("pattern", nix.string(&pattern))]) {
            Ok(joined) => prop_assert_eq!(nix.as_str(joined).unwrap(), "ab-aab1"),
            Err(error) => prop_assert!(error.message().starts_with("invalid regular expression")),
        }
    }
}
