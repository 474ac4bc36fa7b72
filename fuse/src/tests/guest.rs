//! A fake guest for the virtio-fs tests. It acts as both QEMU and the guest's driver, over a real
//! vhost-user socket. A memory file stands in for the memory of the QEMU process.
//!
//! A *chain* is a virtio descriptor chain, which carries one FUSE request and the buffers for its
//! reply. The driver *offers* a chain by adding it to the ring of a packed virtqueue.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use fuse_backend_rs::abi::fuse_abi::{EntryOut, InHeader, Opcode, OutHeader, ReadIn};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use vhost::vhost_user::message::VhostUserHeaderFlag;
use vhost::vhost_user::message::{VhostTransferStateDirection, VhostTransferStatePhase};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vm_memory::ByteValued;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::fixture::wait_until;
use crate::node::{FuseResult, NodeId, TOP_ID};
use crate::{FileSystemView, VirtioFs};

// The flags of a descriptor.
pub(super) const NEXT: u16 = 1;
pub(super) const WRITE: u16 = 2;
pub(super) const INDIRECT: u16 = 4;
pub(super) const AVAILABLE: u16 = 1 << 7;
pub(super) const USED: u16 = 1 << 15;

pub(super) const QUEUE_SIZE: u16 = 16;
/// The position of a new queue in vhost-user's encoding: index 0, with the wrap counter set.
const QUEUE_START: u16 = 0x8000;
/// The index of the request queue.
const REQUEST_QUEUE: usize = 1;

// The addresses of the structures in the guest's RAM.
pub(super) const RING: u64 = 0x1000;
const DRIVER_EVENT: u64 = 0x2000;
const DEVICE_EVENT: u64 = 0x2010;
pub(super) const INDIRECT_TABLE: u64 = 0x3000;
pub(super) const REQUEST_BUFFER: u64 = 0x4000;
pub(super) const REPLY_BUFFER: u64 = 0x8000;
pub(super) const RAM_SIZE: u64 = 2 << 20;

/// The address of the guest's RAM in the fake QEMU, whose own memory lies before and behind that RAM.
const RAM_IN_QEMU: u64 = 0x10000;
const QEMU_MEMORY_SIZE: u64 = RAM_SIZE + 2 * RAM_IN_QEMU;

#[derive(Clone, Copy, Debug)]
pub(super) struct Descriptor {
    pub address: u64,
    pub length: u32,
    pub flags: u16,
}

pub(super) struct FakeGuest {
    qemu_memory: File,
    frontend: Frontend,
    kick: EventFd,
    /// The number of descriptors that the driver has ever put into the ring.
    offered: u64,
    /// The value that `offered` had before the latest chain.
    last_head: u64,
}

impl Descriptor {
    pub(super) fn new(address: u64, length: u32, flags: u16) -> Self {
        Self { address, length, flags }
    }

    pub(super) fn encode(self) -> Vec<u8> {
        let id = [0; 2];
        [
            &self.address.to_le_bytes()[..],
            &self.length.to_le_bytes(),
            &id,
            &self.flags.to_le_bytes(),
        ]
        .concat()
    }
}

impl FakeGuest {
    /// Starts a server for `view`, connects to it, and starts the queue.
    pub(super) fn boot(view: FileSystemView) -> (VirtioFs, Self) {
        let qemu_memory = File::from(memfd_create("qemu", MemfdFlags::CLOEXEC).unwrap());
        qemu_memory.set_len(QEMU_MEMORY_SIZE).unwrap();
        let (server, frontend) = connect(view, &qemu_memory);
        let mut guest = Self { qemu_memory, frontend, kick: event(), offered: 0, last_head: 0 };
        guest.start(QUEUE_START);
        (server, guest)
    }

    /// Connects the same RAM to another server, as QEMU does when it restores a snapshot. The queue
    /// is not started.
    pub(super) fn move_to(&mut self, view: FileSystemView) -> VirtioFs {
        let server;
        (server, self.frontend) = connect(view, &self.qemu_memory);
        server
    }

