//! What guests are like, and what happens when they fail.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};

use crate::support::{Project, Run, eventually};

/// Writes a spec for one machine, whose script starts on line 5.
pub(crate) fn spec(project: &Project, attributes: &str, script: &str) {
    let head = "{ pkgs, ... }: {\n  nodes.machine.systemd.enable = false;";
    project.write(
        "default.nix",
        format!("{head}\n  {attributes}\n  testScript = ''\n{script}\n'';\n}}"),
    );
}

pub(crate) fn run(attributes: &str, script: &str) -> (Project, Run) {
    let project = Project::with_packages();
    spec(&project, attributes, script);
    let run = project.store(&["vm", "--rerun"]);
    (project, run)
}

pub(crate) fn passes(spec: &str) -> (Project, Run) {
    let project = Project::with_spec(spec);
    let run = project.store(&["vm", "--rerun"]).succeeds();
    (project, run)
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
    run("", script).1.fails(1, &["default.nix:6: ", "assert x == 1\n  called from: check(2)"]);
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
fn the_screen_is_read_and_the_keyboard_types() {
    let (project, _) = passes(include_str!("specs/screen.nix"));
    assert!(fs::read(project.path("result/the <screen>.png")).unwrap().starts_with(b"\x89PNG"));
    assert!(project.read("result/index.html").contains("src=\"data:image/png;base64,iVBOR"));
}

#[test]
fn a_module_that_the_spec_builds_is_loaded() {
    let project = Project::with_packages();
    project.write("module/Kbuild", include_str!("specs/module/Kbuild"));
    project.write("module/answer.c", include_str!("specs/module/answer.c"));
    project.write("default.nix", include_str!("specs/module.nix")).fetch();
    project.store(&["vm", "--rerun"]).succeeds();
}

#[test]
fn eight_guests_that_hash_their_closure_at_once_get_the_right_bytes() {
    passes(include_str!("specs/hashing.nix"));
}

#[test]
fn output_is_shown_while_a_command_runs_and_may_be_huge() {
    let project = Project::with_packages();
    let script = "assert len(machine.succeed('yes | head -c 200M || :')) == 200 << 20\n\
                  machine.succeed('echo $((6 * 7)) so far; sleep 1000')";
    spec(&project, "", script);
    let mut store = project.command(&["vm"]).stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(store.stderr.take().unwrap()).lines().map(Result::unwrap);
    let before = lines.take_while(|line| !line.ends_with("machine | 42 so far")).count();
    assert_eq!(store.try_wait().unwrap(), None);
    store.kill().and_then(|()| store.wait()).unwrap();
    assert!(before < 10_000, "{before}");
}

#[test]
fn a_forwarded_port_listens_on_loopback_even_if_it_is_taken_and_outlasts_an_error() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let project = Project::with_packages();
    let server = "$s = IO::Socket::INET->new(LocalPort => 80, Listen => 1); \
                  while ($c = $s->accept) { $l = <$c>; print $c uc $l; close $c; exit if $l }";
    let node = format!(
        r#"defaults.virtualisation.forwardPorts = [ {{ host.port = {port}; guest.port = 80; }} ];
           defaults.jobs.shout.exec = [ "perl" "-MIO::Socket::INET" "-e" "{server}" ];"#
    );
    spec(&project, &node, "machine.wait_for_open_port(80); machine.wait_for_closed_port(80)");
    let mut store =
        project.command(&["vm"]).stderr(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(store.stderr.take().unwrap()).lines().map(Result::unwrap);
    let line = lines.find(|line| line.ends_with("leads to its port 80")).unwrap();
    let address: SocketAddr = line.split(' ').nth(2).unwrap().parse().unwrap();
    assert!(address.ip().is_loopback() && address.port() != port, "{line}");
    assert!(lines.any(|line| line.contains("wait_for_closed_port")));

    // The accept that is waiting has reserved its descriptor, and the next accept fails with EMFILE.
    let (pid, limits) = (Some(Pid::from_child(&store)), getrlimit(Resource::Nofile));
    let limits = prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), ..limits }).unwrap();
    let mut silent = TcpStream::connect(address).unwrap();
    silent.shutdown(Shutdown::Write).and_then(|()| silent.read_to_end(&mut Vec::new())).unwrap();
    prlimit(pid, Resource::Nofile, limits).unwrap();

    let (mut client, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    client.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    client.write_all(b"hello\n").and_then(|()| client.read_to_string(&mut answer)).unwrap();
    assert_eq!(answer, "HELLO\n");
    assert!(store.wait().unwrap().success());
}

