//! Tests of the keys of a service that are honoured or that have no effect.

use serde_json::json;

use super::{app, check};

#[test]
fn a_minimal_service_has_defaults() {
    let expected = json!({
        "image": "app", "build": null, "entrypoint": null, "command": null, "environment": {},
        "user": null, "groupAdd": [], "workingDir": null, "hostname": null, "stopSignal": null,
        "stopGracePeriod": null, "restart": "no", "maxRestarts": null, "healthcheck": null,
        "dependsOn": {}, "ports": [], "mounts": [], "networks": {"default": []}, "extraHosts": {},
        "sysctls": {}, "memoryLimit": null, "readOnly": false,
    });
    for harmless in [
        "",
        "labels: [a=b]\n    logging: {driver: none}\n    expose: [80]\n    x-note: 1",
        "cap_add: [NET_ADMIN]\n    cap_drop: [ALL]\n    privileged: true\n    init: true",
        "platform: linux/amd64\n    runtime: runc\n    ipc: private\n    devices: []",
        "network_mode: bridge\n    dns: 10.0.0.1\n    ulimits: {nofile: 10}\n    scale: 1",
        "volumes: ['/etc/localtime:/etc/localtime:ro']\n    ports: [53/udp]",
        "extra_hosts: ['host.docker.internal:host-gateway']\nversion: '3'\nname: demo",
        "deploy: {replicas: 1, resources: {limits: {cpus: '0.5'}}}",
        "tty: true\nnetworks: {default: {internal: true, ipam: {config: [subnet: 10.1.0.0/24]}}}",
        "tty: true\nvolumes: {unused: {external: true}}",
    ] {
        check(&app(harmless), "/services/app", expected.clone());
    }
}

#[test]
fn simple_keys() {
    for (keys, field, expected) in [
        ("user: '1000:1000'", "user", json!("1000:1000")),
        ("group_add: [audio, 12]", "groupAdd", json!(["audio", "12"])),
        ("working_dir: /srv", "workingDir", json!("/srv")),
        ("stop_signal: SIGINT", "stopSignal", json!("SIGINT")),
        ("stop_grace_period: 1m30.5s", "stopGracePeriod", json!(90.5)),
        ("read_only: ${UNSET:-true}", "readOnly", json!(true)),
        ("sysctls: [net.a=1]", "sysctls", json!({"net.a": "1"})),
        ("sysctls: {net.a: 1}", "sysctls", json!({"net.a": "1"})),
        ("mem_limit: 1.5g", "memoryLimit", json!(3 << 29)),
        ("deploy: {resources: {limits: {memory: 50M}}}", "memoryLimit", json!(50 << 20)),
        ("restart: no", "restart", json!("no")),
        ("restart: unless-stopped", "restart", json!("always")),
        ("restart: on-failure:3", "restart", json!("on-failure")),
        ("restart: on-failure:3", "maxRestarts", json!(3)),
        ("deploy: {restart_policy: {condition: any}}", "restart", json!("always")),
        ("deploy: {restart_policy: {condition: any, max_attempts: 2}}", "maxRestarts", json!(2)),
    ] {
        check(&app(keys), field, expected);
    }
}

#[test]
fn commands() {
    for (command, expected) in [
        ("[a, 'b c']", json!(["a", "b c"])),
        ("[\n      a,\n    ]", json!(["a"])),
        ("[]", json!([])),
        ("''", json!([])),
        ("null", json!(null)),
        (r#"sh -c 'a && b' "c \"d\"" e\ f '' g#h"#, {
            json!(["sh", "-c", "a && b", "c \"d\"", "e f", "", "g#h"])
        }),
        ("echo $$(a b) `c d`", json!(["echo", "$(a b)", "`c d`"])),
        (">\n      a\n      b", json!(["a", "b"])),
        (r#"a\nb "c\td" '\n'"#, json!(["a\nb", "c\td", "\\n"])),
        ("a && b", json!(["a"])),
        ("a 2>/dev/null", json!(["a"])),
    ] {
        check(&app(&format!("command: {command}")), "command", expected.clone());
        check(&app(&format!("entrypoint: {command}")), "entrypoint", expected);
    }
    let warning = "DIR/compose.yaml:4: no shell runs this command, so it ends at the first `;`, \
                   `&`, `|`, `<` or `>`, as it does in Docker Compose";
    check(&app("command: a; b"), "/warnings", json!([warning]));
}

