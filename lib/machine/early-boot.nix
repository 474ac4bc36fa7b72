# What systemd does before the system snapshot, which is before the machine has its users, addresses,
# units and most of its files. Only units of systemd's own run then, and only those whose settings the
# machine leaves alone; the others wait, and run in their usual place. So an edit costs no boot unless
# it is to one of the files in `reads`.
#
# It gives null if the boot cannot be split.
{ lib, config, graphics, files }:
let
  paths = map (file: file.path) files;
  declares = starts: lib.any (start: lib.any (lib.hasPrefix "/etc/${start}") paths) starts;
  hasScripts = config.boot.scripts != { };
  mounts = hasScripts || declares [ "fstab" "crypttab" ] || lib.any (name: lib.hasSuffix ".mount" name && config.systemd.units.${name}.enable) (lib.attrNames config.systemd.units);

  modules = !declares [ "modules" ];
  sysctl = modules && !declares [ "sysctl" ];
  tmpfiles = !mounts && !declares [ "tmpfiles.d/" "sysusers.d/" ];
  udev = !declares [ "udev/" "systemd/network/" ];
  dbus = tmpfiles && !declares [ "dbus-1/" ];
  # With a screen, it would start a login.
  logind = dbus && udev && !graphics && !declares [ "systemd/logind.conf" ];

  chosen = table: map lib.head (lib.filter lib.last table);
  units = [
    [ "systemd-journald.service" true ]
    [ "systemd-journald-dev-log.socket" true ]
    [ "kmod-static-nodes.service" true ]
    [ "sys-kernel-config.mount" true ]
    [ "user.slice" true ]
    [ "systemd-modules-load.service" modules ]
    [ "systemd-sysctl.service" sysctl ]
    [ "systemd-tmpfiles-setup-dev-early.service" tmpfiles ]
    [ "systemd-tmpfiles-setup-dev.service" tmpfiles ]
    [ "systemd-journal-flush.service" tmpfiles ]
    [ "systemd-tmpfiles-setup.service" tmpfiles ]
    [ "systemd-udevd.service" udev ]
    [ "systemd-udev-trigger.service" udev ]
  ];
  services = [ [ "dbus.socket" dbus ] [ "dbus.service" dbus ] [ "systemd-logind.service" logind ] ];

  # systemd loads these with the early units, and would have to read all units again for them.
  loaded = (import ./masked.nix) ++ [ "getty@" "getty-static" "network.target" "network-online.target" "systemd-sysusers.service" ];
  ofUnits = chosen (units ++ services) ++ loaded ++ [ "systemd-journald" "systemd-udevd" "modprobe@" "service.d/" "socket.d/" "systemd-.service.d/" ];
in
if !config.systemd.enable || lib.any (word: builtins.match "(rd\\.)?systemd\\.(unit|wants|run)=.*|rescue|emergency|single|[1-5sS]" word != null) config.boot.kernelParams then
  null
else
  {
    units = chosen units;
    services = chosen services;
    needsReload = mounts || declares [ "init.d/" "rc" "systemd/system/default.target" ];
    reads =
      [ "/usr/lib/modules/" ]
      ++ map (start: "/etc/${start}") [ "default/locale" "hostname" "ld.so" "locale.conf" "localtime" "machine-id" "modprobe.d/" ]
      ++ map (start: "/etc/systemd/${start}") [ "journald.conf" "system.conf" "system-generators/" "system-environment-generators/" ]
      ++ map (start: "/etc/systemd/system/${start}") ofUnits
      # A unit's scripts are in a folder of its name.
      ++ map (unit: "/etc/systemd/scripts/system/${lib.removeSuffix ".service" unit}/") (chosen (units ++ services));
  }
