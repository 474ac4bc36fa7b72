//! Tests that every flag, setting and option is either part of a cache key, or is listed here with
//! the reason why it cannot change a verdict (whether a test or a command passes). Adding a flag, setting
//! or option fails these tests until it is put into one of the lists.
//!
//! The options of a machine need no list. The driver, which is the part of `store` that runs a system
//! test, sees only the derivation that the test's Nix file (its spec) evaluates to. So a machine's option
//! can act only by changing that derivation, which is the cache key.

use std::collections::BTreeSet;

use crate::cases::{printed, script_only};
use crate::images::make_layout;
use crate::support::{Project, Run, STORE, nonce};

/// The commands that can answer from a cached verdict.
const CACHING_COMMANDS: &str = "build converge forks run suite vm";
/// The other commands. None of them runs a test or a command of the user's.
const OTHER_COMMANDS: &str = "add completions coverage doctor eval export fetch gc graph help import init \
    key lock log man mount path-info push repl serve stubs verify why-depends";

/// Commands, and those of their flags that are part of the cache key.
const FLAGS_IN_KEY: &[(&str, &str)] = &[
    // These change what is evaluated, and so the derivation.
    (CACHING_COMMANDS, "--expr --attr --arg --argstr --include --coverage --variant --replace"),
    ("converge forks vm", "--accel --backend"),
    ("vm", "--interactive"),
    ("converge", "--plan --pairwise"),
    // These choose the kernel that containers run on.
    ("build vm", "--remote --remote-instance --remote-property"),
    ("run", "--package --input --output --env --vm --kernel --image"),
    // The key of each test of a suite covers the test's inputs, the instrumented program and the limits.
    ("suite", "--test-suite --goal --32 --64 --use-gcov"),
    ("suite", "--timelimit-per-run --memlimit --cpu-cores --max-processes --max-disk"),
];

/// Commands, flags of theirs that are not part of the cache key, and why they need not be.
const FLAGS_NOT_IN_KEY: &[(&str, &str, &str)] = &[
    (
        CACHING_COMMANDS,
        "--help --version --show-trace --json --explain --print-build-logs --verbose --out-link --no-link",
        "They change only what is shown.",
    ),
    (
        CACHING_COMMANDS,
        "--root --mirrors --archive --keyring --substituter --trusted-key --secret-key --locked --offline",
        "They choose where objects come from. The lock file and signatures decide the objects' contents.",
    ),
    (
        CACHING_COMMANDS,
        "--registry-mirror --image-builder",
        "They choose where a container image comes from. The digests of its layers are in the key.",
    ),
    (
        CACHING_COMMANDS,
        "--jobs --keep-going --dry-run",
        "They decide when something runs, not how.",
    ),
    (
        CACHING_COMMANDS,
        "--rerun --cold --check --repeat --pcap",
        "With them, no cached pass is used.",
    ),
    (
        CACHING_COMMANDS,
        "--fail-under",
        "The coverage in the report is compared with it on every run, even for a cached pass.",
    ),
    ("build vm", "--debug --keep-failed", "They act only after a failure."),
    (
        "vm",
        "--case --shard",
        "Each case has its own key, and a pass of some cases never counts as a pass of the whole test.",
    ),
    (
        "build vm",
        "--timeout --max-silent-time --max-memory --max-processes --max-log-size --remote-timeout",
        "They protect the host or the cluster from a runaway build, and do not change its output.",
    ),
    (
        "build vm",
        "--remote-header --remote-ca --remote-cert --remote-key --remote-root",
        "They say how to reach a cluster and where it keeps its store.",
    ),
    ("forks", "--socket --until-eof", "They say how clients connect."),
    ("run", "--cache", "It turns the cache on."),
    ("run", "--secret-env", "A run that has secrets is never cached."),
    (
        "suite",
        "--output --results-format --reduction --reduction-output --no-stop-on-success \
         --no-individual-test-coverage --no-plots --no-isolation --no-runexec",
        "The score and the files are worked out each time from the results of the single tests.",
    ),
];

