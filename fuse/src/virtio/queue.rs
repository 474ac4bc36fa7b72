//! The device's side of a *packed virtqueue*, the ring of descriptors through which a guest passes
//! requests. Section 2.8 of the virtio 1.2 specification defines the format.
//!
//! The more common *split* virtqueue cannot be used here. It announces requests and replies with
//! 16-bit counters, which must be read and written atomically. But the device reaches the guest's RAM
//! through QEMU's `/proc/PID/mem`, which may copy one byte at a time. A packed queue uses two flags
//! instead, and a half-finished change of those flags never looks like a request or a reply.

use std::sync::atomic::{Ordering, fence};

use super::memory::{GuestBuffer, GuestMemory};

/// The limit on the size of a queue, and on the number of buffers in one request.
pub(super) const MAX_QUEUE_SIZE: u16 = 1024;

/// A descriptor has a buffer's address (8 bytes), its length (4), an ID (2) and flags (2).
const DESCRIPTOR_SIZE: usize = 16;
const LENGTH_OFFSET: usize = 8;
const FLAGS_OFFSET: usize = 14;

/// The request continues in the next descriptor.
const NEXT: u16 = 1 << 0;
/// The buffer is for the reply.
const WRITE: u16 = 1 << 1;
/// The buffer holds a table of further descriptors.
const INDIRECT: u16 = 1 << 2;
/// A descriptor holds a request if this flag equals the wrap counter and [`USED`] does not.
const AVAILABLE: u16 = 1 << 7;
/// A descriptor holds a reply if both this flag and [`AVAILABLE`] equal the wrap counter.
const USED: u16 = 1 << 15;

/// The offset of the flags in the driver's event suppression structure. Their first byte is 1 while
/// the guest wants no interrupts.
const EVENT_FLAGS_OFFSET: u64 = 2;
const INTERRUPTS_DISABLED: u8 = 1;

/// The layout of one queue, and the device's position in it. Each request is answered before the next
/// is taken, so the same position serves for requests and for replies.
#[derive(Default)]
pub(super) struct PackedQueue {
    /// The number of descriptors in the ring.
    pub size: u16,
    /// The ring's physical address in the guest.
    pub ring_address: u64,
    /// The physical address of the structure with which the guest's driver suppresses interrupts.
    pub driver_event_address: u64,
    position: u16,
    /// Changes each time that `position` returns to the start of the ring.
    wrap_counter: bool,
}

/// The buffers of one request.
pub(super) struct Chain<'a> {
    pub request: GuestBuffer<'a>,
    pub reply: GuestBuffer<'a>,
}

struct Descriptor {
    address: u64,
    length: u32,
    id: u16,
    flags: u16,
}

impl PackedQueue {
    /// Sets the position from vhost-user's encoding: an index of 15 bits, and then the wrap counter.
    pub(super) fn set_base(&mut self, base: u32) {
        self.position = base as u16 & 0x7fff;
        self.wrap_counter = base & 0x8000 != 0;
    }

    /// Returns the position in vhost-user's encoding: in the low 16 bits for requests, and again in
    /// the high 16 bits for replies.
    pub(super) fn base(&self) -> u32 {
        let half = u32::from(self.position) | u32::from(self.wrap_counter) << 15;
        half | half << 16
    }

