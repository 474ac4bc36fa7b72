//! The figures of docs/guides/caches.md and docs/guides/remote.md.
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
use crate::support::{Peer, build, folder, in_turn, is_chosen, judge, store, time};

type Section = fn(&Path);

const SECTIONS: [(&str, Section); 5] = [
    ("command", remembered_command),
    ("throughput", serving::throughput),
    ("crowd", serving::crowd),
    ("closure", closures),
    ("cluster", cluster::traffic),
];

fn main() {
    let work = folder().join("work");
    for (_, section) in SECTIONS.iter().filter(|(name, _)| is_chosen(name)) {
        files::remove(&work).and_then(|()| files::create_folder(&work)).unwrap();
        section(&work);
    }
    files::remove(&work).unwrap();
}

/// Beside `git status`, which has the same files to look at.
fn remembered_command(work: &Path) {
    for number in 0..10_000 {
        let folder = work.join(format!("src/{}", number / 50));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(format!("{number}.c")), format!("{number}\n").repeat(1000)).unwrap();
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
    let [ours, theirs] = in_turn(21, || [ours(), git(&["status", "--short"])]);
    println!("a hit on 10,000 inputs\n  store      {ours}\n  git status {theirs}");
    judge("  seconds", ours.median(), 0.15);
}

/// Both get them from the same files, through nginx.
fn closures(work: &Path) {
    let (nix, cache) = (Peer::new("nix-bin"), work.join("cache"));
    let root = build(r#"debian.root "compiler" "${pkgs.gcc} ${pkgs.libc6-dev}""#);
    // Each has a part of the system's libraries and headers, and refers to two earlier ones.
    let packages = build(
        r#"let all = lib.genList (n: pkgs.runCommandCC "part-${toString n}" { } ''
          mkdir $out; cd /usr; find include lib -type f | sort | awk 'NR % 200 == ${toString n}' | xargs cp --parents -t $out
          echo ${toString (map (lib.elemAt all) (lib.optionals (n > 0) [ (n / 2) (n / 3) ]))} >$out/needs
        '') 200; in pkgs.writeText "parts" (toString all)"#,
    );
    let key = String::from_utf8(store(&["key"]).output().unwrap().stdout).unwrap();
    let nginx = Nginx::start(work, &cache);
    for (name, real) in [("200 packages", packages), ("a Debian root with gcc", root)] {
        time(store(&["push", "--closure-only", &format!("file://{}", cache.display())]).arg(&real));
        let (path, target) =
            (format!("/nix/store/{}", real.file_name().unwrap().display()), work.join("target"));
        let timed = |command: &mut Command| {
            files::remove(&target).and_then(|()| files::remove(&work.join(".cache"))).unwrap();
            files::sync_file_system(work).unwrap();
            time(command)
        };
        let theirs = |syncs: &str| {
            let mut command = nix.command("usr/bin/nix-store");
            command.args([
                "--realise",
                &path,
                "--substituters",
                &nginx.url,
                "--trusted-public-keys",
                key.trim(),
            ]);
            command.env("NIX_CONFIG", format!("build-users-group =\nfsync-store-paths = {syncs}"));
            timed(command.env("NIX_CONF_DIR", work).env("HOME", work).arg("--store").arg(&target))
        };
        let ours = || {
            let mut command =
                store(&["fetch", &path, "--substituter", &nginx.url, "--trusted-key", key.trim()]);
            timed(command.env("STORE_ROOT", &target))
        };
        let [ours, plain, synced] = in_turn(5, || [ours(), theirs("false"), theirs("true")]);
        let sizes = store(&["path-info", "-S"]).arg(&real).output().unwrap().stdout;
        println!("substituting {name}: {}", String::from_utf8_lossy(&sizes).trim());
        println!("  store {ours}\n  Nix {plain}\n  Nix with fsync-store-paths {synced}");
        judge("  ratio", ours.median() / plain.median(), 0.5);
        judge("  ratio, where both sync", ours.median() / synced.median(), 0.5);
    }
}
