//! Implements the watches that only read values, with the kernel's uprobes.
//!
//! A *watch* is a breakpoint that a test script sets on a function or a source line of a program in
//! a machine. Each time that a thread gets there is a *hit*. A *site* is one copy of the watched
//! code. A site has *stages*, which are the points at which values are read, such as the function's
//! entry and its return. A watch's *plan* lists its sites and the values to read.
//!
//! Each stage gets a uprobe, which records a sample and lets the thread continue. This module later
//! reads the samples, and combines the samples of one function call into a hit.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::{fs, io};

use rustix::fs::{Mode, OFlags};
use store_agent::monitoring::{Hit, Watch, WatchValue};

use super::hits::HitCollector;
use super::programs::Programs;
use super::ring::{self, PerfRecord, Ring, SampleSource};
use super::tracepoint::{self, SampleLayout, UprobeSample};
use crate::{OperationContext, Result, system};

/// A call may never return, for example because its thread is killed. All pending calls are
/// discarded when there are this many.
const MAX_PENDING_CALLS: usize = 1 << 18;

/// The uprobes of all watches, and the ring buffers that receive their samples.
#[derive(Default)]
pub(super) struct Uprobes {
    /// A private mount of tracefs, which exists while there are uprobes.
    tracefs: Option<OwnedFd>,
    /// One ring buffer for each processor.
    rings: Vec<Ring>,
    /// The uprobes, by the IDs of their tracepoints.
    probes: HashMap<u64, Uprobe>,
    /// The calls in progress, each with the number of stages that it has passed and its values so
    /// far.
    calls: HashMap<CallKey, (usize, Vec<WatchValue>)>,
    programs: Programs,
    /// Records that were left for the next [`Self::drain`], because earlier records may not have
    /// been read yet.
    deferred: Vec<u8>,
    /// Whether records were ever dropped. A last stage without its first stage then counts as a
    /// lost hit.
    has_lost_records: bool,
}

/// The uprobe for one stage of one site.
struct Uprobe {
    watch: Rc<Watch>,
    /// The index of the site in the watch's plan.
    site: usize,
    /// The index of the stage in the site.
    stage: usize,
    layout: SampleLayout,
    /// One perf event for each ring buffer.
    sample_sources: Vec<SampleSource>,
    /// The number of lost samples that have already been reported.
    lost: u64,
}

/// Identifies a function call, so that the samples of its stages can be matched.
#[derive(PartialEq, Eq, Hash)]
struct CallKey {
    watch: u32,
    site: usize,
    tid: u32,
    frame: Option<u64>,
    /// A call that ends with an exception leaves its frame to later calls, so the frame alone is
    /// ambiguous.
    return_address: Option<u64>,
}

