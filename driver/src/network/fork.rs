//! A whole network in a step snapshot: every machine at one moment, and all that lies between them.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use store_agent::Command;
use store_core::{Context, Error, Result, files};
use store_machine::{InFlight, Station, Traffic, reseed};
use store_vmimage::{Draft, Forward, Snapshot};

use super::{Network, for_all};
use crate::held;
use crate::logs::Memory;
use crate::node::{Node, State};
use crate::timeline::History;

const NETWORK: &str = "network";
/// For the answer that shows that an agent has read all requests. One that has hung gives none.
const PING_LIMIT: Duration = Duration::from_secs(2);
const REVIVAL_LIMIT: Duration = Duration::from_secs(60);
/// What saving and restoring cost together, on the whole and for each byte of RAM and disk in use.
const FIXED_COST: Duration = Duration::from_millis(400);
const BYTES_PER_SECOND: f64 = 400e6;

#[derive(Serialize, Deserialize)]
struct Saved {
    nodes: Vec<SavedNode>,
    traffic: Traffic,
    forwards: Vec<(Station, Forward)>,
    clock: Duration,
    history: History,
    is_capturing: bool,
    shows_consoles: bool,
    /// The paths of the logs, each of which is in the file `log-N`.
    logs: Vec<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct SavedNode {
    state: State,
    has_disks: bool,
    is_on: bool,
    answers: bool,
    log: Memory,
}

/// A network that has been restored, and is still frozen.
pub(crate) struct Frozen {
    /// The machines that answered when they were saved.
    answering: Vec<Station>,
    elapsed: Duration,
}

impl Network<'_> {
    /// Roughly how long it would take to save it, and to restore that.
    pub(crate) fn cost_of_snapshot(&self) -> Duration {
        let bytes = self.nodes.iter().map(|node| {
            let State { machine, disks, .. } = node.state().clone();
            disks.map_or(0, |disks| disks.footprint(machine.as_deref()))
        });
        FIXED_COST + Duration::from_secs_f64(bytes.sum::<u64>() as f64 / BYTES_PER_SECOND)
    }

    /// No call may be open. The machines run on afterwards, whether or not it succeeds.
    pub(crate) fn save(&self, draft: &Draft<'_>) -> Result<()> {
        let _switching: Vec<_> = self.nodes.iter().map(|node| held(&node.switching)).collect();
        let pings = self.running().filter(|node| !node.state().is_paused);
        let pings: Vec<_> =
            pings.filter_map(|node| Some((node.station, node.machine()?))).collect();
        let pings = pings.iter().filter(|(_, machine)| machine.agent().has_greeted());
        let pings: Vec<_> =
            pings.map(|(at, it)| (*at, it, it.agent().call(Command::Ping))).collect();
        let mut answering = Vec::new();
        for (station, machine, ping) in pings {
            answering.extend(self.is_done(&**machine, &ping, PING_LIMIT)?.then_some(station));
        }
        self.switch.hold(&self.awake());
        self.clock.stop_at(self.clock.now());
        let frozen = for_all(self.running(), |node| self.set_frozen(node, true));
        frozen.and_then(|()| self.write(draft, &answering)).and(self.thaw())
    }

    /// Later images store only what differs from these.
    pub(crate) fn build_on(&self, snapshot: &Snapshot) {
        for node in &self.nodes {
            let state = &mut *node.state();
            state.image = state.disks.as_ref().map(|_| snapshot.image(&image_name(node)));
        }
    }

    /// For a network that has started nothing.
    pub(crate) fn restore(&self, snapshot: &Snapshot) -> Result<Frozen> {
        let Saved { nodes, traffic, forwards, clock, history, logs, .. } = self.read(snapshot)?;
        for (number, path) in logs.iter().enumerate() {
            let path = self.log.folder.join(path);
            files::create_folder(path.parent().unwrap_or(&self.log.folder))?;
            let file = File::options()
                .create(true)
                .append(true)
                .open(&path)
                .path_context("create", &path)?;
            snapshot.extract(&format!("log-{number}"), file)?;
        }
        let answering = (0..).zip(&nodes).filter(|(_, it)| it.answers).map(|(at, _)| at).collect();
        for_all(self.nodes.iter().zip(nodes), |(node, saved)| {
            let image = snapshot.image(&image_name(node));
            node.log.recall(saved.log);
            *node.state() = saved.state;
            if saved.has_disks {
                let disks = Arc::new(
                    self.rig.backends.of(&node.manifest).prepare(&node.manifest, Some(&image))?,
                );
                let machine = saved.is_on.then(|| self.launch(node, disks.clone(), Some(&image)));
                let (machine, state) = (machine.transpose()?, &mut *node.state());
                (state.machine, state.disks) = (machine, Some(disks));
            }
            Ok(())
        })?;
        self.build_on(snapshot);
        self.is_touched.store(true, Ordering::Relaxed);
        self.switch.restore(traffic);
        for (station, forward) in forwards {
            self.forwards.add(&self.nodes[station], &forward, self.log)?;
        }
        self.clock.stop_at(clock);
        let elapsed = history.elapsed;
        self.timeline.go_on_from(History { elapsed: Duration::ZERO, ..history });
        Ok(Frozen { answering, elapsed })
    }

