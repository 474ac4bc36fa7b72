//! Parses every call of the script's protocol, with the parameters that `driver/python` sends for
//! it.

use serde_json::json;

use super::*;

const MINUTE: Option<Duration> = Some(Duration::from_secs(60));

#[track_caller]
fn check(method: &str, params: Value, expected: ScriptCall) {
    assert_eq!(ScriptCall::parse(method, &params), Ok(expected));
}

#[track_caller]
fn check_session(method: &str, params: Value, expected: SessionCall) {
    check(method, params, ScriptCall::Session(expected));
}

#[track_caller]
fn check_network(method: &str, params: Value, expected: NetworkCall) {
    check(method, params, ScriptCall::Network(expected));
}

/// Parses a call on the machine "m", and returns its action and its subject.
#[track_caller]
fn parse_on_machine(method: &str, mut params: Value) -> (MachineAction, String) {
    params["machine"] = json!("m");
    params["timeout"] = json!(60);
    let Ok(ScriptCall::Machine { target, action, subject }) = ScriptCall::parse(method, &params)
    else {
        panic!("{method} is not a call on a machine");
    };
    assert_eq!(target, MachineTarget { machine: "m".into(), timeout: MINUTE });
    (action, subject)
}

#[track_caller]
fn check_machine(method: &str, params: Value, expected: MachineAction) {
    assert_eq!(parse_on_machine(method, params).0, expected);
}

#[track_caller]
fn check_rejected(method: &str, params: Value, message: &str) {
    assert_eq!(ScriptCall::parse(method, &params), Err(InvalidCall::Rejected(message.into())));
}

#[test]
fn calls_that_move_the_test_on() {
    let next = |obstacle| ScriptCall::Flow(FlowCall::Next { obstacle });
    check("next", json!({}), next(None));
    check("next", json!({ "obstacle": "a thread runs" }), next(Some("a thread runs".into())));

    let finish = |failure| ScriptCall::Flow(FlowCall::Finish { failure });
    check("finish", Value::Null, finish(None));
    check("finish", json!({ "failure": null }), finish(None));
    let exception = || ScriptException {
        message: "why".into(),
        line: None,
        is_lint_error: false,
        lint_position: 0,
        diverged_depth: None,
    };
    check("finish", json!({ "failure": { "message": "why" } }), finish(Some(exception())));
    check(
        "finish",
        json!({ "failure": { "line": 3, "message": "why", "syntax": true, "case": 2 } }),
        finish(Some(ScriptException {
            line: Some(3),
            is_lint_error: true,
            lint_position: 2,
            ..exception()
        })),
    );
    check(
        "finish",
        json!({ "failure": { "message": "why", "diverged": 1 } }),
        finish(Some(ScriptException { diverged_depth: Some(1), ..exception() })),
    );
}

#[test]
fn calls_about_the_session() {
    use SessionCall::*;
    check_session("describe", json!({}), Describe);
    check_session("input", json!({ "call": 4 }), Input { call: json!(4), timeout: None });
    check_session(
        "resize",
        json!({ "call": 4, "rows": 24, "columns": 80 }),
        Resize { call: json!(4), rows: 24, columns: 80, timeout: None },
    );
    check_session("cancel", json!({ "call": "any ID" }), Cancel { call: json!("any ID") });
    check_session(
        "begin",
        json!({ "on": "", "call": "subtest", "subject": "login" }),
        Begin { machine: String::new(), name: "subtest".into(), subject: "login".into() },
    );
    check_session("end", json!({ "step": 5, "failure": null }), End { entry: 5, failure: None });
    check_session(
        "read_picture",
        json!({ "reading": 1, "timeout": 2.5 }),
        ReadPicture { reading: 1, timeout: Some(2.5) },
    );
    check_session("name_fork", json!({ "name": "a" }), NameFork { name: "a".into() });
    check_session("show_consoles", json!({ "shown": true }), ShowConsoles { shown: true });
    check_session(
        "explain",
        json!({ "message": "why" }),
        Explain { failed_line: None, message: "why".into() },
    );
}

