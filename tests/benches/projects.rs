//! Times `store build` after an edit to a project's own code, beside the warm rebuild of the ecosystem's own tool.
//!
//! Both sides use Debian's toolchain, except that uv comes from PyPI. The dependencies come from the registries that this
//! host's own tools use, so Cargo and npm have to be installed. The Go project has no dependencies besides the standard
//! library. An argument selects the projects whose names contain it.

mod support;

use std::fs;
use std::process::Command;
use std::time::Duration;

use crate::support::{
    Samples, bench_directory, install_peers, is_selected, nonce, print_figure, store, time,
};

const ROUNDS: usize = 5;

/// A small project, and how its own tool builds it.
struct Workload {
    name: &'static str,
    /// The Nix expression that builds the directory `./.`.
    package: &'static str,
    /// The files of the project. An edit replaces the word EDIT in the first of them.
    files: &'static [(&'static str, &'static str)],
    /// Runs on the host, to create the lock file and to download the dependencies into the directory `peer`.
    download: &'static str,
    /// The Debian packages that `rebuild` needs. It runs in the sandbox of `store run`, in a copy of `peer`.
    packages: &'static str,
    rebuild: &'static str,
}

const WORKLOADS: [Workload; 4] = [
    Workload {
        name: "cargo",
        package: r#"pkgs.rustPlatform.buildRustPackage { name = "app"; src = ./.; }"#,
        files: &[
            ("src/main.rs", r#"fn main() { println!("{}", serde_json::json!([regex::Regex::new("EDIT").is_ok()])) }"#),
            (
                "Cargo.toml",
                "package = { name = 'app', edition = '2024', rust-version = '1.85' }\n\
                 dependencies = { regex = '1', serde_json = '1' }\n[workspace]",
            ),
        ],
        download: "cargo generate-lockfile; cp -r . ../peer; cd ../peer; mkdir .cargo
            cargo vendor --respect-source-config > ../sources.toml; mv ../sources.toml .cargo/config.toml",
        packages: "cargo",
        rebuild: "cargo build --release --offline",
    },
    Workload {
        name: "npm",
        package: r#"pkgs.buildNpmPackage { name = "app"; src = ./.; }"#,
        files: &[
            ("main.ts", r#"import express from "express"; express().get("/EDIT", (_, response) => { response.end() });"#),
            (
                "package.json",
                r#"{ "scripts": { "build": "tsc --esModuleInterop --skipLibCheck --target es2022 --module node16 main.ts" },
                     "dependencies": { "express": "5" }, "devDependencies": { "@types/express": "5", "typescript": "5" } }"#,
            ),
        ],
        download: "npm install --package-lock-only; cp -r . ../peer; cd ../peer; npm ci",
        packages: "npm",
        rebuild: "npm run build",
    },
    Workload {
        name: "go",
        package: r#"pkgs.buildGoModule { name = "app"; src = ./.; }"#,
        files: &[
            ("main.go", "package main\nimport \"net/http\"\nfunc main() { http.ListenAndServe(\"EDIT\", nil) }"),
            ("go.mod", "module app\ngo 1.24"),
        ],
        download: "cp -r . ../peer",
        packages: "golang-go gcc libc6-dev",
        rebuild: "go build",
    },
    Workload {
        name: "python",
        package: "pkgs.pythonEnv { project = ./.; }",
        files: &[
            ("app/__init__.py", "import flask\napp = flask.Flask('EDIT')"),
            (
                "pyproject.toml",
                "project = { name = 'app', version = '1', requires-python = '>=3.11', dependencies = ['flask', 'sqlalchemy'] }\n\
                 build-system = { requires = ['hatchling'], build-backend = 'hatchling.build' }",
            ),
        ],
        download: r#"uv lock --system-certs --no-python-downloads; cp -r . ../peer; cd ../peer; cp "$(command -v uv)" .
            pip download --dest wheels --only-binary :all: --python-version 3.13 flask sqlalchemy hatchling"#,
        packages: "python3",
        rebuild: "{ [ -e .venv ] || ./uv venv; } && ./uv pip install --no-index --find-links wheels --reinstall-package app .",
    },
];

fn main() {
    for workload in WORKLOADS.iter().filter(|workload| is_selected(workload.name)) {
        let [ours, theirs] = measure(workload);
        println!("{}\n  store build {ours}\n  its own tool {theirs}", workload.name);
        print_figure("  time, as a ratio to the tool's", ours.median() / theirs.median());
    }
}

fn measure(workload: &Workload) -> [Samples; 2] {
    let top = bench_directory().join("projects").join(workload.name);
    store_core::files::remove(&top).unwrap();
    let directory = top.join("own");
    let write = |name: &str, text: &str| {
        fs::create_dir_all(directory.join(name).parent().unwrap()).unwrap();
        fs::write(directory.join(name), text).unwrap();
    };
    for (name, text) in workload.files {
        write(name, text);
    }
    let path =
        format!("{}/python/bin:{}", install_peers().display(), std::env::var("PATH").unwrap());
    time(
        Command::new("sh")
            .args(["-ec", workload.download])
            .env("PATH", path)
            .current_dir(&directory),
    );

    let (edited_file, text) = workload.files[0];
    let rebuild = || {
        write(edited_file, &text.replace("EDIT", &format!("EDIT{}", nonce())));
        time(
            store(&["build", "--no-link", "-E", workload.package])
                .env("GOPROXY", "off")
                .current_dir(&directory),
        )
    };
    rebuild();
    let ours = (0..ROUNDS).map(|_| rebuild()).collect();

    // The first round is not counted, because it builds the dependencies. The sandbox's own start is not counted either.
    let script = format!(
        r#"for round in {{0..{ROUNDS}}}; do
            sed -i s/EDIT/EDIT$round/ {edited_file}; start=$EPOCHREALTIME; {{ {}; }} >&2; perl -E "say $EPOCHREALTIME - $start"
        done"#,
        workload.rebuild
    );
    let mut peer = store(&["run", "--input", "."]);
    peer.args(workload.packages.split(' ').flat_map(|package| ["-p", package]));
    let output =
        peer.args(["bash", "-ec", &script]).current_dir(top.join("peer")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let times = String::from_utf8(output.stdout).unwrap();
    [
        ours,
        times
            .lines()
            .skip(1)
            .map(|seconds| Duration::from_secs_f64(seconds.parse().unwrap()))
            .collect(),
    ]
}
