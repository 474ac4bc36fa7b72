//! Measures what test machines cost: evaluating them, running a command, adding a package, booting
//! many at once, and serving their files. File serving is compared with virtiofsd, and a command
//! with the same command run from within the guest. The other sections have no peer.
//!
//! An argument selects the sections whose names contain it.

#[path = "machines/files.rs"]
mod files;
#[path = "machines/guest.rs"]
mod guest;
mod support;

use crate::support::{Samples, arguments, bench_directory, is_selected, print_figure, store, time};

/// Packages that need nothing but the C library.
const SMALL_PACKAGES: &str =
    "hello tree ed time pv dos2unix cpio lzip lzop ncompress tofrodos sysvbanner";

type Section = fn();

/// The sections of this benchmark, each with the name that selects it.
const SECTIONS: [(&str, Section); 6] = [
    ("evaluation", evaluation),
    ("command", command),
    ("package", package),
    ("crowd", many_machines),
    ("files", files::compare_speed),
    ("memory", files::compare_memory),
];

fn main() {
    let args = arguments();
    if args.first().is_some_and(|arg| arg == files::EXPORTER) {
        return files::export(&args[1..]);
    }
    for (name, section) in SECTIONS {
        if is_selected(name) {
            section();
        }
    }
}

/// Times evaluating ten systemd machines that have services, users and jobs, and that refer to each
/// other.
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
}

/// Compares the milliseconds of `machine.succeed("true")` with those of starting the same shell
/// from within the guest.
fn command() {
    let printed = run_script(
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
    print_figure("  ratio of the times", printed[0] / printed[1]);
}

/// Times the whole `store build` that adds one small, already downloaded package to a machine with
/// systemd, PostgreSQL and nginx.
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
    // Use only packages that no earlier run has pinned or installed, so that nothing is cached.
    let lock = std::fs::read_to_string(bench_directory().join("store.lock")).unwrap();
    let unused: Vec<_> = SMALL_PACKAGES
        .split(' ')
        .filter(|name| !lock.contains(&format!("[packages.{name}]")))
        .take(3)
        .collect();
    assert_eq!(
        unused.len(),
        3,
        "each small package has been used: remove {}",
        bench_directory().display()
    );
    let times = unused.into_iter().map(|name| {
        build(format!(r#"tree {{ name = "one"; packages = "{name}"; only = "{name}"; }}"#));
        machine(name)
    });
    let times: Samples = times.collect();
    println!("adding a small package to a machine, after its download {times}");
}

/// Times booting 24 machines, and then pinging all of them from each.
fn many_machines() {
    let spec = r#"defaults = { systemd.enable = false; environment.systemPackages = [ pkgs.fping ]; };
                  nodes = lib.genAttrs (map (n: "m${toString n}") (lib.range 1 24)) (_: { });"#;
    let printed = run_script(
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

/// Runs a test made of the attributes `spec` and the test script `script`, and returns the numbers
/// that the script prints.
fn run_script(spec: &str, script: &str) -> Vec<f64> {
    std::fs::write(bench_directory().join("script.py"), script).unwrap();
    let spec = format!("{{ {spec} testScript = ./script.py; }}");
    time(&mut store(&["vm", "--rerun", "--accel", "tcg", "-E", &spec]));
    let printed = std::fs::read_to_string(bench_directory().join("result/script.log")).unwrap();
    printed.split_whitespace().map(|number| number.parse().unwrap()).collect()
}
