//! Plans a watch: decides at which instructions the guest stops, and what it reads at each.
//!
//! A *watch* reports each time that a program in a virtual machine (the *guest*) reaches a function
//! or a line. Its *captures* are the expressions whose values it reports. Each time that the
//! program gets there is a *hit*.
//!
//! A plan has one *site* for each copy of the watched code that the compiler has made, as by
//! inlining. A site has up to three *stages*: the first instruction, the end of the function's
//! prologue, and the return. Each value that the watch reads has a numbered *slot*, and is read at
//! a stage where it is available.
//!
//! The guest uses uprobes if it can. It uses ptrace if the watch suspends the program, reads a
//! floating-point register, or needs an instruction that cannot take a uprobe.

use serde::{Deserialize, Serialize};
use store_agent::monitoring::{
    Base, MAX_BLOCK_SIZE, NumberKind, Operand, Site, Stage, StagePoint, ValueSource, WatchPlan,
};

use crate::disassembly::frame_address_at_entry;
use crate::error::CaptureError;
use crate::location::{RSP, XMM0};
use crate::scope::{CallPhase, VariableScope};
use crate::syntax::{self, CaptureExpression, CaptureFormat, CaptureLength};
use crate::targets::{TargetKind, WatchTarget};
use crate::types::TypeLayout;
use crate::{Binary, Result};

const MAX_SITES: usize = 256;
/// The most values that a watch reads. A uprobe's sample has at most 128 fields.
const MAX_SLOTS: usize = 16;
/// The most strings and byte blocks that a watch reads. A uprobe's sample must fit in one page.
const MAX_BLOCKS: usize = 3 * 1024 / MAX_BLOCK_SIZE;

/// A watch as the test script asks for it.
#[derive(Default)]
pub struct WatchRequest<'a> {
    /// A function's name, or `FILE:LINE`.
    pub place: &'a str,
    /// The expressions whose values are reported with each hit.
    pub captures: &'a [String],
    /// An expression that must be true for a hit to count.
    pub condition: Option<&'a str>,
    /// Whether the hit is at the function's return. Capturing `return` implies this.
    pub at_return: bool,
    /// Whether a hit suspends the thread or the process.
    pub suspends: bool,
}

/// The result of planning a watch.
pub struct PlannedWatch {
    /// Tells the guest where to stop the program, and what to read.
    pub plan: WatchPlan,
    /// The information for gdb on the host.
    pub stops: DebuggerStopInfo,
}

/// What gdb needs to know in order to inspect a thread that the watch has suspended.
/// `driver/src/calls/probes/probe.py` reads it as JSON.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DebuggerStopInfo {
    /// Each address at which the thread may stop before the return, with the inlining depth of the
    /// watched code there. gdb needs the depth because further calls may be inlined at that
    /// address.
    depths: Vec<(u64, usize)>,
    result: ForcedResultType,
}

/// The type of value that a script can force the suspended function to return.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ForcedResultType {
    /// The function returns `void`.
    Nothing,
    /// An integer, a pointer or a reference.
    Integer,
    Float,
    Double,
    /// The return type is not known, so any value is accepted.
    Any,
    /// The result cannot be forced.
    #[default]
    Impossible,
}

/// The reads of one site, before uprobes or ptrace are chosen. Each read comes with its slot.
struct SiteDraft<'a> {
    target: &'a WatchTarget<'a>,
    /// The address of the end of the prologue, if the site needs a stage there.
    prologue_end: Option<u64>,
    reads_at_start: Vec<(usize, ValueSource)>,
    reads_after_prologue: Vec<(usize, ValueSource)>,
    reads_at_return: Vec<(usize, ValueSource)>,
}

impl SiteDraft<'_> {
    fn reads(&self) -> impl Iterator<Item = &(usize, ValueSource)> {
        self.reads_at_start.iter().chain(&self.reads_after_prologue).chain(&self.reads_at_return)
    }
}

/// How the guest stops the program at a site.
#[derive(Clone, Copy, PartialEq)]
enum StopMechanism {
    Uprobe,
    Ptrace,
}

