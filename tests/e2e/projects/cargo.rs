//! Tests `pkgs.rustPlatform.buildRustPackage`.

use std::path::Path;

use super::{assert_only_built, commit_repository, project_with, run_program, sha256, store};
use crate::support::Run;

/// Compiles a C file, as a crate with a native library does.
const BUILD_SCRIPT: &str = r#"fn main() {
    let script = "echo 'int answer(void) { return 42; }' | cc -c -xc -o $OUT_DIR/a.o - && ar rcs $OUT_DIR/libanswer.a $OUT_DIR/a.o";
    assert!(std::process::Command::new("sh").args(["-c", script]).status().unwrap().success());
    assert!(!std::path::Path::new("/build/.cargo/credentials.toml").exists());
    println!("cargo:rustc-link-lib=static=answer\ncargo:rustc-link-search={}", std::env::var("OUT_DIR").unwrap());
}"#;

fn manifest(name: &str, rest: &str) -> String {
    format!("[package]\nname = '{name}'\nversion = '1.0.0'\nedition = '2021'\n{rest}")
}

#[test]
fn a_workspace_builds_from_a_private_registry_and_git_and_an_edit_compiles_no_dependency() {
    let (project, registry) =
        project_with(r#"pkgs.rustPlatform.buildRustPackage { name = "api"; src = ./app; }"#);
    let url = &registry.url;
    project
        .write("../native-1.0.0/Cargo.toml", manifest("native", ""))
        .write("../native-1.0.0/build.rs", BUILD_SCRIPT)
        .write("../native-1.0.0/src/lib.rs", r#"extern "C" { pub fn answer() -> i32; }"#)
        .shell("tar -czf ../registry/native.crate -C .. native-1.0.0");
    let checksum = sha256(&project, "../registry/native.crate");
    let entry = serde_json::json!({ "name": "native", "vers": "1.0.0", "deps": [], "features": {}, "cksum": checksum });
    project
        .write("../registry/na/ti/native", entry.to_string())
        .write(
            "../registry/config.json",
            format!(r#"{{ "dl": "{url}/{{crate}}.crate", "auth-required": true }}"#),
        )
        .write(
            "../.cargo/config.toml",
            format!(
                "[registries.team]\nindex = 'sparse+{url}/'\ncredential-provider = 'cargo:token'"
            ),
        )
        .write(
            "../.cargo/credentials.toml",
            format!("[registries.team]\ntoken = '{}'", registry.token),
        )
        .write("../repository/Cargo.toml", manifest("cloned", ""))
        .write("../repository/src/lib.rs", r#"pub const WORD: &str = "git";"#);
    let (repository, _) = commit_repository(&project);
    let dependencies = format!(
        "[dependencies]\nnative = {{ version = '1', registry = 'team' }}\ncloned.git = '{repository}'\nown.path = '../own'"
    );
    project
        .write("app/Cargo.toml", "[workspace]\nresolver = '2'\nmembers = ['crates/*']")
        .write("app/crates/api/Cargo.toml", manifest("api", &dependencies))
        .write("app/crates/api/src/main.rs", r#"fn main() { print!("{} {} {}", unsafe { native::answer() }, cloned::WORD, own::WORD) }"#)
        .write("app/crates/own/Cargo.toml", manifest("own", ""))
        .write("app/crates/own/src/lib.rs", r#"pub const WORD: &str = "first";"#);
    project.store(&["build"]).fails(2, &["it has no Cargo.lock", "cargo generate-lockfile"]);
    let mut cargo = project.program(env!("CARGO"));
    cargo.env("RUSTC", Path::new(env!("CARGO")).with_file_name("rustc"));
    cargo.env("CARGO_HTTP_CAINFO", project.path("authority.pem"));
    Run::of(cargo.args(["generate-lockfile", "--manifest-path", "app/Cargo.toml"])).succeeds();

    assert_eq!(run_program(&project, &["api"]).stdout, "42 git first");
    registry.take_request_count();
    project.edit("app/crates/own/src/lib.rs", "first", "second");
    let run = run_program(&project, &["api"]);
    assert_eq!(run.stdout, "42 git second");
    assert_only_built(&run, "api");
    let log = project.store(&["log", "default.nix"]).succeeds().stdout;
    assert!(
        log.contains("Compiling own")
            && !log.contains("Compiling native")
            && !log.contains("Compiling cloned"),
        "{log}"
    );
    assert_eq!(registry.take_request_count(), 0);
    registry.assert_token_is_not_stored(&project);

    project
        .write("app/.cargo/config.toml", format!("registries.team.token = '{}'", registry.token));
    project.store(&["build"]).fails(2, &["config.toml has a token"]);
    project.shell("rm -r app/.cargo");
    project.write("app/rust-toolchain.toml", "[toolchain]\nchannel = '1.999'");
    Run::of(&mut store(&project, &["build"])).fails(
        1,
        &[
            "rust-toolchain.toml asks for Rust 1.999, but Debian has",
            r#"buildImage = "rust:1.999""#,
        ],
    );
    assert_eq!(registry.take_request_count(), 0);

    project.shell(
        "rm app/rust-toolchain.toml; echo >> ../registry/native.crate; echo >> app/Cargo.toml",
    );
    Run::of(&mut store(&project, &["build"])).fails(1, &["failed to verify the checksum"]);
}
