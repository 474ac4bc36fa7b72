//! Tests that a cached pass of a system test, a command or a configuration script can be trusted.
//!
//! A failure invalidates the cached passes that have the same inputs, locally and on hosts that
//! share a binary cache. A later pass is reported as flaky, and is not cached until ten runs in a
//! row have passed. The output of `store` calls a cached pass "remembered".
//!
//! A system test is described by a Nix file, its spec. A spec can have cases, which are lists of steps,
//! and each step is a piece of Python. Every case has its own cached result.

mod cache_keys;
mod unfinished;

use std::process::Command;

use rustix::process::Signal;

use crate::cases::{printed, script_only};
use crate::running::{IS_LUCKY, run_unluckily};
use crate::sharing::{consumer, directory_url, store_without_mirror};
use crate::support::{Project, Run, STORE, nonce};
use crate::timing::{Gate, with_enough_time};

/// A line of Python that fails only in a process that [`unlucky`] has started. Tests use it to
/// simulate flakiness. It reads resource limit 10, the limit on file locks. Scripts inherit that
/// limit, Linux does not enforce it, and no cache key includes it.
pub(crate) const NEEDS_LUCK: &str =
    "assert __import__('resource').getrlimit(10)[0] != 7, 'bad luck'";

/// Returns a command that runs `program` in such a way that [`NEEDS_LUCK`] fails.
pub(crate) fn unlucky(project: &Project, program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = project.program("/usr/bin/prlimit");
    command.arg("--locks=7").arg(program);
    command
}

/// Runs `store` so that [`NEEDS_LUCK`] and [`IS_LUCKY`] fail, and asserts that the run fails for
/// that reason.
#[track_caller]
fn fail_by_chance(project: &Project, args: &[&str]) -> Run {
    run_unluckily(project, args).fails(1, &["bad luck"])
}

/// Runs `store vm`, which must pass. Returns "remembered" for a cache hit, "flaky" for a flaky
/// pass, and "passed" for any other pass.
#[track_caller]
fn verdict(project: &Project, flags: &[&str]) -> &'static str {
    let report = project.store(&[&["vm", "--json"], flags].concat()).succeeds().json();
    match (report["remembered"].as_bool(), report["flaky"].as_bool()) {
        (Some(true), Some(false)) => "remembered",
        (Some(false), Some(true)) => "flaky",
        (Some(false), Some(false)) => "passed",
        _ => panic!("{report}"),
    }
}

#[test]
fn a_pass_after_a_failure_is_flaky_until_it_is_the_tenth_in_a_row() {
    let project = script_only(NEEDS_LUCK, "");
    fail_by_chance(&project, &["vm"]);
    let first = project.store(&["vm"]).succeeds();
    assert!(first.stdout.contains("but is flaky: the same inputs"), "{}", first.stdout);
    assert!(first.stdout.contains("pass 1 of the 10"), "{}", first.stdout);
    assert!(project.read("result/index.html").contains("<p class=\"flaky\">Flaky: "));
    let junit = project.read("result/junit.xml");
    assert!(junit.contains("failures=\"0\"") && junit.contains("<flakyFailure "), "{junit}");

    // A further failure starts the count again.
    assert_eq!(verdict(&project, &["--repeat", "3"]), "flaky");
    fail_by_chance(&project, &["vm"]);
    assert_eq!(verdict(&project, &["--repeat", "8"]), "flaky");
    assert!(project.store(&["vm"]).succeeds().stdout.contains("pass 9 of the 10"));
    assert_eq!(verdict(&project, &[]), "passed");
    assert!(!project.read("result/junit.xml").contains("flaky"));
    assert_eq!(verdict(&project, &[]), "remembered");
}

#[test]
fn a_flaky_step_runs_again_in_every_spec_and_case_that_contains_the_step() {
    let cases = format!(
        r#"cases = let risky = "print('!risky'); {NEEDS_LUCK}"; in {{
          a = [ risky "print('!a')" ];
          b = [ risky "print('!b')" ];
          sure = "print('!sure')";
          # new
        }};"#
    );
    let project = script_only("pass", &cases);
    assert_eq!(verdict(&project, &[]), "passed");

    // The step fails in another spec, and in a run that has only one of the cases that share it.
    project.edit("default.nix", "# new", "c = \"1\";");
    fail_by_chance(&project, &["vm", "--rerun", "--case", "a"]);
    project.edit("default.nix", "c = \"1\";", "# new");
    for pass in 1..=2 {
        let run = project.store(&["vm"]).succeeds();
        assert_eq!(printed(&run), "a b risky");
        assert_eq!(run.stdout.matches(&format!("this is pass {pass} of")).count(), 3);
        assert!(run.stdout.contains("t/sure: passed (remembered)\n"), "{}", run.stdout);
    }
    assert_eq!(project.read("result/junit.xml").matches("<flakyFailure ").count(), 2);
    assert_eq!(project.read("result/index.html").matches("<span class=\"flaky\">").count(), 2);

    // Passes of any one case count for the shared step. Editing the step gives it a new cache key.
    assert_eq!(verdict(&project, &["--case", "b", "--repeat", "8"]), "passed");
    assert_eq!(verdict(&project, &[]), "remembered");
    fail_by_chance(&project, &["vm", "--rerun"]);
    project.edit("default.nix", NEEDS_LUCK, "pass");
    assert_eq!(verdict(&project, &[]), "passed");
    assert_eq!(verdict(&project, &[]), "remembered");
}