    /// Passes the next request to `answer`, which returns the length of the reply that it has
    /// written. A request with invalid buffers gets an empty reply. Returns `None` if the queue is
    /// empty or corrupt.
    pub(super) fn answer_next(
        &mut self,
        memory: &GuestMemory,
        answer: impl FnOnce(&Chain<'_>) -> u32,
    ) -> Option<()> {
        let ring_length = usize::from(self.size) * DESCRIPTOR_SIZE;
        let ring = memory.buffer(self.ring_address, ring_length as u64)?;
        let head_offset = usize::from(self.position) * DESCRIPTOR_SIZE;
        // The guest writes the flags last, so they must be read before the rest of the descriptor.
        let mut flags = [0; 2];
        ring.read_at(head_offset + FLAGS_OFFSET, &mut flags).ok()?;
        let request_flags = if self.wrap_counter { AVAILABLE } else { USED };
        if u16::from_le_bytes(flags) & (AVAILABLE | USED) != request_flags {
            return None;
        }
        let descriptors = self.read_descriptors(&ring)?;
        let reply_length = Chain::resolve(memory, &descriptors).map_or(0, |chain| answer(&chain));

        let id = descriptors.last()?.id;
        let reply_flags = if self.wrap_counter { AVAILABLE | USED | WRITE } else { WRITE };
        let [low_flags, high_flags] = reply_flags.to_le_bytes();
        let fields = [&reply_length.to_le_bytes()[..], &id.to_le_bytes(), &[low_flags]].concat();
        ring.write_at(head_offset + LENGTH_OFFSET, &fields).ok()?;
        // This byte has the flag `USED`, which hands the descriptor back to the guest.
        ring.write_at(head_offset + FLAGS_OFFSET + 1, &[high_flags]).ok()?;

        self.position += descriptors.len() as u16;
        if self.position >= self.size {
            self.position -= self.size;
            self.wrap_counter = !self.wrap_counter;
        }
        Some(())
    }

    /// Returns whether the guest wants an interrupt for the reply that has just been written.
    pub(super) fn wants_interrupt(&self, memory: &GuestMemory) -> bool {
        // The guest enables interrupts and then looks for replies. The device writes a reply and
        // then reads the interrupt flag. Without a barrier, each side could miss the other's write.
        fence(Ordering::SeqCst);
        let address = self.driver_event_address.wrapping_add(EVENT_FLAGS_OFFSET);
        let mut flags = [0];
        if let Some(buffer) = memory.buffer(address, 1) {
            let _ = buffer.read_at(0, &mut flags);
        }
        flags != [INTERRUPTS_DISABLED]
    }

    /// Reads the descriptors of the next request. Returns `None` if that request has no end.
    fn read_descriptors(&self, ring: &GuestBuffer<'_>) -> Option<Vec<Descriptor>> {
        let mut descriptors = Vec::new();
        for index in (self.position..self.size).chain(0..self.position) {
            let mut bytes = [0; DESCRIPTOR_SIZE];
            ring.read_at(usize::from(index) * DESCRIPTOR_SIZE, &mut bytes).ok()?;
            let descriptor = Descriptor::parse(&bytes);
            let is_last = descriptor.flags & NEXT == 0;
            descriptors.push(descriptor);
            if is_last {
                return Some(descriptors);
            }
        }
        None
    }
}

impl<'a> Chain<'a> {
    /// Returns the buffers that a request's descriptors name, unless any is invalid.
    fn resolve(memory: &'a GuestMemory, descriptors: &[Descriptor]) -> Option<Self> {
        let indirect_descriptors;
        let descriptors = match descriptors {
            [table] if table.flags & INDIRECT != 0 => {
                indirect_descriptors = read_table(memory, table)?;
                &indirect_descriptors
            }
            _ => descriptors,
        };
        let mut chain = Self { request: memory.empty_buffer(), reply: memory.empty_buffer() };
        for descriptor in descriptors {
            let is_for_reply = descriptor.flags & WRITE != 0;
            let buffer = if is_for_reply { &mut chain.reply } else { &mut chain.request };
            buffer.append(descriptor.address, descriptor.length.into())?;
        }
        Some(chain)
    }
}

/// Reads the descriptors that the indirect descriptor `table` points to.
fn read_table(memory: &GuestMemory, table: &Descriptor) -> Option<Vec<Descriptor>> {
    let count = table.length as usize / DESCRIPTOR_SIZE;
    if count > usize::from(MAX_QUEUE_SIZE) {
        return None;
    }
    let mut entries = vec![[0; DESCRIPTOR_SIZE]; count];
    let buffer = memory.buffer(table.address, table.length.into())?;
    buffer.read_at(0, entries.as_flattened_mut()).ok()?;
    Some(entries.iter().map(Descriptor::parse).collect())
}

impl Descriptor {
    fn parse(bytes: &[u8; DESCRIPTOR_SIZE]) -> Self {
        let bits = u128::from_le_bytes(*bytes);
        Self {
            address: bits as u64,
            length: (bits >> 64) as u32,
            id: (bits >> 96) as u16,
            flags: (bits >> 112) as u16,
        }
    }
}
