//! Turns an evaluation error into the text that users see.
//!
//! The text has the message, an excerpt of the source, a hint and a shortened trace. It prefers
//! positions in the user's own files to positions in the Nix library that is built into `store`. A
//! *note* is a trace frame with free text, such as that of `addErrorContext`.

use std::collections::HashSet;
use std::fmt::Write;

use bstr::ByteSlice;
use unicode_width::UnicodeWidthStr;

use crate::Interpreter;
use crate::error::{Error, ErrorDetails, FrameKind, TraceFrame, ValuePathStep};
use crate::print::attribute_name;
use crate::source::Pos;
use crate::symbol::Symbol;

/// How many frames are shown without `--show-trace`.
const BRIEF_FRAMES: usize = 5;
/// How many characters of a source line are shown on each side of the caret.
const EXCERPT_RADIUS: usize = 80;
/// How many steps of an attribute path are shown.
const MAX_PATH_STEPS: usize = 12;

/// Builds the error's text, and stores the text and its primary position in the error.
pub(crate) fn render(interp: &Interpreter, mut error: Error) -> Error {
    // An interrupt stops evaluation by making the check for stack overflow fail, so the error would
    // otherwise report an overflow.
    if interp.stack.interrupter.is_interrupted() {
        error.details.message = "interrupted".into();
        error.details.hint = None;
        error.details.host = None;
        error.details.starts_with_position = false;
    }
    let details = &*error.details;
    let mut positions = details.frames.iter().map(|frame| frame.pos);
    let primary_pos = if is_in_user_code(interp, details.pos) {
        details.pos
    } else {
        positions.find(|&pos| is_in_user_code(interp, pos)).unwrap_or(details.pos)
    };
    let mut text = details.message.trim_end().to_owned();
    write_excerpt(interp, &mut text, primary_pos);
    if let Some(hint) = &details.hint {
        let _ = write!(text, "\n  {hint}");
    }
    if primary_pos != details.pos
        && let Some(origin) = interp.sources.locate(details.pos)
    {
        let _ = write!(text, "\n  raised at {origin}");
    }
    write_frames(interp, &mut text, details, primary_pos);
    write_attribute_path(interp, &mut text, &details.attribute_path);
    error.details.location = interp.sources.locate(primary_pos);
    error.details.rendered = Some(text);
    error
}

fn is_in_user_code(interp: &Interpreter, pos: Pos) -> bool {
    interp.sources.containing(pos).is_some_and(|source| !source.in_library)
}

/// Appends the position and its source line, with a caret under the column.
fn write_excerpt(interp: &Interpreter, text: &mut String, pos: Pos) {
    let Some(source) = interp.sources.containing(pos) else { return };
    let location = source.locate(pos);
    let line = source.line(location.line);
    let (before, after) = line.split_at((location.column - 1).min(line.len()));
    let visible = |character: char| if character.is_control() { ' ' } else { character };
    let mut left: Vec<char> = before.chars().rev().take(EXCERPT_RADIUS + 1).collect();
    let mut right: Vec<char> = after.chars().take(EXCERPT_RADIUS + 1).collect();
    for side in [&mut left, &mut right] {
        if let Some(last) = side.get_mut(EXCERPT_RADIUS) {
            *last = '…';
        }
    }
    let left: String = left.into_iter().rev().map(visible).collect();
    let right: String = right.into_iter().map(visible).collect();
    let number = location.line.to_string();
    let gutter = " ".repeat(number.len());
    let indent = " ".repeat(left.width());
    let _ =
        write!(text, "\n  at {location}\n    {number} | {left}{right}\n    {gutter} | {indent}^");
}

/// Appends the trace. Without `--show-trace`, only a few notes and frames in the user's code
/// are shown, each once, followed by the number of hidden frames.
fn write_frames(interp: &Interpreter, text: &mut String, details: &ErrorDetails, primary_pos: Pos) {
    let show_all = interp.options.show_trace;
    let mut seen = HashSet::from([primary_pos, details.pos]);
    let mut notes = HashSet::new();
    let mut shown = 0;
    let mut hidden = details.dropped_frames;
    for frame in &details.frames {
        let is_new_position = seen.insert(frame.pos);
        let wanted = match &frame.activity {
            FrameKind::Note(note) => show_all || notes.insert(note),
            _ if frame.pos == Pos::NONE || (frame.pos == details.pos && shown == 0) => continue,
            _ => show_all || (is_new_position && is_in_user_code(interp, frame.pos)),
        };
        if wanted && (show_all || shown < BRIEF_FRAMES) {
            write_frame(interp, text, frame);
            shown += 1;
        } else if frame.pos != primary_pos {
            hidden += 1;
        }
    }
    if hidden > 0 {
        let frames = if hidden == 1 { "frame" } else { "frames" };
        let advice = if show_all { "" } else { "; --show-trace shows them" };
        let _ = write!(text, "\n  ({hidden} more {frames}{advice})");
    }
}

fn write_frame(interp: &Interpreter, text: &mut String, frame: &TraceFrame) {
    let _ = match &frame.activity {
        FrameKind::Call(Symbol::EMPTY) => write!(text, "\n  while calling a function"),
        FrameKind::Call(name) => {
            write!(text, "\n  while calling '{}'", interp.symbol_text(*name))
        }
        FrameKind::Builtin(name) => write!(text, "\n  while calling the builtin '{name}'"),
        FrameKind::Attribute(name) => {
            write!(text, "\n  while evaluating the attribute '{}'", interp.symbol_text(*name))
        }
        FrameKind::Note(note) => write!(text, "\n  {note}"),
    };
    if let Some(location) = interp.sources.locate(frame.pos) {
        let _ = write!(text, " at {location}");
    }
}

/// Appends the path from the printed value to the member that failed, unless that path has only
/// list indices.
fn write_attribute_path(interp: &Interpreter, text: &mut String, steps: &[ValuePathStep]) {
    if !steps.iter().any(|step| matches!(step, ValuePathStep::Name(_))) {
        return;
    }
    let step_text = |step: &ValuePathStep| match *step {
        ValuePathStep::Name(name) => {
            attribute_name(interp.symbol_text(name)).to_str_lossy().into_owned()
        }
        ValuePathStep::Index(index) => index.to_string(),
    };
    let path: Vec<String> = steps.iter().rev().take(MAX_PATH_STEPS).map(step_text).collect();
    let more = if steps.len() > MAX_PATH_STEPS { ".…" } else { "" };
    let _ = write!(text, "\n  in the value at {}{more}", path.join("."));
}
