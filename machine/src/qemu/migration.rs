//! Saves and loads the state of QEMU's devices, by a migration through a file that leaves RAM out.

use std::fs;
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use store_core::{Context, Error, Result, Scratch, files};

use super::arguments::MACHINE;
use super::guest::read_left_file;
use super::monitor::Monitor;
use crate::agent::Line;

const FILE: &str = "devices";
const PATIENCE: Duration = Duration::from_secs(60);

/// What [`crate::Machine::capture`] gives.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Saved {
    pub line: Line,
    pub devices: Devices,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Devices {
    #[serde(with = "serde_bytes")]
    stream: Vec<u8>,
    /// Those of QEMU's that the script has not taken, as JSON.
    events: Vec<String>,
}

impl Saved {
    pub(super) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("it is plain data")
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        postcard::from_bytes(bytes).context("read the state of its devices")
    }
}

pub(super) fn save(monitor: &Monitor, folder: &Scratch) -> Result<Devices> {
    let events = monitor.events().iter().map(Value::to_string).collect();
    migrate(monitor, "migrate")?;
    let stream = read_left_file(&folder.join(FILE))?;
    files::remove(&folder.join(FILE)).map(|()| Devices { stream, events })
}

pub(super) fn load(monitor: &Monitor, folder: &Scratch, devices: Devices) -> Result<()> {
    let file = folder.join(FILE);
    // QEMU can write here, so what it has left is not followed.
    files::remove(&file)?;
    fs::write(&file, devices.stream).path_context("write", &file)?;
    migrate(monitor, "migrate-incoming")?;
    monitor.set_events(devices.events.iter().flat_map(|it| serde_json::from_str(it)).collect());
    files::remove(&file)
}

fn migrate(monitor: &Monitor, command: &str) -> Result<()> {
    let without_ram = json!([{ "capability": "x-ignore-shared", "state": true }]);
    monitor.execute("migrate-set-capabilities", json!({ "capabilities": without_ram }))?;
    // A copy is on a switch of its own, which need not be told where it has moved.
    let settings = json!({ "announce-rounds": 0, "max-bandwidth": 1_u64 << 40 });
    monitor.execute("migrate-set-parameters", settings)?;
    monitor.execute(command, json!({ "uri": format!("file:{MACHINE}/{FILE}") }))?;
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        let answer = monitor.execute("query-migrate", json!({}))?;
        match answer["status"].as_str() {
            Some("failed") => {
                return Err(Error::failure(answer["error-desc"].as_str().unwrap_or("")));
            }
            // QEMU says so a moment before it takes further commands.
            Some("completed") if !is_finishing(monitor)? => return Ok(()),
            _ => thread::sleep(Duration::from_millis(1)),
        }
    }
    Err(Error::failure("QEMU does not finish"))
}

fn is_finishing(monitor: &Monitor) -> Result<bool> {
    let answer = monitor.execute("query-status", json!({}))?;
    Ok(matches!(answer["status"].as_str(), Some("finish-migrate" | "inmigrate")))
}
