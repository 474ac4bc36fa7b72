//! Decides at which instructions a watch stops, and what it reads at each.

use serde::{Deserialize, Serialize};
use store_agent::monitoring::{BLOCK, Base, Number, Operand, Plan, Point, Read, Site, Stage};

use crate::code::entry_frame;
use crate::location::{RSP, XMM0};
use crate::scope::{Moment, Problem, Scope};
use crate::spots::{Spot, SpotKind};
use crate::syntax::{self, Capture, Format, Length};
use crate::types::Shape;
use crate::{Binary, Result};

const SITE_LIMIT: usize = 256;
/// A uprobe's sample has one page, and up to 128 fields.
const SLOT_LIMIT: usize = 16;
const BLOCK_LIMIT: usize = 3 * 1024 / BLOCK;

/// A watch as a script writes it.
#[derive(Default)]
pub struct Wish<'a> {
    pub place: &'a str,
    pub captures: &'a [String],
    pub condition: Option<&'a str>,
    /// Capturing `return` implies it.
    pub at_return: bool,
    pub suspends: bool,
}

pub struct Planned {
    pub plan: Plan,
    pub stops: Stops,
}

/// What a debugger has to know of where a watch holds a thread.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Stops {
    /// Each address within the function, and how deeply the watched code is inlined there. Further
    /// calls may be inlined at the same address.
    depths: Vec<(u64, usize)>,
    result: Forced,
}

/// What a result can be forced to be.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Forced {
    Nothing,
    Integer,
    Float,
    Double,
    /// Its type is not known.
    Any,
    #[default]
    Impossible,
}

/// A site before it is known how it is watched.
struct Draft<'a> {
    spot: &'a Spot<'a>,
    /// The end of the prologue, if a stage is there.
    body: Option<u64>,
    /// At the start, the body and the return.
    reads: [Vec<(usize, Read)>; 3],
}

impl Binary {
    pub fn plan(&self, wish: &Wish<'_>) -> Result<Planned> {
        let (place, remedy) = (wish.place.trim(), &self.remedy);
        let mut slots =
            wish.captures.iter().map(|it| syntax::capture(it)).collect::<Result<Vec<_>>>()?;
        let condition = wish.condition.map(|it| syntax::condition(it, &mut slots)).transpose()?;
        let blocks = slots.iter().filter(|it| matches!(it.format, Format::Block { .. }));
        if slots.len() > SLOT_LIMIT || blocks.count() > BLOCK_LIMIT {
            return Err(format!(
                "a watch may read {SLOT_LIMIT} values, of which {BLOCK_LIMIT} may be texts"
            ));
        }
        let at_return = wish.at_return || slots.iter().any(reads_result);
        let spots = self.spots(place)?;
        match spots.iter().find(|spot| at_return && spot.kind != SpotKind::Call).map(|it| it.kind) {
            Some(SpotKind::Line) => {
                return Err(format!("{place} is a line, and only a function returns"));
            }
            Some(_) => {
                return Err(format!(
                    "{place} is inlined in some places, where it has no return to watch; {remedy}"
                ));
            }
            None if spots.is_empty() || spots.len() > SITE_LIMIT => {
                return Err(format!(
                    "{place} has {} copies, and a watch takes 1 to {SITE_LIMIT}",
                    spots.len()
                ));
            }
            None => {}
        }

        let mut problems: Vec<_> = slots.iter().map(|_| None).collect();
        let drafts = spots
            .iter()
            .map(|spot| self.draft(spot, &slots, at_return, wish.suspends, &mut problems));
        let drafts: Vec<_> = drafts.collect();
        let reads = || drafts.iter().flat_map(|it| it.reads.iter().flatten());
        // What only some copies have is `None` in the others.
        if let Some(slot) = (0..slots.len()).find(|slot| reads().all(|it| it.0 != *slot)) {
            let why = match problems[slot].take() {
                Some(Problem::Wrong(why)) => why,
                Some(Problem::OtherMoment) => {
                    "a parameter is read at the entry, and so cannot depend on the result".into()
                }
                _ => format!("it is optimised out there; {remedy}"),
            };
            return Err(format!("cannot capture `{}` at {place}: {why}", slots[slot].text));
        }

        let is_vector = |it: &Operand| matches!(it.base, Base::Register(XMM0..));
        let needs_tracer = wish.suspends || reads().flat_map(|it| it.1.operands()).any(is_vector);
        let sites = |is_traced| {
            drafts.iter().map(|it| self.site(it, at_return, is_traced)).collect::<Option<Vec<_>>>()
        };
        let probed = (!needs_tracer).then(|| sites(false)).flatten();
        let is_traced = probed.is_none();
        let sites = probed
            .or_else(|| sites(true))
            .ok_or_else(|| format!("{} has no table of frames for {place}", self.name))?;
        let stops = self.stops(&drafts, at_return);
        let plan =
            Plan { sites, slots: slots.len(), captured: wish.captures.len(), condition, is_traced };
        Ok(Planned { plan, stops })
    }

