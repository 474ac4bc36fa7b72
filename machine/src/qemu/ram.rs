//! A guest's RAM, which it shares copy-on-write with all other guests from the same snapshots.
//!
//! A snapshot's RAM consists of *layers*, read-only files that each hold the pages which a machine had
//! changed since its previous snapshot. `private_ram.c`, a library that is preloaded into QEMU, maps
//! those files privately. So a restore copies nothing, and the pages that the guest has written to
//! since the restore are exactly those that the kernel has copied for it.

use std::fs::{self, File};
use std::io::{self, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rangemap::RangeSet;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use store_core::{Context, Error, Result, files};
use store_vmimage::{ChangedVolume, PAGE_SIZE, Volume};

/// The compiled form of `private_ram.c`.
pub(super) const PRELOAD_LIBRARY: &[u8] =
    include_bytes!(concat!(env!("OUT_DIR"), "/private_ram.so"));

/// How long the library may take to answer. Its first message comes while QEMU is starting.
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);

// The flags in an entry of `/proc/PID/pagemap`, which describes one page. See the kernel's
// Documentation/admin-guide/mm/pagemap.rst.
const PAGE_IS_PRESENT: u64 = 1 << 63;
const PAGE_IS_SWAPPED: u64 = 1 << 62;
const PAGE_IS_FROM_FILE: u64 = 1 << 61;
const PAGEMAP_ENTRIES_PER_READ: u64 = 16 << 10;

/// The RAM of one running QEMU.
pub(super) struct GuestRam {
    /// The socket to the library.
    control: UnixStream,
    /// The directory in which the library looks for layers. It is mounted read-only in QEMU's sandbox,
    /// and only ever holds links to the layers that this guest maps.
    layer_directory: PathBuf,
    /// The address at which QEMU has mapped the RAM.
    address: u64,
    /// QEMU's `/proc/PID/mem`. This file and the next two stay tied to that process even if its ID is
    /// reused.
    pub qemu_memory: File,
    pagemap: File,
    /// QEMU's `/proc/PID/statm`, which counts the pages that it uses.
    statm: File,
    /// What the RAM was last mapped from.
    base: Mutex<Volume>,
    is_lost: AtomicBool,
}

impl GuestRam {
    /// Creates the socket to the library. Returns the end for [`Self::connect`], and then QEMU's end.
    pub(super) fn create_socket() -> io::Result<(UnixStream, UnixStream)> {
        let (control, qemu_end) = UnixStream::pair()?;
        // The kernel then tells us the process ID that QEMU has outside its sandbox.
        rustix::net::sockopt::set_socket_passcred(&control, true)?;
        control.set_read_timeout(Some(REPLY_TIMEOUT))?;
        control.set_write_timeout(Some(REPLY_TIMEOUT))?;
        Ok((control, qemu_end))
    }

    /// Waits until QEMU has created the RAM, which is all zeros at first. Returns `None` if QEMU has
    /// exited instead.
    pub(super) fn connect(control: UnixStream, layer_directory: PathBuf) -> Result<Option<Self>> {
        let mut message = [[0; 8]; 2];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let received = rustix::io::retry_on_intr(|| {
            let buffers = &mut [IoSliceMut::new(message.as_flattened_mut())];
            rustix::net::recvmsg(&control, buffers, &mut ancillary, RecvFlags::WAITALL)
        });
        if received.context("wait for QEMU to create the guest's RAM")?.bytes == 0 {
            return Ok(None);
        }
        let Some(RecvAncillaryMessage::ScmCredentials(sender)) = ancillary.drain().next() else {
            return Err(Error::host("the kernel has not reported the ID of QEMU's process"));
        };
        let [address, size] = message.map(u64::from_ne_bytes);
        let open = |name: &str, is_writable: bool| {
            let path = PathBuf::from(format!("/proc/{}/{name}", sender.pid.as_raw_pid()));
            File::options()
                .read(true)
                .write(is_writable)
                .open(&path)
                .map_err(|cause| open_error(&path, cause))
        };
        let open_all = || Ok((open("mem", true)?, open("pagemap", false)?, open("statm", false)?));
        let (qemu_memory, pagemap, statm) = match open_all() {
            Ok(files) => files,
            // QEMU may exit just after it has created the RAM, as when it cannot load the kernel.
            Err(_) if is_closed_soon(&control) => return Ok(None),
            Err(error) => return Err(error),
        };
        Ok(Some(Self {
            control,
            layer_directory,
            address,
            qemu_memory,
            pagemap,
            statm,
            base: Mutex::new(Volume::zeros(size)),
            is_lost: AtomicBool::new(false),
        }))
    }

