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
    puppet.hiera = optional types.path "A `hiera.yaml`, with its data beside it.";
    ansible.playbook = optional types.path "A playbook.";
    ansible.folder = optional types.path "What comes with it, less what Git ignores. By default its own folder, or the one above if that has the `ansible.cfg`, or if its own is called `playbooks`.";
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
      defaults = flag true "Whether the [default noise](converge.md#noise) is ignored too.";
    };
    timeout = option types.ints.positive 300 "Seconds that one action may take.";
    pairwise = flag false "Whether each pair is checked in the [smallest state](converge.md#the-plan) that has it.";
  };
}
