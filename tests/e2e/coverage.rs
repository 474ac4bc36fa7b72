//! Tests code coverage of real programs that run in virtual machines and under `store run`: counts
//! for each machine and case, merged results, and lost or damaged counters.
//!
//! A *spec* is the Nix file that defines a system test. Its *cases* are scenarios that each
//! continue from the state that its script leaves. A case is a list of *steps*, and cases that
//! start with the same steps run them only once.
//!
//! Most tests use the sample project in `coverage/project`. Its sources label lines with trailing
//! comments such as `/* left */`, so that a test can look up a line's count by its label.

mod compilers;
mod outside;
mod peers;
mod variants;

use std::collections::BTreeMap;
use std::process::Command;

use crate::support::{Project, Run};

/// A Nix expression for the sample project's packages.
const PACKAGES: &str = "(import ./packages.nix { inherit pkgs; })";

/// The execution counts of an lcov tracefile, keyed by source file and record. A record is a line
/// ("DA:7"), a function ("FN:main") or a branch ("BRDA:7,0").
type Counts = BTreeMap<(String, String), u64>;

/// Creates a project that holds a copy of `coverage/project`.
fn sample_project() -> Project {
    let project = Project::with_packages();
    let files = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/coverage/project/.");
    Run::of(Command::new("cp").args(["-R", files]).arg(&project.directory)).succeeds();
    project
}

/// Parses the lcov tracefile at `tracefile`, a path in the project.
fn counts(project: &Project, tracefile: &str) -> Counts {
    let mut counts = Counts::new();
    let mut file = "";
    let text = project.read(tracefile);
    for (kind, rest) in text.lines().filter_map(|line| line.split_once(':')) {
        let (key, count) = match (kind, &Vec::from_iter(rest.split(','))[..]) {
            ("SF", _) => {
                file = rest;
                continue;
            }
            ("DA", [line, count, ..]) => (format!("DA:{line}"), *count),
            ("FNDA", [count, name]) | ("FNA", [_, count, name]) => (format!("FN:{name}"), *count),
            ("BRDA", [line, _, number, count]) => (format!("BRDA:{line},{number}"), *count),
            _ => continue,
        };
        *counts.entry((file.into(), key)).or_default() += count.parse().unwrap_or(0);
    }
    counts
}

/// Returns, for each of `labels`, the count of the line of `file` that ends in a comment with that
/// label. `tracefile` is relative to `result/coverage`.
fn counts_at_labels<const N: usize>(
    project: &Project,
    tracefile: &str,
    file: &str,
    labels: [&str; N],
) -> [u64; N] {
    let counts = counts(project, &format!("result/coverage/{tracefile}"));
    let text = project.read(file);
    labels.map(|label| {
        let has_label = |line: &str| line.trim_end_matches(" */").ends_with(&format!(" {label}"));
        let line = text.lines().position(has_label).expect(label) + 1;
        *counts
            .get(&(file.into(), format!("DA:{line}")))
            .unwrap_or_else(|| panic!("no {label} in {counts:?}"))
    })
}

/// Returns the counts of six labelled lines of `lib/word.c`, in the order listed below.
fn word_counts(project: &Project, tracefile: &str) -> [u64; 6] {
    counts_at_labels(
        project,
        tracefile,
        "lib/word.c",
        ["shared", "left", "right", "killed", "crashed", "stopped"],
    )
}

