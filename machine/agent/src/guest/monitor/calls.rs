//! Follows the function calls of a thread that is traced with ptrace.
//!
//! A *watch* is a breakpoint that a test script sets on a function or a source line. A *site* is
//! one copy of the watched code, of which an inlined function has several. A site has *stages*,
//! which are the points at which values are read, such as the function's entry and its return. A
//! watch's *plan* lists its sites and the values to read.
//!
//! This module tracks which stage each call has to pass next, reads values at each stage, and
//! chooses where the processor's few breakpoints go.

use std::rc::Rc;

use libc::user_regs_struct;
use store_agent::monitoring::{Mapping, Site, StagePoint, Watch, WatchValue};

use super::tracee::{MAX_BREAKPOINTS, StoppedThread, Tracee};

/// How many of a thread's innermost calls are considered for breakpoints.
const MAX_CALL_DEPTH: usize = 64;

/// A site of a watch, at the address where one process has mapped it.
#[derive(Clone)]
pub(super) struct MappedSite {
    pub watch: Rc<Watch>,
    /// The index of the site in the watch's plan.
    index: usize,
    /// The address of the site's first instruction.
    origin: u64,
}

/// A function call that has passed some stages of a site.
pub(super) struct TracedCall {
    pub mapped: MappedSite,
    /// The index of the next stage to pass.
    next_stage: usize,
    next_address: u64,
    /// The stack pointer before the call, which identifies the call.
    frame: u64,
    /// The values that have been read so far. The watch's plan gives each value an index, called
    /// its slot.
    pub values: Vec<WatchValue>,
    return_address: u64,
}

/// Advances the `calls` of a thread that has stopped at a breakpoint, and starts a call for each of
/// the `sites` that begins there. Returns the calls that have now passed their last stage.
pub(super) fn advance(
    tracee: Tracee,
    registers: &user_regs_struct,
    sites: &[MappedSite],
    calls: &mut Vec<TracedCall>,
) -> Vec<TracedCall> {
    let view = |mapped: &MappedSite| StoppedThread { tracee, registers, origin: mapped.origin };
    let frame_at = |mapped: &MappedSite, stage: usize| {
        mapped.site().stages[stage].frame.evaluate(&view(mapped))
    };
    let is_intact = |call: &TracedCall| tracee.word_at(call.frame - 8) == Some(call.return_address);

    // An exception handler can also jump to a call's return address. The handler's own calls have
    // then overwritten the return address on the stack.
    let is_at_next_stage = |call: &mut TracedCall| {
        call.next_address == registers.rip
            && frame_at(&call.mapped, call.next_stage) == Some(call.frame)
            && (call.next_address != call.return_address || is_intact(call))
    };
    let mut advancing: Vec<_> = calls.extract_if(.., is_at_next_stage).collect();
    // A call whose frame is below the stack pointer was left by a jump or an exception, and is
    // dropped. It is kept if its return address is intact, because it may then belong to a
    // coroutine on another stack.
    calls.retain(|call| call.frame > registers.rsp || is_intact(call));

    for mapped in sites.iter().filter(|mapped| mapped.origin == registers.rip) {
        let frame = frame_at(mapped, 0).unwrap_or(0);
        let return_address = tracee.word_at(registers.rsp).unwrap_or(0);
        // An earlier call with the same frame is over, unless it is another site's call that has
        // ended in a tail call to here.
        let is_same_site =
            |other: &MappedSite| other.watch.id == mapped.watch.id && other.index == mapped.index;
        calls.retain(|call| {
            call.frame != frame
                || call.return_address == return_address && !is_same_site(&call.mapped)
        });
        advancing.push(TracedCall {
            mapped: mapped.clone(),
            next_stage: 0,
            next_address: 0,
            frame,
            values: vec![WatchValue::None; mapped.watch.plan.slots],
            return_address,
        });
    }

    let mut completed = Vec::new();
    for mut call in advancing {
        let site = call.mapped.site();
        for (slot, read) in &site.stages[call.next_stage].reads {
            call.values[*slot] = read.evaluate(&view(&call.mapped));
        }
        call.next_stage += 1;
        let Some(stage) = site.stages.get(call.next_stage) else {
            completed.push(call);
            continue;
        };
        call.next_address = match &stage.point {
            StagePoint::At(offsets) => call.mapped.origin - site.origin() + offsets[0],
            StagePoint::Return => call.return_address,
        };
        calls.push(call);
    }
    completed
}

