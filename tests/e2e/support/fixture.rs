//! Debian's packages for the tests.
//!
//! They are fetched here, once, from the mirror that `store` finds on this host, and kept under
//! `target/`. The tests themselves run offline, or against a copy of that mirror on loopback.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{Project, Run, STORE};

pub(crate) struct Fixture {
    /// A store that has all that packages.nix names.
    pub root: PathBuf,
    pub lock: PathBuf,
    /// Holds `debian` and `debian-security`, with Debian's signed lists and those packages.
    pub mirror: PathBuf,
}

pub(crate) fn fixture() -> &'static Fixture {
    static FIXTURE: LazyLock<Result<Fixture, String>> = LazyLock::new(prepare);
    FIXTURE.as_ref().unwrap_or_else(|problem| panic!("cannot get Debian's packages:\n{problem}"))
}

fn prepare() -> Result<Fixture, String> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fixture");
    let [root, project, mirror] = ["root", "project", "mirror"].map(|name| folder.join(name));
    let fixture = Fixture { root, lock: project.join("store.lock"), mirror };
    store_core::files::create_folder(&folder).unwrap();
    let _guard = store_core::files::lock(&folder.join("guard")).unwrap();

    // Lists go out of date, and the mirror's copy has to agree with the lock.
    let (stamp, packages) = (fixture.mirror.join("ready"), include_str!("packages.nix"));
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
    // It makes the folder a repository, so that no lock above it is taken.
    fs::create_dir(project.join(".git")).unwrap();
    fs::write(project.join("default.nix"), packages).unwrap();
    let mut build = Command::new(STORE);
    let run = Run::of(build.arg("build").current_dir(&project).env("STORE_ROOT", &fixture.root));
    if run.status != Some(0) {
        return Err(run.stderr);
    }
    fixture.copy_mirror();
    fs::write(stamp, version).unwrap();
    Ok(fixture)
}

impl Project {
    /// Like [`Self::with_packages`], with this spec as its `default.nix` and all that that needs.
    pub(crate) fn with_spec(spec: &str) -> Self {
        let project = Self::with_packages();
        project.write("default.nix", spec).fetch();
        project
    }

    /// Gets what the project's spec needs beyond packages.nix, from the host's mirror.
    pub(crate) fn fetch(&self) {
        self.fetch_with(&[]);
    }

    pub(crate) fn fetch_with(&self, flags: &[&str]) {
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

    /// Runs a command whose job is to get packages from the host's mirror.
    pub(crate) fn with_mirror(&self, args: &[&str]) {
        let mut store = Command::new(STORE);
        Run::of(store.args(args).current_dir(&self.folder).env("STORE_ROOT", &self.root))
            .succeeds();
    }
}

impl Fixture {
    /// The file of a pinned package, from the top of the mirror's copy.
    pub(crate) fn file_of(&self, package: &str) -> String {
        archive_path(self.packages()[package]["file"].as_str().unwrap())
    }

    pub(crate) fn packages(&self) -> toml::Table {
        let lock: toml::Table = fs::read_to_string(&self.lock).unwrap().parse().unwrap();
        lock["packages"].as_table().unwrap().clone()
    }

    /// The value of `STORE_MIRRORS` for a server of the mirror's copy.
    pub(crate) fn mirrors(&self, url: &str) -> String {
        let archives = ["debian", "debian-security"].into_iter();
        let urls = archives.filter(|name| self.mirror.join(name).exists());
        urls.map(|name| format!("{url}/{name}")).collect::<Vec<_>>().join(" ")
    }

    fn copy_mirror(&self) {
        let place = |name: String| {
            let path = self.mirror.join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        };
        for list in fs::read_dir(self.root.join("cache/apt-trixie/lists")).unwrap().flatten() {
            if let Some((_, name)) = list.file_name().to_str().unwrap().split_once("_dists_") {
                let archive = if name.contains("-security") { "debian-security" } else { "debian" };
                let copy = place(format!("{archive}/dists/{}", name.replace('_', "/")));
                fs::copy(list.path(), copy).unwrap();
            }
        }
        let store = store_core::Store::open(&self.root).unwrap();
        let objects = store.paths().unwrap();
        for (name, package) in self.packages() {
            let version = package["version"].as_str().unwrap().replace([':', '~'], "-");
            if let Some(deb) = objects.iter().find(|o| o.name() == format!("{name}_{version}.deb"))
            {
                let link = place(archive_path(package["file"].as_str().unwrap()));
                symlink(store.real_path(deb), link).unwrap();
            }
        }
    }
}

fn archive_path(file: &str) -> String {
    let archive = if file.starts_with("pool/updates/") { "debian-security" } else { "debian" };
    format!("{archive}/{file}")
}

/// A store that holds the root of essential packages, laid out, and nothing else.
pub(super) fn base_store() -> &'static Path {
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
        let (mut project, root) = (Project::with_packages(), fixture().root.with_file_name("base"));
        store_core::files::remove(&root).unwrap();
        let base = r#"(import <store/pkgs/debian.nix>).root "base" """#;
        project.store(&["build", "-E", base]).succeeds();
        project.store(&["export", "result", "-o", "base.tar.zst"]).succeeds();
        project.root = root.clone();
        project.store(&["import", "base.tar.zst"]).succeeds();
        project.store(&["build", "--no-link", r#"pkgs.writeText "first" """#]).succeeds();
        // Its copies must not share what is written in place.
        for name in ["locks", "cache/notes"]
        {
            store_core::files::remove(&root.join(name)).unwrap();
        }
        root
    });
    &ROOT
}
