# Services under either init. With systemd each is a unit; without, the agent supervises it.
{ config, lib, options, ... }:
let
  inherit (lib) types;
  inherit (import ./common.nix) list option record required set stringOrPath;
  inherit (import ./unit-text.nix) commandLine;

  job = record {
    exec = required (types.either types.str (types.listOf stringOrPath)) "A line of bash, or a program and its arguments." // {
      apply = exec: if lib.isString exec then exec else map (word: "${word}") exec;
    };
    after = list types.str "Jobs to start before this one. With systemd, units too, by their full names.";
    user = option types.str "root" "Whom it runs as.";
    environment = set stringOrPath "Variables beyond the machine's.";
    restart = option (types.enum [ "no" "on-failure" "always" ]) "no" "When to start it again after it has ended.";
  };

  service = name: it: {
    description = lib.mkDefault "The job ${name}";
    wantedBy = [ "multi-user.target" ];
    after = map (other: if config.jobs ? ${other} then "${other}.service" else other) it.after;
    environment = removeAttrs config.environment.variables [ "HOME" "USER" ] // it.environment;
    unitConfig.StartLimitIntervalSec = lib.mkDefault 0;
    replacesPackaged = true;
    serviceConfig = lib.mapAttrs (_: lib.mkDefault) {
      ExecStart = commandLine (if lib.isString it.exec then [ "/bin/bash" "-c" "--" it.exec ] else it.exec);
      Type = "exec";
      # A daemon that forks goes on, as it does under the agent.
      ExitType = "cgroup";
      User = it.user;
      Restart = it.restart;
      TimeoutStopSec = 10;
      IgnoreSIGPIPE = false;
    };
  };

  checks = name: it: [
    {
      inherit (options.jobs) where;
      assertion = it.exec != [ ];
      message = "jobs.${name}.exec is empty";
    }
  ] ++ map (other: {
    inherit (options.jobs) where;
    assertion = config.jobs ? ${other} || config.systemd.enable && lib.hasInfix "." other;
    message = "a job is to start after '${other}', and there is no such job${__didYouMean other (lib.attrNames config.jobs)}";
  }) it.after;
in
{
  options.jobs = set job "Services that start with the machine. A job's end is logged, and fails only a wait for it.";

  config = {
    systemd.services = lib.mkIf config.systemd.enable (lib.mapAttrs service config.jobs);
    assertions = lib.concatLists (lib.mapAttrsToList checks config.jobs);
  };
}
