//! Tests of `store run --cache`, which replays a command's output and files when its inputs have
//! not changed.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use super::{IS_LUCKY, run, run_unluckily};
use crate::support::{Project, Run, nonce};

/// A command that prints a new value on every run, so that equal output proves a cache hit.
const PRINT_RANDOM: &str = "cat /proc/sys/kernel/random/uuid";

#[test]
fn a_hit_replays_the_streams_and_the_outputs() {
    let project = Project::with_packages();
    project.write("src/a", nonce().to_string());
    let flags = "--cache --input . --output out --output src/made";
    let script = format!(
        "mkdir out; {PRINT_RANDOM} | tee out/x; printf '\\0\\377' >&2; install out/x src/made; ln -s x out/l"
    );
    let first = run(&project, flags, &script).succeeds();
    let inode = project.path("out/x").metadata().unwrap().ino();
    // The outputs now lie inside the input directory, but they are not part of the cache key.
    let second = run(&project, flags, &script).succeeds();
    assert_eq!((&second.stdout, &*second.stderr), (&first.stdout, "\0\u{fffd}"));
    assert_eq!(project.path("out/x").metadata().unwrap().ino(), inode);

    project.shell("rm -r out; echo other >src/made; touch src/a; chmod 600 src/a");
    assert_eq!(run(&project, flags, &script).succeeds().stdout, first.stdout);
    assert_eq!(project.read("out/l") + &project.read("src/made"), first.stdout.repeat(2));
    let made = project.path("src/made").metadata().unwrap();
    assert!(made.mode() & 0o700 == 0o700 && made.mtime() > 1 << 30 && made.nlink() == 1);
    assert_ne!(run(&project, &format!("{flags} --rerun"), &script).succeeds().stdout, first.stdout);
}

#[test]
fn everything_the_command_can_see_is_in_its_cache_key() {
    let project = Project::with_packages();
    let mut seen = Vec::new();
    let script = format!("{PRINT_RANDOM} # {}", nonce());
    project.shell("mkdir d; echo 1 >d/a; echo 1 >b");
    let changes = [
        ("true", "--input d"),
        ("echo 2 >d/a", "--input d"),
        ("chmod +x d/a", "--input d"),
        ("mv d/a d/c", "--input d"),
        ("mkdir d/e", "--input d"),
        ("ln -s c d/l", "--input d"),
        ("ln -sfn e d/l", "--input d"),
        ("mv d f", "--input f"),
        ("true", "--input b"),
        ("true", "--input b --output b"),
        ("true", "--input b --env A=1"),
        ("true", "--input b --env A=2"),
        ("true", "--input b -p hello"),
    ];
    for (change, flags) in changes {
        project.shell(change);
        let [first, again] =
            [0; 2].map(|_| run(&project, &format!("--cache {flags}"), &script).succeeds().stdout);
        assert!(first == again && !seen.contains(&first), "{change}; {flags}");
        seen.push(first);
    }
    // An input's permissions and modification time are not in the key, so the command sees fixed ones.
    project.shell("chmod 600 b");
    assert_eq!(run(&project, "--cache --input b", "stat -c '%a %Y' b").stdout, "644 315619200\n");

    let run_with_stdin = |text: &str, flags: &[&str]| {
        let mut command = project.command(&[&["run", "--cache"], flags, &["cat"]].concat());
        Run::of(command.stdin(File::open(project.write("typed", text).path("typed")).unwrap()))
            .succeeds()
    };
    assert_eq!(["1", "2"].map(|text| run_with_stdin(text, &["--input", "-"]).stdout), ["1", "2"]);
    let undeclared = run_with_stdin("1", &[]);
    assert!(undeclared.stdout.is_empty() && undeclared.stderr.contains("--input -"));
}

#[test]
fn an_object_file_among_the_inputs_is_older_than_its_source() {
    let project = Project::with_packages();
    // Modification times are not in the cache key. So `make` must find every object file out of date,
    // or it could use a stale one.
    project.write("a.c", "int a;").write("a.o", "\x7fELF\0");
    run(&project, "--cache --input .", "test a.c -nt a.o").succeeds();
}

