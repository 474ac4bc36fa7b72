//! The frames on a port's socket: each after its length, in four big-endian bytes.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsRawFd;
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
    socket: Option<UnixStream>,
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
    /// Since when nothing is delivered. No time passes for the frames meanwhile.
    held_since: Option<Instant>,
    /// Frames have been taken out, and are not yet all in the socket.
    is_writing: bool,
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

    pub(super) fn send(&self, frame: Frame, sender: Station, delay: Duration) {
        let queue = &mut *held(&self.queue);
        if queue.bytes + frame.0.len() <= QUEUE_LIMIT {
            let mut due = queue.now() + delay;
            if !delay.is_zero() {
                due =
                    *queue.latest.entry(sender).and_modify(|it| *it = due.max(*it)).or_insert(due);
            }
            (queue.count, queue.bytes) = (queue.count + 1, queue.bytes + frame.0.len());
            queue.frames.insert((due, queue.count), frame);
            self.changed.notify_one();
        }
    }

    pub(super) fn hold(&self) {
        held(&self.queue).held_since.get_or_insert_with(Instant::now);
    }

    pub(super) fn release(&self) {
        let queue = &mut *held(&self.queue);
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

    /// The frames in the queue, each with how long it has yet to wait.
    pub(super) fn waiting(&self) -> Vec<(Duration, Vec<u8>)> {
        let queue = held(&self.queue);
        let left = |due: &Instant| due.saturating_duration_since(queue.now());
        queue.frames.iter().map(|((due, _), frame)| (left(due), frame.0.to_vec())).collect()
    }

    /// Takes over what [`Self::waiting`] gave.
    pub(super) fn fill(&self, frames: Vec<(Duration, Vec<u8>)>) {
        let queue = &mut *held(&self.queue);
        for (left, frame) in frames {
            (queue.count, queue.bytes) = (queue.count + 1, queue.bytes + frame.len());
            queue.frames.insert((queue.now() + left, queue.count), Frame(frame.into()));
        }
    }

    /// When the last delayed frame of each sender is due, from now.
    pub(super) fn latest(&self) -> Vec<(Station, Duration)> {
        let queue = held(&self.queue);
        let left = |due: &Instant| due.saturating_duration_since(queue.now());
        queue.latest.iter().map(|(sender, due)| (*sender, left(due))).collect()
    }

    pub(super) fn set_latest(&self, latest: Vec<(Station, Duration)>) {
        let queue = &mut *held(&self.queue);
        let now = queue.now();
        queue.latest = latest.into_iter().map(|(sender, left)| (sender, now + left)).collect();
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
            let due: Vec<_> = due.map(|(_, frame)| frame).collect();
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
