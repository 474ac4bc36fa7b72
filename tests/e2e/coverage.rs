//! Coverage of real programs in real guests, and beside gcov, lcov and the other compilers' own tools.

mod compilers;
mod outside;
mod peers;
mod variants;

use std::collections::BTreeMap;
use std::process::Command;

use crate::support::{Project, Run};

/// The packages of the project, as an expression.
const PACKAGES: &str = "(import ./packages.nix { inherit pkgs; })";

/// The count of each record of a tracefile, by its file and the rest of it, such as "DA:7".
type Counts = BTreeMap<(String, String), u64>;

fn project() -> Project {
    let project = Project::with_packages();
    let files = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/coverage/project/.");
    Run::of(Command::new("cp").args(["-R", files]).arg(&project.folder)).succeeds();
    project
}

fn counts(project: &Project, tracefile: &str) -> Counts {
    let (mut counts, mut file) = (Counts::new(), "");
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

/// The count of each line of a source that ends in one of these comments.
fn marked<const N: usize>(
    project: &Project,
    tracefile: &str,
    file: &str,
    marks: [&str; N],
) -> [u64; N] {
    let (counts, text) =
        (counts(project, &format!("result/coverage/{tracefile}")), project.read(file));
    marks.map(|mark| {
        let has_mark = |line: &str| line.trim_end_matches(" */").ends_with(&format!(" {mark}"));
        let line = text.lines().position(has_mark).expect(mark) + 1;
        *counts
            .get(&(file.into(), format!("DA:{line}")))
            .unwrap_or_else(|| panic!("no {mark} in {counts:?}"))
    })
}

fn words(project: &Project, tracefile: &str) -> [u64; 6] {
    marked(
        project,
        tracefile,
        "lib/word.c",
        ["shared", "left", "right", "killed", "crashed", "stopped"],
    )
}

#[test]
fn every_machine_and_case_has_its_counts_and_shared_steps_count_once() {
    let project = project();
    let vm = |more: &[&str]| project.store(&[&["vm", "--coverage", "libword,app"], more].concat());
    let run = vm(&["--rerun", "--fail-under", "80"]).succeeds();
    assert!(!run.stderr.contains("warning"), "{}", run.stderr);
    assert!(run.stdout.contains("4 of the 5 cases: both, crash, kill, reboot"), "{}", run.stdout);
    assert_eq!(words(&project, "lcov.info"), [1; 6]);
    assert_eq!(words(&project, "machines/client.info"), [0, 0, 1, 0, 0, 0]);
    assert_eq!(words(&project, "cases/both.info"), [1, 1, 1, 0, 0, 0]);
    assert_eq!(words(&project, "cases/crash.info"), [1, 0, 0, 0, 1, 0]);
    // One for each word that a child has got.
    assert_eq!(marked(&project, "lcov.info", "app/main.c", ["parent"]), [4]);
    let page = project.read("result/coverage/files/lib/word.c.html");
    assert!(page.contains("/* left */<td>server<td>both, left</tr>"), "{page}");
    assert!(page.contains("#include &#60;limits.h&#62;"), "{page}");
    let whole = project.read("result/coverage/lcov.info");

    project.edit("default.nix", "# 1", &format!("# {}", crate::support::nonce()));
    let resumed =
        vm(&["--fail-under", "99"]).fails(1, &["27 of 29 lines have run, which is under 99%"]);
    assert!(
        resumed.stdout.contains("resumed after step 1") && resumed.stdout.contains("remembered")
    );
    assert_eq!(project.read("result/coverage/lcov.info"), whole);

    vm(&["--case", "both", "--case", "crash", "-o", "one"]).succeeds();
    vm(&["--case", "left", "--case", "kill", "--case", "reboot", "-o", "two"]).succeeds();
    project.store(&["coverage", "one", "two"]).succeeds();
    assert_eq!(project.read("result-coverage/coverage/lcov.info"), whole);
}

#[test]
fn what_is_lost_or_damaged_is_named_and_specs_are_merged() {
    let project = project();
    let spec = |script: &str| {
        format!(
            "{{ pkgs, ... }}: {{ variants.coverage = [ \"libword\" ]; testScript = ''{script}'';
               nodes.m = {{ systemd.enable = false; environment.systemPackages = [ {PACKAGES}.app ]; }}; }}"
        )
    };
    let off = "m.execute('app lost; echo o > /proc/sysrq-trigger; sleep 99', check_return=False); m.wait_for_shutdown()";
    project.write("off.nix", spec(&format!("m.succeed('app left'); m.pause(); m.resume(); {off}")));
    let spoil = "m.succeed('app right; cd /dev/shm/.store/counters; f=$(ls); cp $f good; cp $f cut; truncate -s 100 cut; \
                 cp $f other; printf x | dd of=other bs=1 seek=20 conv=notrunc; \
                 printf %08d 0 | dd of=$f bs=1 seek=64 conv=notrunc')";
    project.write("spoilt.nix", spec(spoil));
    let run = project.store(&["vm", "off.nix", "spoilt.nix"]).succeeds();
    let warnings = [
        "off/m: it has gone off without shutting down",
        "counters/cut is left out: it is damaged",
        "counters/other is left out: it is not from any program",
        "is left out: it has a count that cannot be",
    ];
    run.fails(0, &warnings);
    assert_eq!(marked(&project, "lcov.info", "lib/word.c", ["left", "right", "lost"]), [1, 1, 0]);
    assert_eq!(words(&project, "machines/spoilt-m.info"), [0, 0, 1, 0, 0, 0]);
}

