//! The machines of one branch of a test, and the virtual switch that connects them.
//!
//! A test's scenarios (*cases*) run in *branches*, several at a time. Each branch has its own
//! Python process and its own [`TestNetwork`]. A *node* is a machine's place in the network, and
//! lasts through all of that machine's boots. The *agent* is our program inside each machine, which
//! carries out the host's requests.
//!
//! This module only holds a network's parts together. Its submodules each do one thing with them:
//!
//! | Module | Purpose |
//! |---|---|
//! | [`watchdog`] | Waits, and ends all waits when a machine crashes or the time is up |
//! | [`agent`] | Sends requests to a machine's agent |
//! | [`power`], `boot` | Start and stop a machine |
//! | [`jobs`] | Lets a background program wait for one on another machine |
//! | [`snapshot`] | Saves and restores the whole network |
//! | [`measurements`] | Fetches coverage counters and the hits of the script's breakpoints from a machine |
//! | [`reporting`], [`diagnosis`] | Say what has happened, and why a test may have failed |

pub(crate) mod agent;
mod boot;
pub(crate) mod diagnosis;
pub(crate) mod jobs;
pub(crate) mod measurements;
pub(crate) mod power;
pub(crate) mod reporting;
pub(crate) mod snapshot;
pub(crate) mod watchdog;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::thread;

use store_core::Result;
use store_machine::{Disks, LaunchOptions, Machine, Switch};
use store_vmimage::MachineImage;

use self::agent::NodeAgent;
use self::watchdog::NetworkWatchdog;
use crate::capacity::BranchPermit;
use crate::change_signal::ChangeSignal;
use crate::clock::NetworkClock;
use crate::context::TestContext;
use crate::logs::{BranchLog, MachineLog, MergedLog};
use crate::node::NetworkNode;
use crate::port_forwarding::PortForwards;
use crate::report::CAPTURES_DIRECTORY;
use crate::timeline::Timeline;

/// The machines of one branch, and what they share.
pub(crate) struct TestNetwork<'a> {
    pub context: &'a TestContext<'a>,
    pub log: &'a BranchLog,
    pub watchdog: NetworkWatchdog<'a>,
    /// The index of a node is its `MachineId`.
    pub nodes: Vec<Arc<NetworkNode>>,
    pub switch: Switch,
    pub port_forwards: PortForwards,
    pub timeline: Arc<Timeline<'a>>,
    /// Whether the script may have changed a machine, such as by running a command. It is `false`
    /// while the script has only started machines and waited for them.
    pub has_run_commands: AtomicBool,
    /// Whether another copy of this network is going to be started. If so, the process for each machine of
    /// that copy is started ahead of need.
    pub expects_forks: bool,
    /// The name that a client of the command `store forks` has given to this copy of the network.
    pub fork_name: OnceLock<String>,
    clock: Arc<NetworkClock>,
}

impl<'a> TestNetwork<'a> {
    /// Creates the network with all machines off. The memory that they use is reported to `permit`.
    pub(crate) fn new(
        context: &'a TestContext<'a>,
        log: &'a BranchLog,
        permit: Option<&'a BranchPermit>,
    ) -> Result<Self> {
        let switch = Switch::default();
        let clock = Arc::new(NetworkClock::from_host());
        let changes = ChangeSignal::default();
        switch.on_new_packet({
            let changes = changes.clone();
            move || changes.notify()
        });
        let merged_log = Arc::new(MergedLog::new(log, clock.clone())?);
        let mut nodes = Vec::new();
        for (machine_id, manifest) in context.manifests.iter().enumerate() {
            for interface in &manifest.setup.interfaces {
                for address in interface.ip_addresses() {
                    switch.assign(address, machine_id);
                }
            }
            let machine_log =
                MachineLog::new(log, &manifest.name, &manifest.jobs, &merged_log, &changes)?;
            nodes.push(Arc::new(NetworkNode::new(machine_id, manifest.clone(), machine_log)));
        }
        let timeline = Arc::new(Timeline::new(log, merged_log));
        Ok(Self {
            context,
            log,
            watchdog: NetworkWatchdog::new(
                context,
                log,
                nodes.clone(),
                timeline.clone(),
                changes,
                permit,
            ),
            nodes,
            switch,
            port_forwards: PortForwards::default(),
            timeline,
            has_run_commands: AtomicBool::new(false),
            expects_forks: false,
            fork_name: OnceLock::new(),
            clock,
        })
    }

    pub(crate) fn node(&self, name: &str) -> Option<&Arc<NetworkNode>> {
        self.nodes.iter().find(|node| node.name() == name)
    }

    /// Returns a client for the agent of one of the network's machines.
    pub(crate) fn agent(&'a self, node: &'a NetworkNode) -> NodeAgent<'a> {
        NodeAgent::new(self, node)
    }

    /// From now on, records the traffic of each VLAN in a pcap file among the logs.
    pub(crate) fn start_capture(&self) {
        self.switch.capture(&self.log.directory.join(CAPTURES_DIRECTORY));
    }

    /// Empties the log files and the pcap files. Logging and capturing go on.
    pub(crate) fn clear_logs(&self) -> Result<()> {
        let was_capturing = self.switch.flush_capture();
        self.switch.finish_capture()?;
        self.log.clear()?;
        if was_capturing {
            self.start_capture();
        }
        Ok(())
    }

    /// Kills all machines, and completes the pcap files.
    pub(crate) fn stop(&self) -> Result<()> {
        self.watchdog.measure_memory();
        thread::scope(|scope| {
            for node in &self.nodes {
                scope.spawn(|| node.kill());
            }
        });
        self.switch.finish_capture()
    }

    /// Has the back end switch a machine on. With an `image`, the machine is restored from that
    /// image, and stays paused.
    fn launch(
        &self,
        node: &NetworkNode,
        disks: Arc<Disks>,
        image: Option<&MachineImage>,
    ) -> Result<Arc<dyn Machine>> {
        let launch = LaunchOptions {
            manifest: &node.manifest,
            disks,
            from: image,
            disk: node.state().boot_disk,
            switch: &self.switch,
            machine_id: node.machine_id,
            observer: node.log.clone(),
        };
        let backend = self.context.backends.for_machine(&node.manifest);
        let machine = backend.launch(launch)?;
        if self.expects_forks {
            backend.start_spare(&node.manifest);
        }
        Ok(Arc::from(machine))
    }
}

/// Does `work` for each item on a thread of its own, and waits for all threads. If several fail,
/// the error is that of the earliest item.
pub(crate) fn run_in_parallel<T: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        let mut result = Ok(());
        for thread in threads {
            result = result.and(thread.join().expect("the work does not panic"));
        }
        result
    })
}
