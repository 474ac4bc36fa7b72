//! A learning Ethernet switch in this process. It touches no interface of the host, and leads
//! nowhere but to its ports.
//!
//! A port is a Unix socket that carries frames as QEMU's `stream` back end does: each after its
//! length, in four big-endian bytes.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use store_core::{Context, Result};

const PREFIX: usize = 4;
/// QEMU's own limit.
const FRAME_LIMIT: usize = 68 << 10;
/// How many frames wait for a slow machine before further ones are dropped.
const QUEUE: usize = 1024;
/// Past this many addresses the switch forgets them all, and learns them again.
const ADDRESS_LIMIT: usize = 1 << 16;

type Mac = [u8; 6];

#[derive(Default)]
pub struct Switch(Arc<Mutex<Fabric>>);

#[derive(Default)]
struct Fabric {
    ports: BTreeMap<u64, Port>,
    next_port: u64,
    learned: HashMap<(u16, Mac), u64>,
}

struct Port {
    vlan: u16,
    queue: SyncSender<Arc<[u8]>>,
}

impl Switch {
    /// Adds a port, which lasts until the socket is closed.
    pub fn plug(&self, vlan: u16) -> Result<UnixStream> {
        let (reader, theirs) = UnixStream::pair().to("create a socket")?;
        let mut writer = reader.try_clone().to("copy a socket")?;
        let (queue, frames) = mpsc::sync_channel::<Arc<[u8]>>(QUEUE);
        let fabric = self.0.clone();
        let port = held(&fabric).add(Port { vlan, queue });
        thread::spawn(move || frames.iter().try_for_each(|frame| writer.write_all(&frame)));
        thread::spawn(move || {
            let mut reader = BufReader::with_capacity(2 * FRAME_LIMIT, reader);
            while let Ok(frame) = read_frame(&mut reader) {
                held(&fabric).forward(port, vlan, &frame);
            }
            held(&fabric).ports.remove(&port);
        });
        Ok(theirs)
    }
}

impl Fabric {
    fn add(&mut self, port: Port) -> u64 {
        self.next_port += 1;
        self.ports.insert(self.next_port, port);
        self.next_port
    }

    fn forward(&mut self, from: u64, vlan: u16, frame: &Arc<[u8]>) {
        let address = |at: usize| frame.get(PREFIX + at..)?.first_chunk::<6>().copied();
        let (Some(destination), Some(source)) = (address(0), address(6)) else { return };
        if self.learned.len() >= ADDRESS_LIMIT {
            self.learned.clear();
        }
        // A group address is never learned, so frames for one go everywhere.
        if source[0] & 1 == 0 {
            self.learned.insert((vlan, source), from);
        }
        let known = self.learned.get(&(vlan, destination)).filter(|to| self.ports.contains_key(to));
        let range = known.map_or(0..=u64::MAX, |&to| to..=to);
        for (_, port) in self.ports.range(range).filter(|&(&to, p)| to != from && p.vlan == vlan) {
            let _ = port.queue.try_send(frame.clone());
        }
    }
}

/// A frame with its length before it.
fn read_frame(from: &mut impl Read) -> io::Result<Arc<[u8]>> {
    let mut prefix = [0; PREFIX];
    from.read_exact(&mut prefix)?;
    let length = u32::from_be_bytes(prefix) as usize;
    if length > FRAME_LIMIT {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut frame = prefix.to_vec();
    frame.resize(PREFIX + length, 0);
    from.read_exact(&mut frame[PREFIX..]).map(|()| frame.into())
}

fn held(fabric: &Mutex<Fabric>) -> MutexGuard<'_, Fabric> {
    fabric.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send(mut port: &UnixStream, to: u8, from: u8, payload: u8) {
        let frame = [&13_u32.to_be_bytes()[..], &[to; 6], &[from; 6], &[payload]].concat();
        port.write_all(&frame).unwrap();
    }

    fn receive(mut port: &UnixStream) -> u8 {
        *read_frame(&mut port).unwrap().last().unwrap()
    }

    #[test]
    fn frames_go_only_where_they_belong() {
        let switch = Switch::default();
        let [a, b, c, far, near_far] = [1, 1, 1, 2, 2].map(|vlan| switch.plug(vlan).unwrap());
        send(&a, 0xff, 2, 1);
        assert_eq!([receive(&b), receive(&c)], [1, 1]);
        // The switch has learned where 2 is, so c gets only the broadcast that follows.
        send(&b, 2, 4, 2);
        send(&b, 0xff, 4, 3);
        assert_eq!([receive(&a), receive(&a), receive(&c)], [2, 3, 3]);
        send(&near_far, 2, 6, 4);
        assert_eq!(receive(&far), 4);
    }

    #[test]
    fn a_runt_frame_is_dropped() {
        let switch = Switch::default();
        let [mut a, b] = [1, 1].map(|vlan| switch.plug(vlan).unwrap());
        a.write_all(&[0, 0, 0, 1, 9]).unwrap();
        send(&a, 0xff, 2, 1);
        assert_eq!(receive(&b), 1);
    }
}
