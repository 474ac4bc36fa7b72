//! Renders an error: chooses the position to lead with and the frames to show.

use std::collections::HashSet;
use std::fmt::Write;

use bstr::ByteSlice;
use unicode_width::UnicodeWidthStr;

use crate::error::{Activity, Details, Error, Frame, Step};
use crate::print::attribute_name;
use crate::runtime::Machine;
use crate::source::Pos;
use crate::symbol::Sym;

/// How many frames are shown without `--show-trace`.
const BRIEF_FRAMES: usize = 5;
/// How many characters of a source line are shown on each side of the caret.
const EXCERPT_REACH: usize = 80;
const PATH_STEPS: usize = 12;

impl Machine {
    pub(crate) fn render(&self, mut error: Error) -> Error {
        if self.stack.interrupter.is_raised() {
            (error.0.message, error.0.hint, error.0.host) = ("interrupted".into(), None, None);
            error.0.starts_with_position = false;
        }
        let details = &*error.0;
        let mut positions = details.frames.iter().map(|frame| frame.pos);
        let lead = match self.is_users(details.pos) {
            true => details.pos,
            false => positions.find(|&pos| self.is_users(pos)).unwrap_or(details.pos),
        };
        let mut text = details.message.trim_end().to_owned();
        self.write_excerpt(&mut text, lead);
        if let Some(hint) = &details.hint {
            let _ = write!(text, "\n  {hint}");
        }
        if let Some(origin) = self.sources.locate(details.pos).filter(|_| lead != details.pos) {
            let _ = write!(text, "\n  raised at {origin}");
        }
        self.write_frames(&mut text, details, lead);
        self.write_attribute_path(&mut text, &details.attribute_path);
        error.0.location = self.sources.locate(lead);
        error.0.rendered = Some(text);
        error
    }

    fn is_users(&self, pos: Pos) -> bool {
        self.sources.containing(pos).is_some_and(|source| !source.in_library)
    }

    fn write_excerpt(&self, text: &mut String, pos: Pos) {
        let Some(source) = self.sources.containing(pos) else { return };
        let location = source.locate(pos);
        let line = source.line(location.line);
        let (before, after) = line.split_at((location.column - 1).min(line.len()));
        let visible = |c: char| if c.is_control() { ' ' } else { c };
        let mut left: Vec<char> = before.chars().rev().take(EXCERPT_REACH + 1).collect();
        let mut right: Vec<char> = after.chars().take(EXCERPT_REACH + 1).collect();
        for side in [&mut left, &mut right] {
            if let Some(last) = side.get_mut(EXCERPT_REACH) {
                *last = '…';
            }
        }
        let left: String = left.into_iter().rev().map(visible).collect();
        let right: String = right.into_iter().map(visible).collect();
        let number = location.line.to_string();
        let (gutter, indent) = (" ".repeat(number.len()), " ".repeat(left.width()));
        let _ = write!(
            text,
            "\n  at {location}\n    {number} | {left}{right}\n    {gutter} | {indent}^"
        );
    }

    fn write_frames(&self, text: &mut String, details: &Details, lead: Pos) {
        let all = self.options.show_trace;
        let mut seen = HashSet::from([lead, details.pos]);
        let mut notes = HashSet::new();
        let (mut shown, mut hidden) = (0, details.dropped_frames);
        for frame in &details.frames {
            let fresh = seen.insert(frame.pos);
            let wanted = match &frame.activity {
                Activity::Note(note) => all || notes.insert(note),
                _ if frame.pos == Pos::NONE || (frame.pos == details.pos && shown == 0) => continue,
                _ => all || (fresh && self.is_users(frame.pos)),
            };
            if wanted && (all || shown < BRIEF_FRAMES) {
                self.write_frame(text, frame);
                shown += 1;
            } else if frame.pos != lead {
                hidden += 1;
            }
        }
        if hidden > 0 {
            let frames = if hidden == 1 { "frame" } else { "frames" };
            let advice = if all { "" } else { "; --show-trace shows them" };
            let _ = write!(text, "\n  ({hidden} more {frames}{advice})");
        }
    }

    fn write_frame(&self, text: &mut String, frame: &Frame) {
        let _ = match &frame.activity {
            Activity::Call(Sym::EMPTY) => write!(text, "\n  while calling a function"),
            Activity::Call(name) => write!(text, "\n  while calling '{}'", self.name(*name)),
            Activity::Builtin(name) => write!(text, "\n  while calling the builtin '{name}'"),
            Activity::Attribute(name) => {
                write!(text, "\n  while evaluating the attribute '{}'", self.name(*name))
            }
            Activity::Note(note) => write!(text, "\n  {note}"),
        };
        if let Some(location) = self.sources.locate(frame.pos) {
            let _ = write!(text, " at {location}");
        }
    }

    fn write_attribute_path(&self, text: &mut String, steps: &[Step]) {
        if !steps.iter().any(|step| matches!(step, Step::Name(_))) {
            return;
        }
        let spell = |step: &Step| match *step {
            Step::Name(name) => attribute_name(self.name(name)).to_str_lossy().into_owned(),
            Step::Index(index) => index.to_string(),
        };
        let path: Vec<String> = steps.iter().rev().take(PATH_STEPS).map(spell).collect();
        let more = if steps.len() > PATH_STEPS { ".…" } else { "" };
        let _ = write!(text, "\n  in the value at {}{more}", path.join("."));
    }
}