#[test]
fn a_failure_is_not_cached_and_invalidates_an_earlier_pass() {
    let project = Project::with_packages();
    for (flags, end, status) in [("--cache", "exit 3", 3), ("--cache --output absent", "true", 1)] {
        let [first_output, second_output] = [0; 2].map(|_| {
            run(&project, flags, &format!("{PRINT_RANDOM}; {end}")).fails(status, &[]).stdout
        });
        assert_ne!(first_output, second_output);
    }
    for failure in ["exit 1", "rm out"] {
        let script = format!("{PRINT_RANDOM}; touch out; {IS_LUCKY} || {failure} # {}", nonce());
        let first = run(&project, "--cache --output out", &script).succeeds().stdout;
        let unlucky = |flags: &[&str]| {
            let words = [&["run", "--cache", "--output", "out"], flags, &["bash", "-ec", &script]];
            run_unluckily(&project, &words.concat())
        };
        assert_eq!(unlucky(&[]).succeeds().stdout, first);
        unlucky(&["--rerun"]).fails(1, &[]);
        unlucky(&[]).fails(1, &[]);
    }
}

#[test]
fn a_run_with_a_secret_is_neither_replayed_nor_stored() {
    let project = Project::with_packages();
    let number = nonce();
    // The script changes the secret's case, so searching the output for the secret would not find
    // it.
    let script = format!("echo $T {number} | tr a-z A-Z | tee out");
    for secret in ["first", "second"] {
        let words = ["run", "--cache", "--output", "out", "--secret-env", "T", "sh", "-c", &script];
        let result = Run::of(project.command(&words).env("T", secret)).fails(0, &["never cached"]);
        let expected = format!("{} {number}\n", secret.to_uppercase());
        assert_eq!([&result.stdout, &project.read("out")], [&expected; 2]);
        let blob = format!("blobs/{}", blake3::hash(expected.as_bytes()));
        assert!(!project.store_directory.join(blob).exists());
    }
}

#[test]
fn the_users_files_stay_private_and_out_of_the_store() {
    let project = Project::with_packages();
    let secret = nonce().to_string();
    // The first round runs the command, and the second replays it.
    let script = "echo new >d/edited; umask 77; echo key >d/made";
    for _ in 0..2 {
        project.shell(&format!(
            "mkdir -p d; rm -f d/*; umask 77; echo old >d/edited; echo {secret} >d/.env"
        ));
        run(&project, "--cache --input d --output d", script).succeeds();
        assert_eq!(project.shell("stat -c %a d/*; cat d/*"), "600\n600\nnew\nkey\n");
    }
    assert!(
        !project
            .store_directory
            .join(format!("blobs/{}", blake3::hash(format!("{secret}\n").as_bytes())))
            .exists()
    );
}

#[test]
fn inputs_are_hashed_after_stdin_ends_and_merged_streams_keep_their_order() {
    let project = Project::with_packages();
    let store = format!("'{}' --offline run --cache --env N={}", crate::support::STORE, nonce());
    let cat = format!("{store} --input f --input - cat f");
    // This is more than a pipe holds, so it ends only when `store` is reading its standard input. By
    // then `store` has hashed `f` once.
    let fill_pipe = "head -c 2M /dev/zero";
    project.shell(&format!("echo old >f; {fill_pipe} | {cat}"));
    let edit_late = format!("({fill_pipe}; echo new >f) | {cat}");
    assert_eq!(project.shell(&edit_late), "new\n");
    let both = format!("{store} sh -c 'for i in 1 2; do echo o$i; echo e$i >&2; done' 2>&1");
    assert_eq!(project.shell(&format!("{both}; {both}")), "o1\ne1\no2\ne2\n".repeat(2));
    assert_eq!(project.shell(&format!("{store} seq 5 >/dev/full || echo $?")), "1\n");
}
