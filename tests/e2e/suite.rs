//! Tests of `store suite`, which runs a test suite on a C program and measures its coverage.
//!
//! The suite is in the XML format of Test-Comp, a competition for test generators. Each test lists
//! the values that the program's calls of `__VERIFIER_nondet_*` return. A *goal* is something to
//! cover, such as a branch. The command is compatible with TestCov, the competition's own tool.

mod differential;
mod isolation;
mod reading;

use serde_json::Value;

use crate::support::{Project, Run, nonce};

/// The first two lines of every test program. `next()` reads the test's next input.
const NONDET: &str =
    "extern int __VERIFIER_nondet_int(void);\n#define next __VERIFIER_nondet_int\n";

/// Creates a project with `program.c` and the directory `suite`. Each entry of `tests` holds one
/// test's inputs, separated by whitespace.
fn suite_project(program: &str, tests: &[&str]) -> Project {
    let project = Project::with_packages();
    project.write("program.c", format!("{NONDET}{program}\n"));
    project.write_suite(tests);
    project
}

/// Returns the contents of a property file, which `--goal` takes. `edges` is Test-Comp's name for
/// the kind of goal, such as `DECISIONEDGE` for branches.
fn goal(edges: &str) -> String {
    format!("COVER( init(main()), FQL(COVER EDGES(@{edges})) )\n")
}

impl Project {
    /// Writes `suite/metadata.xml`, and one `suite/test-N.xml` for each entry of `tests`, counted
    /// from 1.
    fn write_suite(&self, tests: &[&str]) {
        let head = "<?xml version=\"1.0\" encoding=\"UTF-8\" standalone=\"no\"?>\n<!DOCTYPE";
        let fields = "sourcecodelang producer specification programfile programhash entryfunction creationtime".split(' ');
        let fields: String = fields.map(|tag| format!("<{tag}>main</{tag}>")).collect();
        self.write("suite/metadata.xml", format!("{head} test-metadata>\n<test-metadata>{fields}<architecture>32bit</architecture></test-metadata>"));
        for (number, test) in (1..).zip(tests) {
            let inputs: String =
                test.split_whitespace().map(|input| format!("<input>{input}</input>\n")).collect();
            let doctype = "testcase PUBLIC \"+//IDN sosy-lab.org//DTD test-format testcase 1.1//EN\" \"http://127.0.0.1:1/testcase.dtd\"";
            self.write(
                format!("suite/test-{number}.xml"),
                format!("{head} {doctype}>\n<testcase>\n{inputs}</testcase>\n"),
            );
        }
    }

    /// Runs `store suite` on `program.c` and the directory `suite`.
    fn suite(&self, flags: &[&str]) -> Run {
        self.store(&[&["suite", "--test-suite", "suite", "program.c"], flags].concat())
    }

    /// Returns the field `name` of every row in `output/results.json`.
    fn column(&self, name: &str) -> Vec<Value> {
        let rows: Vec<Value> = serde_json::from_str(&self.read("output/results.json")).unwrap();
        rows.iter().map(|row| row[name].clone()).collect()
    }

    /// Returns the sorted file names in the archive `zip`, on one line.
    fn names_in(&self, zip: &str) -> String {
        self.shell(&format!(
            "python3 -c 'import zipfile; print(*sorted(zipfile.ZipFile(\"{zip}\").namelist()))'"
        ))
    }
}

/// A program that reads six inputs. Each input that is not 0 covers a goal of its own.
const SIX_INPUT_PROGRAM: &str = "int main(void) { int r = 0; for (int i = 0; i < 6; i++) switch (next() ? i : 9) {
    case 0: r++; break; case 1: r++; break; case 2: r++; break; case 3: r++; break; case 4: r++; break; case 5: r++; break;
    case 7: r++; } return 0; }";

