//! Tests of build outputs that mention store paths inside compressed files.
//!
//! A content-addressed output gets its path after the build, and a path inside compressed data
//! cannot be rewritten. So `store` builds such a package again, under its input-addressed path.

use std::fs::File;
use std::io::{Cursor, Read, Write};

use crate::support::{Project, assert_store_verifies};

/// Part of the message that announces the second build.
const REBUILD_NOTICE: &str = "is built again";

/// Returns the `/nix/store/…` path of the object that the symlink `link` points to.
fn store_path(project: &Project, link: &str) -> String {
    crate::sharing::store_path_of(&project.path(link))
}

/// Returns the paths in the closure of `link`, one on each line.
fn closure(project: &Project, link: &str) -> String {
    project.store(&["path-info", "-r", link]).succeeds().stdout
}

#[test]
fn a_gzipped_self_reference_is_correct_after_build_import_and_substitution() {
    let project = Project::with_own_base();
    let expression = r#"{ pkgs, salt ? "", packs ? true }: pkgs.runCommand "paged" { inherit salt; outputs = [ "out" "man" ]; } ''
          mkdir $out $man
          echo $out $man >$out/plain
          seq 999 >$man/page
          ${if packs then "echo $out ${pkgs.writeText "data" "data"} >>$man/page" else ""}
          gzip -9n $man/page
        ''"#;
    project.write("default.nix", expression);
    // Checks that the compressed page names the package's real path, and that the other path on the
    // page is in the package's closure.
    let check = |project: &Project| {
        let out = store_path(project, "result");
        let man = project.read("result/plain");
        let man = man.strip_prefix(&format!("{out} /nix/store/")).unwrap().trim();
        let page = project.shell(&format!(r#"zcat "$STORE_ROOT/store/{man}/page.gz" | tail -1"#));
        let (named, data) = page.trim().split_once(' ').unwrap();
        assert_eq!(named, out);
        assert!(closure(project, "result").contains(data));
        assert_store_verifies(&project.store_directory);
    };
    project.store(&["build"]).fails(0, &[REBUILD_NOTICE, "$man/page.gz names $out"]);
    check(&project);
    let first = store_path(&project, "result");
    assert_eq!(project.store(&["build"]).succeeds().stderr, "");
    assert!(!project.store(&["build", "--check"]).succeeds().stderr.contains(REBUILD_NOTICE));

    project.store(&["export", "result", "-o", "paged.tar.zst"]).succeeds();
    let importer = Project::empty();
    importer
        .store(&["import", project.path("paged.tar.zst").to_str().unwrap(), "-o", "result"])
        .succeeds();
    check(&importer);
    let url = format!("file://{}", project.home().join("cache").display());
    project.store(&["push", &url, "result", "result-man", "--closure-only"]).succeeds();
    let other = crate::sharing::consumer(&project);
    let flags = ["build", "--offline", "--substituter", &url, "--trusted-key", &project.key()];
    assert_eq!(other.store(&flags).succeeds().fetched(), ["paged"]);
    check(&other);

    // The next version of the package is built only once, and gets a different path.
    let run = project.store(&["build", "--argstr", "salt", "2"]).succeeds();
    assert!(!run.stderr.contains(REBUILD_NOTICE) && store_path(&project, "result") != first);
    check(&project);

    // Without a compressed self-reference, equal contents get equal paths again, regardless of
    // earlier builds.
    let [first_path, second_path] = ["3", "4"].map(|salt| {
        project.store(&["build", "--arg", "packs", "false", "--argstr", "salt", salt]).succeeds();
        store_path(&project, "result")
    });
    assert_eq!(first_path, second_path);
}

#[test]
fn self_references_in_zip_and_deb_archives_are_correct_with_valid_checksums() {
    let project = Project::with_packages();
    let build = |name: &str, script: &str| {
        let expression = format!(
            r#"pkgs.runCommand "{name}" {{ nativeBuildInputs = with pkgs; [ python3 passwd fping ]; }} ''
              mkdir -p $out p/DEBIAN; (seq 999; echo $out) >p/text; {script}''"#
        );
        project.store(&["build", "-E", &expression]).succeeds();
        format!("\n{}\n", store_path(&project, "result"))
    };
    for method in ["ZIP_DEFLATED", "ZIP_STORED"] {
        let script = format!(
            r#"python3 -c 'from zipfile import *; z = ZipFile("a", "w", {method}); z.writestr("text", open("p/text").read()); z.close()'; cp a $out/a.jar"#
        );
        let out = build(method, &script);
        let mut text = String::new();
        let mut jar =
            zip::ZipArchive::new(File::open(project.path("result/a.jar")).unwrap()).unwrap();
        jar.by_name("text").unwrap().read_to_string(&mut text).unwrap();
        assert!(text.ends_with(&out), "{method}");
    }
    let control = r"Package: p\nVersion: 1\nArchitecture: all\nMaintainer: Ada\nDescription: a\n";
    let script =
        format!("gzip p/text; printf '{control}' >p/DEBIAN/control; dpkg-deb -Zxz -b p $out/p.deb");
    let out = build("deb", &script);
    let text = project.shell("dpkg-deb --fsys-tarfile result/p.deb | tar -xO ./text.gz | zcat");
    assert!(text.ends_with(&out));
}

#[test]
fn compressed_files_without_self_references_keep_a_package_content_addressed() {
    let project = Project::with_own_base();
    let mut jar = zip::ZipWriter::new(Cursor::new(Vec::new()));
    jar.start_file("text", zip::write::SimpleFileOptions::default()).unwrap();
    jar.write_all(b"text").unwrap();
    project.write("a.jar", jar.finish().unwrap().into_inner()).write(
        "default.nix",
        r#"{ pkgs, salt }: pkgs.runCommand "plain" { inherit salt; } ''
          mkdir $out; echo $out >$out/own; cp ${./a.jar} $out/a.jar
          (seq 999; echo ${pkgs.writeText "data" "data"}) | gzip -n >$out/page.gz
        ''"#,
    );
    let [first_path, second_path] = ["1", "2"].map(|salt| {
        let run = project.store(&["build", "--argstr", "salt", salt]).succeeds();
        assert!(!run.stderr.contains(REBUILD_NOTICE));
        store_path(&project, "result")
    });
    assert_eq!(first_path, second_path);
    assert!(closure(&project, "result").contains("-data\n"));
}
