# The option `jobs`, which declares services that work with or without systemd. With systemd, each
# job becomes a service unit. Without systemd, the job is supervised by the agent, the program that
# `store` runs in each machine.
{
  config,
  lib,
  # `nodes` has the configuration of each machine of the test, and `name` is this machine's name in it.
  name,
  nodes,
  options,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    attrsOption
    boolOption
    listOption
    nullableOption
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
    after = listOption types.str "What has to be [ready](../guides/machines.md#the-order-of-jobs) before the job starts. Each entry is `JOB` for a job of this machine, `NODE:JOB` for a job of another machine, or `NODE:PORT` for a TCP port. On a machine with systemd, an entry may also be the full name of a unit.";
    afterStartOf =
      listOption types.str "Like `after`, for jobs that only have to have started."
      // {
        internal = true;
      };
    oneshot = boolOption false "Whether the job is meant to end. Such a job is ready once it has exited with 0. If it fails, the test fails.";
    ready = nullableOption types.str "A bash command that succeeds once the job is ready. It runs again and again, with the job's user, environment and directory.";
    autostart = boolOption true "Whether the job starts with the machine. Otherwise it runs only when the test script calls `start_job`.";
    directory = nullableOption stringOrPath "The working directory of the job. The default is `/`.";
    user = option types.str "root" "The user as whom the job runs.";
    environment = attrsOption stringOrPath "Environment variables for the job, in addition to `environment.variables`.";
    restart = option (types.enum [
      "no"
      "on-failure"
      "always"
    ]) "no" "When to restart the job after it exits.";
  };

  order = import ./job-order.nix { inherit lib nodes; };
  inherit (order) dependenciesOf;
  nodeName = name;
  shell = if config.image == null then "/bin/bash" else "${config.fromImage.tools}/bash";

  toService = name: job: {
    description = lib.mkDefault "The job ${name}";
    wantedBy = lib.optional (order.starterOf nodeName name == "systemd") "multi-user.target";
    after = lib.concatMap (
      entry:
      lib.optional (entry ? job && entry.node == nodeName) "${entry.job}.service"
      ++ lib.optional (entry ? unit) entry.unit
    ) (dependenciesOf nodeName name);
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
            shell
            "-c"
            "--"
            job.exec
          ]
        else
          job.exec
      );
      Type = if job.oneshot then "oneshot" else "exec";
      # Otherwise each unit that requires a oneshot job would run that job again.
      RemainAfterExit = if job.oneshot then true else null;
      WorkingDirectory = if job.directory == null then null else lib.replaceStrings [ "%" ] [ "%%" ] "${job.directory}";
      # A daemon that forks into the background keeps running, as it does on a machine without
      # systemd.
      ExitType = if job.oneshot then null else "cgroup";
      User = job.user;
      Restart = job.restart;
      TimeoutStopSec = 10;
      IgnoreSIGPIPE = false;
    };
  };

  # An assertion's `where` is the "FILE:LINE" at which the user set the option.
  assertionsFor =
    name: job:
    [
      {
        inherit (options.jobs) where;
        assertion = job.exec != [ ];
        message = "jobs.${name}.exec is empty";
      }
      {
        inherit (options.jobs) where;
        assertion = !job.oneshot || job.restart != "always";
        message = "jobs.${name} is oneshot, and would never end with `restart = \"always\"`";
      }
      {
        inherit (options.jobs) where;
        assertion = job.directory == null || lib.hasPrefix "/" "${job.directory}";
        message = "jobs.${name}.directory is not an absolute path";
      }
    ]
    ++ map (entry: {
      inherit (options.jobs) where;
      assertion = !entry ? problem;
      message = "jobs.${name}.after names '${entry.text}', but ${entry.problem}";
    }) (dependenciesOf nodeName name);
in
{
  options.jobs = attrsOption jobType "Background programs that start with the machine, by name. Jobs work with or without systemd. When a job exits, the test logs the exit and continues. A failed job fails the test only if it is `oneshot`, or if the test script waits for that job.";

  config = {
    systemd.services = lib.mkIf config.systemd.enable (lib.mapAttrs toService config.jobs);
    assertions = lib.concatLists (lib.mapAttrsToList assertionsFor config.jobs);
  };
}
