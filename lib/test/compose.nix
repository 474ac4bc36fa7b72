# Turns the services of a Compose file into machines. It takes the value of the spec's option `compose`, and returns
# for each service a list of module definitions, as the option `nodes` has them. The builtin `__compose` reads the
# files; the crate in eval/compose defines the form of a service.
{ lib }:
compose:
let
  project = builtins.fromJSON (__compose compose);
  inherit (project) services;
  images = import ../pkgs/image.nix;

  # The builtin `__shown` formats a path for a message.
  locate = { file, line }: "${__shown (/. + file)}:${toString line}";

  # Each Compose network is a virtual network. The default network is number 1, where a machine that is not a
  # service is by default.
  usedNetworks = lib.unique (lib.concatMap (service: lib.attrNames service.networks) (lib.attrValues services));
  networkNames = lib.optional (lib.elem "default" usedNetworks) "default" ++ lib.remove "default" usedNetworks;
  vlanByNetwork = lib.listToAttrs (lib.imap1 (number: network: lib.nameValuePair network number) networkNames);
  vlansOf =
    service: lib.sort builtins.lessThan (map (network: vlanByNetwork.${network}) (lib.attrNames service.networks));

  # `condition` is "started", "healthy" or "completed".
  dependenciesOf = condition: service: lib.attrNames (lib.filterAttrs (_: value: value == condition) service.dependsOn);
  mainJobs = map (name: "${name}:main");
  dependentsOf =
    condition: name: lib.filter (other: other.dependsOn.${name} or null == condition) (lib.attrValues services);

  # A service may name the image that another service builds.
  imageOf =
    service:
    let
      withoutTag = name: if name == null then null else lib.removeSuffix ":latest" name;
      buildsImage = other: other.build != null && withoutTag other.image == withoutTag service.image;
      inherit (if service.build != null then service else lib.findFirst buildsImage service (lib.attrValues services)) build;
    in
    if build == null then service.image else { build = builtins.toJSON build; };

  toMount =
    mount:
    let
      path = /. + mount.path;
      isDirectory = builtins.readFileType path == "directory";
      copyFile = builtins.path {
        inherit path;
        name = "mounted-file";
      };
      tmpfsOptions =
        lib.optional (mount.size != null) "size=${toString mount.size}"
        ++ lib.optional (mount.mode != null) "mode=${toOctal mount.mode}";
    in
    {
      inherit (mount) readOnly;
      path = mount.target;
    }
    // {
      bind.contents.source = if isDirectory then lib.cleanSource path else copyFile;
      # This is a volume with `nocopy`, or a bind mount of a path that the host lacks.
      empty.contents = "empty";
      # Any other volume starts with the image's files at that path.
      volume.contents = "image";
      tmpfs.tmpfs = lib.concatStringsSep "," tmpfsOptions;
      # This is a secret or a config.
      file = {
        inherit (mount) gid uid;
        contents = if mount.path == null then { inherit (mount) text; } else { source = copyFile; };
        # The default of both secrets and configs is 0444.
        mode = if mount.mode == null then 292 else mount.mode;
      };
    }
    .${mount.kind};
  toOctal = number: lib.optionalString (number >= 8) (toOctal (number / 8)) + toString (number - number / 8 * 8);

  toModule =
    name: service:
    { config, nodes, ... }:
    {
      # A service's own values are defaults, so that `nodes.NAME` in the spec can replace them.
      image = lib.mapAttrs (_: lib.mkDefault) {
        from = imageOf service;
        inherit (service) command entrypoint maxRestarts stopSignal user;
        directory = service.workingDir;
        stopTimeout = service.stopGracePeriod;
        extraGroups = service.groupAdd;
        healthcheck = if service.healthcheck == null then { } else service.healthcheck;
        # If the project has private values, this marker keeps `store push` from uploading the results.
        private = images.markerInputs project.privateMarker;
        mounts =
          map toMount service.mounts
          ++ lib.optional service.readOnly {
            path = "/";
            readOnly = true;
          };
      }
      // {
        environment = lib.mapAttrs (_: lib.mkDefault) service.environment;
      };

      jobs.main = lib.mkIf (!config.systemd.enable) {
        after = mainJobs (dependenciesOf "healthy" service ++ dependenciesOf "completed" service);
        afterStartOf = mainJobs (dependenciesOf "started" service);
        oneshot = lib.mkDefault (dependentsOf "completed" name != [ ]);
        restart = lib.mkDefault (
          if config.jobs.main.oneshot && service.restart == "always" then "on-failure" else service.restart
        );
      };
      assertions = map (other: {
        where = locate service.location;
        assertion = nodes.${other}.fromImage.main.healthCheck != null || nodes.${other}.jobs.main.ready != null;
        message = "it waits for ${other} to be healthy, but ${other} has no health check";
      }) (dependenciesOf "healthy" service);

      virtualisation = {
        vlans = lib.mkDefault (vlansOf service);
        forwardPorts = map (port: {
          host.port = port.published;
          guest.port = port.target;
        }) service.ports;
        # A machine needs memory for its kernel too, and has at least the usual 1024 MiB.
        memorySize = lib.mkIf (service.memoryLimit != null) (
          lib.mkDefault (lib.max 1024 (service.memoryLimit / 1048576 + 256))
        );
      };
      networking = {
        hostName = lib.mkIf (service.hostname != null) (lib.mkDefault service.hostname);
        hosts = service.extraHosts;
        aliasesByVlan = lib.mapAttrs' (network: lib.nameValuePair (toString vlanByNetwork.${network})) service.networks;
      };
      boot.kernel.sysctl = service.sysctls;
    };
in
lib.mapAttrs (name: service: [
  {
    where = locate service.location;
    value = toModule name service;
  }
]) services
