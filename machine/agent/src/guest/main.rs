//! The agent: a machine's init process, which boots the machine and serves the host's requests. The
//! agent either supervises the machine's *jobs* (its declared background programs) itself, or hands
//! process 1 over to systemd and continues beside it.
//!
//! The agent is linked statically, so it works with any root file system. It avoids starting other
//! programs, because that is slow under emulation.
//!
//! The same program has two more modes, which its first argument selects. As the [`supervisor`], it
//! runs on the host and manages one container. As the [`monitor`], it runs in a virtual machine and
//! implements *watches*, which are breakpoints that a test script sets in the machine's programs.

mod accounts;
mod binaries;
mod boot;
mod children;
mod configure;
mod connection;
mod container;
mod dbus;
mod execute;
mod fanotify;
mod files;
mod held_jobs;
mod instrumentation;
mod job_process;
mod job_starts;
mod jobs;
mod journal;
mod memory;
mod monitor;
mod monitor_client;
mod mounts;
mod netlink;
mod network;
mod power;
mod ready_check;
mod request;
mod service_logs;
mod startup;
mod streams;
mod supervisor;
mod system;
mod timers;
mod track;
mod units;
mod users;
mod volumes;
mod waits;

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::File;
use std::io::BufReader;
use std::sync::{Arc, Mutex};
use std::thread;

use store_agent::container::SUPERVISOR_MODE;
use store_agent::{AgentCommand, AgentRequest, BESIDE_SYSTEMD_MODE, CommandEnvironment, Event};

use crate::children::ChildProcesses;
use crate::connection::HostConnection;
use crate::instrumentation::InstrumentationCollector;
use crate::job_starts::JobStarts;
use crate::jobs::Jobs;
use crate::monitor_client::MonitorClient;
use crate::request::ActiveRequest;
use crate::timers::Timers;
use crate::track::Tracker;
use crate::units::Units;

/// The agent's errors are plain messages, because the host only shows them to the user.
type Result<T> = std::result::Result<T, String>;

/// Turns an error into a message that names the operation which failed.
trait OperationContext<T> {
    /// The message is "cannot OPERATION: CAUSE".
    fn context(self, operation: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: std::fmt::Display> OperationContext<T> for std::result::Result<T, E> {
    fn context(self, operation: impl std::fmt::Display) -> Result<T> {
        self.map_err(|cause| format!("cannot {operation}: {cause}"))
    }
}

/// The state that all of the agent's threads share. It lives as long as the process.
struct Agent {
    host: HostConnection,
    children: ChildProcesses,
    jobs: Jobs,
    job_starts: JobStarts,
    units: Units,
    timers: Timers,
    instrumentation: InstrumentationCollector,
    tracker: Tracker,
    monitor: MonitorClient,
    environment: Mutex<CommandEnvironment>,
    /// The requests that are being served, by their IDs.
    requests: Mutex<HashMap<u32, Arc<ActiveRequest>>>,
}

fn main() {
    let Err(error) = run();
    // The kernel panics when process 1 exits. The host then shows the console, with this message.
    eprintln!("agent: {error}");
    std::process::exit(1);
}

/// Selects the mode from the arguments, and runs until an error occurs.
fn run() -> Result<Infallible> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let is_init = std::process::id() == 1;
    let (port, greeting) = match &arguments[..] {
        [mode] if mode == SUPERVISOR_MODE => return supervisor::run(),
        [mode] if mode == monitor::MONITOR_MODE => return monitor::run(),
        _ if is_init && system::is_container() => {
            (connection::inherited_connection()?, Event::Hello)
        }
        _ if is_init => (boot::prepare().and_then(|()| connection::find_port())?, Event::Hello),
        // A system that was booted from a disk starts the agent as a systemd service.
        [mode] if mode == BESIDE_SYSTEMD_MODE => (connection::find_port()?, Event::Hello),
        // The previous agent process has executed systemd. This process has to answer the
        // `StartSystemd` request, whose ID is `id`.
        [mode, id] if mode == BESIDE_SYSTEMD_MODE => {
            let id = id.parse().context("read the request's number")?;
            (connection::inherited_connection()?, Event::Done { id, result: Ok(0) })
        }
        _ => return Err("this is the init of store's guests; do not run it by hand".into()),
    };
    let agent: &'static Agent = Box::leak(Box::new(Agent {
        host: HostConnection::new(&port)?,
        children: ChildProcesses::default(),
        jobs: Jobs::default(),
        job_starts: JobStarts::default(),
        units: Units::default(),
        timers: Timers::default(),
        instrumentation: InstrumentationCollector::default(),
        tracker: Tracker::default(),
        monitor: MonitorClient::default(),
        environment: Mutex::default(),
        requests: Mutex::default(),
    }));
    thread::spawn(|| agent.children.reap());
    if !is_init {
        journal::listen(agent)?;
        service_logs::follow(agent);
        // As process 1, this thread could become systemd, which would keep the priority.
        system::set_urgent(true);
    }
    if !system::is_container() {
        memory::start_watchdog();
    }
    agent.host.send(&greeting);
    agent.listen(&port)
}

