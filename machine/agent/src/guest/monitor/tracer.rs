//! Watches that stop a thread, with the processor's breakpoints. A process is traced only while it
//! has a watched file mapped, or is about to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};
use std::rc::Rc;

use store_agent::monitoring::{Point, Watch};

use super::doorbell::Doorbell;
use super::holds::Hold;
use super::passing::{Call, Place};
use super::programs::{living, program, threads};
use super::tally::Tally;
use super::tracee::{BREAKPOINTS, Tracee};
use crate::{Context, Result, system};

pub(super) struct Tracer {
    watches: Vec<Rc<Watch>>,
    pub(super) processes: HashMap<u32, Process>,
    pub(super) threads: HashMap<Tracee, Thread>,
    pub(super) holds: BTreeMap<u32, Hold>,
    pub(super) last_hold: u32,
    /// For requests that have waited for a thread.
    pub(super) answers: Vec<(u32, Result<i32>)>,
    doorbell: Option<Doorbell>,
    /// Is readable when a thread has stopped.
    stops: File,
}

pub(super) struct Process {
    pub program: Rc<str>,
    pub places: Vec<Place>,
}

#[derive(Default)]
pub(super) struct Thread {
    pub pid: u32,
    /// `None` while it runs.
    pub stop: Option<Stop>,
    /// The innermost is last.
    pub calls: Vec<Call>,
    /// As they are set in it.
    pub breakpoints: Vec<u64>,
    /// It has opened a watched file, and is followed until it has mapped what it wants of that.
    is_loading: bool,
}

/// What is owed to a thread that has stopped.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stop {
    /// This signal, or none for zero.
    Signal(i32),
    /// To stay stopped until a SIGCONT.
    Group,
    /// A look at the breakpoint that it has reached.
    Breakpoint,
}

