# A machine's configuration as the driver reads it; see vmimage/src/manifest.rs.
{
  lib,
  pkgs,
  debian,
  name,
  config,
  options,
  # Where the node is written, for messages.
  where,
  # The store paths that the script mentions, as a string. The script may run them on any machine.
  scriptInputs,
  # The script's calls on it that take a screen, other hardware, or a kernel.
  screenCalls,
  hardwareCalls,
  kernelCalls,
  isLinted,
  # Rebuilt packages, for wherever Debian's would be installed.
  substitutes,
  # From a kernel and further packages of modules to `{ files, bootImage, modules }`.
  kernelParts,
}:
let
  inherit (config) boot environment virtualisation;
  problemAt = place: text: throw "${if place == null || lib.hasPrefix "<store>" place || lib.hasPrefix "/<store>" place then where else place}: ${name}: ${text}";
  strings = lib.mapAttrs (_: value: "${value}");

  # The script may read any option, so none can depend on what the script does.
  graphics = isGuest && (if virtualisation.graphics == null then screenCalls != [ ] else virtualisation.graphics);
  isGuest = virtualisation.backend == "qemu";
  hasOwnKernel = options.boot.kernelPackages.where != null || boot.extraModulePackages != [ ];
  kernel =
    if isGuest then
      kernelParts (if graphics && !hasOwnKernel then pkgs.linuxPackages_generic else boot.kernelPackages) boot.extraModulePackages
    else
      { files = null; bootImage = null; modules = null; };

  # The jobs that `started` lacks, each after those that it names.
  startOrder =
    started:
    let
      waiting = removeAttrs config.jobs started;
      ready = lib.attrNames (lib.filterAttrs (_: job: lib.all (other: !waiting ? ${other}) job.after) waiting);
    in
    if waiting == { } then
      started
    else if ready == [ ] then
      problemAt options.jobs.where "these jobs wait for each other: ${toString (lib.attrNames waiting)}"
    else
      startOrder (started ++ ready);

  job =
    name:
    let
      inherit (config.jobs.${name}) exec user environment restart;
    in
    {
      inherit name user restart;
      command = if lib.isString exec then [ "/bin/bash" "-c" "--" exec ] else exec;
      environment = strings environment;
    };

  files = import ./files.nix { inherit lib config options graphics problemAt; };

  contents = {
    packages = map (package: "${package}") (environment.systemPackages ++ lib.optionals (graphics && config.systemd.enable) [ pkgs.kbd pkgs.login ]);
    environment = strings environment.variables;
    setup = import ./accounts.nix { inherit lib config; } // import ./interfaces.nix { inherit lib config; } // {
      inherit (config.networking) hostName;
      files = files.declared;
      modules = lib.optionals graphics [ "bochs" "evdev" "virtio_input" ] ++ boot.kernelModules;
      # As for sysctl(8), dots and slashes swap their meanings.
      sysctl = lib.mapAttrs' (key: value: {
        name = if builtins.match "[^.]*/.*" key != null then key else lib.replaceStrings [ "." "/" ] [ "/" "." ] key;
        value = (import ../machine/common.nix).text "1" "0" value;
      }) (lib.filterAttrs (_: value: value != null) boot.kernel.sysctl);
      scripts = lib.mapAttrsToList (name: script: script // { name = lib.removePrefix "~" name; }) boot.scripts;
      jobs = lib.optionals (!config.systemd.enable) (map job (startOrder [ ]));
    };
  };
  installed = builtins.toJSON contents + scriptInputs;

  available = map (it: "${if lib.isPath it then pkgs.localDeb it else it}") config.apt.available;
  repositories = map (it: debian.available (it + toString substitutes) (toString (available ++ contents.packages))) available;

  refused = lack: map (call: (import ../machine/common.nix).needsGuest null "the script's ${call}()" lack);
  impossible = lib.optionals (!isGuest && isLinted) (refused "no screen" screenCalls ++ refused "no clock and no monitor of its own" hardwareCalls ++ refused "no kernel of its own" kernelCalls);
  failed = lib.findFirst (it: !it.assertion) null (config.assertions ++ impossible);
  warn = value: lib.foldl' (value: text: builtins.warn "${name}: ${text}" value) value config.warnings;
  check = value: if failed == null then warn value else problemAt (failed.where or (lib.locate "assertion" failed null)) failed.message;
in
check {
  # A string that refers to all that runs on it.
  mentions = installed + toString available + toString kernel.modules;
  manifest = contents // {
    inherit name substitutes;
    coverage = import ./coverage.nix { inherit lib config; };
    # dpkg knows the files of a Debian package.
    deny = map (it: if it.builder or null == "builtin:debian-package" then "deb:${it.pname or it.name}" else "${it}") config.monitoring.deny;
    inherit (kernel) bootImage modules;
    # It may have notes for coverage.
    kernel = kernel.files;
    systemd = config.systemd.enable;
    earlyBoot = if isGuest then import ../machine/early-boot.nix { inherit lib config graphics; files = files.declared; } else null;
    jobs = startOrder [ ];
    setup = contents.setup // {
      modprobe = lib.optionalString isGuest "${kernel.modules}/sbin/modprobe";
      files = contents.setup.files ++ files.forRepositories repositories;
    };
    hardware = {
      inherit graphics;
      inherit (virtualisation) memorySize diskSize cores vlans;
      # Debian's list without `bpf`, for which systemd spends seconds on the kernel's types.
      kernelParams = lib.optional config.systemd.enable "lsm=landlock,lockdown,yama,integrity,apparmor,selinux" ++ boot.kernelParams;
      emptyDisks = virtualisation.emptyDiskImages;
    };
    forwards = map (it: {
      host = it.host.port;
      guest = it.guest.port;
      address = if it.guest.address == "" then null else it.guest.address;
    }) virtualisation.forwardPorts;
    root = debian.builtin "debian-root" (
      { name = "${name}-root"; contents = installed + toString substitutes; }
      // lib.optionalAttrs (config.debconf.selections != "") { inherit (config.debconf) selections; }
    );
  };
}