    fn stops(&self, drafts: &[Draft<'_>], at_return: bool) -> Stops {
        let depths = drafts.iter().filter(|_| !at_return).map(|Draft { spot, body, .. }| {
            let dies =
                self.die_of(spot.instance).into_iter().flat_map(|it| it.ancestors().chain([it]));
            (
                body.unwrap_or(spot.address),
                dies.filter(|it| it.tag() == gimli::DW_TAG_inlined_subroutine).count(),
            )
        });
        let mut results = drafts.iter().map(|Draft { spot, .. }| {
            let scope = Scope { binary: self, spot, address: spot.address, moment: Moment::Return };
            match scope.typed_function().map(|it| Shape::of(it.kind())) {
                Some(Shape::Opaque) => Forced::Nothing,
                _ if scope.is_reshaped() => Forced::Impossible,
                None => Forced::Any,
                Some(Shape::Scalar(Number::Float, 4)) => Forced::Float,
                Some(Shape::Scalar(Number::Float, 8)) => Forced::Double,
                Some(Shape::Scalar(_, ..=8) | Shape::Pointer(_) | Shape::Reference(_)) => {
                    Forced::Integer
                }
                Some(_) => Forced::Impossible,
            }
        });
        let result =
            results.next().filter(|first| results.all(|it| it == *first)).unwrap_or_default();
        Stops { depths: depths.collect(), result }
    }

    /// Notes in `problems` why each slot that it cannot read is so.
    fn draft<'a>(
        &'a self,
        spot: &'a Spot<'a>,
        slots: &[Capture],
        at_return: bool,
        suspends: bool,
        problems: &mut [Option<Problem>],
    ) -> Draft<'a> {
        let scope = |address, moment| Scope { binary: self, spot, address, moment };
        let start = scope(
            spot.address,
            if spot.kind == SpotKind::Call { Moment::Entry } else { Moment::Inside },
        );
        let instance =
            spot.instance.filter(|_| start.is_too_early()).map(|it| &self.dwarf.instances[it]);
        let body = instance.map(|it| self.body(it)).filter(|body| *body != spot.address);
        let mut reads: [Vec<_>; 3] = Default::default();
        for (slot, capture) in slots.iter().enumerate() {
            let at = |stage, scope: &Scope<'_>| scope.read(capture).map(|read| (stage, read));
            let last = match at_return {
                true => at(2, &scope(spot.address, Moment::Return)),
                false => Err(Problem::OtherMoment),
            };
            let read = match last {
                Err(Problem::OtherMoment) => match (at(0, &start), body) {
                    (Err(Problem::TooEarly), Some(body)) => at(1, &scope(body, Moment::Inside)),
                    (read, _) => read,
                },
                read => read,
            };
            match read {
                Ok((stage, read)) => reads[stage].push((slot, read)),
                Err(problem) => problems[slot] = Some(problem),
            }
        }
        let body = body.filter(|_| !reads[1].is_empty() || suspends && !at_return);
        Draft { spot, body, reads }
    }

    /// `None` if it cannot be watched in that way.
    fn site(&self, draft: &Draft<'_>, at_return: bool, is_traced: bool) -> Option<Site> {
        let Draft { spot, body, reads } = draft;
        let at = |addresses: &[u64]| {
            let usable =
                |it: &u64| self.elf.offset(*it).filter(|_| is_traced || self.takes_uprobe(*it));
            addresses.iter().map(usable).collect::<Option<_>>().map(Point::At)
        };
        let stage =
            |number: usize, point, frame| Stage { point, frame, reads: reads[number].clone() };
        let mut stages = vec![stage(0, at(&[spot.address])?, entry_frame())];
        if let Some(body) = *body {
            stages.push(stage(1, at(&[body])?, self.elf.frame(body)?));
        }
        match (at_return, is_traced) {
            (true, true) => {
                stages.push(stage(2, Point::Return, Operand::new(Base::Register(RSP), 0)))
            }
            (true, false) => {
                stages.push(stage(2, at(&self.returns(spot.address)?)?, entry_frame()))
            }
            (false, _) => {}
        }
        Some(Site { stages })
    }
}

fn reads_result(capture: &Capture) -> bool {
    let is_length = matches!(&capture.format, Format::Block { length: Some(Length::Of(path)), .. } if path.name == "return");
    capture.path.name == "return" || is_length
}
