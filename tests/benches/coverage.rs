//! Times `store coverage` from counter files to finished HTML pages, beside Debian's lcov and
//! genhtml, and checks that both report the same counts.
//!
//! The counters come from a test of nginx on four machines. They are then replicated to show how
//! `store coverage` scales with the number of machines and cases.

mod support;

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::time::Duration;

use crate::support::{
    MeasuredRun, RunSummary, Samples, bench_directory, print_figure, store, time,
};

/// The test that produces the counters. Each machine sends nginx a different kind of request.
const SPEC: &str = r#"{ pkgs, ... }: {
  variants.coverage = [ "nginx" ];
  defaults = { systemd.enable = false; environment.systemPackages = [ pkgs.curl pkgs.nginx ]; jobs.nginx.exec = "nginx -g 'daemon off;'"; };
  nodes = { a = { }; b = { }; c = { }; d = { }; };
  testScript = ''
    start_all()
    for machine, flags in zip(machines, ["", "--compressed", "-r 0-9", "-d x"]):
        machine.wait_for_open_port(80)
        machine.succeed(f"curl -s {flags} localhost localhost/nothing > /dev/null")
  '';
}"#;
const MACHINES: [&str; 4] = ["a", "b", "c", "d"];
/// The script that makes the report with lcov and genhtml. It prints how many seconds it has taken,
/// so that setting up the sandbox and copying files are not counted.
const LCOV_SCRIPT: &str = r#"set -e; start=$EPOCHREALTIME; ignore="--ignore-errors inconsistent,unused,range"
for machine in a b c d; do
    lcov -q -j --capture --branch-coverage $ignore -d machines/$machine -o $machine.info --include '/work/*' \
        --substitute 's,^/build/source/debian/build-bin/,/work/sources/nginx/,'
done
lcov -q -j --branch-coverage $ignore -a a.info -a b.info -a c.info -a d.info -o theirs.info
genhtml -q -j --branch-coverage $ignore -o html theirs.info
perl -e "print $EPOCHREALTIME - $start""#;

fn main() {
    let work = bench_directory().join("coverage");
    store_core::files::remove(&work).unwrap();
    time(&mut store(&["vm", "-E", SPEC, "-o", "result-nginx"]));
    time(
        Command::new("cp")
            .args(["-RL", "--no-preserve=mode", "result-nginx/coverage", "coverage"])
            .current_dir(bench_directory()),
    );
    let store_in_work = |args: &[&str]| {
        let mut command = store(args);
        command.current_dir(&work);
        command
    };
    let ours = |directories: &[String]| {
        MeasuredRun::of(
            store_in_work(&["coverage", "--source", "sources/nginx"]).args(directories),
            &work,
        )
    };
    let theirs = || {
        let files = ["--input", "machines", "--input", "sources", "--output", "theirs.info"];
        let mut command = store_in_work(&["run", "-p", "lcov"]);
        let output =
            MeasuredRun::of(command.args(files).args(["bash", "-c", LCOV_SCRIPT]), &work).output;
        Duration::from_secs_f64(output.lines().last().unwrap().parse().unwrap())
    };
    let machines = MACHINES.map(|name| format!("machines/{name}"));
    let (runs, peer): (Vec<_>, Vec<_>) = (0..3).map(|_| (ours(&machines), theirs())).unzip();
    let figures = RunSummary::of(&runs);
    let peer = Samples::from_iter(peer);
    println!("store coverage     {figures}\nlcov and genhtml   {peer}");
    print_figure(
        "time of store, as a ratio to lcov and genhtml",
        figures.time.median() / peer.median(),
    );

    let [own, other] = ["result-coverage/coverage/lcov.info", "theirs.info"]
        .map(|file| counts(&fs::read_to_string(work.join(file)).unwrap()));
    let differing: Vec<_> =
        other.iter().filter(|(key, count)| own.get(*key) != Some(count)).take(9).collect();
    assert!(
        differing.is_empty() && own.len() == other.len(),
        "{} and {}: {differing:?}",
        own.len(),
        other.len()
    );
    println!("all {} counts are equal", own.len());
    // Check that genhtml accepts the tracefile that `store` has written.
    time(&mut store_in_work(&[
        "run",
        "-p",
        "lcov",
        "--input",
        "sources",
        "--input",
        "lcov.info",
        "sh",
        "-c",
        "cd sources; genhtml -q --branch-coverage -o ../html ../lcov.info",
    ]));

    for (machines, cases) in [(4, 1), (16, 1), (4, 16), (16, 16)] {
        replicate_result(&work, machines, cases);
        let figures = RunSummary::of(&[ours(&["many".into()])]);
        println!("{machines:2} machines in {cases:2} cases   {figures}");
    }
}

/// Writes a synthetic test result to `many`, in which every machine in every case has a copy of the
/// counters of one real machine.
fn replicate_result(work: &std::path::Path, machines: usize, cases: usize) {
    let data = work.join("data");
    let copy = work.join("many/data");
    store_core::files::remove(&work.join("many")).unwrap();
    fs::create_dir_all(copy.join("counts/0")).unwrap();
    time(Command::new("cp").arg("-R").arg(data.join("notes")).arg(&copy));
    let counters = fs::read_dir(data.join("counts/0")).unwrap().next().unwrap().unwrap().path();
    for name in (0..machines * cases)
        .map(|index| format!("counts/0/s{}.m{}", index / machines, index % machines))
    {
        fs::copy(&counters, copy.join(name)).unwrap();
    }
    let mut index: serde_json::Value =
        serde_json::from_slice(&fs::read(data.join("index.json")).unwrap()).unwrap();
    let cases = (0..cases).map(
        |case| serde_json::json!({ "name": format!("c{case}"), "steps": [format!("s{case}")] }),
    );
    index["tests"][0]["machines"] = (0..machines).map(|machine| format!("m{machine}")).collect();
    index["tests"][0]["cases"] = cases.collect();
    fs::write(copy.join("index.json"), index.to_string()).unwrap();
}

/// Parses an lcov tracefile into execution counts, keyed by source file and by line, function or
/// branch.
fn counts(text: &str) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::new();
    let mut file = "";
    for line in text.lines() {
        let (key, count) = match Vec::from_iter(line.split([':', ',']))[..] {
            ["SF", path] => {
                file = path.trim_start_matches("/work/sources/nginx/");
                continue;
            }
            ["DA", line, count] => (line.to_owned(), count),
            ["FNDA", count, name] | ["FNA", _, count, name] => (name.to_owned(), count),
            ["BRDA", line, _, number, count] => (format!("{line},{number}"), count),
            _ => continue,
        };
        counts.insert(format!("{file}:{key}"), count.parse().unwrap_or(0));
    }
    counts
}
