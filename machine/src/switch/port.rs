//! The frames on a port's socket: each after its length, in four big-endian bytes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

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

/// Frames to one port that meet the same faults, and therefore have to keep their order.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Flow {
    pub sender: Station,
    /// For frames that cross a router: the two ends whose faults are applied on this hop.
    pub ends: Option<(Station, Station)>,
}

/// What a snapshot keeps of an [`Outbox`]. Times count from the moment of the snapshot.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedQueue {
    frames: Vec<(Duration, Station, Vec<u8>)>,
    latest: Vec<(Flow, Duration)>,
    healed: HashSet<Station>,
}

/// The frames on their way to one port.
#[derive(Default)]
pub(super) struct Outbox {
    queue: Mutex<Queue>,
    changed: Condvar,
    socket: Option<UnixStream>,
}

#[derive(Default)]
struct Queue {
    /// Each frame with its sender, by when it is due, then by a count.
    frames: BTreeMap<(Instant, u64), (Station, Frame)>,
    count: u64,
    bytes: usize,
    /// When each flow's last frame is due. No later frame of the flow is due earlier.
    latest: HashMap<Flow, Instant>,
    /// The senders that have sent nothing since the faults were cleared. Their frames may still be delayed.
    healed: HashSet<Station>,
    closed: bool,
    /// Since when nothing is delivered. No time passes for the frames meanwhile.
    held_since: Option<Instant>,
    /// Frames have been taken out, and are not yet all in the socket.
    is_writing: bool,
    /// The machine had not read all frames when it was held, so it may have lost some since.
    is_stalled: bool,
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

impl Queue {
    fn now(&self) -> Instant {
        self.held_since.unwrap_or_else(Instant::now)
    }

    fn push(&mut self, due: Instant, sender: Station, frame: Frame) {
        self.count += 1;
        self.bytes += frame.0.len();
        self.frames.insert((due, self.count), (sender, frame));
    }

    /// Makes all the delayed frames of a sender due now.
    fn flush(&mut self, sender: Station) {
        let now = self.now();
        let delayed = self.frames.extract_if((now, 0).., |_, (from, _)| *from == sender);
        let delayed: Vec<_> = delayed.map(|((_, count), frame)| ((now, count), frame)).collect();
        self.frames.extend(delayed);
    }
}

impl Outbox {
    pub(super) fn start(socket: UnixStream) -> Arc<Self> {
        let outbox = Arc::new(Self { socket: Some(socket), ..Self::default() });
        let own = outbox.clone();
        thread::spawn(move || {
            own.socket.as_ref().map(|it| own.deliver(BufWriter::with_capacity(64 << 10, it)))
        });
        outbox
    }

    pub(super) fn send(&self, frame: Frame, flow: Flow, delay: Duration) {
        let queue = &mut *held(&self.queue);
        if queue.bytes + frame.0.len() <= QUEUE_LIMIT {
            if queue.healed.remove(&flow.sender) {
                queue.flush(flow.sender);
            }
            let due = queue.now() + delay;
            let due = *queue.latest.entry(flow).and_modify(|it| *it = due.max(*it)).or_insert(due);
            queue.push(due, flow.sender, frame);
            self.changed.notify_one();
        }
    }

    /// The faults have been cleared. A sender's next frame must neither overtake its delayed frames
    /// nor wait for them, so that frame will end their delay.
    pub(super) fn heal(&self) {
        let queue = &mut *held(&self.queue);
        queue.healed.extend(queue.latest.drain().map(|(flow, _)| flow.sender));
    }

    pub(super) fn hold(&self) {
        held(&self.queue).held_since.get_or_insert_with(Instant::now);
    }

    pub(super) fn release(&self) {
        let queue = &mut *held(&self.queue);
        queue.is_stalled = false;
        let Some(pause) = queue.held_since.take().map(|since| since.elapsed()) else { return };
        let frames = std::mem::take(&mut queue.frames).into_iter();
        queue.frames = frames.map(|((due, count), frame)| ((due + pause, count), frame)).collect();
        queue.latest.values_mut().for_each(|due| *due += pause);
        self.changed.notify_one();
    }

    /// Whether the machine has read every frame that has left the queue.
    pub(super) fn is_taken(&self) -> bool {
        let mut unread: libc::c_int = 0;
        let is_writing = held(&self.queue).is_writing;
        // SAFETY: the descriptor is open, and this writes one `int`.
        self.socket
            .as_ref()
            .map(|it| unsafe { libc::ioctl(it.as_raw_fd(), libc::TIOCOUTQ, &mut unread) });
        !is_writing && unread == 0
    }

    pub(super) fn mark_stalled(&self) {
        held(&self.queue).is_stalled = true;
    }

    /// `None` if frames have left the queue that the machine may not have got.
    pub(super) fn save(&self) -> Option<SavedQueue> {
        let queue = held(&self.queue);
        if queue.is_stalled {
            return None;
        }
        let left = |due: &Instant| due.saturating_duration_since(queue.now());
        let frames = queue.frames.iter();
        Some(SavedQueue {
            frames: frames
                .map(|((due, _), (sender, frame))| (left(due), *sender, frame.0.to_vec()))
                .collect(),
            latest: queue.latest.iter().map(|(flow, due)| (*flow, left(due))).collect(),
            healed: queue.healed.clone(),
        })
    }

    pub(super) fn restore(&self, saved: SavedQueue) {
        let queue = &mut *held(&self.queue);
        let now = queue.now();
        for (left, sender, frame) in saved.frames {
            queue.push(now + left, sender, Frame(frame.into()));
        }
        queue.latest = saved.latest.into_iter().map(|(flow, left)| (flow, now + left)).collect();
        queue.healed = saved.healed;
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
        queue.is_writing = false;
        while !queue.closed {
            if queue.held_since.is_some() {
                queue = self.changed.wait(queue).unwrap_or_else(PoisonError::into_inner);
                continue;
            }
            let now = Instant::now();
            let due = queue.frames.extract_if(..=(now, u64::MAX), |_, _| true);
            let due: Vec<_> = due.map(|(_, (_, frame))| frame).collect();
            if !due.is_empty() {
                queue.bytes -= due.iter().map(|frame| frame.0.len()).sum::<usize>();
                queue.is_writing = true;
                return Some(due);
            }
            let rest = queue.frames.keys().next().map_or(Duration::MAX, |(due, _)| *due - now);
            queue =
                self.changed.wait_timeout(queue, rest).unwrap_or_else(PoisonError::into_inner).0;
        }
        None
    }
}
