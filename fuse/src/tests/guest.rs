//! A fake guest for the virtio-fs tests. It acts as both QEMU and the guest's driver, over a real
//! vhost-user socket and real shared memory.
//!
//! A *chain* is a virtio descriptor chain, which carries one FUSE request and the buffers for its
//! reply. The driver *offers* a chain by adding it to the available ring.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;

use fuse_backend_rs::abi::fuse_abi::{EntryOut, InHeader, Opcode, OutHeader, ReadIn};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use vhost::vhost_user::message::VhostUserHeaderFlag;
use vhost::vhost_user::message::{VhostTransferStateDirection, VhostTransferStatePhase};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserDirtyLogRegion, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{ByteValued, Bytes, FileOffset, GuestAddress, GuestMemory, GuestMemoryMmap};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::fixture::wait_until;
use crate::node::{FuseResult, NodeId, TOP_ID};

// The flags of a descriptor.
pub(super) const NEXT: u16 = VRING_DESC_F_NEXT as u16;
pub(super) const WRITE: u16 = VRING_DESC_F_WRITE as u16;
pub(super) const QUEUE_SIZE: u16 = 16;
/// The index of the request queue.
const REQUEST_QUEUE: usize = 1;

// The addresses of the structures in the guest's RAM.
pub(super) const DESCRIPTOR_TABLE: u64 = 0x1000;
pub(super) const AVAILABLE_RING: u64 = 0x2000;
pub(super) const USED_RING: u64 = 0x3000;
pub(super) const REQUEST_BUFFER: u64 = 0x4000;
pub(super) const REPLY_BUFFER: u64 = 0x8000;
pub(super) const RAM_SIZE: u64 = 2 << 20;

pub(super) struct FakeGuest {
    ram: GuestMemoryMmap,
    frontend: Frontend,
    kick: EventFd,
    /// The number of chains that the driver has offered.
    offered: u16,
}

impl FakeGuest {
    /// Connects to `socket` and starts the queue. `name` names the RAM's memfd in
    /// `/proc/self/maps`.
    pub(super) fn boot(socket: &Path, name: &str) -> Self {
        let file = FileOffset::new(memfd(name, RAM_SIZE), 0);
        let ranges = [(GuestAddress(0), RAM_SIZE as usize, Some(file))];
        let ram = GuestMemoryMmap::from_ranges_with_files(ranges).unwrap();
        let mut guest = Self { frontend: connect(socket, &ram), ram, kick: event(), offered: 0 };
        guest.start(0);
        guest
    }

    /// Connects the same RAM to another server, as QEMU does when it restores a snapshot. The queue
    /// is not started.
    pub(super) fn move_to(&mut self, socket: &Path) {
        self.frontend = connect(socket, &self.ram);
    }

    /// Starts the queue. The server takes its next chain from the index `base`.
    pub(super) fn start(&mut self, base: u16) {
        let host = |address| self.ram.get_host_address(GuestAddress(address)).unwrap() as u64;
        let addresses = VringConfigData {
            queue_max_size: QUEUE_SIZE,
            queue_size: QUEUE_SIZE,
            desc_table_addr: host(DESCRIPTOR_TABLE),
            avail_ring_addr: host(AVAILABLE_RING),
            used_ring_addr: host(USED_RING),
            ..Default::default()
        };
        self.kick = event();
        self.frontend.set_vring_num(REQUEST_QUEUE, QUEUE_SIZE).unwrap();
        self.frontend.set_vring_base(REQUEST_QUEUE, base).unwrap();
        self.frontend.set_vring_addr(REQUEST_QUEUE, &addresses).unwrap();
        self.frontend.set_vring_kick(REQUEST_QUEUE, &self.kick).unwrap();
        self.frontend.set_vring_enable(REQUEST_QUEUE, true).unwrap();
    }

    /// Stops the queue, and returns the index of the first chain that the server has not taken.
    pub(super) fn stop(&mut self) -> u16 {
        self.frontend.set_vring_enable(REQUEST_QUEUE, false).unwrap();
        self.frontend.get_vring_base(REQUEST_QUEUE).unwrap() as u16
    }

