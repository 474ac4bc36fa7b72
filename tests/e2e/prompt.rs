//! Tests of the interactive Python prompt of `store vm`, from which a user controls the machines of
//! a system test. The prompt opens with `-i`, after a failure with `--debug`, and when the test's
//! Nix file (its *spec*) has no test script.

use std::io::Write;
use std::process::Stdio;

use crate::machines::spec;
use crate::support::{Project, Terminal};

#[test]
fn the_prompt_completes_names_and_opens_a_shell_in_a_guest() {
    let project = Project::with_packages();
    spec(&project, "", "print('the script', 'runs')");
    let mut terminal = Terminal::run(project.command(&["vm", "-i"]));
    terminal.expect(">>> ");
    terminal.send("test_script()\r");
    terminal.expect("the script runs");
    terminal.send("machine.succ\t'echo $((6 * 7))')\r");
    terminal.expect("'42\\n'");

    terminal.send("machine.succeed('sleep 1000')\r");
    terminal.expect("machine: succeed sleep");
    terminal.send("\x03");
    terminal.expect("KeyboardInterrupt");

    terminal.send("machine.shell_interact()\r");
    terminal.expect("root@machine:~# ");
    terminal.send("stty size; sh -c 'echo $((1 + 1))nd; exec sleep 1000'\r");
    terminal.expect("24 120\r\n2nd");
    terminal.send("\x03");
    terminal.expect("root@machine:~# ");
    terminal.send("exec seq 9000\r");
    terminal.expect("8999\r\n9000\r\n");
    terminal.expect(">>> ");

    terminal.send("machine.succeed('echo c > /proc/sysrq-trigger')\r");
    terminal.expect("Fatal: machine stopped: its kernel panicked");
    terminal.send("machine.succeed('echo $((2 + 1))rd')\r");
    terminal.expect("'3rd\\n'");
    terminal.send("\x04");
    assert_eq!(terminal.status(), Some(0));
    // An interactive session is not cached as a pass.
    assert_eq!(
        project.store(&["vm", "--dry-run"]).succeeds().stdout.matches("would test").count(),
        1
    );
}

#[test]
fn debug_opens_the_prompt_at_the_failure_with_its_local_variables() {
    let project = Project::with_packages();
    spec(
        &project,
        "",
        "def check(word):\n  machine.succeed(f'echo {word} > /tmp/x; false')\ncheck('kept')",
    );
    let mut terminal = Terminal::run(project.command(&["vm", "--debug"]));
    terminal.expect("failed with status 1");
    terminal.expect(">>> ");
    terminal.send("word + machine.succeed('cat /tmp/x')\r");
    terminal.expect("'keptkept\\n'");
    terminal.send("exit()\r");
    terminal.expect("default.nix:6: ");
    assert_eq!(terminal.status(), Some(1));
}

#[test]
fn a_spec_without_a_script_reads_python_from_a_pipe() {
    let project = Project::with_packages();
    project.write("default.nix", "{ nodes.machine.systemd.enable = false; }");
    let mut store =
        project.command(&["vm"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    store
        .stdin
        .take()
        .unwrap()
        .write_all(b"print(machine.booted, machine.succeed('hostname'))\n")
        .unwrap();
    let output = store.wait_with_output().unwrap();
    assert!(output.status.success() && output.stdout.starts_with(b"True machine\n"), "{output:?}");
}
