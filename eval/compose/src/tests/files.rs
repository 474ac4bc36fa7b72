//! Tests of anchors, override files, `extends` and `include`.

use serde_json::json;

use super::{app, check, check_error};

#[test]
fn anchors_and_merge_keys() {
    let anchors = "x-a: &a {A: a, B: a}\nx-b: &b {B: b, C: b}\nx-user: &user me\n";
    for (keys, field, expected) in [
        ("user: *user", "user", json!("me")),
        ("<<: {user: a}\n    user: !reset null", "user", json!("a")),
        ("environment: *a", "environment", json!({"A": "a", "B": "a"})),
        ("environment: {A: own, <<: *a}", "environment", json!({"A": "own", "B": "a"})),
        ("environment: {<<: [*a, *b]}", "environment", json!({"A": "a", "B": "a", "C": "b"})),
    ] {
        check(&format!("{anchors}{}", app(keys)), field, expected);
    }
    // An error points to the line on which the key is written.
    check_error(&format!("x-a: &a\n  pid: host\n{}", app("<<: *a")), 2, "`pid` is not supported");
}

#[test]
fn yaml_that_only_docker_compose_accepts() {
    for (command, expected) in [
        ("[\n    \"é\",\n    b\n    ]", json!(["é", "b"])),
        ("[a,\nb,\n  'c'\n]", json!(["a", "b", "c"])),
        ("\"a \\\"\n    b\\\"\n c\"", json!(["a", " b", "c"])),
        ("'a ''b\n  c'''", json!(["a", "b c"])),
        (r#"["\'a\\'"]"#, json!([r"'a\'"])),
        ("[é, -, -]", json!(["é", "-", "-"])),
        ("['é']# comment", json!(["é"])),
    ] {
        check(&app(&format!("command: {command}")), "command", expected);
    }
    check(&app("environment: {\n    A: b\n    }"), "environment", json!({"A": "b"}));
    check_error(&app("command: [\n    a\n    ]\n    pid: host"), 7, "`pid` is not supported");
    check_error(&app("command: \"a\n    user: \"b\""), 4, "invalid YAML");
    check_error(&app(r#"command: "\q""#), 4, "invalid YAML");
}

/// Override files and `extends` follow the same rules.
#[test]
fn merging() {
    let port = |target: u16| json!({"target": target, "published": 0});
    for (earlier, later, field, expected) in [
        ("user: a", "user: b", "user", json!("b")),
        ("user: a", "user: null", "user", json!("a")),
        ("user: a", "user: !reset null", "user", json!(null)),
        ("command: [a]", "command: [b]", "command", json!(["b"])),
        ("command: [a]", "command: null", "command", json!(null)),
        ("ports: [1, 2]", "ports: [2, 3]", "ports", json!([port(1), port(2), port(3)])),
        ("ports: [1]", "ports: !override [2]", "ports", json!([port(2)])),
        ("ports: [1]", "ports: !reset []", "ports", json!([])),
        ("environment: [A=1, B=1]", "environment: {B: 2}", "environment", {
            json!({"A": "1", "B": "2"})
        }),
        ("environment: {A: 1}", "environment: [A]", "environment", json!({"A": null})),
        ("environment: {A: 1}", "environment: {A: !reset null}", "environment", json!({})),
        ("build: ., labels: [a=b]", "build: {target: t}, labels: {c: d}", "build/context", {
            json!("DIR")
        }),
        ("healthcheck: {test: [CMD, a]}", "healthcheck: {test: [CMD, b]}", "healthcheck/test", {
            json!(["CMD", "b"])
        }),
        ("healthcheck: {timeout: 1s}", "healthcheck: {test: a}", "healthcheck/timeout", json!(1.0)),
        ("tmpfs: /a", "tmpfs: /b", "mounts/1/target", json!("/b")),
        ("volumes: ['./docker.sock:/s']", "volumes: [/s]", "mounts/0/kind", json!("volume")),
        ("pid: host", "pid: !reset null", "image", json!("app")),
        ("networks: [default]", "networks: {default: {aliases: [a]}}", "networks/default", {
            json!(["a"])
        }),
    ] {
        let earlier = format!("{{image: app, {earlier}}}");
        let base = format!("services: {{app: {earlier}}}");
        let overriding = format!("services: {{app: {{{later}}}}}");
        let extending =
            format!("services: {{app: {{extends: {{file: b, service: app}}, {later}}}}}");
        for fixture in [
            format!("{base}\n==> compose.override.yaml\n{overriding}"),
            format!("{base}\n---\n{overriding}"),
            format!("{extending}\n==> b\n{base}"),
        ] {
            check(&fixture, field, expected.clone());
        }
    }
}

#[test]
fn override_files() {
    let later = "services: {app: {user: b}}";
    let fixture = app(&format!("\n==> docker-compose.override.yml\n{later}"));
    check(&fixture, "user", json!("b"));
    // A list of files is taken as it is.
    check(&format!("{fixture}==> more-files\nempty\n==> empty"), "user", json!(null));
    // The paths in every file are relative to the first file.
    let fixture = app("\n==> more-files\nci/b\n==> ci/b\nservices: {app: {build: .}}");
    check(&fixture, "build/context", json!("DIR"));
    let fixture = app("\n  db: {pid: host}\n==> compose.override.yml\nservices: {db: !reset null}");
    check(&fixture, "image", json!("app"));
    let fixture = app("\n==> compose.override.yml\nservices:\n  app:\n    pid: host");
    check(&fixture, "/error", json!("DIR/compose.override.yml:3: `pid` is not supported"));
}

#[test]
fn extends() {
    let fixture = app("extends: b\n  b: {extends: {service: c}}\n  c: {image: c, user: c}");
    check(&fixture, "user", json!("c"));
    let fixture = app("extends: {file: lib/a.yaml, service: a}\n\
         ==> .env\nNAME=top\n\
         ==> lib/a.yaml\nservices: {a: {extends: b, build: .}, \
                                    b: {extends: {file: deep/c.yaml, service: c}, user: $NAME}}\n\
         ==> lib/deep/c.yaml\nservices: {c: {volumes: ['.:/c'], env_file: vars}}\n\
         ==> lib/deep/vars\nA=1");
    check(&fixture, "build/context", json!("DIR/lib"));
    check(&fixture, "mounts/0/path", json!("DIR/lib/deep"));
    check(&fixture, "environment", json!({"A": "1"}));
    check(&fixture, "user", json!("top"));

    check_error(&app("extends: app"), 4, "the service `app` extends itself");
    check_error(&app("extends: {file: compose.yaml, service: app}"), 4, "the service `app` ext");
    check_error(&app("extends: other"), 4, "cannot extend the unknown service `other`");
    check_error(&app("extends: {file: b, service: b}"), 4, "cannot read `b`");
}

#[test]
fn include() {
    let files = "==> .env\nA=top\n==> db/.env\nA=db\nB=db\n==> vars\nB=vars\n\
                 ==> db/compose.yaml\nservices: {db: {image: $A-$B, build: .}}\n\
                 ==> more.yaml\nservices: {db: {user: more}}";
    for (item, field, expected) in [
        ("db/compose.yaml", "image", "top-db"),
        ("db/compose.yaml", "build/context", "DIR/db"),
        ("{path: db/compose.yaml, env_file: vars}", "image", "top-vars"),
        ("{path: db/compose.yaml, project_directory: .}", "build/context", "DIR"),
        ("{path: [db/compose.yaml, more.yaml]}", "user", "more"),
    ] {
        let fixture = app(&format!("depends_on: [db]\ninclude: [{item}]\n{files}"));
        check(&fixture, &format!("/services/db/{field}"), json!(expected));
    }
    check_error("include: [compose.yaml]", 1, "`compose.yaml` includes itself");
    check_error("include: ['oci://example.invalid/a']", 1, "cannot load the remote file");
}
