//! Measures the figures of docs/guides/caches.md and docs/guides/remote.md: a cached command beside
//! `git status`, `store serve` beside nginx, substitution beside Nix, and the network traffic of
//! remote execution.
//!
//! An argument selects the sections whose names contain it.

#[path = "caches/cluster.rs"]
mod cluster;
#[path = "caches/serving.rs"]
mod serving;
mod support;

use std::fs;
use std::path::Path;
use std::process::Command;

use store_core::files;

use crate::serving::Nginx;
use crate::support::{
    Peer, bench_directory, build, is_selected, print_figure, sample_alternately, store, time,
};

/// A section takes an empty scratch directory.
type Section = fn(&Path);

/// The sections of this benchmark, each with the name that selects it.
const SECTIONS: [(&str, Section); 5] = [
    ("command", cached_command),
    ("throughput", serving::throughput),
    ("crowd", serving::many_clients),
    ("closure", closures),
    ("cluster", cluster::traffic),
];

fn main() {
    let work = bench_directory().join("work");
    for (_, section) in SECTIONS.iter().filter(|(name, _)| is_selected(name)) {
        files::remove(&work).unwrap();
        files::create_directory(&work).unwrap();
        section(&work);
    }
    files::remove(&work).unwrap();
}

/// Times a cache hit of `store run --cache` on 10,000 input files. The peer is `git status`, which
/// has to check the same files for changes.
fn cached_command(work: &Path) {
    for number in 0..10_000 {
        let directory = work.join(format!("src/{}", number / 50));
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join(format!("{number}.c")), format!("{number}\n").repeat(1000))
            .unwrap();
    }
    let git = |args: &[&str]| time(Command::new("git").args(args).current_dir(work));
    git(&["init"]);
    git(&["add", "."]);
    let ours = || {
        let mut run =
            store(&["run", "--cache", "--input", "work/src", "--output", "work/count", "--"]);
        time(run.args(["sh", "-c", "find work/src -type f | wc -l >work/count"]))
    };
    ours();
    assert_eq!(fs::read_to_string(work.join("count")).unwrap(), "10000\n");
    let [ours, theirs] = sample_alternately(21, || [ours(), git(&["status", "--short"])]);
    println!("a hit on 10,000 inputs\n  store      {ours}\n  git status {theirs}");
}

/// Times substituting two closures into an empty store. `store fetch` and `nix-store --realise`
/// download them from the same binary cache, which nginx serves.
fn closures(work: &Path) {
    let nix = Peer::new("nix-bin");
    let cache = work.join("cache");
    let root = build(r#"debian.root "compiler" "${pkgs.gcc} ${pkgs.libc6-dev}""#);
    // Each package holds a part of the system's libraries and headers, and refers to two earlier
    // packages.
    let packages = build(
        r#"let all = lib.genList (n: pkgs.runCommandCC "part-${toString n}" { } ''
          mkdir $out; cd /usr; find include lib -type f | sort | awk 'NR % 200 == ${toString n}' | xargs cp --parents -t $out
          echo ${toString (map (lib.elemAt all) (lib.optionals (n > 0) [ (n / 2) (n / 3) ]))} >$out/needs
        '') 200; in pkgs.writeText "parts" (toString all)"#,
    );
    let key = String::from_utf8(store(&["key"]).output().unwrap().stdout).unwrap();
    let nginx = Nginx::start(work, &cache);
    for (name, host_path) in [("200 packages", packages), ("a Debian root with gcc", root)] {
        time(
            store(&["push", "--closure-only", &format!("file://{}", cache.display())])
                .arg(&host_path),
        );
        let path = format!("/nix/store/{}", host_path.file_name().unwrap().display());
        let target = work.join("target");
        let timed = |command: &mut Command| {
            files::remove(&target).unwrap();
            files::remove(&work.join(".cache")).unwrap();
            files::sync_file_system(work).unwrap();
            time(command)
        };
        let theirs = |fsync: &str| {
            let mut command = nix.command("usr/bin/nix-store");
            command.args([
                "--realise",
                &path,
                "--substituters",
                &nginx.url,
                "--trusted-public-keys",
                key.trim(),
            ]);
            command.env("NIX_CONFIG", format!("build-users-group =\nfsync-store-paths = {fsync}"));
            timed(command.env("NIX_CONF_DIR", work).env("HOME", work).arg("--store").arg(&target))
        };
        let ours = || {
            let mut command =
                store(&["fetch", &path, "--substituter", &nginx.url, "--trusted-key", key.trim()]);
            timed(command.env("STORE_ROOT", &target))
        };
        let [ours, plain, synced] =
            sample_alternately(5, || [ours(), theirs("false"), theirs("true")]);
        let sizes = store(&["path-info", "-S"]).arg(&host_path).output().unwrap().stdout;
        println!("substituting {name}: {}", String::from_utf8_lossy(&sizes).trim());
        println!("  store {ours}\n  Nix {plain}\n  Nix with fsync-store-paths {synced}");
        print_figure("  ratio of the times", ours.median() / plain.median());
        print_figure("  ratio, where both sync", ours.median() / synced.median());
    }
}
