//! Starts systemd, and leads it through a boot in two phases.
//!
//! This module is part of the *agent*, our program that runs inside each machine of a test and
//! carries out the host's requests.
//!
//! The early phase runs units that do not depend on the machine's configuration, so that machines
//! can share a snapshot of the result. The files that the configuration declares are installed
//! after that phase.
//!
//! The early phase reaches none of systemd's usual targets, such as `sysinit.target`. The second
//! phase therefore runs all remaining units in their usual order, including the user's own early
//! units.

use std::convert::Infallible;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use store_agent::{BESIDE_SYSTEMD_MODE, JOURNAL_SOCKET};

use crate::dbus::{SystemdBus, with_systemd};
use crate::mounts::{create_directory, mount};
use crate::request::ActiveRequest;
use crate::system::{self, busy_time};
use crate::{Agent, OperationContext, Result, children, container};

/// The places of systemd's program. Only older distributions need the second.
const SYSTEMD_PATHS: [&str; 2] = ["/usr/lib/systemd/systemd", "/lib/systemd/systemd"];
/// The target that the early phase of the boot starts.
const EARLY_TARGET: &str = "store-early.target";
/// The type and the mount point of file systems that the agent mounts for systemd, which would
/// otherwise start a program for each.
const API_FILE_SYSTEMS: [(&str, &str); 5] = [
    ("debugfs", "/sys/kernel/debug"),
    ("fusectl", "/sys/fs/fuse/connections"),
    ("hugetlbfs", "/dev/hugepages"),
    ("mqueue", "/dev/mqueue"),
    ("tracefs", "/sys/kernel/tracing"),
];

/// How often systemd is asked about a unit while the journal is silent about it. Each query slows
/// systemd down, and the journal reports most changes immediately.
pub(crate) const RECHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The interval for states that have no event: systemd's socket appearing, and udev's queue
/// emptying.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(30);
/// The boot counts as stalled if no unit has started for this long while the machine was busy for
/// less than a third of the time.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);
/// The boot counts as stalled if no unit has started for this long, however busy the machine was.
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);
/// The longest wait for a guest to become idle at the end of its boot.
const SETTLING_TIMEOUT: Duration = Duration::from_millis(300);

/// Executes systemd in this process, because systemd must be process 1. Before that, this starts a
/// new agent, which takes over the connection to the host and answers the request `id`. With
/// `only`, systemd runs just the early phase, which consists of the units in `only`.
pub(crate) fn start_systemd(
    agent: &Agent,
    id: u32,
    only: Option<Vec<String>>,
) -> Result<Infallible> {
    let program = SYSTEMD_PATHS.iter().find(|path| Path::new(path).exists());
    let program =
        program.ok_or("systemd.enable is true, but the root file system has no systemd")?;
    let mut settings = String::from("[Journal]\nRateLimitBurst=0\n");
    // The systemd of a container image may be too old for this setting; see `journal.rs`.
    if agent.environment.lock().unwrap().image.is_none() {
        settings += &format!("ForwardToSocket={JOURNAL_SOCKET}\n");
    }
    create_directory("/run/systemd/journald.conf.d")?;
    fs::write("/run/systemd/journald.conf.d/store.conf", settings)
        .context("configure the journal")?;
    for (kind, mount_point) in API_FILE_SYSTEMS {
        // If the kernel lacks one of these file systems, systemd skips it too.
        let _ = mount(kind, kind, mount_point, c"");
    }
    if system::is_container() {
        container::prepare_for_systemd()?;
    }
    let mut systemd = Command::new(program);
    if let Some(units) = only {
        let units = units.join(" ");
        let target = format!(
            "[Unit]\nDescription=Early boot\nDefaultDependencies=no\nWants={units}\nAfter={units}\n"
        );
        create_directory("/run/systemd/system")?;
        fs::write(format!("/run/systemd/system/{EARLY_TARGET}"), target).context("write a unit")?;
        systemd.arg(format!("--unit={EARLY_TARGET}"));
    }
    // `exec` kills all other threads. The lock is held until then, so that no thread dies in the
    // middle of a message.
    let port = agent.host.0.lock().unwrap();
    let mut successor = children::agent_command(BESIDE_SYSTEMD_MODE);
    successor.arg(id.to_string()).process_group(0);
    successor.stdin(port.try_clone().context("pass the port on")?).stdout(Stdio::null());
    agent.children.spawn(successor).context("start a new agent")?;
    Err(systemd.arg0("/sbin/init").exec()).context("start systemd")
}

