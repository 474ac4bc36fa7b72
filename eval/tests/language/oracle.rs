//! Asks a real Nix 2.26, if `STORE_TEST_NIX` holds the command that runs its `nix-instantiate`.

use std::path::Path;
use std::process::Command;

use crate::generator::Generator;
use crate::{PRELUDE, evaluator, print, stressed};

/// What Nix prints, or its error.
pub(crate) fn ask(base: &Path, text: &str) -> Option<Result<String, String>> {
    let command = std::env::var("STORE_TEST_NIX").ok()?;
    let mut words = command.split_whitespace();
    let output = Command::new(words.next()?)
        .args(words)
        .arg("--store")
        .arg(Path::new(env!("CARGO_TARGET_TMPDIR")).join("nix"))
        .args([
            "--option",
            "build-users-group",
            "",
            "--extra-experimental-features",
            "ca-derivations",
        ])
        .args(["--eval", "--strict", "--read-write-mode", "-E", &format!("{PRELUDE}\n{text}")])
        .current_dir(base)
        .output()
        .expect("STORE_TEST_NIX must be a command");
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
    Some(if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) })
}

fn compare(count: u64, generate: fn(&mut Generator) -> String) {
    let (base, mut successes) = (Path::new("/"), 0);
    for seed in 0..count {
        let text = generate(&mut Generator::new(seed));
        let theirs = ask(base, &text).expect("set STORE_TEST_NIX");
        let ours = print(&evaluator(stressed()).0, base, &text);
        assert_eq!(
            ours.as_ref().ok(),
            theirs.as_ref().ok(),
            "seed {seed}: {text}\n{ours:?}\n{theirs:?}"
        );
        successes += u64::from(ours.is_ok());
    }
    assert!(successes > count / 2, "only {successes} of {count} cases have a value");
}

#[test]
#[ignore = "needs Nix"]
fn generated_expressions_give_what_nix_gives() {
    compare(500, Generator::expression);
}

#[test]
#[ignore = "needs Nix"]
fn generated_derivations_get_the_paths_that_nix_gives() {
    compare(150, Generator::derivations);
}
