//! Runs Debian's pip on the host, to resolve requirements and to download files.
//!
//! pip runs with the same Python as builds and test machines, so it chooses files that work there. It runs
//! outside any sandbox, where it finds the user's `pip.conf`, `.netrc`, proxies and certificates. Because
//! there is no sandbox, pip is started through `run_pip.py`, which keeps it from running any package's
//! code.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use serde::Serialize;
use serde_json::Value;
use store_builder::log_tail;
use store_core::{Context, Error, Result, ScratchDirectory, Store, files};

use super::requirements::Requirements;

const SCRIPT: &str = include_str!("run_pip.py");
/// Starts Debian's Python with Debian's dynamic loader and libraries, instead of the host's. `--argv0`
/// makes Python take this launcher for its own executable, so that its subprocesses start the same way.
const LAUNCHER: &str = r#"#!/bin/sh
libraries=$PYTHONHOME/lib/x86_64-linux-gnu
exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" --argv0 "$0" "$PYTHONHOME/bin/python3" "$@"
"#;
/// The only place where Debian's pip looks for certificate authorities by itself.
const DEBIAN_CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Where other distributions keep their certificate authorities.
const OTHER_CA_BUNDLES: [&str; 2] = ["/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

/// Returns the metadata of a source archive, given the archive's file name and its path on the host.
pub(super) type MetadataCallback<'a> = &'a mut dyn FnMut(&str, &Path) -> Result<Value>;

/// An unpacked pip. The files that it downloads are deleted when this value is dropped.
pub(super) struct Pip {
    /// The value of `PYTHONHOME`.
    python_home: PathBuf,
    /// The directory in which Python caches its compiled modules, since the store is read-only.
    bytecode_cache: PathBuf,
    scratch: ScratchDirectory,
}

/// The first line of `run_pip.py`'s standard input. It goes through a pipe because the requirements may
/// hold credentials, and other users can read a command line.
#[derive(Serialize)]
struct PipRequest<'a> {
    /// The text of the requirements, or `None` if the command line names the user's own file.
    requirements: Option<String>,
    /// The name of the one file to download, or `None` to resolve the requirements.
    file: Option<&'a str>,
}

impl Pip {
    /// `pip_directory` holds the unpacked files of Debian's pip and of all that it depends on.
    pub(super) fn new(store: &Store, pip_directory: &Path) -> Result<Self> {
        let scratch = store.scratch()?;
        let launcher = scratch.join("python3");
        fs::write(&launcher, LAUNCHER).path_context("write", &launcher)?;
        files::set_mode(&launcher, 0o755)?;
        Ok(Self {
            python_home: pip_directory.join("usr"),
            bytecode_cache: store.cache_path("pip-bytecode"),
            scratch,
        })
    }

    /// Resolves `requirements`, downloads all files that they need, and returns the paths of those files.
    pub(super) fn resolve(
        &self,
        requirements: &Requirements,
        metadata: MetadataCallback<'_>,
    ) -> Result<Vec<PathBuf>> {
        let text = if requirements.file().is_some() { None } else { Some(requirements.text()) };
        self.run(requirements, &PipRequest { requirements: text, file: None }, metadata)
    }

    /// Downloads the one file `file_name` for the line `requirement`, from the indexes that
    /// `requirements` name. Returns the path of the downloaded file.
    pub(super) fn download(
        &self,
        requirements: &Requirements,
        requirement: &str,
        file_name: &str,
    ) -> Result<PathBuf> {
        let text = format!("{}\n{requirement}\n", requirements.index_options());
        let request = PipRequest { requirements: Some(text), file: Some(file_name) };
        let no_metadata =
            &mut |_: &str, _: &Path| Err(Error::failure("a download needs no metadata"));
        let mut downloaded = self.run(requirements, &request, no_metadata)?;
        downloaded.pop().ok_or_else(|| Error::failure("pip has downloaded nothing"))
    }

    /// Runs `pip download` through `run_pip.py`, and returns the paths of the downloaded files.
    fn run(
        &self,
        requirements: &Requirements,
        request: &PipRequest<'_>,
        metadata: MetadataCallback<'_>,
    ) -> Result<Vec<PathBuf>> {
        let destination = self.scratch.join("files");
        files::create_directory(&destination)?;
        let mut pip = self.command();
        pip.args(["--prefer-binary", "--no-input", "--no-cache-dir", "--quiet"]);
        pip.args(["--disable-pip-version-check", "--dest"]).arg(&destination);
        if request.requirements.is_none()
            && let Some(file) = requirements.file()
        {
            pip.arg("--requirement").arg(file);
        }
        pip.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = pip.current_dir(requirements.directory()).spawn().context("run pip")?;
        let mut stderr = child.stderr.take().expect("it is piped");
        let mut messages = Vec::new();
        let served = std::thread::scope(|scope| {
            scope.spawn(|| stderr.read_to_end(&mut messages));
            serve_script(&mut child, request, metadata)
        });
        let status = child.wait().context("run pip")?;
        served?;
        if !status.success() {
            return Err(Error::input(format!("pip has failed:{}", log_tail(&messages)))
                .with_kind(store_builder::error_kind_in_log(&messages)));
        }
        fs::read_dir(&destination)
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
            .path_context("read", &destination)
    }

    /// Prepares the command that runs the script, without the settings of the host's own Python.
    fn command(&self) -> Command {
        // The launcher is passed to the shell instead of being executed. Executing it would fail with
        // ETXTBSY if a process that another thread has just forked still had it open for writing.
        let mut pip = Command::new("/bin/sh");
        pip.arg(self.scratch.join("python3")).args(["-s", "-P", "-c", SCRIPT]);
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"PYTHON") {
                pip.env_remove(name);
            }
        }
        pip.env("PYTHONHOME", &self.python_home).env("PYTHONPYCACHEPREFIX", &self.bytecode_cache);
        pip.env("PIP_REQUIRE_VIRTUALENV", "0").env_remove("LD_PRELOAD");
        if env::var_os("REQUESTS_CA_BUNDLE").is_none()
            && !Path::new(DEBIAN_CA_BUNDLE).exists()
            && let Some(bundle) = OTHER_CA_BUNDLES.iter().find(|bundle| Path::new(bundle).exists())
        {
            pip.env("REQUESTS_CA_BUNDLE", bundle);
        }
        pip
    }
}

/// Sends `request` to the script, and then answers its questions about source archives until it exits.
fn serve_script(
    script: &mut Child,
    request: &PipRequest<'_>,
    metadata: MetadataCallback<'_>,
) -> Result<()> {
    let mut stdin = script.stdin.take().expect("it is piped");
    let questions = BufReader::new(script.stdout.take().expect("it is piped"));
    // Failed writes are ignored, because a script that stops reading says why on its standard error.
    let _ = writeln!(stdin, "{}", serde_json::to_string(request).expect("a request is plain data"));
    for question in questions.lines() {
        let (name, archive): (String, PathBuf) =
            serde_json::from_str(&question.context("read from pip")?)
                .context("parse pip's output")?;
        let _ = writeln!(stdin, "{}", metadata(&name, &archive)?);
    }
    Ok(())
}
