//! Tests of the keys that are refused, and of mistakes in a file.

use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;

use serde_json::json;

use super::{app, check, check_error, load_as_json, write_fixture};

#[test]
fn unsupported_keys() {
    for (key, value) in [
        ("devices", "[/dev/fuse]"),
        ("external_links", "[a]"),
        ("gpus", "all"),
        ("mac_address", "'02:00:00:00:00:01'"),
        ("models", "[a]"),
        ("pid", "host"),
        ("post_start", "[command: a]"),
        ("pre_stop", "[command: a]"),
        ("provider", "{type: a}"),
        ("uts", "host"),
        ("volumes_from", "[a]"),
    ] {
        let fixture = app(&format!("{key}: {value}"));
        check_error(&fixture, 4, &format!("`{key}` is not supported, because"));
        let hint = format!("if the test can do without it, write `{key}: !reset null`");
        check(&fixture, "/hint", json!(hint));
    }
    for (key, value) in [
        ("cgroup", "host"),
        ("ipc", "host"),
        ("network_mode", "host"),
        ("network_mode", "service:db"),
        ("platform", "linux/arm64"),
        ("runtime", "$SECRET"),
        ("use_api_socket", "true"),
    ] {
        let message = format!("the value `{value}` of `{key}` is not supported");
        check_error(&app(&format!("{key}: {value}")), 4, &message);
    }
    for (keys, message) in [
        ("scale: 2", "`scale` must be 0 or 1"),
        ("deploy: {replicas: 2}", "`replicas` must be 0 or 1"),
        ("deploy: {resources: {reservations: {devices: [count: 1]}}}", "`devices` is not"),
        ("networks: {default: {ipv4_address: 10.0.0.2}}", "`ipv4_address` is not"),
        ("build: {ssh: [default]}", "`ssh` is not"),
        ("build: {secrets: [a]}", "`secrets` is not"),
        ("build: {platforms: [linux/arm64]}", "`platforms` is not"),
        ("build: https://example.invalid/a.git", "the build context `https://example.invalid/a"),
        ("build: {additional_contexts: ['a=service:b']}", "another service's image"),
        ("volumes: [{type: image, source: a, target: /a}]", "only mounts of the types"),
        ("volumes: [{type: volume, target: /a, volume: {subpath: b}}]", "only mounts of the types"),
        ("tmpfs: /a:uid=1,mode=700", "a tmpfs with a restrictive `mode`"),
    ] {
        check_error(&app(keys), 4, message);
    }
}

#[test]
fn unsupported_declarations() {
    for (keys, message) in [
        (
            "volumes: ['data:/a']\nvolumes: {data: {external: true}}",
            "the volume `data` is external",
        ),
        ("volumes: ['data:/a']\nvolumes: {data: {driver_opts: {o: bind}}}", "`driver_opts` is not"),
        ("volumes: ['data:/a']\nvolumes: {data: {driver: nfs}}", "the value `nfs` of `driver`"),
        ("networks: [a]\nnetworks: {a: {external: {name: b}}}", "the network `a` is external"),
        ("\nnetworks: {default: {driver: macvlan}}", "the value `macvlan` of `driver`"),
        ("secrets: [a]\nsecrets: {a: {external: true}}", "the secret `a` is external"),
        ("secrets: [a]\nsecrets: {a: {file: missing}}", "the file `missing` does not exist"),
        ("secrets: [a]\nsecrets: {a: {environment: UNSET}}", "the variable `UNSET` is not set"),
        ("configs: [a]\nconfigs: {a: {file: a, content: b}}", "expected exactly one of"),
    ] {
        check_error(&app(keys), 5, message);
    }
}

#[test]
fn host_paths() {
    for (path, reason) in [
        ("./docker.sock", "a test has no Docker daemon"),
        ("./other.sock", "a socket cannot"),
        ("/", "a machine cannot reach the host's"),
        ("/proc", "a machine cannot reach the host's"),
        ("/sys/fs/cgroup", "a machine cannot reach the host's"),
        ("/dev/null", "a machine cannot reach the host's"),
        ("/lib/modules", "a machine cannot reach the host's"),
    ] {
        let fixture = app(&format!("volumes:\n      - /data\n      - {path}:/a:ro"));
        check_error(&fixture, 6, &format!("cannot mount `{path}`: {reason}"));
    }

    let directory = tempfile::tempdir().unwrap();
    let _listener = UnixListener::bind(directory.path().join("agent")).unwrap();
    symlink("/proc", directory.path().join("link")).unwrap();
    for (name, reason) in [("agent", "a socket, a device"), ("link", "the host's kernel")] {
        write_fixture(directory.path(), &app(&format!("volumes: ['./{name}:/a']")));
        let result = load_as_json(directory.path());
        assert!(result["error"].as_str().unwrap().contains(reason), "{result}");
    }
}

