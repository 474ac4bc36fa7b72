//! QEMU's command line.

use std::os::fd::RawFd;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use store_agent::FILE_SYSTEM_TAG;
use store_vmimage::{BootImage, Hardware};

use super::Accelerator;

/// Folders in QEMU's sandbox: the boot image, and the one that holds [`DISK`] and [`SOCKET`].
pub(super) const BOOT: &str = "/image";
pub(super) const MACHINE: &str = "/machine";
pub(super) const DISK: &str = "disk";
pub(super) const SOCKET: &str = "virtiofs";

pub(super) const RAM_FD: RawFd = 3;
pub(super) const AGENT_FD: RawFd = 4;
pub(super) const FIRST_PORT_FD: RawFd = 5;

const KERNEL_PARAMS: &[&str] = &[
    "console=ttyS0",
    "quiet",
    // With `-no-reboot`, a panic ends QEMU at once.
    "panic=-1",
    "reboot=t",
    // A guest that the host holds up must not take its clock for broken.
    "no_timer_check",
    "tsc=reliable",
    // Work at boot that a test does not need.
    "cryptomgr.notests",
    "mitigations=off",
    "init_on_alloc=0",
    "audit=0",
];

/// The processor, the memory, the console and the agent's port.
///
/// The firmware is qboot because with SeaBIOS and an initramfs, `microvm` loses its ACPI tables.
pub(super) fn machine(hardware: &Hardware, accelerator: Accelerator) -> Vec<String> {
    let Hardware { memory_size, cores, kernel_params, .. } = hardware;
    let (accel, cpu, clock) = match accelerator {
        Accelerator::Kvm => ("kvm", "host", None),
        // An emulated guest reads the host's counter, and cannot measure its rate reliably.
        Accelerator::Tcg => ("tcg", "max,la57=off", Some(format!("tsc_early_khz={}", *TSC_KHZ))),
    };
    let fixed = KERNEL_PARAMS.iter().map(|param| param.to_string()).chain(clock);
    let params: Vec<_> = fixed.chain(kernel_params.iter().cloned()).collect();
    let mut words = split(&format!(
        "-nodefaults -no-user-config -no-reboot -display none -accel {accel} -cpu {cpu} -smp {cores}
         -machine microvm,pcie=on,rtc=on,memory-backend=ram -bios qboot.rom -m {memory_size}M
         -object memory-backend-file,id=ram,size={memory_size}M,share=on,mem-path=/proc/self/fd/{RAM_FD}
         -chardev stdio,id=console -serial chardev:console
         -chardev socket,id=agent,fd={AGENT_FD}
         -device virtio-serial-pci,max_ports=2 -device virtserialport,chardev=agent,name=agent
         -kernel {BOOT}/{} -initrd {BOOT}/{} -append",
        BootImage::KERNEL,
        BootImage::INITRAMFS,
    ));
    words.push(params.join(" "));
    words
}

/// The exporter and the disk. What the guest has flushed is in the host's cache, which is as
/// durable as a test's disk has to be.
pub(super) fn storage() -> Vec<String> {
    split(&format!(
        "-chardev socket,id=files,path={MACHINE}/{SOCKET}
         -device vhost-user-fs-pci,chardev=files,tag={FILE_SYSTEM_TAG},queue-size=1024
         -drive if=none,id=disk,format=raw,cache=unsafe,file={MACHINE}/{DISK}
         -device virtio-blk-pci,drive=disk"
    ))
}

/// A card that is plugged into the socket at this descriptor. The agent gives it its address.
pub(super) fn network_card(descriptor: RawFd) -> Vec<String> {
    split(&format!(
        "-netdev stream,id=net{descriptor},server=off,addr.type=fd,addr.str={descriptor}
         -device virtio-net-pci,netdev=net{descriptor},romfile="
    ))
}

fn split(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

/// The rate of the host's time-stamp counter.
static TSC_KHZ: LazyLock<u128> = LazyLock::new(|| {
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
