# What the spec of `store converge` may say.
{ lib, ... }:
let
  inherit (lib) types;
  inherit (import ../machine/common.nix) flag list option optional record required set;

  action = record {
    run = required (types.either types.lines types.path) "Bash, which runs as root with `-euo pipefail`, or a file of that, or a script with a `#!` line.";
    after = list types.str "The actions that have to run before it.";
  };
  subject = what: list types.str "Patterns of ${what}.";
in
{
  options = {
    name = optional types.str "The name of the test, in reports. By default, that of its file.";
    machine = option types.moduleDefinitions { } "The machine before the script has run, as a node.";
    actions = set (types.coercedTo (types.either types.str types.path) (run: { inherit run; }) action) "Plain actions. A string stands for its `run`.";
    puppet.manifest = optional types.path "A manifest, or a folder of them.";
    puppet.modules = option (types.coercedTo types.path lib.toList (types.listOf types.path)) [ ] "Folders of modules, and Debian's `puppet-module-*` packages. By default, `modules` beside the manifest or beside its folder `manifests`.";
    puppet.hiera = optional types.path "A `hiera.yaml`. The data that it names is copied with it.";
    ansible.playbook = optional types.path "A playbook.";
    ansible.folder = optional types.path "A folder that has the playbook, and that is copied whole, less what Git ignores. By default, only [the files that the playbook uses](converge.md#which-files-are-copied) are copied.";
    ansible.inventory = optional types.path "By default, that of `ansible.cfg`.";
    ansible.host = option types.str "" "The host that the machine is. By default, the first of the inventory that a play is for.";
    ansible.extraVars = option (types.attrsOf types.anything) { } "As for `--extra-vars`.";
    downloads = set (types.either types.path (types.attrsOf types.str)) "What each `http` or `https` URL gives: a file, or `{ hash = …; }` to fetch it beforehand.";
    ignore = {
      files = subject "paths. A folder stands for all in it";
      units = subject "systemd's units";
      processes = subject "command lines";
      ports = subject "such names as `tcp 0.0.0.0:80`";
      mounts = subject "mount points";
      routes = subject "such names as `10.0.0.0/8 via 192.168.1.9 dev eth1 metric 0`";
      rules = subject "routing rules, such as `ipv4 priority 100 table 7`";
      interfaces = subject "network interfaces";
      addresses = subject "IP addresses";
      neighbours = subject "permanent neighbours, such as `192.168.1.9 dev eth1`";
      firewall = subject "parts of the firewall, such as `chain inet filter input` or `ipset blocked`";
      traffic = subject "parts of traffic control, such as `qdisc netem dev eth1`";
      sysctls = subject "kernel tunables, such as `vm.swappiness`";
      modules = subject "kernel modules";
      devices = subject "block devices and swap areas, such as `vdb` or `swap /swapfile`";
      ipc = subject "System V IPC objects, such as `shm 0x0000002a`";
      defaults = flag true "Whether the [default noise](converge.md#noise) is ignored too.";
    };
    timeout = option types.ints.positive 300 "Seconds that one action may take.";
    reuseMachine = flag true "Whether to return to an earlier state by putting the machine's files back. Turn this off if the script keeps state that is [not observed](converge.md#what-is-observed).";
    pairwise = flag false "Whether each pair is checked in the [smallest state](converge.md#the-plan) that has it.";
  };
}
