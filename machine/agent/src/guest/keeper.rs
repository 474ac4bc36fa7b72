//! The keeper of a container: the host's side of it, which lasts through all its boots.
//!
//! It has a user namespace, in which it mounts what the container may see. Each boot gets a further
//! one within that. The kernel then locks those mounts, so the container's root cannot make the store
//! writable, and has no power over the keeper. It has one thread, so it can fork freely.

mod cards;
mod cgroup;
mod first;
mod stage;

use std::convert::Infallible;
use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::thread::UnshareFlags;
use store_agent::container::{Answer, MOST_DESCRIPTORS, Order, Plan};

use self::first::First;
use crate::{Context, Result, link};

struct Keeper {
    /// This program, which the new root no longer has.
    program: File,
    plan: Option<Plan>,
    running: Option<First>,
    boots: u32,
}

/// Ends when the host's end of the socket closes, as it does however `store` dies.
pub(crate) fn run() -> Result<Infallible> {
    let mut host = link::inherited_port()?;
    let program = File::open("/proc/self/exe").to("open the agent")?;
    let mut keeper = Keeper { program, plan: None, running: None, boots: 0 };
    // Out of the terminal's reach.
    let _ = rustix::process::setsid();
    let mut outcome = unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWNET)
        .map(|()| (0, Vec::new()));
    loop {
        let (answer, descriptors) = match outcome {
            Ok((status, descriptors)) => (Ok(status), descriptors),
            Err(why) => (Err(why), Vec::new()),
        };
        let sent = store_agent::send(&mut host, &Answer(answer))
            .and_then(|()| hand_over(host.as_fd(), descriptors));
        let Ok(order) = sent.and_then(|()| store_agent::receive(&mut host)) else { break };
        outcome = keeper.obey(order);
    }
    keeper.running.map(First::end);
    std::process::exit(0)
}

impl Keeper {
    fn obey(&mut self, order: Order) -> Result<(i32, Vec<OwnedFd>)> {
        let running = || self.running.as_ref().ok_or("it is off");
        match order {
            Order::Assemble(plan) => {
                store_sandbox::hide_keyrings().to("hide the keyrings")?;
                stage::assemble(&plan).and_then(|()| cards::prepare())?;
                self.plan = Some(plan);
            }
            Order::Boot { cards } => {
                self.running.take().map(First::end);
                self.boots += 1;
                let plan = self.plan.as_ref().ok_or("it has not been assembled")?;
                let (first, descriptors) = First::start(plan, &self.program, self.boots, cards)?;
                self.running = Some(first);
                return Ok((0, descriptors));
            }
            Order::Pause(paused) => running()?.set_paused(paused)?,
            Order::Link(up) => cards::set_link(self.boots, up)?,
            Order::End => return Ok((self.running.take().ok_or("it is off")?.end(), Vec::new())),
        }
        Ok((0, Vec::new()))
    }
}

fn unshare(flags: UnshareFlags) -> Result<()> {
    // SAFETY: the table of descriptors is not among them.
    unsafe { rustix::thread::unshare_unsafe(flags) }.to("create namespaces")
}

fn hand_over(host: BorrowedFd<'_>, descriptors: Vec<OwnedFd>) -> std::io::Result<()> {
    if descriptors.is_empty() {
        return Ok(());
    }
    let descriptors = Vec::from_iter(descriptors.iter().map(AsFd::as_fd));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(host, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}