#[test]
fn writable_shared_storage() {
    for (first, second, what) in [
        ("data:/a", "data:/b", "volume `data`"),
        ("data:/a:ro", "data:/b", "volume `data`"),
        ("one:/a", "two:/b:ro", "volume `two`"),
        ("./dir:/a", "./dir/:/b:ro", "directory `./dir/`"),
        ("./missing:/a", "./missing:/b", "directory `./missing`"),
    ] {
        let fixture = app(&format!(
            "volumes: ['{first}']\n  db: {{image: db, volumes: ['{second}']}}\n\
             volumes: {{data: , one: {{name: same}}, two: {{name: same}}}}\n==> dir/file"
        ));
        let message = format!(
            "cannot share the writable {what} with the service `app`, which mounts it at \
             DIR/compose.yaml:4"
        );
        check_error(&fixture, 5, &message);
    }
    let fixture = app("volumes: ['data:/a', 'data:/b']\nvolumes: {data: }");
    check_error(&fixture, 4, "cannot share the writable volume `data`");
}

#[test]
fn mistakes_in_a_service() {
    for (keys, message) in [
        ("enviroment: []", "unknown key `enviroment`"),
        ("healthcheck: {intervall: 1s}", "unknown key `intervall`"),
        ("image: again", "the key `image` is already set on line 3"),
        ("user: [a]", "expected a string, but found a list"),
        ("user: !other a", "unknown YAML tag"),
        ("user: a: b", "invalid YAML"),
        ("environment: [A: b]", "expected NAME=VALUE, but found a mapping"),
        ("command: echo \"a", "the command has an unmatched quote"),
        ("restart: $SECRET", "`$SECRET` is not `no`, `always`"),
        ("read_only: maybe", "`maybe` is not `true` or `false`"),
        ("mem_limit: 1x", "`1x` is not a size"),
        ("healthcheck: {start_period: 10}", "`10` is not a duration"),
        ("healthcheck: {test: [curl]}", "`test` must be"),
        ("ports: [65536]", "invalid port"),
        ("ports: ['1-2:1-3']", "invalid port"),
        ("ports: ['$SECRET:80:80']", "invalid port"),
        ("volumes: ['.:$SECRET']", "the target `.:$SECRET` is not an absolute path"),
        ("volumes: [':/a']", "`:/a` is not of the form"),
        ("volumes: ['data:/a']", "the volume `data` is not declared"),
        ("volumes: [{type: bind, source: a, target: /a}]", "cannot mount `a`: it does not exist"),
        ("tmpfs: /a\n    volumes: [/a]", "the mount at DIR/compose.yaml:5 has the same target"),
        ("networks: [$SECRET]", "the network `$SECRET` is not declared"),
        ("network_mode: none\n    networks: [default]", "a service cannot have both"),
        ("hostname: a b", "`a b` is not a host name"),
        ("extra_hosts: [a=b]", "expected a host name and an IP address"),
        ("build: missing", "the build context `missing` is not a directory"),
        ("build: {dockerfile: a, dockerfile_inline: b}", "a build cannot have both"),
        ("depends_on: [$SECRET]", "the dependency `$SECRET` is not a service"),
        ("depends_on: [db]\n  db: {image: db, profiles: [a]}", "no active profile enables"),
        ("depends_on: [app]", "the dependencies form a cycle: app -> app"),
        (
            "depends_on: {db: {condition: service_healthy}}\n  \
             db: {image: db, healthcheck: {disable: true}}",
            "`db` cannot become healthy",
        ),
    ] {
        check_error(&app(keys), 4, message);
    }
    check(&app("enviroment: []"), "/hint", json!("did you mean `environment`?"));
}

#[test]
fn mistakes_in_a_project() {
    for (fixture, line, message) in [
        ("", 1, "the project has no services"),
        ("[a]", 1, "expected a mapping, but found a list"),
        ("\nweb: {image: a}", 2, "unknown key `web`"),
        ("services:\n  a:", 2, "the service `a` has neither `image` nor `build`"),
        ("services:\n  a.b: {image: a}", 2, "the service name `a.b` cannot be"),
        ("services: {a: {image: a, profiles: [a]}}", 1, "no service is enabled"),
        (
            "services:\n  a: {image: a, links: [b]}\n  b: {image: b, depends_on: [a]}",
            3,
            "the dependencies form a cycle: a -> b -> a",
        ),
    ] {
        check_error(fixture, line, message);
    }
}
