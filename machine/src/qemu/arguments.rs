//! QEMU's command line.

use std::os::fd::RawFd;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use store_agent::{BESIDE, FILE_SYSTEM_TAG, JOURNAL_SOCKET};
use store_core::StorePath;
use store_vmimage::{BootImage, Hardware};

use super::Accelerator;

/// Folders in QEMU's sandbox: the boot image, and the one that holds the disks and [`SOCKET`].
pub(super) const BOOT: &str = "/image";
pub(super) const MACHINE: &str = "/machine";
pub(super) const SOCKET: &str = "virtiofs";

pub(super) const RAM_FD: RawFd = 3;
pub(super) const AGENT_FD: RawFd = 4;
pub(super) const MONITOR_FD: RawFd = 5;
pub(super) const FIRST_PORT_FD: RawFd = 6;

const KERNEL_PARAMS: &[&str] = &[
    "console=ttyS0",
    "quiet",
    // With `-no-reboot`, a panic ends QEMU at once.
    "panic=-1",
    "reboot=t",
    // A guest that the host holds up must not take its clock for broken.
    "no_timer_check",
    "tsc=reliable",
    // The agent names the network cards, and udev is to leave them so.
    "net.ifnames=0",
    // Work at boot that a test does not need.
    "cryptomgr.notests",
    "mitigations=off",
    "audit=0",
];

/// The processor, the memory, the console, the monitor and the agent's port.
pub(super) fn core(hardware: &Hardware, accelerator: Accelerator) -> Vec<String> {
    let Hardware { memory_size, cores, .. } = hardware;
    let (accel, cpu) = match accelerator {
        Accelerator::Kvm => ("kvm", "host"),
        Accelerator::Tcg => ("tcg", "max,la57=off"),
    };
    split(&format!(
        "-nodefaults -no-user-config -no-reboot -display none -accel {accel} -cpu {cpu} -smp {cores}
         -m {memory_size}M
         -object memory-backend-file,id=ram,size={memory_size}M,share=on,mem-path=/proc/self/fd/{RAM_FD}
         -chardev stdio,id=console -serial chardev:console
         -chardev socket,id=monitor,fd={MONITOR_FD} -mon monitor,mode=control
         -chardev socket,id=agent,fd={AGENT_FD}
         -device virtio-serial-pci,max_ports=2 -device virtserialport,id=port,chardev=agent,name=agent"
    ))
}

/// The smallest machine.
///
/// The firmware is qboot because with SeaBIOS and an initramfs, `microvm` loses its ACPI tables.
pub(super) fn small_machine(hardware: &Hardware) -> Vec<String> {
    let graphics = "-device bochs-display,xres=1024,yres=768,romfile=
                    -device virtio-keyboard-pci -device virtio-tablet-pci";
    split(&format!(
        "-machine microvm,pcie=on,rtc=on,memory-backend=ram -bios qboot.rom {}",
        if hardware.graphics { graphics } else { "" },
    ))
}

/// Starts that machine straight in the boot image's kernel.
pub(super) fn kernel(hardware: &Hardware, accelerator: Accelerator) -> Vec<String> {
    let own = match accelerator {
        Accelerator::Kvm => "init_on_alloc=0".into(),
        // An emulated guest reads the host's counter, and cannot measure its rate reliably.
        //
        // The exporter writes to RAM behind QEMU's back, so QEMU would go on running what it has
        // translated of a page's earlier contents. It drops that when the guest clears the page.
        Accelerator::Tcg => format!("tsc_early_khz={} init_on_alloc=1", *TSC_KHZ),
    };
    let fixed = KERNEL_PARAMS.iter().map(|param| param.to_string()).chain([own]);
    let params: Vec<_> = fixed.chain(hardware.kernel_params.iter().cloned()).collect();
    let (kernel, initramfs) = (BootImage::KERNEL, BootImage::INITRAMFS);
    let mut words = split(&format!("-kernel {BOOT}/{kernel} -initrd {BOOT}/{initramfs} -append"));
    words.push(params.join(" "));
    words
}

