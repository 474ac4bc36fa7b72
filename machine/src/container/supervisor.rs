//! Starts a container's supervisor process, and sends requests to it. The supervisor owns the
//! container's mounts and starts each of its boots. [`store_agent::container`] has the protocol.

use std::fs::File;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use store_agent::container::{
    MAX_DESCRIPTORS, SUPERVISOR_MODE, SupervisorReply, SupervisorRequest,
};
use store_core::{Context, Error, Result};

use super::host::UserMapping;
use crate::sandbox_error;

/// A handle on a supervisor. Dropping the last clone ends the container and frees its disk.
#[derive(Clone)]
pub(crate) struct SupervisorClient(Arc<Mutex<SupervisorProcess>>);

struct SupervisorProcess {
    child: Child,
    socket: UnixStream,
}

/// The host's descriptors for one boot of a container.
pub(super) struct ContainerHandles {
    /// Becomes readable when the container's init process has ended.
    pub pidfd: OwnedFd,
    /// The socket to the agent, which is our program inside the container.
    pub agent: OwnedFd,
    /// The host's end of the console's pseudo-terminal.
    pub console: OwnedFd,
}

impl SupervisorClient {
    /// Runs `program`, the executable of our agent, in its supervisor mode, and maps its user IDs.
    pub(super) fn start(program: &File, users: &UserMapping) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair().context("create a socket")?;
        let mut command = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
        command.arg0("store-agent").arg(SUPERVISOR_MODE).env_clear().stdin(OwnedFd::from(theirs));
        let child = command.stdout(Stdio::null()).spawn().context("start a container")?;
        // This closes the host's copy of the supervisor's end, so that a read fails if the
        // supervisor exits.
        drop(command);
        let mut process = SupervisorProcess { child, socket };
        // If user namespaces do not work on this host, `store_sandbox::check` fails too. Its error
        // is preferred, because it has a hint for the user.
        let explain = |error| store_sandbox::check().err().map_or(error, sandbox_error);
        process.read_reply().and_then(|_| users.map(process.child.id())).map_err(explain)?;
        Ok(Self(Arc::new(Mutex::new(process))))
    }

    /// Sends a request, and returns the status in its reply.
    pub(super) fn request(&self, request: &SupervisorRequest) -> Result<i32> {
        self.0.lock().request(request)
    }

    /// Boots the container. Also returns a packet socket for each network interface.
    pub(super) fn boot(&self, interface_count: usize) -> Result<(ContainerHandles, Vec<OwnedFd>)> {
        let mut process = self.0.lock();
        process.request(&SupervisorRequest::Boot { interfaces: interface_count })?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut byte = [0];
        let data = &mut [IoSliceMut::new(&mut byte)];
        rustix::io::retry_on_intr(|| {
            rustix::net::recvmsg(&process.socket, data, &mut control, RecvFlags::CMSG_CLOEXEC)
        })
        .context("reach a container")?;
        let mut descriptors = match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
            _ => Vec::new(),
        };
        let sockets = descriptors.split_off(descriptors.len().saturating_sub(interface_count));
        // The kernel silently drops the descriptors that exceed this process's limit.
        let [pidfd, agent, console] = descriptors.try_into().map_err(|_| {
            Error::host("there are too many open files for another container")
                .hint("raise `ulimit -Hn`")
        })?;
        Ok((ContainerHandles { pidfd, agent, console }, sockets))
    }
}

impl SupervisorProcess {
    fn request(&mut self, request: &SupervisorRequest) -> Result<i32> {
        store_agent::send(&mut self.socket, request).context("reach a container")?;
        self.read_reply()
    }

    fn read_reply(&mut self) -> Result<i32> {
        let SupervisorReply(reply) =
            store_agent::receive(&mut self.socket).context("reach a container")?;
        reply.map_err(|message| {
            Error::host(message).during("a container does not work on this host")
        })
    }
}

impl Drop for SupervisorProcess {
    fn drop(&mut self) {
        // The supervisor exits when its socket closes.
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = self.child.wait();
    }
}
