//! What guests are like, and what happens when they fail.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Project, Run, eventually};

/// Writes a spec for one machine, whose script starts on line 5.
fn spec(project: &Project, attributes: &str, script: &str) {
    let head = "{ pkgs, ... }: {\n  nodes.machine.systemd.enable = false;";
    project.write(
        "default.nix",
        format!("{head}\n  {attributes}\n  testScript = ''\n{script}\n'';\n}}"),
    );
}

fn run(attributes: &str, script: &str) -> (Project, Run) {
    let project = Project::with_packages();
    spec(&project, attributes, script);
    let run = project.store(&["vm", "--rerun"]);
    (project, run)
}

fn passes(spec: &str) -> (Project, Run) {
    let project = Project::with_packages();
    let run = project.write("default.nix", spec).store(&["vm", "--rerun"]).succeeds();
    (project, run)
}

#[test]
fn a_root_is_as_on_debian() {
    passes(include_str!("specs/root.nix"));
}

#[test]
fn what_a_maintainer_script_creates_as_another_user_is_that_users() {
    let script = r#"
assert machine.succeed("find /var/lib/postgresql /run/postgresql ! -user postgres") == ""
machine.succeed("service postgresql start")
assert machine.wait_until_succeeds("su postgres -c 'psql -Atc \"select 6 * 7\"'") == "42\n""#;
    run("defaults.environment.systemPackages = [ pkgs.postgresql ];", script).1.succeeds();
}

#[test]
fn a_spec_with_crlf_line_ends_is_the_same_test() {
    let project = Project::with_packages();
    let spec = include_str!("specs/commands.nix")
        .replace("\"echo alas; exit 3\"", "\'\'\n  exit 3\n \'\'");
    let spec = spec.replace("\"from the store\\n\";", "\'\'\n    a\n\n      b\n  \'\';");
    let [lf, crlf] = [spec.clone(), spec.replace('\n', "\r\n")].map(|text| {
        project.write("default.nix", text);
        project.store(&["eval", "(pkgs.runTest ./default.nix).drvPath"]).succeeds().stdout
    });
    assert_eq!(lf, crlf);
}

#[test]
fn a_failure_in_a_thread_or_a_function_says_how_it_was_reached() {
    let script = "import threading\ndef check(x): assert x == 1\ndef both():\n  check(1)\n  check(2)\n\
                  thread = threading.Thread(target=both); thread.start(); thread.join()";
    run("", script).1.fails(1, &["default.nix:6: ", "AssertionError\n  called from: check(2)"]);
}

#[test]
fn an_earlier_report_does_not_outlive_a_run_that_has_none() {
    let (project, first) = run("", "");
    first.succeeds();
    spec(&project, r#"defaults.jobs.x.exec = "${pkgs.runCommand "bad" { } "exit 1"}";"#, "");
    project.store(&["vm"]).fails(1, &["building bad failed"]);
    assert!(!project.path("result").exists());
    project.store(&["vm", "-o", "no/such"]).fails(2, &["folder that does not exist"]);
}

#[test]
fn commands_and_jobs_behave_as_documented() {
    let (project, run) = passes(include_str!("specs/commands.nix"));
    assert!(
        run.stderr
            .contains("machine: the job doomed ended with status 3; its output ends:\n  | alas")
    );
    assert!(!run.stderr.contains('\x1b'), "{}", run.stderr);
    assert_eq!(project.read("result/script.log"), "\x1b[31mprinted\n");
}

#[test]
fn machines_see_their_own_network_and_closure() {
    passes(include_str!("specs/network.nix"));
}

#[test]
fn a_failure_names_its_line_and_is_not_remembered() {
    let (project, first) = run("", "x = 1\nmachine.succeed('echo no such luck >&2; exit 3')");
    first.fails(1, &["default.nix:6: ", "failed with status 3", "| no such luck"]);
    assert!(project.read("result/report.json").contains("\"passed\": false"));

    spec(&project, "", "raise ValueError('no')");
    for _ in 0..2 {
        let run = project.store(&["vm"]).fails(1, &["default.nix:5: ", "ValueError: no"]);
        assert_eq!(run.work(), ["testing test"]);
    }
}

#[test]
fn a_syntax_error_in_the_script_boots_nothing() {
    let (_, run) = run("", "start_all()\nif True print(1)");
    let run = run.fails(2, &["default.nix:6: ", "SyntaxError"]);
    assert!(!run.stderr.contains("machine: start"), "{}", run.stderr);
}

#[test]
fn a_panic_fails_the_test_whatever_the_script_catches() {
    let script =
        "try:\n  machine.execute('echo c > /proc/sysrq-trigger')\nexcept BaseException:\n  pass";
    let (project, run) = run("", script);
    run.fails(
        1,
        &["default.nix:6: ", "machine stopped: its kernel panicked (sysrq triggered crash)"],
    );
    assert!(project.read("result/machines/machine/console.log").contains("Kernel panic"));
}

#[test]
fn a_guest_that_never_answers_is_given_up() {
    let hang = r#"globalTimeout = 5; defaults.boot.kernelParams = [ "rdinit=/none" "root=/dev/none" "rootwait" ];"#;
    run(hang, "start_all()")
        .1
        .fails(1, &["default.nix:5: ", "machine did not start: it did not answer"]);
}

#[test]
fn a_script_that_never_ends_is_given_up() {
    run("globalTimeout = 1;", "while True: pass").1.fails(1, &["globalTimeout of 1s"]);
}

#[test]
fn nothing_is_left_after_an_interrupt_or_a_kill() {
    let project = Project::with_packages();
    spec(&project, "", "machine.succeed('sleep 1000')");
    for signal in [Signal::INT, Signal::KILL] {
        let mut store = project.command(&["vm"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(store.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.contains("succeed sleep")));
        let processes = descendants(store.id());
        let names: Vec<_> = processes.iter().map(|pid| proc_file(*pid, "comm")).collect();
        assert!(names.iter().any(|name| name.starts_with("qemu")), "{names:?}");
        let descriptors = fs::read_dir(format!("/proc/{}/fd", store.id())).unwrap().flatten();
        let mut open = descriptors.filter_map(|descriptor| descriptor.path().read_link().ok());
        let scratch = open.find(|path| path.parent() == Some(&project.root.join("tmp"))).unwrap();

        kill_process(Pid::from_child(&store), signal).unwrap();
        assert_eq!(store.wait().unwrap().signal(), Some(signal.as_raw()));
        let is_gone = |pid: &u32| matches!(state_and_parent(*pid), None | Some(('Z', _)));
        eventually("its processes are gone", || processes.iter().all(is_gone));
        if signal == Signal::KILL {
            project.store(&["add", "default.nix"]).succeeds();
        }
        // Another test's command may be the one that sweeps.
        eventually("its disk is gone", || !scratch.exists());
    }
}

fn proc_file(pid: u32, name: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default()
}

fn state_and_parent(pid: u32) -> Option<(char, u32)> {
    let stat = proc_file(pid, "stat");
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.chars().next()?, fields.next()?.parse().ok()?))
}

fn descendants(ancestor: u32) -> BTreeSet<u32> {
    let all = fs::read_dir("/proc").unwrap().flatten();
    let all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let parent = |pid: &u32| state_and_parent(*pid).map(|(_, parent)| parent);
    all.filter(|pid| std::iter::successors(parent(pid), parent).any(|above| above == ancestor))
        .collect()
}