/// A PC whose BIOS starts what is on a disk. Boot loaders need its screen and its keyboard.
pub(super) fn firmware_boot(hardware: &Hardware) -> Vec<String> {
    let pointer = if hardware.graphics { "-device virtio-tablet-pci" } else { "" };
    split(&format!(
        "-machine q35,graphics=off,memory-backend=ram -boot strict=on,reboot-timeout=0
         -device VGA,xres=1024,yres=768 {pointer}"
    ))
}

/// Files that make systemd 256 or later, on any system, mount the store and start the agent. See
/// systemd.system-credentials(7).
pub(super) fn credentials(boot_image: &StorePath) -> [(&'static str, String); 3] {
    let (export, agent) = ("/run/store/export", BootImage::AGENT);
    let unit = format!(
        "[Unit]\nDescription=The agent of store's tests\nIgnoreOnIsolate=yes\n[Service]\n\
         ExecStartPre=mkdir -p {export} /nix/store\n\
         ExecStartPre=mount -t virtiofs -o ro {FILE_SYSTEM_TAG} {export}\n\
         ExecStartPre=mount --bind {export}/store /nix/store\n\
         ExecStart={boot_image}/{agent} {BESIDE}\nStandardError=journal+console\n"
    );
    [
        ("systemd.extra-unit.store-agent.service", unit),
        ("systemd.unit-dropin.basic.target", "[Unit]\nWants=store-agent.service\n".into()),
        ("journal.forward_to_socket", JOURNAL_SOCKET.into()),
    ]
    .map(|(name, text)| (name, format!("io.systemd.credential:{name}={text}")))
}

pub(super) fn credential(file: &str) -> Vec<String> {
    split(&format!("-smbios type=11,path={MACHINE}/{file}"))
}

/// The file of a disk. The first is the one under the root's overlay.
pub(super) fn disk(number: usize) -> String {
    format!("disk{number}")
}

/// The exporter and the disks. What the guest has flushed is in the host's cache, which is as
/// durable as a test's disk has to be. An I/O error of the host pauses the guest, which ends the
/// test, so that the guest never takes it for an error of its own disk.
pub(super) fn storage(hardware: &Hardware, boot_from: Option<usize>) -> Vec<String> {
    let disks = (0..=hardware.empty_disks.len()).map(|number| {
        let (name, is_first) = (disk(number), boot_from.is_some_and(|it| it + 1 == number));
        format!(
            " -drive if=none,id={name},format=raw,cache=unsafe,discard=unmap,werror=stop,rerror=stop,file={MACHINE}/{name}
              -device virtio-blk-pci,drive={name},serial={name}{}",
            if is_first { ",bootindex=0" } else { "" }
        )
    });
    split(&format!(
        "-chardev socket,id=files,path={MACHINE}/{SOCKET}
         -device vhost-user-fs-pci,chardev=files,tag={FILE_SYSTEM_TAG},queue-size=1024 {}",
        disks.collect::<String>()
    ))
}

/// A card that is plugged into the socket at this descriptor. Without a `mac`, the agent gives it one.
///
/// After a restore with no announcements, QEMU 10.0 has freed the timer for the guest's own, and
/// crashes on it when the guest resets the card.
pub(super) fn network_card(descriptor: RawFd, mac: Option<[u8; 6]>) -> Vec<String> {
    let mac = mac.map(|mac| format!(",mac={}", mac.map(|byte| format!("{byte:02x}")).join(":")));
    split(&format!(
        "-netdev stream,id=net{descriptor},server=off,addr.type=fd,addr.str={descriptor}
         -device virtio-net-pci,id=card{descriptor},netdev=net{descriptor},romfile=,guest_announce=off{}",
        mac.unwrap_or_default()
    ))
}

fn split(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

/// The rate of the host's time-stamp counter.
pub(super) static TSC_KHZ: LazyLock<u128> = LazyLock::new(|| {
    // Of several readings of both clocks, the one that was interrupted least.
    let sample = || {
        let readings = (0..16).map(|_| {
            // SAFETY: every x86-64 processor has the instruction.
            let read = || unsafe { std::arch::x86_64::_rdtsc() };
            let (before, time, after) = (read(), Instant::now(), read());
            (after.wrapping_sub(before), before, time)
        });
        readings.min().expect("there are readings")
    };
    let (_, first, start) = sample();
    std::thread::sleep(Duration::from_millis(10));
    let (_, last, end) = sample();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
});
