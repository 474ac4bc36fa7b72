//! Tells what has changed in the machine, and takes changes to files back.

mod difference;
mod dump;
mod facts;
mod firewall;
mod kernel;
mod network;
mod restore;
mod scan;
mod tree;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use store_agent::CHUNK;
use store_agent::tracking::{Change, DESK, Ignore, Sight, Subject, Tracking, matches};

use self::facts::Facts;
use self::scan::Scanner;
use self::tree::Node;
use crate::bus::ask;
use crate::{Agent, Context, Result, system};

const CHANGES_TOLD: usize = 200;
/// How long a look waits for programs to come to rest, if one has come or gone, and otherwise.
const STARTING: Duration = Duration::from_secs(3);
const RUNNING: Duration = Duration::from_millis(100);
const GLANCE: Duration = Duration::from_millis(3);

#[derive(Default)]
pub(crate) struct Tracker(Mutex<Option<State>>);

struct State {
    noise: Noise,
    scanner: Scanner,
    last: View,
    marks: Vec<View>,
}

#[derive(Clone)]
struct View {
    files: Arc<Node>,
    facts: Facts,
}

struct Noise(Vec<Ignore>);

impl Tracker {
    pub(crate) fn serve(&self, agent: &Agent, id: u32, request: Tracking) -> Result<i32> {
        let state = &mut *self.0.lock().unwrap();
        match (request, state.as_mut()) {
            (Tracking::Give(name, bytes), _) => {
                let write = |()| fs::write(Path::new(DESK).join(&name), bytes);
                fs::create_dir_all(DESK).and_then(write).to(format_args!("write {name}"))?;
            }
            (Tracking::Begin(noise), _) => {
                let (noise, mut scanner) = (Noise(noise), Scanner::new()?);
                let facts = settled(&noise, None)?;
                let last = View { files: scanner.scan(None, &facts)?, facts };
                *state = Some(State { noise, scanner, marks: vec![last.clone()], last });
            }
            (_, None) => return Err("nothing is being tracked".into()),
            (Tracking::Look, Some(state)) => {
                let bytes = postcard::to_stdvec(&state.look()?).to("tell the changes")?;
                bytes.chunks(CHUNK).for_each(|piece| agent.link.output(id, piece.into()));
            }
            (Tracking::Mark(number), Some(state)) => {
                state.marks.truncate(number);
                state.marks.push(state.last.clone());
            }
            (Tracking::Return(number), Some(state)) => {
                return Ok(state.go_back(number).is_none().into());
            }
        }
        Ok(0)
    }
}

impl State {
    fn look(&mut self) -> Result<Sight> {
        let facts = settled(&self.noise, Some(&self.last.facts))?;
        let now = View { files: self.scanner.scan(Some(&self.last.files), &facts)?, facts };
        let mut sight = Sight {
            is_same: true,
            has_programs: now.facts.has_programs(),
            has_new_program: now.facts.has_new_program(&self.last.facts),
            ..Sight::default()
        };
        let mut tell = |change: Change, is_folder: bool| {
            sight.is_same = false;
            match self.noise.0.iter().any(|it| it.covers(&change, is_folder)) {
                true => {}
                false if sight.changes.len() < CHANGES_TOLD => sight.changes.push(change),
                false => sight.omitted += 1,
            }
        };
        for change in self.last.facts.changes(&now.facts) {
            tell(change, false);
        }
        difference::compare(Path::new("/"), &self.last.files, &now.files, &mut tell);
        self.last = now;
        Ok(sight)
    }

    /// Only files can be put back, and not under a program that may have read them.
    fn go_back(&mut self, number: usize) -> Option<()> {
        let mark = self.marks.get(number)?.clone();
        if mark.facts.has_programs() || !mark.facts.is_like(&Facts::read(&self.noise).ok()?) {
            return None;
        }
        let now = self.scanner.scan(Some(&self.last.files), &mark.facts).ok()?;
        let has_changed_units = restore::all(&now, &mark.files).ok()?;
        if system::has_systemd() {
            ask(|bus| bus.call("ResetFailed", &[])).ok()?;
            has_changed_units.then(|| ask(|bus| bus.call("Reload", &[]))).transpose().ok()?;
        }
        self.last = View { files: self.scanner.scan(Some(&now), &mark.facts).ok()?, ..mark };
        self.marks.truncate(number);
        self.marks.push(self.last.clone());
        Some(())
    }
}

impl Noise {
    fn has(&self, subject: Subject, name: &str) -> bool {
        self.0.iter().any(|it| it.subject == subject && matches(&it.pattern, name))
    }
}

/// A command may end before what it has started is up.
fn settled(noise: &Noise, before: Option<&Facts>) -> Result<Facts> {
    let has_jobs = || system::has_systemd() && ask(|bus| bus.count("NJobs")).is_ok_and(|it| it > 0);
    let is_busy = has_jobs();
    let facts = Facts::read(noise)?;
    let limit = match before.is_some_and(|before| before.is_like(&facts)) {
        true if !facts.has_programs() && !is_busy => return Ok(facts),
        true => RUNNING,
        false => STARTING,
    };
    let (began, mut calm) = (Instant::now(), 0);
    while calm < 2 && began.elapsed() < limit {
        thread::sleep(GLANCE);
        calm = if system::is_at_rest() && !(is_busy && has_jobs()) { calm + 1 } else { 0 };
    }
    Facts::read(noise)
}
