//! The same programs and suites through TestCov 3.7, with no isolation, and through `store suite`.
//!
//! Each program's first line has its tests. TestCov uses the host's gcc, lcov and clang-tidy.

use std::fs;
use std::path::Path;

use serde_json::Value;

use super::goal;
use crate::support::{Project, Run, peer};

const GOALS: [&str; 4] = ["DECISIONEDGE", "CONDITIONEDGE", "BASICBLOCKENTRY", "CALL(reach_error)"];
const COLUMNS: [&str; 7] = [
    "id",
    "Execution success",
    "Test",
    "Coverage (individual)",
    "Coverage (accumulated)",
    "Part of reduced suite",
    "Returncode",
];

/// Where TestCov is wrong. docs/guides/suite.md has the reasons.
const KNOWN: [(&str, &str); 6] = [
    ("abort.c", GOALS[2]),
    ("cases.c", GOALS[1]),
    ("error.c", GOALS[0]),
    ("error.c", GOALS[2]),
    ("error.c", GOALS[3]),
    ("preprocessed.i", GOALS[2]),
];

#[test]
fn each_program_has_testcovs_figures_for_one_goal() {
    compare_all(|number, goal| goal == [0, 1, 0, 2][number % 4] || goal == 3);
}

#[test]
#[ignore = "it takes three minutes; run it with scripts/test --all"]
fn each_program_has_testcovs_figures_for_every_goal() {
    compare_all(|_, _| true);
}

fn compare_all(is_chosen: impl Fn(usize, usize) -> bool) {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/suite/programs");
    let mut programs = Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    programs.sort();
    assert!(programs.len() >= 30);
    let mut differences = Vec::new();
    for (number, program) in programs.iter().enumerate() {
        let goals =
            0..if fs::read_to_string(program).unwrap().contains("reach_error") { 4 } else { 3 };
        for goal in goals.filter(|goal| is_chosen(number, *goal)) {
            let flags = [
                ["-32", "-64"][(number + goal) % 2],
                "--reduction",
                ["BY_ORDER", "DIFF"][number / 2 % 2],
            ];
            differences.extend(compare(program, GOALS[goal], &flags));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
}

fn compare(program: &Path, edges: &str, flags: &[&str]) -> Option<String> {
    let (project, name) =
        (Project::with_packages(), program.file_name().unwrap().to_str().unwrap());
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
    let figures = |run: Run| {
        if run.status != Some(0) {
            return run.stderr;
        }
        let (summary, columns) = (run.stdout, COLUMNS.map(|it| project.column(it)));
        // Python writes some whole numbers with a point, and some without.
        let columns = columns.map(|it| {
            Vec::from_iter(it.iter().map(|it| it.as_f64().map_or(it.clone(), Value::from)))
        });
        format!("{summary}{}", serde_json::json!(columns))
    };
    // TestCov fails in a folder whose path is not ASCII.
    let (plain, mut testcov) =
        (tempfile::tempdir().unwrap(), project.program(peer("python/bin/testcov")));
    for file in ["goal.prp", "suite.zip", name] {
        fs::copy(project.path(file), plain.path().join(file)).unwrap();
    }
    let run = Run::of(testcov.args(&args).current_dir(&plain));
    project.write(
        "output/results.json",
        fs::read(plain.path().join("output/results.json")).unwrap_or_default(),
    );
    let theirs = figures(run);
    let ours = figures(project.store(&[&["suite"], &args[..]].concat()));
    let is_known = KNOWN.contains(&(name, edges));
    ((ours == theirs) == is_known)
        .then(|| format!("{name} {edges} {flags:?}\nTestCov:{theirs}\nstore:{ours}"))
}
