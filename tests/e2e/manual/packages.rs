//! Tests the examples in `docs/guides/packages.md`. To save time, a single machine installs the
//! packages of all of them. `manual.rs` says which code blocks the test receives.

use super::blocks::{Block, substitute};
use crate::support::{Project, Server};

pub(super) fn a_machine_has_packages_of_every_origin(
    local_debs: &Block,
    repositories: &Block,
    python: &Block,
    own_sources: &Block,
) {
    let project = Project::with_packages();
    project.copy_project("packages");
    project.shell("sh -e publish.sh");
    let url = Server::for_directory(&project.path("sites")).url;
    let vendor = format!("{url}/vendor");
    let other = format!("{url}/other");
    let hosts = [("https://vendor.example", &*vendor), ("https://other.example", &*other)];
    project
        .write("local-debs.nix", local_debs.as_module())
        .write("repositories.nix", substitute(&repositories.text, &hosts))
        .write("python.nix", python.as_module())
        .write("requirements.txt", "--no-index\n./answer-1-py3-none-any.whl\n")
        .write("greetd.nix", &own_sources.text)
        .fetch();
    project.store(&["vm", "--rerun", "--locked"]).succeeds();
}
