//! Tests container images: reading them from archives and registries, and running them from Compose files.
//! `contract.rs` tests that an image runs as it does in Docker.
//!
//! The images are made with Debian's umoci, or by `images/assembled.nix`. Registries are Debian's
//! docker-registry, on the loopback interface.

mod archives;
mod compose;
mod distributions;
mod pulling;

use std::process::Command;
use std::sync::LazyLock;

use crate::support::{Daemon, Project, Run, UnpackedPackage, free_port};

/// The user and the password of a registry that asks for them, and the line for those in an htpasswd file.
const LOGIN: &str = "ada:open-sesame";
const HTPASSWD: &str = "ada:$2b$04$7Lq0OtjNWk758qfE5BaBVODvgi99FML4NuVLj590d1NPwbLh91bBm";

/// A running docker-registry.
pub(crate) struct Registry {
    /// `127.0.0.1:PORT`.
    pub address: String,
    _daemon: Daemon,
}

impl Registry {
    /// Starts a registry that keeps its images in the project's home directory. With `needs_login`, it asks
    /// for [`LOGIN`].
    pub(crate) fn start(project: &Project, needs_login: bool) -> Self {
        let port = free_port();
        let address = format!("127.0.0.1:{port}");
        let mut settings = serde_json::json!({
            "version": 0.1,
            "http": { "addr": address },
            "storage": { "filesystem": { "rootdirectory": project.home().join("registry") } },
        });
        if needs_login {
            project.write("../htpasswd", HTPASSWD);
            settings["auth"] =
                serde_json::json!({ "htpasswd": { "realm": "test", "path": "../htpasswd" } });
        }
        project.write("../registry.json", settings.to_string());
        let mut command = image_program(project, "docker-registry");
        let daemon = Daemon::start(
            command.args(["serve", "../registry.json"]),
            project.home().join("registry.log"),
        );
        Self { address, _daemon: daemon.listening(port) }
    }

    /// Uploads the image `source`, which is in skopeo's notation, as `name`.
    fn push(&self, project: &Project, source: &str, name: &str) {
        let destination = format!("docker://{}/{name}", self.address);
        skopeo_copy(
            project,
            &["--dest-tls-verify=false", "--dest-creds", LOGIN, source, &destination],
        );
    }

    /// Starts a registry that stands in for Docker Hub. Each of `names`, such as `redis:8`, is the image of
    /// that name in `images/assembled.nix`.
    pub(crate) fn with_official_images(project: &Project, names: &[&str]) -> Self {
        let registry = Self::start(project, false);
        project.write("../assembled.nix", include_str!("images/assembled.nix"));
        for name in names {
            let attribute = name.split(':').next().unwrap();
            let image = format!("(import ../assembled.nix {{ inherit pkgs; }}).{attribute}");
            project.with_mirror(&["build", "--out-link", "../layout", "-E", &image]);
            registry.push(project, "oci:../layout", &format!("library/{name}"));
        }
        project.write(
            "../.config/store/config.toml",
            format!("registry-mirror = '{}'\n", registry.address),
        );
        registry
    }
}

/// Prepares to run docker-registry, skopeo or umoci.
fn image_program(project: &Project, name: &str) -> Command {
    static PROGRAMS: LazyLock<UnpackedPackage> =
        LazyLock::new(|| UnpackedPackage::new("image-programs", "docker-registry skopeo umoci"));
    PROGRAMS.command(project, &format!("usr/bin/{name}"))
}

fn skopeo_copy(project: &Project, arguments: &[&str]) {
    Run::of(image_program(project, "skopeo").args(["--insecure-policy", "copy"]).args(arguments))
        .succeeds();
}

fn umoci(project: &Project, arguments: &str) {
    Run::of(image_program(project, "umoci").args(arguments.split(' '))).succeeds();
}

/// Creates the OCI layout `name` in the project, with an image whose tag is `v1`. Each of `layers` is a shell
/// script that creates the files of one layer in an empty directory.
pub(crate) fn make_layout(project: &Project, name: &str, layers: &[&str]) {
    umoci(project, &format!("init --layout {name}"));
    umoci(project, &format!("new --image {name}:v1"));
    for script in layers {
        project.shell(&format!(
            "rm -rf ../layer; mkdir ../layer; cd ../layer\n{script}\n\
             [ -e ../layer.tar ] || tar -cf ../layer.tar --xattrs --xattrs-include='*' --sort=name --mtime=@1 \
             --pax-option=delete=atime,delete=ctime ."
        ));
        umoci(project, &format!("raw add-layer --image {name}:v1 ../layer.tar"));
        project.shell("rm ../layer.tar");
    }
}

/// Returns a Nix expression for the root file system of the image `from`, which is written as in a spec.
/// Building it needs no Debian package.
fn root_of(from: &str) -> String {
    format!(r#"((import <store/pkgs/image.nix>).read "spec" {from}).root"#)
}

/// Imports the image `from` into the project's store. Standard output has the path of the top layer.
fn import(project: &Project, from: &str, flags: &[&str]) -> Run {
    project.store(&[&["build", "--no-link", "-E", &root_of(from)], flags].concat())
}
