//! Brings a machine up in layers, from the latest that the store has a snapshot of.
//!
//! A cold boot makes the same requests in the same order, so that both give the same machine.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use store_agent::Command;
use store_core::{Error, Result, Store};
use store_machine::{Disks, Launch, Machine, reseed};
use store_vmimage::{Draft, EarlyBoot, Hardware, Image, Key, Snapshot, Stages};

use super::{Network, Outcome, Patience, SWITCH_LIMIT, TICK};
use crate::held;
use crate::logs::Heard;
use crate::node::Node;

/// The names of a boot snapshot's image, of what the machine had said, and of when it was taken.
const IMAGE: &str = "machine";
const HEARD: &str = "heard";
const TIME: &str = "time";
/// For a restored machine's first answer, and for another's boot that would save this one's.
const PATIENCE: Duration = Duration::from_secs(60);
/// Notes the system keys of machines whose boot cannot be split.
const UNSPLIT: &str = "unsplit-boot";

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Layer {
    /// The agent runs, and has mounted nothing.
    Kernel,
    /// systemd's early boot is over.
    System,
    /// All is in place, and systemd has booted. The agent's own jobs come after it.
    Ready,
}

struct Boot<'a> {
    network: &'a Network<'a>,
    store: &'a Store,
    node: &'a Arc<Node>,
    limit: Duration,
    patience: Patience<'a>,
    /// The layers that this boot has.
    keys: Vec<(Layer, Key)>,
    /// Held for the layers that it is to save, so that other machines wait for those.
    locks: Vec<(Layer, File)>,
    /// It begins with empty disks.
    is_fresh: bool,
}

/// Says how it has started, for the report.
pub(super) fn run(network: &Network<'_>, node: &Arc<Node>) -> Result<String> {
    // Just short of the test's own limit, so that the message names the machine.
    let left = held(&network.fate).limit.unwrap_or(Duration::MAX);
    let limit = SWITCH_LIMIT.min(left.saturating_sub(network.rig.elapsed() + 2 * TICK));
    let (store, patience) = (network.rig.job.store, Patience::of(limit));
    let (is_fresh, (keys, locks)) = (node.state().disks.is_none(), Default::default());
    let mut boot = Boot { network, store, node, limit, patience, keys, locks, is_fresh };
    for forward in node.manifest.forwards.iter().filter(|_| is_fresh) {
        network.forwards.add(node, forward, network.log)?;
    }
    let has_own_system = node.state().disk.is_some();
    let result = match has_own_system {
        true => boot.start_disk(),
        false if node.manifest.is_container() => boot.start_container(),
        false => boot.start(true),
    };
    network.switch.admit(node.station);
    node.log.end_boot();
    result
}

impl Layer {
    fn name(self) -> &'static str {
        ["kernel", "system", "ready"][self as usize]
    }
}

