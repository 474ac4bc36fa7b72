//! The frames on a port's socket: each after its length, in four big-endian bytes.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::Station;
use crate::held;

const PREFIX: usize = 4;
/// QEMU's own limit.
const FRAME_LIMIT: usize = 68 << 10;
/// How many bytes wait for a slow machine, or for their delay, before further frames are dropped.
const QUEUE_LIMIT: usize = 8 << 20;

/// With its length before it.
#[derive(Clone)]
pub(super) struct Frame(Arc<[u8]>);

/// The frames on their way to one port.
#[derive(Default)]
pub(super) struct Outbox {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    /// By when each is due, then by a count.
    frames: BTreeMap<(Instant, u64), Frame>,
    count: u64,
    bytes: usize,
    /// When each sender's last frame is due. Jitter reorders nothing.
    latest: HashMap<Station, Instant>,
    closed: bool,
}

impl Frame {
    pub(super) fn read(from: &mut impl Read) -> io::Result<Self> {
        let mut prefix = [0; PREFIX];
        from.read_exact(&mut prefix)?;
        let length = u32::from_be_bytes(prefix) as usize;
        if length > FRAME_LIMIT {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut frame = prefix.to_vec();
        frame.resize(PREFIX + length, 0);
        from.read_exact(&mut frame[PREFIX..]).map(|()| Self(frame.into()))
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.0[PREFIX..]
    }
}

impl Outbox {
    pub(super) fn start(socket: UnixStream) -> Arc<Self> {
        let outbox = Arc::<Self>::default();
        let own = outbox.clone();
        thread::spawn(move || own.deliver(BufWriter::with_capacity(64 << 10, socket)));
        outbox
    }

    pub(super) fn send(&self, frame: Frame, sender: Station, delay: Duration) {
        let queue = &mut *held(&self.queue);
        if queue.bytes + frame.0.len() <= QUEUE_LIMIT {
            let mut due = Instant::now() + delay;
            if !delay.is_zero() {
                due =
                    *queue.latest.entry(sender).and_modify(|it| *it = due.max(*it)).or_insert(due);
            }
            (queue.count, queue.bytes) = (queue.count + 1, queue.bytes + frame.0.len());
            queue.frames.insert((due, queue.count), frame);
            self.changed.notify_one();
        }
    }

    pub(super) fn close(&self) {
        held(&self.queue).closed = true;
        self.changed.notify_one();
    }

    fn deliver(&self, mut socket: impl Write) -> io::Result<()> {
        while let Some(frames) = self.next_due() {
            frames.iter().try_for_each(|frame| socket.write_all(&frame.0))?;
            socket.flush()?;
        }
        Ok(())
    }

    /// Waits for frames to be due. `None` once the port is closed.
    fn next_due(&self) -> Option<Vec<Frame>> {
        let mut queue = held(&self.queue);
        while !queue.closed {
            let now = Instant::now();
            let due = queue.frames.extract_if(..=(now, u64::MAX), |_, _| true);
            let due: Vec<_> = due.map(|(_, frame)| frame).collect();
            if !due.is_empty() {
                queue.bytes -= due.iter().map(|frame| frame.0.len()).sum::<usize>();
                return Some(due);
            }
            let rest = queue.frames.keys().next().map_or(Duration::MAX, |(due, _)| *due - now);
            queue =
                self.changed.wait_timeout(queue, rest).unwrap_or_else(PoisonError::into_inner).0;
        }
        None
    }
}
