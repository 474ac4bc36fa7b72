//! Prepares the fixture, which is the set of Debian packages that the tests use.
//!
//! The packages in `packages.nix` are downloaded once, from the mirror that `store` finds on this
//! host, into a shared store under `target/`. The tests themselves run offline, or against a
//! partial copy of the mirror that they serve on loopback.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use super::{DEBIAN_CACHE, Project, Run, STORE};

/// The path under which the copy of the mirror offers the security archive. That archive's lists
/// expire after a week, and the host's mirror may lag behind. `store` accepts an expired list from a
/// URL that ends in a timestamp, so this path is a symlink to its parent directory.
const SECURITY_MIRROR: &str = "debian-security/20250809T000000Z";

/// The paths of the shared store, its lock file and the copy of the mirror.
pub(crate) struct Fixture {
    /// The shared store directory, which holds everything that `packages.nix` names.
    pub store_directory: PathBuf,
    /// A `store.lock` that pins the packages in the shared store.
    pub lock: PathBuf,
    /// A partial copy of the mirror. Its subdirectories `debian` and `debian-security` hold
    /// Debian's signed package lists and the pinned packages.
    pub mirror: PathBuf,
}

/// Returns the fixture, and prepares it on the first call.
pub(crate) fn fixture() -> &'static Fixture {
    static FIXTURE: LazyLock<Result<Fixture, String>> = LazyLock::new(prepare);
    FIXTURE.as_ref().unwrap_or_else(|problem| panic!("cannot get Debian's packages:\n{problem}"))
}

/// Builds `packages.nix` and copies the mirror, unless a recent test run has done so. The error is
/// the standard error of the failed build.
fn prepare() -> Result<Fixture, String> {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fixture");
    let [store_directory, project, mirror] =
        ["root", "project", "mirror"].map(|name| directory.join(name));
    let fixture = Fixture { store_directory, lock: project.join("store.lock"), mirror };
    store_core::files::create_directory(&directory).unwrap();
    let _guard = store_core::files::lock(&directory.join("guard")).unwrap();

    // Package lists expire, and the copy of the mirror must agree with the lock file. So the
    // fixture is reused only for an hour, and only with the same packages and the same binary.
    let stamp = fixture.mirror.join("ready");
    let packages = include_str!("packages.nix");
    let version = format!("{}{:?}", packages, fs::metadata(STORE).unwrap().modified());
    let age = stamp.metadata().ok().and_then(|stamp| stamp.modified().ok()?.elapsed().ok());
    if age.is_some_and(|age| age.as_secs() < 3600) && fs::read_to_string(&stamp).unwrap() == version
    {
        return Ok(fixture);
    }
    for old in [&project, &fixture.mirror] {
        store_core::files::remove(old).unwrap();
        fs::create_dir(old).unwrap();
    }
    // `.git` marks the top of a project, so `store` does not use a lock file further up.
    fs::create_dir(project.join(".git")).unwrap();
    fs::write(project.join("default.nix"), packages).unwrap();
    let mut build = store_with_host_mirror();
    let run = Run::of(
        build.arg("build").current_dir(&project).env("STORE_ROOT", &fixture.store_directory),
    );
    if run.status != Some(0) {
        return Err(run.stderr);
    }
    fixture.copy_mirror();
    fs::write(stamp, version).unwrap();
    Ok(fixture)
}

/// Prepares to run `store` in the host's environment, but without Debian's snapshot service.
fn store_with_host_mirror() -> Command {
    let mut store = Command::new(STORE);
    store.env("STORE_ARCHIVE", "").env("STORE_MAX_SIZE", "0");
    store
}

impl Project {
    /// Like [`Self::with_packages`], but also writes `spec`, the Nix definition of a system test,
    /// to `default.nix`. Downloads the packages that the test needs.
    pub(crate) fn with_spec(spec: &str) -> Self {
        let project = Self::with_packages();
        project.write("default.nix", spec).fetch();
        project
    }

    /// Downloads the packages that `default.nix` needs beyond `packages.nix`, from the host's
    /// mirror.
    pub(crate) fn fetch(&self) {
        self.fetch_with(&[]);
    }

    /// Like [`Self::fetch`], with extra flags for `store build`.
    pub(crate) fn fetch_with(&self, flags: &[&str]) {
        // This derivation depends on all inputs of the test, but does not run the test. A spec with
        // `variants` (other builds of some packages) needs a package set that has those variants.
        let inputs = r#"let
              spec = lib.callPackageWith pkgs (lib.toFunction (import ./default.nix)) { };
              own = import <store> { variants = spec.variants or { }; };
              test = own.runTest (if spec ? variants then import ./default.nix { pkgs = own; } else ./default.nix);
            in
            (import <store/pkgs/debian.nix>).builtin "debian-package" {
              name = "inputs"; packages = ""; inherit (test) cases machines python testScript;
            }"#;
        self.with_mirror(&[&["build", "--no-link", "-E", inputs], flags].concat());
    }