    /// Lets a restored network run, with random numbers of its own.
    pub(crate) fn revive(&self, frozen: Frozen) -> Result<()> {
        let machines: Vec<_> =
            self.nodes.iter().filter_map(|it| Some((it, it.machine()?))).collect();
        let mut calls = Vec::new();
        for (node, machine) in &machines {
            // The request is waiting by the time that the guest runs.
            let agent = machine.agent();
            if !agent.has_greeted() {
                agent.tell(Command::SetEnvironment(node.manifest.environment.clone()));
            }
            match frozen.answering.contains(&node.station) {
                true => calls.push((node, machine, agent.call(reseed()?))),
                false => agent.tell(reseed()?),
            }
        }
        self.thaw()?;
        for (node, machine, call) in calls {
            if !self.is_done(&**machine, &call, REVIVAL_LIMIT)? {
                return Err(Error::failure(format!("{} does not answer", node.name())));
            }
        }
        self.timeline.set_elapsed(frozen.elapsed);
        Ok(())
    }

    fn read(&self, snapshot: &Snapshot) -> Result<Saved> {
        let saved: Saved = snapshot.read(NETWORK)?;
        self.log.shows_consoles.fetch_or(saved.shows_consoles, Ordering::Relaxed);
        saved.is_capturing.then(|| self.capture());
        Ok(saved)
    }

    fn write(&self, draft: &Draft<'_>, answering: &[Station]) -> Result<()> {
        let history = self.timeline.history();
        let traffic = self.switch.save().map_err(|frames| match frames {
            InFlight::To(station) => Error::failure(format!(
                "{} has not read the frames that were sent to it",
                self.nodes[station].name()
            )),
            InFlight::From(station) => Error::failure(format!(
                "the switch has not read the frames that {} has sent",
                self.nodes[station].name()
            )),
        })?;
        for_all(&self.nodes, |node| {
            let State { machine, disks, image, .. } = node.state().clone();
            let name = image_name(node);
            disks.map_or(Ok(()), |it| it.save(machine.as_deref(), draft, &name, image.as_ref()))
        })?;
        let nodes = self.nodes.iter().map(|node| {
            let state = node.state().clone();
            let (has_disks, is_on) = (state.disks.is_some(), state.machine.is_some());
            let (answers, log) = (answering.contains(&node.station), node.log.memory());
            SavedNode { state, has_disks, is_on, answers, log }
        });
        let saved = Saved {
            nodes: nodes.collect(),
            traffic,
            forwards: self.forwards.list(),
            clock: self.clock.now(),
            history,
            is_capturing: self.switch.flush_capture(),
            shows_consoles: self.log.shows_consoles.load(Ordering::Relaxed) && !self.log.verbose,
            logs: self.log.files()?.into_iter().filter(|it| self.has_bytes(it)).collect(),
        };
        for (number, path) in saved.logs.iter().enumerate() {
            let path = self.log.folder.join(path);
            draft.add_file(
                &format!("log-{number}"),
                File::open(&path).path_context("read", &path)?,
            )?;
        }
        draft.add(NETWORK, &saved)
    }

    fn thaw(&self) -> Result<()> {
        let thawed = for_all(self.running(), |node| {
            node.log.watches.ledger().forget_clock();
            // QEMU saves a guest again only if that has run since.
            self.set_frozen(node, false)?;
            let is_paused = node.state().is_paused;
            if is_paused { self.set_frozen(node, true) } else { Ok(()) }
        });
        self.clock.start();
        self.switch.release(&self.awake());
        thawed
    }

    fn set_frozen(&self, node: &Node, frozen: bool) -> Result<()> {
        node.machine().map_or(Ok(()), |machine| machine.set_frozen(frozen))
    }

    fn running(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.nodes.iter().filter(|node| node.machine().is_some())
    }

    /// Those that the script has not paused.
    fn awake(&self) -> Vec<Station> {
        self.running().filter(|node| !node.state().is_paused).map(|node| node.station).collect()
    }

    fn has_bytes(&self, log: &PathBuf) -> bool {
        self.log.folder.join(log).metadata().is_ok_and(|file| file.len() > 0)
    }
}

fn image_name(node: &Node) -> String {
    format!("machine-{}", node.name())
}
