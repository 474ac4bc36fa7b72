# The systemd units of Debian that are masked on a test machine, so that they never start.
[
  # These units would change the machine, or take apt's lock, at an unpredictable time during a test.
  "apt-daily.timer"
  "apt-daily-upgrade.timer"
  "dpkg-db-backup.timer"
  "e2scrub_all.timer"
  "e2scrub_reap.service"
  "fstrim.timer"
  # /tmp stays on the disk, as it does on a machine without systemd.
  "tmp.mount"
  # The work of these units was already done, during package installation or by the program that
  # `store` runs in the machine before systemd starts.
  "ldconfig.service"
  "modprobe@drm.service"
  "modprobe@fuse.service"
  "systemd-hwdb-update.service"
  "systemd-journal-catalog-update.service"
  "systemd-random-seed.service"
  "systemd-remount-fs.service"
  "systemd-update-done.service"
  # The machine has no firmware that could store crash dumps or pass credentials.
  "modprobe@efi_pstore.service"
  "systemd-udev-load-credentials.service"
  # The serial console carries the test's log, so it has no login prompt.
  "serial-getty@ttyS0.service"
]
