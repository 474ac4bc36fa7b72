//! Reads one processor's ring buffer of perf_event_open(2). The buffer receives the samples of all
//! uprobes on that processor, and records of processes that fork, exec and exit.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use perf_event_open_sys::bindings::{self as perf, perf_event_attr, perf_event_mmap_page};
use rustix::mm::{MapFlags, ProtFlags};

const PAGE_SIZE: usize = 4096;
const RING_SIZE: usize = 4 << 20;

/// The ring buffer of one processor.
pub(super) struct Ring {
    /// A dummy event, which owns the buffer and produces the records about processes.
    event: File,
    processor: i32,
    /// The first page of the mapping. The buffer follows it.
    header: *mut perf_event_mmap_page,
}

/// A perf event that writes one tracepoint's samples to a ring. Dropping it stops the samples.
pub(super) struct SampleSource(File);

/// A parsed record from a ring.
pub(super) enum PerfRecord<'a> {
    /// A thread has passed a tracepoint, which recorded `data`.
    Sample {
        pid: u32,
        tid: u32,
        data: &'a [u8],
    },
    /// A new process has started. New threads are not reported.
    Fork {
        parent: u32,
        child: u32,
    },
    /// The process with this ID has executed a new program.
    Exec(u32),
    /// A process has mapped a file as executable code.
    Map {
        pid: u32,
        file: &'a [u8],
    },
    /// The process with this ID has exited.
    Exit(u32),
    /// The kernel has dropped records, because the ring was full.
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
        attributes.__bindgen_anon_2.wakeup_watermark = RING_SIZE as u32 / 8;
        let event = open(attributes, processor)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // The mapping is writable so that the kernel honours the tail, and does not overwrite
        // unread records.
        //
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let header = unsafe {
            rustix::mm::mmap(
                std::ptr::null_mut(),
                PAGE_SIZE + RING_SIZE,
                access,
                MapFlags::SHARED,
                &event,
                0,
            )
        }?;
        Ok(Self { event, processor, header: header.cast() })
    }

    /// Directs the samples of the tracepoint with this ID to this ring.
    pub(super) fn subscribe(&self, tracepoint: u64) -> io::Result<SampleSource> {
        let mut attributes = attributes(perf::PERF_TYPE_TRACEPOINT, tracepoint);
        attributes.__bindgen_anon_1.sample_period = 1;
        attributes.read_format = perf::PERF_FORMAT_LOST.into();
        let event = open(attributes, self.processor)?;
        // SAFETY: the ioctl takes two descriptors, and both are open.
        match unsafe {
            perf_event_open_sys::ioctls::SET_OUTPUT(event.as_raw_fd(), self.event.as_raw_fd())
        } {
            0 => Ok(SampleSource(event)),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Moves all unread records to the end of `records`.
    pub(super) fn drain_into(&self, records: &mut Vec<u8>) {
        // SAFETY: the mapping lives as long as `self`. The kernel changes only the head, and does
        // not write between the tail and the head.
        unsafe {
            let head =
                AtomicU64::from_ptr(&raw mut (*self.header).data_head).load(Ordering::Acquire);
            let tail = AtomicU64::from_ptr(&raw mut (*self.header).data_tail);
            let data = self.header.cast::<u8>().add(PAGE_SIZE);
            let from = tail.load(Ordering::Relaxed);
            let start = from as usize % RING_SIZE;
            let length = (head - from) as usize;
            // The unread bytes may wrap around the end of the buffer.
            let first = length.min(RING_SIZE - start);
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
        // SAFETY: `new` created this mapping, and nothing points into it any more.
        let _ = unsafe { rustix::mm::munmap(self.header.cast(), PAGE_SIZE + RING_SIZE) };
    }
}

impl SampleSource {
    /// Returns how many samples have been dropped so far because the ring was full.
    pub(super) fn lost(&self) -> u64 {
        let mut count_and_lost = [0; 16];
        (&self.0).read(&mut count_and_lost).map_or(0, |_| u64_at(&count_and_lost, 8))
    }
}

/// Splits bytes from a ring into records, and pairs each with its timestamp. A sample has its
/// timestamp after its thread ID, and every other record has it at the end.
pub(super) fn split(mut records: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    std::iter::from_fn(move || {
        let size = u16::from_le_bytes(*records.get(6..)?.first_chunk()?);
        let record = records.split_off(..size.into())?;
        let is_sample = u32_at(record, 0) == perf::PERF_RECORD_SAMPLE;
        Some((u64_at(record, if is_sample { 16 } else { record.len() - 8 }), record))
    })
}

impl<'a> PerfRecord<'a> {
    /// Parses a record. The offsets are those of perf_event_open(2) for the fields that
    /// [`attributes`] selects.
    pub(super) fn new(record: &'a [u8]) -> Self {
        // The second field is the thread's ID in a sample, and the parent's ID in a fork.
        let [pid, second] = [8, 12].map(|offset| u32_at(record, offset));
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

/// Returns the settings that all events share. The kernel lets events write to the same ring only
/// if they use the same clock.
fn attributes(kind: u32, config: u64) -> perf_event_attr {
    let fields = perf::PERF_SAMPLE_TID | perf::PERF_SAMPLE_TIME | perf::PERF_SAMPLE_RAW;
    let mut attributes = perf_event_attr { type_: kind, config, ..Default::default() };
    attributes.size = size_of::<perf_event_attr>() as u32;
    attributes.sample_type = fields.into();
    attributes.set_sample_id_all(1);
    attributes.set_use_clockid(1);
    attributes.clockid = libc::CLOCK_MONOTONIC;
    attributes
}

/// Opens an event that covers all processes on one processor.
fn open(mut attributes: perf_event_attr, processor: i32) -> io::Result<File> {
    let flags = perf::PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: the `size` field of `attributes` is correct, and nothing else owns the returned
    // descriptor.
    unsafe {
        match perf_event_open_sys::perf_event_open(&mut attributes, -1, processor, -1, flags) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(File::from_raw_fd(descriptor)),
        }
    }
}

fn u32_at(bytes: &[u8], offset: usize) -> u32 {
    bytes[offset..].first_chunk().copied().map_or(0, u32::from_le_bytes)
}

fn u64_at(bytes: &[u8], offset: usize) -> u64 {
    bytes[offset..].first_chunk().copied().map_or(0, u64::from_le_bytes)
}
