//! Tests of the calls with which a test script inspects the programs in a running virtual machine.
//!
//! A *watch* reports each time that a program reaches a function or a line, and can suspend the
//! process there. A *probe* evaluates an expression in a suspended process. A script can also list
//! a program's functions.
//!
//! Most assertions are in the Python files in `watches/cases`. The watched programs are in
//! `watches/src`.

use std::fs::File;

use crate::support::{Project, Run};

#[test]
fn c_cpp_and_rust_programs_can_be_watched_suspended_and_probed() {
    let project = Project::with_packages();
    project.shell(concat!("cp -R ", env!("CARGO_MANIFEST_DIR"), "/tests/e2e/machines/watches/. ."));
    project.fetch();
    let report = project.store(&["vm", "--json", "--rerun"]).succeeds().json();

    let watched = report["watches"].as_array().unwrap();
    let exits = watched.iter().find(|watch| watch["place"] == "exit").unwrap();
    assert_eq!((&exits["case"], &exits["machine"]), (&"errors".into(), &"two".into()));
    let programs = exits["programs"].as_array().unwrap();
    assert!(programs.contains(&"/usr/bin/cat".into()), "{programs:?}");
    assert!(!programs.contains(&"/usr/bin/gzip".into()), "{programs:?}");
    assert!(watched.iter().any(|watch| watch["lost"].as_u64() > Some(0)));

    let event = &report["events"][0];
    assert_eq!(
        (&event["place"], &event["values"]),
        (&"push".into(), &"item->name:string=\"1st\"".into())
    );
    let mut steps = report["steps"].as_array().unwrap().iter();
    let sent = steps.find(|step| step["subject"] == "echo 1st >/run/in").unwrap();
    assert!(sent["start"].as_f64() < event["time"].as_f64(), "{sent} {event}");
    let page = project.read("result/index.html");
    assert!(page.contains("class=\"event held\"") && page.contains("item-&#62;name:string="));
}

#[test]
fn a_failing_script_reports_and_resumes_suspended_processes() {
    let project = Project::with_packages();
    let script = r#"held = machine.watch("libc.so.6", "mkdir", suspend=True)
machine.succeed("mkdir /root/made &")
held.wait(timeout=60)
machine.succeed("test -e /root/made")"#;
    super::spec(&project, "", script);
    project
        .write("input", "machine.wait_for_file('/root/made', timeout=60); print('it went on')\n");
    let input = File::open(project.path("input")).unwrap();
    let run = Run::of(project.command(&["vm", "--debug"]).stdin(input))
        .fails(1, &["on machine, a watch holds process", "at mkdir of /usr/lib/"]);
    assert!((run.stdout + &run.stderr).contains("it went on\n"));
}

#[test]
fn a_container_can_list_functions_but_cannot_set_watches() {
    let spec = |script| {
        format!(
            r#"{{ nodes.m = {{ systemd.enable = false; virtualisation.backend = "container"; }}; testScript = "{script}"; }}"#
        )
    };
    let project = Project::with_packages();
    let run = |script| project.store(&["vm", "-E", &spec(script)]);
    run("m.watch('bash', 'main')").fails(2, &["watch()", "no kernel of its own"]);
    run("assert 'fsync' in m.functions('libc.so.6'); machines[0].watch('bash', 'main')")
        .fails(1, &["a container has the host's kernel"]);
}
