//! Tests specs that take their machines from a Compose file. The machines are containers here, which start
//! faster than guests. `examples/compose` runs on guests.

use std::collections::BTreeSet;

use super::{Registry, make_layout};
use crate::support::{Project, Run, UnpackedPackage, nonce};

const RUN_TEST: [&str; 4] = ["vm", "--backend", "container", "--locked"];

#[test]
fn a_stack_runs_and_its_variables_and_secrets_are_in_the_cache_key() {
    let project = Project::with_packages();
    let _registry =
        Registry::with_official_images(&project, &["postgres:17", "redis:8", "nginx:latest"]);
    let password = format!("secret-{}", nonce());
    project.shell(concat!(
        "cp -R '",
        env!("CARGO_MANIFEST_DIR"),
        "/tests/e2e/images/stack/.' .; git init -q"
    ));
    project
        .write(".gitignore", "*.env\npassword\nresult")
        .write(".env", "POSTGRES_TAG=17\nGUEST=nobody\n");
    project.write("password", &password).write("migrate.env", format!("PGPASSWORD={password}\n"));
    project.fetch();

    let run_with =
        |variable, value| Run::of(project.command(&RUN_TEST).env(variable, value)).succeeds();
    run_with("GUEST", "grace");
    assert_eq!(project.read("result/guests"), "grace\n");
    let log = project.read("result/merged.log");
    for line in
        ["| INSERT 0 1", "database system is ready to accept connections", "\"GET / HTTP/1.1\" 200"]
    {
        assert!(log.contains(line), "no `{line}` in:\n{log}");
    }
    assert!(project.read("result/index.html").contains("default.nix:9"));
    run_with("UNRELATED", "1");
    assert_eq!(project.read("result/guests"), "nobody\n");
    assert!(run_with("UNRELATED", "2").work().is_empty());

    project.write("password", "another");
    project
        .store(&RUN_TEST)
        .fails(1, &["the oneshot job main has failed", "password authentication failed"]);
}

/// The machine is a guest here, so that the test has snapshots.
#[test]
fn no_result_or_snapshot_of_a_stack_with_private_values_is_pushed_by_default() {
    let project = Project::with_packages();
    make_layout(&project, "layout", &["touch file"]);
    project.write(
        "compose.yaml",
        "services: { app: { image: app, command: [/absent], environment: [TOKEN] } }",
    );
    project.write(".env", format!("TOKEN={}", nonce()));
    let spec = r#"{ compose = ./compose.yaml; nodes.app = { image.from = ./layout; jobs.main.autostart = false; };
        testScript = "app.succeed('echo $TOKEN')"; cases.one = "pass"; cases.two = "assert True"; }"#;
    project.write("default.nix", spec).fetch();
    let pushed_names = |flags: &[&str]| {
        let cache = format!("file://{}", project.home().join("cache").display());
        project.store(&[&["push", &cache, "result", "--snapshots"], flags].concat());
        let paths = project.shell("cat ../cache/*.narinfo | grep ^StorePath");
        let names = paths.lines().map(|line| line.split_once('-').unwrap().1.to_owned());
        names
            .filter(|name| {
                name.contains("test") || name.contains("case") || name.contains("snapshot")
            })
            .collect::<BTreeSet<_>>()
    };
    project.store(&["vm"]).succeeds();
    assert_eq!(Vec::from_iter(pushed_names(&[])), ["snapshot-kernel"]);
    project.edit("default.nix", "assert True", "assert False");
    project.store(&["vm"]).fails(1, &["AssertionError"]);
    assert_eq!(Vec::from_iter(pushed_names(&[])), ["snapshot-kernel"]);

    // A mounted file that Git ignores is private too.
    project.edit("compose.yaml", "environment: [TOKEN]", "volumes: ['./.env:/token']");
    project.write(".gitignore", ".env").shell("git init -q");
    project.store(&["vm", "--backend", "container"]).fails(1, &["TOKEN: unbound variable"]);
    assert_eq!(Vec::from_iter(pushed_names(&[])), ["snapshot-kernel"]);
    assert!(pushed_names(&["--ignored"]).len() > 1);
}

