# A machine's configuration as the driver reads it; see vmimage/src/manifest.rs.
{ lib, debian }:
{
  name,
  config,
  # Where the node is written, for messages.
  where,
  # A string that refers to what the script does: the script may run that on any machine.
  scriptInputs,
}:
let
  inherit (config) environment virtualisation;
  problem = text: throw "${where}: ${name}: ${text}";
  strings = lib.mapAttrs (_: value: "${value}");

  octal =
    text:
    lib.foldl' (number: n: number * 8 + builtins.fromJSON (lib.substring n 1 text)) 0 (
      lib.range 0 (lib.stringLength text - 1)
    );

  etcFile =
    path:
    { text, source, mode }:
    {
      path = "/etc/${path}";
      content =
        if builtins.match "/*|(.*/)?\\.\\.?(/.*)?" path != null then
          problem "environment.etc.\"${path}\" is not a path inside /etc"
        else if source != null && mode == "symlink" then
          { link = "${source}"; }
        else if source != null then
          { copy = { source = "${source}"; mode = octal mode; }; }
        else if text != null then
          { text = { inherit text; mode = octal (if mode == "symlink" then "644" else mode); }; }
        else
          problem "environment.etc.\"${path}\" needs a text or a source";
    };

  # The jobs that `started` lacks, each after those that it names.
  startOrder =
    started:
    let
      waiting = removeAttrs config.jobs started;
      isStarted =
        other:
        if config.jobs ? ${other} then
          !waiting ? ${other}
        else
          problem "a job is to start after '${other}', and there is no such job${__didYouMean other (lib.attrNames config.jobs)}";
      ready = lib.attrNames (lib.filterAttrs (_: job: lib.all isStarted job.after) waiting);
    in
    if waiting == { } then
      started
    else if ready == [ ] then
      problem "these jobs wait for each other: ${toString (lib.attrNames waiting)}"
    else
      startOrder (started ++ ready);

  job =
    name:
    let
      inherit (config.jobs.${name}) exec user environment restart;
    in
    {
      inherit name user restart;
      command = if lib.isString exec then [ "/bin/bash" "-c" "--" exec ] else map (word: "${word}") exec;
      environment = strings environment;
    };

  interface = index: vlan: {
    name = "eth${toString index}";
    mac = [ 82 84 0 18 vlan virtualisation.nodeNumber ];
    ipv4 = [ "192.168.${toString vlan}.${toString virtualisation.nodeNumber}" 24 ];
    ipv6 = [ "2001:db8:${toString vlan}::${toString virtualisation.nodeNumber}" 64 ];
  };

  contents = {
    packages = map (package: "${package}") environment.systemPackages;
    setup = {
      inherit (config.networking) hostName;
      interfaces = lib.imap1 interface virtualisation.vlans;
      files = lib.mapAttrsToList etcFile environment.etc;
      environment = strings environment.variables;
      jobs = map job (startOrder [ ]);
    };
  };
in
if config.systemd.enable then
  problem "this release cannot run systemd\nhint: set `systemd.enable = false`, in `defaults` for all nodes"
else
  contents
  // {
    inherit name;
    hardware = {
      inherit (virtualisation) memorySize diskSize cores vlans;
      inherit (config.boot) kernelParams;
    };
    root = debian.root "${name}-root" (builtins.toJSON contents + scriptInputs);
  }
