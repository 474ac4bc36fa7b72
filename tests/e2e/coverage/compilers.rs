//! Builds that use their compilers in unusual ways.

use super::{PACKAGES, counts, marked, project};
use crate::support::{Project, Run};

const TWICE: &str = "int table[2];
int twice(int at) {
    return 2 * table[at]; /* ran */
}
";
const MAIN: &str =
    "int twice(int);\nint main(int count, char **words) { return twice(1) + twice(count); }\n";

/// Builds `$out/bin/it` from the folder `$S` by a script, and runs it.
fn measure(project: &Project, inputs: &str, script: &str, flags: &[&str], words: &[&str]) -> Run {
    let package = format!(
        "{{ pkgs }}: with pkgs; mkDerivation {{ name = \"it\"; src = ./src; nativeBuildInputs = [ {inputs} ];
           installPhase = ''S=$PWD it=$out/bin/it; mkdir -p $out/bin build; cd build; {script}''; }}"
    );
    project.write("src/twice.c", TWICE).write("src/main.c", MAIN).write("default.nix", package);
    let run = [&["run", "-p", "./default.nix", "--coverage", "it"], flags, &["--"]].concat();
    project.with_mirror(&[&run[..], &["true"]].concat());
    project.store(&[&run[..], &["it"], words].concat())
}

fn counts_both_calls(inputs: &str, script: &str, flags: &[&str]) -> Project {
    let project = Project::with_packages();
    let run = measure(&project, inputs, script, flags, &[]).succeeds();
    assert!(!run.stderr.contains("warning: it"), "{}", run.stderr);
    assert_eq!(marked(&project, "lcov.info", "src/twice.c", ["ran"]), [2], "{script}");
    project
}

#[test]
fn paths_that_a_build_maps_or_leaves_are_still_found() {
    counts_both_calls("", "cc -ffile-prefix-map=$S=. -o $it $S/*.c", &[]);
    counts_both_calls("", "cp $S/*.c /tmp; cc -o $it /tmp/*.c", &[]);
}

#[test]
fn a_source_that_is_gone_or_patched_does_not_pass_for_the_users() {
    let project = Project::with_packages();
    let script =
        "mv $S/twice.c gone.c; sed -i '1i //' $S/main.c; cc -o $it gone.c $S/main.c; rm gone.c";
    measure(&project, "", script, &[], &[])
        .fails(0, &["it: counted without a source file to show: it/build/gone.c"]);
    let counts = counts(&project, "result/coverage/lcov.info");
    assert!(counts.keys().all(|(file, _)| file.starts_with("it/")), "{counts:?}");
    assert_eq!(counts[&("it/main.c".into(), "DA:3".into())], 1);
    assert_eq!(counts[&("it/build/gone.c".into(), "DA:3".into())], 2);
}

/// Builds a program with a function that never runs, under a `#line` that names a missing file.
fn counts_generated_code(compiler: &str, inputs: &str) -> Project {
    let project = Project::with_packages();
    let generated = "#line 5000000 \"grammar.rl\"\nint never(int x) {\n  return x + 1;\n}\n";
    project.write("src/generated.c", generated);
    let script = format!("{compiler} -o $it $S/*.c");
    measure(&project, inputs, &script, &[], &[]).succeeds();
    let counts = counts(&project, "result/coverage/lcov.info");
    assert!(counts.iter().any(|((_, key), count)| key == "FN:never" && *count == 0), "{counts:?}");
    project.store(&["coverage", "result", "--fail-under", "100"]).fails(1, &["lines have run"]);
    project
}

#[test]
fn code_under_a_line_directive_that_names_a_missing_file_is_counted() {
    let project = counts_generated_code("cc", "");
    let page = project.read("result/coverage/files/it/build/grammar.rl.html");
    assert!(page.contains(r#"<tr id="5000001" class="missed">"#), "{page}");
}

#[test]
fn a_threshold_is_not_met_while_a_package_is_missing_from_the_total() {
    let project = project();
    let (app, other) = (format!("{PACKAGES}.app"), r#"pkgs.runCommandCC "other" { } "mkdir $out""#);
    let run = ["run", "-p", &app, "-p", other, "--coverage", "app,other", "app", "left"];
    project.store(&run).fails(0, &["other: nothing of it is measured"]);
    project
        .store(&["coverage", "result", "--fail-under", "1"])
        .fails(1, &["missing from the total"]);
}

#[test]
fn coverage_goes_with_the_address_sanitizer() {
    let (script, flags) = ("cc -o $it $S/*.c", ["--variant", "asan=it"]);
    let project = counts_both_calls("", script, &flags);
    measure(&project, "", script, &flags, &["beyond"]).fails(1, &["global-buffer-overflow"]);
}

#[test]
fn a_source_that_two_packages_compile_counts_for_both() {
    let project = project();
    let twin = format!(r#"{PACKAGES}.libword.overrideAttrs {{ pname = "twin"; }}"#);
    let (app, flags) = (format!("{PACKAGES}.app"), ["--coverage", "libword,twin", "app", "left"]);
    project.store(&[&["run", "-p", &app, "-p", &twin], &flags[..]].concat()).succeeds();
    let report: serde_json::Value =
        serde_json::from_str(&project.read("result/coverage/coverage.json")).unwrap();
    let lines = [0, 1].map(|at| &report["packages"][at]["lines"]);
    assert_eq!(lines, [&report["total"]["lines"]; 2]);
}

#[test]
fn a_generic_function_that_only_another_crate_uses_has_run() {
    let project = project();
    project.write("tool/src/lib.rs", "pub fn same<T>(it: T) -> T { it }\n");
    project.write("tool/src/main.rs", "fn main() { tool::same(1); }\n");
    let tool = format!("{PACKAGES}.tool");
    project.store(&["run", "-p", &tool, "--coverage", "tool", "tool"]).succeeds();
    let counts = counts(&project, "result/coverage/lcov.info");
    let functions = counts.iter().filter(|((_, key), _)| key.starts_with("FN:"));
    assert_eq!(Vec::from_iter(functions.map(|(_, count)| *count)), [1, 1], "{counts:?}");
}

#[test]
#[ignore = "it installs clang; run it with scripts/test --all"]
fn clangs_objects_are_counted_whoever_links_them() {
    for linker in ["clang", "gcc"] {
        let script = format!(
            "clang -w -ffile-prefix-map=$S=. -c $S/twice.c; {linker} -o $it twice.o $S/main.c"
        );
        counts_both_calls("clang", &script, &[]);
    }
    counts_generated_code("clang", "clang");
}