#[test]
fn a_timeout_that_was_too_short_makes_no_other_case_flaky() {
    let cases = r#"cases = let wait = "time.sleep(1.5)"; in { patient = wait; # new
    };"#;
    let project = script_only("import time", cases);
    project.edit("default.nix", "# new", "hasty = { steps = wait; timeout = 1; };");
    project.store(&["vm", "--case", "hasty"]).fails(1, &["its timeout of 1s"]);
    project.edit("default.nix", "timeout = 1;", "timeout = 1000;");
    assert_eq!(verdict(&project, &[]), "passed");
}

#[test]
fn a_case_that_hangs_until_the_global_timeout_makes_no_waiting_case_flaky() {
    with_enough_time(3, |seconds| {
        let cases = format!(
            r#"globalTimeout = {seconds}; cases = {{ a = "print('!a'); time.sleep(1000)"; b = "pass"; }};"#
        );
        let project = script_only("import time", &cases);
        let run = project.store(&["vm", "-j", "1"]);
        if printed(&run) != "a" {
            return Err(run.stderr);
        }
        let run = run.fails(1, &["t/a failed: it ran into its globalTimeout"]);
        assert!(run.stdout.contains("t/b: skipped"), "{}", run.stdout);

        // `globalTimeout` is part of the cache key, so the next run must keep the same value.
        project.edit("default.nix", "sleep(1000)", "sleep(0)");
        let run = project.store(&["vm", "--json"]);
        if run.status != Some(0) {
            return Err(run.stderr);
        }
        assert_eq!([&run.json()["remembered"], &run.json()["flaky"]], [false; 2]);
        Ok(())
    });
}

#[test]
fn a_failing_exit_status_makes_a_command_flaky_but_an_interrupt_or_closed_pipe_does_not() {
    let project = Project::with_packages();
    let gate = Gate::new();
    // 141 is also the status of a command that SIGPIPE has killed. `seq` prints more than a pipe holds.
    let script = format!("echo started >&2; {}; seq 99999; {IS_LUCKY} || exit 141", gate.bash());
    let args = ["run", "--cache", "--rerun", "bash", "-ec", &script];
    project.interrupt(&args, "started", Signal::INT);
    gate.open_during(|| {
        let mut piped = project.program("sh");
        piped.args(["-c", "\"$0\" --offline \"$@\" | head -1", STORE]).args(args);
        Run::of(&mut piped).succeeds();
        assert_eq!(project.store(&args).succeeds().stderr, "started\n");
        run_unluckily(&project, &args).fails(141, &[]);
        project.store(&args).fails(0, &["is flaky"]);
    });
}

#[test]
fn a_failure_on_rebuilt_inputs_invalidates_the_pass_on_the_old_inputs() {
    let project = Project::with_packages();
    let name = format!("drawn-{}", nonce());
    let spec = format!(
        r#"{{ pkgs, ... }}:
        let drawn = pkgs.runCommand "{name}" {{ }} "cat /proc/sys/kernel/random/uuid >$out"; in
        {{ testScript = "open('${{drawn}}')"; cases.a = "{NEEDS_LUCK}"; }}"#
    );
    assert_eq!(verdict(project.write("default.nix", spec), &[]), "passed");

    // Make the store forget which output the input's derivation has produced, as `store gc` would. A
    // real collection would disturb the other tests that use the shared store.
    let store = store_core::Store::open(&project.store_directory).unwrap();
    let mut all = store.cache().realisations().unwrap().into_iter();
    let (key, old) = all.find(|(key, _)| key.name() == format!("{name}.drv")).unwrap();
    store.cache().invalidate(&key).unwrap();
    let rerun = fail_by_chance(&project, &["vm", "--rerun"]);
    assert!(rerun.work().contains(&&*format!("building {name}")), "{}", rerun.stderr);
    assert_eq!(verdict(&project, &[]), "flaky");

    // A cache could bring the old input back, and with it the old pass of the case.
    store.cache().add_realisation(&key, &old).unwrap();
    assert_eq!(verdict(&project, &[]), "flaky");
}

