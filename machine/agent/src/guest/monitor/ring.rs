//! One processor's buffer of perf_event_open(2). It has the uprobes' samples, and between them the
//! starts and ends of programs.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use perf_event_open_sys::bindings::{self as perf, perf_event_attr, perf_event_mmap_page};
use rustix::mm::{MapFlags, ProtFlags};

const PAGE: usize = 4096;
const SIZE: usize = 4 << 20;

pub(super) struct Ring {
    event: File,
    processor: i32,
    /// The buffer follows this page.
    header: *mut perf_event_mmap_page,
}

/// What feeds a ring with one tracepoint's samples.
pub(super) struct Feed(File);

pub(super) enum Record<'a> {
    Sample { pid: u32, tid: u32, data: &'a [u8] },
    Fork { parent: u32, child: u32 },
    Exec(u32),
    Map { pid: u32, file: &'a [u8] },
    Exit(u32),
    Lost,
    Other,
}

impl Ring {
    pub(super) fn new(processor: i32) -> io::Result<Self> {
        let mut attributes = attributes(perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_DUMMY.into());
        attributes.set_mmap(1);
        attributes.set_comm(1);
        attributes.set_comm_exec(1);
        attributes.set_task(1);
        attributes.set_watermark(1);
        attributes.__bindgen_anon_2.wakeup_watermark = SIZE as u32 / 8;
        let event = open(attributes, processor)?;
        let (place, access) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: it makes a new mapping.
        let header =
            unsafe { rustix::mm::mmap(place, PAGE + SIZE, access, MapFlags::SHARED, &event, 0) }?;
        Ok(Self { event, processor, header: header.cast() })
    }

    pub(super) fn feed(&self, tracepoint: u64) -> io::Result<Feed> {
        let mut attributes = attributes(perf::PERF_TYPE_TRACEPOINT, tracepoint);
        attributes.__bindgen_anon_1.sample_period = 1;
        attributes.read_format = perf::PERF_FORMAT_LOST.into();
        let event = open(attributes, self.processor)?;
        // SAFETY: it takes two descriptors, which are open.
        match unsafe {
            perf_event_open_sys::ioctls::SET_OUTPUT(event.as_raw_fd(), self.event.as_raw_fd())
        } {
            0 => Ok(Feed(event)),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Appends all its records.
    pub(super) fn take(&self, records: &mut Vec<u8>) {
        // SAFETY: the mapping lasts as long as `self`. The kernel moves only the head, and leaves
        // what lies between the tail and that alone.
        unsafe {
            let head =
                AtomicU64::from_ptr(&raw mut (*self.header).data_head).load(Ordering::Acquire);
            let tail = AtomicU64::from_ptr(&raw mut (*self.header).data_tail);
            let (data, from) = (self.header.cast::<u8>().add(PAGE), tail.load(Ordering::Relaxed));
            let (start, length) = (from as usize % SIZE, (head - from) as usize);
            let first = length.min(SIZE - start);
            records.extend_from_slice(std::slice::from_raw_parts(data.add(start), first));
            records.extend_from_slice(std::slice::from_raw_parts(data, length - first));
            tail.store(head, Ordering::Release);
        }
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the mapping of `new`, and nothing points into it.
        let _ = unsafe { rustix::mm::munmap(self.header.cast(), PAGE + SIZE) };
    }
}

impl Feed {
    /// How many samples have found the ring full so far.
    pub(super) fn lost(&self) -> u64 {
        let mut count_and_lost = [0; 16];
        (&self.0).read(&mut count_and_lost).map_or(0, |_| u64_at(&count_and_lost, 8))
    }
}

/// Each record, after its time.
pub(super) fn split(mut records: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    std::iter::from_fn(move || {
        let size = u16::from_le_bytes(*records.get(6..)?.first_chunk()?);
        let record = records.split_off(..size.into())?;
        let is_sample = u32_at(record, 0) == perf::PERF_RECORD_SAMPLE;
        Some((u64_at(record, if is_sample { 16 } else { record.len() - 8 }), record))
    })
}

impl<'a> Record<'a> {
    pub(super) fn new(record: &'a [u8]) -> Self {
        let [pid, second] = [8, 12].map(|at| u32_at(record, at));
        let is_exec = u32_at(record, 4) & perf::PERF_RECORD_MISC_COMM_EXEC != 0;
        match u32_at(record, 0) {
            perf::PERF_RECORD_SAMPLE => Self::Sample { pid, tid: second, data: &record[28..] },
            perf::PERF_RECORD_FORK if pid != second => Self::Fork { parent: second, child: pid },
            perf::PERF_RECORD_COMM if is_exec => Self::Exec(pid),
            perf::PERF_RECORD_MMAP => {
                let file = record[40..].split(|byte| *byte == 0).next().unwrap_or_default();
                Self::Map { pid, file }
            }
            perf::PERF_RECORD_EXIT if pid == u32_at(record, 16) => Self::Exit(pid),
            perf::PERF_RECORD_LOST => Self::Lost,
            _ => Self::Other,
        }
    }
}

fn attributes(kind: u32, config: u64) -> perf_event_attr {
    let fields = perf::PERF_SAMPLE_TID | perf::PERF_SAMPLE_TIME | perf::PERF_SAMPLE_RAW;
    let mut attributes = perf_event_attr { type_: kind, config, ..Default::default() };
    (attributes.size, attributes.sample_type) =
        (size_of::<perf_event_attr>() as u32, fields.into());
    attributes.set_sample_id_all(1);
    attributes.set_use_clockid(1);
    attributes.clockid = libc::CLOCK_MONOTONIC;
    attributes
}

/// For all processes.
fn open(mut attributes: perf_event_attr, processor: i32) -> io::Result<File> {
    let flags = perf::PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: `attributes` has the size that it says, and a descriptor that comes back is ours alone.
    unsafe {
        match perf_event_open_sys::perf_event_open(&mut attributes, -1, processor, -1, flags) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(File::from_raw_fd(descriptor)),
        }
    }
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    bytes[at..].first_chunk().copied().map_or(0, u32::from_le_bytes)
}

fn u64_at(bytes: &[u8], at: usize) -> u64 {
    bytes[at..].first_chunk().copied().map_or(0, u64::from_le_bytes)
}
