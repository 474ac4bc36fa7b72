# Declares the options of a spec for `store converge`, which checks that a configuration script is
# idempotent and converges. A spec is the Nix file that names the script and describes its machine.
# The script is a Puppet manifest, an Ansible playbook or a set of shell scripts. An action is one
# Puppet resource, Ansible task or shell script.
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
    run = requiredOption (types.either types.lines types.path) "The shell script of the action, as a string or a file. It runs as root. Bash runs it with `-euo pipefail`, unless it starts with a `#!` line.";
    after = listOption types.str "The names of the actions that have to run before this action.";
  };
  ignoreOption =
    subjects: detail: listOption types.str "Wildcard patterns for the ${subjects} that an action may change without failing the idempotence check${detail}.";
in
{
  options = {
    name = nullableOption types.str "The name of the test in reports. The default is the name of the spec's file.";
    machine =
      option types.moduleDefinitions { }
        "The machine on which the configuration script runs. It takes the same options as a test's `nodes.NAME`.";
    actions = attrsOption (types.coercedTo (types.either types.str types.path) (run: { inherit run; })
      action
    ) "The configuration script, if it is written in shell. Each attribute is one action, which `store converge` runs separately. A string or a path is short for `{ run = …; }`.";
    puppet.manifest = nullableOption types.path "The Puppet manifest to test, or a directory of manifests.";
    puppet.modules =
      option (types.coercedTo types.path lib.toList (types.listOf types.path)) [ ]
        "The Puppet modules that the manifest uses. Each entry is a directory of modules, or one of Debian's `puppet-module-*` packages. The default is the directory `modules` next to the manifest. If the manifest is in a directory called `manifests`, the default also includes `../modules`.";
    puppet.hiera = nullableOption types.path "The `hiera.yaml` file for Puppet. The data files that it names are copied to the machine too.";
    ansible.playbook = nullableOption types.path "The Ansible playbook to test.";
    ansible.folder = nullableOption types.path "A directory to copy to the machine, without the files that Git ignores. It has to contain the playbook. By default, only [the files that the playbook uses](../guides/converge.md#which-files-are-copied) are copied.";
    ansible.inventory = nullableOption types.path "The Ansible inventory. The default is the inventory that `ansible.cfg` names.";
    ansible.host =
      option types.str ""
        "The host of the Ansible inventory that the machine stands for. The default is the first host that a play applies to.";
    ansible.extraVars =
      option (types.attrsOf types.anything) { }
        "Variables to pass to Ansible, as with its flag `--extra-vars`.";
    downloads = attrsOption (types.either types.path (types.attrsOf types.str)) "The files that the configuration script can download, by `http` or `https` URL. The machine has no internet access, so a second machine serves these URLs. Each value is a local file, or `{ hash = …; }` to download the real URL before the test starts.";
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
    reuseMachine = boolOption true "Whether `store converge` may undo actions by restoring the machine's files, instead of starting a new machine. Turn this off if the configuration script changes something that `store converge` [does not track](../guides/converge.md#what-is-observed).";
    pairwise = boolOption false "Whether to check each pair of actions separately, running only the pair and its dependencies, to see if one action undoes the other. This needs [many more runs](../guides/converge.md#the-plan) than the default, which checks many pairs in one long sequence.";
  };
}
