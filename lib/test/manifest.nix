# Converts one machine's evaluated options to its manifest, which is the JSON description of the
# machine that the Rust code which runs the test (the driver) reads. vmimage/src/manifest.rs defines
# the format.
{
  lib,
  pkgs,
  debian,
  name,
  config,
  options,
  # The configuration of each machine of the test, by name.
  nodes,
  # The "FILE:LINE" at which the machine is defined under `nodes`, for error messages.
  where,
  # The store paths that the test script mentions, as one string. The script may run them on any machine.
  scriptInputs,
  # The names of the methods that the script calls on this machine and that need, respectively, a
  # screen, a virtual clock or QEMU's monitor, and a kernel of the machine's own.
  screenCalls,
  hardwareCalls,
  kernelCalls,
  # Whether the script is checked before it runs; see the option `skipLint`.
  isLinted,
  # Debian packages that the user has had rebuilt or replaced. They are installed wherever Debian's
  # own packages of the same names would be.
  substitutes,
  # Takes a set such as `pkgs.linuxPackages` and a list of packages with extra modules, and returns
  # `{ files, bootImage, modules }`.
  kernelParts,
}:
let
  inherit (config) boot environment fromImage virtualisation;
  inherit (import ../modules/option-helpers.nix) formatSetting needsGuest;

  # A location inside this Nix library, whose paths start with `<store>`, would not help the user, so
  # the machine's location replaces it.
  throwAt =
    location: message:
    let
      isUseless = location == null || lib.hasPrefix "<store>" location || lib.hasPrefix "/<store>" location;
    in
    throw "${if isUseless then where else location}: ${name}: ${message}";
  valuesToStrings = lib.mapAttrs (_: value: "${value}");

  # A guest is a QEMU VM, as opposed to a container.
  isGuest = virtualisation.backend == "qemu";
  # This cannot be the default of `virtualisation.graphics`. The script may read any option, so an
  # option that depended on the script's text would be an infinite recursion.
  graphics =
    isGuest
    && (if virtualisation.graphics == null then screenCalls != [ ] && fromImage == null else virtualisation.graphics);
  # Whether the user has chosen a kernel or extra modules. An option's `where` is null unless it was set.
  hasOwnKernel = options.boot.kernelPackages.where != null || boot.extraModulePackages != [ ];
  kernel =
    if isGuest then
      kernelParts (
        if graphics && !hasOwnKernel then pkgs.linuxPackages_generic else boot.kernelPackages
      ) boot.extraModulePackages
    else
      {
        files = null;
        bootImage = null;
        modules = null;
      };

  jobs = import ./jobs.nix {
    inherit
      lib
      name
      config
      options
      nodes
      throwAt
      ;
  };

  # Returns a sysctl's path below /proc/sys. As in sysctl(8), a key whose first separator is a slash
  # is a path already. In any other key, dots and slashes swap their meanings.
  sysctlPath =
    key: if builtins.match "[^.]*/.*" key != null then key else lib.replaceStrings [ "." "/" ] [ "/" "." ] key;

  files = import ./files.nix {
    inherit
      lib
      config
      options
      graphics
      throwAt
      ;
  };

  # The part of the manifest that decides what is installed: the machine's root file system gets every
  # Debian package that the store paths in here refer to.
  software = {
    packages = map (package: "${package}") (
      environment.systemPackages
      ++ lib.optionals (graphics && config.systemd.enable) [
        pkgs.kbd
        pkgs.login
      ]
    );
    environment = {
      variables = valuesToStrings environment.variables;
      image = if fromImage == null then null else { inherit (fromImage) directory tools; };
    };
    setup =
      import ./accounts.nix { inherit lib config; }
      // import ./interfaces.nix { inherit lib config; }
      // {
        inherit (config.networking) hostName;
        files = files.declared;
        modules =
          lib.optionals graphics [
            "bochs"
            "evdev"
            "virtio_input"
          ]
          ++ boot.kernelModules;
        sysctl = lib.mapAttrs' (key: value: lib.nameValuePair (sysctlPath key) (formatSetting "1" "0" value)) (
          lib.filterAttrs (_: value: value != null) boot.kernel.sysctl
        );
        # Boot scripts run in the order of their names. A leading "~" only serves to sort a script last.
        scripts = lib.mapAttrsToList (name: script: script // { name = lib.removePrefix "~" name; }) boot.scripts;
        volumes = fromImage.mounts or [ ];
        jobs = jobs.forAgent;
      };
  };
  installed = builtins.toJSON software + scriptInputs;

  # Each package of `apt.available` becomes an apt repository that also holds its dependencies.
  available = map (
    package: "${if lib.isPath package then pkgs.localDeb package else package}"
  ) config.apt.available;
  repositories = map (
    package: debian.aptRepository (package + toString substitutes) (toString (available ++ software.packages))
  ) available;

  refuseCalls = limitation: map (call: needsGuest null "the script's ${call}()" limitation);
  containerAssertions = lib.optionals (!isGuest && isLinted) (
    refuseCalls "no screen" screenCalls
    ++ refuseCalls "no clock and no monitor of its own" hardwareCalls
    ++ refuseCalls "no kernel of its own" kernelCalls
  );
  imageAssertions = lib.optional (fromImage != null) {
    assertion = !graphics;
    message = "a screen needs Debian's packages, and this machine runs a container image\nhint: set `virtualisation.graphics = false`";
  };
  failedAssertion = lib.findFirst (check: !check.assertion) null (
    config.assertions ++ containerAssertions ++ imageAssertions
  );
  showWarnings =
    value: lib.foldl' (value: warning: builtins.warn "${name}: ${warning}" value) value config.warnings;
  checkAssertions =
    value:
    if failedAssertion == null then
      showWarnings value
    else
      throwAt (failedAssertion.where or (lib.locate "assertion" failedAssertion null)) failedAssertion.message;

  # Converts an entry of `monitoring.deny`, the programs and libraries whose function calls the
  # script may not trace. A Debian package is identified by its name, because only dpkg on the machine
  # knows its files.
  denyPattern =
    entry:
    if entry.builder or null == "builtin:debian-package" then "deb:${entry.pname or entry.name}" else "${entry}";
