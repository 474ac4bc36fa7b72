//! The trial, which finds out whether QEMU can run guests with an accelerator such as KVM.
//!
//! The trial takes one small guest through what every test needs: the guest boots, reads a file
//! over virtio-fs, is saved in a snapshot, and is restored in a new QEMU, where it reads another
//! file. The guest is started and saved by the same code as the machines of a test. Its only
//! program is the *agent*, our init process, which carries out the host's requests.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use store_agent::AgentCommand;
use store_core::{
    Context, Error, ErrorCategory, FileAttributes, HashedFiles, Result, Rootfs, RootfsLayer, Store,
    StorePath, files,
};
use store_fuse::Exporter;
use store_vmimage::{Hardware, MachineImage, Manifest, SnapshotWriter};

use super::process::QemuLauncher;
use super::{Accelerator, Qemu};
use crate::{AgentReply, Backend, Disks, LaunchOptions, Machine, Observer, StopReason, Switch};

/// The guest's name, which is also the name of its image in the snapshot.
const GUEST_NAME: &str = "trial";
/// The directories that the agent expects in a root file system.
const ROOT_DIRECTORIES: [&str; 4] = ["dev", "proc", "run", "sys"];
/// The file that the guest reads before it is saved.
const FIRST_FILE: &str = "first";
/// The file that the restored guest reads. The guest has not cached it, and so must use virtio-fs.
const SECOND_FILE: &str = "second";
/// QEMU's exit has no event that can be awaited together with a reply, so it is polled.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// After a step has failed, this is how long QEMU's exit is awaited, in case that exit was the cause.
const EXIT_TIMEOUT: Duration = Duration::from_millis(200);
/// At most this many bytes of the console are kept.
const MAX_CONSOLE_SIZE: usize = 64 << 10;

/// What the trial needs.
pub struct Trial<'a> {
    pub store: &'a Arc<Store>,
    /// A root file system with Debian's QEMU and e2fsprogs.
    pub tools: &'a Path,
    /// A kernel with its initramfs.
    pub boot_image: &'a StorePath,
}

/// Why the trial's guest did not work.
#[derive(Debug)]
pub struct TrialFailure {
    /// The step that failed, as words that follow "could not", such as "boot".
    pub step: &'static str,
    pub cause: String,
}

impl Trial<'_> {
    /// Runs the trial. The inner result says whether `accelerator` works. The outer error is for a
    /// problem of the host that any accelerator would have, such as a full disk or a lack of memory.
    pub fn run(&self, accelerator: Accelerator) -> Result<Result<(), TrialFailure>> {
        // The guest's files and its snapshot are of no use afterwards, so they go into a store of
        // their own, which is deleted with the scratch directory.
        let scratch = self.store.scratch()?;
        let temporary_store = Arc::new(Store::open(&scratch.join("store"))?);
        let rootfs = create_rootfs(&temporary_store)?;
        let boot_image = HashedFiles::read(&self.store.real_path(self.boot_image), None)?;
        let boot_image = temporary_store.add_source("boot-image", boot_image)?;
        let hardware =
            Hardware { memory_size: 256, disk_size: 1024, cores: 1, ..Hardware::default() };
        let mut running = RunningTrial {
            qemu: Qemu::with_launcher(QemuLauncher {
                store: temporary_store.clone(),
                exporter: Arc::new(Exporter::new(temporary_store.clone())),
                tools: self.tools.to_owned(),
                accelerator,
            }),
            manifest: Manifest::bare_guest(GUEST_NAME, hardware, boot_image, rootfs),
            console: Arc::default(),
            step: "boot",
        };
        match running.take_steps(&temporary_store) {
            Ok(()) => Ok(Ok(())),
            Err(error) if error.category == ErrorCategory::Host => {
                Err(error.during(format!("a trial guest could not {}", running.step)))
            }
            Err(error) => {
                let mut cause = error.message;
                if let Some(line) = first_complaint(&running.console.0.lock()) {
                    cause += &format!(" ({line})");
                }
                Ok(Err(TrialFailure { step: running.step, cause }))
            }
        }
    }
}

