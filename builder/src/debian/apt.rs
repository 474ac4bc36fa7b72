//! Runs the host's apt without privilege, on state of our own.
//!
//! The host's configuration still gives it proxies and credentials. Its sources, keys, preferences,
//! hooks and installed packages are kept out.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use bstr::ByteSlice;
use rustix::process::{Signal, set_parent_process_death_signal};
use store_core::{Context, Error, Result, Scratch, Store, files};

use super::control::Controls;
use super::lock::Names;
use super::mirrors::Mirror;
use super::package::Package;
use super::{RELEASE, listing};

const CONFIGURATION: &str = r#"
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Update::Post-Invoke-Stats;
#clear APT::Install::Pre-Invoke;
#clear APT::Install::Post-Invoke-Success;
#clear AptCli::Hooks;
#clear APT::Architectures;
#clear APT::Default-Release;
APT::Architecture "amd64";
APT::Architectures { "amd64"; };
APT::Install-Recommends "false";
APT::Install-Suggests "false";
APT::Get::AllowUnauthenticated "false";
APT::Update::Error-Mode "any";
Acquire::AllowInsecureRepositories "false";
Acquire::AllowReleaseInfoChange "true";
Acquire::GzipIndexes "false";
Acquire::Languages "none";
Dir::Cache::pkgcache "pkgcache.bin";
Dir::Cache::srcpkgcache "";
Debug::NoLocking "true";
"#;

/// An apt whose package lists are in one folder.
pub(crate) struct Apt {
    state: PathBuf,
    scratch: Scratch,
}

impl Apt {
    pub(crate) fn new(store: &Store, state: &Path) -> Result<Self> {
        let apt = Self { state: state.to_owned(), scratch: store.scratch()? };
        let folders = [state.join("lists/partial"), state.join("archives/partial")];
        let private = ["empty", "keys"].map(|name| apt.scratch.join(name));
        folders.iter().chain(&private).try_for_each(|folder| files::create_folder(folder))?;
        // apt keeps its binary cache only while this file stays the same.
        if !state.join("status").exists() {
            files::write_atomically(&state.join("status"), b"")?;
        }
        apt.write("apt.conf", CONFIGURATION)?;
        Ok(apt)
    }

    pub(crate) fn use_mirrors(&self, mirrors: &[&Mirror], for_sources: bool) -> Result<()> {
        let kind = if for_sources { "deb-src [target=Sources]" } else { "deb [target=Packages]" };
        let lines = mirrors.iter().map(|mirror| {
            let suffix = if mirror.security { "-security" } else { "" };
            format!("{kind} {} {RELEASE}{suffix} main\n", mirror.url)
        });
        self.use_sources(&lines.collect::<String>())
    }

    pub(crate) fn use_sources(&self, lines: &str) -> Result<()> {
        let sources = [self.write("sources.list", lines)?, self.scratch.join("empty")];
        // apt spends seconds on a new binary cache if either is newer than that.
        sources.iter().try_for_each(|path| files::set_store_time(path))
    }

    /// Downloads the package lists, and checks them against the keyring.
    pub(crate) fn update(&self, keyring: &[u8]) -> Result<()> {
        let armoured = keyring.contains_str("-----BEGIN PGP");
        match armoured {
            // apt takes it only as a Unix editor would have saved it.
            true => self
                .write("keys/debian.asc", keyring.replace("\r\n", "\n").replace("\u{feff}", ""))?,
            false => self.write("keys/debian.gpg", keyring)?,
        };
        run(self.command("apt-get").args(["-o", "pkgCacheFile::Generate=false", "update"]))
            .map(drop)
    }

    /// The stanza of each package's latest version.
    pub(crate) fn available(&self) -> Result<String> {
        run(self.command("apt-cache").arg("dumpavail"))
    }

    /// A [`listing`] of versions, and one of source packages.
    pub(crate) fn listings(&self) -> Result<[String; 2]> {
        let available = self.available()?;
        let (mut versions, mut sources) = (BTreeMap::new(), BTreeMap::new());
        for stanza in available.split("\n\n") {
            let field = |name| stanza.lines().find_map(|line| line.strip_prefix(name));
            let Some((name, version)) = field("Package: ").zip(field("Version: ")) else {
                continue;
            };
            versions.insert(name, version);
            sources.insert(
                name,
                field("Source: ").and_then(|it| it.split(' ').next()).unwrap_or(name),
            );
        }
        Ok([versions, sources].map(|it| listing::write(&it)))
    }

