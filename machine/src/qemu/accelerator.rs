//! Chooses between KVM and emulation.
//!
//! On some hosts that are themselves virtual machines, `/dev/kvm` opens and even creates a VM, but
//! cannot run or restore that VM. So the choice depends on a [`Trial`] with a small guest. The
//! trial's verdict is cached for each pair of a QEMU build and a guest kernel, until the host reboots.

use std::collections::BTreeMap;
use std::fs::{self, File};

use serde::{Deserialize, Serialize};
use store_core::{Error, Result, Store, files};

use super::arguments::KVM_DEVICE;
use super::trial::{Trial, TrialFailure};
use super::{Accelerator, tsc};

/// The name of the cache file that holds the [`Verdicts`], and of the lock that guards it.
const TRIAL_CACHE_NAME: &str = "kvm-trial";
const TRIAL_SUCCEEDED: &str = "a trial guest ran on it";

/// The accelerator that was chosen.
pub struct AcceleratorChoice {
    pub accelerator: Accelerator,
    /// A line for the user that says which accelerator is used, and why.
    pub explanation: String,
}

/// The verdicts of the trials since the host's last boot. The cache file holds them as JSON. A file in
/// another format is from an older release of `store`, whose trial checked less, and is ignored.
#[derive(Serialize, Deserialize)]
struct Verdicts {
    boot_id: String,
    /// The error message of each trial, or `None` for a success, by the trial's [`verdict_key`].
    errors: BTreeMap<String, Option<String>>,
}

/// Chooses an accelerator. Fails if KVM is `requested` and does not work.
pub(super) fn choose(
    trial: &Trial<'_>,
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
    let verdict = match open_kvm() {
        Ok(()) => {
            let _lock = trial.store.lock(TRIAL_CACHE_NAME)?;
            // An explicit request for KVM repeats a trial that has failed.
            let file = fs::read(trial.store.cache_path(TRIAL_CACHE_NAME)).unwrap_or_default();
            let verdicts = Verdicts::parse(&file);
            let cached = verdicts.get(&verdict_key(trial));
            match cached.filter(|verdict| verdict.is_ok() || requested.is_none()) {
                Some(verdict) => verdict,
                None => run_and_cache(trial, verdicts)?,
            }
        }
        Err(error) => Err(error),
    };
    match verdict {
        Ok(()) => Ok(AcceleratorChoice {
            accelerator: Accelerator::Kvm,
            explanation: format!("using KVM: {TRIAL_SUCCEEDED}"),
        }),
        Err(error) if requested.is_none() => emulation(&error.message),
        Err(error) => Err(error.during("KVM was asked for")),
    }
}

/// Runs the trial under KVM even if a verdict is cached, and replaces all cached verdicts with the new one.
///
/// The inner result is that verdict, with a description for the user. The outer error means that the
/// trial could not be carried out.
pub fn renew_kvm_verdict(trial: &Trial<'_>) -> Result<Result<String>> {
    let _lock = trial.store.lock(TRIAL_CACHE_NAME)?;
    Ok(run_and_cache(trial, Verdicts::empty())?.map(|()| TRIAL_SUCCEEDED.into()))
}

/// Checks that this user may open `/dev/kvm`. Only a [`Trial`] shows that KVM also works.
pub fn open_kvm() -> Result<()> {
    File::options().read(true).write(true).open(KVM_DEVICE).map(drop).map_err(|cause| {
        Error::host(format!("cannot open {KVM_DEVICE}: {cause}")).hint(match cause.kind() {
            std::io::ErrorKind::PermissionDenied => "join the group that owns it, usually kvm",
            _ => {
                "enable virtualisation in the firmware, or nested virtualisation in the hypervisor"
            }
        })
    })
}

/// Identifies the processor that guests see, including the rate of its time-stamp counter. A guest's
/// snapshot can be restored only where this text is the same.
pub(super) fn processor(store: &Store, accelerator: Accelerator) -> String {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let cpuinfo = read("/proc/cpuinfo");
    // The size of a physical address decides where a guest's PCI devices are in its memory.
    let is_model = |line: &&str| {
        ["vendor", "cpu family", "model", "stepping", "flags", "address sizes"]
            .iter()
            .any(|key| line.starts_with(key))
    };
    let model: String =
        cpuinfo.lines().take_while(|line| !line.is_empty()).filter(is_model).collect();
    let rate = tsc::stable_mhz(store, &model);
    if accelerator == Accelerator::Tcg {
        return format!("tcg {rate}");
    }
    let kernel = read("/proc/sys/kernel/osrelease");
    format!("kvm {rate} {kernel} {model}")
}

/// Runs the trial under KVM, and writes its verdict, the inner result, to the cache together with
/// `verdicts`. The caller must hold the lock [`TRIAL_CACHE_NAME`].
fn run_and_cache(trial: &Trial<'_>, mut verdicts: Verdicts) -> Result<Result<()>> {
    let verdict = trial.run(Accelerator::Kvm)?.map_err(|TrialFailure { step, cause }| {
        kvm_unusable(format!(
            "{KVM_DEVICE} opens, but a trial guest on it could not {step}: {cause}"
        ))
    });
    // When `store` is interrupted, it stops recording failures and kills the trial's guest. That failure
    // says nothing about KVM.
    if trial.store.cache().is_recording_failures() {
        let error = verdict.as_ref().err().map(|error| error.message.clone());
        verdicts.errors.insert(verdict_key(trial), error);
        let json = serde_json::to_vec(&verdicts).expect("the keys are strings");
        files::write_atomically(&trial.store.cache_path(TRIAL_CACHE_NAME), &json)?;
    }
    Ok(verdict)
}

fn kvm_unusable(message: String) -> Error {
    Error::host(message)
        .hint("enable nested virtualisation for this host; `store doctor` tries again")
}

/// Identifies a trial's QEMU (in `tools`) and guest kernel (in `boot_image`) by their names in the store.
fn verdict_key(trial: &Trial<'_>) -> String {
    let tools = trial.tools.file_name().unwrap_or_default().display();
    format!("{tools} {}", trial.boot_image.to_basename())
}

impl Verdicts {
    fn empty() -> Self {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Self { boot_id: boot_id.trim().to_owned(), errors: BTreeMap::new() }
    }

    fn parse(file: &[u8]) -> Self {
        let empty = Self::empty();
        match serde_json::from_slice::<Self>(file) {
            Ok(verdicts) if verdicts.boot_id == empty.boot_id => verdicts,
            _ => empty,
        }
    }

    fn get(&self, key: &str) -> Option<Result<()>> {
        Some(match self.errors.get(key)? {
            Some(message) => Err(kvm_unusable(message.clone())),
            None => Ok(()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_holds_only_for_its_own_boot_and_programs() {
        let boot_id = Verdicts::empty().boot_id;
        let parse = |boot_id: &str| {
            let json =
                format!(r#"{{"boot_id": "{boot_id}", "errors": {{"a": null, "b": "why"}}}}"#);
            Verdicts::parse(json.as_bytes())
        };
        let verdicts = parse(&boot_id);
        assert!(verdicts.get("a").unwrap().is_ok());
        assert_eq!(verdicts.get("b").unwrap().unwrap_err().message, "why");
        assert!(verdicts.get("c").is_none());
        assert!(parse("another").errors.is_empty());
        // Release 0.1.0 recorded a success as the boot ID alone.
        assert!(Verdicts::parse(format!("{boot_id}\n").as_bytes()).errors.is_empty());
    }
}
