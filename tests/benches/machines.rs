//! What machines cost: their evaluation, their commands, their packages, their number and their files.
//!
//! An argument selects the sections whose names contain it.

#[path = "machines/files.rs"]
mod files;
#[path = "machines/guest.rs"]
mod guest;
mod support;

use crate::support::{Samples, arguments, folder, is_chosen, judge, store, time};

/// Packages that need nothing but the C library.
const SMALL: &str = "hello tree ed time pv dos2unix cpio lzip lzop ncompress tofrodos sysvbanner";

type Section = fn();

const SECTIONS: [(&str, Section); 6] = [
    ("evaluation", evaluation),
    ("command", command),
    ("package", package),
    ("crowd", crowd),
    ("files", files::compare_speed),
    ("memory", files::compare_memory),
];

fn main() {
    let words = arguments();
    if words.first().is_some_and(|word| word == files::EXPORTER) {
        return files::export(&words[1..]);
    }
    SECTIONS.iter().filter(|(name, _)| is_chosen(name)).for_each(|(_, section)| section());
}

/// Ten systemd machines that have services, users and jobs, and that name each other.
fn evaluation() {
    let test = r#"(pkgs.runTest {
      nodes = lib.genAttrs (map (n: "m${toString n}") (lib.range 1 10)) (_: { nodes, ... }: {
        environment.systemPackages = [ pkgs.curl ];
        users.users.ada.isNormalUser = true;
        services.openssh.enable = true;
        services.nginx = {
          enable = true;
          virtualHosts.site.locations."/".proxyPass = "http://${nodes.m1.networking.primaryIPAddress}";
        };
        jobs.idle.exec = "sleep infinity";
      });
      testScript = "start_all()";
    }).drvPath"#;
    let times: Samples = (0..22).map(|_| time(&mut store(&["eval", "-E", test]))).skip(1).collect();
    println!("evaluating a spec of 10 machines {times}");
    judge("  in seconds", times.median(), 0.1);
}

fn command() {
    let printed = script(
        "nodes.machine.systemd.enable = false;",
        r#"import time
def took(work): start = time.monotonic(); work(); return (time.monotonic() - start) * 10
loop = "for n in {1..100}; do /bin/bash -euo pipefail -c -- true; done"
machine.succeed(loop)
pairs = [(took(lambda: machine.succeed(*["true"] * 100)), took(lambda: machine.succeed(loop))) for _ in range(5)]
print(*(sorted(side)[2] for side in zip(*pairs)))"#,
    );
    println!(
        "a trivial command\n  succeed {:.1} ms\n  within the guest {:.1} ms",
        printed[0], printed[1]
    );
    judge("  the one over the other", printed[0] / printed[1], 1.5);
}

/// The machine has systemd, PostgreSQL and nginx. The time is that of the whole `store build`.
fn package() {
    let build = |text: String| {
        time(&mut store(&[
            "build",
            "--no-link",
            "-E",
            &format!("with import <store/pkgs/debian.nix>; {text}"),
        ]))
    };
    let machine = |more: &str| {
        build(format!(
            r#"builtin "debian-package" {{
                 name = "inputs"; packages = "";
                 inherit (pkgs.runTest {{ nodes.m.environment.systemPackages = with pkgs; [ postgresql nginx {more} ]; }}) machines;
               }}"#
        ))
    };
    machine("");
    // No earlier run may have pinned or installed them.
    let lock = std::fs::read_to_string(folder().join("store.lock")).unwrap();
    let unused: Vec<_> = SMALL
        .split(' ')
        .filter(|name| !lock.contains(&format!("[packages.{name}]")))
        .take(3)
        .collect();
    assert_eq!(unused.len(), 3, "each small package has been used: remove {}", folder().display());
    let times = unused.into_iter().map(|name| {
        build(format!(r#"tree {{ name = "one"; packages = "{name}"; only = "{name}"; }}"#));
        machine(name)
    });
    let times: Samples = times.collect();
    println!("adding a small package to a machine, after its download {times}");
    judge("  in seconds", times.median(), 10.0);
}

fn crowd() {
    let spec = r#"defaults = { systemd.enable = false; environment.systemPackages = [ pkgs.fping ]; };
                  nodes = lib.genAttrs (map (n: "m${toString n}") (lib.range 1 24)) (_: { });"#;
    let printed = script(
        spec,
        r#"import time
start = time.monotonic(); start_all(); booted = time.monotonic()
names = " ".join(m.name for m in machines)
print(sum(m.succeed(f"fping -4 {names}").count("is alive") for m in machines), booted - start, time.monotonic() - booted)"#,
    );
    assert_eq!(printed[0], 24.0 * 24.0);
    println!(
        "24 machines boot in {:.1} s, and each reaches all in {:.1} s more",
        printed[1], printed[2]
    );
}

/// The numbers that a test's script prints.
fn script(spec: &str, script: &str) -> Vec<f64> {
    std::fs::write(folder().join("script.py"), script).unwrap();
    let spec = format!("{{ {spec} testScript = ./script.py; }}");
    time(&mut store(&["vm", "--rerun", "--accel", "tcg", "-E", &spec]));
    let printed = std::fs::read_to_string(folder().join("result/script.log")).unwrap();
    printed.split_whitespace().map(|number| number.parse().unwrap()).collect()
}
