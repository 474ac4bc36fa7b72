//! Takes a traced thread through the stages of the sites that it reaches.

use std::rc::Rc;

use store_agent::monitoring::{Hit, Mapping, Point, Site, Value, Watch};

use super::tally::Tally;
use super::tracee::{BREAKPOINTS, Tracee, View};
use super::tracer::{Stop, Tracer};

/// A site in one process.
#[derive(Clone)]
pub(super) struct Place {
    pub watch: Rc<Watch>,
    site: usize,
    origin: u64,
}

/// One that has passed some stages of a site.
pub(super) struct Call {
    pub place: Place,
    passed: usize,
    /// The address of the next.
    next: u64,
    frame: u64,
    values: Vec<Value>,
    return_address: u64,
}

impl Place {
    /// `maps` is a proc_pid_maps(5).
    pub(super) fn all(watch: &Rc<Watch>, maps: &str) -> Vec<Self> {
        let mappings = maps.lines().filter_map(Mapping::parse);
        let places =
            mappings.filter(|it| it.is_code && it.path == watch.path).flat_map(|mapping| {
                watch.plan.sites.iter().enumerate().filter_map(move |(site, it)| {
                    let origin =
                        mapping.addresses.start + it.origin().checked_sub(mapping.offset)?;
                    (origin < mapping.addresses.end).then(|| Self {
                        watch: watch.clone(),
                        site,
                        origin,
                    })
                })
            });
        places.collect()
    }

    fn site(&self) -> &Site {
        &self.watch.plan.sites[self.site]
    }
}

/// Those that a thread needs, the most urgent first. Between a function's entry and its body it
/// reaches no other place, so there is always room for that.
pub(super) fn breakpoints(places: &[Place], calls: &[Call]) -> Vec<u64> {
    let is_in_prologue =
        |call: &&Call| call.place.site().stages[call.passed].point != Point::Return;
    let inner =
        calls.iter().rev().take_while(|it| Some(it.frame) == calls.last().map(|it| it.frame));
    let urgent = inner.clone().filter(is_in_prologue).chain(inner).map(|call| call.next);
    // An exception may leave the innermost calls, and go on in an outer one.
    let outer = calls.iter().rev().take(64).map(|call| call.next);
    let mut wanted = Vec::new();
    for address in urgent.chain(places.iter().map(|place| place.origin)).chain(outer) {
        if wanted.len() < BREAKPOINTS && !wanted.contains(&address) {
            wanted.push(address);
        }
    }
    wanted
}

impl Tracer {
    /// For a thread at a breakpoint. It may be held afterwards.
    pub(super) fn pass(&mut self, tracee: Tracee, tally: &mut Tally) {
        let thread = self.threads.get_mut(&tracee).expect("it is traced");
        thread.stop = Some(Stop::Signal(0));
        let Ok(registers) = tracee.registers() else { return };
        let (pid, process) = (thread.pid, &self.processes[&thread.pid]);
        let view = |place: &Place| View { tracee, registers: &registers, origin: place.origin };
        let frame =
            |place: &Place, stage: usize| place.site().stages[stage].frame.take(&view(place));

        // The handler of an exception may lead there too, but its own calls have used the stack.
        let is_intact = |call: &Call| tracee.word_at(call.frame - 8) == Some(call.return_address);
        let is_due = |call: &mut Call| {
            call.next == registers.rip
                && frame(&call.place, call.passed) == Some(call.frame)
                && (call.next != call.return_address || is_intact(call))
        };
        let mut due: Vec<_> = thread.calls.extract_if(.., is_due).collect();
        // A deeper call has been left by a jump or an exception, or is a coroutine's on another stack.
        thread.calls.retain(|call| call.frame > registers.rsp || is_intact(call));
        for place in process.places.iter().filter(|place| place.origin == registers.rip) {
            let (frame, values) =
                (frame(place, 0).unwrap_or(0), vec![Value::None; place.watch.plan.slots]);
            let return_address = tracee.word_at(registers.rsp).unwrap_or(0);
            // Another watch's call may have this frame still: it has ended in a jump to here.
            let is_same = |it: &Place| (it.watch.id, it.site) == (place.watch.id, place.site);
            thread.calls.retain(|it| {
                it.frame != frame || it.return_address == return_address && !is_same(&it.place)
            });
            due.push(Call {
                place: place.clone(),
                passed: 0,
                next: 0,
                frame,
                values,
                return_address,
            });
        }

        let (program, mut holders) = (process.program.clone(), Vec::new());
        for mut call in due {
            let site = call.place.site();
            for (slot, read) in &site.stages[call.passed].reads {
                call.values[*slot] = read.take(&view(&call.place));
            }
            call.passed += 1;
            call.next = match site.stages.get(call.passed).map(|stage| &stage.point) {
                Some(Point::At(offsets)) => call.place.origin - site.origin() + offsets[0],
                Some(Point::Return) => call.return_address,
                None => {
                    let watch = call.place.watch;
                    let hold = watch.suspend.map(|_| self.last_hold + 1);
                    let hit =
                        Hit { time: super::now(), pid, tid: tracee.0, values: call.values, hold };
                    if tally.enter(watch.id, &program, hit) && hold.is_some() {
                        self.last_hold += 1;
                        holders.push((self.last_hold, watch));
                    }
                    continue;
                }
            };
            thread.calls.push(call);
        }
        holders.into_iter().for_each(|(number, watch)| self.hold(number, &watch, tracee, pid));
    }
}
