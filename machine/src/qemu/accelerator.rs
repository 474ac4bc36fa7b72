//! Chooses between KVM and emulation.
//!
//! On some hosts that are themselves virtual machines, `/dev/kvm` opens and even creates a VM, but
//! cannot run that VM. So a trial guest is booted once, and the result is cached until the host
//! reboots.

use std::fs::{self, File};
use std::sync::Arc;
use std::time::{Duration, Instant};

use store_agent::AgentCommand;
use store_core::{Error, Result, Store, StorePath, files};
use store_vmimage::Hardware;

use super::guest::QemuGuest;
use super::{Accelerator, Qemu, arguments};
use crate::agent::SavedConnection;
use crate::{Machine, NullObserver, StopReason};

pub(super) const DEVICE: &str = "/dev/kvm";
/// The name of the cache file that holds the trial's result, and of the lock that guards it.
const TRIAL_CACHE_NAME: &str = "kvm-trial";
const TRIAL_SUCCEEDED: &str = "a trial guest ran on it";

/// The accelerator that was chosen.
pub struct AcceleratorChoice {
    pub accelerator: Accelerator,
    /// A line for the user that says which accelerator is used, and why.
    pub explanation: String,
}

/// Chooses an accelerator. The trial runs on `qemu`, whose own accelerator must therefore be KVM.
/// Fails if KVM is `requested` and does not work.
pub(super) fn choose(
    qemu: &Qemu,
    boot_image: &StorePath,
    requested: Option<Accelerator>,
) -> Result<AcceleratorChoice> {
    let emulation = |reason: &str| {
        Ok(AcceleratorChoice {
            accelerator: Accelerator::Tcg,
            explanation: format!("using emulation: {reason}"),
        })
    };
    if requested == Some(Accelerator::Tcg) {
        return emulation("it was asked for");
    }
    let result = match open_device() {
        Ok(()) => {
            let _lock = qemu.store.lock(TRIAL_CACHE_NAME)?;
            // An explicit request for KVM repeats a trial that has failed.
            match cached_result(&qemu.store).filter(|result| result.is_ok() || requested.is_none())
            {
                Some(result) => result,
                None => cache_result(&qemu.store, trial(qemu, boot_image)?)?,
            }
        }
        Err(error) => Err(error),
    };
    match result {
        Ok(()) => Ok(AcceleratorChoice {
            accelerator: Accelerator::Kvm,
            explanation: format!("using KVM: {TRIAL_SUCCEEDED}"),
        }),
        Err(error) if requested.is_none() => emulation(&error.message),
        Err(error) => Err(error.during("KVM was asked for")),
    }
}

/// Describes what is known about KVM on this host, without running a trial.
pub fn describe_kvm(store: Option<&Store>) -> Result<String> {
    open_device()?;
    match store.and_then(cached_result) {
        Some(result) => result.map(|()| TRIAL_SUCCEEDED.into()),
        None => Ok(format!("{DEVICE} opens; the first test will try a guest on it")),
    }
}

/// Identifies the processor that guests see, including the rate of its time-stamp counter. A guest
/// measures that rate only at boot, so a snapshot depends on it.
pub(super) fn processor(accelerator: Accelerator) -> String {
    // The rate is in MHz. The measurement varies slightly between runs, and must always round to
    // the same number. Real rates lie near a whole or a half MHz, so the rate is rounded up if its
    // fractional part is at least 0.71, which is far from both.
    let rate = (*arguments::TSC_KHZ + 290) / 1000;
    if accelerator == Accelerator::Tcg {
        return format!("tcg {rate}");
    }
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let cpuinfo = read("/proc/cpuinfo");
    let kernel = read("/proc/sys/kernel/osrelease");
    let is_model = |line: &&str| {
        ["vendor", "cpu family", "model", "stepping", "flags"]
            .iter()
            .any(|key| line.starts_with(key))
    };
    let model: String =
        cpuinfo.lines().take_while(|line| !line.is_empty()).filter(is_model).collect();
    format!("kvm {rate} {kernel} {model}")
}

fn open_device() -> Result<()> {
    File::options().read(true).write(true).open(DEVICE).map(drop).map_err(|cause| {
        Error::host(format!("cannot open {DEVICE}: {cause}")).hint(match cause.kind() {
            std::io::ErrorKind::PermissionDenied => "join the group that owns it, usually kvm",
            _ => {
                "enable virtualisation in the firmware, or nested virtualisation in the hypervisor"
            }
        })
    })
}

/// Boots a guest with KVM, and waits for an answer from the agent, which is our init process in the
/// guest. The inner result says whether KVM works. The outer error is for problems that emulation
/// would have too.
fn trial(qemu: &Qemu, boot_image: &StorePath) -> Result<Result<()>> {
    // With a working KVM, the guest answers in far less than 30 seconds. If the processor has no
    // virtualisation extensions, KVM is unlikely to work, so the wait is short.
    let flags = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let has_virtualisation = flags.split_whitespace().any(|flag| flag == "vmx" || flag == "svm");
    let timeout = Duration::from_secs(if has_virtualisation { 30 } else { 2 });

    let hardware = Hardware { memory_size: 256, cores: 1, ..Hardware::default() };
    let (mut sandbox, handles) = qemu.sandbox(&hardware, boot_image)?;
    sandbox.args(arguments::microvm(&hardware));
    sandbox.args(arguments::kernel(&hardware, Accelerator::Kvm));
    let guest = QemuGuest::start(
        sandbox,
        handles,
        SavedConnection::default(),
        None,
        Arc::new(NullObserver),
    )?;
    let ping = guest.agent().call(AgentCommand::Ping);
    let start = Instant::now();
    // QEMU's exit has no event that can be awaited together with the reply, so it is polled.
    while ping.next(Duration::from_millis(20)).is_none() {
        match guest.ended() {
            Some(StopReason::Fault(fault) | StopReason::HostFault(fault)) => {
                return Ok(Err(trial_failed(&format!("stopped ({fault})"))));
            }
            Some(_) => return Ok(Err(trial_failed("stopped"))),
            None => {}
        }
        if start.elapsed() > timeout {
            return Ok(Err(trial_failed(&format!("did not answer in {timeout:?}"))));
        }
    }
    Ok(Ok(()))
}

fn trial_failed(outcome: &str) -> Error {
    kvm_unusable(format!("{DEVICE} opens, but a trial guest on it {outcome}"))
}

fn kvm_unusable(message: String) -> Error {
    Error::host(message)
        .hint("enable nested virtualisation for this host; `--accel kvm` tries again")
}

/// Returns the result of a trial since the host's last boot. The cache file holds the host's boot
/// ID, followed by the error message if the trial failed.
fn cached_result(store: &Store) -> Option<Result<()>> {
    let text = fs::read_to_string(store.cache_path(TRIAL_CACHE_NAME)).ok()?;
    let error = text.strip_prefix(&boot_id())?;
    Some(if error.is_empty() { Ok(()) } else { Err(kvm_unusable(error.into())) })
}

/// Writes a trial's result to the cache, and passes it through.
fn cache_result(store: &Store, result: Result<()>) -> Result<Result<()>> {
    let error = result.as_ref().err().map_or("", |error| &error.message);
    files::write_atomically(&store.cache_path(TRIAL_CACHE_NAME), (boot_id() + error).as_bytes())?;
    Ok(result)
}

fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| "unknown\n".into())
}
