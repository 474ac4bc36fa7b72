//! Compares the coverage counts that `store` computes with those of Debian's gcov and lcov.

use super::{Counts, PACKAGES, counts, counts_at_labels, sample_project};

/// `shapes.cc` is compiled twice: by `store run --coverage`, and by hand as GCC's manual describes.
/// gcov and lcov then read the counter files of both builds.
#[test]
fn counts_match_gcov_and_lcov() {
    let project = sample_project();
    let shapes =
        format!("pkgs.writeShellScriptBin \"shapes\" \"${{{PACKAGES}.shapes}} a '' abcd\"");
    project.store(&["run", "-p", &shapes, "--coverage", "shapes", "shapes"]).succeeds();
    assert_eq!(
        counts_at_labels(&project, "lcov.info", "shapes.cc", ["instances", "caught"]),
        [4, 1]
    );
    let ours = counts(&project, "result/coverage/lcov.info");

    project.shell("cp -RL result/coverage/machines/run exported; cp result/coverage/lcov.info .; chmod -R u+w exported");
    let script = "mkdir own; cd own; c++ --coverage -o shapes /work/shapes.cc; ./shapes a '' abcd; rm shapes; cd ..
        for it in own exported; do
            lcov -q --capture --branch-coverage --ignore-errors inconsistent,mismatch,unused -d $it -o $it.info \
                --substitute s,^/build/,/work/, --include '*/shapes.cc'
        done
        genhtml -q --branch-coverage -o html lcov.info";
    let outputs = ["--output", "own", "--output", "own.info", "--output", "exported.info"];
    let tools = ["run", "-p", "lcov", "-p", "g++", "--input", "."];
    project.with_mirror(&[&tools[..], &["true"]].concat());
    project.store(&[&tools[..], &outputs, &["bash", "-ec", script]].concat()).succeeds();
    let lcov_counts = |file| -> Counts {
        counts(&project, file)
            .into_iter()
            .map(|((_, key), count)| (("shapes.cc".into(), key), count))
            .collect()
    };
    assert_eq!(ours, lcov_counts("own.info"));
    assert_eq!(ours, lcov_counts("exported.info"));

    project.store(&["coverage", "own"]).succeeds();
    assert_eq!(counts(&project, "result-coverage/coverage/lcov.info"), ours);
    project.shell(
        "head -c 2000 own/shapes.gcda > own/cut.gcda; : > own/empty.gcda; cp own/shapes.gcda own/stale.gcda
         printf 1234 | dd of=own/stale.gcda bs=1 seek=8 conv=notrunc",
    );
    let warnings = [
        "own/cut.gcda is left out",
        "own/empty.gcda is left out",
        "own/stale.gcda is left out: it does not fit",
    ];
    project.store(&["coverage", "own"]).fails(0, &warnings);
    assert_eq!(counts(&project, "result-coverage/coverage/lcov.info"), ours);
}
