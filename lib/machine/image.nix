# The option `image`, which makes a container image the root file system of a machine. The image's entrypoint
# becomes the job `main`, and its health check becomes that job's check for being ready.
{
  config,
  lib,
  name,
  options,
  pkgs,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    attrsOption
    listOption
    nullableOption
    option
    requiredOption
    stringOrPath
    submoduleOf
    ;
  images = import ../pkgs/image.nix;
  cfg = config.image;

  # `{ build = …; }` comes only from a Compose file.
  source = types.raw // {
    description = "a string or a path";
    check = value: lib.isString value || lib.isPath value || lib.isDerivation value || value ? build;
  };
  words = types.listOf types.str;
  internal = declaration: declaration // { internal = true; };
  imageType = submoduleOf {
    from = requiredOption source "Where the image comes from: a reference such as `\"postgres:16\"`, or the path of an OCI layout, an OCI archive or the output of `docker save`.";
    entrypoint = nullableOption words "The program and arguments that replace the image's entrypoint. As in Docker, setting this also drops the image's command.";
    command = nullableOption words "The arguments that replace the image's command.";
    user = nullableOption types.str "The user who runs the image's entrypoint, as `USER` or `USER:GROUP`. The default is the image's.";
    directory = nullableOption types.str "The working directory of the image's entrypoint and of the test script's commands. The default is the image's.";
    environment = attrsOption (types.nullOr (types.coercedTo types.int toString stringOrPath)) "Environment variables in addition to the image's. The value `null` removes one of the image's variables.";
    volumes = attrsOption types.path "Files and directories to mount into the image, by their absolute paths in the machine. The machine gets its own writable copy of each.";

    # Compose files set the remaining options; see ../test/compose.nix.
    mounts = internal (listOption types.raw "Mounts, each as `{ path, contents, readOnly, tmpfs, mode, uid, gid }`.");
    healthcheck = internal (option types.raw { } "The health check's `test`, `interval` and `timeout`, where they are not the image's.");
    stopSignal = internal (nullableOption types.str "The signal that stops the entrypoint.");
    stopTimeout = internal (nullableOption types.number "The seconds between the stop signal and SIGKILL.");
    maxRestarts = internal (nullableOption types.int "How often the entrypoint may be restarted.");
    extraGroups = internal (listOption types.str "Further groups of the entrypoint's process.");
    private = internal (listOption types.str "Marker objects. `store push` does not upload anything that is built from one.");
  };

  where = options.image.where;
  image = images.read "${where}: ${name}" cfg.from;
  inherit (image) settings;
  # Returns the first of `values` that is set. Images write an unset value as null, "", [ ] or 0.
  firstSet = values: lib.findFirst (value: !lib.elem value [ null "" [ ] 0 ]) (lib.last values) values;
  orEmpty = list: if list == null then [ ] else list;

  commandLine =
    if cfg.entrypoint != null then
      lib.filter (word: word != "" || lib.length cfg.entrypoint > 1) cfg.entrypoint ++ orEmpty cfg.command
    else
      orEmpty settings.Entrypoint ++ firstSet [ cfg.command settings.Cmd [ ] ];
  user = firstSet [ cfg.user settings.User "root" ];
  directory = firstSet [ cfg.directory settings.WorkingDir "/" ];

  variables = lib.filterAttrs (_: value: value != null) (
    { HOSTNAME = config.networking.hostName; } // images.variablesOf settings // cfg.environment
  );

  # An image gives a health check's durations in nanoseconds.
  healthDuration =
    optionKey: imageKey:
    let
      imageSeconds = firstSet [ (settings.Healthcheck.${imageKey} or null) 0 ] / 1.0e9;
    in
    firstSet [ (cfg.healthcheck.${optionKey} or null) imageSeconds 30 ];
  healthTest = firstSet [ (cfg.healthcheck.test or null) (settings.Healthcheck.Test or null) [ "NONE" ] ];
  exposedPorts = lib.concatMap (
    port: map builtins.fromJSON (lib.take 1 (orEmpty (builtins.match "([1-9][0-9]{0,3}|[1-5][0-9]{4})(/tcp)?" port)))
  ) settings.ExposedPorts;
  healthCheck =
    if lib.head healthTest == "NONE" then
      null
    else
      {
        command =
          lib.optionals (lib.head healthTest == "CMD-SHELL") (firstSet [ settings.Shell [ "/bin/sh" "-c" ] ])
          ++ lib.tail healthTest;
        interval = healthDuration "interval" "Interval";
        # An emulated machine needs several times as long as the authors of a health check expect.
        timeout = 10 * healthDuration "timeout" "Timeout";
        ports = exposedPorts;
      };

  signalNames = lib.splitString " " "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
  signalNumbers = lib.listToAttrs (
    lib.imap1 (number: signal: lib.nameValuePair signal number) signalNames
    ++ map (offset: lib.nameValuePair "RTMIN+${toString offset}" (34 + offset)) (lib.range 1 30)
    ++ map (number: lib.nameValuePair (toString number) number) (lib.range 1 64)
  );
  letters = text: lib.genList (index: lib.substring index 1 text) (lib.stringLength text);
  toUpper = lib.replaceStrings (letters "abcdefghijklmnopqrstuvwxyz") (letters "ABCDEFGHIJKLMNOPQRSTUVWXYZ");
  stopSignal = firstSet [ cfg.stopSignal settings.StopSignal "TERM" ];

  # Docker gives each `VOLUME` of the image a volume, unless something else is mounted there. With
  # `contents = "image"`, a mount starts with whatever the image has at that path.
  explicitMounts =
    lib.mapAttrsToList (path: source: {
      inherit path;
      contents.source = "${source}";
    }) cfg.volumes
    ++ cfg.mounts;
  withoutSlash = path: if path == "/" then path else lib.removeSuffix "/" path;
  mountsByPath = lib.listToAttrs (
    map (mount: lib.nameValuePair (withoutSlash mount.path) mount) (
      explicitMounts
      ++ map (path: {
        inherit path;
        contents = "image";
      }) (lib.filter (lib.hasPrefix "/") settings.Volumes)
    )
  );
  # Docker creates a missing working directory. Inside a mount it is not created, so the mounted files must have it.
  isMounted = path: lib.any (mounted: lib.hasPrefix "${mounted}/" "${path}/") (lib.attrNames mountsByPath);
  workingDirectory = lib.optional (!isMounted directory) {
    path = directory;
    contents = "image";
  };

  # These options have Debian's packages installed, or configure them.
  debianOptions = [
    "apt.available"
    "boot.extraModulePackages"
    "boot.kernelModules"
    "debconf.selections"
    "fileSystems"
    "networking.firewall.enable"
    "networking.nat.enable"
    "networking.nftables.enable"
    "services.httpd.enable"
    "services.mysql.enable"
    "services.nfs.server.enable"
    "services.nginx.enable"
    "services.openssh.enable"
    "services.postgresql.enable"
    "services.xserver.enable"
    "time.timeZone"
    "virtualisation.fileSystems"
    "virtualisation.plainFolders"
  ];
  needsDebian = optionName: isUsed: {
    inherit (lib.attrByPath (lib.splitString "." optionName) null options) where;
    assertion = !isUsed;
    message = "${optionName} needs Debian's packages, and this machine runs a container image\nhint: put what is needed into the image, or use another machine that has no `image`";
  };
  isSet = optionName: !lib.elem (lib.attrByPath (lib.splitString "." optionName) null config) [ null false "" [ ] { } ];
  isDebianPackage = package: lib.hasPrefix "builtin:debian-" (package.builder or "");
  hasPlainPassword = user: user.password != null || user.initialPassword != null;