#[test]
fn a_service_is_built_only_with_a_builder_that_the_user_has_chosen() {
    let project = Project::with_packages();
    project.write("assembled.nix", include_str!("assembled.nix"));
    let busybox = r#"pkgs.runCommand "busybox" { } "cp ${(import ./assembled.nix { inherit pkgs; }).busybox} $out""#;
    project.with_mirror(&["build", "-E", busybox]);
    project.shell("mkdir api; cp result api/busybox");
    let dockerfile = r#"FROM scratch
        ARG GREETING
        ENV GREETING=$GREETING
        COPY busybox page /
        HEALTHCHECK CMD ["/busybox", "test", "-e", "/copy"]
        CMD ["/busybox", "sh", "-c", "echo $GREETING $(/busybox cat /page); : > /copy; /busybox sleep inf"]"#;
    project.write("api/Dockerfile", dockerfile).write("api/page", "one");
    project.write(
        "compose.yaml",
        "services:\n  api:\n    build: { context: api, args: [GREETING=hello] }\n    image: mine\n  worker: { image: 'mine:latest' }\n",
    );
    assert!(project.store(&["init"]).succeeds().stdout.contains("set STORE_IMAGE_BUILDER"));
    project.store(&RUN_TEST).fails(2, &["compose.yaml:2", "set STORE_IMAGE_BUILDER"]);

    // Buildah keeps its images in the project's home directory, and not in the host's storage.
    let storage = format!(
        "[storage]\ndriver = 'vfs'\ngraphroot = '{0}/images'\nrunroot = '{0}/run'",
        project.home().display()
    );
    project.write("../storage.conf", storage);
    let run = |command: &mut std::process::Command| {
        command.env("CONTAINERS_STORAGE_CONF", project.home().join("storage.conf"));
        Run::of(command.env("STORE_IMAGE_BUILDER", "buildah"))
    };
    let run_test = || run(&mut project.command(&RUN_TEST[..3]));
    // This downloads the packages that every test with an image needs.
    make_layout(&project, "other", &["touch file"]);
    project.with_mirror(&[
        "vm",
        "--backend",
        "container",
        "-E",
        r#"{ nodes.a.image = ./other; testScript = ""; }"#,
    ]);
    run_test().succeeds();
    assert!(project.read("result/machines/api/jobs/main.log").contains(" hello one\n"));
    assert!(run_test().succeeds().work().is_empty());
    project.write("api/page", "two");
    run_test().succeeds();
    assert!(project.read("result/machines/worker/jobs/main.log").contains(" hello two\n"));
    project.write("api/Dockerfile", "FROM scratch\nCOPY absent /");
    run_test().fails(1, &["buildah failed", "absent"]);
}

#[test]
fn a_service_that_has_died_fails_the_test_unless_the_script_knows() {
    let project = Project::with_packages();
    make_layout(&project, "layout", &["touch file"]);
    project.write("compose.yaml", "services: { app: { image: app, command: [/absent] } }");
    let run = |script: &str| {
        let spec = format!(
            r#"{{ compose = ./compose.yaml; nodes.app.image.from = ./layout; testScript = ''
              import contextlib
              app.wait_until_succeeds("sleep 0.1")
              {script}
            ''; }}"#
        );
        project.write("default.nix", spec).fetch();
        project.store(&RUN_TEST)
    };
    run("").fails(
        1,
        &["app: the image's entrypoint has failed with status 127", "cannot start /absent"],
    );
    run("app.shutdown()").fails(1, &["app: the image's entrypoint has failed with status 127"]);
    run("app.stop_job('main')").succeeds();
    run("with contextlib.suppress(Exception): app.wait_for_job('main')").succeeds();
}

/// The three services are in one test, so that their waits overlap.
#[test]
fn a_service_may_recover_from_a_crash_but_not_crash_for_ever() {
    let project = Project::with_packages();
    let busybox =
        UnpackedPackage::new("busybox", "busybox-static").directory.join("usr/bin/busybox");
    make_layout(&project, "layout", &[&format!("cp {} sh", busybox.display())]);
    project.write(
        "compose.yaml",
        "services:
           late: { image: app, restart: always, command: [/sh, -c, 'test -e /up && sleep inf; : > /up; exit 1'] }
           looping: { image: app, restart: always, command: [/sh, -c, 'sleep 0.2; exit 7'] }
           unchecked: { image: app, command: [/sh, -c, 'sleep inf'], healthcheck: { test: [CMD, /absent] } }",
    );
    let spec = r#"{
      compose = ./compose.yaml;
      defaults.image.from = ./layout;
      cases.recovers = ''late.wait_for_file("/up"); late.succeed("sleep 1")'';
      cases.loops = ''looping.succeed("sleep 1")'';
      cases.unchecked = ''unchecked.wait_for_job("main")'';
    }"#;
    project.write("default.nix", spec).fetch();
    let run = project.store(&[&RUN_TEST[..], &["-j", "3"]].concat()).fails(
        1,
        &[
            "looping: the image's entrypoint has crashed",
            "times in a row, and its last status was 7",
            "its ready check cannot run",
        ],
    );
    assert!(run.stderr.contains("late: waiting to see whether"), "{}", run.stderr);
    assert!(!run.stderr.contains("/recovers failed"), "{}", run.stderr);
}

#[test]
fn a_key_that_cannot_be_honoured_is_refused_with_its_line() {
    let project = Project::with_packages();
    project.write("default.nix", "{ compose = ./compose.yaml; testScript = \"\"; }");
    project.write(
        "compose.yaml",
        "services:\n  a: { image: a, volumes: ['data:/a'] }\n  b: { image: b, volumes: ['data:/b'] }\nvolumes: { data: }\n",
    );
    project.store(&["vm"]).fails(2, &["compose.yaml:", "data"]);
}