#[test]
fn counts_are_kept_for_each_machine_and_case_and_shared_steps_count_once() {
    let project = sample_project();
    let vm =
        |flags: &[&str]| project.store(&[&["vm", "--coverage", "libword,app"], flags].concat());
    let run = vm(&["--rerun", "--fail-under", "80"]).succeeds();
    assert!(!run.stderr.contains("warning"), "{}", run.stderr);
    assert!(run.stdout.contains("4 of the 5 cases: both, crash, kill, reboot"), "{}", run.stdout);
    assert_eq!(word_counts(&project, "lcov.info"), [1; 6]);
    assert_eq!(word_counts(&project, "machines/client.info"), [0, 0, 1, 0, 0, 0]);
    assert_eq!(word_counts(&project, "cases/both.info"), [1, 1, 1, 0, 0, 0]);
    assert_eq!(word_counts(&project, "cases/crash.info"), [1, 0, 0, 0, 1, 0]);
    // The parent's line runs once for each word that it passes to a child process.
    assert_eq!(counts_at_labels(&project, "lcov.info", "app/main.c", ["parent"]), [4]);
    let page = project.read("result/coverage/files/lib/word.c.html");
    assert!(page.contains("/* left */<td>server<td>both, left</tr>"), "{page}");
    assert!(page.contains("#include &#60;limits.h&#62;"), "{page}");
    let full_tracefile = project.read("result/coverage/lcov.info");

    // Change the last step of one case. The counts of the cached steps and cases must be kept.
    project.edit("default.nix", "# 1", &format!("# {}", crate::support::nonce()));
    let resumed =
        vm(&["--fail-under", "99"]).fails(1, &["27 of 29 lines have run, which is under 99%"]);
    assert!(
        resumed.stdout.contains("resumed after step 1") && resumed.stdout.contains("remembered")
    );
    assert_eq!(project.read("result/coverage/lcov.info"), full_tracefile);

    // Two runs that divide the cases between them must merge into the same total.
    vm(&["--case", "both", "--case", "crash", "-o", "one"]).succeeds();
    vm(&["--case", "left", "--case", "kill", "--case", "reboot", "-o", "two"]).succeeds();
    project.store(&["coverage", "one", "two"]).succeeds();
    assert_eq!(project.read("result-coverage/coverage/lcov.info"), full_tracefile);
}

#[test]
fn lost_and_damaged_counters_are_reported_and_several_specs_are_merged() {
    let project = sample_project();
    let spec = |script: &str| {
        format!(
            "{{ pkgs, ... }}: {{ variants.coverage = [ \"libword\" ]; testScript = ''{script}'';
               nodes.m = {{ systemd.enable = false; environment.systemPackages = [ {PACKAGES}.app ]; }}; }}"
        )
    };
    // `pause` saves the counters, but a sudden power-off loses whatever was counted since.
    let off = "m.execute('app lost; echo o > /proc/sysrq-trigger; sleep 99', check_return=False); m.wait_for_shutdown()";
    project.write("off.nix", spec(&format!("m.succeed('app left'); m.pause(); m.resume(); {off}")));
    // Keep one good copy of the counter file, and damage three others in different ways.
    let damage_counters = "m.succeed('app right; cd /dev/shm/.store/counters; f=$(ls); cp $f good; cp $f cut; truncate -s 100 cut; \
                 cp $f other; printf x | dd of=other bs=1 seek=20 conv=notrunc; \
                 printf %08d 0 | dd of=$f bs=1 seek=64 conv=notrunc')";
    project.write("spoilt.nix", spec(damage_counters));
    let run = project.store(&["vm", "off.nix", "spoilt.nix"]).succeeds();
    let warnings = [
        "off/m: it has gone off without shutting down",
        "counters/cut is left out: it is damaged",
        "counters/other is left out: it is not from any program",
        "is left out: it has an impossibly high count",
    ];
    run.fails(0, &warnings);
    assert_eq!(
        counts_at_labels(&project, "lcov.info", "lib/word.c", ["left", "right", "lost"]),
        [1, 1, 0]
    );
    assert_eq!(word_counts(&project, "machines/spoilt-m.info"), [0, 0, 1, 0, 0, 0]);
}

#[test]
fn a_sandboxed_systemd_unit_is_counted_until_its_machine_powers_off() {
    let project = sample_project();
    let spec = include_str!("coverage/systemd.nix");
    project.write("default.nix", spec).fetch();
    let run = project.store(&["vm", "--coverage", "libword"]).succeeds();
    assert!(!run.stderr.contains("warning"), "{}", run.stderr);
    assert_eq!(word_counts(&project, "lcov.info"), [0, 1, 0, 0, 0, 1]);
}

