//! Tests of `store vm` on guests (QEMU virtual machines): what a guest can do, and how a failure of
//! the test script, the guest or the host is reported.
//!
//! A *spec* is the Nix file that defines a system test: its machines and its Python script. Other
//! test modules use this module's helpers to write and run a spec with one machine.

mod watches;

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};

use crate::support::{Project, Run, eventually};

/// Writes a `default.nix` with one machine, named `machine`, that runs without systemd.
/// `attributes` are added to the spec. If they take one line, `script` starts on line 5.
pub(crate) fn spec(project: &Project, attributes: &str, script: &str) {
    let head = "{ pkgs, ... }: {\n  nodes.machine.systemd.enable = false;";
    project.write(
        "default.nix",
        format!("{head}\n  {attributes}\n  testScript = ''\n{script}\n'';\n}}"),
    );
}

/// Writes a one-machine spec in a new project, and runs it with `store vm --rerun`.
pub(crate) fn run(attributes: &str, script: &str) -> (Project, Run) {
    let project = Project::with_packages();
    spec(&project, attributes, script);
    let run = project.store(&["vm", "--rerun"]);
    (project, run)
}

/// Runs the complete spec `spec` in a new project, and asserts that the test passes.
pub(crate) fn passes(spec: &str) -> (Project, Run) {
    let project = Project::with_spec(spec);
    let run = project.store(&["vm", "--rerun"]).succeeds();
    (project, run)
}

#[test]
fn crlf_line_endings_do_not_change_the_derivation_of_a_test() {
    let project = Project::with_packages();
    // Turn two strings of this spec into indented strings that span several lines.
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
fn a_failure_in_a_thread_shows_the_calling_function() {
    let script = "import threading\ndef check(x): assert x == 1\ndef both():\n  check(1)\n  check(2)\n\
                  thread = threading.Thread(target=both); thread.start(); thread.join()";
    run("", script).1.fails(1, &["default.nix:6: ", "assert x == 1\n  called from: check(2)"]);
}

#[test]
fn a_run_without_a_report_removes_the_previous_result_link() {
    let (project, first) = run("", "");
    first.succeeds();
    spec(&project, r#"defaults.jobs.x.exec = "${pkgs.runCommand "bad" { } "exit 1"}";"#, "");
    project.store(&["vm"]).fails(1, &["building bad failed"]);
    assert!(!project.path("result").exists());
    project.store(&["vm", "-o", "no/such"]).fails(2, &["directory that does not exist"]);
}

#[test]
fn a_script_can_read_the_screen_and_type_keys() {
    let (project, _) = passes(include_str!("specs/screen.nix"));
    assert!(fs::read(project.path("result/the <screen>.png")).unwrap().starts_with(b"\x89PNG"));
    assert!(project.read("result/index.html").contains("src=\"data:image/png;base64,iVBOR"));
}

#[test]
fn eight_guests_reading_their_closure_concurrently_get_correct_hashes() {
    passes(include_str!("specs/hashing.nix"));
}

#[test]
fn command_output_is_streamed_and_may_be_huge() {
    let project = Project::with_packages();
    // The output is larger than the 64 MiB at which `store` cuts off a log file.
    let script = "assert len(machine.succeed('yes | head -c 70M || :')) == 70 << 20\n\
                  machine.succeed('echo $((6 * 7)) so far; sleep 1000')";
    spec(&project, "", script);
    let mut store = project.command(&["vm"]).stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(store.stderr.take().unwrap()).lines().map(Result::unwrap);
    let lines_before_marker =
        lines.take_while(|line| !line.ends_with("machine | 42 so far")).count();
    assert_eq!(store.try_wait().unwrap(), None);
    store.kill().and_then(|()| store.wait()).unwrap();
    // The huge output has millions of lines, and only a few of them may reach the terminal.
    assert!(lines_before_marker < 10_000, "{lines_before_marker}");
}

#[test]
fn port_forwarding_replaces_a_taken_port_and_survives_an_accept_error() {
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

    // Lower the descriptor limit. The pending `accept` has already reserved its descriptor, so one
    // connection gets through, and the next `accept` fails with EMFILE.
    let pid = Some(Pid::from_child(&store));
    let limits = getrlimit(Resource::Nofile);
    let limits = prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), ..limits }).unwrap();
    let mut silent = TcpStream::connect(address).unwrap();
    // `store` may lack a descriptor to serve this connection, and then resets it. Either way, it has ended.
    if let Err(error) =
        silent.shutdown(Shutdown::Write).and_then(|()| silent.read_to_end(&mut Vec::new()))
    {
        use std::io::ErrorKind::{ConnectionReset, NotConnected};
        assert!(matches!(error.kind(), ConnectionReset | NotConnected), "{error}");
    }
    prlimit(pid, Resource::Nofile, limits).unwrap();

    let mut client = TcpStream::connect(address).unwrap();
    let mut answer = String::new();
    client.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    client.write_all(b"hello\n").and_then(|()| client.read_to_string(&mut answer)).unwrap();
    assert_eq!(answer, "HELLO\n");
    assert!(store.wait().unwrap().success());
}

