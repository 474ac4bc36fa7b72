//! Tests pulling images from registries, and pinning them in `store.lock`.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{LOGIN, Registry, import, make_layout, root_of};
use crate::support::{Project, Run, Server, assert_store_verifies};

/// Returns the contents of the file `version` in the layer that a successful import has printed.
fn version(run: Run) -> String {
    fs::read_to_string(run.succeeds().path().join("tree/version")).unwrap()
}

#[test]
fn a_reference_stays_pinned_until_the_lock_is_updated() {
    let project = Project::empty();
    let registry = Registry::start(&project, false);
    let mirror = format!("registry-mirror = '{}'", registry.address);
    project
        .write("../.config/store/config.toml", &mirror)
        .write("default.nix", root_of("\"app:1\""));
    make_layout(&project, "old", &["echo base > base", "printf old > version"]);
    make_layout(&project, "new", &["echo base > base", "printf new > version"]);
    registry.push(&project, "oci:old:v1", "library/app:1");

    project.store(&["build", "--locked"]).fails(2, &["the image docker.io/library/app:1"]);
    assert_eq!(
        version(project.store(&["build"]).fails(0, &["downloading layer 2 of app:1"])),
        "old"
    );
    let lock = project.read("store.lock");
    assert!(
        lock.contains("\"docker.io/library/app:1\" = \"sha256:") && !lock.contains("127.0.0.1"),
        "{lock}"
    );

    registry.push(&project, "oci:new:v1", "library/app:1");
    let colleague = Project::empty();
    colleague.write("../.config/store/config.toml", &mirror).write("store.lock", &lock);
    assert_eq!(version(import(&colleague, "\"app:1\"", &["--locked"])), "old");

    let update = project.store(&["lock", "--update"]).succeeds();
    assert!((update.stdout + &update.stderr).contains("image docker.io/library/app:1"));
    let run = project.store(&["build"]);
    assert!(!run.stderr.contains("layer 1 of"), "{}", run.stderr);
    assert_eq!(version(run), "new");
    import(&project, "\"app:2\"", &[]).fails(2, &["has no 2 in library/app"]);

    drop(registry);
    assert_eq!(version(project.store(&["build", "--offline", "--locked"])), "new");
    project.write("default.nix", root_of("./new")).store(&["lock", "--prune"]).succeeds();
    assert!(!project.read("store.lock").contains("app:1"));
}

#[test]
fn credentials_come_from_dockers_settings_and_are_never_stored() {
    let project = Project::empty();
    let registry = Registry::start(&project, true);
    let address = &registry.address;
    make_layout(&project, "layout", &["printf private > version"]);
    for name in ["team/a", "team/b"] {
        registry.push(&project, "oci:layout:v1", name);
    }
    let reference = |name| format!("\"{address}/team/{name}\"");
    import(&project, &reference("a"), &[])
        .fails(2, &["without credentials", &format!("docker login {address}")]);

    let encode = |login| project.shell(&format!("printf {login} | base64")).trim().to_owned();
    let log_in = |login| {
        let settings = serde_json::json!({ "auths": { address: { "auth": encode(login) } } });
        project.write("../.docker/config.json", settings.to_string());
    };
    log_in("ada:wrong");
    import(&project, &reference("a"), &[])
        .fails(2, &["refuses access to team/a with your credentials"]);
    log_in(LOGIN);
    assert_eq!(version(import(&project, &reference("a"), &[])), "private");

    let (user, password) = LOGIN.split_once(':').unwrap();
    let helper = format!(
        "#!/bin/sh\ncat > ../asked; echo '{{\"Username\": \"{user}\", \"Secret\": \"{password}\"}}'"
    );
    project.write("../bin/docker-credential-test", helper).shell("chmod +x ../bin/*");
    project.write("../.docker/config.json", r#"{ "credsStore": "test" }"#);
    let mut build = project.command(&["build", "--no-link", "-E", &root_of(&reference("b"))]);
    assert_eq!(version(Run::of(build.env("PATH", "../bin:/usr/bin"))), "private");
    assert_eq!(project.read("../asked").trim(), address);

    project.shell(&format!("! grep -rF -e {password} -e {} . ../root", encode(LOGIN)));
}

/// The servers here act as Docker Hub does: the registry wants a token even from an anonymous client, and
/// redirects each download to another server.
#[test]
fn a_token_does_not_follow_a_redirect_and_downloads_are_retried_and_verified() {
    let project = Project::empty();
    make_layout(&project, "layout", &["seq 1000 > padding; printf public > version"]);
    let index: serde_json::Value =
        serde_json::from_str(&project.read("layout/index.json")).unwrap();
    let manifest = index["manifests"][0]["digest"]
        .as_str()
        .unwrap()
        .replace("sha256:", "layout/blobs/sha256/");
    let manifest = fs::read(project.path(manifest)).unwrap();

    let blobs = project.path("layout/blobs/sha256");
    let layer_requests = Arc::new(AtomicUsize::new(0));
    let counter = layer_requests.clone();
    let storage = Server::custom(None, move |request| {
        if request.headers.contains_key("authorization") {
            return ("400 Bad Request".into(), Vec::new());
        }
        let mut blob = fs::read(blobs.join(request.path.rsplit(':').next().unwrap())).unwrap();
        if !blob.starts_with(b"{") {
            match counter.fetch_add(1, Ordering::Relaxed) {
                0 => blob[100] ^= 1,
                1 => return ("503 Service Unavailable".into(), Vec::new()),
                _ => {}
            }
        }
        ("200 OK".into(), blob)
    });
    let tokens = Server::new(|path| {
        let is_expected = path == "token?scope=repository%3Aapp%3Apull&service=hub";
        is_expected.then_some(br#"{"token": "t0ken"}"#.into())
    });
    let registry = Server::custom(None, move |request| {
        if request.headers.get("authorization").is_none_or(|value| value != "Bearer t0ken") {
            let challenge = format!(r#"Bearer realm="{}/token",service="hub""#, tokens.url);
            (format!("401 Unauthorized\r\nWWW-Authenticate: {challenge}"), Vec::new())
        } else if request.path.contains("/manifests/") {
            ("200 OK".into(), manifest.clone())
        } else {
            (
                format!("307 Temporary Redirect\r\nLocation: {}/{}", storage.url, request.path),
                Vec::new(),
            )
        }
    });

    let name = format!("{}/app", registry.url.trim_start_matches("http://"));
    import(&project, &format!("\"{name}\""), &[]).fails(1, &["the digest is wrong"]);
    assert_store_verifies(&project.store_directory);
    assert_eq!(version(import(&project, &format!("\"{name}\""), &[])), "public");
    assert_eq!(layer_requests.load(Ordering::Relaxed), 3);
    let forged = format!("\"{name}@sha256:{}\"", "0".repeat(64));
    import(&project, &forged, &[]).fails(1, &["the digest is wrong"]);
}