#[test]
fn calls_on_the_network() {
    use NetworkCall::*;
    let machines = || vec!["a".to_owned()];
    check_network(
        "start",
        json!({ "machines": ["a"] }),
        Start { machines: machines(), boot_from: None, allow_reboot: false },
    );
    check_network(
        "start",
        json!({ "machines": ["a"], "allow_reboot": true, "boot_from": "/dev/vdb" }),
        Start { machines: machines(), boot_from: Some("/dev/vdb".into()), allow_reboot: true },
    );
    let groups = || vec![machines(), vec!["b".to_owned()]];
    check_network("partition", json!({ "groups": groups() }), Partition { groups: groups() });
    check_network("cut", json!({ "groups": groups() }), Cut { groups: groups() });
    check_network(
        "delay",
        json!({ "groups": groups(), "ms": 20, "jitter_ms": 0.5 }),
        Delay { ms: 20.0, jitter_ms: 0.5, groups: groups() },
    );
    check_network(
        "loss",
        json!({ "groups": groups(), "share": 1 }),
        Loss { share: 1.0, groups: groups() },
    );
    check_network("heal", json!({}), Heal);
    check_network("capture", json!({}), Capture);
    check_network(
        "wait_for_packet",
        json!({ "source": "a", "to": null, "port": 53, "protocol": "udp", "timeout": 60 }),
        WaitForPacket(PacketQuery {
            protocol: Some("udp".into()),
            source: Some("a".into()),
            to: None,
            port: Some(53),
            timeout: MINUTE,
        }),
    );
    let modes = [
        ("any", EventWaitMode::Any),
        ("all", EventWaitMode::All),
        ("ordered", EventWaitMode::Ordered),
    ];
    for (name, mode) in modes {
        check_network(
            "wait_for_events",
            json!({ "watches": [["a", 2]], "mode": name, "timeout": 60 }),
            WaitForEvents { watches: vec![("a".into(), 2)], mode, timeout: MINUTE },
        );
    }
}

#[test]
fn calls_that_run_commands() {
    use MachineAction::*;
    let plain = || CommandParameters { command: "ls".into(), ..CommandParameters::default() };
    let streamed = || CommandParameters { stream: true, ..plain() };
    let params = || json!({ "command": "ls", "stream": true });
    check_machine("spawn", params(), Spawn(streamed()));
    check_machine("succeed", params(), Succeed(streamed()));
    check_machine("fail", params(), Fail(streamed()));
    check_machine("wait_until_succeeds", params(), WaitUntilSucceeds(streamed()));
    check_machine("wait_until_fails", params(), WaitUntilFails(streamed()));
    check_machine(
        "execute",
        json!({ "command": "ls", "stream": true, "may_stop": true, "systemd": true }),
        Execute(CommandParameters { may_stop: true, systemd: true, ..streamed() }),
    );
    check_machine(
        "succeed",
        json!({ "command": "ls", "input": true, "quiet": true }),
        Succeed(CommandParameters { input: true, ..plain() }),
    );
    check_machine(
        "succeed",
        json!({ "command": "ls", "stream": true, "file": true, "quiet": true }),
        Succeed(CommandParameters { file: true, ..streamed() }),
    );
    check_machine(
        "terminal",
        json!({ "command": "bash", "quiet": true, "rows": 24, "columns": 80 }),
        Terminal { command: "bash".into(), rows: 24, columns: 80 },
    );
    check_machine(
        "import_lcov",
        json!({ "path": "/a" }),
        ImportLcov { path: "/a".into(), source: None },
    );
    check_machine(
        "import_junit",
        json!({ "path": "/a.xml" }),
        ImportJunit { path: "/a.xml".into() },
    );
}

