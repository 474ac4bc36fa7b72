//! Tests that the store survives a killed process, a power cut, a full disk and damaged files.
//!
//! After each fault, either every object verifies and the next command works, or the command's
//! error says how to repair the store.

use std::fs;
use std::path::{Path, PathBuf};

use store_core::{Store, files};

use crate::support::{Project, Run, STORE, assert_store_verifies, kill_at_syscall, nonce};

/// The command that an error about a damaged store must suggest.
const REPAIR: &str = "store verify --repair";
/// An expression for four derivations that use `./tree`. Their builder is built in, so they need no
/// sandbox and no Debian root file system.
const GRAPH: &str = r#"let debian = import <store/pkgs/debian.nix>;
  link = name: below: debian.builtin "debian-package" { inherit name below; packages = name; tree = ./tree; };
  in link "top" [ (link "left" (link "leaf" "")) (link "right" "") ]"#;

/// Writes the directory `name` with `files` numbered files, which have equal contents in pairs. The
/// directory also gets a file with unique contents (`own`), an empty file and a dangling symlink.
fn write_tree(project: &Project, name: &str, files: usize) {
    for number in 0..files {
        project.write(format!("{name}/{}/{number}", number % 3), format!("{}", number / 2));
    }
    project.write(format!("{name}/own"), name).write(format!("{name}/empty"), "");
    project.shell(&format!("ln -s nowhere {name}/link"));
}

/// Runs `store` with `args` as often as `points` says. Each run is killed just before a different
/// system call that changes a file. Every run starts from a copy of the store's current state.
///
/// After each kill, the same command must succeed and leave a valid store, and `check_result` must
/// pass.
fn check_survives_kills(project: &Project, args: &[&str], points: usize, check_result: impl Fn()) {
    let initial_store = project.home().join("saved");
    let copy = |from: &Path, to: &Path| {
        files::remove(to).unwrap();
        Run::of(project.program("cp").arg("-a").args([from, to])).succeeds();
    };
    copy(&project.store_directory, &initial_store);
    let calls = kill_at_syscall(&mut project.command(args), usize::MAX);
    assert!(calls >= points, "the command makes only {calls} calls that change files");
    for point in kill_points(calls, points) {
        copy(&initial_store, &project.store_directory);
        kill_at_syscall(&mut project.command(args), point);
        eprintln!("killed before call {point} of {calls}");
        if !args.contains(&"--repair") {
            assert_store_verifies(&project.store_directory);
        }
        project.store(args).succeeds();
        assert_store_verifies(&project.store_directory);
        assert_eq!(fs::read_dir(project.store_directory.join("tmp")).unwrap().count(), 0);
        check_result();
    }
}

/// Chooses `points` system call numbers between 1 and `calls`, one from each of `points` equal
/// ranges. The choice is pseudo-random, and the same in every run.
fn kill_points(calls: usize, points: usize) -> impl Iterator<Item = usize> {
    (0..points).map(move |part| {
        let start = calls * part / points;
        let end = calls * (part + 1) / points;
        // Multiplying by a large odd number scatters the offsets within the ranges.
        1 + start + (part.wrapping_mul(0x9e37_79b9) >> 7) % (end - start).max(1)
    })
}

/// Returns the number of entries in a subdirectory of the store directory. `store` has the objects,
/// and `records` has one file of metadata for each object.
fn count_entries(project: &Project, directory: &str) -> usize {
    fs::read_dir(project.store_directory.join(directory)).unwrap().count()
}

#[test]
fn adding_and_realising_survive_a_kill_anywhere() {
    let project = Project::empty();
    write_tree(&project, "tree", 6);
    project.write("default.nix", GRAPH).store(&["gc"]).succeeds();
    check_survives_kills(&project, &["build"], 120, || {
        assert_eq!(project.read("result/nix-support/debian-packages"), "top\n");
        assert_eq!(count_entries(&project, "records"), 9);
    });
}

#[test]
fn garbage_collection_survives_a_kill_anywhere() {
    let project = Project::empty();
    write_tree(&project, "tree", 6);
    write_tree(&project, "garbage", 12);
    project.write("default.nix", GRAPH).store(&["build"]).succeeds();
    project
        .store(&["build", "--no-link", &GRAPH.replace("./tree", "./garbage").replace("\"l", "\"x")])
        .succeeds();
    check_survives_kills(&project, &["gc"], 60, || {
        assert_eq!(project.read("result/nix-support/debian-packages"), "top\n");
        assert_eq!([count_entries(&project, "records"), count_entries(&project, "store")], [6, 6]);
    });
}

#[test]
fn importing_survives_a_kill_anywhere() {
    let project = Project::empty();
    write_tree(&project, "tree", 70);
    let top = project.store(&["eval", "--raw", &format!("({GRAPH}).drvPath")]).succeeds().stdout;
    project.store(&["export", &top, "-o", "all.tar.zst"]).succeeds();
    project.store(&["gc"]).succeeds();
    check_survives_kills(&project, &["import", "all.tar.zst"], 60, || {
        assert_eq!(count_entries(&project, "records"), 5);
    });
}