#[test]
fn check_runs_every_case_again() {
    let cases = format!(r#"cases.a = "print('!a'); {NEEDS_LUCK}";"#);
    let project = script_only("print('!setup')", &cases);
    project.store(&["vm"]).succeeds();
    let check = ["build", "--check", "-E", "pkgs.runTest ./default.nix"];
    assert_eq!(printed(&project.store(&check).succeeds()), "a setup");
    let failed = fail_by_chance(&project, &check);
    let page = failed.stderr.split("hint: its report is ").nth(1).expect(&failed.stderr);
    assert!(project.read(page.trim_end()).contains("bad luck"));
    assert_eq!(printed(&project.store(&check).succeeds()), "a setup");
    assert_eq!(verdict(&project, &[]), "flaky");
}

/// Checks that a failure in `first` reaches other hosts through the cache at `url`, and that ten passes
/// then make the test's result usable again.
///
/// Pushes are signed with the file `key` in `first`, and `trusted` is the public key that the other hosts
/// trust.
fn check_that_failures_travel(first: &Project, url: &str, trusted: &str) {
    let push = || {
        let args = ["push", url, "result", "--closure-only", "--secret-key", "key", "--json"];
        // This is not `Project::store`, which would add `--offline`.
        Run::of(first.program(STORE).args(args)).succeeds().json()
    };
    let is_cached_for = |host: &Project| {
        // The host has neither packages nor a mirror, so it fails if it has to run the test.
        let args = ["vm", "--substituter", url, "--trusted-key", trusted];
        let run = store_without_mirror(host, &args);
        assert!(
            run.stdout.contains("(remembered)") || run.stderr.contains("download"),
            "{}",
            run.stderr
        );
        run.status == Some(0)
    };
    first.store(&["vm"]).succeeds();
    push();
    let second = consumer(first);
    assert!(is_cached_for(&second));

    fail_by_chance(first, &["vm", "--rerun"]);
    assert!(push()["newFailures"].as_u64() >= Some(2));
    assert!(!is_cached_for(&second), "a host that has already fetched the pass still trusts it");
    assert!(!is_cached_for(&consumer(first)));

    // The second host still has the old pass, and pushing that pass must not hide the failure.
    let key = first.path("key");
    second.store(&["push", url, "--all", "--secret-key", key.to_str().unwrap()]).succeeds();
    first.store(&["vm", "--repeat", "9"]).succeeds();
    push();
    assert!(!is_cached_for(&consumer(first)));

    first.store(&["vm"]).succeeds();
    push();
    assert!(is_cached_for(&second) && is_cached_for(&consumer(first)));
}

#[test]
fn a_pushed_failure_invalidates_a_shared_pass_until_ten_passes_supersede_it() {
    let first = script_only(NEEDS_LUCK, "");
    let key = first.store(&["key", "--secret-key", "key"]).succeeds().stdout;
    let url = directory_url(&first, "cache");
    check_that_failures_travel(&first, &url, key.trim());
}

#[test]
fn failures_reach_hosts_that_trust_only_the_pusher_through_the_cache_server() {
    let first = script_only(NEEDS_LUCK, "");
    let key = first.store(&["key", "--secret-key", "key"]).succeeds().stdout;
    let server = Project::empty();
    let (_daemon, url) = server.serve(&["--require-sigs", "--trusted-key", key.trim()]);
    // The password `w` is the server's token for writing.
    check_that_failures_travel(&first, &url.replace("://", "://:w@"), key.trim());
}

#[test]
fn a_converge_run_that_passes_after_a_finding_is_flaky() {
    let project = Project::with_packages();
    let action = format!("{IS_LUCKY} || echo bad luck >>/opt/log # {}", nonce());
    project.write(
        "default.nix",
        format!("{{ machine.systemd.enable = false; actions.a = ''{action}''; }}"),
    );
    let converge = ["converge", "--backend", "container"];
    project.store(&converge).succeeds();
    run_unluckily(&project, &[&converge[..], &["--rerun"]].concat()).fails(1, &[]);
    for pass in 1..=2 {
        let run = project.store(&converge).succeeds();
        assert!(run.stdout.contains(&format!("this is pass {pass} of")), "{}", run.stdout);
    }
    assert!(project.read("result/junit.xml").contains("<flakyFailure "));
    assert!(project.read("result/index.html").contains("Flaky: "));
}

#[test]
fn a_flaky_command_is_not_replayed_on_a_host_that_shares_the_cache() {
    let [first, second] = [0; 2].map(|_| Project::with_own_base());
    let url = directory_url(&first, "cache");
    let key = first.key();
    let script = &format!("cat /proc/sys/kernel/random/uuid; {IS_LUCKY} || ! echo bad luck >&2");
    let args =
        |flags: &[&'static str]| [&["run", "--cache"], flags, &["bash", "-c", script]].concat();
    let with_cache = [&["--substituter", &url, "--trusted-key", &key], &args(&[])[..]].concat();
    let push = || first.store(&["push", &url, "--all", "--closure-only"]).succeeds();
    let printed = first.store(&args(&[])).succeeds().stdout;
    push();
    assert_eq!(second.store(&with_cache).succeeds().stdout, printed);

    fail_by_chance(&first, &args(&["--rerun"]));
    push();
    for pass in 1..10 {
        second.store(&with_cache).fails(0, &["flaky", &format!("pass {pass} of the 10")]);
    }
    let tenth = second.store(&with_cache).succeeds();
    assert_eq!((&*tenth.stderr, tenth.stdout == printed), ("", false));
    assert_eq!(second.store(&with_cache).succeeds().stdout, tenth.stdout);
}
