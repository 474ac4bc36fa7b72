# The spec with which `store converge` checks one of the Puppet modules that Debian packages. Choose the module
# as in `--argstr file ntp`. With `--arg whole true`, the only action is a plain `puppet apply` of the manifest.
{ pkgs, lib, file, whole ? false }:
let
  manifests = {
    memcached = "include memcached";
    chrony = "include chrony";
    xinetd = "xinetd::service { 'echo2': port => 7007, server => '/usr/bin/cat', service_type => 'UNLISTED' }";
    ssh = "include ssh::server";
    haproxy = "include haproxy haproxy::listen { 'web': ipaddress => '127.0.0.1', ports => '8080', collect_exported => false }";
    ntp = "include ntp";
    rsync = "class { 'rsync::server': use_xinetd => true }";
    postfix = "include postfix";
  };
in
{
  name = file;
  puppet.manifest = lib.mkIf (!whole) (builtins.toFile "site.pp" manifests.${file});
  actions = lib.mkIf whole { apply = "puppet apply --detailed-exitcodes -e ${lib.escapeShellArg manifests.${file}} || test $? = 2"; };
  machine.environment.systemPackages = map (name: pkgs."puppet-module-${name}") [
    "aboe-chrony"
    "camptocamp-postfix"
    "puppetlabs-haproxy"
    "puppetlabs-ntp"
    "puppetlabs-rsync"
    "puppetlabs-xinetd"
    "saz-memcached"
    "saz-ssh"
  ];
  machine.apt.available = with pkgs; [ bsd-mailx chrony haproxy memcached ntpsec openssh-server postfix rsync xinetd ];
}