#[test]
fn the_output_has_testcovs_format_and_an_added_test_is_the_only_one_executed() {
    let tests = ["0 1 0 0 0 0", "0 1 1 1 1 0", "1 1 1 0 0 0", "0 0 0 1 1 1"];
    // The unique number keeps the results of an earlier test run from being cache hits.
    let project = suite_project(
        &format!("{SIX_INPUT_PROGRAM} long long unique = {}LL;", nonce() % (1 << 60)),
        &tests,
    );
    let run = project.suite(&["-32", "--no-isolation"]).succeeds();
    assert_eq!(
        run.stdout,
        "\n---Results---\nTests run: 4\nTests in suite: 4\nCoverage: 90.91%\nNumber of goals: 11\nResult: DONE\n"
    );
    assert_eq!(run.stderr, "executed: 4; remembered: 0\n");
    assert_eq!(project.column("Coverage (individual)"), [45.45, 72.73, 63.64, 63.64]);
    assert_eq!(project.column("Coverage (accumulated)"), [45.45, 72.73, 81.82, 90.91]);
    assert!(
        project
            .column("Memory used (byte)")
            .iter()
            .all(|memory| (100_000..8_000_000).contains(&memory.as_u64().unwrap()))
    );
    project.shell("python3 -c 'import xml.dom.minidom as m; m.parse(\"output/coverage.svg\")'");

    for (strategy, kept) in [("BY_ORDER", "1234"), ("DIFF", "234"), ("SMALLEST", "34")] {
        assert_eq!(
            project.suite(&["--reduction", strategy]).succeeds().stderr,
            "executed: 0; remembered: 4\n"
        );
        let names: String = kept.chars().map(|number| format!(" test-{number}.xml")).collect();
        assert_eq!(project.names_in("output/reduced-suite.zip"), format!("metadata.xml{names}\n"));
    }
    let again = project.store(&[
        "suite",
        "--test-suite",
        "output/reduced-suite.zip",
        "--output",
        "again",
        "program.c",
    ]);
    assert!(again.succeeds().stdout.contains("Tests run: 2\nTests in suite: 2\nCoverage: 90.91%"));

    project.write_suite(&[&tests[..], &["0"]].concat());
    let flags = ["--results-format", "csv", "--reduction-output", "kept"];
    assert_eq!(
        project.suite(&flags).succeeds().stderr,
        "executed: 1; remembered: 4; inputs ran out: 1\n"
    );
    let table = project.read("output/results.csv");
    assert!(table.starts_with("id;Test;Coverage (individual);Coverage (accumulated);Part of reduced suite;Execution success;Returncode;CPU-Time (s);"));
    assert!(table.contains("\r\n5;test-5.xml;18.18;90.91;False;True;1;"), "{table}");
    assert_eq!(project.read("output/kept/test-4.xml"), project.read("suite/test-4.xml"));
    project
        .suite(&["--output", ".", "--reduction-output", "suite"])
        .fails(2, &["would replace ./suite"]);
}

#[test]
fn the_test_that_reaches_the_error_is_written_as_a_c_program() {
    let program = "#include <stdio.h>\n#include <stdlib.h>\nvoid reach_error(void) { puts(\"reached\"); exit(7); }
        int main(void) { if (next() == 'a' && next() == -2) reach_error(); }";
    let project = suite_project(program, &["1", "'a' -2", "97 -2"]);
    project.write("goal.prp", goal("CALL(reach_error)"));
    let run = project.suite(&["-64", "--goal", "goal.prp"]).succeeds();
    assert!(
        run.stdout.ends_with(
            "Tests run: 2\nTests in suite: 3\nCoverage: 100.0%\nNumber of goals: 1\nResult: TRUE\n"
        ),
        "{}",
        run.stdout
    );
    assert_eq!(
        project.shell("cc -o covering output/covering-test.c; ./covering || echo $?"),
        "reached\n7\n"
    );
    assert_eq!(project.names_in("output/reduced-suite.zip"), "metadata.xml test-2.xml\n");

    project.write("goal.prp", goal("CALL(__VERIFIER_error)"));
    assert!(
        project.suite(&["--goal", "goal.prp"]).succeeds().stdout.ends_with("Result: UNKNOWN\n")
    );
    assert!(
        !project.path("output/covering-test.c").exists()
            && !project.path("output/reduced-suite.zip").exists()
    );
    project
        .write("program.c", "extern void __VERIFIER_error(); int main() { __VERIFIER_error(); }");
    assert!(project.suite(&["--goal", "goal.prp"]).succeeds().stdout.ends_with("Result: TRUE\n"));
}