#[test]
fn calls_about_services() {
    use MachineAction::*;
    check_machine(
        "wait_for_open_port",
        json!({ "port": 80, "address": "localhost" }),
        WaitForOpenPort { address: Some("localhost".into()), port: PortParameter::Number(80) },
    );
    check_machine(
        "wait_for_closed_port",
        json!({ "port": "80" }),
        WaitForClosedPort { address: None, port: PortParameter::Text("80".into()) },
    );
    check_machine(
        "wait_for_open_unix_socket",
        json!({ "path": "/s", "datagram": true }),
        WaitForOpenUnixSocket { path: "/s".into(), datagram: true },
    );
    check_machine("wait_for_file", json!({ "path": "/" }), WaitForFile { path: "/".into() });
    check_machine(
        "wait_for_unit",
        json!({ "unit": "web", "user": "ada" }),
        WaitForUnit { unit: "web".into(), user: Some("ada".into()) },
    );
    let job = || "web".to_owned();
    check_machine("wait_for_job", json!({ "job": "web" }), WaitForJob { job: job(), user: None });
    check_machine(
        "start_job",
        json!({ "job": "web", "user": null }),
        StartJob { job: job(), user: None },
    );
    check_machine(
        "stop_job",
        json!({ "job": "web", "user": null }),
        StopJob { job: job(), user: None },
    );
    for (given, signal) in [
        (json!("TERM"), SignalParameter::Number(15)),
        (json!("sigkill"), SignalParameter::Number(9)),
        (json!("SYS"), SignalParameter::Number(31)),
        (json!(64), SignalParameter::Number(64)),
        (json!(0), SignalParameter::Unknown("0".into())),
        (json!("nosuch"), SignalParameter::Unknown("\"nosuch\"".into())),
    ] {
        let params = json!({ "job": "web", "signal": given });
        check_machine("kill_job", params, KillJob { job: job(), signal, user: None });
    }
}

#[test]
fn calls_about_power_and_devices() {
    use MachineAction::*;
    for (method, action) in [
        ("power_on", PowerOn),
        ("is_up", IsUp),
        ("shutdown", Shutdown),
        ("reboot", Reboot),
        ("crash", Crash),
        ("wait_for_shutdown", WaitForShutdown),
        ("pause", Pause),
        ("resume", Resume),
        ("block", Block),
        ("unblock", Unblock),
        ("screenshot", Screenshot),
        ("next_event", NextEvent),
    ] {
        check_machine(method, json!({ "quiet": true }), action);
    }
    check_machine("set_clock", json!({ "time": 1.5, "text": "1.5" }), SetClock { time: 1.5 });
    check_machine(
        "send_key",
        json!({ "key": "ret", "delay": 0.01, "quiet": false }),
        SendKey { key: "ret".into(), delay: Some(0.01) },
    );
    check_machine(
        "send_chars",
        json!({ "text": "ab", "delay": null }),
        SendChars { text: "ab".into(), delay: None },
    );
    check_machine("send_console", json!({ "text": "ab" }), SendConsole { text: "ab".into() });
    check_machine("read_console", json!({ "from": 12, "quiet": true }), ReadConsole { from: 12 });
    check_machine(
        "send_monitor_command",
        json!({ "command": "info pci" }),
        SendMonitorCommand { command: "info pci".into() },
    );
    check_machine(
        "forward_port",
        json!({ "host_port": 8080, "port": 80 }),
        ForwardPort { host_port: 8080, port: 80, address: None },
    );
    check_machine(
        "connect",
        json!({ "port": 80, "address": null }),
        Connect { port: 80, address: None },
    );
}

