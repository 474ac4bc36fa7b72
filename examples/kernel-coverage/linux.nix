# Builds Debian's kernel source with gcov, in a configuration that has little more than a guest needs.
{ pkgs }:
pkgs.mkDerivation {
  name = "linux";
  nativeBuildInputs = with pkgs; [ bc bison flex libelf-dev pkgs."linux-source-6.12" ];
  unpackPhase = "mkdir source; tar -xf /usr/src/linux-source-6.12.tar.xz -C source --strip-components=1; cd source";

  enabled = ''
    64BIT ACPI PCI PCI_MSI PCI_MMCONFIG X86_LOCAL_APIC HYPERVISOR_GUEST PARAVIRT KVM_GUEST PVH
    PRINTK TTY SERIAL_8250 SERIAL_8250_CONSOLE BLK_DEV_INITRD BINFMT_ELF BINFMT_SCRIPT MODULES
    MULTIUSER FUTEX EPOLL SIGNALFD TIMERFD EVENTFD POSIX_TIMERS FILE_LOCKING SHMEM INOTIFY_USER
    DEVTMPFS PROC_FS PROC_SYSCTL SYSFS TMPFS UNIX98_PTYS BLOCK BLK_DEV EXT4_FS OVERLAY_FS FUSE_FS VIRTIO_FS
    NET UNIX INET IPV6 NETDEVICES NET_CORE VIRTIO_MENU VIRTIO_PCI VIRTIO_BLK VIRTIO_NET VIRTIO_CONSOLE
    DEBUG_FS GCOV_KERNEL
  '';
  configurePhase = ''
    make tinyconfig
    scripts/config $(printf -- '--enable %s ' $enabled)
    make olddefconfig
    # Choose the code to measure. The option GCOV_PROFILE_ALL would measure the whole kernel.
    echo 'GCOV_PROFILE := y' >>fs/Makefile
  '';
  buildFlags = [ "bzImage" "modules" ];
  installPhase = ''
    install -D arch/x86/boot/bzImage "$out/boot/vmlinuz-$(make -s kernelrelease)"
    make modules_install INSTALL_MOD_PATH="$out" DEPMOD=true
    rm "$out"/lib/modules/*/build
  '';
}
