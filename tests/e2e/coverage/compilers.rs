//! Tests coverage of builds that use their compilers in unusual ways, such as remapped paths,
//! generated sources, sanitizers, and sources that several packages share.

use super::{PACKAGES, counts, counts_at_labels, sample_project};
use crate::support::{Project, Run};

/// A C function with one labelled line. An argument above 1 reads past the end of `table`.
const TWICE_C: &str = "int table[2];
int twice(int at) {
    return 2 * table[at]; /* ran */
}
";
/// A C program that calls `twice` two times, the second time with its argument count.
const MAIN_C: &str =
    "int twice(int);\nint main(int count, char **words) { return twice(1) + twice(count); }\n";

/// Builds a package named `it` from [`TWICE_C`] and [`MAIN_C`], and runs its program with coverage.
///
/// `script` must compile the sources in the directory `$S` to the program `$it`. `inputs` names the
/// build's packages, `flags` go to `store run`, and `arguments` go to the program.
fn build_and_measure(
    project: &Project,
    inputs: &str,
    script: &str,
    flags: &[&str],
    arguments: &[&str],
) -> Run {
    let package = format!(
        "{{ pkgs }}: with pkgs; mkDerivation {{ name = \"it\"; src = ./src; nativeBuildInputs = [ {inputs} ];
           installPhase = ''S=$PWD it=$out/bin/it; mkdir -p $out/bin build; cd build; {script}''; }}"
    );
    project.write("src/twice.c", TWICE_C).write("src/main.c", MAIN_C).write("default.nix", package);
    let run = [&["run", "-p", "./default.nix", "--coverage", "it"], flags, &["--"]].concat();
    project.with_mirror(&[&run[..], &["true"]].concat());
    project.store(&[&run[..], &["it"], arguments].concat())
}

/// Runs [`build_and_measure`] in a new project, and checks that both calls of `twice` are counted.
fn check_both_calls_are_counted(inputs: &str, script: &str, flags: &[&str]) -> Project {
    let project = Project::with_packages();
    let run = build_and_measure(&project, inputs, script, flags, &[]).succeeds();
    assert!(!run.stderr.contains("warning: it"), "{}", run.stderr);
    assert_eq!(counts_at_labels(&project, "lcov.info", "src/twice.c", ["ran"]), [2], "{script}");
    project
}

#[test]
fn sources_are_found_when_the_build_remaps_their_paths_or_copies_them() {
    check_both_calls_are_counted("", "cc -ffile-prefix-map=$S=. -o $it $S/*.c", &[]);
    check_both_calls_are_counted("", "cp $S/*.c /tmp; cc -o $it /tmp/*.c", &[]);
}

#[test]
fn a_deleted_or_patched_source_is_not_attributed_to_the_project_file() {
    let project = Project::with_packages();
    let script =
        "mv $S/twice.c gone.c; sed -i '1i //' $S/main.c; cc -o $it gone.c $S/main.c; rm gone.c";
    build_and_measure(&project, "", script, &[], &[])
        .fails(0, &["it: counted without a source file to show: it/build/gone.c"]);
    let counts = counts(&project, "result/coverage/lcov.info");
    assert!(counts.keys().all(|(file, _)| file.starts_with("it/")), "{counts:?}");
    assert_eq!(counts[&("it/main.c".into(), "DA:3".into())], 1);
    assert_eq!(counts[&("it/build/gone.c".into(), "DA:3".into())], 2);
}

/// Checks that a function that never runs is reported as uncovered, even though it follows a
/// `#line` directive that names a missing file.
fn check_generated_code_is_counted(compiler: &str, inputs: &str) -> Project {
    let project = Project::with_packages();
    let generated = "#line 5000000 \"grammar.rl\"\nint never(int x) {\n  return x + 1;\n}\n";
    project.write("src/generated.c", generated);
    let script = format!("{compiler} -o $it $S/*.c");
    build_and_measure(&project, inputs, &script, &[], &[]).succeeds();
    let counts = counts(&project, "result/coverage/lcov.info");
    assert!(counts.iter().any(|((_, key), count)| key == "FN:never" && *count == 0), "{counts:?}");
    project.store(&["coverage", "result", "--fail-under", "100"]).fails(1, &["lines have run"]);
    project
}

#[test]
fn code_under_a_line_directive_that_names_a_missing_file_is_counted() {
    let project = check_generated_code_is_counted("cc", "");
    let page = project.read("result/coverage/files/it/build/grammar.rl.html");
    assert!(page.contains(r#"<tr id="5000001" class="missed">"#), "{page}");
}

#[test]
fn a_threshold_is_not_met_while_a_package_is_missing_from_the_total() {
    let project = sample_project();
    let app = format!("{PACKAGES}.app");
    // This package compiles nothing, so it has no lines that could be counted.
    let other = r#"pkgs.runCommandCC "other" { } "mkdir $out""#;
    let run = ["run", "-p", &app, "-p", other, "--coverage", "app,other", "app", "left"];
    project.store(&run).fails(0, &["other: nothing of it is measured"]);
    project
        .store(&["coverage", "result", "--fail-under", "1"])
        .fails(1, &["missing from the total"]);
}

#[test]
fn coverage_works_together_with_the_address_sanitizer() {
    let script = "cc -o $it $S/*.c";
    let flags = ["--variant", "asan=it"];
    let project = check_both_calls_are_counted("", script, &flags);
    build_and_measure(&project, "", script, &flags, &["beyond"])
        .fails(1, &["global-buffer-overflow"]);
}

#[test]
fn a_source_that_two_packages_compile_counts_for_both() {
    let project = sample_project();
    let twin = format!(r#"{PACKAGES}.libword.overrideAttrs {{ pname = "twin"; }}"#);
    let app = format!("{PACKAGES}.app");
    let flags = ["--coverage", "libword,twin", "app", "left"];
    project.store(&[&["run", "-p", &app, "-p", &twin], &flags[..]].concat()).succeeds();
    let report: serde_json::Value =
        serde_json::from_str(&project.read("result/coverage/coverage.json")).unwrap();
    let lines = [0, 1].map(|index| &report["packages"][index]["lines"]);
    assert_eq!(lines, [&report["total"]["lines"]; 2]);
}

#[test]
fn a_generic_function_that_only_another_crate_calls_is_counted() {
    let project = sample_project();
    project.write("tool/src/lib.rs", "pub fn same<T>(it: T) -> T { it }\n");
    project.write("tool/src/main.rs", "fn main() { tool::same(1); }\n");
    let tool = format!("{PACKAGES}.tool");
    project.store(&["run", "-p", &tool, "--coverage", "tool", "tool"]).succeeds();
    let counts = counts(&project, "result/coverage/lcov.info");
    let functions = counts.iter().filter(|((_, key), _)| key.starts_with("FN:"));
    assert_eq!(Vec::from_iter(functions.map(|(_, count)| *count)), [1, 1], "{counts:?}");
}

#[test]
fn clang_objects_are_counted_whether_clang_or_gcc_links_them() {
    for linker in ["clang", "gcc"] {
        let script = format!(
            "clang -w -ffile-prefix-map=$S=. -c $S/twice.c; {linker} -o $it twice.o $S/main.c"
        );
        check_both_calls_are_counted("clang", &script, &[]);
    }
    check_generated_code_is_counted("clang", "clang");
}
