//! Brings a machine into the state after any path, and runs actions again there.
//!
//! An assertion that holds changes nothing, so only one that fails costs a clean copy. For that, and to
//! turn to another path, the agent puts the files back. Where programs run, that is not enough: a guest is
//! then restored from a snapshot, and a container starts anew and runs the path again.

use std::collections::HashSet;
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use store_agent::tracking::{self, Change, Sight, Tracking};
use store_agent::{Command, Input};
use store_builder::{Job, tail};
use store_core::{Error, Result};
use store_driver::{Bench, Lab, Response, Saved};

use super::noise;
use super::script::{self, Action, Script};

const MACHINE: &str = "machine";
/// For the agent's own work, and for a tool to read its script.
const PATIENCE: Duration = Duration::from_secs(900);
/// How long a daemon gets to finish what an action has asked of it.
const IDLE: Duration = Duration::from_millis(600);
/// How long an idle machine is watched, to learn what its daemons change by themselves.
const WATCH: Duration = Duration::from_secs(4);
/// How often a wait checks for an interrupt.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Long enough for a clock that counts seconds to advance.
const TICK: Duration = Duration::from_millis(1100);
/// The kernel takes no argument of more than 128 KiB.
const LINE_LIMIT: usize = 100_000;

/// What a search is made on.
pub(super) trait Subject {
    /// Stops at an action that fails, and gives its place in the path.
    fn reach(&mut self, path: &[usize]) -> Result<Option<(usize, Run)>>;

    /// Runs an action of that path again, in a clean copy of its state. With `on_top`, it is run in
    /// whatever the assertion before has left. `stale` are sources that are not to be run again.
    fn assert(&mut self, action: usize, on_top: bool, stale: &dyn Fn(usize) -> bool)
    -> Result<Run>;

    /// Whether the path's last action has changed anything.
    fn has_changed(&self) -> bool;

    /// The next path is run on a new machine, and each daemon gets time to come up.
    fn begin_trial(&mut self);

    fn end_trial(&mut self);

    /// Something that is not observed has outlasted a return. From now on, there is none in place.
    fn distrust(&mut self);
}

#[derive(Clone, Default)]
pub(super) struct Run {
    pub status: i32,
    pub output: String,
    pub changes: Vec<Change>,
    pub omitted: usize,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Counts {
    /// Runs of an action in a state in which it had not run yet.
    pub runs: usize,
    /// Its other runs, to get back to a state or to confirm a finding.
    pub replays: usize,
    pub assertions: usize,
    /// Starts of a machine, and restores of one.
    pub starts: usize,
}

pub(super) struct Walker<'a> {
    job: &'a Job<'a>,
    lab: &'a Lab<'a>,
    script: &'a Script,
    actions: Vec<Action>,
    bench: Option<Bench<'a>>,
    path: Vec<usize>,
    /// The first, and that after each action of the path.
    states: Vec<State>,
    /// The machine has left the last of those.
    is_dirty: bool,
    is_patient: bool,
    is_distrusted: bool,
    /// The helper's memory as a second run would have it, and the sources that are in that.
    again: Option<(Vec<u8>, HashSet<usize>)>,
    /// What was seen to change by itself.
    restless: HashSet<(tracking::Subject, String)>,
    visited: HashSet<Vec<usize>>,
    counts: Counts,
}

#[derive(Default)]
struct State {
    memory: Vec<u8>,
    has_changed: bool,
    saved: Option<Saved>,
}

impl Run {
    pub(super) fn holds(&self) -> bool {
        self.status == 0 && self.changes.is_empty() && self.omitted == 0
    }
}

impl<'a> Walker<'a> {
    pub(super) fn new(job: &'a Job<'a>, lab: &'a Lab<'a>, script: &'a Script) -> Self {
        Self {
            job,
            lab,
            script,
            actions: script.actions.clone(),
            bench: None,
            path: Vec::new(),
            states: Vec::new(),
            is_dirty: false,
            is_patient: false,
            is_distrusted: !script.reuse_machine,
            again: None,
            restless: HashSet::new(),
            visited: HashSet::new(),
            counts: Counts::default(),
        }
    }

    /// The script's actions.
    pub(super) fn list(&mut self) -> Result<Vec<Action>> {
        if self.script.tool.is_some() {
            self.actions = self.boot()?;
        }
        Ok(self.actions.clone())
    }

    pub(super) fn counts(&self) -> Counts {
        self.counts
    }