#[test]
fn every_input_type_accepts_every_kind_of_literal() {
    // Each row has a C type, the suffix of its `__VERIFIER_nondet_` function, the input as the test
    // writes it, and the value that the program expects.
    let checks = [
        ("_Bool", "bool", "true", "1"),
        ("_Bool", "bool", "256", "1"),
        ("char", "char", "'\\n'", "10"),
        ("char", "char", "'\\xff'", "-1"),
        ("char", "char", "'\\''", "39"),
        ("int", "uchar", "'\\0'", "0"),
        ("int", "uchar", "-1", "255"),
        ("short", "short", "-0x10", "-16"),
        ("unsigned short", "u16", "0XFFFF", "65535"),
        ("int", "int", "4294967295", "-1"),
        ("int", "int", "'&lt;'", "60"),
        ("int", "int", "2.5e1", "25"),
        ("int", "int", "010", "10"),
        ("unsigned", "uint", "0b101u", "5"),
        ("long", "long", "-1L", "-1"),
        ("unsigned long", "size_t", "-1", "~0UL"),
        ("long long", "loff_t", "-9223372036854775808", "1ULL << 63"),
        ("unsigned long long", "ulonglong", "0xffffffffffffffffULL", "~0ULL"),
        ("void *", "pointer", "0x10", "(void *)16"),
        ("float", "float", "true", "1"),
        ("float", "float", "0.1f", "(float)0.1f"),
        ("double", "double", "-0x1.8p1", "-3"),
        ("double", "double", "INFINITY", "1.0 / 0"),
        ("long double", "long_double", "1e4000L", "1e4000L"),
    ];
    let lines = checks.iter().enumerate().map(|(index, (c_type, name, _, value))| {
        format!("{{ {c_type} __VERIFIER_nondet_{name}(); if (__VERIFIER_nondet_{name}() != ({value})) return {}; }}\n", index + 1)
    });
    let string = "char *__VERIFIER_nondet_string(); return __builtin_strcmp(__VERIFIER_nondet_string(), \"text\") ? 99 : 0;";
    let inputs =
        Vec::from_iter(checks.iter().map(|(_, _, input, _)| *input)).join(" ") + " \"text\"";
    let project = suite_project(
        &format!("int main(void) {{ {} {string} }}", lines.collect::<String>()),
        &[&inputs, "1 1 nonsense"],
    );
    // The last run uses cached results, and has to repeat the warning.
    for bits in ["-32", "-64", "-64"] {
        let run = project.suite(&[bits]).succeeds();
        assert_eq!(project.column("Returncode"), [0, -6], "{bits}");
        assert!(
            run.stderr.contains("test-2.xml has an input that is not a valid value of its type"),
            "{}",
            run.stderr
        );
    }
}

#[test]
fn coverage_is_counted_for_programs_and_exits_that_testcov_cannot_handle() {
    let program = "#include \"../include/limit.h\"\n#include <unistd.h>\n#include <stdlib.h>
        int main(void) {
          static int constant = LIMIT > 1 ? 2 : 3;
          int x = next(), table[LIMIT > 1 ? 2 : 3] = { 0 };
          if (x == 1) _exit(0);
          if (x == 2) abort ();
          if (x == 3) *(volatile int *)0 = constant;
          return table[0];
        }";
    let project = suite_project("", &["0", "1", "2", "3"]);
    project
        .write(".git/HEAD", "")
        .write("include/limit.h", "#define LIMIT 5\n")
        .write("src/my prögram.c", format!("\u{feff}{NONDET}{program}").replace('\n', "\r\n"));
    let run = |flags: &[&str]| {
        project
            .store(&[&["suite", "--test-suite", "suite", "src/my prögram.c"], flags].concat())
            .succeeds()
            .stdout
    };
    assert!(run(&[]).contains("Coverage: 100.0%\nNumber of goals: 6\n"));
    assert_eq!(project.column("Termination"), ["exit", "exit", "abort", "crash (SIGSEGV)"]);
    assert_eq!(project.column("Execution success"), [true, true, false, false]);
    run(&["--no-isolation"]);
    assert_eq!(project.column("Execution success"), [true; 4]);
    project.write("goal.prp", goal("CONDITIONEDGE"));
    assert!(run(&["--goal", "goal.prp"]).contains("Coverage: 83.33%\nNumber of goals: 6\n"));
}