    /// Starts the queue. The server takes its next chain from the position `base`.
    pub(super) fn start(&mut self, base: u16) {
        let addresses = VringConfigData {
            queue_max_size: QUEUE_SIZE,
            queue_size: QUEUE_SIZE,
            desc_table_addr: RAM_IN_QEMU + RING,
            avail_ring_addr: RAM_IN_QEMU + DRIVER_EVENT,
            used_ring_addr: RAM_IN_QEMU + DEVICE_EVENT,
            ..Default::default()
        };
        self.kick = event();
        self.frontend.set_vring_num(REQUEST_QUEUE, QUEUE_SIZE).unwrap();
        self.frontend.set_vring_base(REQUEST_QUEUE, base).unwrap();
        self.frontend.set_vring_addr(REQUEST_QUEUE, &addresses).unwrap();
        self.frontend.set_vring_kick(REQUEST_QUEUE, &self.kick).unwrap();
        self.frontend.set_vring_enable(REQUEST_QUEUE, true).unwrap();
    }

    /// Stops the queue, and returns the position of the first chain that the server has not taken.
    pub(super) fn stop(&mut self) -> u16 {
        self.frontend.set_vring_enable(REQUEST_QUEUE, false).unwrap();
        self.frontend.get_vring_base(REQUEST_QUEUE).unwrap() as u16
    }

    /// Starts again with an empty ring, as after a reset of the device.
    pub(super) fn reset(&mut self) {
        self.stop();
        self.write_ram(0, &[0; REQUEST_BUFFER as usize]);
        self.offered = 0;
        self.start(QUEUE_START);
    }

    /// Returns the eventfd through which the server interrupts the guest from now on.
    pub(super) fn attach_interrupt(&self) -> EventFd {
        let call = event();
        self.frontend.set_vring_call(REQUEST_QUEUE, &call).unwrap();
        call
    }

    pub(super) fn save(&self) -> Vec<u8> {
        let (mut reader, writer) = std::io::pipe().unwrap();
        self.transfer(VhostTransferStateDirection::SAVE, writer.into());
        let mut state = Vec::new();
        reader.read_to_end(&mut state).unwrap();
        self.frontend.check_device_state().unwrap();
        state
    }

    pub(super) fn load(&self, state: &[u8]) -> vhost::Result<()> {
        let (reader, mut writer) = std::io::pipe().unwrap();
        self.transfer(VhostTransferStateDirection::LOAD, reader.into());
        writer.write_all(state).unwrap();
        drop(writer);
        self.frontend.check_device_state()
    }

    fn transfer(&self, direction: VhostTransferStateDirection, pipe: std::os::fd::OwnedFd) {
        let phase = VhostTransferStatePhase::STOPPED;
        assert!(self.frontend.set_device_state_fd(direction, phase, pipe).unwrap().is_none());
    }

    pub(super) fn write_ram(&self, address: u64, bytes: &[u8]) {
        self.qemu_memory.write_all_at(bytes, RAM_IN_QEMU + address).unwrap();
    }

    pub(super) fn read_ram(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.qemu_memory.read_exact_at(&mut bytes, RAM_IN_QEMU + address).unwrap();
        bytes
    }

    /// Returns whether the memory around the guest's RAM, which is QEMU's own, is still all zeros.
    pub(super) fn is_qemu_untouched(&self) -> bool {
        let mut margins = [[1; RAM_IN_QEMU as usize]; 2];
        for (margin, address) in margins.iter_mut().zip([0, RAM_IN_QEMU + RAM_SIZE]) {
            self.qemu_memory.read_exact_at(margin, address).unwrap();
        }
        margins == [[0; RAM_IN_QEMU as usize]; 2]
            && self.qemu_memory.metadata().unwrap().len() == QEMU_MEMORY_SIZE
    }

    /// Adds a chain to the ring, and kicks the server.
    pub(super) fn offer(&mut self, chain: &[Descriptor]) {
        self.last_head = self.offered;
        self.offered += chain.len() as u64;
        // The server may look at the ring at any time, so the head's flags are written last.
        for (index, descriptor) in chain.iter().enumerate().rev() {
            let (address, wrap_counter) = ring_slot(self.last_head + index as u64);
            let flags = descriptor.flags | if wrap_counter { AVAILABLE } else { USED };
            let bytes = Descriptor { flags, ..*descriptor }.encode();
            self.write_ram(address, &bytes[..14]);
            self.write_ram(address + 14, &bytes[14..]);
        }
        self.kick.write(1).unwrap();
    }

    /// Offers a request, with `reply_size` bytes for the body of its reply.
    pub(super) fn send(&mut self, opcode: u32, node: NodeId, body: &[u8], reply_size: u32) {
        let message = message(opcode, node, body);
        self.write_ram(REQUEST_BUFFER, &message);
        let header = size_of::<OutHeader>() as u32;
        self.offer(&[
            Descriptor::new(REQUEST_BUFFER, message.len() as u32, NEXT),
            Descriptor::new(REPLY_BUFFER, header, NEXT | WRITE),
            Descriptor::new(REPLY_BUFFER + u64::from(header), reply_size, WRITE),
        ]);
    }

