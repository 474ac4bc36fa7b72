# One script of the corpus, in one of its three forms: `--argstr file puppet/append.pp`.
{ pkgs, lib, file }:
let
  script = ./. + "/${file}";
  form = dirOf file;
in
{
  name = file;
  machine = {
    environment.systemPackages = [ pkgs.ca-certificates pkgs.curl ];
    apt.available = lib.optional (lib.hasInfix "restart" file) pkgs.memcached;
  };
  downloads = lib.optionalAttrs (lib.hasInfix "cleanup" file) { "https://downloads.example/app.txt" = ./app.txt; };
}
// {
  plain.actions = import script;
  puppet.puppet.manifest = script;
  ansible.ansible.playbook = script;
}.${form}
