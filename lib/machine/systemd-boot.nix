# Speeds up the boot of a machine with systemd, by turning off the parts of Debian's boot that a test
# does not need. In QEMU without KVM, starting any program costs about a third of a second.
{ config, lib, ... }:
let
  declaresEtc = prefix: lib.any (lib.hasPrefix prefix) (lib.attrNames config.environment.etc);

  maskedGenerators = [
    "getty"
    "gpt-auto"
    "hibernate-resume"
    "ssh"
    "system-update"
    "tpm2"
  ];

  # At boot, udev replays the events of only these subsystems, because units and programs wait for
  # their devices. The other events would only load drivers, which `store` loads before systemd starts.
  udevSubsystems = [
    "block"
    "drm"
    "graphics"
    "input"
    "misc"
    "net"
  ]
  ++ lib.optional config.systemd.units."serial-getty@ttyS0.service".enable "tty";
in
{
  config = lib.mkIf config.systemd.enable {
    environment.etc = lib.listToAttrs (
      map (
        name:
        lib.nameValuePair "systemd/system-generators/systemd-${name}-generator" {
          source = lib.mkDefault "/dev/null";
        }
      ) maskedGenerators
    );
    systemd.units =
      lib.genAttrs (import ./masked-units.nix) (_: {
        enable = lib.mkDefault false;
      })
      // {
        "systemd-sysusers.service".enable = lib.mkDefault (declaresEtc "sysusers.d/");
      }
      # This unit fails if a container image lacks kmod, because the machine's kernel has modules.
      // lib.optionalAttrs (config.image != null) { "kmod-static-nodes.service".enable = lib.mkDefault false; };
    # A container image need not have udev.
    systemd.services.systemd-udev-trigger = lib.mkIf (config.image == null) {
      serviceConfig.ExecStart = lib.mkDefault "-udevadm trigger --action=add ${
        toString (map (name: "--subsystem-match=${name}") udevSubsystems)
      }";
    };
  };
}
