//! Builds that use their compilers in unusual ways.

use super::{counts, marked};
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
        .fails(0, &["gone.c is left out: it is not among the sources"]);
    let counts = counts(&project, "result/coverage/lcov.info");
    assert!(counts.keys().all(|(file, _)| file == "it/main.c"), "{counts:?}");
    assert_eq!(counts[&("it/main.c".into(), "DA:3".into())], 1);
}

#[test]
fn coverage_goes_with_the_address_sanitizer() {
    let (script, flags) = ("cc -o $it $S/*.c", ["--variant", "asan=it"]);
    let project = counts_both_calls("", script, &flags);
    measure(&project, "", script, &flags, &["beyond"]).fails(1, &["global-buffer-overflow"]);
}

#[test]
#[ignore = "it installs clang; run it with --ignored"]
fn clangs_objects_are_counted_whoever_links_them() {
    for linker in ["clang", "gcc"] {
        let script = format!(
            "clang -w -ffile-prefix-map=$S=. -c $S/twice.c; {linker} -o $it twice.o $S/main.c"
        );
        counts_both_calls("clang", &script, &[]);
    }
}
