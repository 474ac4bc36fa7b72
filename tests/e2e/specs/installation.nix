# A machine copies its own system to an empty disk, and then boots from that disk through GRUB.
{ pkgs, ... }:
let
  boot = pkgs.runCommand "boot" { nativeBuildInputs = [ pkgs.linux-image-cloud-amd64 ]; } ''
    install -D /boot/vmlinuz-* $out/linux
    /usr/sbin/mkinitramfs -o $out/initrd $(ls /lib/modules)
  '';
in
{
  nodes.machine = {
    virtualisation.emptyDiskImages = [ 2048 ];
    environment.systemPackages = with pkgs; [ e2fsprogs fdisk grub-pc-bin grub2-common ];
  };
  testScript = ''
    t.assertRaisesRegex(MachineError, "/dev/vdb", machine.start, boot_from="/dev/vdc")
    machine.succeed(
        "echo 'start=2048, bootable' | sfdisk -q /dev/vdb; udevadm settle; mkfs.ext4 -q /dev/vdb1; mount /dev/vdb1 /mnt",
        "tar -cC / --one-file-system --exclude=./usr/share/{doc,locale,man} . | tar -xC /mnt",
        "cp ${boot}/* /mnt/boot",
        "grub-install --target=i386-pc --boot-directory=/mnt/boot /dev/vdb",
        "echo 'linux /boot/linux root=/dev/vdb1 rw console=ttyS0 quiet; initrd /boot/initrd; boot' > /mnt/boot/grub/grub.cfg",
    )
    machine.shutdown()
    machine.start(boot_from="/dev/vdb")
    machine.wait_for_unit("multi-user.target")
    t.assertEqual(machine.succeed("findmnt -no SOURCE /"), "/dev/vdb1\n")
  '';
}