#[test]
fn repairing_survives_a_kill_anywhere() {
    let project = Project::empty();
    write_tree(&project, "tree", 6);
    let tree = project.store(&["add", "tree"]).succeeds().path();
    files::set_mode(&tree, 0o755).unwrap();
    fs::remove_file(tree.join("own")).unwrap();
    check_survives_kills(&project, &["verify", "--repair"], 40, || {
        assert_eq!(fs::read(tree.join("own")).unwrap(), b"tree");
    });
}

#[test]
fn a_sandboxed_build_survives_a_kill_anywhere() {
    let project = Project::with_own_base();
    let expression = |number: usize| {
        format!(
            r#"pkgs.runCommand "two" {{ outputs = [ "out" "dev" ]; text = pkgs.writeText "text" "{number}"; }}
                 "mkdir $out; echo $out $text > $out/self; cp $text $out/copy; echo $out > $dev""#
        )
    };
    let calls = kill_at_syscall(&mut project.command(&["build", "-E", &expression(0)]), usize::MAX);
    let store = Store::open_unpinned(&project.store_directory).unwrap();
    for point in kill_points(calls, 40) {
        let before = store.paths().unwrap();
        let args = ["build", "-E", &expression(point)];
        let verify_new = || {
            let new: Vec<_> =
                store.paths().unwrap().into_iter().filter(|path| !before.contains(path)).collect();
            assert_eq!(
                store_core::Verifier::new(&store).verify(&new, || ()).unwrap(),
                [],
                "killed before call {point}"
            );
        };
        kill_at_syscall(&mut project.command(&args), point);
        verify_new();
        project.store(&args).succeeds();
        verify_new();
        assert_eq!(project.read("result/copy"), point.to_string());
    }
}

#[test]
fn a_store_on_a_guests_disk_survives_power_cuts() {
    let project = Project::with_packages();
    Run::of(project.program("strip").args([STORE, "-o", "program"])).succeeds();
    let spec = include_str!("specs/power-loss.nix");
    project.write("default.nix", spec).store(&["vm", "--rerun"]).succeeds();
}