/// The state of one run of the trial.
struct RunningTrial {
    qemu: Qemu,
    manifest: Manifest,
    console: Arc<ConsoleRecorder>,
    /// The current step, for [`TrialFailure::step`].
    step: &'static str,
}

impl RunningTrial {
    fn take_steps(&mut self, snapshot_store: &Store) -> Result<()> {
        let (guest, disks) = self.launch(None)?;
        let writer = SnapshotWriter::new(snapshot_store)?;
        self.boot_and_save(&*guest, &disks, &writer)
            .map_err(|error| host_fault(&*guest).unwrap_or(error))?;
        drop(guest);
        let image = writer.finish(GUEST_NAME)?.image(GUEST_NAME);

        self.step = "be restored from a snapshot";
        let (guest, _disks) = self.launch(Some(&image))?;
        self.resume(&*guest).map_err(|error| host_fault(&*guest).unwrap_or(error))
    }

    fn boot_and_save(
        &mut self,
        guest: &dyn Machine,
        disks: &Disks,
        writer: &SnapshotWriter<'_>,
    ) -> Result<()> {
        let (boot_timeout, timeout) = timeouts(self.qemu.launcher.accelerator);
        request(guest, AgentCommand::Ping, boot_timeout)?;

        self.step = "read its files over virtio-fs";
        request(guest, AgentCommand::EnterRoot { shows_layers: false, keeps_run: false }, timeout)?;
        check_file(guest, FIRST_FILE, timeout)?;

        self.step = "be saved in a snapshot";
        guest.set_frozen(true)?;
        disks.save(Some(guest), writer, GUEST_NAME)?;
        Ok(())
    }

    fn resume(&mut self, guest: &dyn Machine) -> Result<()> {
        let (_, timeout) = timeouts(self.qemu.launcher.accelerator);
        guest.set_frozen(false)?;
        request(guest, AgentCommand::Ping, timeout)?;

        self.step = "read its files over virtio-fs after a restore";
        check_file(guest, SECOND_FILE, timeout)
    }

    /// Boots the guest, or restores it from `image`.
    fn launch(&self, image: Option<&MachineImage>) -> Result<(Box<dyn Machine>, Arc<Disks>)> {
        let disks = Arc::new(self.qemu.prepare(&self.manifest, image)?);
        let guest = self.qemu.launch(LaunchOptions {
            manifest: &self.manifest,
            disks: disks.clone(),
            from: image,
            disk: None,
            // The guest has no network interface.
            switch: &Switch::default(),
            machine_id: 0,
            observer: self.console.clone(),
        })?;
        Ok((guest, disks))
    }
}

/// Returns an error of the category `Host` if the host has stopped the guest for a reason that says
/// nothing about the accelerator, for example by killing QEMU.
fn host_fault(guest: &dyn Machine) -> Option<Error> {
    let start = Instant::now();
    let mut reason = guest.ended();
    while reason.is_none() && start.elapsed() < EXIT_TIMEOUT {
        thread::sleep(POLL_INTERVAL);
        reason = guest.ended();
    }
    let StopReason::HostFault(fault) = reason? else { return None };
    // QEMU pauses a guest with the status `internal-error` when KVM cannot run it.
    if guest.monitor("info status").is_ok_and(|status| status.contains("internal-error")) {
        return None;
    }
    Some(Error::host(fault))
}

/// Returns how long the guest may take to boot, and how long to answer each later request.
fn timeouts(accelerator: Accelerator) -> (Duration, Duration) {
    if accelerator == Accelerator::Tcg {
        return (Duration::from_secs(300), Duration::from_secs(300));
    }
    // With a working KVM, the guest answers in far less than 30 seconds. If the processor has no
    // virtualisation extensions, KVM is unlikely to work, so the wait for the boot is short.
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let has_extensions = cpuinfo.split_whitespace().any(|flag| flag == "vmx" || flag == "svm");
    (Duration::from_secs(if has_extensions { 30 } else { 2 }), Duration::from_secs(30))
}