/// The keys of `config.toml`. Each is the default of a flag in [`FLAGS_NOT_IN_KEY`], except for
/// `max-size`, which decides only how long results are kept.
const SETTINGS: &str = "root max-size mirrors archive keyring registry-mirror image-builder substituters trusted-keys secret-key limits";

/// For each option of a test that is part of the key, a value that has to change the key.
const TEST_OPTIONS_IN_KEY: &[(&str, &str)] = &[
    ("cache", "cache = false;"),
    ("cases", "cases.a = \"pass\";"),
    ("cases.NAME.steps", "cases.one.steps = lib.mkForce [ \"1\" \"2\" ];"),
    ("cases.NAME.timeout", "cases.one = lib.mkForce { steps = \"1\"; timeout = 5; };"),
    ("defaults", "defaults.virtualisation.cores = 2;"),
    ("enableOCR", "enableOCR = true;"),
    ("enableProbes", "enableProbes = true;"),
    ("extraPythonPackages", "extraPythonPackages = [ pkgs.curl ];"),
    ("globalTimeout", "globalTimeout = 7;"),
    ("name", "name = \"other\";"),
    ("nodes", "nodes.other = { };"),
    ("replacements", "replacements.tool = old: old.overrideAttrs { x = 1; };"),
    ("skipLint", "skipLint = true;"),
    ("skipTypeCheck", "skipTypeCheck = true;"),
    ("testScript", "testScript = lib.mkForce \"other\";"),
    ("variants", "variants.debug = [ \"tool\" ];"),
];
/// The same for the options that say how to read a Compose file.
const COMPOSE_OPTIONS_IN_KEY: &[(&str, &str)] = &[
    ("compose", "compose = lib.mkForce null;"),
    ("compose.environment", "compose.environment.WORD = \"other\";"),
    ("compose.files", "compose.files = [ ./override.yaml ];"),
    ("compose.profiles", "compose.profiles = [ \"extra\" ];"),
];
/// `meta` never reaches the driver. `repositories` only adds to `pkgs`, and a package that is used is in the key.
const TEST_OPTIONS_NOT_IN_KEY: &str = "meta repositories";

/// Splits `text` at whitespace.
fn words(text: &str) -> BTreeSet<&str> {
    text.split_whitespace().collect()
}

/// Returns the output of `store COMMAND --help`.
fn help(project: &Project, command: &[&str]) -> String {
    project.store(&[command, &["--help"]].concat()).succeeds().stdout
}

/// Returns the long flags that a help text describes.
fn flags_in(help: &str) -> Vec<&str> {
    let lines = help.lines().map(str::trim_start).filter(|line| line.starts_with('-'));
    lines.filter_map(|line| line.split_whitespace().find(|word| word.starts_with("--"))).collect()
}

#[test]
fn every_flag_and_setting_is_in_the_key_or_cannot_change_a_verdict() {
    let project = Project::empty();
    let top = help(&project, &[]);
    let commands = top
        .split("\n\n")
        .filter_map(|part| Some(part.split_once(" commands:\n")?.1))
        .collect::<Vec<_>>()
        .join("\n");
    let commands: BTreeSet<_> =
        commands.lines().flat_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(commands, &words(CACHING_COMMANDS) | &words(OTHER_COMMANDS));

    let not_in_key = FLAGS_NOT_IN_KEY.iter().map(|&(commands, flags, _reason)| (commands, flags));
    let groups: Vec<_> = FLAGS_IN_KEY.iter().copied().chain(not_in_key).collect();
    let mut unused: BTreeSet<_> = groups.iter().flat_map(|(_, flags)| words(flags)).collect();
    for command in words(CACHING_COMMANDS) {
        for flag in flags_in(&help(&project, &[command])) {
            let lists = groups.iter().filter(|(commands, flags)| {
                words(commands).contains(command) && words(flags).contains(flag)
            });
            assert_eq!(
                lists.count(),
                1,
                "can `store {command} {flag}` change a verdict? List it once"
            );
            unused.remove(flag);
        }
    }
    assert_eq!(unused, BTreeSet::new(), "these flags no longer exist");

    // The error for an unknown setting names all the known ones.
    project.write("../.config/store/config.toml", "unknown = 1");
    let error = project.store(&["eval", "1"]).fails(2, &["expected one of"]).stderr;
    let known = error.split("expected one of").nth(1).unwrap().split('`').skip(1).step_by(2);
    assert_eq!(known.collect::<BTreeSet<_>>(), words(SETTINGS));
}