#[test]
fn a_program_may_have_its_own_c_library_and_line_numbers() {
    let program = "int getchar(void) { return next(); }
        void *malloc(__SIZE_TYPE__ size) { return next() ? 0 : \"\"; }
        void *realloc(void *old, __SIZE_TYPE__ size) { return malloc(size); }
        void exit(int status) { for (;;); }
        void (reach_error)(void) {}
        #line 1 \"other.c\"
        int main(void) {
          short two; __VERIFIER_nondet_memory(&two, sizeof two);
          if (getchar() == 7 && two == 0x201) reach_error();
        }";
    let project = suite_project(program, &["1", "1 2 7"]);
    project.write("goal.prp", goal("CALL(reach_error)"));
    assert!(project.suite(&["--goal", "goal.prp"]).succeeds().stdout.ends_with("Result: TRUE\n"));
    assert_eq!(project.column("Termination"), ["inputs ran out", "exit"]);
    project.write("goal.prp", goal("BASICBLOCKENTRY"));
    let summary = project.suite(&["--goal", "goal.prp"]).succeeds().stdout;
    assert!(summary.contains("Coverage: 62.5%\nNumber of goals: 8\n"), "{summary}");

    project.write("program.c", "int main(").suite(&[]).fails(1, &["does not compile"]);
    assert!(project.column("id").is_empty() && !project.path("output/reduced-suite.zip").exists());
}

#[test]
fn invalid_arguments_and_programs_get_clear_errors() {
    let project = suite_project("int main(void) { if (next() return 0; }", &["1"]);
    let run = project.suite(&[]).fails(1, &["program.c does not compile", "program.c:3:"]);
    assert!(
        run.stdout.ends_with("No coverage information available\nResult: ERROR\n"),
        "{}",
        run.stdout
    );
    project
        .write("program.c", "int main(void) { return __VERIFIER_nondet_colour(); }")
        .suite(&[])
        .fails(1, &["__VERIFIER_nondet_colour"]);
    project
        .write("goal.prp", "CHECK( init(main()), LTL(G valid-free) )")
        .suite(&["--goal", "goal.prp"])
        .fails(2, &["goal.prp", "@DECISIONEDGE"]);
    project
        .store(&["suite", "--test-suite", "none.zip", "program.c"])
        .fails(2, &["cannot read none.zip"]);
    project
        .store(&["suite", "--test-suite", "goal.prp", "program.c"])
        .fails(1, &["neither a directory nor a zip"]);
}

#[test]
fn the_metadata_sets_the_architecture_and_must_be_complete() {
    let project = suite_project("int main(void) { return sizeof(long); }", &["1"]);
    let size_of_long = |flags: &[&str]| {
        project.suite(flags).succeeds();
        project.column("Returncode")
    };
    assert_eq!(size_of_long(&[]), [4]);
    project.edit("suite/metadata.xml", "32bit", "64bit");
    assert_eq!(size_of_long(&[]), [8]);
    assert_eq!(size_of_long(&["-32"]), [4]);

    project.edit("suite/metadata.xml", "<producer>main</producer>", "");
    let run = project.suite(&[]).fails(1, &["metadata.xml is not valid: it has no <producer>"]);
    assert!(run.stdout.ends_with("No coverage information available\nResult: ERROR\n"));
    std::fs::remove_file(project.path("suite/metadata.xml")).unwrap();
    project.suite(&[]).fails(1, &["it has no metadata.xml"]);
}
