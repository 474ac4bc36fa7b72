//! The supervisor of a container. It is another mode of the executable of the *agent*, our program
//! inside each machine of a test. The supervisor runs on the host, lasts across all of the
//! container's boots, and serves the requests in [`store_agent::container`].
//!
//! The supervisor has a user namespace of its own, in which it mounts what the container may see.
//! Each boot gets a nested user namespace. In that nested namespace, the kernel locks the
//! supervisor's mounts, so the container's root user cannot make the store writable. That user also
//! has no power over the supervisor.
//!
//! The supervisor has only one thread, so it can fork safely.

mod cgroup;
mod init;
mod rootfs;
mod veth;

use std::convert::Infallible;
use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::thread::UnshareFlags;
use store_agent::container::{ContainerSpec, MAX_DESCRIPTORS, SupervisorReply, SupervisorRequest};

use self::init::InitProcess;
use crate::{OperationContext, Result, connection};

struct Supervisor {
    /// The agent's own executable, whose path no longer exists after the supervisor has changed its
    /// root.
    program: File,
    spec: Option<ContainerSpec>,
    /// The init process of the current boot.
    running: Option<InitProcess>,
    boot_count: u32,
}

/// Serves the host's requests, and exits when the host's end of the socket closes. That happens
/// however `store` ends, even by SIGKILL.
pub(crate) fn run() -> Result<Infallible> {
    let mut host = connection::inherited_connection()?;
    let program = File::open("/proc/self/exe").context("open the agent")?;
    let mut supervisor = Supervisor { program, spec: None, running: None, boot_count: 0 };
    // In a new session, the supervisor gets no signals from the user's terminal, such as Ctrl-C.
    let _ = rustix::process::setsid();
    let mut outcome = unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWNET)
        .map(|()| (0, Vec::new()));
    loop {
        let (reply, descriptors) = match outcome {
            Ok((status, descriptors)) => (Ok(status), descriptors),
            Err(error) => (Err(error), Vec::new()),
        };
        let sent = store_agent::send(&mut host, &SupervisorReply(reply))
            .and_then(|()| send_descriptors(host.as_fd(), descriptors));
        let Ok(request) = sent.and_then(|()| store_agent::receive(&mut host)) else { break };
        outcome = supervisor.serve(request);
    }
    if let Some(init) = supervisor.running {
        init.kill();
    }
    std::process::exit(0)
}

impl Supervisor {
    /// Carries out a request. Returns the status for the reply, and the descriptors to send after
    /// it.
    fn serve(&mut self, request: SupervisorRequest) -> Result<(i32, Vec<OwnedFd>)> {
        let running = || self.running.as_ref().ok_or("the container is not running");
        match request {
            SupervisorRequest::Mount(spec) => {
                store_sandbox::hide_keyrings().context("hide the keyrings")?;
                rootfs::mount_all(&spec)?;
                veth::prepare()?;
                self.spec = Some(spec);
            }
            SupervisorRequest::Boot { interfaces } => {
                if let Some(init) = self.running.take() {
                    init.kill();
                }
                self.boot_count += 1;
                let spec =
                    self.spec.as_ref().ok_or("the container's file systems are not mounted")?;
                let (init, descriptors) =
                    InitProcess::start(spec, &self.program, self.boot_count, interfaces)?;
                self.running = Some(init);
                return Ok((0, descriptors));
            }
            SupervisorRequest::SetPaused(paused) => running()?.set_paused(paused)?,
            SupervisorRequest::SetLink(up) => veth::set_link(self.boot_count, up)?,
            SupervisorRequest::Kill => {
                let init = self.running.take().ok_or("the container is not running")?;
                return Ok((init.kill(), Vec::new()));
            }
        }
        Ok((0, Vec::new()))
    }
}

fn unshare(flags: UnshareFlags) -> Result<()> {
    // SAFETY: only `CLONE_FILES` is unsafe to unshare, and no caller passes it.
    unsafe { rustix::thread::unshare_unsafe(flags) }.context("create namespaces")
}

/// Passes file descriptors to the host. The kernel sends them only together with at least one byte
/// of data.
fn send_descriptors(host: BorrowedFd<'_>, descriptors: Vec<OwnedFd>) -> std::io::Result<()> {
    if descriptors.is_empty() {
        return Ok(());
    }
    let descriptors = Vec::from_iter(descriptors.iter().map(AsFd::as_fd));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(host, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}