#[test]
fn a_full_disk_damages_nothing_and_gc_frees_space() {
    let project = Project::empty();
    write_tree(&project, "tree", 6);
    project.write("default.nix", GRAPH);
    let script = r#"
        store=$1; mkdir "$STORE_ROOT"; mount -t tmpfs -o size=4m,nr_inodes=400 tmpfs "$STORE_ROOT"
        $store build >/dev/null
        for exhaust in "head -c 9M /dev/zero > '$STORE_ROOT/filler'" "cd '$STORE_ROOT' && seq -f filler%g 400 | xargs touch"; do
            head -c 1M /dev/urandom > garbage; $store add garbage tree/* >/dev/null
            (eval "$exhaust") 2>/dev/null || true
            head -c 500K /dev/urandom > new
            $store add new 2>&1 | grep -c 'store gc' || true
            $store verify | cut -d: -f2
            $store gc | cut -d' ' -f1
            $store add new >/dev/null; $store verify | cut -d: -f2
            rm "$STORE_ROOT"/filler*
        done
        cat result/nix-support/debian-packages"#;
    let mut command = project.program("unshare");
    let run =
        Run::of(command.args(["--map-root-user", "--mount", "sh", "-ec", script, "-", STORE]));
    assert_eq!(run.succeeds().stdout, "1\n 0 damaged\nremoved\n 0 damaged\n".repeat(2) + "top\n");
}

/// Creates a project and builds a `result` that refers to another output, `data`. Returns the
/// project and the real path of `data`.
fn built_project() -> (Project, PathBuf) {
    let project = Project::with_own_base();
    let expression = format!(
        r#"{{ pkgs, n ? "" }}: let data = pkgs.runCommand "data" {{ }} "mkdir $out; echo {} > $out/file";
           in pkgs.runCommand "user" {{ inherit n; }} "echo ${{data}} $n > $out""#,
        nonce()
    );
    project.write("default.nix", expression).store(&["build"]).succeeds();
    let data =
        project.store_directory.join(project.read("result").trim().strip_prefix("/nix/").unwrap());
    (project, data)
}

#[test]
fn verify_reports_and_repairs_each_kind_of_damage() {
    let (project, data) = built_project();
    let name = data.file_name().unwrap().to_str().unwrap();
    let text = fs::read(data.join("file")).unwrap();
    // Each row has a shell command that causes damage, the problem that `store verify` must report,
    // and whether `store build` notices the damage too. A blob is the hard link in `blobs/` through
    // which files with equal contents are deduplicated.
    for (harm, problem, stops_builds) in [
        ("chmod u+w $data/file; echo x >> $data/file", "file changed", true),
        ("chmod u+w $data; rm $data/file", "file was removed", true),
        ("chmod u+w $data; touch $data/more", "more was added", true),
        ("chmod u+w $data; rm -r $data", "it was deleted", true),
        ("truncate -s 30 records/$name", "its record cannot be read", true),
        ("rm records/$name", "which it needs, is missing", true),
        ("find blobs -samefile $data/file -delete", "the blob of data/file is missing", false),
        // Like bit rot, this change keeps the file's size and modification time.
        (
            "chmod u+w $data/file; printf x 1<> $data/file; touch -d @1 $data/file",
            "file changed",
            false,
        ),
    ] {
        project.shell(&format!("cd \"$STORE_ROOT\"; name={name}; data=store/$name; {harm}"));
        if stops_builds {
            project.store(&["build"]).fails(3, &["is damaged", REPAIR]);
        }
        let found = project.store(&["verify", "result"]).fails(1, &[REPAIR]).stdout;
        assert!(found.contains(problem), "{harm}: {found}");
        let repaired = project.store(&["verify", "--repair", "result"]).succeeds().stdout;
        assert!(repaired.contains("; repaired"), "{harm}: {repaired}");
        project.store(&["verify", "result"]).succeeds();
        assert_eq!(fs::read(data.join("file")).unwrap(), text, "{harm}");
        assert_eq!(project.store(&["build"]).succeeds().work(), [""; 0], "{harm}");
    }
}

#[test]
fn a_build_refuses_a_damaged_input() {
    let (project, data) = built_project();
    project.shell(&format!("f='{}/file'; chmod u+w \"$f\"; printf x 1<> \"$f\"", data.display()));
    project.store(&["build", "--argstr", "n", "1"]).fails(3, &["-data is damaged", REPAIR]);
}

#[test]
fn an_unrepairable_object_is_removed_together_with_its_referrers() {
    let project = Project::empty();
    let expression = r#"builtins.toFile "user" "${./source}""#;
    let user =
        project.write("source", "good").store(&["eval", "--raw", expression]).succeeds().stdout;
    let source = project.store(&["add", "source"]).succeeds().path();
    files::set_mode(&source, 0o644).unwrap();
    fs::write(&source, "evil").unwrap();
    // A new object with the original contents must not be deduplicated against the damaged file.
    let twin = project.write("twin/a", "good").store(&["add", "twin"]).succeeds().path();
    assert_eq!(fs::read(twin.join("a")).unwrap(), b"good");
    project.store(&["verify", "--repair"]).succeeds();
    assert_eq!(fs::read(&source).unwrap(), b"good");

    files::set_mode(&source, 0o644).unwrap();
    fs::write(&source, "evil").unwrap();
    let removed =
        project.store(&["verify", "--repair", "--json"]).succeeds().json()["removed"].clone();
    assert_eq!(removed.as_array().unwrap().len(), 3, "{removed}");
    assert!(removed.as_array().unwrap().contains(&user.as_str().into()));
    project.store(&["eval", expression]).succeeds();
    assert_eq!(fs::read(&source).unwrap(), b"good");
    assert_store_verifies(&project.store_directory);
}

#[test]
fn an_output_with_its_own_hash_in_a_file_name_verifies() {
    let project = Project::with_own_base();
    let script = r#"pkgs.runCommand "own" {} "mkdir $out; touch $out/$(basename $out) $out/{0,5,a,g,l,p,z}""#;
    project.store(&["build", "-E", script]).succeeds();
    project.store(&["verify", "result"]).succeeds();
    project.store(&["export", "result", "-o", "result/../x"]).fails(2, &["leads into the store"]);
}

#[test]
fn a_new_file_is_not_deduplicated_against_a_silently_corrupted_file() {
    let project = Project::empty();
    let old = project.write("old", "payload").store(&["add", "old"]).succeeds().path();
    project.shell(&format!(
        "f='{}'; chmod u+w \"$f\"; printf PAYLOAD >\"$f\"; chmod u-w \"$f\"; touch -d @1 \"$f\"",
        old.display()
    ));
    let new = project.write("new", "payload").store(&["add", "new"]).succeeds().path();
    assert_eq!(fs::read(new).unwrap(), b"payload");
    project.store(&["verify", "--repair"]).succeeds();
    assert_eq!(fs::read(old).unwrap(), b"payload");

    fs::write(project.store_directory.join("format"), "").unwrap();
    project.store(&["gc"]).fails(3, &["has lost its format's version", "echo 1 > "]);
}

#[test]
fn a_damaged_sandbox_root_file_system_is_detected_and_recreated() {
    let project = Project::with_own_base();
    project.shell("rm \"$STORE_ROOT\"/cache/roots/*/usr/bin/tac");
    let found = project.store(&["verify"]).fails(1, &["store verify --repair"]);
    assert!(found.stdout.contains("in its copy for sandboxes, usr/bin/tac"), "{}", found.stdout);
    project.store(&["verify", "--repair"]).succeeds();
    project
        .store(&["build", "-E", r#"pkgs.runCommand "back" {} "tac /etc/passwd > $out""#])
        .succeeds();
    project.store(&["verify"]).succeeds();
    project.store(&["gc", "--max-size", "1"]).succeeds();
    let again =
        project.store(&["build", "-E", r#"pkgs.runCommand "back" {} "tac /etc/passwd > $out""#]);
    assert_eq!(again.succeeds().work(), [""; 0]);
}
