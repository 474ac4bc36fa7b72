//! Chooses between KVM and emulation.
//!
//! `/dev/kvm` may open, and even create a machine, and still not run one: some nested hosts are like
//! that. So a guest is booted on it once, and the answer is kept until the host restarts.

use std::fs::{self, File};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use store_agent::Command;
use store_core::{Error, Result, Store, StorePath, files};
use store_vmimage::Hardware;

use super::guest::Guest;
use super::{Qemu, arguments};
use crate::agent::Line;
use crate::{End, Machine, Observer};

pub(super) const DEVICE: &str = "/dev/kvm";
const VERDICT: &str = "kvm-trial";
const WORKS: &str = "a trial guest ran on it";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Accelerator {
    Kvm,
    /// QEMU's emulation.
    Tcg,
}

pub struct Choice {
    pub accelerator: Accelerator,
    /// One line that says which, and why.
    pub line: String,
}

pub(super) fn choose(
    qemu: &Qemu,
    boot_image: &StorePath,
    wanted: Option<Accelerator>,
) -> Result<Choice> {
    let emulation = |why: &str| {
        Ok(Choice { accelerator: Accelerator::Tcg, line: format!("using emulation: {why}") })
    };
    if wanted == Some(Accelerator::Tcg) {
        return emulation("it was asked for");
    }
    let verdict = match open_device() {
        Ok(()) => {
            let _lock = qemu.store.lock(VERDICT)?;
            // To ask for KVM by name is to ask for another trial, if the last one failed.
            match remembered(&qemu.store).filter(|verdict| verdict.is_ok() || wanted.is_none()) {
                Some(verdict) => verdict,
                None => remember(&qemu.store, trial(qemu, boot_image)?)?,
            }
        }
        closed => closed,
    };
    match verdict {
        Ok(()) => Ok(Choice { accelerator: Accelerator::Kvm, line: format!("using KVM: {WORKS}") }),
        Err(problem) if wanted.is_none() => emulation(&problem.message),
        Err(problem) => Err(problem.during("KVM was asked for")),
    }
}

/// What is known of KVM on this host, without a trial.
pub fn describe_kvm(store: Option<&Store>) -> Result<String> {
    open_device()?;
    match store.and_then(remembered) {
        Some(verdict) => verdict.map(|()| WORKS.into()),
        None => Ok(format!("{DEVICE} opens; the first test will try a guest on it")),
    }
}

/// The processor that guests see, and the rate of its counter, which they measure only once.
pub(super) fn processor(accelerator: Accelerator) -> String {
    // In MHz. Real rates lie near whole and half numbers, so they are not rounded there.
    let rate = (*arguments::TSC_KHZ + 290) / 1000;
    if accelerator == Accelerator::Tcg {
        return format!("tcg {rate}");
    }
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let (all, kernel) = (read("/proc/cpuinfo"), read("/proc/sys/kernel/osrelease"));
    let is_model = |line: &&str| {
        ["vendor", "cpu family", "model", "stepping", "flags"].iter().any(|it| line.starts_with(it))
    };
    let model: String = all.lines().take_while(|line| !line.is_empty()).filter(is_model).collect();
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

/// The outer error is one that emulation would meet too.
fn trial(qemu: &Qemu, boot_image: &StorePath) -> Result<Result<()>> {
    struct Deaf;
    impl Observer for Deaf {}
    // A working KVM needs a fraction of this. Where the processor claims none, hope is short.
    let flags = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let claimed = flags.split_whitespace().any(|flag| flag == "vmx" || flag == "svm");
    let patience = Duration::from_secs(if claimed { 30 } else { 2 });

    let hardware = Hardware { memory_size: 256, cores: 1, ..Hardware::default() };
    let (mut sandbox, lines) = qemu.sandbox(&hardware, boot_image)?;
    sandbox.args(arguments::small_machine(&hardware));
    sandbox.args(arguments::kernel(&hardware, Accelerator::Kvm));
    let guest = Guest::start(sandbox, lines, Line::default(), None, Arc::new(Deaf))?;
    let (ping, start) = (guest.agent().call(Command::Ping), Instant::now());
    while ping.next(Duration::from_millis(20)).is_none() {
        match guest.ended() {
            Some(End::Fault(fault) | End::HostFault(fault)) => {
                return Ok(Err(failed(&format!("stopped ({fault})"))));
            }
            Some(_) => return Ok(Err(failed("stopped"))),
            None => {}
        }
        if start.elapsed() > patience {
            return Ok(Err(failed(&format!("did not answer in {patience:?}"))));
        }
    }
    Ok(Ok(()))
}

fn failed(how: &str) -> Error {
    broken(format!("{DEVICE} opens, but a trial guest on it {how}"))
}

fn broken(message: String) -> Error {
    Error::host(message)
        .hint("enable nested virtualisation for this host; `--accel kvm` tries again")
}

/// The file holds the ID of the host's boot, then what went wrong, if anything did.
fn remembered(store: &Store) -> Option<Result<()>> {
    let text = fs::read_to_string(store.cache_path(VERDICT)).ok()?;
    let problem = text.strip_prefix(&boot_id())?;
    Some(if problem.is_empty() { Ok(()) } else { Err(broken(problem.into())) })
}

fn remember(store: &Store, verdict: Result<()>) -> Result<Result<()>> {
    let problem = verdict.as_ref().err().map_or("", |error| &error.message);
    files::write_atomically(&store.cache_path(VERDICT), (boot_id() + problem).as_bytes())?;
    Ok(verdict)
}

fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| "unknown\n".into())
}