impl Binary {
    /// Plans a watch on this binary.
    pub fn plan(&self, request: &WatchRequest<'_>) -> Result<PlannedWatch> {
        let place = request.place.trim();
        let mut slots = request
            .captures
            .iter()
            .map(|text| syntax::parse_capture(text))
            .collect::<Result<Vec<_>>>()?;
        let condition =
            request.condition.map(|text| syntax::parse_condition(text, &mut slots)).transpose()?;
        let blocks = slots.iter().filter(|slot| matches!(slot.format, CaptureFormat::Block { .. }));
        if slots.len() > MAX_SLOTS || blocks.count() > MAX_BLOCKS {
            return Err(format!(
                "a watch may read {MAX_SLOTS} values, of which {MAX_BLOCKS} may be `:string` or `:bytes`"
            ));
        }
        let at_return = request.at_return || slots.iter().any(reads_result);
        let targets = self.find_targets(place)?;
        self.check_targets(place, &targets, at_return)?;

        let mut errors: Vec<Option<CaptureError>> = slots.iter().map(|_| None).collect();
        let mut drafts = Vec::new();
        for target in &targets {
            drafts.push(self.draft_site(target, &slots, at_return, request.suspends, &mut errors));
        }
        let reads = || drafts.iter().flat_map(SiteDraft::reads);
        // It is an error only if no site can read a slot. At the other sites, its value is `None`.
        if let Some(unread) =
            (0..slots.len()).find(|&slot| reads().all(|&(read_slot, _)| read_slot != slot))
        {
            let reason = match errors[unread].take() {
                Some(CaptureError::Invalid(reason)) => reason,
                Some(CaptureError::WrongPhase) => {
                    "a parameter is read at the entry, and so cannot depend on the result".into()
                }
                _ => format!("it is optimised out there; {}", self.rebuild_hint),
            };
            return Err(format!("cannot capture `{}` at {place}: {reason}", slots[unread].text));
        }

        let reads_float_register = reads()
            .flat_map(|(_, read)| read.operands())
            .any(|operand| matches!(operand.base, Base::Register(XMM0..)));
        let sites_with = |mechanism| -> Option<Vec<Site>> {
            drafts.iter().map(|draft| self.finish_site(draft, at_return, mechanism)).collect()
        };
        let uprobe_sites = if request.suspends || reads_float_register {
            None
        } else {
            sites_with(StopMechanism::Uprobe)
        };
        let is_traced = uprobe_sites.is_none();
        let Some(sites) = uprobe_sites.or_else(|| sites_with(StopMechanism::Ptrace)) else {
            return Err(format!("{} has no unwind information for {place}", self.name));
        };
        let stops = self.stop_info(&drafts, at_return);
        let plan = WatchPlan {
            sites,
            slots: slots.len(),
            captured: request.captures.len(),
            condition,
            is_traced,
        };
        Ok(PlannedWatch { plan, stops })
    }

    /// Checks the number of *targets*, which are the first watched instructions of the copies of
    /// the code. With `at_return`, also checks that each target is a function that returns.
    fn check_targets(
        &self,
        place: &str,
        targets: &[WatchTarget<'_>],
        at_return: bool,
    ) -> Result<()> {
        if at_return
            && let Some(target) =
                targets.iter().find(|target| target.kind != TargetKind::FunctionEntry)
        {
            if target.kind == TargetKind::Line {
                return Err(format!("{place} is a line, and only a function returns"));
            }
            return Err(format!(
                "{place} is inlined in some places, where it has no return to watch; {}",
                self.rebuild_hint
            ));
        }
        if targets.is_empty() || targets.len() > MAX_SITES {
            return Err(format!(
                "{place} has {} copies in the binary, and a watch needs 1 to {MAX_SITES}",
                targets.len()
            ));
        }
        Ok(())
    }

    /// Chooses the stage at which one site reads each slot. If the site cannot read a slot, the
    /// reason is stored at that slot's index in `errors`.
    fn draft_site<'a>(
        &'a self,
        target: &'a WatchTarget<'a>,
        slots: &[CaptureExpression],
        at_return: bool,
        suspends: bool,
        errors: &mut [Option<CaptureError>],
    ) -> SiteDraft<'a> {
        let scope = |address, phase| VariableScope { binary: self, target, address, phase };
        let start_phase = if target.kind == TargetKind::FunctionEntry {
            CallPhase::Entry
        } else {
            CallPhase::Inside
        };
        let start = scope(target.address, start_phase);
        let mut prologue_end = None;
        if let Some(instance) = target.instance
            && start.has_unstored_parameter()
        {
            let address = self.prologue_end(&self.dwarf.instances[instance]);
            prologue_end = (address != target.address).then_some(address);
        }