    /// Replaces the contents of the RAM with `volume`. The guest must be paused. If this fails, and
    /// [`Self::is_lost`] is true, the guest must never run again.
    pub(super) fn map(&self, volume: Volume) -> Result<()> {
        let mut base = self.base.lock();
        if volume.size() != base.size() {
            return Err(Error::failure("its RAM has another size than the machine's"));
        }
        let mut runs: Vec<_> = volume.layer_runs().collect();
        runs.sort_by_key(|run| run.layer_path.as_os_str());
        let mut request = vec![runs.len() as u64];
        let mut links = Vec::new();
        for layer_runs in
            runs.chunk_by(|run, next| run.layer_path.as_os_str() == next.layer_path.as_os_str())
        {
            let layer_number = links.len() as u64;
            let link = self.layer_directory.join(layer_number.to_string());
            // An earlier call that failed may have left a link here.
            files::remove(&link)?;
            fs::hard_link(layer_runs[0].layer_path, &link).path_context("create", &link)?;
            links.push(link);
            for run in layer_runs {
                let length = run.bytes.end - run.bytes.start;
                request.extend([run.bytes.start, length, layer_number, run.layer_offset]);
            }
        }
        if let Err(cause) = self.send_request(&request) {
            self.is_lost.store(true, Ordering::Relaxed);
            return Err(cause).context("map the guest's RAM");
        }
        *base = volume;
        for link in links {
            files::remove(&link)?;
        }
        Ok(())
    }

    /// Returns whether [`Self::map`] has failed halfway, so that the RAM has the wrong contents.
    pub(super) fn is_lost(&self) -> bool {
        self.is_lost.load(Ordering::Relaxed)
    }

    /// Finds the pages that have been written to since [`Self::map`].
    pub(super) fn changes(&self) -> Result<ChangedVolume<'_>> {
        let base = self.base.lock().clone();
        let page_count = base.size() / PAGE_SIZE;
        let mut changed = RangeSet::new();
        let mut buffer = vec![[0; 8]; PAGEMAP_ENTRIES_PER_READ as usize];
        for first_page in (0..page_count).step_by(buffer.len()) {
            let entries =
                &mut buffer[..PAGEMAP_ENTRIES_PER_READ.min(page_count - first_page) as usize];
            let position = (self.address / PAGE_SIZE + first_page) * 8;
            let result = self.pagemap.read_exact_at(entries.as_flattened_mut(), position);
            result.context("find the pages that the guest has changed")?;
            let mut page = first_page;
            for run in entries.chunk_by(|entry, next| is_private(*entry) == is_private(*next)) {
                if is_private(run[0]) {
                    changed.insert(page..page + run.len() as u64);
                }
                page += run.len() as u64;
            }
        }
        Ok(ChangedVolume { base, changed, file: &self.qemu_memory, offset: self.address })
    }

    /// Returns the bytes of the host's memory that QEMU shares with no other process. They include the
    /// pages that the guest has changed.
    pub(super) fn private_bytes(&self) -> u64 {
        let mut text = [0; 256];
        let length = self.statm.read_at(&mut text, 0).unwrap_or(0);
        let text = String::from_utf8_lossy(&text[..length]);
        let pages: Vec<u64> = text.split_whitespace().flat_map(str::parse).collect();
        let [_size, resident, from_files, ..] = pages[..] else { return 0 };
        resident.saturating_sub(from_files) * PAGE_SIZE
    }

    fn send_request(&self, request: &[u64]) -> io::Result<()> {
        let bytes: Vec<_> = request.iter().map(|number| number.to_ne_bytes()).collect();
        (&self.control).write_all(bytes.as_flattened())?;
        let mut reply = [0; 4];
        (&self.control).read_exact(&mut reply)?;
        match i32::from_ne_bytes(reply) {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}

/// Returns whether an entry of `/proc/PID/pagemap` describes a page that belongs to the process alone.
fn is_private(entry: [u8; 8]) -> bool {
    let flags = u64::from_ne_bytes(entry);
    flags & (PAGE_IS_PRESENT | PAGE_IS_SWAPPED) != 0 && flags & PAGE_IS_FROM_FILE == 0
}

/// Returns whether QEMU closes its end of the control socket within two seconds.
fn is_closed_soon(mut control: &UnixStream) -> bool {
    let timeout = std::time::Duration::from_secs(2);
    matches!(control.set_read_timeout(Some(timeout)).and_then(|()| control.read(&mut [0])), Ok(0))
}

fn open_error(path: &Path, cause: io::Error) -> Error {
    let error =
        Error::host(format!("cannot open {}, to reach the guest's RAM: {cause}", path.display()));
    if cause.kind() == io::ErrorKind::PermissionDenied {
        return error.hint("`store` must be allowed to debug its own child processes, which `kernel.yama.ptrace_scope = 3` or a security policy can forbid");
    }
    error.with_source(cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_counts_as_changed_even_if_it_has_been_swapped_out() {
        let check = |flags: u64| is_private(flags.to_ne_bytes());
        assert!(check(PAGE_IS_PRESENT) && check(PAGE_IS_SWAPPED));
        assert!(!check(0) && !check(PAGE_IS_PRESENT | PAGE_IS_FROM_FILE));
        // The kernel reports this while it moves a page of a file within the host's memory.
        assert!(!check(PAGE_IS_SWAPPED | PAGE_IS_FROM_FILE));
    }
}
