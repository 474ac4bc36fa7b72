//! `pkgs.pythonEnv`, and the plugin for pytest.

use std::io::{Cursor, Write};

use crate::machines::spec;
use crate::support::{Project, Run, Server, nonce, peer};

fn wheel(name: &str, version: &str, requires: &str, code: &str) -> Vec<u8> {
    let (mut zip, info) =
        (zip::ZipWriter::new(Cursor::new(Vec::new())), format!("{name}-{version}.dist-info"));
    for (file, text) in [
        (format!("{name}.py"), code.to_owned()),
        (
            format!("{info}/METADATA"),
            format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"),
        ),
        (
            format!("{info}/WHEEL"),
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n".into(),
        ),
        (format!("{info}/entry_points.txt"), format!("[console_scripts]\n{name} = {name}:main\n")),
        (format!("{info}/RECORD"), String::new()),
    ] {
        zip.start_file(file, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(text.as_bytes()).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

#[test]
fn requirements_are_pinned_by_hash_and_credentials_stay_out() {
    let (project, word) = (Project::with_packages().online(), nonce().to_string());
    let code = format!("import helper\ndef main(): print(helper.VERSION, {word})");
    let tool = wheel("tool", "1.0", "Requires-Dist: helper; python_version >= '3.13'\n", &code);
    project.write("index/tool-1.0-py3-none-any.whl", tool);
    let publish = |version: &str| {
        let helper = wheel("helper", version, "", &format!("VERSION = '{version}' # {word}"));
        project.write(format!("index/helper-{version}-py3-none-any.whl"), helper);
    };
    publish("1.0");
    let index = project.path("index");
    let server = Server::custom(None, move |request| {
        let names = std::fs::read_dir(&index)
            .unwrap()
            .map(|it| it.unwrap().file_name().into_string().unwrap());
        let page = String::from_iter(names.map(|name| format!("<a href='/{name}'>{name}</a>")));
        match std::fs::read(index.join(&request.path)) {
            // That is "user:very-hidden".
            _ if request
                .headers
                .get("authorization")
                .is_none_or(|it| it != "Basic dXNlcjp2ZXJ5LWhpZGRlbg==") =>
            {
                ("401 Unauthorized".into(), Vec::new())
            }
            Ok(file) => ("200 OK".into(), file),
            Err(_) => ("200 OK\r\nContent-Type: text/html".into(), page.into()),
        }
    });
    let url = server.url.replace("//", "//user:very-hidden@");
    project.write(
        "requirements.txt",
        format!("\u{feff}--index-url {url}/simple\r\n-r more/base.txt\r\n"),
    );
    project.write("more/base.txt", "tool>=1 # ours\n");
    let store = |args: &[&str]| Run::of(project.command(args).env("PIP_CONFIG_FILE", "/dev/null"));
    let environment = "pkgs.pythonEnv { requirements = ./requirements.txt; }";
    store(&["build", "--locked", environment])
        .fails(2, &["does not pin what is in requirements.txt"]);
    let both = "tool; python -c 'import tool; tool.main()'";
    assert_eq!(
        store(&["run", "-p", environment, "sh", "-c", both]).succeeds().stdout,
        format!("1.0 {word}\n").repeat(2)
    );
    let lock = project.read("store.lock");
    assert!(
        lock.contains("version = 5")
            && lock.contains("helper-1.0-py3-none-any.whl")
            && !lock.contains("127.0.0.1")
    );
    let derivations = "find ../root/store -maxdepth 1 -type f -newer requirements.txt"
        .replace("../root", "\"$STORE_ROOT\"");
    assert_eq!(
        project.shell(&format!("{derivations} -exec grep -l very-hidden {{}} + || true")),
        ""
    );

    // Other bytes are refused, and the pin holds against a newer version.
    publish("2.0");
    let pinned =
        lock.lines().find(|line| line.contains("helper-1.0")).unwrap().rsplit('"').nth(1).unwrap();
    project.edit("store.lock", pinned, &"0".repeat(64));
    store(&["build", environment]).fails(2, &["HASHES", "store lock --update"]);
    let other = wheel("helper", "1.0", "", &format!("VERSION = 'again' # {word}"));
    let hash =
        store_core::hash_bytes(store_core::HashAlgorithm::Sha256, &other).to_nix_base16_string();
    project.write("index/helper-1.0-py3-none-any.whl", other).edit(
        "store.lock",
        &"0".repeat(64),
        &hash[7..],
    );
    spec(
        &project,
        &format!("nodes.machine.environment.systemPackages = [ ({environment}) ];"),
        "print(machine.succeed('tool'))",
    );
    store(&["vm"]).fails(0, &["downloading helper-1.0", &format!("again {word}")]);
}

#[test]
fn each_pytest_test_has_its_own_fork() {
    let project = Project::with_packages();
    let script =
        format!("machine.succeed('echo prepared >/root/state'); print('!prepared') # {}", nonce());
    spec(&project, "", &script);
    project
        .write("test_it.py", include_str!("specs/test_forks.py"))
        .write("broken.nix", r#"{ testScript = "1 / 0"; }"#);
    let mut pip = project.program(peer("python/bin/pip"));
    pip.args(
        "install --isolated --no-index --no-deps --no-build-isolation --target site".split(' '),
    );
    Run::of(pip.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/driver/python"))).succeeds();
    let pytest = |args: &[&str]| {
        let mut command = project.program(peer("python/bin/pytest"));
        command.env("PYTHONPATH", "site").env("STORE", crate::support::STORE);
        Run::of(
            command
                .args(["--store-args=--offline", "--basetemp=temporary", "-rA", "test_it.py"])
                .args(args),
        )
    };
    let said = pytest(&[]).fails(1, &[]).stdout;
    for part in [
        "1 failed, 4 passed, 2 errors",
        "FAILED test_it.py::test_fails",
        "ERROR test_it.py::test_a_panic_fails_the_test",
        "broken.nix:1: testing test failed: ZeroDivisionError",
        "its machines' logs are in",
    ] {
        assert!(said.contains(part), "no `{part}` in:\n{said}");
    }
    assert_eq!(said.matches("> !prepared").count(), 1, "{said}");
    assert!(
        project
            .read("temporary/test_fails0/store-report/machines/machine/commands.log")
            .contains("echo why")
    );
    assert!(!pytest(&["-k", "first"]).succeeds().stdout.contains("> !prepared"));
}
