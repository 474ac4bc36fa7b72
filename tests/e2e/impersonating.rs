//! Tests the option `impersonate`, with which a machine answers for the name of an outside service. The
//! manual's example of it is tested in `manual/machines.rs`.

use crate::support::Project;

#[test]
#[ignore = "it takes minutes to install Go and Node.js; run it with scripts/test --all"]
fn curl_requests_node_and_go_trust_the_name_on_debian_and_in_an_image() {
    let project = Project::with_packages();
    project.write("images.nix", include_str!("images/assembled.nix"));
    project.write("default.nix", include_str!("specs/impersonate.nix")).fetch();
    for backend in ["container", "qemu"] {
        project.store(&["vm", "--rerun", "--backend", backend]).succeeds();
    }
}

#[test]
fn a_mistake_in_the_option_is_refused_with_its_line() {
    let project = Project::with_packages();
    for (definition, message) in [
        (r#""https://a.example/" = 8080"#, "which is not a host name"),
        (r#""a.example" = 443"#, "the proxy needs that port"),
        (r#""b.example" = 8080"#, "b impersonates b.example too"),
    ] {
        let spec = format!(
            "{{ nodes.b.impersonate.\"b.example\" = 80;\nnodes.a.impersonate.{definition}; testScript = \"\"; }}"
        );
        project.write("default.nix", spec).store(&["vm"]).fails(2, &["default.nix:2", message]);
    }
}
