//! Runs Debian's pip, with the Python that builds and guests have, so that it chooses what fits them.
//!
//! It runs outside any sandbox, where it finds the user's `pip.conf`, `.netrc`, proxies and certificates.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use store_core::{Context, Error, Result, Scratch, Store, files};

use super::Requirements;
use crate::tail;

/// The tree's own loader starts it, and it takes this script for itself when it starts another.
const LAUNCHER: &str = r#"#!/bin/sh
libraries=$PYTHONHOME/lib/x86_64-linux-gnu
exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" --argv0 "$0" "$PYTHONHOME/bin/python3" "$@"
"#;
/// Debian's pip knows only the first.
const AUTHORITIES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

pub(super) struct Pip {
    home: PathBuf,
    bytecode: PathBuf,
    scratch: Scratch,
}

impl Pip {
    pub(super) fn new(store: &Store, tools: &Path) -> Result<Self> {
        let scratch = store.scratch()?;
        let launcher = scratch.join("python3");
        fs::write(&launcher, LAUNCHER).at("write", &launcher)?;
        files::set_mode(&launcher, 0o755)?;
        Ok(Self { home: tools.join("usr"), bytecode: store.cache_path("pip-bytecode"), scratch })
    }

    /// The files of all that the requirements lead to. They go with this.
    pub(super) fn resolve(&self, requirements: &Requirements) -> Result<Vec<PathBuf>> {
        match requirements.file() {
            Some(file) => self.run(requirements, file.as_os_str(), "--prefer-binary", ""),
            None => self.run(
                requirements,
                "/dev/stdin".as_ref(),
                "--prefer-binary",
                &requirements.text(),
            ),
        }
    }

    /// The file of one requirement, from where `requirements` have theirs.
    pub(super) fn download(&self, requirements: &Requirements, line: &str) -> Result<Vec<PathBuf>> {
        self.run(
            requirements,
            "/dev/stdin".as_ref(),
            "--no-deps",
            &format!("{}\n{line}\n", requirements.sources()),
        )
    }

    /// Credentials go through `input`, since others can read a command line.
    fn run(
        &self,
        requirements: &Requirements,
        file: &OsStr,
        flag: &str,
        input: &str,
    ) -> Result<Vec<PathBuf>> {
        let target = self.scratch.join("files");
        files::create_folder(&target)?;
        // To execute a file that another thread's child may still have open for writing would fail.
        let mut pip = Command::new("/bin/sh");
        pip.arg(self.scratch.join("python3")).args(["-s", "-P", "-m", "pip", "download", flag]);
        pip.args([
            "--no-input",
            "--no-cache-dir",
            "--disable-pip-version-check",
            "--quiet",
            "--dest",
        ]);
        pip.arg(&target).arg("--requirement").arg(file).current_dir(requirements.folder());
        for (name, _) in
            env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PYTHON"))
        {
            pip.env_remove(name);
        }
        pip.env("PYTHONHOME", &self.home).env("PYTHONPYCACHEPREFIX", &self.bytecode);
        pip.env("PIP_REQUIRE_VIRTUALENV", "0").env_remove("LD_PRELOAD");
        let authorities = AUTHORITIES.iter().position(|file| Path::new(file).exists());
        if let (Some(at @ 1..), None) = (authorities, env::var_os("REQUESTS_CA_BUNDLE")) {
            pip.env("REQUESTS_CA_BUNDLE", AUTHORITIES[at]);
        }
        let mut child = pip
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .to("run pip")?;
        let stdin = child.stdin.take();
        let output = std::thread::scope(|scope| {
            // If it reads none of this, it says why.
            scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input.as_bytes())));
            child.wait_with_output().to("run pip")
        })?;
        if !output.status.success() {
            return Err(Error::input(format!("pip has failed:{}", tail(&output.stderr))));
        }
        fs::read_dir(&target)
            .and_then(|all| all.map(|entry| Ok(entry?.path())).collect())
            .at("read", &target)
    }
}
