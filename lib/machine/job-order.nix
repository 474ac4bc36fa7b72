# Interprets the option `after` of the jobs (background programs) of all machines of a test. The functions take
# the name of a machine and the name of one of its jobs.
{
  lib,
  # The configuration of each machine, by name.
  nodes,
}:
let
  # Returns a set with `text`, and with `{ node, job }`, `{ node, port }`, `{ unit }` or `{ problem }`. The
  # builtin `__didYouMean` returns a hint that suggests a similar name.
  parseEntry =
    ownNode: text:
    let
      own = nodes.${ownNode};
      parts = builtins.match "([^:]+):(.+)" text;
      node = lib.head parts;
      name = lib.last parts;
      isPort = builtins.match "[1-9][0-9]{0,4}" name != null && builtins.fromJSON name < 65536;
    in
    {
      inherit text;
    }
    // (
      if own.jobs ? ${text} then
        {
          node = ownNode;
          job = text;
        }
      else if parts != null && nodes ? ${node} then
        if isPort then
          {
            inherit node;
            port = builtins.fromJSON name;
          }
        else if nodes.${node}.jobs ? ${name} then
          {
            inherit node;
            job = name;
          }
        else
          { problem = "${node} has no such job${__didYouMean name (lib.attrNames nodes.${node}.jobs)}"; }
      else if own.systemd.enable && lib.hasInfix "." text then
        { unit = text; }
      else if parts != null then
        { problem = "there is no such node${__didYouMean node (lib.attrNames nodes)}"; }
      else
        { problem = "there is no such job${__didYouMean text (lib.attrNames own.jobs)}"; }
    );
in
rec {
  # Returns the parsed entries of a job's `after` and `afterStartOf`. For the latter, the added attribute
  # `onlyStarted` is true: the other job only has to have started, and need not be ready.
  dependenciesOf =
    node: job:
    let
      parse = onlyStarted: map (text: parseEntry node text // { inherit onlyStarted; });
    in
    parse false nodes.${node}.jobs.${job}.after ++ parse true nodes.${node}.jobs.${job}.afterStartOf;

  # Returns `{ node, job }` for each job that a job waits for, directly or indirectly.
  allJobsBefore =
    node: job:
    let
      jobsBefore =
        { node, job, ... }:
        map (entry: entry // { key = "${entry.node}:${entry.job}"; }) (
          lib.filter (entry: entry ? job) (dependenciesOf node job)
        );
    in
    builtins.genericClosure {
      startSet = jobsBefore { inherit node job; };
      operator = jobsBefore;
    };

  # Returns the jobs, as "NODE:JOB", that can never start because they wait for each other through ports. Nothing says
  # which job opens a port. But on a machine without systemd, some job has to. A job that the script starts is left out,
  # because the script may open the port itself.
  jobsStuckOnPorts =
    let
      keysOn = node: map (job: "${node}:${job}") (lib.attrNames nodes.${node}.jobs);
      everyJob = lib.concatMap (
        node: map (job: lib.nameValuePair "${node}:${job}" { inherit node job; }) (lib.attrNames nodes.${node}.jobs)
      ) (lib.attrNames nodes);
      isBlockedBy =
        stuck: entry:
        if entry ? port then
          !nodes.${entry.node}.systemd.enable && keysOn entry.node != [ ] && lib.all (key: stuck ? ${key}) (keysOn entry.node)
        else
          entry ? job && stuck ? ${"${entry.node}:${entry.job}"};
      # Starts by assuming that all jobs are stuck, and removes the jobs that nothing holds back.
      narrow =
        stuck:
        let
          isStuck = _: { node, job }: nodes.${node}.jobs.${job}.autostart && lib.any (isBlockedBy stuck) (dependenciesOf node job);
          remaining = lib.filterAttrs isStuck stuck;
        in
        if remaining == stuck then lib.attrNames stuck else narrow remaining;
    in
    narrow (lib.listToAttrs everyJob);

  # Returns who performs a job's first start: "script", "systemd" during its boot, or "agent" after the boot.
  # The agent is the program that `store` runs in each machine. It starts every job that may have to wait, or that is
  # meant to end, so that such a job never holds up the boot.
  starterOf =
    node: job:
    let
      inherit (nodes.${node}) jobs systemd;
      before = allJobsBefore node job;
      # A plain job starts with its machine, is not oneshot, and waits for no port.
      isPlain =
        other:
        jobs.${other}.autostart && !jobs.${other}.oneshot && lib.all (entry: !entry ? port) (dependenciesOf node other);
      isReadyAtOnce = entry: entry.node == node && isPlain entry.job && jobs.${entry.job}.ready == null;
    in
    if !jobs.${job}.autostart then
      "script"
    else if systemd.enable && isPlain job && lib.all isReadyAtOnce before then
      "systemd"
    else
      "agent";
}
