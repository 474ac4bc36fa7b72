//! Implements the watches that need ptrace: those that suspend a thread, and those that a uprobe
//! cannot serve.
//!
//! A *watch* is a breakpoint that a test script sets on a function or a source line. Each time that
//! a thread gets there is a *hit*. A *site* is one copy of the watched code, of which an inlined
//! function has several.
//!
//! The tracer uses the processor's hardware breakpoints. It stays attached to a process only while
//! that process has a watched file mapped, or is about to map one.
//!
//! A hit that suspends a thread creates a *hold*. During a hold, the host can run a *probe*, which
//! is a debugger session on that thread.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};
use std::rc::Rc;

use store_agent::MAX_CHUNK_SIZE;
use store_agent::monitoring::{Hit, HoldRequest, StagePoint, Watch};

use super::calls::{self, MappedSite, TracedCall};
use super::hits::HitCollector;
use super::holds::{DebugSession, Hold, MonitorResponse, set_registers};
use super::open_gate::OpenGate;
use super::programs::{live_thread, program, threads};
use super::tracee::{FLOATING, GENERAL, MAX_BREAKPOINTS, Tracee};
use crate::{OperationContext, Result, system};

const PROCESS_ENDED: &str = "the process has ended";
/// The signals that end a function call which a probe has started.
const FAULT_SIGNALS: [i32; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGABRT];
/// With `PTRACE_O_TRACESYSGOOD`, the kernel reports a stop at a system call as this signal.
const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;

/// The watches that use ptrace, and the threads that are traced for them.
pub(super) struct Tracer {
    watches: Vec<Rc<Watch>>,
    processes: HashMap<u32, TracedProcess>,
    threads: HashMap<Tracee, TracedThread>,
    /// The current holds, by their IDs.
    holds: BTreeMap<u32, Hold>,
    last_hold_id: u32,
    /// The IDs and results of the requests that have waited for a thread to stop.
    completed_requests: Vec<(u32, Result<i32>)>,
    /// Catches processes that open a watched file later. It is created with the first watch.
    open_gate: Option<OpenGate>,
    /// A signalfd for SIGCHLD, which the kernel sends when a traced thread stops or exits.
    sigchld: File,
}

struct TracedProcess {
    program: Rc<str>,
    /// The watched code that the process has mapped.
    sites: Vec<MappedSite>,
}

#[derive(Default)]
struct TracedThread {
    pid: u32,
    /// Why the thread is stopped, or `None` while it runs.
    stop: Option<StopKind>,
    /// The watched calls in progress, with the innermost last.
    calls: Vec<TracedCall>,
    /// The addresses that are currently in the thread's debug registers.
    breakpoints: Vec<u64>,
    /// Whether the thread has opened a watched file and may still map it. Meanwhile, the thread
    /// stops at every system call.
    is_loading: bool,
}

/// Why a thread has stopped, which determines how it must be resumed.
#[derive(Clone, Copy, PartialEq)]
enum StopKind {
    /// The thread must get this signal when it resumes. Zero means no signal.
    Signal(i32),
    /// Job control has stopped the process, and it must stay stopped until SIGCONT.
    Group,
    /// The thread is at a breakpoint that has not been handled yet.
    Breakpoint,
}

