//! Runs the host's apt without privileges, to download package lists and to resolve dependencies.
//!
//! apt works on state directories of our own, and never installs anything. apt still takes proxies and
//! credentials from the host's configuration, but not the host's sources, keys, preferences, hooks or
//! installed packages.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use bstr::ByteSlice;
use rustix::process::{Signal, set_parent_process_death_signal};
use store_builder::error_kind_in_log;
use store_core::{Context, Error, ErrorKind, Result, ScratchDirectory, Store, files};

use super::control::LocalPackages;
use super::package::{BinaryPackage, PackageMap, PackageNames};

/// How many lines of apt's messages an error quotes.
const MAX_ERROR_LINES: usize = 10;

/// apt reads these settings after the host's, so they override the host's.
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

/// Runs apt's programs on one private set of package lists.
pub(crate) struct Apt {
    /// The directory with the package lists and apt's binary cache of them.
    state: PathBuf,
    /// The temporary directory with the configuration files for this instance.
    config: ScratchDirectory,
}

impl Apt {
    /// Prepares to run apt on the lists in the directory `state`, which is created if necessary.
    pub(crate) fn new(store: &Store, state: &Path) -> Result<Self> {
        let apt = Self { state: state.to_owned(), config: store.scratch()? };
        for directory in [
            state.join("lists/partial"),
            state.join("archives/partial"),
            apt.config.join("empty"),
            apt.config.join("keys"),
        ] {
            files::create_directory(&directory)?;
        }
        // This is dpkg's list of installed packages. apt rebuilds its binary cache if the file is rewritten.
        if !state.join("status").exists() {
            files::write_atomically(&state.join("status"), b"")?;
        }
        apt.write_config("apt.conf", CONFIGURATION)?;
        Ok(apt)
    }

    /// Sets the repositories to use. `sources_list` has the format of sources.list(5).
    pub(crate) fn set_sources(&self, sources_list: &str) -> Result<()> {
        // apt spends seconds on rebuilding its binary cache if `sources.list`, or the directory that stands
        // in for `sources.list.d`, is newer than that cache. So both get the timestamp of store objects,
        // which is in 1970.
        files::set_store_time(&self.write_config("sources.list", sources_list)?)?;
        files::set_store_time(&self.config.join("empty"))
    }

    /// Downloads the package lists, and verifies their signatures with the keys in `keyring`. If no key
    /// in `keyring` has signed them, the error has the kind [`ErrorKind::Signature`].
    pub(crate) fn update(&self, keyring: &[u8]) -> Result<()> {
        if keyring.contains_str("-----BEGIN PGP") {
            // apt accepts an ASCII-armoured key only with Unix line endings and no byte order mark.
            self.write_config(
                "keys/debian.asc",
                keyring.replace("\r\n", "\n").replace("\u{feff}", ""),
            )?;
        } else {
            self.write_config("keys/debian.gpg", keyring)?;
        }
        let Err(error) =
            run(self.command("apt-get").args(["-o", "pkgCacheFile::Generate=false", "update"]))
        else {
            return Ok(());
        };
        let lacks_key = ["NO_PUBKEY", "not signed", "Missing key"]
            .iter()
            .any(|text| error.message.contains(text));
        Err(if lacks_key { error.with_kind(ErrorKind::Signature) } else { error })
    }

    /// Returns the stanza (the block of "Field: value" lines) of the latest version of each binary package.
    pub(crate) fn available_stanzas(&self) -> Result<String> {
        run(self.command("apt-cache").arg("dumpavail"))
    }

    /// Returns the stanza of each version of the source package `name`.
    pub(crate) fn source_stanzas(&self, name: &str) -> Result<String> {
        run(self.command("apt-cache").args(["showsrc", "--only-source", "--", name]))
    }

    /// Returns what apt would install on an empty system for the packages `names`. If `names` is empty,
    /// it returns the base system: the essential packages and apt.
    ///
    /// `pinned` has the versions that the lock file has fixed, which apt must keep. The user's own packages
    /// in `local` are installed too, in place of Debian's packages of the same names, but are not returned.
    pub(crate) fn choose_packages(
        &self,
        names: &PackageNames,
        local: &LocalPackages,
        pinned: &PackageMap,
    ) -> Result<PackageMap> {
        let downloads = self.print_downloads(names, local, pinned)?;
        // Each download is a line of the form 'URL' NAME_VERSION_ARCHITECTURE.deb SIZE HASH.
        let file_names: Vec<_> = downloads
            .lines()
            .filter_map(|line| line.strip_prefix('\'')?.rsplit_once("' "))
            .map(|(_url, rest)| rest.replace("%3a", ":"))
            .collect();
        let mut chosen = PackageMap::new();
        let mut unpinned = Vec::new();
        for file_name in &file_names {
            let mut parts = file_name.split('_');
            let name = parts.next().unwrap_or("");
            let version = parts.next().unwrap_or("");
            if local.contains_key(name) {
                continue;
            }
            match pinned.get(name) {
                Some(package) if package.version == version => {
                    chosen.insert(name.to_owned(), package.clone());
                }
                Some(_) => {
                    return Err(Error::input(format!(
                        "{name} {version} is needed, and is not pinned"
                    ))
                    .hint("run `store lock --update`"));
                }
                None => unpinned.push((name, version)),
            }
        }
        chosen.extend(self.look_up(&unpinned)?);
        Ok(chosen)
    }

