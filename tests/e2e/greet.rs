//! Tests the README's example, `examples/greet`: a first run on a host where nothing is installed,
//! and the work that is repeated after an edit.

use std::process::{Command, Stdio};
use std::{env, fs};

use crate::support::{
    NOBODY, Project, Run, STORE, SnapshotService, UnpackedPackage, nonce, require_root,
};

#[test]
fn the_example_runs_for_root_and_an_edit_repeats_only_the_work_that_it_affects() {
    require_root();
    let project = Project::with_packages();
    project.copy_example("greet");
    project.edit("src/main.c", "usage:", &format!("usage {}:", nonce()));

    let first = project.store(&["vm"]).succeeds();
    assert_eq!(first.work(), ["building greetd", "testing greet"]);
    // `store` says once which accelerator it is using for the VMs.
    let choices = first.stderr.lines().filter(|line| line.starts_with("using "));
    assert_eq!(choices.count(), 1, "{}", first.stderr);
    assert!(first.stdout.starts_with("greet: passed in "), "{}", first.stdout);
    assert!(project.read("result/index.html").contains("curl -sf http://server:8080/"));
    assert!(project.read("result/junit.xml").contains("tests=\"1\" skipped=\"0\" failures=\"0\""));
    assert!(
        project.read("result/machines/server/jobs/greetd.log").contains("POST / HTTP/1.1: 200 OK")
    );

    let again = project.store(&["vm", "--json"]).succeeds();
    assert_eq!(again.stderr, "");
    assert_eq!(
        (&again.json()["passed"], &again.json()["remembered"]),
        (&true.into(), &true.into())
    );

    // Editing a comment produces the same binary, so the test's cached result is used.
    project.edit("src/main.c", "A small HTTP server", "A tiny HTTP server");
    assert_eq!(project.store(&["vm"]).succeeds().work(), ["building greetd"]);

    project.edit("src/main.c", "Hello, %s", "Goodbye, %s");
    let broken =
        project.store(&["vm"]).fails(1, &["default.nix:21: ", "AssertionError: Goodbye, Ada!"]);
    assert_eq!(broken.work(), ["building greetd", "testing greet"]);
    assert!(project.read("result/junit.xml").contains("failures=\"1\""));
}

#[test]
fn the_example_runs_for_an_ordinary_user_on_a_host_that_has_only_busybox() {
    require_root();
    let project = Project::empty();
    project.copy_example("greet");
    let host = BareHost::new(&project);
    assert_eq!(host.run("id -u; ls /etc").succeeds().stdout, format!("{NOBODY}\nssl\n"));

    let run = host.run("store vm").succeeds();
    assert!(run.stdout.starts_with("greet: passed in "), "{}", run.stdout);
    assert!(run.work().contains(&"installing debian-base"), "{}", run.stderr);
    // With no mirror, everything comes from the snapshot service, and one line says how to do better.
    assert_eq!(run.stderr.lines().filter(|line| line.contains("STORE_MIRRORS")).count(), 1);
    assert!(host.snapshots.peak_requests() <= 2);
    let store_directory = "/home/user/.local/share/store";
    assert!(fs::read_link(project.path("result")).unwrap().starts_with(store_directory));
    let lock = project.read("store.lock");
    assert!(lock.contains("[packages.curl]") && !lock.contains("127.0.0.1"), "{lock}");
    assert_eq!(host.run("store vm").succeeds().stderr, "");
    assert_eq!(host.run(&format!("ls -A {store_directory}/tmp")).succeeds().stdout, "");
}

#[test]
#[ignore = "it takes minutes under emulation; run it with scripts/test --all"]
fn the_spec_of_store_init_runs_on_a_host_that_has_only_busybox() {
    require_root();
    let supplier = Project::with_packages();
    supplier.store(&["init"]).succeeds();
    supplier.fetch();
    let project = Project::empty();
    let host = BareHost::new(&project);
    host.snapshots.import_mirror(&supplier.copy_mirror());

    let run = host.run("store init && store vm").succeeds();
    assert!(run.stdout.contains("web: passed in "), "{}", run.stdout);
}

/// A root file system with nothing but `store`, BusyBox and a CA certificate. It has no apt, no
/// keyring, no user database and no subordinate IDs. Its top is the project's home directory.
struct BareHost<'a> {
    project: &'a Project,
    /// The only source of packages. It uses HTTPS, as the real service does.
    snapshots: SnapshotService,
}

impl<'a> BareHost<'a> {
    /// The environment variable `STORE_TEST_PROGRAM` can name another `store` binary to install, such
    /// as the statically linked release.
    fn new(project: &'a Project) -> Self {
        let authority = Project::empty();
        authority.make_certificates();
        let snapshots = SnapshotService::with_tls(&authority.path("server.pem"));
        snapshots.import_fixture();

        let store = env::var_os("STORE_TEST_PROGRAM").unwrap_or_else(|| STORE.into());
        let busybox = UnpackedPackage::new("busybox", "busybox-static").directory;
        let mut install = project.program("sh");
        install
            .current_dir(project.home())
            .env("STORE", fs::canonicalize(store).unwrap())
            .env("BUSYBOX", busybox.join("usr/bin/busybox"))
            .env("AUTHORITY", authority.path("authority.pem"))
            .env("USER_ID", NOBODY.to_string());
        Run::of(install.args(["-ec", include_str!("greet/install.sh")])).succeeds();
        Self { project, snapshots }
    }

    /// Runs a shell script in the project directory, as the user `nobody`.
    fn run(&self, script: &str) -> Run {
        let mut enter = Command::new("unshare");
        enter
            .current_dir(self.project.home())
            .stdin(Stdio::null())
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", "/home/user")
            .env("STORE_ARCHIVE", &self.snapshots.url);
        enter.args(["--mount", "--propagation=private", "bin/sh", "-ec"]);
        Run::of(enter.args([include_str!("greet/enter.sh"), "enter", &NOBODY.to_string(), script]))
    }
}

/// The agent is the program that `store` runs as the first process of a VM. It starts before the VM's
/// root file system is mounted, so it must not ask for a dynamic loader.
#[test]
fn the_agent_needs_no_c_library() {
    // These are types of ELF segments. `PT_INTERP` names the dynamic loader.
    const PT_LOAD: usize = 1;
    const PT_INTERP: usize = 3;
    let agent = fs::read(env!("STORE_AGENT")).unwrap();
    assert!(agent.starts_with(b"\x7fELF\x02\x01"), "the agent is not a 64-bit little-endian ELF");
    let integer_at = |offset: usize, size: usize| {
        agent[offset..offset + size]
            .iter()
            .rfold(0_usize, |value, byte| (value << 8) | usize::from(*byte))
    };
    // The ELF header locates the table of segments. Each entry starts with the segment's type.
    let table_offset = integer_at(0x20, 8);
    let entry_size = integer_at(0x36, 2);
    let entry_count = integer_at(0x38, 2);
    let types: Vec<usize> =
        (0..entry_count).map(|index| integer_at(table_offset + index * entry_size, 4)).collect();
    assert!(types.contains(&PT_LOAD) && !types.contains(&PT_INTERP), "{types:?}");
}