#[test]
fn calls_about_watches() {
    use MachineAction::*;
    let params = || json!({ "binary": "nginx", "pattern": "*" });
    let listing = || ListingParameters { binary: "nginx".into(), pattern: Some("*".into()) };
    check_machine("functions", params(), Functions(listing()));
    check_machine("variables", params(), Variables(listing()));
    check_machine("types", params(), Types(listing()));
    check_machine("lines", params(), Lines(listing()));
    check_machine(
        "watch",
        json!({
            "binary": "nginx", "place": "main", "capture": ["argc"], "condition": null,
            "suspend": "thread", "at_return": true, "once": false,
        }),
        Watch(WatchParameters {
            binary: "nginx".into(),
            place: "main".into(),
            capture: Some(vec!["argc".into()]),
            condition: None,
            suspend: Some(Suspend::Thread),
            at_return: true,
            once: false,
        }),
    );
    check_machine("watch_count", json!({ "watch": 1, "quiet": true }), WatchCount { watch: 1 });
    check_machine("watch_events", json!({ "watch": 1, "quiet": true }), WatchEvents { watch: 1 });
    check_machine("unwatch", json!({ "watch": 1, "place": "main" }), Unwatch { watch: 1 });

    let held = || ProbeParameters { watch: 1, event: 2, expression: None, frame: None };
    check_machine(
        "probe",
        json!({ "watch": 1, "event": 2, "expression": "x", "frame": 3 }),
        Probe(ProbeParameters { expression: Some("x".into()), frame: Some(3), ..held() }),
    );
    check_machine("backtrace", json!({ "watch": 1, "event": 2 }), Backtrace(held()));
    check_machine(
        "force_return",
        json!({ "watch": 1, "event": 2, "expression": null }),
        ForceReturn(held()),
    );
    check_machine(
        "resume_process",
        json!({ "watch": 1, "event": 2, "place": "main" }),
        ResumeProcess { watch: 1, event: 2 },
    );
}

#[test]
fn the_subject_has_the_main_parameters_without_the_default_address() {
    let subject = |method, params| parse_on_machine(method, params).1;
    assert_eq!(subject("wait_for_open_port", json!({ "port": 80, "address": "localhost" })), "80");
    assert_eq!(subject("wait_for_open_port", json!({ "port": 80, "address": "web" })), "80 web");
    assert_eq!(subject("send_chars", json!({ "text": "localhost" })), "localhost");
    assert_eq!(subject("unwatch", json!({ "watch": 1, "place": "main" })), "main");
}

#[test]
fn a_negative_timeout_is_zero_and_a_huge_one_is_no_limit() {
    for (seconds, timeout) in
        [(json!(-1), Some(Duration::ZERO)), (json!(1e300), None), (Value::Null, None)]
    {
        check_session(
            "input",
            json!({ "timeout": seconds }),
            SessionCall::Input { call: Value::Null, timeout },
        );
    }
}

#[test]
fn only_true_sets_a_flag() {
    check_machine(
        "wait_for_open_unix_socket",
        json!({ "path": "/s", "datagram": 1 }),
        MachineAction::WaitForOpenUnixSocket { path: "/s".into(), datagram: false },
    );
}

#[test]
fn an_unknown_or_misplaced_method_is_rejected() {
    let on_machine = || json!({ "machine": "m" });
    check_rejected("nosuch", json!({}), "there is no call 'nosuch' with these parameters");
    check_rejected("nosuch", on_machine(), "there is no call 'nosuch' with these parameters");
    check_rejected("succeed", json!({}), "there is no call 'succeed' with these parameters");
    check_rejected("heal", on_machine(), "there is no call 'heal' with these parameters");
}

#[test]
fn an_error_names_the_wrong_parameter() {
    check_rejected(
        "succeed",
        json!({ "machine": "m" }),
        "succeed has a wrong command: invalid type: null, expected a string",
    );
    check_rejected(
        "pause",
        json!({ "machine": 1 }),
        "pause has a wrong machine: invalid type: integer `1`, expected a string",
    );
    check_rejected(
        "pause",
        json!({ "machine": "m", "timeout": "1" }),
        "pause has a wrong timeout: invalid type: string \"1\", expected f64",
    );
    check_rejected(
        "wait_for_open_port",
        json!({ "machine": "m", "port": 70000 }),
        "wait_for_open_port has a wrong port: invalid value: integer `70000`, expected u16",
    );
    check_rejected(
        "wait_for_events",
        json!({ "watches": [], "mode": "some" }),
        "wait_for_events has a wrong mode: unknown variant `some`, expected one of `any`, `all`, `ordered`",
    );
}

#[test]
fn a_malformed_finish_is_told_apart() {
    let parsed = ScriptCall::parse("finish", &json!({ "failure": {} }));
    assert_eq!(parsed, Err(InvalidCall::MalformedFlow("missing field `message`".into())));
}
