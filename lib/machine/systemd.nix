# The options `systemd.*`, which make systemd a machine's init and declare its units.
# unit-types.nix has the options of each type of unit, and turns them into unit files.
{
  config,
  lib,
  options,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    attrsOption
    boolOption
    listOption
    needsSystemd
    nullableOption
    submoduleOf
    withDefaultText
    ;
  inherit (config) systemd;
  inherit (config.services.getty) autologinUser;
  unitTypes = import ./unit-types.nix;
  debian = import ../pkgs/debian.nix;

  # Every Debian system with systemd has these packages, so test scripts rely on them. `debian.group`
  # bundles them into one layer of the root file system, which machines share.
  systemdPackages = debian.group "systemd" [
    "dbus"
    "dbus-user-session"
    "iproute2"
    "iputils-ping"
    "kmod"
    "libpam-systemd"
    "linux-sysctl-defaults"
    "procps"
    "sudo"
    "systemd-sysv"
    "udev"
  ];

  unitTypeByOption = {
    services = "service";
    sockets = "socket";
    timers = "timer";
    paths = "path";
    targets = "target";
  };
  unitOptionNames = lib.attrNames unitTypeByOption ++ [ "units" ];

  # Declares `services`, `sockets` and so on for one service manager, which the phrase `manager` names in
  # the descriptions. The attributes of `extra` are added to each declaration.
  unitOptions =
    manager: extra:
    lib.mapAttrs (
      _: type:
      attrsOption (submoduleOf
        unitTypes.${type}.options
      ) "The ${type} units of ${manager}, by name without the suffix `.${type}`."
      // extra
    ) unitTypeByOption
    // {
      units =
        attrsOption (submoduleOf unitTypes.unit.options) "Units of any type for ${manager}, by full name, such as `data.mount`. Each is given as the text of its unit file." // extra;
    };

  # In the following functions, `scope` is "system" or "user", and `manager` is the value of `systemd`
  # or of `systemd.user`.
  scriptPrefix = scope: name: "systemd/scripts/${scope}/${name}";
  unitsOf =
    scope: manager:
    lib.concatMapAttrs (
      optionName: type:
      lib.mapAttrs' (name: unit: {
        name = "${name}.${type}";
        value = {
          inherit (unit)
            enable
            wantedBy
            requiredBy
            aliases
            replacesPackaged
            ;
          text = unitTypes.${type}.text (scriptPrefix scope name) unit;
        };
      }) manager.${optionName}
    ) unitTypeByOption;
  scriptsOf =
    scope: manager: lib.concatMapAttrs (name: unitTypes.scriptFiles (scriptPrefix scope name)) manager.services;
  timersForStartAt =
    manager:
    lib.mapAttrs (_: service: {
      wantedBy = [ "timers.target" ];
      timerConfig.OnCalendar = service.startAt;
    }) (lib.filterAttrs (_: service: service.enable && service.startAt != [ ]) manager.services);
in
{
  options = {
    systemd = unitOptions "the system's service manager" { } // {
      enable = withDefaultText "`true`, or `false` on a machine with an `image`" (
        boolOption (config.image == null)
          "Whether systemd is the machine's init. Without systemd, a small init from `store` runs the machine's `jobs`, and the machine boots several times as fast. On a machine with an `image`, this boots the image's own systemd instead of its entrypoint."
      );
      tmpfiles.rules = listOption types.str "Rules that create files and directories at boot, as lines for tmpfiles.d(5).";
      user = unitOptions "each user's service manager" { visible = "shallow"; };
    };
    services.getty.autologinUser = nullableOption types.str "The user who is logged in automatically on the virtual terminals.";
  };

  config = lib.mkMerge [
    {
      assertions =
        map (
          name: needsSystemd config "systemd.${name}" options.systemd.${name} (systemd.${name} != { })
        ) unitOptionNames
        ++ map (
          name: needsSystemd config "systemd.user.${name}" options.systemd.user.${name} (systemd.user.${name} != { })
        ) unitOptionNames
        ++ [
          (needsSystemd config "systemd.tmpfiles.rules" options.systemd.tmpfiles.rules (systemd.tmpfiles.rules != [ ]))
          (needsSystemd config "services.getty" options.services.getty.autologinUser (autologinUser != null))
        ];
    }
    (lib.mkIf systemd.enable {
      environment.systemPackages = lib.optional (config.image == null) systemdPackages;
      environment.etc =
        scriptsOf "system" systemd
        // scriptsOf "user" systemd.user
        // {
          # Without a machine ID, systemd would run its first-boot set-up.
          machine-id.text = lib.mkDefault "${builtins.hashString "md5" config.networking.hostName}\n";
          "tmpfiles.d/00-store.conf" = lib.mkIf (systemd.tmpfiles.rules != [ ]) {
            text = lib.concatLines systemd.tmpfiles.rules;
          };
        };
      systemd = {
        units = unitsOf "system" systemd;
        timers = timersForStartAt systemd;
        user.units = unitsOf "user" systemd.user;
        user.timers = timersForStartAt systemd.user;
        # `store` sets up the network before systemd starts, so there is no network service that
        # would pull in these targets.
        targets = lib.genAttrs [ "network" "network-online" ] (_: {
          wantedBy = [ "multi-user.target" ];
        });
        # Unlike Debian's unit, this command line names its terminal. NixOS test scripts find the process by that name.
        services."getty@".serviceConfig.ExecStart = lib.mkDefault "-/sbin/agetty ${
          lib.optionalString (autologinUser != null) "--autologin ${autologinUser} "
        }--noreset --noclear %I \${TERM}";
      };
    })
  ];
}
