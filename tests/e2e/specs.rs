//! Tests of how a spec is evaluated: how its modules merge, and that its mistakes get short,
//! helpful errors before anything is built.
//!
//! A *spec* is the Nix file that defines a system test. Its attribute `nodes` has one NixOS-style
//! module for each machine.

use crate::support::Project;

/// Asserts that `store vm` rejects a spec whose machine `m` is the Nix expression `node`, on line
/// 4. The error must contain each of `expected`, take at most ten lines, and come before any work.
#[track_caller]
fn assert_rejected(node: &str, expected: &[&str]) {
    let project = Project::with_packages();
    let head = "{ pkgs, lib, ... }: {\n  defaults.systemd.enable = lib.mkDefault false;\n  testScript = \"\";";
    project.write("default.nix", format!("{head}\n  nodes.m = {node};\n}}\n"));
    let run = project.store(&["vm"]).fails(2, expected);
    assert!(run.work().is_empty() && run.stderr.lines().count() <= 10, "{}", run.stderr);
}

#[test]
fn a_syntax_error_names_its_line_and_column() {
    assert_rejected("{ jobs = ; }", &["default.nix:4:22"]);
}

#[test]
fn an_unknown_package_gets_a_suggestion() {
    assert_rejected(
        "{ environment.systemPackages = [ pkgs.crul ]; }",
        &["default.nix:4:", "crul", "curl"],
    );
    assert_rejected(
        "{ environment.systemPackages = with pkgs; [ ngnix ]; }",
        &["default.nix:4:", "nginx"],
    );
    let call = "{ environment.systemPackages = [ (pkgs.callPackage ({ zlib1g-deb }: 1) { }) ]; }";
    assert_rejected(call, &["default.nix:4", "no package 'zlib1g-deb'", "'zlib1g-dev'"]);
}

#[test]
fn an_unknown_option_gets_a_suggestion() {
    assert_rejected(
        "{ enviroment.etc = { }; }",
        &["default.nix:4", "no option 'nodes.m.enviroment'", "'environment'"],
    );
    assert_rejected(
        "{ jobs.x = { exec = \"\"; usr = \"\"; }; }",
        &["no option 'nodes.m.jobs.x.usr'", "'user'"],
    );
}

#[test]
fn an_invalid_value_is_explained() {
    assert_rejected(
        "{ environment.systemPackages = [ \"curl\" ]; }",
        &["default.nix:4", "takes a package", "\"curl\""],
    );
    assert_rejected(
        "{ jobs.x = { exec = \"\"; restart = true; }; }",
        &["'nodes.m.jobs.x.restart' takes one of"],
    );
    assert_rejected(
        "{ jobs.x.user = \"root\"; }",
        &["default.nix:4: ", "'nodes.m.jobs.x.exec' needs a value"],
    );
    assert_rejected("{ environment.etc.\"../x\".text = \"\"; }", &["not a path inside /etc"]);
}

#[test]
fn common_mistakes_get_a_hint_with_the_likely_fix() {
    let cases = [
        ("memorySize = 1", "did you mean 'virtualisation.memorySize'?"),
        ("services.redis.enable = true", "name Debian's package in environment.systemPackages"),
        ("virtualisation.cores = \"2\"", "write 2, without the quotes"),
        ("virtualisation.vlans = 2", "put it in a list"),
        ("networking.hostName = [ \"a\" ]", "leave out the [ ]"),
        ("environment.systemPackages = [ \"curl\" ]", "write pkgs.curl"),
        ("environment.etc.x = { text = \"\"; mode = 600; }", "write \"600\", with quotes"),
        ("environment.etc.x.source = \"x.conf\"", "is written ./x.conf, without quotes"),
        ("environment.etc.x.source = ./nosuch", "nosuch, which does not exist"),
        ("imports = [ ./nosuch.nix ]", "nosuch.nix does not exist"),
        ("jobs.x = { exec = \"\"; restart = \"allways\"; }", "did you mean 'always'?"),
        ("networking.interfaces.eth0.mtu = 1400", "the machine has only lo eth1"),
        ("networking.defaultGateway = \"192.168.1.256\"", "an IPv4 address or a set"),
        ("services.nginx.enable = true", "services.nginx needs systemd"),
        ("systemd.services.x.script = \"\"", "systemd.services needs systemd"),
        ("systemd.user.units.\"x.service\".text = \"\"", "systemd.user.units needs systemd"),
        (
            "systemd.enable = true; services.postgresql = { enable = true; dataDir = \"/x\"; }",
            "can only be read",
        ),
        ("assertions = [ { assertion = false; message = \"own words\"; } ]", "m: own words"),
    ];
    for (definition, fix) in cases {
        assert_rejected(&format!("{{ {definition}; }}"), &["default.nix:4: ", fix]);
    }
}

