# Modules as Debian packages them: `--argstr file ntp`.
{ pkgs, file }:
let
  manifests = {
    memcached = "include memcached";
    chrony = "include chrony";
    xinetd = "xinetd::service { 'echo2': port => 7007, server => '/usr/bin/cat', service_type => 'UNLISTED' }";
    ssh = "include ssh";
    rsyslog = "include rsyslog::client";
    haproxy = "include haproxy haproxy::listen { 'web': ipaddress => '127.0.0.1', ports => '8080', collect_exported => false }";
    redis = "include redis";
    logrotate = "include logrotate";
    monit = "include monit";
    postfix = "include postfix";
  };
in
{
  name = file;
  puppet.manifest = builtins.toFile "site.pp" manifests.${file};
  machine.environment.systemPackages = map (name: pkgs."puppet-module-${name}") [
    "aboe-chrony"
    "arioch-redis"
    "camptocamp-postfix"
    "puppetlabs-haproxy"
    "puppetlabs-xinetd"
    "rodjek-logrotate"
    "saz-memcached"
    "saz-rsyslog"
    "saz-ssh"
    "sbitio-monit"
  ];
  machine.apt.available = with pkgs; [ bsd-mailx chrony haproxy logrotate memcached monit openssh-server postfix redis-server rsyslog rsyslog-relp xinetd ];
}