#[test]
fn health_checks() {
    for (keys, field, expected) in [
        ("test: curl localhost", "test", json!(["CMD-SHELL", "curl localhost"])),
        ("test: [CMD, a, b], retries: 3, start_period: 1s", "test", json!(["CMD", "a", "b"])),
        ("test: [CMD-SHELL, a, b]", "test", json!(["CMD", "/bin/sh", "-c", "a", "b"])),
        ("test: [CMD, a], disable: true", "test", json!(["NONE"])),
        ("interval: 500ms", "test", json!(null)),
        ("interval: 500ms", "interval", json!(0.5)),
        ("timeout: 1h", "timeout", json!(3600.0)),
        ("timeout: 0s", "timeout", json!(null)),
    ] {
        check(&app(&format!("healthcheck: {{{keys}}}")), &format!("healthcheck/{field}"), expected);
    }
}

#[test]
fn ports() {
    for (items, pairs) in [
        ("80", &[(0, 80)][..]),
        ("'8080:80', '127.0.0.1:8080:80/tcp'", &[(8080, 80)]),
        ("'127.0.0.1::80', '[::1]:81:82'", &[(0, 80), (81, 82)]),
        ("'90-91:80-81', 70-71", &[(90, 80), (91, 81), (0, 70), (0, 71)]),
        ("'90-99:80'", &[(90, 80)]),
        ("{target: 80, published: '81'}, {target: 53, protocol: udp}", &[(81, 80)]),
    ] {
        let ports = pairs.iter().map(|pair| json!({"published": pair.0, "target": pair.1}));
        check(&app(&format!("ports: [{items}]")), "ports", ports.collect());
    }
}

#[test]
fn mounts() {
    let rest = "volumes: {data: {driver: local}}\n==> dir/file\n==> home/file";
    for (keys, mut expected) in [
        ("volumes: ['./dir:/a/../t/']", json!({"kind": "bind", "path": "DIR/dir"})),
        ("volumes: ['${PWD}/dir:/t']", json!({"kind": "bind", "path": "DIR/dir"})),
        ("volumes: ['~/file:/t:z']", json!({"kind": "bind", "path": "DIR/home/file"})),
        ("volumes: [{type: bind, source: ., target: /t}]", json!({"kind": "bind", "path": "DIR"})),
        ("volumes: ['./missing:/t']", json!({"kind": "empty"})),
        ("volumes: ['data:/t:nocopy']", json!({"kind": "empty"})),
        ("volumes: ['data:/t']", json!({"kind": "volume"})),
        ("volumes: [/t]", json!({"kind": "volume"})),
        ("tmpfs: /t", json!({"kind": "tmpfs", "size": null, "mode": null})),
        ("tmpfs: ['/t:size=1k,mode=700']", json!({"kind": "tmpfs", "size": 1024, "mode": 0o700})),
        (
            "volumes: [{type: tmpfs, target: /t, tmpfs: {size: 10, mode: 01777}}]",
            json!({"kind": "tmpfs", "size": 10, "mode": 0o1777}),
        ),
    ] {
        expected["target"] = json!("/t");
        expected["readOnly"] = json!(false);
        check(&app(&format!("{keys}\n{rest}")), "mounts", json!([expected]));
    }
    check(&app("volumes: ['.:/t:z,ro']"), "mounts/0/readOnly", json!(true));
    check(&app("volumes: [/t/inner, /t]"), "mounts/0/target", json!("/t"));
    check(&app("shm_size: 1m"), "mounts/0/target", json!("/dev/shm"));
}

#[test]
fn harmless_sharing() {
    for (first, second) in [
        ("./dir:/a:ro", "./dir:/b:ro"),
        ("data:/a:ro", "data:/b:ro"),
        ("./dir/file:/a", "./dir/file:/b"),
        (".:/a", "./dir:/b"),
    ] {
        let keys = format!(
            "volumes: ['{first}']\n  db: {{image: db, volumes: ['{second}']}}\n\
             volumes: {{data: }}\n==> dir/file"
        );
        check(&app(&keys), "/services/db/mounts/0/target", json!("/b"));
    }
    check(&app("volumes: ['.:/a', '.:/b']"), "mounts/1/target", json!("/b"));
}