        let mut reads_at_start = Vec::new();
        let mut reads_after_prologue = Vec::new();
        let mut reads_at_return = Vec::new();
        for (slot, capture) in slots.iter().enumerate() {
            // Try the return first, then the start, and then the end of the prologue.
            let mut stage = &mut reads_at_return;
            let mut result = Err(CaptureError::WrongPhase);
            if at_return {
                result = scope(target.address, CallPhase::Return).plan_read(capture);
            }
            if let Err(CaptureError::WrongPhase) = result {
                stage = &mut reads_at_start;
                result = start.plan_read(capture);
                if let Err(CaptureError::BeforePrologue) = result
                    && let Some(address) = prologue_end
                {
                    stage = &mut reads_after_prologue;
                    result = scope(address, CallPhase::Inside).plan_read(capture);
                }
            }
            match result {
                Ok(read) => stage.push((slot, read)),
                Err(error) => errors[slot] = Some(error),
            }
        }
        // A thread is suspended after the prologue, so that gdb finds the parameters in their
        // places.
        let suspends_in_body = suspends && !at_return;
        if reads_after_prologue.is_empty() && !suspends_in_body {
            prologue_end = None;
        }
        SiteDraft { target, prologue_end, reads_at_start, reads_after_prologue, reads_at_return }
    }

    /// Builds the stages of a site. Returns `None` if the site cannot be watched with `mechanism`.
    fn finish_site(
        &self,
        draft: &SiteDraft<'_>,
        at_return: bool,
        mechanism: StopMechanism,
    ) -> Option<Site> {
        let point_at = |addresses: &[u64]| {
            let mut offsets = Vec::new();
            for &address in addresses {
                if mechanism == StopMechanism::Uprobe && !self.can_take_uprobe(address) {
                    return None;
                }
                offsets.push(self.elf.file_offset(address)?);
            }
            Some(StagePoint::At(offsets))
        };
        let mut stages = vec![Stage {
            point: point_at(&[draft.target.address])?,
            frame: frame_address_at_entry(),
            reads: draft.reads_at_start.clone(),
        }];
        if let Some(address) = draft.prologue_end {
            stages.push(Stage {
                point: point_at(&[address])?,
                frame: self.elf.frame_address(address)?,
                reads: draft.reads_after_prologue.clone(),
            });
        }
        if at_return {
            let reads = draft.reads_at_return.clone();
            stages.push(match mechanism {
                // ptrace stops in the caller, after the return address has been popped.
                StopMechanism::Ptrace => Stage {
                    point: StagePoint::Return,
                    frame: Operand::new(Base::Register(RSP), 0),
                    reads,
                },
                StopMechanism::Uprobe => Stage {
                    point: point_at(&self.return_addresses(draft.target.address)?)?,
                    frame: frame_address_at_entry(),
                    reads,
                },
            });
        }
        Some(Site { stages })
    }

    fn stop_info(&self, drafts: &[SiteDraft<'_>], at_return: bool) -> DebuggerStopInfo {
        let mut depths = Vec::new();
        if !at_return {
            for SiteDraft { target, prologue_end, .. } in drafts {
                depths.push((prologue_end.unwrap_or(target.address), self.inlining_depth(target)));
            }
        }
        // A result can be forced only if all copies of the function agree on its type.
        let mut types = drafts.iter().map(|draft| self.forced_result_type(draft.target));
        let result = match types.next() {
            Some(first) if types.all(|other| other == first) => first,
            _ => ForcedResultType::Impossible,
        };
        DebuggerStopInfo { depths, result }
    }

    /// Counts the inlined calls that enclose a target.
    fn inlining_depth(&self, target: &WatchTarget<'_>) -> usize {
        let Some(function) = self.instance_die(target.instance) else { return 0 };
        let enclosing = function.ancestors().chain([function]);
        enclosing.filter(|die| die.tag() == gimli::DW_TAG_inlined_subroutine).count()
    }

    fn forced_result_type(&self, target: &WatchTarget<'_>) -> ForcedResultType {
        let scope = VariableScope {
            binary: self,
            target,
            address: target.address,
            phase: CallPhase::Return,
        };
        match scope.typed_function().map(|function| TypeLayout::of(function.type_die())) {
            Some(TypeLayout::Opaque) => ForcedResultType::Nothing,
            _ if scope.has_changed_signature() => ForcedResultType::Impossible,
            None => ForcedResultType::Any,
            Some(TypeLayout::Scalar(NumberKind::Float, 4)) => ForcedResultType::Float,
            Some(TypeLayout::Scalar(NumberKind::Float, 8)) => ForcedResultType::Double,
            Some(
                TypeLayout::Scalar(_, ..=8) | TypeLayout::Pointer(_) | TypeLayout::Reference(_),
            ) => ForcedResultType::Integer,
            Some(_) => ForcedResultType::Impossible,
        }
    }
}

/// Whether a capture uses the function's result, either as its value or as its length.
fn reads_result(capture: &CaptureExpression) -> bool {
    if let CaptureFormat::Block { length: Some(CaptureLength::Variable(length)), .. } =
        &capture.format
        && length.name == "return"
    {
        return true;
    }
    capture.path.name == "return"
}
