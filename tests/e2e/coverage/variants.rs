//! Tests package variants (`--variant`, which rebuilds a package with debug information or a
//! sanitizer, for example) and replacements (`--replace`): which packages change, and which stay as
//! they are.

use super::{PACKAGES, counts, sample_project};
use crate::support::{Project, nonce};

/// Builds one of the sample project's packages, and returns the printed path with its newline.
fn output_path(project: &Project, package: &str, flags: &[&str]) -> String {
    let expression = format!("{PACKAGES}.{package}");
    project.store(&[&["build", "--no-link", &expression], flags].concat()).succeeds().stdout
}

#[test]
fn a_variant_changes_its_dependants_and_no_other_package() {
    let project = sample_project();
    let flags = ["--variant", "debug=libword"];
    project.edit("lib/word.c", "return 0;", &format!("return 0 * {}U;", nonce() as u32));
    let plain = output_path(&project, "app", &[]);
    let app = format!("{PACKAGES}.app");
    let plan =
        project.store(&[&["build", &app, "--dry-run"], &flags[..]].concat()).succeeds().stdout;
    assert!(
        plan.starts_with("would build libword-1 (debug)\nwould build app-2.0, unless"),
        "{plan}"
    );

    let graph = project.store(&[&["graph", "--json"], &flags[..]].concat()).succeeds().json();
    let node =
        |name: &str| graph.as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap();
    assert_eq!(node("libword-1")["variants"][0], "debug");
    assert!(node("app-2.0")["variants"][0].is_null() && node("app-2.0")["changed"] == true);
    assert_eq!(node("qemu")["changed"], false);

    assert_ne!(output_path(&project, "app", &flags), plain);
    let library = output_path(&project, "libword", &flags);
    project.shell(&format!("grep -q .debug_info '{}/lib/libword.so'", library.trim()));
    let without_variant = project.store(&["build", &app]).succeeds();
    assert_eq!((without_variant.work(), &without_variant.stdout), (vec![], &plain));
}

#[test]
fn a_variant_in_an_imported_module_applies_to_the_specs_own_packages() {
    let project = sample_project();
    project.edit("lib/word.c", "return 0;", &format!("return 0 * {}U;", nonce() as u32));
    let import = r#"imports = [ { variants.debug = [ "libword" ]; } ]; nodes.client"#;
    project.edit("default.nix", "  nodes.client", import);
    let plan = project.store(&["vm", "--dry-run"]).succeeds().stdout;
    assert!(plan.contains("would build libword-1 (debug)\n"), "{plan}");
    assert!(!plan.contains("would build libword-1\n"), "{plan}");
}

#[test]
fn unknown_packages_and_invalid_variants_are_rejected() {
    let project = sample_project();
    let suggestions =
        ["uses no package called 'libwrod'", "your own: app, libword", "mean 'libword'?"];
    project.store(&["vm", "--coverage", "libwrod"]).fails(2, &suggestions);
    project.store(&["vm", "--replace", "libwrod=null"]).fails(2, &suggestions);
    project
        .store(&["vm", "--variant", "asna=app"])
        .fails(2, &["no variant 'asna'", "mean 'asan'?"]);
    project.store(&["vm", "--replace", "app=1"]).fails(2, &["of the type int, and not a package"]);
    project
        .store(&["run", "-p", "hello", "--coverage", "curl", "true"])
        .fails(2, &["Debian's: hello"]);
    project.edit("default.nix", "  nodes.client", "variants.coverage = \"app\"; nodes.client");
    project.store(&["vm"]).fails(2, &["default.nix:12: a variant is a list of names"]);
}

#[test]
fn a_package_can_be_replaced_or_given_a_custom_variant() {
    let project = sample_project();
    let app = format!("{PACKAGES}.app");
    let patch = r#"old.overrideAttrs { postPatch = "sed -i 's/return 0/return 7/' word.c"; }"#;
    let replaced = ["run", "-p", &app, "--replace", &format!("libword={patch}"), "app", "x"];
    assert_eq!(project.store(&replaced).status, Some(7));

    let with_custom_variant =
        format!("let pkgs = import <store> {{ variants.seven = old: {patch}; }}; in {app}");
    let run = |flags: &[&str]| {
        project.store(&[&["run", "-p", &with_custom_variant], flags, &["app", "x"]].concat())
    };
    assert_eq!([run(&[]).status, run(&["--variant", "seven=libword"]).status], [Some(0), Some(7)]);
}

#[test]
fn a_sanitizer_report_fails_the_test() {
    let project = sample_project();
    let cases = r#"
        cases.freed = "server.succeed('echo freed > /run/words'); server.wait_for_file('/never')";
        cases.overflow = "client.succeed('app overflow 2> /dev/null')";
        cases.good = "client.succeed('app good')"; }"#;
    let spec = project.read("default.nix");
    project.write("default.nix", [spec.split("cases.left").next().unwrap(), cases].concat());
    let flags = ["--variant", "asan=libword", "--variant", "ubsan=libword"];
    project.fetch_with(&flags);
    let run = project.store(&[&["vm"], &flags[..]].concat());
    let parts =
        ["server: a sanitizer has found a fault in app", "heap-use-after-free", "word.c:29"];
    let run = run.fails(1, &parts).fails(1, &["client: a sanitizer", "signed integer overflow"]);
    assert!(run.stdout.contains("good: passed"), "{}", run.stdout);
    assert!(
        project
            .read("result/cases/freed/machines/server/sanitizers.log")
            .contains("freed by thread")
    );
}

#[test]
fn a_patched_debian_library_is_used_by_programs_that_link_to_it() {
    let project = Project::with_packages();
    let hello = r#"__attribute__((constructor)) static void hello(void) { if (getenv("HELLO")) puts("patched"); }"#;
    project.write("hello.c", format!("{hello}\n"));
    let patched = r#"libbz2-1.0=old.overrideAttrs { postPatch = "cat ${./hello.c} >> bzlib.c"; }"#;
    let flags = ["run", "--env", "HELLO=1", "--coverage", "bzip2", "--replace", patched];
    project.with_mirror(&[&flags[..], &["true"]].concat());
    assert!(project.read("store.lock").contains("[sources.bzip2]"));
    // `dpkg-deb` links to libbz2, and is in every root file system.
    let run =
        project.store(&[&["--locked"], &flags[..], &["dpkg-deb", "--version"]].concat()).succeeds();
    assert!(run.stdout.starts_with("patched\n") && run.work().is_empty(), "{}", run.stderr);
    let counts = counts(&project, "result/coverage/lcov.info");
    let function = |name: &str| counts[&("bzip2/bzlib.c".into(), format!("FN:{name}"))];
    assert_eq!([function("hello"), function("BZ2_bzCompress")], [1, 0]);
}
