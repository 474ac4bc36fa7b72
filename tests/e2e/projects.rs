//! Tests building Cargo, npm, Go and Python projects from their own lock files.
//!
//! Each project's dependencies come from a private registry on the loopback interface, which uses HTTPS
//! and asks for a token, and from a local Git repository. Lock files name those places, so the tests generate them.

mod cargo;
mod go;
mod npm;
mod python;

use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::support::{Project, Run, Server, nonce};

/// A server for the files in the directory `../registry` of a project.
struct PrivateRegistry {
    url: String,
    /// The secret that a request's `Authorization` header has to contain. It is new in each run, so that a
    /// search of the shared store finds only what this run has leaked.
    token: String,
    request_count: Arc<AtomicUsize>,
}

impl PrivateRegistry {
    fn start(project: &Project) -> Self {
        let token = format!("secret{}", nonce());
        let basic = project.shell(&format!("printf ada:{token} | base64")).trim().to_owned();
        let request_count = Arc::new(AtomicUsize::new(0));
        let directory = project.home().join("registry");
        let (secrets, counter) = ([token.clone(), basic], request_count.clone());
        // Debian's pip cannot verify the certificate of a server that it knows only by its address.
        project.make_certificates_for("DNS:localhost");
        project.shell("cat authority.pem /etc/ssl/certs/ca-certificates.crt > ../authorities.pem");
        let server = Server::custom(Some(&project.path("server.pem")), move |request| {
            counter.fetch_add(1, Ordering::Relaxed);
            let given = request.headers.get("authorization");
            if !given.is_some_and(|given| secrets.iter().any(|secret| given.contains(secret))) {
                return (
                    "401 Unauthorized\r\nWWW-Authenticate: Basic realm=\"test\"".into(),
                    Vec::new(),
                );
            }
            let path = directory.join(&request.path);
            match fs::read(path.join("index.html")) {
                Ok(page) => ("200 OK\r\nContent-Type: text/html".into(), page),
                Err(_) => fs::read(path)
                    .map_or(("404 Not Found".into(), Vec::new()), |body| ("200 OK".into(), body)),
            }
        });
        Self { url: server.url.replace("127.0.0.1", "localhost"), token, request_count }
    }

    /// Returns the number of requests since the previous call.
    fn take_request_count(&self) -> usize {
        self.request_count.swap(0, Ordering::Relaxed)
    }

    /// Checks that the token is in no file that has been added to the store since the project was created.
    fn assert_token_is_not_stored(&self, project: &Project) {
        let script = r#"find "$STORE_ROOT" -path "$STORE_ROOT/tmp" -prune -o -type f -cnewer ../registry/created -size -2M \
            -exec grep -lF TOKEN {} + 2>/dev/null || true"#;
        assert_eq!(project.shell(&script.replace("TOKEN", &self.token)), "");
    }
}

/// Creates a project whose `default.nix` has `expression`, and whose registry is empty.
fn project_with(expression: &str) -> (Project, PrivateRegistry) {
    let project = Project::with_packages();
    project
        .write("default.nix", format!("{{ pkgs, ... }}: {expression}"))
        .write("../registry/created", "");
    let registry = PrivateRegistry::start(&project);
    (project, registry)
}

/// Prepares to run `store` with the host's Debian mirror, and with the project's own settings for everything else.
fn store(project: &Project, args: &[&str]) -> Command {
    let mut command = project.command_with_mirror(args);
    command.env("HOME", project.home()).env_remove("CARGO_HOME").env_remove("XDG_CONFIG_HOME");
    command.env("SSL_CERT_FILE", project.home().join("authorities.pem"));
    for name in ["NIX_SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "PIP_CERT", "REQUESTS_CA_BUNDLE"] {
        command.env_remove(name);
    }
    command
}

/// Commits the directory `../repository`, and returns its URL and the commit.
fn commit_repository(project: &Project) -> (String, String) {
    let commit = project.shell(
        "cd ../repository; git init -q; git add .; git commit -qm first; git rev-parse HEAD",
    );
    let path = project.home().join("repository").display().to_string();
    (
        format!("file://{}", path.replace(' ', "%20").replace('é', "%C3%A9")),
        commit.trim().to_owned(),
    )
}

fn sha256(project: &Project, file: &str) -> String {
    project.shell(&format!("sha256sum < {file}"))[..64].to_owned()
}

/// Runs a program of the package in `default.nix`, and returns the output and the builds that were needed.
fn run_program(project: &Project, program: &[&str]) -> Run {
    Run::of(&mut store(project, &[&["run", "-p", "default.nix", "--"], program].concat()))
        .succeeds()
}

/// Checks that only the package `name` itself was built, and no dependency.
#[track_caller]
fn assert_only_built(run: &Run, name: &str) {
    assert_eq!(run.work(), [&format!("building {name}"), "building environment"], "{}", run.stderr);
}

/// Returns the numbers of the lines of `source` that have not run, according to a tracefile of the coverage report.
fn missed_lines(project: &Project, tracefile: &str, source: &str) -> String {
    let text = project.read(&format!("result/coverage/{tracefile}"));
    let (_, record) =
        text.split_once(&format!("SF:{source}\n")).unwrap_or_else(|| panic!("{text}"));
    let lines = record.lines().take_while(|line| *line != "end_of_record");
    lines
        .filter_map(|line| line.strip_prefix("DA:")?.strip_suffix(",0"))
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn a_build_that_tries_the_network_is_told_what_to_use() {
    let build = r#"pkgs.runCommand "fetching" { nativeBuildInputs = [ pkgs.curl ]; } "curl -sS http://registry.invalid/""#;
    Project::with_packages()
        .store(&["build", "-E", build])
        .fails(1, &["builds have no network", "pkgs.fetchurl", "whole log"]);
}

#[test]
fn a_lock_file_of_another_tool_is_named_with_the_line_of_the_package() {
    let project = Project::with_packages();
    project.write("web/package.json", "{}").write("web/yarn.lock", "");
    project.write(
        "default.nix",
        "{ pkgs, ... }:\npkgs.buildNpmPackage { name = \"web\"; src = ./web; }",
    );
    project
        .store(&["build"])
        .fails(2, &["default.nix:2: web: it has yarn.lock", "lock files of Yarn"]);
    project.store(&["init", "web"]).fails(0, &["does not use the project here", "yarn.lock"]);
}
