//! Watches that only look. The kernel reads their values and lets the thread go on; the samples are
//! put together here, a little later.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::{fs, io};

use rustix::fs::{Mode, OFlags};
use store_agent::monitoring::{Hit, Value, Watch};

use super::programs::Programs;
use super::ring::{self, Feed, Record, Ring};
use super::tally::Tally;
use super::tracepoint::{self, Layout, Sample};
use crate::{Context, Result, system};

/// Calls that never return, as when their thread is killed, are forgotten beyond so many.
const CALL_LIMIT: usize = 1 << 18;

#[derive(Default)]
pub(super) struct Uprobes {
    tracefs: Option<OwnedFd>,
    rings: Vec<Ring>,
    /// By the IDs of their tracepoints.
    probes: HashMap<u64, Probe>,
    /// The calls that have passed some stages: how many, and the values so far.
    calls: HashMap<Call, (usize, Vec<Value>)>,
    programs: Programs,
    /// Records that are too new to be sure of what came before them.
    early: Vec<u8>,
    has_lost: bool,
}

struct Probe {
    watch: Rc<Watch>,
    site: usize,
    stage: usize,
    layout: Layout,
    feeds: Vec<Feed>,
    /// How many of their losses have been told.
    lost: u64,
}

#[derive(PartialEq, Eq, Hash)]
struct Call {
    watch: u32,
    site: usize,
    tid: u32,
    frame: Option<u64>,
    /// One that an exception has ended leaves its frame to others.
    return_address: Option<u64>,
}

impl Uprobes {
    pub(super) fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rings.iter().map(Ring::as_fd)
    }

    pub(super) fn add(&mut self, watch: Rc<Watch>) -> Result<()> {
        let needs = "a watch needs Linux 6.0 or later, with CONFIG_UPROBE_EVENTS";
        self.prepare().map_err(|cause| format!("{needs}: {cause}"))?;
        let file = rustix::fs::open(&watch.path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let file = file.to(format_args!("open {}", watch.path))?;
        for (site, it) in watch.plan.sites.iter().enumerate() {
            // The first stage comes last, so that no call that has passed it misses another.
            for stage in (0..it.stages.len()).rev() {
                self.insert(&watch, &file, site, stage).to("set a uprobe")?;
            }
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, watch: u32) {
        for (_, probe) in self.probes.extract_if(|_, probe| probe.watch.id == watch) {
            drop(probe.feeds);
            let name = name(watch, probe.site, probe.stage);
            self.tracefs.iter().for_each(|tracefs| tracepoint::undefine(tracefs, &name));
        }
        self.calls.retain(|call, _| call.watch != watch);
        if self.probes.is_empty() {
            *self = Self::default();
        }
    }

    pub(super) fn drain(&mut self, tally: &mut Tally) {
        // A thread may move from a ring that has been read to one that has not.
        let (limit, mut bytes) = (super::now(), std::mem::take(&mut self.early));
        self.rings.iter().for_each(|ring| ring.take(&mut bytes));
        let mut records: Vec<_> = ring::split(&bytes).collect();
        records.sort_by_key(|(time, _)| *time);
        for (time, record) in records {
            match Record::new(record) {
                _ if time > limit => self.early.extend_from_slice(record),
                Record::Sample { pid, tid, data } => {
                    let hit = Hit { time, pid, tid, values: Vec::new(), hold: None };
                    self.take(hit, data, tally);
                }
                Record::Fork { parent, child } => self.programs.fork(parent, child),
                Record::Exec(pid) => self.programs.exec(pid),
                Record::Map { pid, file } => self.programs.map(pid, file),
                Record::Exit(pid) => self.programs.exit(pid),
                Record::Lost => {
                    // Else a call's start could be put together with a later one's end.
                    self.calls.clear();
                    (self.programs, self.has_lost) = (Programs::default(), true);
                }
                Record::Other => {}
            }
        }
    }

    pub(super) fn count_losses(&mut self, tally: &mut Tally) {
        for probe in self.probes.values_mut().filter(|probe| probe.is_last()) {
            let lost = probe.feeds.iter().map(Feed::lost).sum();
            tally.lose(probe.watch.id, lost - std::mem::replace(&mut probe.lost, lost));
        }
    }

    fn prepare(&mut self) -> io::Result<()> {
        if self.tracefs.is_none() {
            // The first processor has no such file, since it cannot be taken offline.
            let is_offline = |it: &fs::DirEntry| {
                fs::read(it.path().join("online")).is_ok_and(|text| text.starts_with(b"0"))
            };
            let entries = fs::read_dir("/sys/devices/system/cpu")?.flatten();
            let entries = entries.filter(|it| !is_offline(it));
            let numbers =
                entries.filter_map(|it| it.file_name().to_str()?.strip_prefix("cpu")?.parse().ok());
            self.rings = numbers.map(Ring::new).collect::<io::Result<_>>()?;
            (self.tracefs, self.programs) =
                (Some(system::mount_apart("tracefs")?), Programs::running());
        }
        Ok(())
    }

    fn insert(
        &mut self,
        watch: &Rc<Watch>,
        file: &OwnedFd,
        site: usize,
        stage: usize,
    ) -> io::Result<()> {
        let (tracefs, it) =
            (self.tracefs.as_ref().expect("it is prepared"), &watch.plan.sites[site]);
        let layout = Layout::new(&it.stages[stage], it.stages.len() > 1);
        let id = layout.define(
            tracefs,
            &name(watch.id, site, stage),
            file,
            it,
            &it.stages[stage].point,
        )?;
        let probe = Probe { watch: watch.clone(), site, stage, layout, feeds: Vec::new(), lost: 0 };
        let probe = self.probes.entry(id).or_insert(probe);
        probe.feeds = self.rings.iter().map(|ring| ring.feed(id)).collect::<io::Result<_>>()?;
        Ok(())
    }

    fn take(&mut self, hit: Hit, data: &[u8], tally: &mut Tally) {
        let id = data.first_chunk().copied().map_or(0, u16::from_le_bytes);
        let Some(probe) = self.probes.get(&id.into()) else { return };
        let (watch, sample) = (&probe.watch, Sample(&probe.layout, data));
        let stage = &watch.plan.sites[probe.site].stages[probe.stage];
        let call = || Call {
            watch: watch.id,
            site: probe.site,
            tid: hit.tid,
            frame: stage.frame.take(&sample),
            return_address: stage.return_address().take(&sample),
        };
        let mut values = match probe.stage {
            0 => vec![Value::None; watch.plan.slots],
            _ => match self.calls.remove(&call()) {
                Some((passed, values)) if passed == probe.stage => values,
                // A loop has led back to the start of the body.
                Some(further) if further.0 > probe.stage => {
                    return drop(self.calls.insert(call(), further));
                }
                _ => return tally.lose(watch.id, (self.has_lost && probe.is_last()).into()),
            },
        };
        stage.reads.iter().for_each(|(slot, read)| values[*slot] = read.take(&sample));
        if probe.is_last() {
            tally.enter(watch.id, &self.programs.of(hit.pid), Hit { values, ..hit });
            return;
        }
        if self.calls.len() == CALL_LIMIT {
            self.calls.clear();
            self.has_lost = true;
        }
        self.calls.insert(call(), (probe.stage + 1, values));
    }
}

impl Probe {
    fn is_last(&self) -> bool {
        self.stage + 1 == self.watch.plan.sites[self.site].stages.len()
    }
}

fn name(watch: u32, site: usize, stage: usize) -> String {
    format!("w{watch}_{site}_{stage}")
}