#[test]
fn a_disk_image_that_the_host_cannot_write_is_a_fault_of_the_host() {
    let project = Project::with_packages();
    let script = "machine.succeed('true')\n\
                  while True: machine.execute('dd if=/dev/urandom of=/file count=8 conv=fsync')";
    spec(&project, "globalTimeout = 600;", script);
    let mut store = project.command(&["vm"]).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(store.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("execute dd")));
    // QEMU's writes then fail, as they do on a full disk.
    let is_qemu = |pid: &u32| proc_file(*pid, "comm").starts_with("qemu");
    let qemu = descendants(store.id()).into_iter().find(is_qemu).unwrap();
    let limit = Rlimit { current: Some(1), maximum: Some(1) };
    prlimit(Pid::from_raw(qemu as i32), Resource::Fsize, limit).unwrap();

    let stderr = lines.collect::<Vec<_>>().join("\n");
    assert_eq!(store.wait().unwrap().code(), Some(3), "{stderr}");
    assert!(stderr.contains("machine stopped: the host cannot write its disk image"), "{stderr}");
    assert!(stderr.contains("File too large"), "{stderr}");
}

#[test]
fn a_program_that_fills_the_ram_is_killed_and_a_busy_one_is_not() {
    let project = Project::with_spec(include_str!("specs/memory.nix"));
    let parts = [
        "# the last` failed with status 137",
        "machine ran out of memory, and its kernel killed process ",
        " (perl); its virtualisation.memorySize is 128 MiB",
    ];
    project.store(&["vm"]).fails(1, &parts);
}

#[test]
fn what_only_the_script_names_has_its_debian_packages() {
    let project = Project::with_spec(include_str!("specs/script-inputs.nix"));
    project.store(&["vm", "--rerun", "--backend", "container"]).succeeds();
}

#[test]
fn a_machine_that_goes_off_unexpectedly_fails_the_test() {
    let script = "machine.execute('echo o > /proc/sysrq-trigger; sleep 99', check_return=False)";
    let (project, first) = run("", script);
    // The second is sure to be restored.
    for run in [first, project.store(&["vm"])] {
        run.fails(1, &["machine stopped: it has switched itself off", "wait_for_shutdown()"]);
    }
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
fn a_mistake_in_the_script_boots_nothing() {
    let cases = [
        ("if True print(1)", "SyntaxError"),
        ("def later(): return mashine.name", "'mashine' is not defined; did you mean 'machine'?"),
        (
            "machine.wait_for_unti('x')",
            "machine has no 'wait_for_unti'; did you mean 'wait_for_unit'?",
        ),
        ("machine.succeed('x', timout=1)", "succeed takes no 'timout'; did you mean 'timeout'?"),
        ("for m in machines: m.succed('true')", "m has no 'succed'"),
        ("net.partitoin([], [])", "did you mean 'partition'?"),
    ];
    for (line, message) in cases {
        let run =
            run("", &format!("start_all()\n{line}")).1.fails(2, &["default.nix:6: ", message]);
        assert!(!run.stderr.contains("machine: start"), "{}", run.stderr);
    }
}

#[test]
fn names_that_only_seem_unknown_are_let_through() {
    let script = "from typing import TYPE_CHECKING\nif TYPE_CHECKING: from store_driver.prelude import *\n\
                  def first(): global late; late = [y := n for n in range(2)]; return y\n\
                  def own(log): return log.upper()\nclass C:\n  a = 1\n  b = a\n\
                  machine.note = first() + len(late) + C.b; assert machine.note == 4 and own('a') == 'A'\n\
                  try: 1 / 0\nexcept Exception as error: print(error, __name__)";
    run("", script).1.succeeds();
    run("skipLint = true;", "if False: nosuch()").1.succeeds();
}

#[test]
fn a_script_may_be_a_file_as_windows_saves_it() {
    let project = Project::with_packages();
    project.write("default.nix", "{ testScript = ./test.py; }");
    project.write("test.py", "\u{feff}x = 'é'\r\nassert x == 'e'\r\n");
    project.store(&["vm"]).fails(1, &["test.py:2: ", "assert x == 'e'"]);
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
        eventually("its processes are gone", || processes.iter().all(is_gone));
        if signal == Signal::KILL {
            project.store(&["add", "default.nix"]).succeeds();
        } else {
            assert!(lines.any(|line| line.contains("default.nix:5: ")));
            assert!(project.read("result/machines/machine/commands.log").contains("sleep 1000"));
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

pub(crate) fn is_gone(pid: &u32) -> bool {
    matches!(state_and_parent(*pid), None | Some(('Z', _)))
}

pub(crate) fn descendants(ancestor: u32) -> BTreeSet<u32> {
    let all = fs::read_dir("/proc").unwrap().flatten();
    let all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let parent = |pid: &u32| state_and_parent(*pid).map(|(_, parent)| parent);
    all.filter(|pid| std::iter::successors(parent(pid), parent).any(|above| above == ancestor))
        .collect()
}
