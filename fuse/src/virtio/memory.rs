//! Reads and writes a guest's RAM inside the QEMU process, through the file `/proc/PID/mem`.
//!
//! A vhost-user back end normally maps the file that holds the RAM. But this project's VMs map
//! their RAM copy-on-write, so a page that a guest has changed exists only inside its QEMU.
//!
//! The same `/proc/PID/mem` also reaches the rest of QEMU's memory. A guest chooses the addresses of
//! its buffers, so every address is checked against QEMU's table of RAM regions before it is used.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// The RAM of one guest.
pub(super) struct GuestMemory {
    qemu_memory: File,
    pub regions: Vec<RamRegion>,
}

/// A contiguous part of a guest's RAM.
pub(super) struct RamRegion {
    /// The region's physical address in the guest.
    pub guest_address: u64,
    /// The address at which QEMU has mapped the region.
    pub qemu_address: u64,
    pub size: u64,
}

/// Buffers in a guest's RAM, which are read and written as if they were one long buffer.
pub(super) struct GuestBuffer<'a> {
    memory: &'a GuestMemory,
    /// The buffers' addresses in QEMU. Each range is known to lie within the guest's RAM.
    parts: Vec<Range<u64>>,
}

impl GuestMemory {
    pub(super) fn new(qemu_memory: File) -> Self {
        Self { qemu_memory, regions: Vec::new() }
    }

    /// Returns a buffer that has no parts yet.
    pub(super) fn empty_buffer(&self) -> GuestBuffer<'_> {
        GuestBuffer { memory: self, parts: Vec::new() }
    }

    /// Returns the buffer at a physical address of the guest, unless it lies outside the RAM.
    pub(super) fn buffer(&self, guest_address: u64, length: u64) -> Option<GuestBuffer<'_>> {
        let mut buffer = self.empty_buffer();
        buffer.append(guest_address, length)?;
        Some(buffer)
    }

    /// Converts an address in QEMU to a physical address of the guest, unless it lies outside the RAM.
    pub(super) fn guest_address(&self, qemu_address: u64) -> Option<u64> {
        self.regions.iter().find_map(|region| {
            let offset = qemu_address.checked_sub(region.qemu_address)?;
            if offset < region.size { region.guest_address.checked_add(offset) } else { None }
        })
    }

    fn qemu_range(&self, guest_address: u64, length: u64) -> Option<Range<u64>> {
        self.regions.iter().find_map(|region| {
            let offset = guest_address.checked_sub(region.guest_address)?;
            if offset.checked_add(length)? > region.size {
                return None;
            }
            let start = region.qemu_address.checked_add(offset)?;
            Some(start..start.checked_add(length)?)
        })
    }
}

impl GuestBuffer<'_> {
    /// Adds a part at the end. Returns `None` if that part lies outside the RAM.
    pub(super) fn append(&mut self, guest_address: u64, length: u64) -> Option<()> {
        let part = self.memory.qemu_range(guest_address, length)?;
        match self.parts.last_mut() {
            // Each part costs a system call, so adjacent parts are joined.
            Some(last) if last.end == part.start => last.end = part.end,
            _ => self.parts.push(part),
        }
        Some(())
    }

    pub(super) fn length(&self) -> usize {
        self.parts.iter().map(|part| (part.end - part.start) as usize).sum()
    }

    pub(super) fn read_at(&self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        self.for_each_piece(offset, bytes.len(), |address, piece| {
            self.memory.qemu_memory.read_exact_at(&mut bytes[piece], address)
        })
    }

    pub(super) fn write_at(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.for_each_piece(offset, bytes.len(), |address, piece| {
            self.memory.qemu_memory.write_all_at(&bytes[piece], address)
        })
    }

    /// Splits the `length` bytes at `offset` into pieces that are contiguous in QEMU. Calls `copy`
    /// with the address of each piece, and with the piece's position among those `length` bytes.
    /// Fails if the buffer is too short.
    fn for_each_piece(
        &self,
        offset: usize,
        length: usize,
        mut copy: impl FnMut(u64, Range<usize>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut to_skip = offset;
        let mut copied = 0;
        for part in &self.parts {
            let part_length = (part.end - part.start) as usize;
            let skipped = to_skip.min(part_length);
            to_skip -= skipped;
            let count = (part_length - skipped).min(length - copied);
            if count > 0 {
                copy(part.start + skipped as u64, copied..copied + count)?;
                copied += count;
            }
        }
        if copied < length { Err(io::ErrorKind::InvalidInput.into()) } else { Ok(()) }
    }
}