#[test]
fn secrets_and_configs() {
    let rest = "secrets: {key: {file: ./key}, token: {environment: SECRET}}\n\
                configs: {conf: {content: 'a=${SPEC}'}}\n==> key";
    let expected = json!({
        "kind": "file", "target": "/run/secrets/key", "readOnly": true, "path": "DIR/key",
        "text": null, "mode": null, "uid": null, "gid": null, "isSecret": true,
    });
    for (keys, pointer, expected) in [
        ("secrets: [key]", "mounts/0", expected),
        ("secrets: [key]", "/hasPrivateValues", json!(true)),
        ("secrets: [token]", "mounts/0/text", json!("hunter2")),
        ("secrets: [{source: key, target: b}]", "mounts/0/target", json!("/run/secrets/b")),
        ("secrets: [{source: key, target: /b}]", "mounts/0/target", json!("/b")),
        ("secrets: [{source: key, mode: 0440}]", "mounts/0/mode", json!(0o440)),
        ("secrets: [{source: key, mode: '440'}]", "mounts/0/mode", json!(0o440)),
        ("secrets: [{source: key, uid: '7'}]", "mounts/0/uid", json!(7)),
        ("configs: [conf]", "mounts/0/target", json!("/conf")),
        ("configs: [conf]", "mounts/0/text", json!("a=spec")),
        ("configs: [conf]", "/hasPrivateValues", json!(false)),
    ] {
        check(&app(&format!("{keys}\n{rest}")), pointer, expected);
    }
}

#[test]
fn networks() {
    let rest = "networks: {front: {driver: bridge}, back: {name: lan}, same: {name: lan}}";
    for (keys, expected) in [
        ("networks: [front, default]", json!({"default": [], "front": []})),
        ("networks: {front: {aliases: [b, app, a]}, back: }", {
            json!({"front": ["a", "b"], "back": []})
        }),
        ("networks: [same]", json!({"back": []})),
        ("container_name: box\n    hostname: a.test", json!({"default": ["a.test", "box"]})),
        ("network_mode: none", json!({})),
        ("\n  web: {image: web, links: ['app:api']}", json!({"default": ["api"]})),
    ] {
        check(&app(&format!("{keys}\n{rest}")), "networks", expected);
    }
    let expected = json!({"10.0.0.1": ["a", "b"], "::1": ["c"]});
    for hosts in ["['a:10.0.0.1', b=10.0.0.1, 'c:::1']", "{a: 10.0.0.1, b: [10.0.0.1], c: '[::1]'}"]
    {
        check(&app(&format!("extra_hosts: {hosts}")), "extraHosts", expected.clone());
    }
}

#[test]
fn dependencies() {
    let rest =
        "  db: {image: db}\n  off: {image: db, profiles: [p]}\n  zero: {image: db, scale: 0}";
    for (keys, expected) in [
        ("depends_on: [db]", json!({"db": "started"})),
        ("links: [db]", json!({"db": "started"})),
        ("depends_on: {db: {condition: service_healthy}}\n    links: [db]", {
            json!({"db": "healthy"})
        }),
        ("depends_on: {db: {condition: service_completed_successfully}}", {
            json!({"db": "completed"})
        }),
        ("depends_on: {off: {condition: service_started, required: false}}", json!({})),
        ("depends_on: [zero]", json!({})),
    ] {
        check(&app(&format!("{keys}\n{rest}")), "dependsOn", expected);
    }
}

#[test]
fn profiles() {
    let fixture = app("profiles: [a, b]\n  db: {image: db}");
    for selection in ["profiles\nb", "profiles\n*", ".env\nCOMPOSE_PROFILES=c, a"] {
        check(&format!("{fixture}==> {selection}"), "image", json!("app"));
    }
    let warning = "DIR/compose.yaml:1: no service has the profile `c`";
    check(&format!("{fixture}==> profiles\nc"), "/warnings", json!([warning]));
    // A service that is not enabled may use keys that are refused.
    check(&app("\n  debug: {image: debug, profiles: [a], pid: host}"), "image", json!("app"));
}

#[test]
fn builds() {
    let expected = json!({
        "context": "DIR/web", "dockerfile": "DIR/web/Dockerfile", "dockerfileInline": null,
        "args": {}, "target": null, "additionalContexts": {}, "network": null, "noCache": false,
        "pull": false,
    });
    for (build, pointer, expected) in [
        ("web", "", expected),
        ("{target: dev}", "/context", json!("DIR")),
        ("{context: web, dockerfile: ../Other}", "/dockerfile", json!("DIR/Other")),
        ("{dockerfile_inline: FROM a}", "/dockerfile", json!(null)),
        ("{args: [A=1, SPEC, UNSET]}", "/args", json!({"A": "1", "SPEC": "spec"})),
        ("{no_cache: true, platforms: [linux/arm64, linux/amd64]}", "/noCache", json!(true)),
        (
            "{additional_contexts: {a: web, b: 'docker-image://b'}}",
            "/additionalContexts",
            json!({"a": "DIR/web", "b": "docker-image://b"}),
        ),
    ] {
        let fixture = app(&format!("build: {build}\n==> web/Dockerfile"));
        check(&fixture, &format!("build{pointer}"), expected);
    }
}