/// Sends a request to the guest's agent, waits for its end, and returns its output.
fn request(guest: &dyn Machine, command: AgentCommand, timeout: Duration) -> Result<Vec<u8>> {
    let pending = guest.agent().call(command);
    let start = Instant::now();
    let mut output = Vec::new();
    loop {
        match pending.next(POLL_INTERVAL) {
            Some(AgentReply::Output(_, bytes)) => output.extend(bytes),
            Some(AgentReply::Done(Ok(_))) => return Ok(output),
            Some(AgentReply::Done(Err(reason))) => return Err(Error::failure(reason)),
            None => {}
        }
        match guest.ended() {
            Some(StopReason::Fault(fault) | StopReason::HostFault(fault)) => {
                return Err(Error::failure(fault));
            }
            Some(_) => return Err(Error::failure("it stopped")),
            None => {}
        }
        if start.elapsed() > timeout {
            return Err(Error::failure(format!("it did not answer in {timeout:?}")));
        }
    }
}

/// Has the guest read one of the files of its root file system, and checks the contents.
fn check_file(guest: &dyn Machine, name: &str, timeout: Duration) -> Result<()> {
    if request(guest, AgentCommand::Fetch(format!("/{name}")), timeout)? != file_contents(name) {
        return Err(Error::failure("it got the wrong contents"));
    }
    Ok(())
}

/// Returns the contents of [`FIRST_FILE`] or [`SECOND_FILE`]. They fill several pages, of which no
/// two are equal.
fn file_contents(name: &str) -> Vec<u8> {
    (0..4096).flat_map(|number| format!("{name} {number}\n").into_bytes()).collect()
}

/// Adds the guest's root file system to `store`.
fn create_rootfs(store: &Store) -> Result<StorePath> {
    let scratch = store.scratch()?;
    let location = scratch.join("files");
    for directory in ROOT_DIRECTORIES {
        files::create_directory(&location.join(directory))?;
    }
    for name in [FIRST_FILE, SECOND_FILE] {
        fs::write(location.join(name), file_contents(name)).path_context("write", &location)?;
    }
    let tree = HashedFiles::read(&location, None)?.tree;
    let attributes =
        tree.entries().iter().map(|entry| FileAttributes::default_for(&entry.kind)).collect();
    let layer = scratch.join("layer");
    RootfsLayer::write(&layer, None, &Rootfs { tree, attributes }, &location)?;
    store.move_source("trial-root", HashedFiles::read(&layer, None)?)
}

/// Keeps the start of what the guest's console and QEMU itself print.
#[derive(Default)]
struct ConsoleRecorder(Mutex<Vec<u8>>);

impl Observer for ConsoleRecorder {
    fn console(&self, bytes: &[u8]) {
        let mut recorded = self.0.lock();
        if recorded.len() < MAX_CONSOLE_SIZE {
            recorded.extend_from_slice(bytes);
        }
    }
}

/// Returns the first line of `console` in which QEMU, the agent or the kernel reports an error.
fn first_complaint(console: &[u8]) -> Option<String> {
    let is_complaint = |line: &&str| {
        let has_prefix = ["qemu", "KVM", "agent:"].iter().any(|prefix| line.starts_with(prefix));
        (has_prefix && !line.contains("warning:")) || line.contains("Kernel panic")
    };
    let text = String::from_utf8_lossy(console);
    text.lines().find(is_complaint).map(|line| line.replace(char::is_control, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_error_on_the_console_is_quoted_but_no_warning() {
        let warning = "qemu-system-x86_64: warning: host doesn't support requested feature\n";
        assert_eq!(first_complaint(warning.as_bytes()), None);
        let console =
            format!("{warning}agent: cannot load\r\n[ 1.0] Kernel panic - not syncing\r\n");
        assert_eq!(first_complaint(console.as_bytes()).unwrap(), "agent: cannot load");
    }
}