/// Waits for the early target, starts `services` without their dependencies, and waits for udev to
/// be idle. Fails if a unit has triggered the second phase.
pub(crate) fn finish_early(
    agent: &Agent,
    services: &[String],
    request: &ActiveRequest,
) -> Result<()> {
    wait_for_job(agent, EARLY_TARGET, request);
    for service in services {
        // A service that is missing or masked is skipped.
        let _ = with_systemd(|bus| bus.call("StartUnit", &[service, "ignore-requirements"]));
    }
    if let Some(last) = services.last() {
        wait_for_job(agent, last, request);
    }
    let start_time = Instant::now();
    while Path::new("/run/udev/queue").exists()
        && start_time.elapsed() < BUSY_TIMEOUT
        && request.sleep(POLL_INTERVAL)
    {}
    let sysinit = with_systemd(|bus| bus.unit("sysinit.target"))?;
    if sysinit.has_job || sysinit.active_state != "inactive" {
        return Err("something has started sysinit.target".into());
    }
    Ok(())
}

/// Starts the second phase. systemd first reloads its unit files if `reload` is set, or if it has
/// already loaded one of the `changed` units, whose files were installed after the early phase.
pub(crate) fn start_services(changed: &[String], reload: bool) -> Result<()> {
    // A unit that systemd has not loaded needs no reload, because systemd reads it when it is first
    // needed.
    let has_loaded = |bus: &mut SystemdBus| {
        for unit in changed {
            // A template, or a drop-in directory such as `service.d`, affects an unknown set of
            // units.
            let is_group = unit.contains("@.") || unit.contains("-.") || !unit.contains('.');
            if is_group || bus.call("GetUnit", &[unit])?.is_ok() {
                return Ok(Ok(true));
            }
        }
        Ok(Ok(false))
    };
    if reload || with_systemd(has_loaded)? {
        with_systemd(|bus| bus.call("Reload", &[]))?;
    }
    with_systemd(|bus| bus.call("StartUnit", &["default.target", "replace"]))
}

/// Waits for the end of the boot, and returns the number of failed units.
pub(crate) fn finish(agent: &Agent, request: &ActiveRequest) -> Result<i32> {
    wait_for_job(agent, "default.target", request);
    if !system::is_container() {
        // A service that has only just started may be about to fail. Also, every machine that is restored
        // from a snapshot of this moment would repeat the work that is still unfinished.
        system::wait_until_idle(SETTLING_TIMEOUT);
    }
    prepare_for_snapshot(agent)
}

/// Records when the timers are due, which a restored machine needs to know. Returns the number of failed
/// units.
pub(crate) fn prepare_for_snapshot(agent: &Agent) -> Result<i32> {
    agent.timers.record(&agent.units.started(".timer"))?;
    with_systemd(|bus| bus.count("NFailedUnits")).map(|count| count as i32)
}

/// Waits until systemd has no pending job, such as a start, for the unit. Also returns if the boot
/// has stalled.
fn wait_for_job(agent: &Agent, unit: &str, request: &ActiveRequest) {
    wait_unless_stalled(agent, request, || {
        match with_systemd(|bus| bus.unit(unit)) {
            Ok(unit) if !unit.has_job => return true,
            Ok(unit) => agent.units.wait_for_start(&unit.id, RECHECK_INTERVAL),
            // systemd is not listening yet. The journal cannot be used instead, because `unit` may
            // be an alias, and the journal has only primary names.
            Err(_) => {}
        }
        false
    });
}

/// Calls `is_done`, which may block for a second, until it returns true. Also returns if the boot has
/// stalled; see [`IDLE_TIMEOUT`] and [`BUSY_TIMEOUT`].
pub(crate) fn wait_unless_stalled(
    agent: &Agent,
    request: &ActiveRequest,
    mut is_done: impl FnMut() -> bool,
) {
    let mut progress = agent.units.progress();
    let mut last_progress = Instant::now();
    // The start of the period over which the machine's load is measured.
    let mut window_start = Instant::now();
    let mut busy_before_window = busy_time();
    while !request.is_cancelled() && last_progress.elapsed() < BUSY_TIMEOUT {
        let start_time = Instant::now();
        if is_done() {
            return;
        }
        request.sleep(POLL_INTERVAL.saturating_sub(start_time.elapsed()));
        if agent.units.progress() != progress {
            progress = agent.units.progress();
            last_progress = Instant::now();
        } else if window_start.elapsed() < IDLE_TIMEOUT {
            continue;
        } else if busy_time().saturating_sub(busy_before_window) < window_start.elapsed() / 3 {
            return;
        }
        window_start = Instant::now();
        busy_before_window = busy_time();
    }
}
