//! Reads small projects, and checks their skeletons and what their downloads get from the host.

use std::fs;

use serde_json::json;
use store_sandbox::Mount;
use tempfile::TempDir;

use super::*;

fn directory_with(files: &[(&str, &str)]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    directory
}

fn read(ecosystem: Ecosystem, root: &str, files: &[(&str, &str)]) -> Result<Skeleton> {
    let directory = directory_with(files);
    read_skeleton(ecosystem, directory.path(), directory.path(), Path::new(root))
}

fn names(skeleton: &Skeleton) -> String {
    skeleton.files.keys().map(|path| path.to_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_cargo_skeleton_has_the_workspace_but_none_of_its_code() {
    let files = [
        (
            "Cargo.toml",
            "[workspace]\nmembers = ['crates/*']\n[patch.crates-io]\nlog.path = 'forks/log'",
        ),
        (
            "Cargo.lock",
            "[[package]]\nname = 'api'\n[[package]]\nname = 'x'\nsource = 'git+ssh://h/x?rev=1#abc'",
        ),
        ("rust-toolchain.toml", "\u{feff}[toolchain]\r\nchannel = '1.90'\r\n"),
        (
            "crates/api/Cargo.toml",
            "package = { name = 'api' }\ntarget.unix.dependencies.a.path = '../../a'",
        ),
        ("crates/api/src/bin/serve/main.rs", "own code"),
        ("crates/api/src/other.rs", "own code"),
        ("crates/api/tests/broken/Cargo.toml", "not TOML"),
        ("a/Cargo.toml", "package = { name = 'a', rust-version = '1.70' }\nlib.path = 'a.rs'"),
        ("a/a.rs", "own code"),
    ];
    let skeleton = read(Ecosystem::Cargo, "crates/api", &files).unwrap();
    assert_eq!(
        names(&skeleton),
        "Cargo.lock Cargo.toml a/Cargo.toml a/a.rs crates/api/Cargo.toml crates/api/src/bin/serve/main.rs"
    );
    assert!(skeleton.files.values().all(|bytes| bytes != b"own code"));
    assert_eq!(
        json!(skeleton.details),
        json!({ "localCrates": ["api"], "rustChannel": "1.90", "rustVersions": ["1.70"] })
    );
    assert_eq!(json!([skeleton.whole_directories]), json!([["forks/log"]]));
    assert_eq!(json!([skeleton.git_urls]), json!([["ssh://h/x"]]));
    assert_eq!(skeleton.command.unwrap(), "serve");
}

#[test]
fn an_npm_skeleton_has_no_scripts_and_no_token() {
    let files = [
        ("package.json", r#"{ "name": "@team/web", "scripts": { "start": "node ." } }"#),
        (
            "package-lock.json",
            r#"{ "packages": { "": {}, "ui": {}, "ui/node_modules/a": { "dev": true } } }"#,
        ),
        ("ui/package.json", r#"{ "main": "a.js", "version": "1.0.0" }"#),
        (".npmrc", "//r.example/:_authToken=secret\r\nlegacy-peer-deps = true\r\n"),
    ];
    let skeleton = read(Ecosystem::Npm, "", &files).unwrap();
    let text = |name| str::from_utf8(&skeleton.files[Path::new(name)]).unwrap();
    assert_eq!(text("package.json"), r#"{"name":"@team/web"}"#);
    assert_eq!(text("ui/package.json"), r#"{"version":"1.0.0"}"#);
    assert_eq!(text(".npmrc"), "legacy-peer-deps = true\n");
    assert_eq!(skeleton.command.unwrap(), "web-start");
}

#[test]
fn only_the_go_imports_of_other_modules_are_compiled_ahead() {
    let main = "package main\nimport (\n\t\"fmt\"\n\tx \"a.org/x\" // \"b.org\"\n\t\"me.org/app/v2/own\"\n)\nvar a = \"c.org/y\"";
    let files = [
        ("go.mod", "module me.org/app/v2\r\ngo 1.22\r\n"),
        ("main.go", main),
        ("own/a_test.go", "package own\nimport \"t.org/assert\""),
        ("testdata/go.mod", "module other"),
    ];
    let skeleton = read(Ecosystem::Go, "", &files).unwrap();
    assert_eq!(names(&skeleton), "go.mod");
    assert_eq!(
        json!(skeleton.details),
        json!({ "goVersion": "1.22", "imports": ["a.org/x"], "testImports": ["t.org/assert"] })
    );
    assert_eq!(skeleton.command.unwrap(), "app");
}

#[test]
fn a_project_that_cannot_be_built_as_it_is_locked_is_refused() {
    let refuses = |ecosystem, files: &[(&str, &str)], expected: &str| {
        let message = read(ecosystem, "", files).err().unwrap().message;
        assert!(message.contains(expected), "{message}");
    };
    refuses(
        Ecosystem::Npm,
        &[("package.json", "{}"), ("pnpm-lock.yaml", "")],
        "lock files of pnpm",
    );
    refuses(Ecosystem::Npm, &[("package.json", "{}")], "no package-lock.json");
    refuses(Ecosystem::Npm, &[("package.json", "{}"), ("package-lock.json", "{}")], "npm 6");
    refuses(Ecosystem::Npm, &[("package.json", "{,")], "package.json");
    refuses(
        Ecosystem::Python,
        &[("pyproject.toml", ""), ("poetry.lock", "")],
        "lock files of Poetry",
    );
    refuses(
        Ecosystem::Python,
        &[("pyproject.toml", "project = {}\ntool.uv.sources = {}")],
        "no uv.lock",
    );
    refuses(
        Ecosystem::Cargo,
        &[("Cargo.toml", "dependencies.a.path = '../a'"), ("Cargo.lock", "")],
        "outside its sources",
    );
    refuses(Ecosystem::Go, &[], "no go.mod");
}

#[test]
fn a_python_project_with_scripts_is_a_package_unless_uv_has_decided_otherwise() {
    let manifest = ("pyproject.toml", "project = { name = 'a', scripts.serve = 'a:main' }");
    let package = read(Ecosystem::Python, "", &[manifest]).unwrap();
    assert_eq!(json!(package.details)["applications"], json!([]));
    assert_eq!(json!(package.details)["buildRequirements"], json!(["setuptools"]));
    assert_eq!(package.command.unwrap(), "serve");

    let lock = ("uv.lock", "version = 1\npackage = [{ name = 'a', source.virtual = '.' }]");
    let application = read(Ecosystem::Python, "", &[manifest, lock, ("main.py", "")]).unwrap();
    assert_eq!(json!(application.details)["applications"], json!(["./"]));
    assert_eq!(application.command.unwrap(), "python -m main");
}

#[test]
fn a_download_gets_only_the_settings_for_registries_and_the_files_that_they_name() {
    let home = directory_with(&[("ca.pem", "")]);
    let path = home.path().to_str().unwrap();
    let settings = format!(
        "cafile={path}/ca.pem\nomit=dev\nprefix={path}\n//r.example/:_authToken=${{TOKEN}}\n"
    );
    fs::write(home.path().join(".npmrc"), settings).unwrap();
    let variables = [
        ("HOME", path),
        ("TOKEN", "a"),
        ("OTHER", "b"),
        ("NPM_CONFIG_REGISTRY", "c"),
        ("npm_config_omit", "d"),
    ];
    let mut builder = AccessBuilder::new(
        variables.into_iter().map(|(name, value)| (name.into(), value.into())),
        &BTreeSet::new(),
    );
    npm::add_settings(&mut builder, Path::new("/nonexistent"));
    let DownloadAccess { variables: passed, mounts } = builder.finish();

    assert_eq!(
        variables.map(|(name, _)| passed.contains_key(name)),
        [true, true, false, true, false]
    );
    let is_mounted = |wanted: &Path| {
        mounts.iter().find(|(_, mount)| matches!(mount, Mount::ReadOnly(host) if host == wanted))
    };
    assert!(is_mounted(home.path()).is_none());
    let (inside, _) = is_mounted(&home.path().join("ca.pem")).unwrap();
    let Some((_, Mount::Text(text))) = mounts.iter().find(|(inside, _)| inside.ends_with(".npmrc"))
    else {
        panic!()
    };
    let expected = format!("cafile={}\n//r.example/:_authToken=${{TOKEN}}\n", inside.display());
    assert!(text.ends_with(expected.as_bytes()), "{}", String::from_utf8_lossy(text));
}
