# Declares the options of a spec for `store converge`, which tests a configuration script.
{ lib, ... }:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    attrsOption
    boolOption
    listOption
    nullableOption
    option
    requiredOption
    submoduleOf
    ;

  action = submoduleOf {
    run = requiredOption (types.either types.lines types.path) "What the action runs as root, as a string or a file. Bash runs it with `-euo pipefail`, unless it starts with a `#!` line.";
    after = listOption types.str "The names of the actions that have to run before this action.";
  };
  ignoreOption =
    subjects: detail: listOption types.str "Patterns for the ${subjects} whose changes are ignored${detail}.";
in
{
  options = {
    name = nullableOption types.str "The name of the test in reports. The default is the name of the spec's file.";
    machine =
      option types.moduleDefinitions { }
        "The machine on which the configuration script runs. It takes the same options as a test's `nodes.NAME`.";
    actions = attrsOption (types.coercedTo (types.either types.str types.path) (run: { inherit run; })
      action
    ) "The configuration script as shell actions, by name. A string or a path is short for `{ run = …; }`.";
    puppet.manifest = nullableOption types.path "The Puppet manifest to test, or a directory of manifests.";
    puppet.modules =
      option (types.coercedTo types.path lib.toList (types.listOf types.path)) [ ]
        "Directories of Puppet modules, and Debian's `puppet-module-*` packages. The default is the directory `modules` next to the manifest, or next to the directory `manifests` that holds it.";
    puppet.hiera = nullableOption types.path "The `hiera.yaml` file for Puppet. The data files that it names are copied with it.";
    ansible.playbook = nullableOption types.path "The Ansible playbook to test.";
    ansible.folder = nullableOption types.path "A directory that contains the playbook, and that is copied to the machine except for the files that Git ignores. By default, only [the files that the playbook uses](../guides/converge.md#which-files-are-copied) are copied.";
    ansible.inventory = nullableOption types.path "The Ansible inventory. The default is the inventory that `ansible.cfg` names.";
    ansible.host =
      option types.str ""
        "The host of the Ansible inventory that the machine stands for. The default is the first host that a play applies to.";
    ansible.extraVars =
      option (types.attrsOf types.anything) { }
        "Variables to pass to Ansible, as with its flag `--extra-vars`.";
    downloads = attrsOption (types.either types.path (types.attrsOf types.str)) "The files that the script can download, by `http` or `https` URL. Each value is a file, or `{ hash = …; }` to fetch the URL before the test.";
    ignore = {
      files = ignoreOption "paths" ". A pattern that matches a directory also matches everything in it";
      units = ignoreOption "systemd units" "";
      processes = ignoreOption "processes" ", matched against their command lines";
      ports = ignoreOption "listening ports" ", such as `tcp 0.0.0.0:80`";
      mounts = ignoreOption "mount points" "";
      routes = ignoreOption "routes" ", such as `10.0.0.0/8 via 192.168.1.9 dev eth1 metric 0`";
      rules = ignoreOption "routing rules" ", such as `ipv4 priority 100 table 7`";
      interfaces = ignoreOption "network interfaces" "";
      addresses = ignoreOption "IP addresses" "";
      neighbours = ignoreOption "permanent entries of the neighbour table" ", such as `192.168.1.9 dev eth1`";
      firewall = ignoreOption "firewall objects" ", such as `chain inet filter input` or `ipset blocked`";
      traffic = ignoreOption "traffic control objects" ", such as `qdisc netem dev eth1`";
      sysctls = ignoreOption "sysctls" ", such as `vm.swappiness`";
      modules = ignoreOption "kernel modules" "";
      devices = ignoreOption "block devices and swap areas" ", such as `vdb` or `swap /swapfile`";
      ipc = ignoreOption "System V IPC objects" ", such as `shm 0x0000002a`";
      defaults = boolOption true "Whether to also ignore the [default list](../guides/converge.md#noise) of things that change on every system, such as logs.";
    };
    timeout = option types.ints.positive 300 "The number of seconds that one action may take.";
    reuseMachine = boolOption true "Whether `store converge` may return to an earlier state by restoring the machine's files, instead of starting a new machine. Turn this off if the script keeps state that is [not observed](../guides/converge.md#what-is-observed).";
    pairwise = boolOption false "Whether to check each pair of actions in the [smallest state](../guides/converge.md#the-plan) that contains both.";
  };
}
