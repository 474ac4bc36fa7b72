# What a test machine leaves out of Debian's boot. Under emulation, each program that is started
# costs about a third of a second.
{ config, lib, ... }:
let
  declares = prefix: lib.any (lib.hasPrefix prefix) (lib.attrNames config.environment.etc);

  masked = [
    # They would change the machine, or take apt's lock, at a time that no test has chosen.
    "apt-daily.timer"
    "apt-daily-upgrade.timer"
    "dpkg-db-backup.timer"
    "e2scrub_all.timer"
    "e2scrub_reap.service"
    "fstrim.timer"
    # /tmp stays on the disk, as without systemd.
    "tmp.mount"
    # The installation has done these, or the agent has.
    "ldconfig.service"
    "modprobe@drm.service"
    "modprobe@fuse.service"
    "systemd-hwdb-update.service"
    "systemd-journal-catalog-update.service"
    "systemd-random-seed.service"
    "systemd-remount-fs.service"
    "systemd-update-done.service"
    # There is no firmware to store anything, nor to pass anything on.
    "modprobe@efi_pstore.service"
    "systemd-udev-load-credentials.service"
    # The console is for the test's log.
    "serial-getty@ttyS0.service"
  ];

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