impl Tracer {
    pub(super) fn new() -> Result<Self> {
        // SAFETY: the set is initialised before it is used, and a descriptor that comes back is ours.
        let stops = unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            libc::sigaddset(&mut set, libc::SIGCHLD);
            libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
            match libc::signalfd(-1, &set, libc::SFD_NONBLOCK | libc::SFD_CLOEXEC) {
                ..0 => return Err(io::Error::last_os_error()).to("hear of stops"),
                descriptor => File::from_raw_fd(descriptor),
            }
        };
        let (watches, processes, threads, holds, last_hold, answers, doorbell) = Default::default();
        Ok(Self { watches, processes, threads, holds, last_hold, answers, doorbell, stops })
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.doorbell.iter().map(Doorbell::as_fd).chain([self.stops.as_fd()])
    }

    pub(super) fn add(&mut self, watch: Rc<Watch>, tally: &Tally) -> Result<()> {
        self.watches.push(watch.clone());
        self.check_room()?;
        let needs = "hear of later processes, which takes CONFIG_FANOTIFY_ACCESS_PERMISSIONS";
        let doorbell = self.doorbell.take().map_or_else(Doorbell::new, Ok).to(needs)?;
        self.doorbell.insert(doorbell).mark(&watch.path, true).to(needs)?;
        // One that forks before it is seized leaves a child that was not listed.
        let mut seen = BTreeSet::new();
        loop {
            let new: Vec<_> = system::processes().filter(|(pid, _)| seen.insert(*pid)).collect();
            let users = new.into_iter().map(|(pid, _)| pid).filter(|&pid| {
                tally.allows(watch.id, &program(pid))
                    && Tracee(living(pid)).maps().contains(&watch.path)
            });
            match &users.collect::<Vec<_>>()[..] {
                [] => return Ok(()),
                users => users.iter().try_for_each(|&pid| self.attach(pid, tally))?,
            }
        }
    }

    /// What it holds stays held.
    pub(super) fn remove(&mut self, id: u32) {
        let Some(watch) = self.watches.extract_if(.., |it| it.id == id).next() else { return };
        if self.watches.iter().all(|other| other.path != watch.path) {
            self.doorbell.iter().for_each(|it| drop(it.mark(&watch.path, false)));
        }
        self.threads.values_mut().for_each(|it| it.calls.retain(|call| call.place.watch.id != id));
        for (pid, process) in &mut self.processes {
            if process.places.extract_if(.., |place| place.watch.id == id).count() > 0 {
                interrupt(&self.threads, *pid);
            }
        }
    }

    pub(super) fn attend(&mut self, tally: &mut Tally) {
        if let Some(visitor) = self.doorbell.as_ref().and_then(Doorbell::visitor) {
            self.receive(Tracee(visitor), tally);
            self.doorbell.iter().for_each(Doorbell::let_in);
        }
        let _ = self.stops.read(&mut [0; size_of::<libc::signalfd_siginfo>()]);
        // Each may stop again at once, and requests are waiting too.
        let mut stops = Vec::new();
        let mut status = 0;
        // SAFETY: it writes only `status`.
        let wait =
            |status: &mut i32| unsafe { libc::waitpid(-1, status, libc::__WALL | libc::WNOHANG) };
        while let tid @ 1.. = wait(&mut status) {
            stops.push((Tracee(tid as u32), status));
        }
        for (tracee, status) in stops {
            match libc::WIFSTOPPED(status) {
                true => self.stopped(tracee, libc::WSTOPSIG(status), status >> 16, tally),
                false => self.forget(tracee, tally),
            }
        }
    }

    pub(super) fn take_answers(&mut self) -> Vec<(u32, Result<i32>)> {
        std::mem::take(&mut self.answers)
    }

    /// Lets a thread that has stopped go on, unless it is held.
    pub(super) fn settle(&mut self, tracee: Tracee, tally: &mut Tally) {
        let Some(&Thread { pid, stop, .. }) = self.threads.get(&tracee) else { return };
        if stop == Some(Stop::Breakpoint) && !self.is_held(tracee) {
            self.pass(tracee, tally);
        }
        let is_held = self.is_held(tracee);
        let is_loading = self.threads.values().any(|it| it.pid == pid && it.is_loading);
        let thread = self.threads.get_mut(&tracee).expect("it is traced");
        let Some(stop) = thread.stop.take_if(|_| !is_held) else { return };
        let wanted = super::passing::breakpoints(&self.processes[&pid].places, &thread.calls);
        if wanted != thread.breakpoints {
            tracee.set_breakpoints(&wanted);
        }
        thread.breakpoints = wanted;
        let signal = if let Stop::Signal(signal) = stop { signal } else { 0 };
        if thread.breakpoints.is_empty() && !is_loading && !tracee.has_breakpoint_pending() {
            tracee.go(libc::PTRACE_DETACH, signal);
            return self.forget(tracee, tally);
        }
        match stop {
            Stop::Group => tracee.go(libc::PTRACE_LISTEN, 0),
            _ if thread.is_loading => tracee.go(libc::PTRACE_SYSCALL, signal),
            _ => tracee.go(libc::PTRACE_CONT, signal),
        }
    }

    fn check_room(&self) -> Result<()> {
        let sites =
            || self.watches.iter().flat_map(|it| it.plan.sites.iter().map(move |site| (it, site)));
        let places: BTreeSet<_> =
            sites().map(|(watch, site)| (&watch.path, site.origin())).collect();
        let returns =
            sites().flat_map(|(_, site)| &site.stages).any(|it| it.point == Point::Return);
        match places.len() + usize::from(returns) {
            ..=BREAKPOINTS => Ok(()),
            count => Err(format!(
                "watches that suspend, or that read a floating-point register, would then take {count} \
                 of the processor's {BREAKPOINTS} breakpoints: one for each copy of their code, and one \
                 for all returns; remove() another, or name fewer copies"
            )),
        }
    }

    /// For a thread that opens a watched file.
    fn receive(&mut self, tracee: Tracee, tally: &Tally) {
        let Some(pid) = tracee.status("Tgid") else { return };
        let is_agent = rustix::process::getppid().is_some_and(|it| it.as_raw_pid() as u32 == pid);
        if !is_agent && self.attach(pid, tally).is_ok() {
            self.threads.entry(tracee).and_modify(|thread| thread.is_loading = true);
        }
    }

    fn attach(&mut self, pid: u32, tally: &Tally) -> Result<()> {
        // A thread that is not yet seized may start another.
        let mut seen = BTreeSet::new();
        loop {
            let new: Vec<_> = threads(pid).filter(|tid| seen.insert(*tid)).map(Tracee).collect();
            if new.is_empty() {
                self.survey(Tracee(living(pid)), pid, tally);
                return Ok(());
            }
            for tracee in new {
                let other = tracee.seize().err().map(|_| tracee.status("TracerPid").unwrap_or(0));
                match other {
                    // It has ended.
                    Some(0) => {}
                    Some(other) if other != std::process::id() => {
                        let (program, tracer) = (program(pid), program(other));
                        return Err(format!(
                            "{program} ({pid}) is being traced by {tracer} already"
                        ));
                    }
                    _ => {
                        self.admit(tracee, pid, tally);
                        tracee.interrupt();
                    }
                }
            }
        }
    }

    fn admit(&mut self, tracee: Tracee, pid: u32, tally: &Tally) {
        self.threads.entry(tracee).or_insert(Thread { pid, ..Thread::default() });
        if !self.processes.contains_key(&pid) {
            self.survey(tracee, pid, tally);
        }
    }

    /// Finds where the watched code is in a process.
    fn survey(&mut self, tracee: Tracee, pid: u32, tally: &Tally) {
        if self.threads.values().any(|thread| thread.pid == pid) {
            let (program, maps) = (program(tracee.0), tracee.maps());
            let allowed = self.watches.iter().filter(|watch| tally.allows(watch.id, &program));
            let places = allowed.flat_map(|watch| Place::all(watch, &maps)).collect();
            self.processes.insert(pid, Process { program, places });
        }
    }

    fn stopped(&mut self, tracee: Tracee, signal: i32, event: i32, tally: &mut Tally) {
        let known = self.threads.get(&tracee).map(|thread| thread.pid);
        let Some(pid) = known.or_else(|| tracee.status("Tgid")) else { return };
        if event == libc::PTRACE_EVENT_EXEC {
            // Its other threads are gone, and so are its breakpoints.
            self.forget_process(pid);
        }
        self.admit(tracee, pid, tally);
        let stop = match (event, signal) {
            (0, libc::SIGTRAP) if tracee.is_at_breakpoint() => Stop::Breakpoint,
            (0, _) if signal == libc::SIGTRAP | 0x80 => self.follow(tracee, pid, tally),
            (0, _) => Stop::Signal(signal),
            (libc::PTRACE_EVENT_STOP, _) if signal != libc::SIGTRAP => Stop::Group,
            _ => Stop::Signal(0),
        };
        self.threads.entry(tracee).and_modify(|thread| thread.stop = Some(stop));
        if !self.follow_call(tracee, stop, tally) {
            self.settle(tracee, tally);
        }
    }

    /// At a system call of a thread that is loading. ld.so closes a library once it has mapped it.
    fn follow(&mut self, tracee: Tracee, pid: u32, tally: &Tally) -> Stop {
        if tracee.registers().is_ok_and(|it| it.orig_rax == libc::SYS_close as u64) {
            self.threads.entry(tracee).and_modify(|thread| thread.is_loading = false);
            self.survey(tracee, pid, tally);
            interrupt(&self.threads, pid);
        }
        Stop::Signal(0)
    }

    fn forget(&mut self, tracee: Tracee, tally: &mut Tally) {
        let Some(Thread { pid, .. }) = self.threads.remove(&tracee) else { return };
        if self.threads.values().all(|thread| thread.pid != pid) {
            self.processes.remove(&pid);
        }
        if self.drop_holds(|hold| hold.tracee == tracee) {
            self.settle_all(pid, tally);
        }
    }

    fn forget_process(&mut self, pid: u32) {
        self.threads.retain(|_, thread| thread.pid != pid);
        self.processes.remove(&pid);
        self.drop_holds(|hold| hold.pid == pid);
    }
}

/// Has the threads of a process that are running stop.
pub(super) fn interrupt(threads: &HashMap<Tracee, Thread>, pid: u32) {
    let running = threads.iter().filter(|(_, it)| it.pid == pid && it.stop.is_none());
    running.for_each(|(tracee, _)| tracee.interrupt());
}