    /// The stanza of each version of a source package.
    pub(crate) fn sources(&self, name: &str) -> Result<String> {
        run(self.command("apt-cache").args(["showsrc", "--only-source", "--", name]))
    }

    /// What apt would install on an empty system for `wanted`, or for the essential packages if
    /// that is empty, given that those in `pinned` must have these versions. The user's own
    /// packages in `local` are installed too, in place of Debian's, and are left out of the answer.
    pub(crate) fn choose(
        &self,
        wanted: &Names,
        local: &Controls,
        pinned: &BTreeMap<String, Package>,
    ) -> Result<BTreeMap<String, Package>> {
        let kept = pinned.iter().filter(|(name, _)| !local.contains_key(*name));
        let stanzas = (kept.map(|(name, package)| package.stanza(name)))
            .chain(local.iter().map(|(name, control)| control.stanza(name)));
        // Any version from the lock beats the mirror's. A pin for each package would take seconds.
        self.write("preferences", "Package: *\nPin: release c=main\nPin-Priority: 100\n")?;
        let mut command = self.command("apt-get");
        command.arg("--with-source").arg(self.write("Packages", stanzas.collect::<String>())?);
        // Otherwise a name with a dot or a plus that matches nothing is taken for a pattern.
        command.args(["-o", "APT::Cmd::Pattern-Only=true"]);
        // `--simulate` takes three times as long: it checks all of Debian after each step.
        command.args(["--print-uris", "--yes", "install", "--"]);
        command.args(wanted).args(["?essential", "apt"].iter().filter(|_| wanted.is_empty()));
        command.args(local.keys());
        let plan = run(&mut command).map_err(|error| {
            Error::input(format!("apt cannot install these packages together: {}", error.message))
                .hint(if local.is_empty() {
                    "if the pinned versions are too old for a new package, `store lock --update`"
                } else {
                    "give localDeb the packages that Debian 13 lacks too; if the pinned versions \
                     are too old, `store lock --update`"
                })
        })?;

        let (mut chosen, mut new) = (BTreeMap::new(), Vec::new());
        // Each line is 'URL' NAME_VERSION_ARCHITECTURE.deb SIZE HASH.
        let files = plan.lines().filter_map(|line| line.strip_prefix('\'')?.rsplit_once("' "));
        let files: Vec<_> = files.map(|(_, rest)| rest.replace("%3a", ":")).collect();
        for file in &files {
            let mut words = file.split('_');
            let (name, version) = (words.next().unwrap_or(""), words.next().unwrap_or(""));
            match pinned.get(name) {
                _ if local.contains_key(name) => {}
                Some(package) if package.version == version => {
                    chosen.insert(name.to_owned(), package.clone());
                }
                Some(_) => {
                    return Err(Error::input(format!(
                        "{name} {version} is needed, and is not pinned"
                    ))
                    .hint("run `store lock --update`"));
                }
                None => new.push((name, version)),
            }
        }
        chosen.extend(self.describe(&new)?);
        Ok(chosen)
    }

    fn describe(&self, versions: &[(&str, &str)]) -> Result<Vec<(String, Package)>> {
        if versions.is_empty() {
            return Ok(Vec::new());
        }
        let words = versions.iter().map(|(name, version)| format!("{name}={version}"));
        let stanzas = run(self.command("apt-cache").args(["show", "--"]).args(words))?;
        let mut found: BTreeMap<_, _> = Package::parse_all(&stanzas).collect();
        let described = versions.iter().map(|(name, _)| {
            let package = found.remove(name).filter(|package| package.invalid_field().is_none());
            let incomplete = || Error::host(format!("the mirror's index of {name} is incomplete"));
            Ok((name.to_string(), package.ok_or_else(incomplete)?))
        });
        described.collect()
    }

