//! Plays QEMU and a guest's driver, over a real socket and real shared memory.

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
use crate::node::{Answer, NodeId, TOP};

pub(super) const NEXT: u16 = VRING_DESC_F_NEXT as u16;
pub(super) const WRITE: u16 = VRING_DESC_F_WRITE as u16;
pub(super) const QUEUE_SIZE: u16 = 16;
const QUEUE: usize = 1;

// The layout of the guest's RAM.
pub(super) const DESCRIPTORS: u64 = 0x1000;
pub(super) const AVAILABLE: u64 = 0x2000;
pub(super) const USED: u64 = 0x3000;
pub(super) const REQUEST: u64 = 0x4000;
pub(super) const REPLY: u64 = 0x8000;
pub(super) const RAM: u64 = 2 << 20;

pub(super) struct Guest {
    ram: GuestMemoryMmap,
    front: Frontend,
    kick: EventFd,
    /// How many chains the driver has offered.
    offered: u16,
}

impl Guest {
    /// `name` is that of the RAM's file.
    pub(super) fn boot(socket: &Path, name: &str) -> Self {
        let file = FileOffset::new(memfd(name, RAM), 0);
        let ranges = [(GuestAddress(0), RAM as usize, Some(file))];
        let ram = GuestMemoryMmap::from_ranges_with_files(ranges).unwrap();
        let mut guest = Self { front: connect(socket, &ram), ram, kick: event(), offered: 0 };
        guest.start(0);
        guest
    }

    /// Hands the same RAM to another back end, with the ring stopped.
    pub(super) fn move_to(&mut self, socket: &Path) {
        self.front = connect(socket, &self.ram);
    }

    pub(super) fn start(&mut self, base: u16) {
        let host = |address| self.ram.get_host_address(GuestAddress(address)).unwrap() as u64;
        let addresses = VringConfigData {
            queue_max_size: QUEUE_SIZE,
            queue_size: QUEUE_SIZE,
            desc_table_addr: host(DESCRIPTORS),
            avail_ring_addr: host(AVAILABLE),
            used_ring_addr: host(USED),
            ..Default::default()
        };
        self.kick = event();
        self.front.set_vring_num(QUEUE, QUEUE_SIZE).unwrap();
        self.front.set_vring_base(QUEUE, base).unwrap();
        self.front.set_vring_addr(QUEUE, &addresses).unwrap();
        self.front.set_vring_kick(QUEUE, &self.kick).unwrap();
        self.front.set_vring_enable(QUEUE, true).unwrap();
    }

    /// Gives the index of the first chain that the back end has not taken.
    pub(super) fn stop(&mut self) -> u16 {
        self.front.set_vring_enable(QUEUE, false).unwrap();
        self.front.get_vring_base(QUEUE).unwrap() as u16
    }

    /// Starts again with an empty ring, as after a reset of the device.
    pub(super) fn reset(&mut self) {
        self.stop();
        self.poke(0, &[0; REQUEST as usize]);
        self.offered = 0;
        self.start(0);
    }

    pub(super) fn attach_interrupt(&self) -> EventFd {
        let call = event();
        self.front.set_vring_call(QUEUE, &call).unwrap();
        call
    }

    /// Gives the bitmap in which the back end marks the pages that it writes.
    pub(super) fn log_writes(&self) -> File {
        let log = memfd("log", 4096);
        let (mmap_size, mmap_handle) = (4096, log.as_raw_fd());
        let region = VhostUserDirtyLogRegion { mmap_size, mmap_offset: 0, mmap_handle };
        self.front.set_log_base(0, Some(region)).unwrap();
        log
    }

    pub(super) fn save(&self) -> Vec<u8> {
        let (mut reader, writer) = std::io::pipe().unwrap();
        self.transfer(VhostTransferStateDirection::SAVE, writer.into());
        let mut state = Vec::new();
        reader.read_to_end(&mut state).unwrap();
        self.front.check_device_state().unwrap();
        state
    }

    pub(super) fn load(&self, state: &[u8]) -> vhost::Result<()> {
        let (reader, mut writer) = std::io::pipe().unwrap();
        self.transfer(VhostTransferStateDirection::LOAD, reader.into());
        writer.write_all(state).unwrap();
        drop(writer);
        self.front.check_device_state()
    }

    fn transfer(&self, direction: VhostTransferStateDirection, pipe: std::os::fd::OwnedFd) {
        let phase = VhostTransferStatePhase::STOPPED;
        assert!(self.front.set_device_state_fd(direction, phase, pipe).unwrap().is_none());
    }

