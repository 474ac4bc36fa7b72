# Converts a machine's `jobs`, its background programs, to the form that its manifest has. The manifest is the JSON
# description of a machine; see manifest.nix. machine/agent/src/job.rs defines the form of a job.
{
  lib,
  name,
  config,
  options,
  # The configuration of each machine of the test, by name.
  nodes,
  # Takes "FILE:LINE" or null, and a message, and throws an error about this machine.
  throwAt,
}:
let
  order = import ../machine/job-order.nix { inherit lib nodes; };
  inherit (config) fromImage;
  # How long one run of a job's `ready` command may take, in seconds.
  readyTimeout = 60;

  bash =
    flags: text:
    if fromImage == null then
      [ "/bin/bash" ] ++ flags ++ [ "-c" "--" text ]
    else
      [ "${fromImage.tools}/bash" ] ++ flags ++ [ "-c" "--" "PATH=$PATH:${fromImage.tools}; ${text}" ];

  waitsFor = node: job: other: lib.any (entry: entry.key == other) (order.allJobsBefore node job);
  checkNoCycle =
    job:
    let
      own = "${name}:${job}";
      cycle = lib.filter (entry: waitsFor entry.node entry.job own) (order.allJobsBefore name job);
      show = entry: if entry.node == name then entry.job else entry.key;
    in
    !waitsFor name job own
    || throwAt options.jobs.where
      "these jobs wait for each other: ${toString (lib.sort builtins.lessThan (map show cycle))}";

  checkNoPortCycle =
    job:
    let
      ports = map (entry: entry.text) (lib.filter (entry: entry ? port) (order.dependenciesOf name job));
    in
    ports == [ ]
    || !lib.elem "${name}:${job}" order.jobsStuckOnPorts
    || throwAt options.jobs.where "the job ${job} waits for ${toString ports}, but these jobs can never start, because they wait for each other: ${toString order.jobsStuckOnPorts}";

  # Appends the names of the jobs that are not yet in `sorted`, so that each follows the jobs of this machine
  # that it waits for.
  sortJobs =
    sorted:
    let
      remaining = removeAttrs config.jobs sorted;
      isRemaining = entry: entry ? job && entry.node == name && remaining ? ${entry.job};
      next = lib.filter (job: !lib.any isRemaining (order.dependenciesOf name job)) (lib.attrNames remaining);
    in
    if remaining == { } then sorted else sortJobs (sorted ++ next);
  names =
    assert lib.all checkNoCycle (lib.attrNames config.jobs);
    assert lib.all checkNoPortCycle (lib.attrNames config.jobs);
    sortJobs [ ];

  describeDependency =
    entry:
    lib.optional (entry ? port) { port = { inherit (entry) node port; }; }
    ++ lib.optional (entry ? job) {
      job = {
        inherit (entry) onlyStarted;
        id = {
          inherit (entry) job;
          node = if entry.node == name then null else entry.node;
        };
      };
    };

  describeJob =
    jobName:
    let
      job = config.jobs.${jobName};
      main = lib.optionalAttrs (jobName == "main" && fromImage != null && !config.systemd.enable) fromImage.main;
    in
    {
      inherit (job) oneshot restart user;
      name = jobName;
      command = if lib.isString job.exec then bash [ ] job.exec else job.exec;
      environment = lib.mapAttrs (_: value: "${value}") (main.environment or { } // job.environment);
      directory = if job.directory == null then null else "${job.directory}";
      startedBy = order.starterOf name jobName;
      after = lib.concatMap describeDependency (order.dependenciesOf name jobName);
      ready =
        if job.ready != null then
          {
            command = bash [ "-euo" "pipefail" ] job.ready;
            timeout = readyTimeout;
            ports = [ ];
            interval = 0;
          }
        else if job.oneshot then
          null
        else
          main.healthCheck or null;
      entrypoint = main.entrypoint or null;
    };

  isAwaitedBy =
    node:
    lib.any (entry: entry ? job && entry.node == name) (
      lib.concatMap (order.dependenciesOf node) (lib.attrNames nodes.${node}.jobs)
    );
  # Whether systemd can start all jobs by itself, and nothing has to know when one of them is ready.
  isLeftToSystemd =
    lib.all (job: order.starterOf name job == "systemd" && config.jobs.${job}.ready == null) names
    && !lib.any isAwaitedBy (lib.remove name (lib.attrNames nodes));
in
{
  inherit names;
  # The jobs that the agent, the program that `store` runs in each machine, has to know about.
  forAgent = lib.optionals (names != [ ] && !isLeftToSystemd) (map describeJob names);
}
