//! `--remote`, on `buildbox-casd`.

mod scripted;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::cases::{printed, script_only};
use crate::machines::spec;
use crate::support::{Daemon, Project, Run, assert_sound, free_port, nonce, peer};
use crate::trust::{NEEDS_LUCK, unlucky};

/// A cluster of one worker, with its storage in a project's home.
pub(crate) struct Casd {
    daemon: Daemon,
    pub port: u16,
    url: String,
}

impl Casd {
    pub(crate) fn start(project: &Project, port: u16) -> Self {
        Self::start_with(project, port, |program| project.program(program))
    }

    fn start_with(project: &Project, port: u16, command: impl Fn(PathBuf) -> Command) -> Self {
        let program = |name: &str| {
            let lib = fs::read_dir(peer("python/lib")).unwrap().next().unwrap().unwrap().path();
            lib.join("site-packages/buildstream/subprojects/buildbox").join(name)
        };
        let mut casd = command(program("buildbox-casd"));
        fs::create_dir_all(project.home().join("kept")).unwrap();
        casd.env("PATH", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/remote"));
        casd.env("BWRAP", "/usr/bin/bwrap").env("VOLUME", project.home().join("kept"));
        casd.arg(format!("--bind=127.0.0.1:{port}"))
            .args(["--jobs=2", "--local-server-instance=main"]);
        casd.arg(format!("--buildbox-run={}", program("buildbox-run").display()))
            .arg(Self::storage(project));
        let daemon = Daemon::start(&mut casd, project.home().join("casd.log")).listening(port);
        Self { daemon, port, url: format!("grpc://127.0.0.1:{port}/main") }
    }

    fn storage(project: &Project) -> PathBuf {
        project.home().join("casd")
    }
}

fn build(project: &Project, casd: &Casd, script: &str) -> Command {
    let expression =
        format!(r#"pkgs.runCommand "drawn" {{ outputs = [ "out" "doc" ]; }} "{script}""#);
    project.command(&[
        "build",
        "-L",
        "--remote",
        &casd.url,
        "--remote-root=/kept/root",
        "-E",
        &expression,
    ])
}

#[test]
fn a_build_is_made_there_remembered_there_and_outlasts_a_restart() {
    let [first, second] = [0; 2].map(|_| Project::with_own_base().online());
    let mut casd = Casd::start(&first, free_port());
    let script = "echo hello; cat /proc/sys/kernel/random/uuid >$doc; echo $doc ${pkgs.writeText \"a\" \"\"} >$out";
    let built = Run::of(&mut build(&first, &casd, script)).fails(0, &["drawn> hello"]);
    assert_eq!(first.store(&["log", "result"]).succeeds().stdout, "hello\n");
    Run::of(&mut build(&second, &casd, script)).succeeds();
    assert_eq!(second.read("result"), first.read("result"), "{}", built.stderr);
    assert_sound(&second.root);
    assert!(first.shell("ls ../kept/root/store").contains("-drawn-doc\n"));

    // A worker too gives a package the path that its compressed files name.
    let script = "(seq 999; echo $out) | gzip -n >$out; touch $doc";
    Run::of(&mut build(&first, &casd, script)).succeeds();
    let out = crate::sharing::logical(&first.path("result"));
    assert_eq!(first.shell("zcat <result | tail -1").trim(), out);

    let failing = || Run::of(&mut build(&first, &casd, "cat /proc/sys/kernel/random/uuid; exit 7"));
    let [a, b] = [0; 2].map(|_| {
        failing().fails(1, &["building drawn failed: exit status 7", first.root.to_str().unwrap()])
    });
    assert_ne!(a.stderr, b.stderr);

    // The server dies under a build, and comes back with nothing.
    let mark = format!("8.{}", nonce() % 1_000_000);
    let mut client = Daemon::start(
        &mut build(&first, &casd, &format!("sleep {mark}; touch $out $doc")),
        first.path("log"),
    );
    let sleeps =
        || first.shell(&format!("grep -las 'sleep.{mark}.$' /proc/[0-9]*/cmdline || true"));
    client.until("the build runs", |_| !sleeps().is_empty());
    let port = casd.port;
    drop(casd.daemon);
    store_core::files::remove(&Casd::storage(&first).join("cas")).unwrap();
    casd = Casd::start(&first, port);
    assert_eq!(client.status(), Some(0), "{}", client.said());
    assert!(client.said().contains("trying again"), "{}", client.said());

    drop(casd.daemon);
    first
        .store(&["build", "--remote", &casd.url, r#"pkgs.runCommand "a" { } "touch $out""#])
        .fails(3, &["the cluster at", "refused"]);
}

#[test]
fn a_test_runs_there_and_its_report_comes_back() {
    let project = Project::with_packages().online();
    let casd = Casd::start(&project, free_port());
    let cases = r#"cases = { good = "machine.copy_from_machine('/etc/hostname')"; bad = "machine.fail('true')"; other = "1 / 0"; };"#;
    spec(&project, cases, &format!("machine.succeed('true') # {}", nonce()));
    let run = project.store(&["vm", "--remote", &casd.url, "--case", "*d", "--accel", "tcg"]);
    let run = run.fails(1, &["default.nix:3: testing test/bad failed", "machine: succeed"]);
    assert!(
        run.stdout.contains("test/good: passed") && !run.stdout.contains("other"),
        "{}",
        run.stdout
    );
    assert_eq!(project.read("result/cases/good/hostname"), "machine\n");
    // The worker's store was empty, so nothing could be restored.
    assert!(project.read("result/report.json").contains(r#""subject": "cold""#));
}

#[test]
fn a_failure_there_invalidates_every_pass_and_a_timeout_leaves_a_report() {
    let cases = format!(r#"cases = {{ a = "print('!a')"; b = "print('!b'); {NEEDS_LUCK}"; }};"#);
    let project = script_only("pass", &cases).online();
    let vm = |casd: &Casd, flags: &[&str]| {
        project.store(&[&["vm", "--remote", &casd.url, "--remote-root=/kept/root"], flags].concat())
    };
    let port = free_port();

    // The pass is cached here, in the worker's store and in the cluster's action cache.
    assert_eq!(printed(&project.store(&["vm"]).succeeds()), "a b");
    let store = store_core::Store::open(&project.root).unwrap();
    let result = store.object_at(&project.path("result")).unwrap();
    let (key, _) = store
        .realisations()
        .unwrap()
        .into_iter()
        .find(|(_, it)| it.get("out") == Some(&result))
        .unwrap();
    store.remove_realisation(&key).unwrap();
    assert_eq!(printed(&vm(&Casd::start(&project, port), &[]).succeeds()), "a b");

    let casd = Casd::start_with(&project, port, |program| unlucky(&project, program));
    vm(&casd, &["--rerun"]).fails(1, &["t/b failed", "bad luck"]);
    drop(casd);
    let casd = Casd::start(&project, port);
    for (pass, run) in (1..).zip([project.store(&["vm"]), vm(&casd, &[]), vm(&casd, &[])]) {
        assert_eq!(printed(&run), "b", "{}", run.stderr);
        let flaky = format!("this is pass {pass} of");
        assert!(run.succeeds().stdout.contains(&flaky), "{flaky}");
    }

    project.edit("default.nix", NEEDS_LUCK, "__import__('time').sleep(1000)");
    vm(&casd, &["--remote-timeout", "20"]).fails(1, &["the cluster's limit on time"]);
    assert_eq!(project.read("result/cases/b/script.log"), "!b\n");
}