    /// Starts again with an empty ring, as after a reset of the device.
    pub(super) fn reset(&mut self) {
        self.stop();
        self.write_ram(0, &[0; REQUEST_BUFFER as usize]);
        self.offered = 0;
        self.start(0);
    }

    /// Returns the eventfd through which the server interrupts the guest from now on.
    pub(super) fn attach_interrupt(&self) -> EventFd {
        let call = event();
        self.frontend.set_vring_call(REQUEST_QUEUE, &call).unwrap();
        call
    }

    /// Returns the bitmap in which the server marks the pages that it writes from now on.
    pub(super) fn log_writes(&self) -> File {
        let log = memfd("log", 4096);

        let region = VhostUserDirtyLogRegion {
            mmap_size: 4096,
            mmap_offset: 0,
            mmap_handle: log.as_raw_fd(),
        };
        self.frontend.set_log_base(0, Some(region)).unwrap();
        log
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
        self.ram.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    fn read_ram(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.ram.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    /// Fills the descriptor table from its start, and offers the chain at `head`.
    pub(super) fn offer(&mut self, table: &[Descriptor], head: u16) {
        self.write_ram(
            DESCRIPTOR_TABLE,
            &table.iter().map(Descriptor::as_slice).collect::<Vec<_>>().concat(),
        );
        self.write_ram(
            AVAILABLE_RING + 4 + 2 * u64::from(self.offered % QUEUE_SIZE),
            &head.to_le_bytes(),
        );
        self.offered = self.offered.wrapping_add(1);
        self.publish(self.offered);
    }

    /// Sets the index of the available ring, and kicks the server.
    pub(super) fn publish(&self, available: u16) {
        self.ram.store(available, GuestAddress(AVAILABLE_RING + 2), SeqCst).unwrap();
        self.kick.write(1).unwrap();
    }

    /// Offers a request, with `reply_size` bytes for the body of its reply.
    pub(super) fn send(&mut self, opcode: u32, node: NodeId, body: &[u8], reply_size: u32) {
        let message = message(opcode, node, body);
        self.write_ram(REQUEST_BUFFER, &message);
        let header = size_of::<OutHeader>() as u32;
        let table = [
            Descriptor::new(REQUEST_BUFFER, message.len() as u32, NEXT, 1),
            Descriptor::new(REPLY_BUFFER, header, NEXT | WRITE, 2),
            Descriptor::new(REPLY_BUFFER + u64::from(header), reply_size, WRITE, 0),
        ];
        self.offer(&table, 0);
    }

    /// Returns the number of chains that the server has finished.
    pub(super) fn used(&self) -> u16 {
        self.ram.load(GuestAddress(USED_RING + 2), SeqCst).unwrap()
    }

    /// Waits for the reply to the last request, and returns its body.
    pub(super) fn receive(&self) -> FuseResult<Vec<u8>> {
        wait_until("the request is answered", || self.used() == self.offered);
        let slot = u64::from(self.offered.wrapping_sub(1) % QUEUE_SIZE);
        let written: u32 = self.ram.read_obj(GuestAddress(USED_RING + 8 + 8 * slot)).unwrap();
        let header: OutHeader = self.ram.read_obj(GuestAddress(REPLY_BUFFER)).unwrap();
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

fn connect(socket: &Path, ram: &GuestMemoryMmap) -> Frontend {
    let directory = File::open(socket.parent().unwrap()).unwrap();
    let short = Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string());
    let stream = UnixStream::connect(short.join(socket.file_name().unwrap())).unwrap();
    let mut frontend = Frontend::from_stream(stream, 2);
    frontend.set_owner().unwrap();
    let features = frontend.get_features().unwrap();
    frontend.set_features(features).unwrap();
    let protocol = frontend.get_protocol_features().unwrap();
    frontend.set_protocol_features(protocol).unwrap();
    frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
    let region = VhostUserMemoryRegionInfo::from_guest_region(ram.iter().next().unwrap());
    frontend.set_mem_table(&[region.unwrap()]).unwrap();
    frontend
}

fn memfd(name: &str, size: u64) -> File {
    let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC).unwrap());
    file.set_len(size).unwrap();
    file
}

fn event() -> EventFd {
    EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).unwrap()
}
