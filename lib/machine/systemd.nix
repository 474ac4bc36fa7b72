# systemd as the init, and its units.
{ config, lib, options, ... }:
let
  inherit (lib) types;
  inherit (import ./common.nix) flag list needsSystemd optional record set;
  kinds = import ./unit-types.nix;
  debian = import ../pkgs/debian.nix;

  # What every Debian with systemd has, and scripts count on.
  system = debian.group "systemd" [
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

  plurals = { services = "service"; sockets = "socket"; timers = "timer"; paths = "path"; targets = "target"; };
  declare = manager: more:
    lib.mapAttrs (_: kind: set (record kinds.${kind}.options) "The ${kind} units of ${manager}, each by its name without `.${kind}`." // more) plurals
    // { units = set (record kinds.unit.options) "Units of any kind, by their full names." // more; };

  prefix = scope: name: "systemd/scripts/${scope}/${name}";
  unitsOf =
    scope: it:
    lib.concatMapAttrs (
      plural: kind:
      lib.mapAttrs' (name: unit: {
        name = "${name}.${kind}";
        value = { inherit (unit) enable wantedBy requiredBy aliases replacesPackaged; text = kinds.${kind}.text (prefix scope name) unit; };
      }) it.${plural}
    ) plurals;
  timersOf = it: lib.mapAttrs (_: service: { wantedBy = [ "timers.target" ]; timerConfig.OnCalendar = service.startAt; }) (
    lib.filterAttrs (_: service: service.enable && service.startAt != [ ]) it.services
  );
  scriptsOf = scope: it: lib.concatMapAttrs (name: kinds.scriptFiles (prefix scope name)) it.services;

  inherit (config) systemd;
  inherit (config.services.getty) autologinUser;
in
{
  options = {
    systemd = declare "the system" { } // {
      enable = flag true "Whether systemd is the init. If not, the agent is, and the machine boots several times as fast.";
      tmpfiles.rules = list types.str "Lines for tmpfiles.d(5).";
      user = declare "every user, with the same options" { visible = "shallow"; };
    };
    services.getty.autologinUser = optional types.str "Who is logged in on the virtual terminals.";
  };

  config = lib.mkMerge [
    {
      assertions =
        map (name: needsSystemd config "systemd.${name}" options.systemd.${name} (systemd.${name} != { })) (lib.attrNames plurals ++ [ "units" ])
        ++ map (name: needsSystemd config "systemd.user.${name}" options.systemd.user.${name} (systemd.user.${name} != { })) (lib.attrNames plurals ++ [ "units" ])
        ++ [
          (needsSystemd config "systemd.tmpfiles.rules" options.systemd.tmpfiles.rules (systemd.tmpfiles.rules != [ ]))
          (needsSystemd config "services.getty" options.services.getty.autologinUser (autologinUser != null))
        ];
    }
    (lib.mkIf systemd.enable {
      environment.systemPackages = [ system ];
      environment.etc = scriptsOf "system" systemd // scriptsOf "user" systemd.user // {
        # With an ID of its own, systemd does not take this for a new system's first boot.
        machine-id.text = lib.mkDefault "${builtins.hashString "md5" config.networking.hostName}\n";
        "tmpfiles.d/00-store.conf" = lib.mkIf (systemd.tmpfiles.rules != [ ]) { text = lib.concatLines systemd.tmpfiles.rules; };
      };
      systemd = {
        units = unitsOf "system" systemd;
        timers = timersOf systemd;
        user.units = unitsOf "user" systemd.user;
        user.timers = timersOf systemd.user;
        # The agent has set the network up, so no service is there to pull these in.
        targets = lib.genAttrs [ "network" "network-online" ] (_: { wantedBy = [ "multi-user.target" ]; });
        # Unlike Debian's, it names its terminal, by which NixOS scripts look for it.
        services."getty@".serviceConfig.ExecStart = lib.mkDefault "-/sbin/agetty ${
          lib.optionalString (autologinUser != null) "--autologin ${autologinUser} "
        }--noreset --noclear %I \${TERM}";
      };
    })
  ];
}
