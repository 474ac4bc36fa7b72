//! Holds a machine's jobs back while systemd starts its other services, so that the host can take a
//! snapshot that does not depend on the jobs. After an edit to a job's program, the next boot then has
//! only the jobs left to start.
//!
//! A *job* here is a background program from the machine's option `jobs`, which runs as a systemd
//! service. systemd's own word for a pending start of a unit is also "job"; that is called an *operation*
//! here. This module is part of the *agent*, our program that runs inside each machine of a test.
//!
//! While the jobs are held, their unit files do not exist, and systemd skips them. A unit of ours, the
//! *gate*, keeps `multi-user.target` from being reached meanwhile. Starting the jobs later needs no
//! `daemon-reload`: systemd looks again for a unit file that it has not found before, and gives the
//! unit its usual dependencies.

use std::fs;
use std::path::Path;

use store_agent::DeclaredFile;

use crate::dbus::with_systemd;
use crate::request::ActiveRequest;
use crate::{Agent, OperationContext, Result, files, startup, system};

/// The gate is a target that waits for a device which never appears. That needs no process. The device
/// alone would not do, because systemd gives up waiting for a device that no other unit waits for.
const GATE: &str = "store-jobs.target";
const GATE_TEXT: &str = "[Unit]\nDescription=The jobs of this machine\nDefaultDependencies=no\n\
    Wants=store-jobs.device\nAfter=store-jobs.device\nBefore=multi-user.target\n";
const DEVICE: &str = "store-jobs.device";
const DEVICE_TEXT: &str =
    "[Unit]\nDescription=The start of the jobs\nJobRunningTimeoutSec=infinity\n";
/// The directory with the link that makes each job part of the boot.
const WANTS_DIRECTORY: &str = "/etc/systemd/system/multi-user.target.wants";
const UNIT_DIRECTORIES: [&str; 7] = [
    "/etc/systemd/system",
    "/run/systemd/system",
    "/run/systemd/generator",
    "/run/systemd/generator.early",
    "/run/systemd/generator.late",
    "/usr/lib/systemd/system",
    "/usr/local/lib/systemd/system",
];

/// Closes the gate. Call this while systemd has started only its own basic units, before the machine's
/// services. Fails, and changes nothing, if another unit refers to one of the jobs' `units`, and so may
/// need that job during the boot.
pub(crate) fn hold(units: &[String]) -> Result<()> {
    if let Some(directory) = UNIT_DIRECTORIES.iter().find(|path| refers_to(Path::new(path), units))
    {
        return Err(format!("a unit in {directory} refers to a job"));
    }
    for (unit, text) in [(GATE, GATE_TEXT), (DEVICE, DEVICE_TEXT)] {
        fs::write(format!("/run/systemd/system/{unit}"), text).context("write a unit")?;
    }
    with_systemd(|bus| bus.call("StartUnit", &[GATE, "replace"]))
}

/// Waits until systemd is waiting only for the gate. Returns 0 if a snapshot may then be taken. Returns
/// another number if the boot has stalled instead, or if a unit has failed.
pub(crate) fn wait_for_other_services(agent: &Agent, request: &ActiveRequest) -> Result<i32> {
    let is_only_gate_left = || {
        let running = with_systemd(|bus| bus.units_with_running_operation());
        running.is_ok_and(|units| units == [DEVICE])
    };
    let mut is_done = false;
    startup::wait_unless_stalled(agent, request, || {
        let progress = agent.units.progress();
        // Between two units, systemd briefly runs no operation, so it is asked twice.
        is_done =
            is_only_gate_left() && request.sleep(startup::POLL_INTERVAL) && is_only_gate_left();
        if !is_done {
            agent.units.wait_for_progress(progress, startup::RECHECK_INTERVAL);
        }
        is_done
    });
    if !is_done {
        return Ok(1);
    }
    startup::prepare_for_snapshot(agent)
}

/// Creates the unit files of the jobs. If the jobs are held, this also starts them in the given order,
/// and opens the gate.
pub(crate) fn install(unit_files: &[DeclaredFile], are_held: bool) -> Result<()> {
    for file in unit_files {
        files::create(file)?;
    }
    if are_held {
        with_systemd(|bus| {
            // The machine's default target need not include `multi-user.target`.
            let is_wanted = bus
                .unit("multi-user.target")?
                .is_ok_and(|target| target.has_job || target.active_state == "active");
            for unit in unit_files.iter().filter_map(|file| file.path.rsplit('/').next()) {
                if is_wanted && Path::new(WANTS_DIRECTORY).join(unit).is_symlink() {
                    // As in any boot, a unit that cannot be loaded is only logged.
                    let _ = bus.call("StartUnit", &[unit, "replace"])?;
                }
            }
            bus.call("StopUnit", &[GATE, "replace"])
        })?;
    }
    system::sync();
    Ok(())
}

/// Returns whether anything in `directory` defines, extends or mentions one of `units`, apart from the
/// links in [`WANTS_DIRECTORY`]. A unit such as `NAME.socket` implies `NAME.service`, and so counts too.
fn refers_to(directory: &Path, units: &[String]) -> bool {
    let is_separator = |character: char| !character.is_alphanumeric() && !"-_.".contains(character);
    let mentions_unit =
        |text: &str| text.split(is_separator).any(|word| units.iter().any(|unit| unit == word));
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let path = entry.path();
        let name = entry.file_name().to_string_lossy().into_owned();
        if directory == Path::new(WANTS_DIRECTORY) && units.contains(&name) {
            continue;
        }
        let has_same_stem =
            units.iter().any(|unit| name.starts_with(unit.trim_end_matches("service")));
        let has_reference = match entry.file_type() {
            Ok(kind) if kind.is_dir() => refers_to(&path, units),
            Ok(kind)
                if kind.is_symlink()
                    && fs::read_link(&path)
                        .is_ok_and(|target| mentions_unit(&target.to_string_lossy())) =>
            {
                true
            }
            _ => fs::read(&path).is_ok_and(|text| mentions_unit(&String::from_utf8_lossy(&text))),
        };
        if has_same_stem || has_reference {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_reference_to_a_job_is_found() {
        let check = |name: &str, text: &str| {
            let directory = tempfile::tempdir().unwrap();
            let path = directory.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match text.strip_prefix("-> ") {
                Some(target) => std::os::unix::fs::symlink(target, path).unwrap(),
                None => fs::write(path, text).unwrap(),
            }
            refers_to(directory.path(), &["web.service".into()])
        };
        assert!(check("a.service", "[Unit]\nAfter=web.service\n"));
        assert!(check("a.service.d/more.conf", "[Unit]\nRequires=web.service\n"));
        assert!(check("a.target.wants/web.service", "-> ../web.service"));
        assert!(check("alias.service", "-> web.service"));
        assert!(
            check("web.socket", "")
                && check("web.service", "")
                && check("web.service.d/a.conf", "")
        );
        assert!(!check("website.service", "[Unit]\nAfter=network.target my-web.service\n"));
    }
}
