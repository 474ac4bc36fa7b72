//! Tests the `cases` of a system test under `store vm`.
//!
//! A system test is described by a Nix file, its spec. The spec's `testScript` sets up the machines.
//! Each of its `cases` is then a list of steps, which are pieces of Python. Steps that several cases
//! share run once, and each case continues on a fork: a copy of the machines that is restored from a
//! snapshot. These tests check what a fork preserves, which results are cached, and how cases are
//! selected and reported. The output of `store` calls a cached pass "remembered".

use std::collections::BTreeSet;

use rustix::process::Signal;

use crate::machines::spec;
use crate::support::{Project, Run, Terminal, nonce};
use crate::timing::{Gate, with_enough_time};

/// Creates a project whose test, named `t`, has no machines. In its `default.nix`, `script` starts
/// on line 2 and `cases` starts on the line after the script. The script ends in a comment with a
/// unique number, which prevents cache hits from earlier runs.
pub(crate) fn script_only(script: &str, cases: &str) -> Project {
    let project = Project::with_packages();
    let nonce = nonce();
    let text = format!("{{ name = \"t\";\n  testScript = ''{script} # {nonce}'';\n{cases}\n}}");
    project.write("default.nix", text);
    project
}

/// Returns the words that the steps printed with `print("!word")`, sorted and joined by spaces.
/// `store` shows each line of a script's output after `> `, and the `!` only makes a word easy to find.
pub(crate) fn printed(run: &Run) -> String {
    let mut words: Vec<_> =
        run.stderr.lines().filter_map(|line| Some(line.split_once("> !")?.1)).collect();
    words.sort();
    words.join(" ")
}

/// Returns the summary line of each case, such as "t/a: passed", without the duration or the quoted
/// step that follows the verdict.
fn verdicts(run: &Run) -> Vec<&str> {
    let lines = run.stdout.lines().filter(|line| line.starts_with("t/"));
    let verdict_end = |line: &str| {
        if line.contains("passed in ") { line.find(" in ") } else { line.find(" (`") }
    };
    lines.map(|line| &line[..verdict_end(line).unwrap_or(line.len())]).collect()
}