#[test]
fn a_rust_program_keeps_its_counts_when_it_is_killed() {
    let project = sample_project();
    let tool = format!("{PACKAGES}.tool");
    let script = "tool a b; mkfifo p; tool wait > p & read < p; kill -9 $!";
    let run =
        project.store(&["run", "-p", &tool, "--coverage", "tool", "--", "bash", "-c", script]);
    assert_eq!(run.fails(0, &["total", "result/coverage/index.html"]).stdout, "a\nb\n");
    assert_eq!(
        counts_at_labels(&project, "lcov.info", "tool/src/main.rs", ["said", "waiting", "unused"]),
        [2, 1, 0]
    );
    assert!(
        project.read("result/coverage/cobertura.xml").contains("<method name=\"tool::unused\"")
    );
}

/// Runs `examples/NAME`, and returns the project that holds its result.
fn run_example(name: &str) -> Project {
    let project = Project::with_packages();
    project.copy_example(name);
    project.fetch();
    project.store(&["vm"]).succeeds();
    project
}

/// Returns whether `function` of the source `file` has run. `tracefile` is relative to
/// `result/coverage`.
fn function_ran(project: &Project, tracefile: &str, file: &str, function: &str) -> bool {
    let counts = counts(project, &format!("result/coverage/{tracefile}"));
    counts[&(file.into(), format!("FN:{function}"))] > 0
}

#[test]
#[ignore = "it takes minutes to build nginx and memcached; run it with scripts/test --all"]
fn the_coverage_example_measures_debian_servers() {
    let project = run_example("coverage");
    let proxy_file = "nginx/src/http/modules/ngx_http_proxy_module.c";
    let proxy_handler = "ngx_http_proxy_handler";
    assert!(function_ran(&project, "machines/front.info", proxy_file, proxy_handler));
    assert!(!function_ran(&project, "machines/back.info", proxy_file, proxy_handler));
    assert!(function_ran(&project, "machines/back.info", "memcached/items.c", "do_item_link"));
}

#[test]
#[ignore = "it takes many minutes to build a kernel; run it with scripts/test --all"]
fn the_kernel_coverage_example_measures_each_case() {
    let project = run_example("kernel-coverage");
    assert!(function_ran(&project, "cases/copy.info", "linux/fs/splice.c", "do_tee"));
    assert!(!function_ran(&project, "cases/resize.info", "linux/fs/splice.c", "do_tee"));
}

#[test]
fn tracefiles_from_a_machine_and_from_the_host_are_merged() {
    let project = Project::with_spec(
        r#"{ nodes.machine.systemd.enable = false; testScript = ""; cases.one = ''
          machine.succeed("cp -r ${./.} /app")
          machine.import_lcov("/app/reports/guest.info", source="/app")
        ''; cases.bad = ''machine.import_lcov("/etc/passwd")''; }"#,
    );
    project
        .write("src/a.rb", "one\ntwo\nthree\n")
        .write("reports/guest.info", "SF:/app/src/a.rb\nDA:1,2\nDA:2,0\nDA:3,0\nend_of_record\n")
        .write(
            "reports/host.info",
            "\u{feff}TN:\r\nSF:/ci/work/src/a.rb\r\nDA:1,1\r\nDA:2,5\r\nend_of_record\r\n",
        );
    project
        .store(&["vm", "--backend", "container"])
        .fails(1, &["cannot import /etc/passwd: it is not an lcov tracefile"]);
    assert!(project.read("result/coverage/cases/one.info").contains("DA:1,2\n"));
    project.store(&["coverage", "result", "reports/host.info"]).succeeds();
    let merged = project.read("result-coverage/coverage/lcov.info");
    assert!(
        merged.contains("SF:src/a.rb\n") && merged.contains("DA:1,3\nDA:2,5\nDA:3,0\n"),
        "{merged}"
    );
    assert_eq!(project.read("result-coverage/coverage/sources/src/a.rb"), "one\ntwo\nthree\n");
    project.store(&["coverage", "src/a.rb"]).fails(2, &["cannot import src/a.rb"]);
}