    /// Gives the actions that the tool has found, if there is one.
    fn boot(&mut self) -> Result<Vec<Action>> {
        self.start(None)?;
        let mut actions = Vec::<Action>::new();
        if let Some(tool) = &self.script.tool {
            let (name, text) = tool.helper();
            self.track(Tracking::Give(name.into(), text.into()))?;
            let Response { status, stdout, end_of_stderr } =
                self.execute(tool.start_line(), PATIENCE)?;
            let translate = |bytes| tool.translate(&String::from_utf8_lossy(bytes));
            let listed =
                serde_json::from_str(&translate(&stdout)).ok().filter(|_| status == Some(0));
            actions = listed.ok_or_else(|| {
                let said = tail(translate(&end_of_stderr).as_bytes());
                Error::input(format!("{:?} does not take the script:{said}", tool.name))
            })?;
        }
        self.track(Tracking::Begin(noise::of(self.script)))?;
        (self.path, self.states) =
            (Vec::new(), vec![State { saved: self.save()?, ..State::default() }]);
        Ok(actions)
    }

    fn start(&mut self, from: Option<usize>) -> Result<()> {
        self.bench = None;
        self.bench =
            Some(self.lab.start(from.and_then(|depth| self.states[depth].saved.as_ref()))?);
        self.counts.starts += 1;
        Ok(())
    }

    /// Goes back to the state after so many actions, or to an earlier one.
    fn go_back(&mut self, mut depth: usize) -> Result<()> {
        if self.bench.is_some() && !self.is_dirty && depth == self.path.len() {
            return Ok(());
        }
        if self.bench.is_none()
            || self.is_distrusted
            || self.track(Tracking::Return(depth))?.status != Some(0)
        {
            let saved = self.states.iter().take(depth + 1).rposition(|it| it.saved.is_some());
            depth = saved.unwrap_or(0);
            if saved.is_some() { self.start(saved)? } else { self.boot().map(drop)? }
        }
        self.path.truncate(depth);
        self.states.truncate(depth + 1);
        self.is_dirty = false;
        Ok(())
    }

    /// `None` if it has succeeded.
    fn step(&mut self, action: usize) -> Result<Option<Run>> {
        let memory = self.states[self.path.len()].memory.clone();
        let (run, memory) = self.run(action, "first", &memory)?;
        let path = [&self.path[..], &[action]].concat();
        *if self.visited.insert(path) {
            &mut self.counts.runs
        } else {
            &mut self.counts.replays
        } += 1;
        if run.status != 0 {
            return Ok(Some(run));
        }
        let sight = self.look()?;
        // What a new daemon does while it starts must not be blamed on the next assertion.
        if sight.has_new_program || self.is_patient && sight.has_programs && !sight.is_same {
            self.look_after(2 * IDLE)?;
        }
        self.path.push(action);
        self.track(Tracking::Mark(self.path.len()))?;
        let saved = if sight.has_programs && !sight.is_same { self.save()? } else { None };
        self.states.push(State { memory, has_changed: !sight.is_same, saved });
        self.is_dirty = false;
        Ok(None)
    }

    /// Also gives the helper's memory afterwards.
    fn run(&mut self, action: usize, turn: &str, memory: &[u8]) -> Result<(Run, Vec<u8>)> {
        let (Action { name, run, .. }, tool) = (&self.actions[action], &self.script.tool);
        let line = match tool {
            None => self.plain_line(&run.trim_start_matches('\u{feff}').replace("\r\n", "\n"))?,
            Some(_) => {
                let input = [format!("{action} {turn}\n").as_bytes(), memory].concat();
                self.track(Tracking::Give("input".into(), input)).map(|_| script::step_line())?
            }
        };
        let (seconds, again) = (self.script.timeout, if turn == "again" { " again" } else { "" });
        self.is_dirty = true;
        let failed = |error: Error| {
            let before =
                Vec::from_iter(self.path.iter().map(|it| &*self.actions[*it].name)).join(", ");
            error.during(format!(
                "{name} was run{again} {}{before}",
                if before.is_empty() { "first" } else { "after " }
            ))
        };
        let response = self.execute(line, Duration::from_secs(seconds)).map_err(failed)?;
        let mut output = String::from_utf8_lossy(&response.end_of_stderr).into_owned();
        tool.iter().for_each(|tool| output = tool.translate(&output));
        let Some(status) = response.status else {
            let problem = format!("it did not end within {seconds} s{}", tail(output.as_bytes()));
            return Err(failed(Error::failure(problem))
                .hint("if it needs longer, raise `timeout` in the spec"));
        };
        Ok((Run { status, output, ..Run::default() }, response.stdout))
    }

    fn plain_line(&self, run: &str) -> Result<String> {
        if run.len() < LINE_LIMIT && !run.starts_with("#!") {
            return Ok(format!("exec >&2; {run}"));
        }
        // A process that names the desk is noise.
        self.track(Tracking::Give("../action".into(), run.into()))?;
        let start = if run.starts_with("#!") { "chmod +x $file; exec $file" } else { ". $file" };
        Ok(format!("exec >&2; file=/run/store/action; {start}"))
    }