/// Returns the names of the options in one table of the reference, which is generated from the modules.
fn options_under(heading: &str) -> BTreeSet<&'static str> {
    let reference = include_str!("../../../docs/reference/options.md");
    let section = reference.split("\n## ").find_map(|part| part.strip_prefix(heading)).unwrap();
    section.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect()
}

/// Asserts that each of `changes`, added to the module `base`, gives a different derivation. A
/// change is an option's name and a definition. `run` is the Nix function that turns a spec into a
/// derivation.
#[track_caller]
fn assert_each_changes_key(project: &Project, run: &str, base: &str, changes: &[(&str, &str)]) {
    let key = |change| {
        format!(
            "({run} {{ imports = [ ({base}) ({{ pkgs, lib, ... }}: {{ {change} }}) ]; }}).drvPath"
        )
    };
    let keys: Vec<_> =
        [""].into_iter().chain(changes.iter().map(|(_, change)| *change)).map(key).collect();
    let keys = project
        .store(&["eval", "--json", "-E", &format!("[ {} ]", keys.join(" "))])
        .succeeds()
        .json();
    for (index, (option, _)) in changes.iter().enumerate() {
        assert_ne!(keys[index + 1], keys[0], "{option} does not change the cache key");
    }
}

#[test]
fn every_option_of_a_test_is_in_the_key_or_cannot_change_a_verdict() {
    let listed: BTreeSet<_> = TEST_OPTIONS_IN_KEY
        .iter()
        .chain(COMPOSE_OPTIONS_IN_KEY)
        .map(|(option, _)| *option)
        .collect();
    assert_eq!(options_under("A spec\n"), &listed | &words(TEST_OPTIONS_NOT_IN_KEY));

    let project = Project::with_packages();
    let base = r#"{ pkgs, ... }: {
      nodes.machine.environment.systemPackages = [ (pkgs.runCommand "tool" { } "mkdir $out") ];
      testScript = "pass";
      cases.one.steps = "1";
    }"#;
    assert_each_changes_key(&project, "pkgs.runTest", base, TEST_OPTIONS_IN_KEY);

    make_layout(&project, "layout", &["touch file"]);
    let services = "services: { a: { image: a, command: '${WORD:-word}' }, b: { image: b, command: b, profiles: [extra] } }";
    project
        .write("compose.yaml", services)
        .write("override.yaml", "services: { a: { user: other } }");
    let base = r#"{ compose.files = [ ./compose.yaml ]; defaults.image.from = ./layout; nodes.c = { }; testScript = ""; }"#;
    assert_each_changes_key(&project, "pkgs.runTest", base, COMPOSE_OPTIONS_IN_KEY);
}

