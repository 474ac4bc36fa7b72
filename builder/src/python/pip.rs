//! Runs Debian's pip, with the Python that builds and guests have, so that it chooses what fits them.
//!
//! It runs outside any sandbox, where it finds the user's `pip.conf`, `.netrc`, proxies and
//! certificates. So it is started by `run_pip.py`, which keeps it from running any package's code.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use serde_json::{Value, json};
use store_core::{Context, Error, Result, Scratch, Store, files};

use super::Requirements;
use crate::tail;

const SCRIPT: &str = include_str!("run_pip.py");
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

/// Gives the metadata of a source archive, given the archive's name and where it lies.
pub(super) type Metadata<'a> = &'a mut dyn FnMut(&str, &Path) -> Result<Value>;

pub(super) struct Pip {
    home: PathBuf,
    bytecode: PathBuf,
    scratch: Scratch,
}

impl Pip {
    pub(super) fn new(store: &Store, tools: &Path) -> Result<Self> {
        let scratch = store.scratch()?;
        let launcher = scratch.join("python3");
        fs::write(&launcher, LAUNCHER).path_context("write", &launcher)?;
        files::set_mode(&launcher, 0o755)?;
        Ok(Self { home: tools.join("usr"), bytecode: store.cache_path("pip-bytecode"), scratch })
    }

    /// The files of all that the requirements lead to. They go with this.
    pub(super) fn resolve(
        &self,
        requirements: &Requirements,
        metadata: Metadata<'_>,
    ) -> Result<Vec<PathBuf>> {
        let text = requirements.file().is_none().then(|| requirements.text());
        self.run(requirements, text, None, metadata)
    }

    /// Gets `file`, which `line` asks for, from where `requirements` have theirs.
    pub(super) fn download(
        &self,
        requirements: &Requirements,
        line: &str,
        file: &str,
    ) -> Result<PathBuf> {
        let text = format!("{}\n{line}\n", requirements.sources());
        let no_metadata =
            &mut |_: &str, _: &Path| Err(Error::failure("a download needs no metadata"));
        let mut found = self.run(requirements, Some(text), Some(file), no_metadata)?;
        found.pop().ok_or_else(|| Error::failure("pip has downloaded nothing"))
    }

    /// Without `text`, pip reads the requirements' own file. Credentials go through a pipe, since
    /// others can read a command line.
    fn run(
        &self,
        requirements: &Requirements,
        text: Option<String>,
        file: Option<&str>,
        metadata: Metadata<'_>,
    ) -> Result<Vec<PathBuf>> {
        let target = self.scratch.join("files");
        files::create_folder(&target)?;
        let mut pip = self.command();
        pip.args(["--prefer-binary", "--no-input", "--no-cache-dir", "--quiet"]);
        pip.args(["--disable-pip-version-check", "--dest"]).arg(&target);
        if let (None, Some(own)) = (&text, requirements.file()) {
            pip.arg("--requirement").arg(own);
        }
        pip.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = pip.current_dir(requirements.folder()).spawn().context("run pip")?;
        let (mut stderr, mut said) = (child.stderr.take().expect("it is piped"), Vec::new());
        let answered = std::thread::scope(|scope| {
            scope.spawn(|| stderr.read_to_end(&mut said));
            answer(&mut child, json!({ "requirements": text, "file": file }), metadata)
        });
        let status = child.wait().context("run pip")?;
        answered?;
        if !status.success() {
            return Err(Error::input(format!("pip has failed:{}", tail(&said))));
        }
        fs::read_dir(&target)
            .and_then(|all| all.map(|entry| Ok(entry?.path())).collect())
            .path_context("read", &target)
    }

    fn command(&self) -> Command {
        // To execute a file that another thread's child may still have open for writing would fail.
        let mut pip = Command::new("/bin/sh");
        pip.arg(self.scratch.join("python3")).args(["-s", "-P", "-c", SCRIPT]);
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
        pip
    }
}

/// Sends the script its request, and then answers its questions until it ends.
fn answer(script: &mut Child, request: Value, metadata: Metadata<'_>) -> Result<()> {
    let mut input = script.stdin.take().expect("it is piped");
    let questions = BufReader::new(script.stdout.take().expect("it is piped"));
    // If the script reads no more, it says why on its standard error.
    let _ = writeln!(input, "{request}");
    for question in questions.lines() {
        let (name, archive): (String, PathBuf) =
            serde_json::from_str(&question.context("hear from pip")?).context("understand pip")?;
        let _ = writeln!(input, "{}", metadata(&name, &archive)?);
    }
    Ok(())
}