impl Uprobes {
    /// Returns the descriptors that become readable when a ring buffer is filling up.
    pub(super) fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rings.iter().map(Ring::as_fd)
    }

    pub(super) fn add(&mut self, watch: Rc<Watch>) -> Result<()> {
        let requirement = "a watch needs Linux 6.0 or later, with CONFIG_UPROBE_EVENTS";
        self.prepare().map_err(|cause| format!("{requirement}: {cause}"))?;
        let file = rustix::fs::open(&watch.path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let file = file.context(format_args!("open {}", watch.path))?;
        for (index, site) in watch.plan.sites.iter().enumerate() {
            // The first stage is set last, so that a call which passes it cannot miss a later
            // stage.
            for stage in (0..site.stages.len()).rev() {
                self.add_uprobe(&watch, &file, index, stage).context("set a uprobe")?;
            }
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, watch: u32) {
        for (_, probe) in self.probes.extract_if(|_, probe| probe.watch.id == watch) {
            drop(probe.sample_sources);
            let name = tracepoint_name(watch, probe.site, probe.stage);
            if let Some(tracefs) = &self.tracefs {
                tracepoint::undefine(tracefs, &name);
            }
        }
        self.calls.retain(|call, _| call.watch != watch);
        if self.probes.is_empty() {
            *self = Self::default();
        }
    }

    /// Reads all ring buffers, and processes their records in the order of their timestamps.
    pub(super) fn drain(&mut self, hits: &mut HitCollector) {
        // The rings are read one after another, while threads move between processors. A record
        // that is newer than this moment could have a predecessor that arrives in a ring which has
        // already been read, so the newer record is deferred.
        let limit = super::now();
        let mut bytes = std::mem::take(&mut self.deferred);
        for ring in &self.rings {
            ring.drain_into(&mut bytes);
        }
        let mut records: Vec<_> = ring::split(&bytes).collect();
        records.sort_by_key(|(time, _)| *time);
        for (time, record) in records {
            match PerfRecord::new(record) {
                _ if time > limit => self.deferred.extend_from_slice(record),
                PerfRecord::Sample { pid, tid, data } => {
                    let hit = Hit { time, pid, tid, values: Vec::new(), hold: None };
                    self.handle_sample(hit, data, hits);
                }
                PerfRecord::Fork { parent, child } => self.programs.fork(parent, child),
                PerfRecord::Exec(pid) => self.programs.exec(pid),
                PerfRecord::Map { pid, file } => self.programs.map(pid, file),
                PerfRecord::Exit(pid) => self.programs.exit(pid),
                PerfRecord::Lost => {
                    // Otherwise, the start of one call could be matched with the end of a later
                    // call.
                    self.calls.clear();
                    self.programs = Programs::default();
                    self.has_lost_records = true;
                }
                PerfRecord::Other => {}
            }
        }
    }

    /// Reports the hits that were lost since the last call. Only last stages count, so that each
    /// hit counts once.
    pub(super) fn count_losses(&mut self, hits: &mut HitCollector) {
        for probe in self.probes.values_mut().filter(|probe| probe.is_last_stage()) {
            let lost = probe.sample_sources.iter().map(SampleSource::lost).sum();
            hits.record_loss(probe.watch.id, lost - std::mem::replace(&mut probe.lost, lost));
        }
    }

    /// Creates the ring buffers and mounts tracefs, unless that has been done.
    fn prepare(&mut self) -> io::Result<()> {
        if self.tracefs.is_none() {
            // The first processor has no `online` file, because it cannot be taken offline.
            let is_offline = |entry: &fs::DirEntry| {
                fs::read(entry.path().join("online")).is_ok_and(|text| text.starts_with(b"0"))
            };
            let entries = fs::read_dir("/sys/devices/system/cpu")?.flatten();
            let entries = entries.filter(|entry| !is_offline(entry));
            let numbers = entries
                .filter_map(|entry| entry.file_name().to_str()?.strip_prefix("cpu")?.parse().ok());
            self.rings = numbers.map(Ring::new).collect::<io::Result<_>>()?;
            self.tracefs = Some(system::mount_detached("tracefs")?);
            self.programs = Programs::running();
        }
        Ok(())
    }

    fn add_uprobe(
        &mut self,
        watch: &Rc<Watch>,
        file: &OwnedFd,
        site: usize,
        stage: usize,
    ) -> io::Result<()> {
        let tracefs = self.tracefs.as_ref().expect("tracefs has been mounted");
        let planned_site = &watch.plan.sites[site];
        let planned_stage = &planned_site.stages[stage];
        let layout = SampleLayout::new(planned_stage, planned_site.stages.len() > 1);
        let id = layout.define(
            tracefs,
            &tracepoint_name(watch.id, site, stage),
            file,
            planned_site,
            &planned_stage.point,
        )?;
        let probe = Uprobe {
            watch: watch.clone(),
            site,
            stage,
            layout,
            sample_sources: Vec::new(),
            lost: 0,
        };
        let probe = self.probes.entry(id).or_insert(probe);
        probe.sample_sources =
            self.rings.iter().map(|ring| ring.subscribe(id)).collect::<io::Result<_>>()?;
        Ok(())
    }

    /// Adds a sample's values to its call, and records a hit if the call has passed its last stage.
    fn handle_sample(&mut self, hit: Hit, data: &[u8], hits: &mut HitCollector) {
        // A sample starts with the ID of its tracepoint.
        let id = data.first_chunk().copied().map_or(0, u16::from_le_bytes);
        let Some(probe) = self.probes.get(&id.into()) else { return };
        let watch = &probe.watch;
        let sample = UprobeSample { layout: &probe.layout, data };
        let stage = &watch.plan.sites[probe.site].stages[probe.stage];
        let call = || CallKey {
            watch: watch.id,
            site: probe.site,
            tid: hit.tid,
            frame: stage.frame.evaluate(&sample),
            return_address: stage.return_address().evaluate(&sample),
        };
        let mut values = match probe.stage {
            0 => vec![WatchValue::None; watch.plan.slots],
            _ => match self.calls.remove(&call()) {
                Some((passed, values)) if passed == probe.stage => values,
                // A loop has jumped back to the start of the function's body.
                Some((passed, values)) if passed > probe.stage => {
                    self.calls.insert(call(), (passed, values));
                    return;
                }
                // The call began before the watch was added, or its earlier samples were dropped.
                _ => {
                    if self.has_lost_records && probe.is_last_stage() {
                        hits.record_loss(watch.id, 1);
                    }
                    return;
                }
            },
        };
        for (slot, read) in &stage.reads {
            values[*slot] = read.evaluate(&sample);
        }
        if probe.is_last_stage() {
            hits.record_hit(watch.id, &self.programs.of(hit.pid), Hit { values, ..hit });
            return;
        }
        if self.calls.len() == MAX_PENDING_CALLS {
            self.calls.clear();
            self.has_lost_records = true;
        }
        self.calls.insert(call(), (probe.stage + 1, values));
    }
}

impl Uprobe {
    fn is_last_stage(&self) -> bool {
        self.stage + 1 == self.watch.plan.sites[self.site].stages.len()
    }
}

fn tracepoint_name(watch: u32, site: usize, stage: usize) -> String {
    format!("w{watch}_{site}_{stage}")
}
