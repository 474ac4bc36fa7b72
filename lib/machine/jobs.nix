# The option `jobs`, which declares services that work with or without systemd. With systemd, each
# job becomes a service unit. Without systemd, the job is supervised by the agent, the program that
# `store` runs in each machine.
{
  config,
  lib,
  options,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    attrsOption
    listOption
    option
    requiredOption
    stringOrPath
    submoduleOf
    ;
  inherit (import ./unit-text.nix) commandLine;

  jobType = submoduleOf {
    exec =
      requiredOption (types.either types.str (types.listOf stringOrPath)) "The command that the job runs: a string for bash, or a list of a program and its arguments."
      // {
        apply = exec: if lib.isString exec then exec else map (argument: "${argument}") exec;
      };
    after = listOption types.str "The names of the jobs to start before this job. On a machine with systemd, the list may also hold the full names of units.";
    user = option types.str "root" "The user as whom the job runs.";
    environment = attrsOption stringOrPath "Environment variables for the job, in addition to `environment.variables`.";
    restart = option (types.enum [
      "no"
      "on-failure"
      "always"
    ]) "no" "When to restart the job after it exits.";
  };

  toService = name: job: {
    description = lib.mkDefault "The job ${name}";
    wantedBy = [ "multi-user.target" ];
    after = map (other: if config.jobs ? ${other} then "${other}.service" else other) job.after;
    environment =
      removeAttrs config.environment.variables [
        "HOME"
        "USER"
      ]
      // job.environment;
    unitConfig.StartLimitIntervalSec = lib.mkDefault 0;
    # If a package has a unit of the same name, this unit replaces it instead of extending it.
    replacesPackaged = true;
    serviceConfig = lib.mapAttrs (_: lib.mkDefault) {
      ExecStart = commandLine (
        if lib.isString job.exec then
          [
            "/bin/bash"
            "-c"
            "--"
            job.exec
          ]
        else
          job.exec
      );
      Type = "exec";
      # A daemon that forks into the background keeps running, as it does on a machine without
      # systemd.
      ExitType = "cgroup";
      User = job.user;
      Restart = job.restart;
      TimeoutStopSec = 10;
      IgnoreSIGPIPE = false;
    };
  };

  # An assertion's `where` is the "FILE:LINE" at which the user set the option. The builtin
  # `__didYouMean` returns a hint that suggests a similar name.
  assertionsFor =
    name: job:
    [
      {
        inherit (options.jobs) where;
        assertion = job.exec != [ ];
        message = "jobs.${name}.exec is empty";
      }
    ]
    ++ map (other: {
      inherit (options.jobs) where;
      assertion = config.jobs ? ${other} || config.systemd.enable && lib.hasInfix "." other;
      message = "jobs.${name}.after names '${other}', but there is no such job${__didYouMean other (lib.attrNames config.jobs)}";
    }) job.after;
in
{
  options.jobs = attrsOption jobType "Background programs that start with the machine, by name. Jobs work with or without systemd. When a job exits, the test logs the exit and continues. A failed job fails the test only if the test script waits for that job.";

  config = {
    systemd.services = lib.mkIf config.systemd.enable (lib.mapAttrs toService config.jobs);
    assertions = lib.concatLists (lib.mapAttrsToList assertionsFor config.jobs);
  };
}