    fn run_again(&mut self, action: usize) -> Result<Run> {
        let first = || (self.states[self.path.len()].memory.clone(), HashSet::new());
        let (memory, mut sources) = self.again.take().unwrap_or_else(first);
        let (was_dirty, began) = (self.is_dirty, Instant::now());
        let (mut run, after) = self.run(action, "again", &memory)?;
        let Sight { mut changes, omitted, has_programs, has_new_program, .. } = self.look()?;
        let is_news =
            |it: &Change, known: &HashSet<_>| !known.contains(&(it.subject, it.name.clone()));
        if has_programs && changes.iter().any(|it| is_news(it, &self.restless)) {
            let watch = WATCH.max(2 * began.elapsed());
            let idle = self.look_after(IDLE).and_then(|_| self.look_after(watch))?;
            // If the action has left a job running in the background, the later changes are the
            // action's own, unless the idle machine starts programs too.
            if !has_new_program || idle.has_new_program {
                self.restless.extend(idle.changes.into_iter().map(|it| (it.subject, it.name)));
            }
        }
        changes.retain(|it| is_news(it, &self.restless));
        (run.changes, run.omitted) = (changes, omitted);
        sources.insert(action);
        self.again = Some((if run.status == 0 { after } else { memory }, sources));
        self.is_dirty = was_dirty || !run.holds();
        Ok(run)
    }

    fn look(&self) -> Result<Sight> {
        postcard::from_bytes(&self.track(Tracking::Look)?.stdout).map_err(Error::failure)
    }

    fn look_after(&self, time: Duration) -> Result<Sight> {
        let end = Instant::now() + time;
        while Instant::now() < end {
            self.job.check_wanted()?;
            thread::sleep(POLL_INTERVAL);
        }
        self.look()
    }

    fn save(&self) -> Result<Option<Saved>> {
        self.bench.as_ref().filter(|_| self.lab.can_save()).map(Bench::save).transpose()
    }

    fn track(&self, request: Tracking) -> Result<Response> {
        let response = self.ask(Command::Track(request), PATIENCE)?;
        response
            .status
            .map(|_| response)
            .ok_or_else(|| Error::failure("the machine does not answer"))
    }

    fn execute(&self, line: String, limit: Duration) -> Result<Response> {
        self.ask(Command::Execute { line, input: Input::Nothing }, limit)
    }

    fn ask(&self, command: Command, limit: Duration) -> Result<Response> {
        self.job.check_wanted()?;
        self.bench.as_ref().expect("it has been started").ask(MACHINE, command, limit)
    }
}

impl Subject for Walker<'_> {
    fn reach(&mut self, path: &[usize]) -> Result<Option<(usize, Run)>> {
        self.again.take_if(|_| self.path != path);
        self.go_back(self.path.iter().zip(path).take_while(|(a, b)| a == b).count())?;
        while let Some(&action) = path.get(self.path.len()) {
            if let Some(run) = self.step(action)? {
                return Ok(Some((self.path.len(), run)));
            }
        }
        Ok(None)
    }

    fn assert(
        &mut self,
        action: usize,
        on_top: bool,
        stale: &dyn Fn(usize) -> bool,
    ) -> Result<Run> {
        let path = self.path.clone();
        let sources = path.iter().take_while(|it| **it != action);
        let sources = sources.filter(|it| self.actions[**it].is_source && !stale(**it));
        for next in Vec::from_iter(sources.copied()).into_iter().chain([action]) {
            if next != action && self.again.as_ref().is_some_and(|(_, done)| done.contains(&next)) {
                continue;
            }
            if !on_top && let Some((at, run)) = self.reach(&path)? {
                let name = &self.actions[path[at]].name;
                let said = tail(run.output.as_bytes());
                return Err(Error::failure(format!(
                    "{name} has failed in an order in which it had passed{said}"
                )));
            }
            on_top.then(|| thread::sleep(TICK));
            let run = self.run_again(next)?;
            if next == action {
                self.counts.assertions += 1;
                return Ok(run);
            }
        }
        unreachable!("the last is the action")
    }

    fn has_changed(&self) -> bool {
        self.states[self.path.len()].has_changed
    }

    fn begin_trial(&mut self) {
        (self.bench, self.again, self.is_patient) = (None, None, true);
        self.path.clear();
    }

    fn end_trial(&mut self) {
        self.is_patient = false;
    }

    fn distrust(&mut self) {
        self.is_distrusted = true;
    }
}