    /// Has apt resolve the dependencies for [`Self::choose_packages`], and print the files to download.
    fn print_downloads(
        &self,
        names: &PackageNames,
        local: &LocalPackages,
        pinned: &PackageMap,
    ) -> Result<String> {
        let mut extra_list = String::new();
        for (name, package) in pinned {
            if !local.contains_key(name) {
                extra_list += &package.stanza(name);
            }
        }
        for (name, control) in local {
            extra_list += &control.stanza(name);
        }
        // Lowering the mirror's priority makes apt prefer any version in the extra list. A separate
        // preference for each pinned package would slow apt down by seconds.
        self.write_config("preferences", "Package: *\nPin: release c=main\nPin-Priority: 100\n")?;
        let mut command = self.command("apt-get");
        command.arg("--with-source").arg(self.write_config("Packages", extra_list)?);
        // Without this, apt treats an unknown name that has a dot or a plus as a regular expression.
        command.args(["-o", "APT::Cmd::Pattern-Only=true"]);
        // `--simulate` would take three times as long, because it checks all of Debian after each step.
        command.args(["--print-uris", "--yes", "install", "--"]);
        if names.is_empty() {
            command.args(["?essential", "apt"]);
        }
        command.args(names).args(local.keys());
        let hint = if local.is_empty() {
            "if the pinned versions are too old for a new package, run `store lock --update`"
        } else {
            "also pass to localDeb any dependency that Debian 13 lacks; if the pinned versions are too old, \
             run `store lock --update`"
        };
        run(&mut command).map_err(|error| {
            Error::input(format!("apt cannot install these packages together: {}", error.message))
                .hint(hint)
                .with_source(error)
        })
    }

    /// Looks up pairs of package name and version in the package lists.
    fn look_up(&self, versions: &[(&str, &str)]) -> Result<PackageMap> {
        let mut packages = PackageMap::new();
        if versions.is_empty() {
            return Ok(packages);
        }
        let arguments = versions.iter().map(|(name, version)| format!("{name}={version}"));
        let stanzas = run(self.command("apt-cache").args(["show", "--"]).args(arguments))?;
        let mut found: BTreeMap<_, _> = BinaryPackage::parse_all(&stanzas).collect();
        for (name, _) in versions {
            let Some(package) =
                found.remove(name).filter(|package| package.invalid_field().is_none())
            else {
                return Err(Error::host(format!("the mirror's index of {name} is incomplete")));
            };
            packages.insert(name.to_string(), package);
        }
        Ok(packages)
    }

    /// Prepares a command for one of apt's programs that uses only this instance's directories.
    fn command(&self, program: &str) -> Command {
        let mut command = base_command(program);
        command.arg("-c").arg(self.config.join("apt.conf"));
        let paths = [
            ("Dir::State", self.state.clone()),
            ("Dir::State::lists", self.state.join("lists")),
            ("Dir::State::status", self.state.join("status")),
            ("Dir::Cache", self.state.clone()),
            ("Dir::Cache::archives", self.state.join("archives")),
            ("Dir::Log", self.config.path().to_owned()),
            ("Dir::Etc::sourcelist", self.config.join("sources.list")),
            ("Dir::Etc::sourceparts", self.config.join("empty")),
            ("Dir::Etc::preferences", self.config.join("preferences")),
            ("Dir::Etc::preferencesparts", self.config.join("empty")),
            ("Dir::Etc::trusted", self.config.join("none.gpg")),
            ("Dir::Etc::trustedparts", self.config.join("keys")),
        ];
        for (option, path) in paths {
            let mut setting = OsString::from(format!("{option}="));
            setting.push(path);
            command.arg("-o").arg(setting);
        }
        command
    }

    /// Writes a file to the configuration directory, and returns its path.
    fn write_config(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.config.join(name);
        fs::write(&path, contents).path_context("write", &path)?;
        Ok(path)
    }
}