impl Agent {
    /// Reads requests from the host, and serves most of them on a thread of their own.
    fn listen(&'static self, port: &File) -> Result<Infallible> {
        let mut requests = BufReader::new(port);
        loop {
            let AgentRequest { id, command } =
                store_agent::receive(&mut requests).context("read a request from the host")?;
            let request = Arc::new(ActiveRequest::default());
            self.requests.lock().unwrap().insert(id, request.clone());
            // These requests are served before the next request is read, because the next request
            // may depend on them. After `StartSystemd`, the next request belongs to the new agent.
            if matches!(
                command,
                AgentCommand::Ping
                    | AgentCommand::SetEnvironment(_)
                    | AgentCommand::SetRemoteProgress(..)
                    | AgentCommand::Cancel(_)
                    | AgentCommand::Reseed(_)
                    | AgentCommand::SkipTime { .. }
                    | AgentCommand::StartSystemd { .. }
            ) {
                self.finish_request(id, self.serve(id, command, &request));
                continue;
            }
            let serve = move || self.finish_request(id, self.serve(id, command, &request));
            if let Err(error) = thread::Builder::new().spawn(serve).context("start a thread") {
                self.finish_request(id, Err(error));
            }
        }
    }

    /// Carries out one request, and returns the status for its [`Event::Done`].
    fn serve(
        &'static self,
        id: u32,
        command: AgentCommand,
        request: &ActiveRequest,
    ) -> Result<i32> {
        match command {
            AgentCommand::Execute { line, input } => {
                return execute::execute(self, id, &line, input, request);
            }
            AgentCommand::FinishBoot => return startup::finish(self, request),
            AgentCommand::WaitForOtherServices => {
                return held_jobs::wait_for_other_services(self, request);
            }
            AgentCommand::Track(tracking) => return self.tracker.serve(self, id, tracking),
            AgentCommand::Monitor(command) => return self.monitor.forward(self, id, command),
            AgentCommand::Job(name, action) => {
                return self.job_starts.control(self, &name, action, request);
            }
            AgentCommand::Ping => {}
            AgentCommand::WaitUntilIdle(timeout) => system::wait_until_idle(timeout),
            AgentCommand::Reseed(entropy) => system::reseed(entropy)?,
            AgentCommand::SkipTime { from, to } => self.timers.skip(from, to)?,
            AgentCommand::SetClock(now) => system::set_clock(now)?,
            AgentCommand::EnterRoot { shows_layers, keeps_run } => {
                if system::is_container() {
                    container::enter_root(shows_layers, keeps_run)?;
                } else {
                    boot::enter_root(shows_layers, keeps_run)?;
                }
                service_logs::follow(self);
            }
            AgentCommand::AddNeighbours(neighbours) => network::add_neighbours(&neighbours)?,
            AgentCommand::SetEnvironment(environment) => {
                let is_image = environment.image.is_some();
                *self.environment.lock().unwrap() = environment;
                if is_image && system::has_systemd() {
                    journal::follow_with_journalctl(self)?;
                }
            }
            AgentCommand::Configure { setup, first } => configure::apply(self, *setup, first)?,
            AgentCommand::StartSystemd { only } => match startup::start_systemd(self, id, only)? {},
            AgentCommand::FinishEarlyBoot(services) => {
                startup::finish_early(self, &services, request)?;
            }
            AgentCommand::StartServices { changed, reload } => {
                startup::start_services(&changed, reload)?;
            }
            AgentCommand::HoldJobs(units) => held_jobs::hold(&units)?,
            AgentCommand::InstallJobs { unit_files, are_held } => {
                held_jobs::install(&unit_files, are_held)?;
            }
            AgentCommand::StartJobs(jobs) => self.job_starts.add_all(self, jobs)?,
            AgentCommand::SetRemoteProgress(job, progress) => {
                self.job_starts.set_remote_progress(job, progress);
            }
            AgentCommand::Connect { hosts, port } => {
                streams::connect(self, id, &hosts, port, request)?;
            }
            AgentCommand::Read(from) => streams::read(self, id, &*self.find_request(from)?)?,
            AgentCommand::Write { to, bytes } => self.find_request(to)?.write(&bytes)?,
            AgentCommand::Resize(other, window) => {
                streams::resize(&*self.find_request(other)?, window)?;
            }
            AgentCommand::Wait(condition) => waits::wait(self, id, &condition, request)?,
            AgentCommand::StartInstrumentation(programs) => {
                self.instrumentation.start(self, programs)?;
            }
            AgentCommand::DumpCoverage => self.instrumentation.dump_coverage(self, false),
            AgentCommand::Locate(name) => binaries::locate(self, id, &name)?,
            AgentCommand::Fetch(path) => binaries::fetch(self, id, &path, request)?,
            AgentCommand::PowerOff => power::power_off(self)?,
            AgentCommand::Cancel(other) => {
                if let Ok(other) = self.find_request(other) {
                    other.cancel();
                }
            }
        }
        Ok(0)
    }

    fn find_request(&self, id: u32) -> Result<Arc<ActiveRequest>> {
        self.requests.lock().unwrap().get(&id).cloned().ok_or_else(|| request::ENDED.into())
    }

    fn finish_request(&self, id: u32, result: Result<i32>) {
        if let Some(request) = self.requests.lock().unwrap().remove(&id) {
            request.close();
        }
        self.host.send(&Event::Done { id, result });
    }

    /// Prepares to run a program with the machine's environment variables and no input.
    fn command(&self, program: &str) -> std::process::Command {
        let mut command = std::process::Command::new(program);
        command.env_clear().envs(&self.environment.lock().unwrap().variables);
        command.stdin(std::process::Stdio::null());
        command
    }
}
