# The spec with which `store converge` checks one configuration script from the subdirectories. Choose the
# script as in `--argstr file puppet/append.pp`. Each script exists as plain shell actions, for Puppet and
# for Ansible.
{ pkgs, lib, file }:
let
  script = ./. + "/${file}";
  language = dirOf file;
  isFault = name: lib.hasInfix name file;
in
{
  name = file;
  machine = {
    # A machine without systemd starts faster. `useradd`, which `second` runs, comes with systemd's packages.
    systemd.enable = language != "plain" || lib.any isFault [ "cleanup" "restart" "second" ];
    environment.systemPackages = lib.optional (isFault "cleanup") pkgs.curl;
    apt.available = lib.optional (isFault "restart") pkgs.memcached;
  };
  downloads = lib.optionalAttrs (isFault "cleanup") { "https://downloads.example/app.txt" = ./app.txt; };
}
// {
  plain.actions = import script;
  puppet.puppet.manifest = script;
  ansible.ansible.playbook = script;
}.${language}