in
{
  options = {
    image =
      nullableOption (types.coercedTo (types.addCheck source (value: !value ? build)) (from: { inherit from; }) imageType)
        "A [container image](../guides/images.md) to use as the machine's root file system, instead of Debian. A value that is not a set is short for `image.from`.";
    fromImage = internal (
      option types.raw null "What ../test/manifest.nix needs to know about the image, or null if there is no image."
    );
  };

  config = lib.mkIf (cfg != null) {
    fromImage = {
      inherit directory;
      testInputs = image.testInputs ++ cfg.private;
      # The directory with the bash and the BusyBox that `store` adds to every image.
      tools = "${images.tools pkgs}/bin";
      root = images.addVolumes {
        parent = image.root;
        inherit user;
        inherit (cfg) private;
        volumes = lib.filter (mount: mount ? contents) (lib.attrValues mountsByPath) ++ workingDirectory;
      };
      mounts = lib.mapAttrsToList (path: mount: {
        inherit path;
        readOnly = mount.readOnly or false;
        tmpfs = mount.tmpfs or null;
      }) mountsByPath;
      main = {
        inherit healthCheck;
        # Without this, the job would get the home directory of its user even if the image sets another.
        environment = lib.optionalAttrs (variables ? HOME) { inherit (variables) HOME; };
        entrypoint = {
          inherit (cfg) extraGroups maxRestarts;
          stopSignal =
            signalNumbers.${lib.removePrefix "SIG" (toUpper stopSignal)}
              or (throw "${where}: ${name}: there is no stop signal '${stopSignal}'");
          stopTimeout = if cfg.stopTimeout != null then cfg.stopTimeout else firstSet [ settings.StopTimeout 10 ];
        };
      };
    };

    environment.variables = lib.mapAttrs (_: lib.mkDefault) ({ HOME = "/root"; } // variables);
    jobs.main = lib.mkIf (!config.systemd.enable && commandLine != [ ]) (
      lib.mapAttrs (_: lib.mkDefault) {
        inherit directory user;
        exec = commandLine;
      }
    );
    # As in Docker, any user may listen on a port below 1024.
    boot.kernel.sysctl."net.ipv4.ip_unprivileged_port_start" = lib.mkIf (!config.systemd.enable) (lib.mkDefault 0);

    assertions =
      map (optionName: needsDebian optionName (isSet optionName)) debianOptions
      ++ [
        (needsDebian "environment.systemPackages" (lib.any isDebianPackage config.environment.systemPackages))
        {
          inherit (options.users.users) where;
          assertion = !lib.any hasPlainPassword (lib.attrValues config.users.users);
          message = "a password can be hashed only on Debian, and this machine runs a container image\nhint: set hashedPassword";
        }
      ]
      ++ map (path: {
        inherit where;
        assertion = !mountsByPath ? ${path};
        message = "nothing can be mounted at ${path}, because `store` writes that file\nhint: use `extra_hosts` and `hostname` in a Compose file, or the options under `networking`";
      }) [ "/etc/hostname" "/etc/hosts" ]
      ++ map (path: {
        inherit where;
        assertion = lib.hasPrefix "/" path && path != "/";
        message = "image.volumes has '${path}', which is not an absolute path below /";
      }) (lib.attrNames cfg.volumes);
  };
}
