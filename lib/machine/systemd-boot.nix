# What a test machine leaves out of Debian's boot. Under emulation, each program that is started
# costs about a third of a second.
{ config, lib, ... }:
let
  declares = prefix: lib.any (lib.hasPrefix prefix) (lib.attrNames config.environment.etc);

  masked = import ./masked.nix;

  generators = [ "getty" "gpt-auto" "hibernate-resume" "ssh" "system-update" "tpm2" ];

  # The devices that units and programs ask udev for. The agent has loaded their drivers.
  subsystems =
    [ "block" "drm" "graphics" "input" "misc" "net" ]
    ++ lib.optional config.systemd.units."serial-getty@ttyS0.service".enable "tty";
in
{
  config = lib.mkIf config.systemd.enable {
    environment.etc = lib.listToAttrs (
      map (name: lib.nameValuePair "systemd/system-generators/systemd-${name}-generator" { source = lib.mkDefault "/dev/null"; }) generators
    );
    systemd.units = lib.genAttrs masked (_: { enable = lib.mkDefault false; }) // {
      "systemd-sysusers.service".enable = lib.mkDefault (declares "sysusers.d/");
    };
    systemd.services.systemd-udev-trigger.serviceConfig.ExecStart = lib.mkDefault "-udevadm trigger --action=add ${
      toString (map (name: "--subsystem-match=${name}") subsystems)
    }";
  };
}