#[test]
fn forked_cases_inherit_the_whole_network_state_and_then_run_independently() {
    let project = Project::with_packages();
    // The shared step delays a frame, which must still be in flight when the step ends. If the frame
    // arrives earlier, the step fails, and the test tries again with a longer delay.
    let (head, rest) = include_str!("specs/forks.nix").split_once("net.delay(a, b, ms=").unwrap();
    let tail = rest.trim_start_matches(|character: char| character.is_ascii_digit());
    let stderr = with_enough_time(4, |seconds| {
        project.write("default.nix", format!("{head}net.delay(a, b, ms={seconds}000{tail}"));
        let run = project.store(&["vm", "--rerun", "--pcap", "-j", "2"]);
        if run.stdout.contains("skipped, since step 1") {
            return Err(run.stderr);
        }
        Ok(run.succeeds().stderr)
    });
    assert!(stderr.contains("forks/two> forked after step 1"), "{stderr}");
    assert_eq!(stderr.matches("> delay a").count(), 1, "{stderr}");
    // Each case saves four random numbers in the file `drawn`, and no two may be equal.
    let drawn = ["one", "two"].map(|case| project.read(&format!("result/cases/{case}/drawn")));
    assert_eq!(drawn.iter().flat_map(|text| text.lines()).collect::<BTreeSet<_>>().len(), 8);
    assert_eq!(project.read("result/set-up"), "once");
    assert!(!project.path("result/cases/two/set-up").exists());
    // The shared step sent the word "first" before the fork. The case's packet capture and command log
    // both include that step.
    assert!(project.read("result/cases/two/network/vlan1.pcap").contains("first\n"));
    assert!(project.read("result/cases/two/machines/a/commands.log").starts_with("$ echo first"));
    assert!(
        project
            .read("result/junit.xml")
            .contains(r#"name="time and chance" classname="forks.two""#)
    );
}

#[test]
fn shared_steps_run_once_and_passed_cases_are_cached() {
    let project = script_only(
        "print('!setup'); seen = []",
        r#"cases = let step = word: "print('!${word}'); seen.append('${word}')"; in {
          ab = [ (step "a") (step "b") ];
          abc = [ (step "a") (step "b") (step "c") "assert seen == ['a', 'b', 'c']" ];
          abd = [ (step "a") (step "b") "assert 'd' in seen" (step "d") ];
          e = step "e";
          xy = [ "print('!x'); 1 / 0" (step "y") ];
          xz = [ "print('!x'); 1 / 0" (step "z") ];
        };"#,
    );
    let errors = [
        "default.nix:6: testing t/abd failed: AssertionError: assert 'd' in seen",
        "default.nix:8: testing t/xy failed: ZeroDivisionError",
    ];
    let first = project.store(&["vm"]).fails(1, &errors);
    assert_eq!(
        (&*printed(&first), first.stderr.matches("error: ").count()),
        ("a b c e setup x", 2)
    );
    let [xy, xz] = ["xy", "xz"].map(|name| format!("t/{name}: skipped, since step 1"));
    let expected =
        ["t/ab: passed", "t/abc: passed", "t/abd: failed at step 3", "t/e: passed", &xy, &xz];
    assert_eq!(verdicts(&first), expected);
    let xml = project.read("result/junit.xml");
    assert!(xml.contains(r#"tests="8" skipped="2" errors="0" failures="2""#), "{xml}");
    assert!(project.read("result/index.html").contains(r#"href="./cases/abd/index.html""#));

    project.edit("default.nix", "'d' in seen", "'d' not in seen");
    let second = project.store(&["vm", "--case", "a*", "--case", "?"]).succeeds();
    assert_eq!(printed(&second), "d");
    assert!(second.stdout.contains("t/abc: passed (remembered)"), "{}", second.stdout);
    assert!(second.stdout.contains(" s, resumed after step 2 (`print('!b')"), "{}", second.stdout);
    assert_eq!(project.read("result/cases/abc/script.log"), "!a\n!b\n!c\n");
    assert_eq!(project.read("result/cases/abd/script.log"), "!a\n!b\n!d\n");
    // The selected cases passed, but that must not count as a pass of the whole test.
    assert_eq!(printed(&project.store(&["vm"]).fails(1, &[])), "x");
    assert_eq!(printed(&project.store(&["vm", "--rerun", "--case", "e"]).succeeds()), "e setup");
    project.store(&["vm", "--case", "q*"]).fails(2, &["no case matches 'q*'", "ab, abc, abd"]);

    project.edit("default.nix", "1 / 0", "0 / 1");
    assert_eq!(printed(&project.store(&["vm"]).succeeds()), "x y z");
    let last = project.store(&["vm", "--json"]).succeeds();
    assert_eq!((&*last.stderr, &last.json()["cases"][5]["remembered"]), ("", &true.into()));
}

#[test]
fn a_slow_step_gets_a_snapshot_even_if_no_cases_diverge_after_it() {
    // A step gets a snapshot if it takes longer than the estimated cost of one. Without machines,
    // that estimate is a constant 0.4 s.
    let steps =
        r#"cases.one = [ "import time; time.sleep(2); print('!slow')" "print('!first')" ];"#;
    let project = script_only("pass", steps);
    assert_eq!(printed(&project.store(&["vm"]).succeeds()), "first slow");
    project.edit("default.nix", "!first", "!second");
    assert_eq!(printed(&project.store(&["vm"]).succeeds()), "second");
}

#[test]
fn a_failed_test_script_skips_all_cases_and_an_invalid_case_runs_nothing() {
    let project =
        script_only("print('!setup'); assert False", r#"cases = { a = "x = 1"; b = "pass"; };"#);
    let run = project.store(&["vm"]).fails(1, &["default.nix:2: testing t failed: AssertionError"]);
    let skipped = ["a", "b"].map(|name| format!("t/{name}: skipped, since testScript has failed"));
    assert_eq!(verdicts(&run), skipped);
    // Only case `a` defines `x`, so case `b` is rejected before anything runs.
    project.edit("default.nix", "pass", "print(x)");
    let run =
        project.store(&["vm"]).fails(2, &["default.nix:3: testing t/b failed: NameError: 'x'"]);
    assert_eq!(printed(&run), "");
    let failure = &project.store(&["vm", "--json"]).json()["failure"];
    assert_eq!((&failure["place"], &failure["lineInStep"]), (&"default.nix:3".into(), &1.into()));
    for (cases, problem) in [
        (r#"cases."a/b" = "pass";"#, "its name has to be valid for a directory"),
        ("cases.a = [ ];", "the case 'a' has no steps"),
        (r#"cases.a = { steps = "pass"; timout = 1; };"#, "did you mean 'timeout'?"),
    ] {
        script_only("", cases).store(&["vm"]).fails(2, &["default.nix:3", problem]);
    }
}

#[test]
fn each_case_has_its_own_timeout() {
    // `hasty` and `patient` share a step that always takes longer than the timeout of `hasty`.
    let cases = r#"cases = let wait = "time.sleep(1.5)"; in {
      endless = { steps = "time.sleep(1000)"; timeout = 1; };
      hasty = { steps = [ wait "pass" ]; timeout = 1; };
      patient = { steps = [ wait "1" ]; timeout = 1000; };
    };"#;
    let run = script_only("import time", cases).store(&["vm"]);
    let run = run.fails(1, &["t/endless failed: it ran into its timeout of 1s", "t/hasty failed"]);
    assert!(run.stdout.contains("t/patient: passed in "), "{}", run.stdout);
}

#[test]
fn a_test_script_that_cannot_be_replayed_runs_once_for_each_case() {
    // A fork rebuilds the script's variables by replaying the script with recorded answers. That can
    // recreate neither a thread nor data from outside.
    let cases = r#"cases = { a = "check()"; b = "check() # b"; };"#;
    let starts_thread = "import threading; thread = threading.Thread(target=threading.Event().wait, daemon=True); \
                  thread.start(); print('!setup'); check = lambda: t.assertTrue(thread.is_alive())";
    let reads_random_bytes = "print('!setup'); name = open('/dev/urandom', 'rb').read(8).hex(); check = lambda: None\n\
                  with subtest(name): pass";
    for (script, reason) in [
        (starts_thread, "a thread that the script started"),
        (reads_random_bytes, "it asked something new"),
    ] {
        let run = script_only(script, cases).store(&["vm"]).succeeds();
        assert_eq!(printed(&run), "setup setup");
        assert!(run.stderr.contains("each case runs testScript for itself"), "{}", run.stderr);
        assert!(run.stderr.contains(reason), "{}", run.stderr);
    }
}

#[test]
fn repeat_says_how_often_a_case_fails() {
    let cases = r#"cases.coin = "assert random.random() < 0.5"; cases.sure = "print('!sure')";"#;
    // The chance that `coin` has the same outcome 24 times is 1 in 8 million.
    let project = script_only("import random; print('!setup')", cases);
    let run = project.store(&["vm", "--json", "--repeat", "24"]).fails(1, &["t/coin failed"]);
    assert_eq!(printed(&run), format!("setup{}", " sure".repeat(24)));
    let [coin, sure] = [0, 1].map(|index| run.json()["cases"][index]["runs"].clone());
    assert_eq!(sure, serde_json::json!({ "total": 24, "failed": 0 }));
    assert!(coin["total"] == 24 && (1..24).contains(&coin["failed"].as_u64().unwrap()), "{coin}");

    let whole = script_only("print('!whole')", "").store(&["vm", "--repeat", "3"]).succeeds();
    assert_eq!(printed(&whole), "whole whole whole");
    assert!(whole.stdout.starts_with("t: passed in all 3 runs"), "{}", whole.stdout);
}

#[test]
fn debug_opens_a_prompt_in_the_state_before_the_failed_step() {
    let project = Project::with_packages();
    let cases = r#"cases.a = "pass"; cases.b = "machine.succeed('rm /run/x; false')";"#;
    let script = format!("word = machine.succeed('echo kept | tee /run/x # {}')", nonce());
    spec(&project, cases, &script);
    project.store(&["vm"]).fails(1, &["test/b failed"]);
    let mut terminal = Terminal::run(project.command(&["vm", "--debug"]));
    let before = terminal.expect(">>> ");
    assert!(before.contains("resuming from the snapshot after testScript"), "{before}");
    assert!(before.contains("failed with status 1") && !before.contains(": succeed"), "{before}");
    terminal.send("word + machine.succeed('cat /run/x')\r");
    terminal.expect("'kept\\nkept\\n'");
    terminal.send("run_step()\r");
    terminal.expect("RequestedAssertionFailed");
    terminal.send("\x04");
    terminal.expect("default.nix:3: ");
    assert_eq!(terminal.status(), Some(1));
}

#[test]
fn shards_run_each_test_and_each_case_once() {
    let project = script_only(
        "pass",
        r#"cases = { a = "print('!a')"; b = "print('!b')"; c = "print('!c')"; };"#,
    );
    project.write(
        "plain.nix",
        format!(r#"{{ name = "u"; testScript = "print('!u') # {}"; }}"#, nonce()),
    );
    let shard = |part: &str| project.store(&["vm", ".", "plain.nix", "--shard", part]).succeeds();
    assert_eq!(printed(&shard("1/2")), "a b");
    assert!(
        project.path("result/t/cases/b").exists() && !project.path("result/t/cases/c").exists()
    );
    assert_eq!(printed(&shard("2/2")), "c u");
    assert!(shard("9/9").stdout.contains("this shard has no test"));
    assert!(project.read("result/junit.xml").contains(r#"tests="0""#));
    for wrong in ["0/2", "3/2", "1", "1/0"] {
        project.store(&["vm", "--shard", wrong]).fails(2, &["K from 1 to N"]);
    }
}

#[test]
fn a_test_set_may_refer_to_its_specs_by_path() {
    let project = Project::with_packages();
    project
        .write("a/default.nix", r#"{ testScript = "pass"; }"#)
        .write("b.nix", r#"{ pkgs, ... }: { testScript = "1"; }"#);
    project.write("default.nix", "{ a = ./a; b = ./b.nix; c = import ./b.nix; }");
    assert!(project.store(&["vm"]).succeeds().stdout.contains("3 of 3 tests passed"));
}

#[test]
fn a_failure_lists_the_network_faults_that_are_still_active() {
    let spec = r#"{ nodes = { a = { }; b = { }; }; defaults.systemd.enable = false; cases.x = "net.cut(b, a)\nassert False"; testScript = "pass"; }"#;
    let run = Project::with_packages().store(&["vm", "-E", spec]);
    let stdout = run.fails(1, &["faults still hold for b → a"]).stdout;
    assert!(stdout.contains("failed at step 1 (from `net.cut(b, a) …`)"), "{stdout}");
}

#[test]
fn an_interrupt_writes_a_report_and_keeps_an_earlier_cached_pass() {
    let gate = Gate::new();
    let cases = format!(
        r#"cases = {{ a = "print('!a')"; b = "print('!b'); {}"; c = "print('!c')"; }};"#,
        gate.python()
    );
    let project = script_only("pass", &cases);
    gate.open_during(|| project.store(&["vm"])).succeeds();
    let run = project.interrupt(&["vm", "--rerun", "-j", "1"], "> !b", Signal::TERM);
    assert!(run.stderr.contains("t/b failed: it was interrupted"), "{}", run.stderr);
    assert_eq!(
        verdicts(&run),
        ["t/a: passed", "t/b: failed at step 1", "t/c: skipped, since the test ended early"]
    );
    assert_eq!(project.read("result/cases/b/script.log"), "!b\n");
    assert!(project.read("result/junit.xml").contains(r#"skipped="1" errors="0" failures="1""#));
    assert!(project.store(&["vm"]).succeeds().stdout.contains("t: passed (remembered)"));
}