    /// Creates a partial copy of the mirror that has the packages of this project's lock file, and returns
    /// its directory. Call [`Self::fetch`] first.
    pub(crate) fn copy_mirror(&self) -> PathBuf {
        let copy = Fixture {
            store_directory: self.store_directory.clone(),
            lock: self.path("store.lock"),
            mirror: self.home().join("mirror"),
        };
        copy.copy_mirror();
        copy.mirror
    }

    /// Runs `store` in the host's environment, so that it can download from the host's mirror. The
    /// command must succeed.
    pub(crate) fn with_mirror(&self, args: &[&str]) {
        Run::of(&mut self.command_with_mirror(args)).succeeds();
    }

    /// Prepares to run `store` as [`Self::with_mirror`] does.
    pub(crate) fn command_with_mirror(&self, args: &[&str]) -> Command {
        let mut store = store_with_host_mirror();
        // Container images come from the registry that the project's settings name, and never from a public one.
        let settings =
            fs::read_to_string(self.home().join(".config/store/config.toml")).unwrap_or_default();
        let settings: toml::Table = settings.parse().unwrap();
        let registry = settings.get("registry-mirror").and_then(toml::Value::as_str);
        store.env("STORE_REGISTRY_MIRROR", registry.unwrap_or("127.0.0.1:1"));
        store.env("GOPROXY", "off").stdin(Stdio::null());
        store.args(args).current_dir(&self.directory).env("STORE_ROOT", &self.store_directory);
        store
    }
}

impl Fixture {
    /// Returns the path of a pinned package's `.deb`, relative to the copy of the mirror.
    pub(crate) fn file_of(&self, package: &str) -> String {
        archive_path(self.packages()[package]["file"].as_str().unwrap())
    }

    /// Returns the `packages` table of the lock file.
    pub(crate) fn packages(&self) -> toml::Table {
        let lock: toml::Table = fs::read_to_string(&self.lock).unwrap().parse().unwrap();
        lock["packages"].as_table().unwrap().clone()
    }

    /// Returns the value of `STORE_MIRRORS` for a server at `url` that serves the copy of the
    /// mirror.
    pub(crate) fn mirrors(&self, url: &str) -> String {
        let archives = ["debian", SECURITY_MIRROR].into_iter();
        let urls = archives.filter(|name| self.mirror.join(name).exists());
        urls.map(|name| format!("{url}/{name}")).collect::<Vec<_>>().join(" ")
    }

    /// Fills the copy of the mirror with the cached package lists and with symlinks to the `.deb`
    /// files in the shared store.
    fn copy_mirror(&self) {
        let mirror_path = |name: String| {
            let path = self.mirror.join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        };
        let cache = self.store_directory.join(DEBIAN_CACHE);
        let current: serde_json::Value =
            serde_json::from_slice(&fs::read(cache.join("current")).unwrap()).unwrap();
        for index in current["indexes"].as_array().unwrap() {
            let archive = index["archive"].as_str().unwrap();
            let cached = cache.join("indexes").join(index["id"].as_str().unwrap());
            let suite = archive.replace("debian", "trixie");
            let release = mirror_path(format!("{archive}/dists/{suite}/InRelease"));
            fs::copy(cached.join("InRelease"), release).unwrap();
            let list = mirror_path(format!("{archive}/dists/{suite}/main/binary-amd64/Packages"));
            fs::copy(cached.join("Packages"), list).unwrap();
            if archive == "debian-security" {
                symlink(".", self.mirror.join(SECURITY_MIRROR)).unwrap();
            }
        }
        let store = store_core::Store::open(&self.store_directory).unwrap();
        let objects = store.paths().unwrap();
        for (name, package) in self.packages() {
            let version = package["version"].as_str().unwrap().replace([':', '~'], "-");
            if let Some(deb) =
                objects.iter().find(|object| object.name() == format!("{name}_{version}.deb"))
            {
                let link = mirror_path(archive_path(package["file"].as_str().unwrap()));
                symlink(store.real_path(deb), link).unwrap();
            }
        }
    }
}

/// Prefixes a package's path in the pool with the name of the Debian archive that holds it.
fn archive_path(file: &str) -> String {
    let archive = if file.starts_with("pool/updates/") { "debian-security" } else { "debian" };
    format!("{archive}/{file}")
}

/// Returns a store directory that holds only the unpacked root file system of Debian's essential
/// packages. [`Project::with_own_base`] copies it with hard links.
pub(super) fn base_store() -> &'static Path {
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut project = Project::with_packages();
        let root = fixture().store_directory.with_file_name("base");
        store_core::files::remove(&root).unwrap();
        let base = r#"(import <store/pkgs/debian.nix>).root "base" """#;
        project.store(&["build", "-E", base]).succeeds();
        project.store(&["export", "result", "-o", "base.tar.zst"]).succeeds();
        project.store_directory = root.clone();
        project.store(&["import", "base.tar.zst"]).succeeds();
        project.store(&["build", "--no-link", r#"pkgs.writeText "first" """#]).succeeds();
        // `Project::online` recognises copies of this store by this directory.
        fs::create_dir_all(root.join(DEBIAN_CACHE)).unwrap();
        // Hard-linked copies of this store must not share files that are modified in place.
        for name in ["locks", "cache/notes"] {
            store_core::files::remove(&root.join(name)).unwrap();
        }
        root
    });
    &ROOT
}
