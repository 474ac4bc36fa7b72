//! Tests the resource limits of builds, build logs, and the ways to inspect a failed build
//! (`--keep-failed` and `--debug`).

use std::fs;

use crate::support::{Project, Run, Terminal, nonce};
use crate::timing::Gate;

/// Returns an expression for a derivation named `greedy` that runs `script`. Its attribute `n` is a
/// unique number, which prevents cache hits from earlier runs.
fn uncached_build(script: &str) -> String {
    format!("pkgs.runCommand \"greedy\" {{ n = \"{}\"; }} ''{script} ''", nonce())
}

#[test]
fn exceeding_a_limit_stops_the_build_and_names_the_flag() {
    let project = Project::with_packages();
    for (flag, value, script, message) in [
        ("--timeout", "0.5", "while sleep 0.1; do echo; done", "ran for more than 500ms"),
        ("--timeout", "0.5", "exec >&- 2>&-; sleep 100", "ran for more than 500ms"),
        ("--max-silent-time", "0.5", "echo once; sleep 100", "silent for 500ms"),
        ("--max-log-size", "10K", "yes", "printed more than 10 KiB"),
        ("--max-memory", "40M", "perl -e '$a = \"x\" x 80e6; sleep 100'", "more than 40 MiB"),
        (
            "--max-memory",
            "40M",
            "for i in 1 2 3 4; do perl -e '$a .= \"x\" x 1e6 for 1..15; sleep 100' & done; wait",
            "more than 40 MiB",
        ),
        (
            "--max-memory",
            "40M",
            "head -c 60M /dev/zero > /dev/shm/a; sleep 100",
            "more than 40 MiB",
        ),
        ("--max-processes", "30", "perl -e 'fork // sleep 1 while 1'", "more than 30 processes"),
    ] {
        project
            .store(&["build", flag, value, "-E", &uncached_build(script)])
            .fails(1, &[message, flag]);
    }
}

#[test]
fn a_build_within_its_limits_succeeds() {
    let project = Project::with_packages();
    // Eight processes share 20 MB, which must count only once. They pause so that `store` measures them.
    let script = "perl -e '$a .= \"x\" x 1e6 for 1..20; fork for 1..3; sleep 1'; touch $out";
    let limits = ["--max-memory", "80M", "--max-processes", "20", "--timeout", "5m"];
    Run::of(project.command(&["build", "-E", &uncached_build(script)]).args(limits)).succeeds();
}

#[test]
fn a_limit_can_be_set_by_flag_environment_variable_or_settings_file() {
    let project = Project::with_packages();
    let noisy = uncached_build("seq 1000; touch $out");
    project.write("../.config/store/config.toml", "[limits]\nmax-log-size = \"1K\"\ntimeout = 600");
    project.store(&["build", "-E", &noisy]).fails(1, &["more than 1 KiB"]);
    let build_with_variable = |value: &str, flags: &[&str]| {
        Run::of(
            project.command(&["build", "-E", &noisy]).env("STORE_MAX_LOG_SIZE", value).args(flags),
        )
    };
    build_with_variable("2K", &[]).fails(1, &["more than 2 KiB"]);
    assert_eq!(project.store(&["log", "-E", &noisy]).succeeds().stdout.len(), 2048);
    build_with_variable("lots", &[]).fails(2, &["STORE_MAX_LOG_SIZE is 'lots'"]);
    build_with_variable("2K", &["--max-log-size", "0"]).succeeds();
}