    pub(super) fn poke(&self, address: u64, bytes: &[u8]) {
        self.ram.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    fn peek(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.ram.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    /// Fills the descriptor table from its start, and offers the chain at `head`.
    pub(super) fn offer(&mut self, table: &[Descriptor], head: u16) {
        self.poke(
            DESCRIPTORS,
            &table.iter().map(Descriptor::as_slice).collect::<Vec<_>>().concat(),
        );
        self.poke(AVAILABLE + 4 + 2 * u64::from(self.offered % QUEUE_SIZE), &head.to_le_bytes());
        self.offered = self.offered.wrapping_add(1);
        self.publish(self.offered);
    }

    pub(super) fn publish(&self, available: u16) {
        self.ram.store(available, GuestAddress(AVAILABLE + 2), SeqCst).unwrap();
        self.kick.write(1).unwrap();
    }

    /// Offers a request, with `room` bytes for the body of its reply.
    pub(super) fn send(&mut self, opcode: u32, node: NodeId, body: &[u8], room: u32) {
        let message = message(opcode, node, body);
        self.poke(REQUEST, &message);
        let header = size_of::<OutHeader>() as u32;
        let table = [
            Descriptor::new(REQUEST, message.len() as u32, NEXT, 1),
            Descriptor::new(REPLY, header, NEXT | WRITE, 2),
            Descriptor::new(REPLY + u64::from(header), room, WRITE, 0),
        ];
        self.offer(&table, 0);
    }

    /// How many chains the back end has handed back.
    pub(super) fn used(&self) -> u16 {
        self.ram.load(GuestAddress(USED + 2), SeqCst).unwrap()
    }

    pub(super) fn receive(&self) -> Answer<Vec<u8>> {
        wait_until("the request is answered", || self.used() == self.offered);
        let slot = u64::from(self.offered.wrapping_sub(1) % QUEUE_SIZE);
        let written: u32 = self.ram.read_obj(GuestAddress(USED + 8 + 8 * slot)).unwrap();
        let header: OutHeader = self.ram.read_obj(GuestAddress(REPLY)).unwrap();
        assert_eq!((header.len, header.unique), (written, UNIQUE));
        let body = self.peek(REPLY, written as usize).split_off(size_of::<OutHeader>());
        if header.error == 0 { Ok(body) } else { Err(Errno::from_raw_os_error(-header.error)) }
    }

    pub(super) fn call(&mut self, opcode: Opcode, node: NodeId, body: &[u8]) -> Answer<Vec<u8>> {
        self.send(opcode as u32, node, body, 1 << 20);
        self.receive()
    }

    pub(super) fn find(&mut self, path: &str) -> EntryOut {
        path.split('/').fold(EntryOut { nodeid: TOP, ..Default::default() }, |at, name| {
            parse(&self.call(Opcode::Lookup, at.nodeid, format!("{name}\0").as_bytes()).unwrap())
        })
    }

    pub(super) fn read(&mut self, node: NodeId, offset: u64, size: u32) -> Answer<Vec<u8>> {
        self.call(Opcode::Read, node, range(offset, size).as_slice())
    }
}

const UNIQUE: u64 = 0x1234_5678_9abc;

pub(super) fn message(opcode: u32, nodeid: NodeId, body: &[u8]) -> Vec<u8> {
    let len = (size_of::<InHeader>() + body.len()) as u32;
    let header = InHeader { len, opcode, nodeid, unique: UNIQUE, ..Default::default() };
    [header.as_slice(), body].concat()
}

pub(super) fn range(offset: u64, size: u32) -> ReadIn {
    ReadIn { offset, size, ..Default::default() }
}

pub(super) fn parse<T: ByteValued + Default>(bytes: &[u8]) -> T {
    let mut value = T::default();
    value.as_mut_slice().copy_from_slice(&bytes[..size_of::<T>()]);
    value
}

fn connect(socket: &Path, ram: &GuestMemoryMmap) -> Frontend {
    let folder = File::open(socket.parent().unwrap()).unwrap();
    let short = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string());
    let stream = UnixStream::connect(short.join(socket.file_name().unwrap())).unwrap();
    let mut front = Frontend::from_stream(stream, 2);
    front.set_owner().unwrap();
    let features = front.get_features().unwrap();
    front.set_features(features).unwrap();
    let protocol = front.get_protocol_features().unwrap();
    front.set_protocol_features(protocol).unwrap();
    front.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
    let region = VhostUserMemoryRegionInfo::from_guest_region(ram.iter().next().unwrap());
    front.set_mem_table(&[region.unwrap()]).unwrap();
    front
}

fn memfd(name: &str, size: u64) -> File {
    let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC).unwrap());
    file.set_len(size).unwrap();
    file
}

fn event() -> EventFd {
    EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).unwrap()
}