/// Whether an error of [`Apt::update`] is about any problem with a signature, not only a missing key.
pub(crate) fn is_signature_error(error: &Error) -> bool {
    error.kind == ErrorKind::Signature || error.message.contains("signature")
}

/// Returns the path of `apt-helper`, apt's program for downloading one file, if the host has it.
pub(crate) fn find_helper() -> Option<PathBuf> {
    let search_path = env::var_os("PATH")?;
    let apt_get = env::split_paths(&search_path)
        .map(|directory| directory.join("apt-get"))
        .find(|file| file.exists())?;
    let helper = apt_get.canonicalize().ok()?.parent()?.join("../lib/apt/apt-helper");
    helper.exists().then_some(helper)
}

/// Downloads one file with the program from [`find_helper`], which uses the host's proxies and credentials
/// for apt. If the server lacks the file, the error has the kind [`ErrorKind::NotFound`].
pub(crate) fn download(helper: &Path, url: &str, target: &Path) -> Result<()> {
    match run(base_command(helper).args(["download-file", url]).arg(target)) {
        Ok(_) => Ok(()),
        Err(error) if reports_missing_file(&error.message) => {
            Err(error.with_kind(ErrorKind::NotFound))
        }
        Err(error) => Err(error),
    }
}

fn reports_missing_file(apt_message: &str) -> bool {
    apt_message.split_whitespace().any(|word| word == "404") || apt_message.contains("No such file")
}

/// Returns one line of the form "URL SUITE COMPONENT" for each source in the host's apt configuration.
pub(crate) fn host_sources() -> Result<String> {
    let format = "$(REPO_URI) $(RELEASE) $(COMPONENT)";
    let args = ["indextargets", "--no-release-info", "--format", format, "Identifier: Packages"];
    // Without these options, apt first spends seconds on reading the host's package lists.
    let no_state = [
        "-oDir::State::lists=/nonexistent",
        "-oDir::State::status=/dev/null",
        "-oDir::Cache::pkgcache=",
        "-oDir::Cache::srcpkgcache=",
    ];
    run(base_command("apt-get").args(args).args(no_state))
}

/// Returns the first line of `apt-get --version`. Fails with a hint if the host has no apt.
pub(crate) fn version() -> Result<String> {
    Ok(run(base_command("apt-get").arg("--version"))?.lines().next().unwrap_or("").to_owned())
}

pub(crate) fn read_keyring(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).path_context("read Debian's keyring", path).map_err(|error| {
        error.hint("install debian-archive-keyring, or set STORE_KEYRING to a copy of that keyring")
    })
}

/// Prepares a command for one of apt's programs. The program is killed if this process dies.
fn base_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("LC_ALL", "C").stdin(Stdio::null());
    // When the root user runs apt, it normally downloads as the user `_apt`, who cannot enter the store.
    command.args(["-o", "APT::Sandbox::User=root", "-o", "Acquire::Retries::Delay::Maximum=1"]);
    // The signal is sent when the spawning thread ends, and that thread waits for the command.
    // SAFETY: between fork and exec, the closure only makes one system call.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command
}

/// Runs one of apt's programs, and returns its standard output. An error quotes apt's messages.
fn run(command: &mut Command) -> Result<String> {
    let output = match command.output() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Err(Error::host("this host has no apt, which is needed to choose packages")
                .hint("run `store lock` on a host that has apt, and copy store.lock here"));
        }
        output => output.context("run apt")?,
    };
    let stdout = String::from_utf8_lossy(&output.stdout);
    if output.status.success() {
        return Ok(stdout.into_owned());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    // These messages only sum up others.
    let summaries = ["E: Some index files", "E: Download Failed", "E: Unable to correct"];
    let errors = stderr
        .lines()
        .filter(|line| !summaries.iter().any(|summary| line.starts_with(summary)))
        .filter_map(|line| line.strip_prefix("E: ").or(line.strip_prefix("W: ")));
    let unmet_dependencies =
        stdout.lines().skip_while(|line| !line.contains("unmet dependencies")).skip(1);
    let lines: Vec<_> =
        unmet_dependencies.chain(errors).map(str::trim).take(MAX_ERROR_LINES).collect();
    if lines.is_empty() {
        return Err(Error::host(format!("apt: {}", output.status)));
    }
    Err(Error::host(lines.join("\n  ")).with_kind(error_kind_in_log(&output.stderr)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_status_404_is_not_confused_with_a_port_or_a_version() {
        assert!(reports_missing_file("Failed to fetch http://127.0.0.1/a_1.deb  404  Not Found"));
        assert!(!reports_missing_file("Failed to fetch http://127.0.0.1:40404/a_404.deb  Refused"));
    }
}