/// Chooses the addresses for a thread's breakpoints, the most urgent first.
///
/// A thread reaches no other site while it is in a function's prologue. So the breakpoint at the
/// end of the prologue may take the place of the breakpoint for the start of a site.
pub(super) fn breakpoints(sites: &[MappedSite], calls: &[TracedCall]) -> Vec<u64> {
    let is_in_prologue =
        |call: &&TracedCall| call.mapped.site().stages[call.next_stage].point != StagePoint::Return;
    let innermost_frame = calls.last().map(|call| call.frame);
    let innermost = calls.iter().rev().take_while(|call| Some(call.frame) == innermost_frame);
    let urgent =
        innermost.clone().filter(is_in_prologue).chain(innermost).map(|call| call.next_address);
    // An exception may leave the innermost calls, and continue in an outer one.
    let outer = calls.iter().rev().take(MAX_CALL_DEPTH).map(|call| call.next_address);
    let mut addresses = Vec::new();
    for address in urgent.chain(sites.iter().map(|mapped| mapped.origin)).chain(outer) {
        if addresses.len() < MAX_BREAKPOINTS && !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    addresses
}

impl MappedSite {
    /// Finds the sites of a watch in a process, given the text of its proc_pid_maps(5).
    pub(super) fn find_all(watch: &Rc<Watch>, maps: &str) -> Vec<Self> {
        let mut found = Vec::new();
        let mappings = maps.lines().filter_map(Mapping::parse);
        for mapping in mappings.filter(|mapping| mapping.is_code && mapping.path == watch.path) {
            for (index, site) in watch.plan.sites.iter().enumerate() {
                let Some(offset) = site.origin().checked_sub(mapping.offset) else { continue };
                let origin = mapping.addresses.start + offset;
                if origin < mapping.addresses.end {
                    found.push(Self { watch: watch.clone(), index, origin });
                }
            }
        }
        found
    }

    fn site(&self) -> &Site {
        &self.watch.plan.sites[self.index]
    }
}

#[cfg(test)]
mod tests {
    use store_agent::monitoring::{Base, Operand, Stage, WatchPlan};

    use super::*;

    /// Maps a watch on three functions, of which the last lies outside the executable mapping.
    fn mapped_sites() -> Vec<MappedSite> {
        let stage = |point| Stage { point, frame: Operand::new(Base::Zero, 0), reads: Vec::new() };
        let site = |offset| Site {
            stages: vec![stage(StagePoint::At(vec![offset])), stage(StagePoint::Return)],
        };
        let plan = WatchPlan {
            sites: [0x1010, 0x1020, 0x2000].map(site).into(),
            slots: 0,
            captured: 0,
            condition: None,
            is_traced: true,
        };
        let watch = Watch {
            id: 1,
            path: "/app".into(),
            plan,
            suspend: None,
            once: false,
            deny: Vec::new(),
        };
        let maps = "5000-6000 r-xp 1000 0:0 1 /app\n6000-7000 rw-p 2000 0:0 1 /app\n8000-9000 r-xp 1000 0:0 2 /other";
        MappedSite::find_all(&Rc::new(watch), maps)
    }

    #[test]
    fn sites_are_found_only_in_executable_mappings_of_their_file() {
        assert_eq!(breakpoints(&mapped_sites(), &[]), [0x5010, 0x5020]);
    }

    #[test]
    fn the_innermost_return_comes_before_sites_and_outer_returns() {
        let sites = mapped_sites();
        let calls = [1, 2, 3].map(|depth| TracedCall {
            mapped: sites[0].clone(),
            next_stage: 1,
            next_address: depth,
            frame: 0x9000 - depth,
            values: Vec::new(),
            return_address: depth,
        });
        assert_eq!(breakpoints(&sites, &calls), [3, 0x5010, 0x5020, 2]);
    }
}