    fn command(&self, program: &str) -> Command {
        let mut command = base_command(program);
        command.arg("-c").arg(self.scratch.join("apt.conf"));
        let paths = [
            ("Dir::State", self.state.clone()),
            ("Dir::State::lists", self.state.join("lists")),
            ("Dir::State::status", self.state.join("status")),
            ("Dir::Cache", self.state.clone()),
            ("Dir::Cache::archives", self.state.join("archives")),
            ("Dir::Log", self.scratch.path().to_owned()),
            ("Dir::Etc::sourcelist", self.scratch.join("sources.list")),
            ("Dir::Etc::sourceparts", self.scratch.join("empty")),
            ("Dir::Etc::preferences", self.scratch.join("preferences")),
            ("Dir::Etc::preferencesparts", self.scratch.join("empty")),
            ("Dir::Etc::trusted", self.scratch.join("none.gpg")),
            ("Dir::Etc::trustedparts", self.scratch.join("keys")),
        ];
        for (option, path) in paths {
            let mut setting = OsString::from(format!("{option}="));
            setting.push(path);
            command.arg("-o").arg(setting);
        }
        command
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.scratch.join(name);
        fs::write(&path, contents).path_context("write", &path).map(|()| path)
    }
}

/// Downloads one file. `None` if the host has no apt.
pub(crate) fn download(url: &str, target: &Path) -> Option<Result<()>> {
    let path = env::var_os("PATH")?;
    let apt_get = env::split_paths(&path).map(|f| f.join("apt-get")).find(|file| file.exists())?;
    let helper = apt_get.canonicalize().ok()?.parent()?.join("../lib/apt/apt-helper");
    let download = || run(base_command(&helper).args(["download-file", url]).arg(target)).map(drop);
    helper.exists().then(download)
}

/// A line of URL, suite and component for each of the host's own sources.
pub(crate) fn host_sources() -> Result<String> {
    let format = "$(REPO_URI) $(RELEASE) $(COMPONENT)";
    let args = ["indextargets", "--no-release-info", "--format", format, "Identifier: Packages"];
    // Without these, it first spends seconds on reading the host's lists.
    let nothing = [
        "State::lists=/nonexistent",
        "State::status=/dev/null",
        "Cache::pkgcache=",
        "Cache::srcpkgcache=",
    ];
    run(base_command("apt-get").args(args).args(nothing.map(|option| format!("-oDir::{option}"))))
}

pub(crate) fn version() -> Result<String> {
    Ok(run(base_command("apt-get").arg("--version"))?.lines().next().unwrap_or("").to_owned())
}

pub(crate) fn read_keyring(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).path_context("read Debian's keyring", path).map_err(|error| {
        error.hint("install debian-archive-keyring, or set STORE_KEYRING to a copy of that keyring")
    })
}

/// Whether a failed update says that no key of the keyring has signed the lists.
pub(crate) fn lacks_key(message: &str) -> bool {
    ["NO_PUBKEY", "not signed", "Missing key"].iter().any(|it| message.contains(it))
}

fn base_command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("LC_ALL", "C").stdin(Stdio::null());
    // For root, apt would download as a user who cannot enter the store.
    command.args(["-o", "APT::Sandbox::User=root", "-o", "Acquire::Retries::Delay::Maximum=1"]);
    // SAFETY: between fork and exec this makes one system call. The thread that it watches waits.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command
}

/// The standard output of a command that succeeds, or the lines in which it says why not.
fn run(command: &mut Command) -> Result<String> {
    let output = match command.output() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Err(Error::host("this host has no apt, which choosing packages needs")
                .hint("run `store lock` on a host that has apt, and copy store.lock here"));
        }
        output => output.context("run apt")?,
    };
    let stdout = String::from_utf8_lossy(&output.stdout);
    if output.status.success() {
        return Ok(stdout.into_owned());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    let summaries = ["E: Some index files", "E: Download Failed", "E: Unable to correct"];
    let errors = stderr.lines().filter(|line| !summaries.iter().any(|s| line.starts_with(s)));
    let errors = errors.filter_map(|line| line.strip_prefix("E: ").or(line.strip_prefix("W: ")));
    let unmet = stdout.lines().skip_while(|line| !line.contains("unmet dependencies")).skip(1);
    let lines: Vec<_> = unmet.chain(errors).map(str::trim).take(10).collect();
    Err(Error::host(if lines.is_empty() {
        format!("apt: {}", output.status)
    } else {
        lines.join("\n  ")
    }))
}
