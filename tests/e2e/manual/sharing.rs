//! Tests the manual's examples that involve another host: exports, binary caches and remote
//! execution. Every server runs on loopback. `manual.rs` says which code blocks each function
//! receives.

use std::fs;

use super::blocks::{Block, substitute};
use super::checkout::checkout;
use super::output::assert_shows;
use crate::remote::Casd;
use crate::sharing::s3::start_seaweedfs;
use crate::support::{Daemon, GrpcGateway, Project, Run, free_port, nonce};

pub(super) fn a_closure_moves_in_a_file_or_through_ssh(commands: &Block) {
    let [export, import, through_ssh] = commands.lines();
    let project = Project::with_own_base();
    let app = r#"pkgs.writeText "app" "${pkgs.writeText "library" "code"}""#;
    project.store(&["build", app]).succeeds();
    let library = project.read("result");
    let has_library = |host: &Project| host.store(&["verify", &library]).succeeds();

    project.run_bash(export).succeeds();
    let host = Project::empty();
    fs::copy(project.path("app.tar.zst"), host.path("app.tar.zst")).unwrap();
    host.run_bash(import).succeeds();
    assert_eq!(host.read("result"), library);
    has_library(&host);

    let host = Project::empty();
    Run::of(project.bash(through_ssh).env("SSH_HOST_ROOT", &host.store_directory)).succeeds();
    has_library(&host);
}

pub(super) fn the_server_accepts_a_push_with_its_generated_token(serve: &Block, push: &Block) {
    let project = Project::with_own_base().online();
    let port = free_port();
    let built = project.store(&["build", r#"pkgs.writeText "pushed" "text""#]).succeeds().path();
    // The page uses the default port. That port may be taken on this host, so a free one replaces
    // it.
    let default_address = "127.0.0.1:8420";
    let address = format!("127.0.0.1:{port}");
    assert!(project.store(&["serve", "--help"]).succeeds().stdout.contains(default_address));
    let [serve] = serve.lines();
    let mut serve = project.bash(&format!("{serve} --listen {address}"));
    let mut server = Daemon::start(&mut serve, project.path("log"));
    server.wait_until("the server prints its URL", |server| server.output().contains(&address));

    let served = project.home().join(".local/share/store-server/store");
    let served = served.join(built.file_name().unwrap());
    project.store(&["push", &format!("http://{address}"), "result"]).fails(3, &["401"]);
    assert!(!served.exists());
    project.run_bash(&substitute(&push.text, &[(default_address, &address)])).succeeds();
    assert_eq!(fs::read_to_string(served).unwrap(), "text");
}

pub(super) fn the_server_lets_only_write_tokens_write(commands: &Block) {
    let project = Project::empty();
    let port = free_port();
    let address = format!("127.0.0.1:{port}");
    let script =
        substitute(&commands.text, &[("/srv/cache", "~/cache"), ("0.0.0.0:8420", &address)]);
    let _server = Daemon::start(&mut project.bash(&script), project.path("log")).listening(port);

    let tokens = project.read("tokens");
    let token = |right: &str| tokens.lines().find_map(|line| line.strip_prefix(right)).unwrap();
    let request = |token: &str, flags: &str| {
        let curl =
            format!("curl -s -o body -w '%{{http_code}}' -H 'Authorization: Bearer {token}'");
        project.shell(&format!("{curl} {flags} http://{address}/kv/name"))
    };
    assert_eq!(request(token("read "), "-X PUT -d value"), "403");
    assert_shows("20…", &request(token("write "), "-X PUT -d value"));
    assert_eq!(request("wrong", ""), "401");
    assert_eq!(request(token("read "), ""), "200");
    assert_eq!(project.read("body"), "value");
    assert!(project.home().join("cache/store").is_dir() && !project.store_directory.exists());
}

/// Returns a test of one container, so that QEMU and the kernel need not be uploaded. Its script is
/// unique, so no store or cache has a result for it.
fn unique_container_test() -> String {
    format!(
        r#"{{
          nodes.machine = {{ systemd.enable = false; virtualisation.backend = "container"; }};
          testScript = "machine.succeed('echo {}')";
        }}"#,
        nonce()
    )
}

pub(super) fn a_laptop_gets_the_pass_from_a_bucket(commands: &Block) {
    let [in_ci, on_laptop] = commands.lines();
    let ci = Project::with_spec(&unique_container_test()).online();
    let laptop = Project::empty();
    for file in ["default.nix", "store.lock"] {
        laptop.write(file, ci.read(file));
    }
    let (_server, endpoint) = start_seaweedfs(&ci);
    let run = |project: &Project, command: &str, [id, secret]: [&str; 2]| {
        let mut bash = project.bash(&substitute(command, &[("s3://team-cache", "s3://cache")]));
        bash.env("AWS_ENDPOINT_URL", format!("http://{endpoint}"));
        Run::of(bash.env("AWS_ACCESS_KEY_ID", id).env("AWS_SECRET_ACCESS_KEY", secret)).succeeds()
    };

    let key = ci.store(&["key", "--secret-key", "ci.key"]).succeeds().stdout;
    assert_shows("test: passed in …\npushed …", &run(&ci, in_ci, ["writer", "w/secret"]).stdout);
    let on_laptop = substitute(on_laptop, &[("store-1a2b3c4d:…", key.trim())]);
    // The comment on the page's command shows what that command prints.
    let shown = on_laptop.split_once("# ").unwrap().1;
    assert_shows(
        &format!("test: {shown}…"),
        &run(&laptop, &on_laptop, ["reader", "r/secret"]).stdout,
    );
}

pub(super) fn a_test_runs_on_a_cluster_with_tls_and_a_token(commands: &Block) {
    let project = checkout().online();
    // The test has no machines, which makes it quick. `remote.rs` runs a guest on a cluster.
    let tests = format!(r#"{{ small = {{ testScript = "print({})"; }}; }}"#, nonce());
    project.write("examples/default.nix", tests);
    project.make_certificates();
    let cluster = Casd::start(&project, free_port());
    let gateway = GrpcGateway::start(&project.path("server.pem"), "secret", cluster.port);
    let script = substitute(&commands.text, &[("cluster.example", &gateway.address)]);
    let run = |token: &str| {
        let mut bash = project.bash(&script);
        Run::of(bash.env("TOKEN", token).env("SSL_CERT_FILE", project.path("authority.pem")))
    };

    run("wrong").fails(3, &["Unauthenticated"]);
    assert_shows("…: passed in …", &run("secret").succeeds().stdout);
    assert!(gateway.methods().iter().any(|method| method.ends_with("/Execute")));
}
