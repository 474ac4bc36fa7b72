# Chooses the systemd units that can start in the first half of a virtual machine's boot.
#
# A virtual machine with systemd boots in two halves. A snapshot is saved between them, and later
# runs restore it instead of repeating the first half. The first half runs before the machine has
# its users, addresses, units and most of its files. So it can start only systemd's own units, and
# only those that the machine's configuration does not affect. All other units start in the second
# half, in their usual order. Editing one of the machine's files therefore repeats the first half
# only if the file is in `reads`, or if the edit changes the chosen units or the installed Debian
# packages.
#
# The result is null if the boot cannot be split.
{
  lib,
  config,
  # Whether the machine has a screen.
  graphics,
  # The files that the machine's options declare; see ../test/files.nix.
  files,
}:
let
  paths = map (file: file.path) files;
  declaresEtc = prefixes: lib.any (prefix: lib.any (lib.hasPrefix "/etc/${prefix}") paths) prefixes;
  hasMountUnit = lib.any (name: lib.hasSuffix ".mount" name && config.systemd.units.${name}.enable) (
    lib.attrNames config.systemd.units
  );
  # Any boot script could mount something.
  mayMount =
    config.boot.scripts != { }
    || declaresEtc [
      "fstab"
      "crypttab"
    ]
    || hasMountUnit;

  # Whether each part of systemd can start in the first half. It cannot if the user has configured it.
  isEarly = rec {
    modules = !declaresEtc [ "modules" ];
    sysctl = modules && !declaresEtc [ "sysctl" ];
    tmpfiles =
      !mayMount
      && !declaresEtc [
        "tmpfiles.d/"
        "sysusers.d/"
      ];
    udev =
      !declaresEtc [
        "udev/"
        "systemd/network/"
      ];
    dbus = tmpfiles && !declaresEtc [ "dbus-1/" ];
    # On a machine with a screen, logind would start a login prompt.
    logind = dbus && udev && !graphics && !declaresEtc [ "systemd/logind.conf" ];
  };

  units = [
    "systemd-journald.service"
    "systemd-journald-dev-log.socket"
    "kmod-static-nodes.service"
    "sys-kernel-config.mount"
    "user.slice"
  ]
  ++ lib.optional isEarly.modules "systemd-modules-load.service"
  ++ lib.optional isEarly.sysctl "systemd-sysctl.service"
  ++ lib.optionals isEarly.tmpfiles [
    "systemd-tmpfiles-setup-dev-early.service"
    "systemd-tmpfiles-setup-dev.service"
    "systemd-journal-flush.service"
    "systemd-tmpfiles-setup.service"
  ]
  ++ lib.optionals isEarly.udev [
    "systemd-udevd.service"
    "systemd-udev-trigger.service"
  ];
  services =
    lib.optionals isEarly.dbus [
      "dbus.socket"
      "dbus.service"
    ]
    ++ lib.optional isEarly.logind "systemd-logind.service";

  # systemd loads these units together with the early ones, although it does not start them. If their
  # files changed after the snapshot, systemd would have to reload all units.
  loadedUnits = (import ./masked-units.nix) ++ [
    "getty@"
    "getty-static"
    "network.target"
    "network-online.target"
    "systemd-sysusers.service"
  ];
  unitFilePrefixes =
    units
    ++ services
    ++ loadedUnits
    ++ [
      "systemd-journald"
      "systemd-udevd"
      "modprobe@"
      "service.d/"
      "socket.d/"
      "systemd-.service.d/"
    ];

  changesBootTarget =
    parameter:
    builtins.match "(rd\\.)?systemd\\.(unit|wants|run)=.*|rescue|emergency|single|[1-5sS]" parameter != null;
in
# The units above are those of Debian's systemd, and a container image may have any other.
if !config.systemd.enable || config.image != null || lib.any changesBootTarget config.boot.kernelParams then
  null
else
  {
    # `units` start first. `services` follow, without the targets that they normally require.
    inherit units services;
    # Whether systemd has to reload its configuration before the second half, to run its generators again.
    needsReload =
      mayMount
      || declaresEtc [
        "init.d/"
        "rc"
        "systemd/system/default.target"
      ];
    # The prefixes of the paths of the files that the first half reads.
    reads = [
      "/usr/lib/modules/"
    ]
    ++ map (prefix: "/etc/${prefix}") [
      "default/locale"
      "hostname"
      "ld.so"
      "locale.conf"
      "localtime"
      "machine-id"
      "modprobe.d/"
    ]
    ++ map (prefix: "/etc/systemd/${prefix}") [
      "journald.conf"
      "system.conf"
      "system-generators/"
      "system-environment-generators/"
    ]
    ++ map (prefix: "/etc/systemd/system/${prefix}") unitFilePrefixes
    ++ map (unit: "/etc/systemd/scripts/system/${lib.removeSuffix ".service" unit}/") (units ++ services);
  }
