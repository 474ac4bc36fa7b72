//! The guest's first process: it brings the machine up, supervises its jobs, and serves the host.
//!
//! It is linked statically, and does all that it can without starting a program, which is slow
//! under emulation. It knows nothing of the host but the protocol.

mod accounts;
mod boot;
mod children;
mod execute;
mod files;
mod jobs;
mod link;
mod network;
mod system;

use std::collections::{BTreeMap, HashMap};
use std::io::BufReader;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use store_agent::{Command, Event, Request, Setup};

use crate::children::Children;
use crate::link::Link;

/// An error is a sentence for the host to show.
type Result<T> = std::result::Result<T, String>;

trait Context<T> {
    /// "cannot WHAT: cause"
    fn to(self, what: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: std::fmt::Display> Context<T> for std::result::Result<T, E> {
    fn to(self, what: impl std::fmt::Display) -> Result<T> {
        self.map_err(|cause| format!("cannot {what}: {cause}"))
    }
}

struct Agent {
    link: Link,
    children: Children,
    /// For every command and job.
    environment: OnceLock<BTreeMap<String, String>>,
    open: Mutex<HashMap<u32, Arc<Open>>>,
}

/// A request that is being served.
#[derive(Default)]
struct Open {
    cancelled: AtomicBool,
    /// The process group that works on it.
    group: OnceLock<rustix::process::Pid>,
}

fn main() {
    let Err(error) = run();
    // The kernel panics when its first process ends, and the host shows the console.
    eprintln!("agent: {error}");
}

fn run() -> Result<std::convert::Infallible> {
    if std::process::id() != 1 {
        return Err("this is the init of store's guests, and is not to be run by hand".into());
    }
    boot::prepare()?;
    let (link, port) = Link::open()?;
    let (children, environment, open) = Default::default();
    let agent: &'static Agent = Box::leak(Box::new(Agent { link, children, environment, open }));
    thread::spawn(|| agent.children.reap());
    agent.link.send(&Event::Hello);
    let mut port = BufReader::new(port);
    loop {
        let Request { id, command } = store_agent::receive(&mut port).to("hear the host")?;
        let open = Arc::new(Open::default());
        agent.open.lock().unwrap().insert(id, open.clone());
        let serve = move || agent.finish(id, agent.serve(id, command, &open));
        if let Err(error) = thread::Builder::new().spawn(serve).to("start a thread") {
            agent.finish(id, Err(error));
        }
    }
}

impl Agent {
    fn serve(&'static self, id: u32, command: Command, open: &Open) -> Result<i32> {
        match command {
            Command::Execute(line) => return execute::execute(self, id, &line, open),
            Command::Ping => {}
            Command::Refresh { now, entropy } => system::refresh(now, entropy)?,
            Command::EnterRoot => boot::enter_root()?,
            Command::Configure(setup) => self.configure(*setup)?,
            Command::WaitForPort { host, port } => network::wait_for_port(&host, port, open)?,
            Command::Cancel(other) => {
                self.open.lock().unwrap().get(&other).inspect(|other| other.cancel());
            }
        }
        Ok(0)
    }

    fn finish(&self, id: u32, result: Result<i32>) {
        self.open.lock().unwrap().remove(&id);
        self.link.send(&Event::Done { id, result });
    }

    fn configure(&'static self, setup: Setup) -> Result<()> {
        rustix::system::sethostname(setup.host_name.as_bytes()).to("set the host name")?;
        network::configure(&setup.interfaces)?;
        setup.files.iter().try_for_each(files::create)?;
        self.environment.get_or_init(|| setup.environment);
        setup.jobs.into_iter().try_for_each(|job| jobs::start(self, job))
    }

    /// A program to be run in a process group of its own, with the machine's environment.
    fn command(&self, program: &str) -> std::process::Command {
        let mut command = std::process::Command::new(program);
        command.env_clear().envs(self.environment.get().into_iter().flatten());
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command.stdin(std::process::Stdio::null());
        command
    }
}

impl Open {
    fn cancel(&self) {
        self.cancelled.store(true, Ordering::SeqCst);
        if let Some(group) = self.group.get() {
            // It fails only if the group is gone already.
            let _ = rustix::process::kill_process_group(*group, rustix::process::Signal::KILL);
        }
    }

    fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::SeqCst)
    }
}
