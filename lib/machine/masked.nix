# The units of Debian's that a test machine does not start.
[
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
]
