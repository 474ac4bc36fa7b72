//! Runs the same programs and suites through TestCov 3.7 and through `store suite`, both without
//! isolation, and compares their results. Both tools run a test suite from the Test-Comp
//! competition on a C program, and measure a kind of coverage that is called the *goal*.
//!
//! The programs are in `suite/programs`. The first line of each lists its tests' inputs, with `|`
//! between tests. TestCov uses the host's gcc, lcov and clang-tidy.

use std::fs;
use std::path::Path;

use serde_json::Value;

use super::goal;
use crate::support::{Project, Run, third_party_program};

// The coverage goals, as a property file names them.
const BRANCHES: &str = "DECISIONEDGE";
const CONDITIONS: &str = "CONDITIONEDGE";
const STATEMENTS: &str = "BASICBLOCKENTRY";
/// This goal applies only to programs that call `reach_error`.
const ERROR_CALL: &str = "CALL(reach_error)";
const GOALS: [&str; 4] = [BRANCHES, CONDITIONS, STATEMENTS, ERROR_CALL];

/// The columns of `results.json` that are compared.
const COLUMNS: [&str; 7] = [
    "id",
    "Execution success",
    "Test",
    "Coverage (individual)",
    "Coverage (accumulated)",
    "Part of reduced suite",
    "Returncode",
];

/// The programs and goals for which TestCov is wrong, so that the results must differ.
/// `docs/guides/suite.md` gives the reasons.
const KNOWN_DIFFERENCES: [(&str, &str); 6] = [
    ("abort.c", STATEMENTS),
    ("cases.c", CONDITIONS),
    ("error.c", BRANCHES),
    ("error.c", STATEMENTS),
    ("error.c", ERROR_CALL),
    ("preprocessed.i", STATEMENTS),
];

#[test]
fn a_sample_of_programs_matches_testcov_for_branches() {
    compare_all(|number, goal| goal == BRANCHES && is_in_sample(number, goal));
}

#[test]
fn a_sample_of_programs_matches_testcov_for_the_other_goals() {
    compare_all(|number, goal| goal != BRANCHES && is_in_sample(number, goal));
}

#[test]
#[ignore = "it takes minutes; run it with scripts/test --all"]
fn the_remaining_programs_match_testcov_for_every_goal() {
    compare_all(|number, goal| !is_in_sample(number, goal));
}

/// Returns whether the default tests compare the program with index `number` for `goal`. One
/// comparison takes seconds, so they compare only a sample, which favours the default goal.
fn is_in_sample(number: usize, goal: &str) -> bool {
    match goal {
        BRANCHES => number.is_multiple_of(2),
        CONDITIONS => number % 8 == 1,
        STATEMENTS => number % 8 == 3,
        _ => true,
    }
}

/// Compares the two tools on each pair of a program and a goal that `is_chosen` accepts.
/// `is_chosen` gets the program's index in sorted order, and the goal.
fn compare_all(is_chosen: impl Fn(usize, &str) -> bool) {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/suite/programs");
    let mut programs =
        Vec::from_iter(fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()));
    programs.sort();
    assert!(programs.len() >= 30);
    let mut differences = Vec::new();
    for (number, program) in programs.iter().enumerate() {
        let calls_error = fs::read_to_string(program).unwrap().contains("reach_error");
        for (goal_number, goal) in GOALS.into_iter().enumerate() {
            if !is_chosen(number, goal) || (goal == ERROR_CALL && !calls_error) {
                continue;
            }
            // Vary the architecture and the strategy for reducing the suite from pair to pair.
            let flags = [
                ["-32", "-64"][(number + goal_number) % 2],
                "--reduction",
                ["BY_ORDER", "DIFF"][number / 2 % 2],
            ];
            differences.extend(compare(program, goal, &flags));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
}

/// Runs both tools on one program with the goal `edges`. Returns a description if the results
/// differ unexpectedly, or if they agree although [`KNOWN_DIFFERENCES`] lists the pair.
fn compare(program: &Path, edges: &str, flags: &[&str]) -> Option<String> {
    let project = Project::with_packages();
    let name = program.file_name().unwrap().to_str().unwrap();
    let text = fs::read_to_string(program).unwrap();
    project.write(name, &text).write("goal.prp", goal(edges));
    project.write_suite(&Vec::from_iter(
        text.lines().next().unwrap().trim_start_matches("// tests:").split('|'),
    ));
    project.shell("cd suite; python3 -m zipfile -c ../suite.zip *");
    let args = [
        flags,
        &["--no-isolation", "--no-plots", "--goal", "goal.prp", "--test-suite", "suite.zip", name],
    ]
    .concat();
    let results = |run: Run| {
        if run.status != Some(0) {
            return run.stderr;
        }
        let summary = run.stdout;
        let columns = COLUMNS.map(|column| project.column(column));
        // Python writes some whole numbers with a decimal point, and some without.
        let columns = columns.map(|column| {
            Vec::from_iter(
                column.iter().map(|value| value.as_f64().map_or(value.clone(), Value::from)),
            )
        });
        format!("{summary}{}", serde_json::json!(columns))
    };
    // TestCov fails in a directory whose path is not ASCII.
    let ascii_directory = tempfile::tempdir().unwrap();
    let mut testcov = project.program(third_party_program("python/bin/testcov"));
    for file in ["goal.prp", "suite.zip", name] {
        fs::copy(project.path(file), ascii_directory.path().join(file)).unwrap();
    }
    let run = Run::of(testcov.args(&args).current_dir(&ascii_directory));
    project.write(
        "output/results.json",
        fs::read(ascii_directory.path().join("output/results.json")).unwrap_or_default(),
    );
    let theirs = results(run);
    let ours = results(project.store(&[&["suite"], &args[..]].concat()));
    let is_known = KNOWN_DIFFERENCES.contains(&(name, edges));
    let differs = ours != theirs;
    if differs == is_known {
        return None;
    }
    Some(format!("{name} {edges} {flags:?}\nTestCov:{theirs}\nstore:{ours}"))
}
