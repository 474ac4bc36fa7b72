//! Saves and loads the state of QEMU's devices, by migrating to or from a file. The migration
//! leaves the RAM out, because `store` saves and restores the RAM itself (see `ram.rs`).
//!
//! QEMU runs in a sandbox and is not trusted, because a guest may have taken it over.

use std::fs;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use store_core::{Context, Error, Result, files};

use super::arguments::MACHINE_DIR;
use super::output_file;
use super::qmp::QmpClient;
use crate::agent::SavedConnection;

const STATE_FILE: &str = "devices";
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(60);

/// The state of a guest apart from its RAM and disks, as [`crate::Machine::capture`] encodes it.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct SavedMachine {
    /// The state of the host's connection to the agent, which is our program inside the guest.
    pub connection: SavedConnection,
    pub devices: DeviceState,
}

/// QEMU's part of a snapshot.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct DeviceState {
    /// QEMU's migration stream.
    #[serde(with = "serde_bytes")]
    stream: Vec<u8>,
    /// The QMP events that the test script has not taken yet, as JSON.
    events: Vec<String>,
}

impl SavedMachine {
    pub(super) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("plain data always encodes")
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        postcard::from_bytes(bytes).context("read the state of its devices")
    }
}

/// Sets QEMU's options for migrating. This must be called before [`save`] or [`load`].
pub(super) fn configure(monitor: &QmpClient) -> Result<()> {
    let without_ram = json!([{ "capability": "x-ignore-shared", "state": true }]);
    monitor.execute("migrate-set-capabilities", json!({ "capabilities": without_ram }))?;
    // A restored guest is on a new virtual Ethernet switch, so it need not announce its addresses.
    let settings = json!({ "announce-rounds": 0, "max-bandwidth": 1_u64 << 40 });
    monitor.execute("migrate-set-parameters", settings).map(drop)
}

/// Saves the devices of a paused guest. `directory` is the host's path of QEMU's writable
/// directory.
pub(super) fn save(monitor: &QmpClient, directory: &Path) -> Result<DeviceState> {
    let events = monitor.events().iter().map(Value::to_string).collect();
    migrate(monitor, "migrate")?;
    let stream = output_file::read(&directory.join(STATE_FILE))?;
    files::remove(&directory.join(STATE_FILE))?;
    Ok(DeviceState { stream, events })
}

/// Loads the devices into a QEMU that was started with `-incoming defer`.
pub(super) fn load(monitor: &QmpClient, directory: &Path, devices: DeviceState) -> Result<()> {
    let file = directory.join(STATE_FILE);
    // QEMU could have left a symbolic link here, which the write would follow.
    files::remove(&file)?;
    fs::write(&file, devices.stream).path_context("write", &file)?;
    migrate(monitor, "migrate-incoming")?;
    monitor
        .set_events(devices.events.iter().flat_map(|event| serde_json::from_str(event)).collect());
    files::remove(&file)
}

/// Runs the QMP command `migrate` or `migrate-incoming` on [`STATE_FILE`], and waits for it to
/// finish.
fn migrate(monitor: &QmpClient, command: &str) -> Result<()> {
    monitor.execute(command, json!({ "uri": format!("file:{MACHINE_DIR}/{STATE_FILE}") }))?;
    let start_time = Instant::now();
    // The status is polled, because migration events would end up in the queue that the test script
    // reads.
    while start_time.elapsed() < MIGRATION_TIMEOUT {
        let reply = monitor.execute("query-migrate", json!({}))?;
        match reply["status"].as_str() {
            Some("failed") => {
                return Err(Error::failure(reply["error-desc"].as_str().unwrap_or("")));
            }
            // QEMU reports completion a moment before it accepts further commands.
            Some("completed") if !is_finishing(monitor)? => return Ok(()),
            _ => thread::sleep(Duration::from_millis(1)),
        }
    }
    Err(Error::failure("QEMU does not finish the migration"))
}

fn is_finishing(monitor: &QmpClient) -> Result<bool> {
    let reply = monitor.execute("query-status", json!({}))?;
    Ok(matches!(reply["status"].as_str(), Some("finish-migrate" | "inmigrate")))
}