#[test]
fn conflicting_definitions_are_rejected() {
    assert_rejected(
        "{ }; nodes.n.virtualisation.nodeNumber = 1",
        &["m and n have the same nodeNumber"],
    );
    let cores = "lib.mkMerge [ { virtualisation.cores = 1; } { virtualisation.cores = 2; } ]";
    assert_rejected(cores, &["'nodes.m.virtualisation.cores' has conflicting values", "mkForce"]);
    assert_rejected(
        "{ jobs.x = { exec = \"\"; after = [ \"x\" ]; }; }",
        &["wait for each other: x"],
    );
}

#[test]
fn modules_support_nixos_arguments_freeform_types_and_ordering() {
    let project = Project::with_packages();
    project.write(
        "default.nix",
        r#"{ pkgs, lib }: with (pkgs.runTest {
          nodes.other = { config }: { _module.args.unused = 1; networking.hostName = "h${toString config.virtualisation.cores}"; };
          nodes.m = { extra, nodes, options, ... }: {
            options.own = lib.mkOption { apply = it: it // { seen = options.own.isDefined; }; type = lib.types.submodule {
              freeformType = with lib.types; attrsOf int;
              options.words = lib.mkOption { type = lib.types.commas; };
            }; };
            config._module.args.extra = 7;
            config.own = lib.mkMerge [
              { words = lib.mkAfter "last"; free = extra; }
              { words = nodes.other.config.networking.hostName; }
              { words = lib.mkBefore "first"; }
            ];
          };
        }).nodes.m; own"#,
    );
    assert_eq!(
        project.store(&["eval"]).succeeds().stdout,
        "{ free = 7; seen = true; words = \"first,h1,last\"; }\n"
    );
}

#[test]
fn definitions_merge_by_priority_and_condition() {
    let project = Project::with_packages();
    project.write("extra.nix", "{ boot.kernelParams = [ \"once\" ]; }");
    project.write(
        "default.nix",
        r#"{ pkgs, lib }: with (pkgs.runTest {
          testScript = "";
          defaults = { imports = [ ./extra.nix ]; virtualisation.cores = 2; };
          nodes.m = { config, ... }: {
            imports = [ ./extra.nix ];
            options.fast = lib.mkEnableOption "speed";
            config = lib.mkMerge [
              { fast = true; }
              (lib.mkIf config.fast { virtualisation.cores = lib.mkForce 8; boot.kernelParams = [ "fast" ]; })
              (lib.mkIf (!config.fast) { virtualisation.memorySize = 128; })
            ];
          };
        }).nodes.m; [ virtualisation.cores virtualisation.memorySize (lib.sort (a: b: a < b) boot.kernelParams) ]"#,
    );
    assert_eq!(project.store(&["eval"]).succeeds().stdout, "[ 8 1024 [ \"fast\" \"once\" ] ]\n");
}

#[test]
fn store_lock_covers_every_spec_in_a_set_of_files() {
    let project = Project::with_packages();
    let spec = |package| {
        format!(
            "{{ pkgs, ... }}: {{ nodes.m = {{ systemd.enable = false; environment.systemPackages = [ {package} ]; }}; }}"
        )
    };
    project.write("a.nix", spec("")).write("b.nix", spec("pkgs.sl"));
    project.write("default.nix", "{ a = ./a.nix; }").store(&["lock", "--locked"]).succeeds();
    project.write("default.nix", "{ a = ./a.nix; b = ./b.nix; }");
    project.store(&["lock", "--locked"]).fails(2, &["does not pin sl"]);
}

#[test]
fn a_script_may_be_indented_with_tabs_and_a_lock_file_merge_conflict_is_reported() {
    let project = Project::with_packages();
    project
        .write("default.nix", "{\n\ttestScript = ''\n\t\tif True:\n\t\t\tprint(6 * 7)\n\t'';\n}");
    project.store(&["vm"]).succeeds();
    assert_eq!(project.read("result/script.log"), "42\n");
    project.write("store.lock", format!("<<<<<<< HEAD\n{}", project.read("store.lock")));
    project.store(&["vm"]).fails(2, &["store.lock", "merge conflict at line 1"]);
}