#[test]
fn every_option_of_converge_is_in_the_key() {
    let project = Project::with_packages();
    let mut unchecked = options_under("A spec of `store converge`\n");
    project.write("site.pp", "").write("other.pp", "# other").write("hiera.yaml", "version: 5");
    project.write("mine/app/manifests/init.pp", "").write("hosts", "web");
    project.write("site.yml", "[]").write("other.yml", "[ ]");
    let mut check = |base: &str, changes: &[(&str, &str)]| {
        assert_each_changes_key(&project, "pkgs.runConverge", base, changes);
        unchecked.retain(|option| changes.iter().all(|(checked, _)| checked != option));
    };
    let actions = r#"{ actions.a.run = "1"; actions.b.run = "2"; }"#;
    check(
        actions,
        &[
            ("actions", r#"actions.c = "3";"#),
            ("actions.NAME.after", r#"actions.b = lib.mkForce { run = "2"; after = [ "a" ]; };"#),
            ("actions.NAME.run", r#"actions.b = lib.mkForce "4";"#),
            ("downloads", r#"downloads."http://example.org/a" = ./hosts;"#),
            ("ignore.defaults", "ignore.defaults = false;"),
            ("machine", "machine.virtualisation.cores = 2;"),
            ("name", r#"name = "other";"#),
            ("pairwise", "pairwise = true;"),
            ("reuseMachine", "reuseMachine = false;"),
            ("timeout", "timeout = 7;"),
        ],
    );
    check(
        "{ puppet.manifest = ./site.pp; }",
        &[
            ("puppet.hiera", "puppet.hiera = ./hiera.yaml;"),
            ("puppet.manifest", "puppet.manifest = lib.mkForce ./other.pp;"),
            ("puppet.modules", "puppet.modules = ./mine;"),
        ],
    );
    check(
        "{ ansible.playbook = ./site.yml; }",
        &[
            ("ansible.extraVars", "ansible.extraVars.a = 1;"),
            ("ansible.folder", "ansible.folder = ./.;"),
            ("ansible.host", r#"ansible.host = "web";"#),
            ("ansible.inventory", "ansible.inventory = ./hosts;"),
            ("ansible.playbook", "ansible.playbook = lib.mkForce ./other.yml;"),
        ],
    );
    // The remaining options are lists of patterns to ignore.
    let changes: Vec<_> = unchecked.iter().map(|option| format!("{option} = [ \"x\" ];")).collect();
    let changes: Vec<_> =
        unchecked.iter().copied().zip(changes.iter().map(String::as_str)).collect();
    assert!(unchecked.iter().all(|option| option.starts_with("ignore.")), "{unchecked:?}");
    assert_each_changes_key(&project, "pkgs.runConverge", actions, &changes);
}

#[test]
fn the_accelerator_and_the_host_of_containers_are_in_the_key() {
    let project = Project::with_packages();
    let spec = format!("{{ nodes.m.systemd.enable = false; testScript = \"{}\"; }}", nonce());
    project.write("default.nix", spec);
    let key = |prefix: &[&str], flags: &str| {
        let words = [prefix, &[STORE, "vm", "--offline", "--dry-run", "--json"]].concat();
        let mut command = project.program(words[0]);
        let work =
            Run::of(command.args(&words[1..]).args(flags.split_whitespace())).succeeds().json();
        let test = work.as_array().unwrap().iter().find(|item| item["action"] == "test").unwrap();
        test["drvPath"].as_str().unwrap().to_owned()
    };
    let on_cluster = "--backend container --remote unix:absent";
    let keys = [
        key(&[], ""),
        key(&[], "--accel tcg"),
        key(&[], "--accel kvm"),
        key(&[], "--backend container"),
        key(&["unshare", "--user", "--map-root-user"], "--backend container"),
        key(&[], on_cluster),
        key(&[], &format!("{on_cluster} --remote-property pool=other")),
    ];
    assert_eq!(BTreeSet::from_iter(&keys).len(), keys.len(), "{keys:#?}");
    assert_eq!(key(&[], "--accel auto --remote unix:absent"), keys[0]);
    assert_eq!(key(&[], "--backend container --accel tcg"), keys[3]);

    let derivation =
        std::fs::read_to_string(project.store_directory.join(keys[3].replace("/nix/", "")))
            .unwrap();
    assert!(derivation.contains(project.shell("uname -r").trim()), "{derivation}");
}

#[test]
fn a_case_runs_again_under_another_global_timeout() {
    let project = script_only("pass", "cases.a = \"print('!a')\"; globalTimeout = 500;");
    assert_eq!(printed(&project.store(&["vm"]).succeeds()), "a");
    project.edit("default.nix", "500;", "400;");
    assert_eq!(printed(&project.store(&["vm"]).succeeds()), "a");
    project.edit("default.nix", "name = \"t\"", "name = \"renamed\"");
    assert_eq!(printed(&project.store(&["vm"]).succeeds()), "");
}