#[test]
#[ignore = "it takes a minute; run it with scripts/test --all"]
fn a_sandboxed_unit_is_counted_until_its_machine_has_switched_itself_off() {
    let project = project();
    let spec = include_str!("coverage/systemd.nix");
    project.write("default.nix", spec).fetch();
    let run = project.store(&["vm", "--coverage", "libword"]).succeeds();
    assert!(!run.stderr.contains("warning"), "{}", run.stderr);
    assert_eq!(words(&project, "lcov.info"), [0, 1, 0, 0, 0, 1]);
}

#[test]
fn rust_is_counted_until_it_is_killed() {
    let (project, tool) = (project(), format!("{PACKAGES}.tool"));
    let script = "tool a b; mkfifo p; tool wait > p & read < p; kill -9 $!";
    let run =
        project.store(&["run", "-p", &tool, "--coverage", "tool", "--", "bash", "-c", script]);
    assert_eq!(run.fails(0, &["total", "result/coverage/index.html"]).stdout, "a\nb\n");
    assert_eq!(
        marked(&project, "lcov.info", "tool/src/main.rs", ["said", "waiting", "unused"]),
        [2, 1, 0]
    );
    assert!(
        project.read("result/coverage/cobertura.xml").contains("<method name=\"tool::unused\"")
    );
}

#[test]
#[ignore = "it builds nginx, memcached and a kernel; run it with scripts/test --all"]
fn the_examples_count_debians_servers_and_the_kernel() {
    let ran = |example: &str, tracefile: &str, file: &str, function: &str| {
        let project = Project::with_packages();
        project.copy_example(example);
        project.fetch();
        project.store(&["vm"]).succeeds();
        counts(&project, &format!("result/coverage/{tracefile}"))
            [&(file.into(), format!("FN:{function}"))]
            > 0
    };
    let proxy = ("nginx/src/http/modules/ngx_http_proxy_module.c", "ngx_http_proxy_handler");
    assert!(ran("coverage", "machines/front.info", proxy.0, proxy.1));
    assert!(!ran("coverage", "machines/back.info", proxy.0, proxy.1));
    assert!(ran("coverage", "machines/back.info", "memcached/items.c", "do_item_link"));
    assert!(ran("kernel-coverage", "cases/copy.info", "linux/fs/splice.c", "do_tee"));
    assert!(!ran("kernel-coverage", "cases/resize.info", "linux/fs/splice.c", "do_tee"));
}