impl Tracer {
    pub(super) fn new() -> Result<Self> {
        // A signalfd receives only signals that are blocked.
        //
        // SAFETY: the set is initialised before it is used, and nothing else owns the returned
        // descriptor.
        let sigchld = unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            libc::sigaddset(&mut set, libc::SIGCHLD);
            libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
            match libc::signalfd(-1, &set, libc::SFD_NONBLOCK | libc::SFD_CLOEXEC) {
                ..0 => return Err(io::Error::last_os_error()).context("create a signalfd"),
                descriptor => File::from_raw_fd(descriptor),
            }
        };
        Ok(Self {
            watches: Vec::new(),
            processes: HashMap::new(),
            threads: HashMap::new(),
            holds: BTreeMap::new(),
            last_hold_id: 0,
            completed_requests: Vec::new(),
            open_gate: None,
            sigchld,
        })
    }

    /// Returns the descriptors that become readable when [`Self::handle_events`] has work to do.
    pub(super) fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.open_gate.iter().map(OpenGate::as_fd).chain([self.sigchld.as_fd()])
    }

    /// Adds a watch, and attaches to all processes that have its file mapped.
    pub(super) fn add(&mut self, watch: Rc<Watch>, hits: &HitCollector) -> Result<()> {
        self.watches.push(watch.clone());
        self.check_breakpoint_limit()?;
        let operation = "detect new processes, which needs CONFIG_FANOTIFY_ACCESS_PERMISSIONS";
        let open_gate = match self.open_gate.take() {
            Some(open_gate) => open_gate,
            None => OpenGate::new().context(operation)?,
        };
        self.open_gate.insert(open_gate).mark(&watch.path, true).context(operation)?;
        // A process may fork before it is attached, so the search repeats until it finds nothing
        // new.
        let mut seen = BTreeSet::new();
        loop {
            let new: Vec<_> = system::processes().filter(|(pid, _)| seen.insert(*pid)).collect();
            let pids = new.into_iter().map(|(pid, _)| pid).filter(|&pid| {
                hits.allows(watch.id, &program(pid))
                    && Tracee(live_thread(pid)).maps().contains(&watch.path)
            });
            let pids: Vec<_> = pids.collect();
            if pids.is_empty() {
                return Ok(());
            }
            for pid in pids {
                self.attach(pid, hits)?;
            }
        }
    }

    /// Removes a watch's breakpoints. The threads that the watch holds stay suspended.
    pub(super) fn remove(&mut self, id: u32) {
        let Some(watch) = self.watches.extract_if(.., |watch| watch.id == id).next() else {
            return;
        };
        if self.watches.iter().all(|other| other.path != watch.path)
            && let Some(open_gate) = &self.open_gate
        {
            let _ = open_gate.mark(&watch.path, false);
        }
        for thread in self.threads.values_mut() {
            thread.calls.retain(|call| call.mapped.watch.id != id);
        }
        for (pid, process) in &mut self.processes {
            if process.sites.extract_if(.., |site| site.watch.id == id).count() > 0 {
                // Debug registers can be changed only while their thread is stopped.
                interrupt_process(&self.threads, *pid);
            }
        }
    }

    /// Handles a thread that is opening a watched file, and all threads that have stopped or
    /// exited.
    pub(super) fn handle_events(&mut self, hits: &mut HitCollector) {
        if let Some(tid) = self.open_gate.as_ref().and_then(OpenGate::blocked_thread) {
            self.attach_to_opener(Tracee(tid), hits);
            if let Some(open_gate) = &self.open_gate {
                open_gate.unblock();
            }
        }
        let _ = self.sigchld.read(&mut [0; size_of::<libc::signalfd_siginfo>()]);
        // All statuses are collected before any thread is resumed. A resumed thread may stop again
        // at once, which would keep this loop from ever returning to the host's requests.
        let mut statuses = Vec::new();
        let mut status = 0;
        // SAFETY: the call writes only to `status`.
        let wait =
            |status: &mut i32| unsafe { libc::waitpid(-1, status, libc::__WALL | libc::WNOHANG) };
        while let tid @ 1.. = wait(&mut status) {
            statuses.push((Tracee(tid as u32), status));
        }
        for (tracee, status) in statuses {
            if libc::WIFSTOPPED(status) {
                self.handle_stop(tracee, libc::WSTOPSIG(status), status >> 16, hits);
            } else {
                self.forget_thread(tracee, hits);
            }
        }
    }

    /// Takes the results of the requests that were answered with [`MonitorResponse::Later`].
    pub(super) fn take_completed_requests(&mut self) -> Vec<(u32, Result<i32>)> {
        std::mem::take(&mut self.completed_requests)
    }

    /// Serves the request `request_id`, which concerns the hold `hold_id`.
    pub(super) fn serve_hold_request(
        &mut self,
        request_id: u32,
        hold_id: u32,
        request: HoldRequest,
        hits: &mut HitCollector,
    ) -> Result<MonitorResponse> {
        if request == HoldRequest::Resume {
            if let Some(hold) = self.holds.get_mut(&hold_id) {
                hold.is_released = true;
            }
            self.release(|hold| hold.is_released, hits);
            return Ok(MonitorResponse::Done);
        }
        let hold = self.holds.get_mut(&hold_id).ok_or(PROCESS_ENDED)?;
        let tracee = hold.tracee;
        let thread = self.threads.get_mut(&tracee).ok_or(PROCESS_ENDED)?;
        let done = |result: io::Result<()>| {
            result.map(|()| MonitorResponse::Done).map_err(|_| PROCESS_ENDED.into())
        };
        match (request, &mut hold.probe) {
            (HoldRequest::Begin, None) if thread.stop.is_some() => {
                hold.probe = Some(DebugSession::begin(tracee).map_err(|_| PROCESS_ENDED)?);
                Ok(MonitorResponse::Bytes(tracee.maps().into()))
            }
            (HoldRequest::End { .. }, Some(probe)) if !probe.waiting_requests.is_empty() => {
                probe.waiting_requests.push(request_id);
                hold.abort_call();
                Ok(MonitorResponse::Later)
            }
            (HoldRequest::End { undo }, _) => done(hold.end_probe(undo)),
            (_, None) | (HoldRequest::Begin | HoldRequest::Resume, _) => {
                Err("another probe of this thread is in progress".into())
            }
            (HoldRequest::Registers, _) => {
                let sets =
                    [GENERAL, FLOATING].map(|set| tracee.register_set(set).unwrap_or_default());
                Ok(MonitorResponse::Bytes(sets.concat()))
            }
            (HoldRequest::SetRegisters(bytes), _) => {
                let (general, floating) = bytes.split_at(GENERAL.size.min(bytes.len()));
                done(set_registers(tracee, general, floating))
            }
            (HoldRequest::Peek { address, length }, _) => {
                let bytes = tracee.peek(address, MAX_CHUNK_SIZE.min(length as usize));
                Ok(MonitorResponse::Bytes(bytes.unwrap_or_default()))
            }
            (HoldRequest::Poke { address, bytes }, _) => {
                tracee.poke(address, &bytes).context("write to the process's memory")?;
                Ok(MonitorResponse::Done)
            }
            (HoldRequest::Run, Some(probe)) => {
                probe.waiting_requests.push(request_id);
                thread.stop = None;
                thread.breakpoints.clear();
                tracee.set_breakpoints(&[]);
                tracee.resume(libc::PTRACE_CONT, 0);
                Ok(MonitorResponse::Later)
            }
        }
    }

    /// Ends the selected holds. A hold whose probe is running a function call ends once that call
    /// has stopped.
    pub(super) fn release(&mut self, is_selected: impl Fn(&Hold) -> bool, hits: &mut HitCollector) {
        for hold in self.holds.values_mut().filter(|hold| is_selected(hold)) {
            hold.is_released = true;
            hold.abort_call();
        }
        let is_over = |_: &u32, hold: &mut Hold| hold.is_released && !hold.is_calling();
        for (_, mut hold) in self.holds.extract_if(.., is_over).collect::<Vec<_>>() {
            hold.finish();
            self.resume_process(hold.pid, hits);
        }
    }

    fn is_held(&self, tracee: Tracee) -> bool {
        let pid = self.threads[&tracee].pid;
        self.holds
            .values()
            .any(|hold| hold.tracee == tracee || hold.holds_process && hold.pid == pid)
    }

    /// Resumes the stopped threads of a process. Threads at a breakpoint come last, because their
    /// hits may suspend the whole process again.
    fn resume_process(&mut self, pid: u32, hits: &mut HitCollector) {
        let mut order = Vec::new();
        for (tracee, thread) in &self.threads {
            if thread.pid == pid && thread.stop.is_some() {
                let is_at_breakpoint = thread.stop == Some(StopKind::Breakpoint);
                order.push((is_at_breakpoint, tracee.0));
            }
        }
        order.sort();
        for (_, tid) in order {
            self.resume_unless_held(Tracee(tid), hits);
        }
    }

    /// Handles the breakpoint at which a thread has stopped, if any, and resumes the thread unless
    /// it is held. Detaches from a thread that needs no breakpoints any more.
    fn resume_unless_held(&mut self, tracee: Tracee, hits: &mut HitCollector) {
        let Some(&TracedThread { pid, stop, .. }) = self.threads.get(&tracee) else { return };
        if stop == Some(StopKind::Breakpoint) && !self.is_held(tracee) {
            self.handle_breakpoint(tracee, hits);
        }
        let is_held = self.is_held(tracee);
        let is_loading = self.threads.values().any(|thread| thread.pid == pid && thread.is_loading);
        let thread = self.threads.get_mut(&tracee).expect("the thread is traced");
        if is_held {
            return;
        }
        let Some(stop) = thread.stop.take() else { return };
        let wanted = calls::breakpoints(&self.processes[&pid].sites, &thread.calls);
        if wanted != thread.breakpoints {
            tracee.set_breakpoints(&wanted);
        }
        thread.breakpoints = wanted;
        let signal = if let StopKind::Signal(signal) = stop { signal } else { 0 };
        if thread.breakpoints.is_empty() && !is_loading && !tracee.has_breakpoint_pending() {
            tracee.resume(libc::PTRACE_DETACH, signal);
            return self.forget_thread(tracee, hits);
        }
        match stop {
            // `PTRACE_LISTEN` keeps the thread stopped, and reports when SIGCONT arrives.
            StopKind::Group => tracee.resume(libc::PTRACE_LISTEN, 0),
            _ if thread.is_loading => tracee.resume(libc::PTRACE_SYSCALL, signal),
            _ => tracee.resume(libc::PTRACE_CONT, signal),
        }
    }

    /// Handles a thread at a breakpoint. A watch may read values at several points of one call,
    /// such as its entry and its return. At the last point, this records the hit, and creates a
    /// hold if the watch suspends threads.
    fn handle_breakpoint(&mut self, tracee: Tracee, hits: &mut HitCollector) {
        let thread = self.threads.get_mut(&tracee).expect("the thread is traced");
        thread.stop = Some(StopKind::Signal(0));
        let Ok(registers) = tracee.registers() else { return };
        let pid = thread.pid;
        let process = &self.processes[&pid];
        for call in calls::advance(tracee, &registers, &process.sites, &mut thread.calls) {
            let watch = call.mapped.watch;
            let hold_id = watch.suspend.map(|_| self.last_hold_id + 1);
            let hit =
                Hit { time: super::now(), pid, tid: tracee.0, values: call.values, hold: hold_id };
            if hits.record_hit(watch.id, &process.program, hit)
                && let Some(hold_id) = hold_id
            {
                self.last_hold_id = hold_id;
                let hold = Hold::new(&watch, tracee, pid);
                if hold.holds_process {
                    interrupt_process(&self.threads, pid);
                }
                self.holds.insert(hold_id, hold);
            }
        }
    }

    /// Fails if the watches could need more breakpoints than the processor has.
    fn check_breakpoint_limit(&self) -> Result<()> {
        let mut origins = BTreeSet::new();
        let mut watches_returns = false;
        for watch in &self.watches {
            for site in &watch.plan.sites {
                origins.insert((&watch.path, site.origin()));
                watches_returns |=
                    site.stages.iter().any(|stage| stage.point == StagePoint::Return);
            }
        }
        let count = origins.len() + usize::from(watches_returns);
        if count > MAX_BREAKPOINTS {
            return Err(format!(
                "watches that suspend, or that read a floating-point register, would then take {count} \
                 of the processor's {MAX_BREAKPOINTS} breakpoints: one for each copy of their code, and one \
                 for all returns; remove() another, or name fewer copies"
            ));
        }
        Ok(())
    }

    /// Attaches to the process of a thread that is opening a watched file, unless that process is
    /// the agent. The agent is our program that has started the tracer's process, and it opens
    /// watched files to send them to the host.
    fn attach_to_opener(&mut self, tracee: Tracee, hits: &HitCollector) {
        let Some(pid) = tracee.status("Tgid") else { return };
        let is_agent =
            rustix::process::getppid().is_some_and(|parent| parent.as_raw_pid() as u32 == pid);
        if !is_agent && self.attach(pid, hits).is_ok() {
            self.threads.entry(tracee).and_modify(|thread| thread.is_loading = true);
        }
    }

    /// Attaches to all threads of a process, and interrupts them so that their breakpoints can be
    /// set.
    fn attach(&mut self, pid: u32, hits: &HitCollector) -> Result<()> {
        // A thread may start another before it is attached, so the search repeats until it finds
        // nothing new.
        let mut seen = BTreeSet::new();
        loop {
            let new: Vec<_> = threads(pid).filter(|tid| seen.insert(*tid)).map(Tracee).collect();
            if new.is_empty() {
                self.locate_sites(Tracee(live_thread(pid)), pid, hits);
                return Ok(());
            }
            for tracee in new {
                // `PTRACE_SEIZE` fails for a thread that has exited, or that already has a tracer,
                // which may be this process.
                let other = tracee.seize().err().map(|_| tracee.status("TracerPid").unwrap_or(0));
                match other {
                    // The thread has exited.
                    Some(0) => {}
                    Some(other) if other != std::process::id() => {
                        let tracer = program(other);
                        let program = program(pid);
                        return Err(format!(
                            "{program} ({pid}) is being traced by {tracer} already"
                        ));
                    }
                    _ => {
                        self.register_thread(tracee, pid, hits);
                        tracee.interrupt();
                    }
                }
            }
        }
    }

    fn register_thread(&mut self, tracee: Tracee, pid: u32, hits: &HitCollector) {
        self.threads.entry(tracee).or_insert(TracedThread { pid, ..TracedThread::default() });
        if !self.processes.contains_key(&pid) {
            self.locate_sites(tracee, pid, hits);
        }
    }

    /// Finds the watched code in the memory mappings of a traced process.
    fn locate_sites(&mut self, tracee: Tracee, pid: u32, hits: &HitCollector) {
        if self.threads.values().any(|thread| thread.pid == pid) {
            let program = program(tracee.0);
            let maps = tracee.maps();
            let allowed = self.watches.iter().filter(|watch| hits.allows(watch.id, &program));
            let sites = allowed.flat_map(|watch| MappedSite::find_all(watch, &maps)).collect();
            self.processes.insert(pid, TracedProcess { program, sites });
        }
    }

    /// Handles a ptrace stop. `event` is a `PTRACE_EVENT_*` number, or zero for a signal or a
    /// system call.
    fn handle_stop(&mut self, tracee: Tracee, signal: i32, event: i32, hits: &mut HitCollector) {
        let known = self.threads.get(&tracee).map(|thread| thread.pid);
        let Some(pid) = known.or_else(|| tracee.status("Tgid")) else { return };
        if event == libc::PTRACE_EVENT_EXEC {
            // An `exec` ends the process's other threads, and clears its debug registers.
            self.forget_process(pid);
        }
        self.register_thread(tracee, pid, hits);
        let stop = match (event, signal) {
            (0, libc::SIGTRAP) if tracee.is_at_breakpoint() => StopKind::Breakpoint,
            (0, SYSCALL_STOP) => self.handle_syscall_stop(tracee, pid, hits),
            (0, _) => StopKind::Signal(signal),
            (libc::PTRACE_EVENT_STOP, _) if signal != libc::SIGTRAP => StopKind::Group,
            _ => StopKind::Signal(0),
        };
        self.threads.entry(tracee).and_modify(|thread| thread.stop = Some(stop));
        if !self.handle_stop_in_probe(tracee, stop, hits) {
            self.resume_unless_held(tracee, hits);
        }
    }

    /// Handles a stop of a thread that is running a probe's function call. Returns false, and does
    /// nothing, for any other thread.
    fn handle_stop_in_probe(
        &mut self,
        tracee: Tracee,
        stop: StopKind,
        hits: &mut HitCollector,
    ) -> bool {
        let Some(hold) =
            self.holds.values_mut().find(|hold| hold.tracee == tracee && hold.is_calling())
        else {
            return false;
        };
        let probe = hold.probe.as_mut().expect("a hold that is calling has a probe");
        let thread = self.threads.entry(tracee);
        let signal = if let StopKind::Signal(signal) = stop { signal } else { 0 };
        let is_call_over = FAULT_SIGNALS.contains(&signal) || signal == 0 && probe.is_aborted;
        if !is_call_over {
            thread.and_modify(|thread| thread.stop = None);
            tracee.resume(libc::PTRACE_CONT, signal);
            // Any ptrace stop clears a pending `PTRACE_INTERRUPT`, so it has to be repeated.
            if probe.is_aborted {
                tracee.interrupt();
            }
            return true;
        }
        thread.and_modify(|thread| thread.stop = Some(StopKind::Signal(0)));
        self.completed_requests.extend(probe.waiting_requests.drain(..).map(|id| (id, Ok(signal))));
        if probe.is_aborted {
            let _ = hold.end_probe(true);
            self.release(|hold| hold.is_released, hits);
        }
        true
    }

    /// Handles a system call of a thread that is loading a watched file. The dynamic linker closes
    /// a library once it has mapped it, so the watched code can be located after `close`.
    fn handle_syscall_stop(&mut self, tracee: Tracee, pid: u32, hits: &HitCollector) -> StopKind {
        if tracee.registers().is_ok_and(|registers| registers.orig_rax == libc::SYS_close as u64) {
            self.threads.entry(tracee).and_modify(|thread| thread.is_loading = false);
            self.locate_sites(tracee, pid, hits);
            interrupt_process(&self.threads, pid);
        }
        StopKind::Signal(0)
    }

    /// Discards the state of a thread that has exited or been detached.
    fn forget_thread(&mut self, tracee: Tracee, hits: &mut HitCollector) {
        let Some(TracedThread { pid, .. }) = self.threads.remove(&tracee) else { return };
        if self.threads.values().all(|thread| thread.pid != pid) {
            self.processes.remove(&pid);
        }
        if self.drop_holds(|hold| hold.tracee == tracee) {
            self.resume_process(pid, hits);
        }
    }

    fn forget_process(&mut self, pid: u32) {
        self.threads.retain(|_, thread| thread.pid != pid);
        self.processes.remove(&pid);
        self.drop_holds(|hold| hold.pid == pid);
    }

    /// Removes the selected holds, whose threads no longer exist, and fails their pending requests.
    /// Returns whether there were any such holds.
    fn drop_holds(&mut self, is_selected: impl Fn(&Hold) -> bool) -> bool {
        let mut has_dropped = false;
        for (_, hold) in self.holds.extract_if(.., |_, hold| is_selected(hold)) {
            has_dropped = true;
            if let Some(probe) = hold.probe {
                for id in probe.waiting_requests {
                    self.completed_requests.push((id, Err(PROCESS_ENDED.into())));
                }
            }
        }
        has_dropped
    }
}

/// Asks all running threads of a process to stop.
fn interrupt_process(threads: &HashMap<Tracee, TracedThread>, pid: u32) {
    for (tracee, thread) in threads {
        if thread.pid == pid && thread.stop.is_none() {
            tracee.interrupt();
        }
    }
}