impl Boot<'_> {
    fn start_disk(&self) -> Result<String> {
        self.node.log.begin_boot();
        let (machine, disks) = self.launch(None)?;
        // Such a system may never start an agent, so only a command waits for one.
        machine.agent().tell(Command::SetEnvironment(self.node.manifest.environment.clone()));
        self.install(machine, disks);
        Ok("from its disk".into())
    }

    fn start_container(&mut self) -> Result<String> {
        let Self { network, node, .. } = *self;
        let (stages, first) = (Stages::new(&node.manifest, None), !node.state().is_configured);
        node.log.begin_boot();
        self.launch(None).map(|(machine, disks)| self.install(machine, disks))?;
        self.ask(Command::EnterRoot { shows_layers: node.manifest.tracked })?;
        self.boot_late(None, &stages, first)?;
        self.ask(Command::Introduce(network.neighbours(&node.manifest)))?;
        self.finish(stages).map(|()| "as a container".into())
    }

    fn start(&mut self, may_split: bool) -> Result<String> {
        let Self { network, node, .. } = *self;
        let (manifest, first) = (&node.manifest, !node.state().is_configured);
        let early_boot = manifest.early_boot.as_ref().filter(|_| may_split && self.is_fresh);
        let stages = Stages::new(manifest, early_boot);
        self.keys = self.keys(early_boot, &stages)?;
        let is_unsplit = |key: Key| self.store.notes(UNSPLIT).read(key.path().to_string());
        if self.key(Layer::System).and_then(is_unsplit) == Some(true) {
            return self.start(false);
        }
        network.switch.seclude(node.station);
        let reached = self.resume()?;
        if reached.is_none() {
            node.log.begin_boot();
            self.launch(None).map(|(machine, disks)| self.install(machine, disks))?;
            self.ask(Command::Ping)?;
            self.save(Layer::Kernel);
            self.ask(reseed()?)?;
        }
        if reached < Some(Layer::System) {
            self.ask(Command::SetClock(network.clock.now()))?;
            self.ask(Command::EnterRoot { shows_layers: manifest.tracked })?;
            if let Some(early_boot) = early_boot
                && !self.boot_early(early_boot, &stages)?
            {
                node.crash();
                node.state().disks = None;
                self.locks.clear();
                return self.start(false);
            }
        }
        if reached < Some(Layer::Ready) {
            self.boot_late(early_boot, &stages, first)?;
        }
        network.switch.admit(node.station);
        self.finish(stages)?;
        Ok(reached.map_or("cold".into(), |layer| format!("from the {} snapshot", layer.name())))
    }

    fn finish(&self, stages: Stages) -> Result<()> {
        let Self { network, node, .. } = *self;
        node.state().is_configured = true;
        if let Some(measures) = &network.rig.measures {
            self.ask(Command::Observe(measures.probes[node.station].clone()))?;
            node.log.expect_harvest();
        }
        if !stages.jobs.is_empty() {
            self.ask(Command::StartJobs(stages.jobs))?;
        }
        Ok(())
    }

    /// Says whether systemd has kept to the early units.
    fn boot_early(&mut self, early_boot: &EarlyBoot, stages: &Stages) -> Result<bool> {
        self.ask(Command::Configure { setup: Box::new(stages.early.clone()), first: true })?;
        self.ask(Command::StartSystemd { only: Some(early_boot.units.clone()) })?;
        match self.request(Command::FinishEarlyBoot(early_boot.services.clone()))? {
            Ok(_) => self.save(Layer::System),
            Err(why) => {
                let name = self.node.name();
                self.network.log.show(&format!("{name}: {why}, so it boots again, in one piece"));
                let subject = self.key(Layer::System).map(|key| key.path().to_string());
                self.store.notes(UNSPLIT).write(subject.unwrap_or_default(), &true);
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn boot_late(&mut self, early: Option<&EarlyBoot>, stages: &Stages, first: bool) -> Result<()> {
        let manifest = &self.node.manifest;
        let environment = || Command::SetEnvironment(manifest.environment.clone());
        self.ask(environment())?;
        self.ask(Command::Configure { setup: Box::new(stages.late.clone()), first })?;
        if let Some(EarlyBoot { needs_reload, .. }) = early {
            self.ask(Command::StartServices {
                changed: stages.late_units(),
                reload: *needs_reload,
            })?;
        } else if manifest.systemd {
            self.ask(Command::StartSystemd { only: None })?;
            self.ask(environment())?;
        }
        // A unit that has failed by bad luck must not fail in every later run. Whatever else goes
        // wrong from here on is for the script's own waits to tell: it may be what is tested.
        let finish =
            || self.network.request(self.node, Command::FinishBoot, self.patience, |_| Ok(()));
        if (!manifest.systemd || matches!(finish()?, Outcome::Done(0))) && self.is_fresh {
            self.save(Layer::Ready);
        }
        Ok(())
    }

    fn keys(&self, early_boot: Option<&EarlyBoot>, stages: &Stages) -> Result<Vec<(Layer, Key)>> {
        let (store, manifest) = (self.store, &*self.node.manifest);
        // A card is the same whichever VLAN it leads to.
        let vlans = vec![0; manifest.hardware.vlans.len()];
        let hardware = Hardware { vlans, ..manifest.hardware.clone() };
        let kernel = self.network.rig.host.with(&(hardware, &manifest.boot_image));
        let mut keys = vec![(Layer::Kernel, kernel)];
        if self.is_fresh {
            let root = (&manifest.root, manifest.tracked);
            let mut key = kernel.with_contents(store, &[manifest.root.clone()].into(), &root)?;
            if let Some(EarlyBoot { units, services, .. }) = early_boot {
                key =
                    key.with_contents(store, &manifest.objects, &(units, services, &stages.early))?;
                keys.push((Layer::System, key));
            }
            let late = (manifest.systemd, &manifest.environment, &stages.late);
            keys.push((Layer::Ready, key.with_contents(store, &manifest.objects, &late)?));
        }
        Ok(keys)
    }

    fn key(&self, layer: Layer) -> Option<Key> {
        self.keys.iter().find(|(known, _)| *known == layer).map(|(_, key)| *key)
    }

    /// Restores the latest layer that can be.
    fn resume(&mut self) -> Result<Option<Layer>> {
        let (name, is_cold) = (self.node.name(), self.network.rig.settings.cold);
        for (layer, key) in self.keys.clone().into_iter().rev() {
            let find = || if is_cold { Ok(None) } else { self.network.rig.find_snapshot(&key) };
            let mut found = find()?;
            if found.is_none() && layer != Layer::Ready && self.is_fresh {
                let lock = self.lock(&key, if is_cold { Duration::ZERO } else { PATIENCE })?;
                found = find()?;
                self.locks.extend(lock.filter(|_| found.is_none()).map(|lock| (layer, lock)));
            }
            let Some(snapshot) = found else { continue };
            let layer_name = layer.name();
            let Err(error) = self.restore(&snapshot) else {
                self.network.log.show(&match self.is_fresh {
                    true => format!("{name}: restored from the {layer_name} snapshot"),
                    false => format!("{name}: boots again, with its disks as they were"),
                });
                return Ok(Some(layer));
            };
            self.network.check()?;
            let why = error.message;
            self.network.log.show(&format!("{name}: the {layer_name} snapshot is dropped: {why}"));
            Snapshot::forget(self.store, &key)?;
            self.locks.extend(self.lock(&key, Duration::ZERO)?.map(|lock| (layer, lock)));
        }
        Ok(None)
    }

    fn lock(&self, key: &Key, patience: Duration) -> Result<Option<File>> {
        let name = key.path().to_basename();
        self.network.poll(Patience::of(patience), || self.store.try_lock(&name))
    }

    fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        let (heard, image) = (snapshot.read::<Vec<Heard>>(HEARD)?, snapshot.image(IMAGE));
        self.node.log.begin_boot();
        let (machine, disks) = self.launch(Some(&image))?;
        self.node.log.hear_again(&heard);
        machine.agent().tell(reseed()?);
        self.thaw(&*machine, snapshot.read(TIME)?)?;
        self.install(machine, disks);
        if self.is_fresh {
            self.node.state().image = Some(image);
        }
        Ok(())
    }

    /// Its clock has stood still since `from`.
    fn thaw(&self, machine: &dyn Machine, from: Duration) -> Result<()> {
        let call = machine.agent().call(Command::SkipTime { from, to: self.network.clock.now() });
        machine.set_frozen(false)?;
        let is_done = self.network.is_done(machine, &call, PATIENCE)?;
        is_done.then_some(()).ok_or_else(|| Error::failure("the machine does not answer"))
    }

    fn launch(&self, from: Option<&Image>) -> Result<(Arc<dyn Machine>, Arc<Disks>)> {
        let manifest = &self.node.manifest;
        let backend = self.network.rig.backends.of(manifest);
        let known = self.node.state().disks.clone();
        let disks = known.map_or_else(|| backend.prepare(manifest, from).map(Arc::new), Ok)?;
        Ok((self.network.launch(self.node, disks.clone(), from)?, disks))
    }

    fn install(&self, machine: Arc<dyn Machine>, disks: Arc<Disks>) {
        let state = &mut *self.node.state();
        (state.machine, state.disks, state.halt) = (Some(machine), Some(disks), None);
        (state.is_paused, state.is_stopping, state.wants_start) = (false, false, false);
    }

    /// The test goes on without the snapshot if that cannot be made.
    fn save(&mut self, layer: Layer) {
        let lock = self.locks.extract_if(.., |(held, _)| *held == layer).next();
        let key = self.key(layer).filter(|_| lock.is_some() || layer == Layer::Ready);
        if let Some(Err(error)) = key.map(|key| self.try_to_save(layer, &key)) {
            let (name, layer, why) = (self.node.name(), layer.name(), error.message);
            self.network.log.show(&format!("{name}: no {layer} snapshot is kept: {why}"));
        }
    }

    fn try_to_save(&self, layer: Layer, key: &Key) -> Result<()> {
        let state = self.node.state().clone();
        let (Some(machine), Some(disks)) = (state.machine, state.disks) else { return Ok(()) };
        let draft = Draft::new(self.store)?;
        machine.set_frozen(true)?;
        let time = self.network.clock.now();
        let write = || {
            if layer == Layer::Ready && !self.network.switch.admit(self.node.station) {
                return Err(Error::failure("it has used the network while it booted"));
            }
            disks.save(Some(&*machine), &draft, IMAGE, state.image.as_ref())?;
            let heard = self.node.log.heard();
            draft.add(HEARD, &heard.ok_or_else(|| Error::failure("it has logged too much"))?)
        };
        write().and(self.thaw(&*machine, time))?;
        draft.add(TIME, &time)?;
        let snapshot = self.network.rig.keep_snapshot(draft, layer.name(), Some(key))?;
        self.node.state().image = Some(snapshot.image(IMAGE));
        Ok(())
    }

    fn ask(&self, command: Command) -> Result<i32> {
        self.request(command)?.map_err(|problem| self.failure(&problem))
    }

    /// The inner error is the agent's refusal.
    fn request(&self, command: Command) -> Result<Result<i32, String>> {
        match self.network.request(self.node, command, self.patience, |_| Ok(()))? {
            Outcome::Done(status) => Ok(Ok(status)),
            Outcome::Refused(problem) => Ok(Err(problem)),
            Outcome::TimedOut => {
                Err(self.failure(&format!("it did not answer within {:.0?}", self.limit)))
            }
            Outcome::Stopped => Err(self.failure("it went off")),
        }
    }

    fn failure(&self, problem: &str) -> Error {
        let (name, console) = (self.node.name(), self.node.log.console_tail());
        Error::failure(format!("{name} did not start: {problem}{console}"))
    }
}

impl Network<'_> {
    pub(super) fn launch(
        &self,
        node: &Node,
        disks: Arc<Disks>,
        from: Option<&Image>,
    ) -> Result<Arc<dyn Machine>> {
        let (manifest, switch, station) = (&*node.manifest, &self.switch, node.station);
        let (disk, observer) = (node.state().disk, node.log.clone());
        let launch = Launch { manifest, disks, from, disk, switch, station, observer };
        self.rig.backends.of(manifest).launch(launch).map(Arc::from)
    }
}
