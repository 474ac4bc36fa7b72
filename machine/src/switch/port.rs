//! The output side of one port of the virtual switch that connects a test's machines: a queue that
//! holds each frame until its delay has passed, and a thread that then writes the frame to the
//! machine's socket. A delay is one of the *faults* that a test can inject between two machines. To
//! *heal* is to remove all faults.
//!
//! On the socket, each frame follows its length in four big-endian bytes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::MachineId;

const PREFIX_SIZE: usize = 4;
/// The largest frame that QEMU handles.
const MAX_FRAME_SIZE: usize = 68 << 10;
/// How many bytes may wait for a slow machine or for their delay. Further frames are dropped.
const MAX_QUEUED_BYTES: usize = 8 << 20;

/// An Ethernet frame, including its length prefix.
#[derive(Clone)]
pub(super) struct Frame(Arc<[u8]>);

/// Identifies the frames to one port that are subject to the same faults. The frames of a flow keep
/// their order.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Flow {
    pub sender: MachineId,
    /// For a routed packet, the machines that own its source and its destination address, if the
    /// faults between those machines are applied on this hop.
    pub ends: Option<(MachineId, MachineId)>,
}

/// The state of an [`Outbox`] in a snapshot. The durations count from the moment of the snapshot.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedQueue {
    /// Each frame with its remaining delay and its sender.
    frames: Vec<(Duration, MachineId, Vec<u8>)>,
    /// The remaining delay of each flow's latest frame.
    latest: Vec<(Flow, Duration)>,
    healed: HashSet<MachineId>,
}

/// The frames on their way to one port.
#[derive(Default)]
pub(super) struct Outbox {
    queue: Mutex<Queue>,
    /// Wakes the delivering thread.
    changed: Condvar,
    /// The machine's socket. Only the ports of the fuzz target have none.
    socket: Option<UnixStream>,
}

#[derive(Default)]
struct Queue {
    /// Each frame with its sender, ordered by when it is due and then by its sequence number.
    frames: BTreeMap<(Instant, u64), (MachineId, Frame)>,
    /// The sequence number of the latest frame.
    sequence_number: u64,
    /// The total size of `frames`.
    bytes: usize,
    /// When each flow's latest frame is due. No later frame of that flow is delivered earlier.
    latest: HashMap<Flow, Instant>,
    /// The senders that have sent nothing since the faults were cleared. Their frames may still be delayed.
    healed: HashSet<MachineId>,
    closed: bool,
    /// When delivery was suspended, if it is suspended now. Meanwhile, no delay elapses.
    held_since: Option<Instant>,
    /// Whether frames have left the queue and have not all been written to the socket.
    is_writing: bool,
    /// Whether the machine had unread frames when delivery was suspended. QEMU drops such frames
    /// when it pauses a guest, so they may be lost.
    is_stalled: bool,
}

impl Frame {
    /// Reads one frame and its length prefix.
    pub(super) fn read(from: &mut impl Read) -> io::Result<Self> {
        let mut prefix = [0; PREFIX_SIZE];
        from.read_exact(&mut prefix)?;
        let length = u32::from_be_bytes(prefix) as usize;
        if length > MAX_FRAME_SIZE {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut frame = prefix.to_vec();
        frame.resize(PREFIX_SIZE + length, 0);
        from.read_exact(&mut frame[PREFIX_SIZE..]).map(|()| Self(frame.into()))
    }

    /// Returns the frame without its length prefix.
    pub(super) fn bytes(&self) -> &[u8] {
        &self.0[PREFIX_SIZE..]
    }
}

impl Queue {
    /// Returns the queue's current time, which stands still while delivery is suspended.
    fn now(&self) -> Instant {
        self.held_since.unwrap_or_else(Instant::now)
    }

    fn push(&mut self, due: Instant, sender: MachineId, frame: Frame) {
        self.sequence_number += 1;
        self.bytes += frame.0.len();
        self.frames.insert((due, self.sequence_number), (sender, frame));
    }

    /// Makes all the delayed frames of a sender due now.
    fn flush(&mut self, sender: MachineId) {
        let now = self.now();
        let delayed = self.frames.extract_if((now, 0).., |_, (from, _)| *from == sender);
        let delayed: Vec<_> =
            delayed.map(|((_, sequence_number), frame)| ((now, sequence_number), frame)).collect();
        self.frames.extend(delayed);
    }
}

impl Outbox {
    /// Creates the outbox for a socket, and starts its delivering thread.
    pub(super) fn start(socket: UnixStream) -> Arc<Self> {
        let outbox = Arc::new(Self { socket: Some(socket), ..Self::default() });
        let shared = outbox.clone();
        thread::spawn(move || {
            if let Some(socket) = &shared.socket {
                // A write fails only if the machine has closed its end.
                let _ = shared.deliver(BufWriter::with_capacity(64 << 10, socket));
            }
        });
        outbox
    }

