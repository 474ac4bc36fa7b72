//! The figures of containers, and of `store converge`.
//!
//! An argument selects the sections whose names contain it.

mod support;

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::Value;

use crate::support::{Samples, folder, is_chosen, judge, store, time};

const SECTIONS: [(&str, fn()); 5] =
    [("start", start), ("hundred", hundred), ("plain", plain), ("puppet", puppet), ("plan", plan)];

fn main() {
    SECTIONS.iter().filter(|(name, _)| is_chosen(name)).for_each(|(_, section)| section());
}

fn report(args: &[&str]) -> Value {
    let output = store(args).args(["--rerun", "--json"]).stderr(Stdio::piped()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn seconds(value: &Value) -> Duration {
    Duration::from_secs_f64(value.as_f64().unwrap())
}

/// From the call that starts a machine to the end of its first command, beside a guest that is restored.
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
        if !systemd {
            judge("  seconds", container.median(), 0.15);
        }
    }
}

fn hundred() {
    let spec = include_str!("../e2e/specs/hundred.nix");
    let runs =
        (0..4).map(|_| seconds(&report(&["vm", "--backend", "container", "-E", spec])["seconds"]));
    println!("100 containers start, and each pings all: {}", Samples::from_iter(runs.skip(1)));
}

/// The whole run, with the machine's start, for each run of an action and each assertion.
fn time_of_step(spec: &str) -> Samples {
    let run = |_| {
        let report = report(&["converge", "-E", spec]);
        let steps = ["runs", "assertions"].map(|it| report["counts"][it].as_u64().unwrap());
        seconds(&report["seconds"]) / (steps[0] + steps[1]) as u32
    };
    (0..4).map(run).skip(1).collect()
}

/// Thirty actions with no order, after one that may leave thousands of files to be looked at.
fn plain() {
    let bash = |_| time(Command::new("bash").args(["-euo", "pipefail", "-c", "test -e /"]));
    let bash = Samples::from_iter((0..101).map(bash));
    println!("bash alone: {bash}");
    for (state, first) in [
        ("a new machine", ":"),
        ("one with a copy of /usr/share and /usr/lib", "cp -a /usr/share /usr/lib /opt"),
    ] {
        let ours = time_of_step(&format!(
            r#"{{ actions = {{ first = "test -e /opt/share || {first}"; }} // lib.genAttrs (map toString (lib.range 1 30)) (name: {{
              run = "test -e /etc/${{name}} || touch /etc/${{name}}"; after = [ "first" ];
            }}); }}"#
        ));
        println!("a plain step on {state}: {ours}");
        judge("  seconds of overhead", ours.median() - bash.median(), 0.05);
    }
}

/// Six files and commands, beside `puppet apply` of one of each in the same kind of machine.
fn puppet() {
    let resources = |n| {
        [
            format!("file {{ '/etc/f{n}': content => '{n}' }}"),
            format!("exec {{ '/usr/bin/touch /etc/e{n}': creates => '/etc/e{n}' }}"),
        ]
    };
    fs::write(folder().join("site.pp"), Vec::from_iter((0..3).flat_map(resources)).join("\n"))
        .unwrap();
    let ours = time_of_step("{ puppet.manifest = ./site.pp; }");
    let script = Vec::from_iter(
        (0..6)
            .flat_map(resources)
            .map(|it| format!(r#"machine.succeed("""puppet apply -e "{it}" """)"#)),
    );
    fs::write(folder().join("apply.py"), script.join("\n")).unwrap();
    let spec = "{ nodes.machine.environment.systemPackages = [ pkgs.puppet-agent ]; testScript = ./apply.py; }";
    let report = report(&["vm", "--backend", "container", "-E", spec]);
    let theirs = Samples::from_iter(
        report["steps"].as_array().unwrap()[2..].iter().map(|it| seconds(&it["seconds"])),
    );
    println!("a step of Puppet's\n  store {ours}\n  puppet apply {theirs}");
    judge("  ratio", ours.median() / theirs.median(), 0.33);
}

/// The whole command, with its evaluation and its result.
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
            judge("  seconds", times.median(), 1.0);
        }
    }
}