#[test]
fn an_unwritable_disk_image_is_reported_as_a_host_fault() {
    let project = Project::with_packages();
    let script = "machine.succeed('true')\n\
                  while True: machine.execute('dd if=/dev/urandom of=/file count=8 conv=fsync')";
    spec(&project, "globalTimeout = 600;", script);
    let mut command = project.command(&["vm"]);
    let ignore_file_size_signal = || {
        // SAFETY: ignoring a signal runs no code.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        Ok(())
    };
    // SAFETY: the closure only makes a system call.
    unsafe { command.pre_exec(ignore_file_size_signal) };
    let mut store = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(store.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("execute dd")));
    // A file size limit makes the writes to the disk fail, as they would on a full disk of the host.
    let limit = Rlimit { current: Some(1 << 20), maximum: Some(1 << 20) };
    prlimit(Some(Pid::from_child(&store)), Resource::Fsize, limit).unwrap();

    let stderr = lines.collect::<Vec<_>>().join("\n");
    assert_eq!(store.wait().unwrap().code(), Some(3), "{stderr}");
    assert!(stderr.contains("machine stopped: the host cannot write its disk image"), "{stderr}");
    assert!(stderr.contains("File too large"), "{stderr}");
}

#[test]
fn the_guest_kills_a_program_that_exhausts_memory_but_not_a_busy_program() {
    let project = Project::with_spec(include_str!("specs/memory.nix"));
    let parts = [
        "# the last` failed with status 137",
        "machine ran out of memory, and its kernel killed process ",
        " (perl); its virtualisation.memorySize is 128 MiB",
    ];
    project.store(&["vm"]).fails(1, &parts);
}

#[test]
fn a_package_named_only_in_the_script_gets_its_debian_dependencies() {
    let project = Project::with_spec(include_str!("specs/script-inputs.nix"));
    project.store(&["vm", "--rerun", "--backend", "container"]).succeeds();
}

#[test]
fn an_unexpected_power_off_fails_the_test() {
    let script = "machine.execute('echo o > /proc/sysrq-trigger; sleep 99', check_return=False)";
    let (project, first) = run("", script);
    // The first run may boot the machine. The second run always restores it from a snapshot.
    for run in [first, project.store(&["vm"])] {
        run.fails(1, &["machine stopped: it has switched itself off", "wait_for_shutdown()"]);
    }
}

#[test]
fn a_failure_names_its_line_and_is_not_cached() {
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
fn script_lint_errors_are_reported_before_any_machine_boots() {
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
fn the_script_linter_accepts_valid_names_and_can_be_skipped() {
    let script = "from typing import TYPE_CHECKING\nif TYPE_CHECKING: from store_driver.prelude import *\n\
                  def first(): global late; late = [y := n for n in range(2)]; return y\n\
                  def own(log): return log.upper()\nclass C:\n  a = 1\n  b = a\n\
                  machine.note = first() + len(late) + C.b; assert machine.note == 4 and own('a') == 'A'\n\
                  try: 1 / 0\nexcept Exception as error: print(error, __name__)";
    run("", script).1.succeeds();
    run("skipLint = true;", "if False: nosuch()").1.succeeds();
}

#[test]
fn a_script_file_may_have_a_byte_order_mark_and_crlf_line_endings() {
    let project = Project::with_packages();
    project.write("default.nix", "{ testScript = ./test.py; }");
    project.write("test.py", "\u{feff}x = 'é'\r\nassert x == 'e'\r\n");
    project.store(&["vm"]).fails(1, &["test.py:2: ", "assert x == 'e'"]);
}

#[test]
fn a_kernel_panic_fails_the_test_even_if_the_script_catches_everything() {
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
fn a_guest_that_never_boots_times_out() {
    // The kernel waits for ever for a root device that does not exist.
    let hang = r#"globalTimeout = 5; defaults.boot.kernelParams = [ "rdinit=/none" "root=/dev/none" "rootwait" ];"#;
    run(hang, "start_all()")
        .1
        .fails(1, &["default.nix:5: ", "machine did not start: it did not answer"]);
}

#[test]
fn an_endless_script_hits_the_global_timeout() {
    run("globalTimeout = 1;", "while True: pass").1.fails(1, &["globalTimeout of 1s"]);
}

#[test]
fn an_interrupt_or_a_kill_leaves_no_processes_or_scratch_files() {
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
        let mut open_files =
            descriptors.filter_map(|descriptor| descriptor.path().read_link().ok());
        let scratch = open_files
            .find(|path| path.parent() == Some(&project.store_directory.join("tmp")))
            .unwrap();

        kill_process(Pid::from_child(&store), signal).unwrap();
        assert_eq!(store.wait().unwrap().signal(), Some(signal.as_raw()));
        eventually("the processes of the test are gone", || processes.iter().all(is_gone));
        if signal == Signal::KILL {
            // A killed process cannot clean up, so the next command that writes to the store does.
            project.store(&["add", "default.nix"]).succeeds();
        } else {
            assert!(lines.any(|line| line.contains("default.nix:5: ")));
            assert!(project.read("result/machines/machine/commands.log").contains("sleep 1000"));
        }
        // The store is shared, so another test's command may still be deleting the directory.
        eventually("the scratch directory is gone", || !scratch.exists());
    }
}

/// Reads `/proc/PID/NAME`. Returns an empty string if the process is gone.
pub(crate) fn proc_file(pid: u32, name: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default()
}

/// Returns a process's state letter and its parent's process ID, from `/proc/PID/stat`.
fn state_and_parent(pid: u32) -> Option<(char, u32)> {
    let stat = proc_file(pid, "stat");
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.chars().next()?, fields.next()?.parse().ok()?))
}

/// Returns whether a process has exited. A zombie counts as exited.
pub(crate) fn is_gone(pid: &u32) -> bool {
    matches!(state_and_parent(*pid), None | Some(('Z', _)))
}

/// Returns the IDs of all processes below `ancestor` in the process tree.
pub(crate) fn descendants(ancestor: u32) -> BTreeSet<u32> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let parent = |pid: &u32| state_and_parent(*pid).map(|(_, parent)| parent);
    pids.filter(|pid| std::iter::successors(parent(pid), parent).any(|above| above == ancestor))
        .collect()
}