    /// Queues a frame for delivery after `delay`, or drops it if the queue is full.
    pub(super) fn send(&self, frame: Frame, flow: Flow, delay: Duration) {
        let queue = &mut *self.queue.lock();
        if queue.bytes + frame.0.len() <= MAX_QUEUED_BYTES {
            if queue.healed.remove(&flow.sender) {
                queue.flush(flow.sender);
            }
            let due = queue.now() + delay;
            let due = *queue
                .latest
                .entry(flow)
                .and_modify(|latest| *latest = due.max(*latest))
                .or_insert(due);
            queue.push(due, flow.sender, frame);
            self.changed.notify_one();
        }
    }

    /// Tells the outbox that all faults were removed. A sender's next frame must not overtake that
    /// sender's delayed frames, and must not wait for them either. So when the next frame arrives,
    /// the delayed frames become due at once.
    pub(super) fn heal(&self) {
        let queue = &mut *self.queue.lock();
        queue.healed.extend(queue.latest.drain().map(|(flow, _)| flow.sender));
    }

    /// Suspends delivery, for a snapshot or while the machine is paused.
    pub(super) fn hold(&self) {
        self.queue.lock().held_since.get_or_insert_with(Instant::now);
    }

    /// Resumes delivery, and postpones every frame by the length of the suspension.
    pub(super) fn release(&self) {
        let queue = &mut *self.queue.lock();
        queue.is_stalled = false;
        let Some(pause) = queue.held_since.take().map(|since| since.elapsed()) else { return };
        let frames = std::mem::take(&mut queue.frames).into_iter();
        queue.frames = frames
            .map(|((due, sequence_number), frame)| ((due + pause, sequence_number), frame))
            .collect();
        for due in queue.latest.values_mut() {
            *due += pause;
        }
        self.changed.notify_one();
    }

    /// Returns whether the machine has read every frame that has left the queue.
    pub(super) fn is_delivered(&self) -> bool {
        let mut unread: libc::c_int = 0;
        let is_writing = self.queue.lock().is_writing;
        if let Some(socket) = &self.socket {
            // On a Unix socket, `TIOCOUTQ` gives the amount of written data that the peer has not
            // read.
            //
            // SAFETY: the descriptor is open, and the ioctl writes one `int`.
            unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut unread) };
        }
        !is_writing && unread == 0
    }

    /// Records that the machine has not read all frames, which makes [`Self::save`] fail until
    /// [`Self::release`].
    pub(super) fn mark_stalled(&self) {
        self.queue.lock().is_stalled = true;
    }

    /// Returns the queue's state, or `None` if the machine may have lost frames that have left the
    /// queue.
    pub(super) fn save(&self) -> Option<SavedQueue> {
        let queue = self.queue.lock();
        if queue.is_stalled {
            return None;
        }
        let remaining = |due: &Instant| due.saturating_duration_since(queue.now());
        let frames = queue.frames.iter();
        Some(SavedQueue {
            frames: frames
                .map(|((due, _), (sender, frame))| (remaining(due), *sender, frame.0.to_vec()))
                .collect(),
            latest: queue.latest.iter().map(|(flow, due)| (*flow, remaining(due))).collect(),
            healed: queue.healed.clone(),
        })
    }

    pub(super) fn restore(&self, saved: SavedQueue) {
        let queue = &mut *self.queue.lock();
        let now = queue.now();
        for (remaining, sender, frame) in saved.frames {
            queue.push(now + remaining, sender, Frame(frame.into()));
        }
        queue.latest =
            saved.latest.into_iter().map(|(flow, remaining)| (flow, now + remaining)).collect();
        queue.healed = saved.healed;
    }

    /// Ends the delivering thread.
    pub(super) fn close(&self) {
        self.queue.lock().closed = true;
        self.changed.notify_one();
    }

    fn deliver(&self, mut socket: impl Write) -> io::Result<()> {
        while let Some(frames) = self.next_due() {
            for frame in &frames {
                socket.write_all(&frame.0)?;
            }
            socket.flush()?;
        }
        Ok(())
    }

    /// Waits until frames are due, and takes them out of the queue. Returns `None` once the port is
    /// closed.
    fn next_due(&self) -> Option<Vec<Frame>> {
        let mut queue = self.queue.lock();
        queue.is_writing = false;
        while !queue.closed {
            if queue.held_since.is_some() {
                self.changed.wait(&mut queue);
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
            match queue.frames.keys().next() {
                Some(&(due, _)) => {
                    self.changed.wait_until(&mut queue, due);
                }
                None => self.changed.wait(&mut queue),
            }
        }
        None
    }
}