    /// Waits until the server has finished the latest chain, and returns the length of its reply.
    pub(super) fn wait_for_reply(&self) -> u32 {
        let (address, wrap_counter) = ring_slot(self.last_head);
        let flags = || parse::<u16>(&self.read_ram(address + 14, 2)) & (AVAILABLE | USED);
        let used_flags = if wrap_counter { AVAILABLE | USED } else { 0 };
        wait_until("the request is answered", || flags() == used_flags);
        parse(&self.read_ram(address + 8, 4))
    }

    /// Waits for the reply to the last request, and returns its body.
    pub(super) fn receive(&self) -> FuseResult<Vec<u8>> {
        let written = self.wait_for_reply();
        let header: OutHeader = parse(&self.read_ram(REPLY_BUFFER, size_of::<OutHeader>()));
        assert_eq!((header.len, header.unique), (written, UNIQUE));
        let body = self.read_ram(REPLY_BUFFER, written as usize).split_off(size_of::<OutHeader>());
        if header.error == 0 { Ok(body) } else { Err(Errno::from_raw_os_error(-header.error)) }
    }

    pub(super) fn call(
        &mut self,
        opcode: Opcode,
        node: NodeId,
        body: &[u8],
    ) -> FuseResult<Vec<u8>> {
        self.send(opcode as u32, node, body, 1 << 20);
        self.receive()
    }

    /// Looks up each component of `path`, and returns the last reply.
    pub(super) fn find(&mut self, path: &str) -> EntryOut {
        path.split('/').fold(EntryOut { nodeid: TOP_ID, ..Default::default() }, |parent, name| {
            parse(
                &self.call(Opcode::Lookup, parent.nodeid, format!("{name}\0").as_bytes()).unwrap(),
            )
        })
    }

    pub(super) fn read(&mut self, node: NodeId, offset: u64, size: u32) -> FuseResult<Vec<u8>> {
        self.call(Opcode::Read, node, range(offset, size).as_slice())
    }
}

/// The ID of every request, which the server must copy into its reply.
const UNIQUE: u64 = 0x1234_5678_9abc;

/// Encodes a FUSE request.
pub(super) fn message(opcode: u32, nodeid: NodeId, body: &[u8]) -> Vec<u8> {
    let len = (size_of::<InHeader>() + body.len()) as u32;
    let header = InHeader { len, opcode, nodeid, unique: UNIQUE, ..Default::default() };
    [header.as_slice(), body].concat()
}

/// Returns the body of a READ or READDIR request.
pub(super) fn range(offset: u64, size: u32) -> ReadIn {
    ReadIn { offset, size, ..Default::default() }
}

pub(super) fn parse<T: ByteValued + Default>(bytes: &[u8]) -> T {
    let mut value = T::default();
    value.as_mut_slice().copy_from_slice(&bytes[..size_of::<T>()]);
    value
}

/// Returns the address of the slot for the descriptor with this number, and the wrap counter there.
fn ring_slot(number: u64) -> (u64, bool) {
    let size = u64::from(QUEUE_SIZE);
    (RING + 16 * (number % size), (number / size).is_multiple_of(2))
}

fn connect(view: FileSystemView, qemu_memory: &File) -> (VirtioFs, Frontend) {
    let (stream, server_stream) = UnixStream::pair().unwrap();
    let server = VirtioFs::serve(view, server_stream, qemu_memory.try_clone().unwrap()).unwrap();
    let mut frontend = Frontend::from_stream(stream, 2);
    frontend.set_owner().unwrap();
    let features = frontend.get_features().unwrap();
    frontend.set_features(features).unwrap();
    let protocol = frontend.get_protocol_features().unwrap();
    frontend.set_protocol_features(protocol).unwrap();
    frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
    let region = VhostUserMemoryRegionInfo {
        guest_phys_addr: 0,
        memory_size: RAM_SIZE,
        userspace_addr: RAM_IN_QEMU,
        mmap_offset: 0,
        mmap_handle: qemu_memory.as_raw_fd(),
    };
    frontend.set_mem_table(&[region]).unwrap();
    (server, frontend)
}

fn event() -> EventFd {
    EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).unwrap()
}