in
checkAssertions {
  # A string whose context holds every package that can run on the machine.
  references = installed + toString available + toString kernel.modules;
  manifest = software // {
    inherit name substitutes;
    coverage = import ./coverage.nix { inherit lib config; };
    deny = map denyPattern config.monitoring.deny;
    inherit (kernel) bootImage modules;
    # If the kernel was built for coverage, its files include the `.gcno` files that a coverage
    # report needs.
    kernel = kernel.files;
    systemd = config.systemd.enable;
    earlyBoot =
      if isGuest then
        import ../machine/early-boot.nix {
          inherit lib config graphics;
          files = files.declared;
        }
      else
        null;
    jobs = jobs.names;
    # Naming these paths makes them inputs of the test. The driver does not read this attribute.
    imageInputs = fromImage.testInputs or [ ];
    setup = software.setup // {
      modprobe = lib.optionalString isGuest (
        if fromImage == null then "${kernel.modules}/sbin/modprobe" else "${fromImage.tools}/modprobe"
      );
      files = software.setup.files ++ files.forRepositories repositories;
    };
    hardware = {
      inherit graphics;
      inherit (virtualisation)
        memorySize
        diskSize
        cores
        vlans
        ;
      # These are Debian's security modules without `bpf`. With `bpf`, systemd spends seconds of each
      # boot on reading the kernel's type information.
      kernelParams =
        lib.optional config.systemd.enable "lsm=landlock,lockdown,yama,integrity,apparmor,selinux"
        ++ boot.kernelParams;
      emptyDisks = virtualisation.emptyDiskImages;
    };
    forwards = map (forward: {
      host = forward.host.port;
      guest = forward.guest.port;
      address = if forward.guest.address == "" then null else forward.guest.address;
    }) virtualisation.forwardPorts;
    # Debian's root file system has every Debian package that the store paths in `contents` refer to.
    root =
      fromImage.root or (debian.builtin "debian-root" (
        {
          name = "${name}-root";
          contents = installed + toString substitutes;
        }
        // lib.optionalAttrs (config.debconf.selections != "") { inherit (config.debconf) selections; }
      ));
  };
}
