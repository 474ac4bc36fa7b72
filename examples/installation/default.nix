# Tests installing an operating system. `target` copies the root file system of `server` onto an
# empty disk, installs GRUB there, and then boots from that disk.
{ pkgs, ... }:
{
  name = "installation";

  defaults.environment.systemPackages = [ pkgs.socat ];

  # The server sends a tar archive of its root file system to any client that connects.
  nodes.server = {
    environment.systemPackages = with pkgs; [ grub-pc-bin grub2-common linux-image-cloud-amd64 ];
    jobs.system.exec = "socat -U -b 262144 TCP-LISTEN:9000,fork EXEC:'tar -c -C / --one-file-system .'";
  };
  nodes.target = {
    environment.systemPackages = with pkgs; [ e2fsprogs fdisk ];
    virtualisation.emptyDiskImages = [ 2048 ];
  };

  testScript = ''
    start_all()
    server.wait_for_job("system")

    with subtest("install"):
        target.succeed(
            "echo 'start=2048, bootable' | sfdisk -q /dev/vdb && udevadm settle",
            "mkfs.ext4 -q -L installed /dev/vdb1 && mount /dev/vdb1 /mnt",
            "socat -u -b 262144 TCP:server:9000,retry=30 - | tar -x -C /mnt",
            "for it in dev proc sys; do mount --rbind /$it /mnt/$it; done",
            "echo 'LABEL=installed / ext4 defaults 0 0' > /mnt/etc/fstab",
            "echo installed > /mnt/etc/hostname",
            "printf 'GRUB_TIMEOUT=0\nGRUB_CMDLINE_LINUX=console=ttyS0\n' > /mnt/etc/default/grub",
            "chroot /mnt grub-install /dev/vdb",
            "chroot /mnt update-grub",
        )
        target.shutdown()
        server.crash()

    with subtest("boot from the disk, through the BIOS and GRUB"):
        target.start(boot_from="/dev/vdb")
        target.wait_for_unit("multi-user.target")
        t.assertIn("BOOT_IMAGE=/boot/vmlinuz", target.succeed("cat /proc/cmdline"))
        t.assertEqual(target.succeed("findmnt -no LABEL /; hostname"), "installed\ninstalled\n")
  '';
}
