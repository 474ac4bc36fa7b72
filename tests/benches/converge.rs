//! Measures how fast containers start, beside restored QEMU guests, and how long `store converge`
//! takes to execute one action of a configuration script, beside bash and `puppet apply`. Most
//! timings come from the JSON report that `store` prints.
//!
//! An argument selects the sections whose names contain it.

mod support;

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::Value;

use crate::support::{Samples, bench_directory, is_selected, print_figure, store, time};

/// The sections of this benchmark, each with the name that selects it.
const SECTIONS: [(&str, fn()); 5] =
    [("start", start), ("hundred", hundred), ("plain", plain), ("puppet", puppet), ("plan", plan)];

fn main() {
    for (name, section) in SECTIONS {
        if is_selected(name) {
            section();
        }
    }
}

/// Runs `store` with `--rerun --json`, and returns the report that it prints.
fn report(args: &[&str]) -> Value {
    let output = store(args).args(["--rerun", "--json"]).stderr(Stdio::piped()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Converts a number of seconds in a report to a duration.
fn seconds(value: &Value) -> Duration {
    Duration::from_secs_f64(value.as_f64().unwrap())
}

/// Measures the time from the call that starts a machine to the end of its first command, for a
/// container and for a guest that is restored from a snapshot.
fn start() {
    for (init, systemd) in [("without systemd", false), ("with systemd", true)] {
        let spec = format!(
            r#"{{ nodes.machine.systemd.enable = {systemd}; testScript = "machine.succeed('true')"; }}"#
        );
        let [container, guest] = ["container", "qemu"].map(|backend| {
            let run = |_| {
                let steps = &report(&["vm", "--backend", backend, "-E", &spec])["steps"];
                seconds(&steps[1]["start"]) + seconds(&steps[1]["seconds"])
                    - seconds(&steps[0]["start"])
            };
            Samples::from_iter((0..12).map(run).skip(1))
        });
        println!("ready for a command, {init}\n  container {container}\n  restored guest {guest}");
    }
}

/// Times a test in which 100 containers start and each pings all the others.
fn hundred() {
    let spec = include_str!("../e2e/specs/hundred.nix");
    let runs =
        (0..4).map(|_| seconds(&report(&["vm", "--backend", "container", "-E", spec])["seconds"]));
    println!("100 containers start, and each pings all: {}", Samples::from_iter(runs.skip(1)));
}

/// Measures the mean time of an execution: either the first run of an action, or a repetition that
/// checks that the action changes nothing. The time of the whole test, including the start of the
/// machine, is divided by the number of executions.
fn time_of_execution(spec: &str) -> Samples {
    let run = |_| {
        let report = report(&["converge", "-E", spec]);
        let counts = ["runs", "assertions"].map(|key| report["counts"][key].as_u64().unwrap());
        seconds(&report["seconds"]) / (counts[0] + counts[1]) as u32
    };
    (0..4).map(run).skip(1).collect()
}

/// Measures the overhead of an execution over plain bash. Thirty unordered actions follow a first action,
/// which may leave thousands of files for `store converge` to check for changes.
fn plain() {
    let bash = |_| time(Command::new("bash").args(["-euo", "pipefail", "-c", "test -e /"]));
    let bash = Samples::from_iter((0..101).map(bash));
    println!("bash alone: {bash}");
    for (state, first) in [
        ("a new machine", ":"),
        ("one with a copy of /usr/share and /usr/lib", "cp -a /usr/share /usr/lib /opt"),
    ] {
        let ours = time_of_execution(&format!(
            r#"{{ actions = {{ first = "test -e /opt/share || {first}"; }} // lib.genAttrs (map toString (lib.range 1 30)) (name: {{
              run = "test -e /etc/${{name}} || touch /etc/${{name}}"; after = [ "first" ];
            }}); }}"#
        ));
        println!("a shell command on {state}: {ours}");
        print_figure("  overhead in seconds", ours.median() - bash.median());
    }
}

/// Measures an execution in a Puppet manifest of three files and three commands. The peer is `puppet
/// apply` of one such resource at a time, in the same kind of machine.
fn puppet() {
    let resources = |n| {
        [
            format!("file {{ '/etc/f{n}': content => '{n}' }}"),
            format!("exec {{ '/usr/bin/touch /etc/e{n}': creates => '/etc/e{n}' }}"),
        ]
    };
    fs::write(
        bench_directory().join("site.pp"),
        Vec::from_iter((0..3).flat_map(resources)).join("\n"),
    )
    .unwrap();
    let ours = time_of_execution("{ puppet.manifest = ./site.pp; }");
    let script = Vec::from_iter(
        (0..6)
            .flat_map(resources)
            .map(|resource| format!(r#"machine.succeed("""puppet apply -e "{resource}" """)"#)),
    );
    fs::write(bench_directory().join("apply.py"), script.join("\n")).unwrap();
    let spec = "{ nodes.machine.environment.systemPackages = [ pkgs.puppet-agent ]; testScript = ./apply.py; }";
    let report = report(&["vm", "--backend", "container", "-E", spec]);
    let theirs = Samples::from_iter(
        report["steps"].as_array().unwrap()[2..].iter().map(|step| seconds(&step["seconds"])),
    );
    println!("a Puppet resource\n  store {ours}\n  puppet apply {theirs}");
    print_figure("  ratio of the times", ours.median() / theirs.median());
}

/// Times `store converge --plan` on 100 actions, including evaluation and writing the result.
fn plan() {
    let shapes = [
        ("no order", "[ ]"),
        ("a chain", "lib.optional (n > 0) (n - 1)"),
        ("a tree", "lib.optional (n > 0) (n / 3)"),
    ];
    for (shape, after) in shapes {
        let spec = format!(
            r#"{{ actions = lib.listToAttrs (lib.genList (n: lib.nameValuePair (toString n) {{ run = ":"; after = map toString ({after}); }}) 100); }}"#
        );
        for flags in [&[][..], &["--pairwise"]] {
            let run = |_| time(store(&["converge", "--plan", "--rerun", "-E", &spec]).args(flags));
            let times = Samples::from_iter((0..5).map(run));
            println!("planning 100 actions, {shape} {}: {times}", flags.concat());
        }
    }
}
