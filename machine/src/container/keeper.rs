//! The host's end of the line to a container's keeper.

use std::fs::File;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use store_agent::container::{Answer, KEEPER, MOST_DESCRIPTORS, Order};
use store_core::{Context, Error, Result};

use super::host::Users;
use crate::{held, sandbox_error};

/// With the last clone, the container and its disk are gone.
#[derive(Clone)]
pub(crate) struct Keeper(Arc<Mutex<Process>>);

struct Process {
    child: Child,
    socket: UnixStream,
}

/// Our ends of what a container is handed.
pub(super) struct Lines {
    pub pidfd: OwnedFd,
    pub agent: OwnedFd,
    pub console: OwnedFd,
}

impl Keeper {
    pub(super) fn start(program: &File, users: &Users) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair().context("create a socket")?;
        let mut command = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
        command.arg0("store-agent").arg(KEEPER).env_clear().stdin(OwnedFd::from(theirs));
        let child = command.stdout(Stdio::null()).spawn().context("start a container")?;
        drop(command);
        let mut process = Process { child, socket };
        // A sandbox that fails for the same reason knows the fix.
        let explain = |error| store_sandbox::check().err().map_or(error, sandbox_error);
        process.hear().and_then(|_| users.map(process.child.id())).map_err(explain)?;
        Ok(Self(Arc::new(Mutex::new(process))))
    }

    pub(super) fn ask(&self, order: &Order) -> Result<i32> {
        held(&self.0).ask(order)
    }

    /// Also gives a packet socket for each card.
    pub(super) fn boot(&self, cards: usize) -> Result<(Lines, Vec<OwnedFd>)> {
        let mut process = held(&self.0);
        process.ask(&Order::Boot { cards })?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
        let (mut control, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
        let (data, flags) = (&mut [IoSliceMut::new(&mut byte)], RecvFlags::CMSG_CLOEXEC);
        rustix::io::retry_on_intr(|| {
            rustix::net::recvmsg(&process.socket, data, &mut control, flags)
        })
        .context("reach a container")?;
        let mut all = match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
            _ => Vec::new(),
        };
        let cards = all.split_off(all.len().saturating_sub(cards));
        let [pidfd, agent, console] = all.try_into().map_err(|_| {
            Error::host("there are too many open files for a further container")
                .hint("raise `ulimit -Hn`")
        })?;
        Ok((Lines { pidfd, agent, console }, cards))
    }
}

impl Process {
    fn ask(&mut self, order: &Order) -> Result<i32> {
        store_agent::send(&mut self.socket, order)
            .context("reach a container")
            .and_then(|()| self.hear())
    }

    fn hear(&mut self) -> Result<i32> {
        let Answer(answer) = store_agent::receive(&mut self.socket).context("reach a container")?;
        answer.map_err(|why| Error::host(why).during("a container does not work on this host"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = self.child.wait();
    }
}