#[test]
fn builds_do_not_see_each_other_and_leave_no_process() {
    let project = Project::with_packages();
    // Each build leaves a `sleep` running, whose argument `mark` makes unique. The build then counts the
    // files called `side-*` and the `sleep` processes that it sees, which must be only its own. The
    // pause of a second makes it likely that the other build is running at that time.
    let mark = nonce();
    let expression = format!(
        r#"map (name: pkgs.runCommand name {{ }} ''
             setsid sleep 1{mark} >/dev/null 2>&1 &
             until grep -qa '^sleep.[1]{mark}' /proc/$!/cmdline; do :; done
             touch /tmp/$name /dev/shm/$name $name $out; sleep 1
             (ls /tmp /dev/shm /build /nix/store | grep -c 'side-'; cat /proc/[0-9]*/cmdline | grep -ao 'sleep.[1]{mark}' | wc -l) > $out
           '') [ "side-a" "side-b" ]"#
    );
    project.store(&["build", "-j2", "-E", &expression]).succeeds();
    assert_eq!([project.read("result"), project.read("result-2")], ["4\n1\n"; 2]);
    let commands = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .flat_map(|process| fs::read(process.path().join("cmdline")));
    assert_eq!(
        commands.filter(|command| *command == format!("sleep\01{mark}\0").as_bytes()).count(),
        0
    );
}

#[test]
fn keep_failed_preserves_the_build_directory_and_partial_outputs() {
    let project = Project::with_packages();
    let run = project.store(&[
        "build",
        "-K",
        "-E",
        &uncached_build("echo half > work; echo part > $out; false"),
    ]);
    let run = run.fails(1, &["what greedy left is in "]);
    let kept = std::path::Path::new(run.stderr.rsplit_once(" is in ").unwrap().1.trim_end());
    assert_eq!(fs::read(kept.join("build/work")).unwrap(), b"half\n");
    let outputs = fs::read_dir(kept.join("outputs")).unwrap().flatten();
    assert_eq!(outputs.flat_map(|output| fs::read(output.path())).collect::<Vec<_>>(), [b"part\n"]);
    store_core::files::remove(kept).unwrap();
}

#[test]
fn debug_opens_a_shell_where_the_build_failed() {
    let project = Project::with_packages();
    let gate = Gate::new();
    let expression =
        uncached_build(&format!("echo half > work; echo compiling; {}; false", gate.bash()));
    let mut terminal = Terminal::run(project.command(&["build", "--debug", "-E", &expression]));
    // The progress line shows the build's last output only while the build runs.
    terminal.expect("building greedy: compiling");
    gate.wait_until_reached();
    gate.release();
    terminal.expect("[greedy] /build$ ");
    terminal.send("echo $(cat work) $(id -un) $name; false\n");
    terminal.expect("half nixbld greedy");
    // Ctrl-C must end the running command and leave the shell open.
    terminal.send("sh -c 'echo $((1 + 1))nd; exec sleep 1000'\n");
    terminal.expect("2nd");
    terminal.send("\x03");
    terminal.expect("$ ");
    terminal.send("echo $((6 * 7)); exit\n");
    terminal.expect("42");
    assert_eq!(terminal.status(), Some(1));
}

#[test]
fn logs_stream_on_request_and_are_kept() {
    let project = Project::with_packages();
    let expression = uncached_build(r"printf 'one\ntwo \033[2J\377'; echo $n > $out");
    let run = project.store(&["build", "-L", "-E", &expression]).succeeds();
    assert_eq!(run.stderr, "building greedy\ngreedy> one\ngreedy> two \u{fffd}[2J\u{fffd}\n");
    for subject in ["result", &expression] {
        assert_eq!(
            project.command(&["log", subject]).output().unwrap().stdout,
            b"one\ntwo \x1b[2J\xff"
        );
    }
    project
        .store(&["log", &uncached_build("never")])
        .fails(2, &["there is no log", "not been built"]);
    project
        .store(&["log", "nosuch"])
        .fails(2, &["there is no file, directory or variable 'nosuch'"]);
}

#[test]
fn a_phase_rerun_in_the_debug_shell_stops_at_its_first_failure() {
    let project = Project::with_packages();
    let expression = r#"pkgs.stdenvNoCC.mkDerivation {
      name = "again"; dontUnpack = true; buildPhase = "test -e mended; made=$((6 * 7)); cd /tmp";
    }"#;
    let mut terminal = Terminal::run(project.command(&["build", "--debug", "-E", expression]));
    terminal.expect("/build$ ");
    terminal.send("runPhase buildPhase; echo status $? $made.; touch mended; runPhase buildPhase; echo $made $PWD\n");
    terminal.expect("status 1 .");
    terminal.expect("42 /tmp");
}
