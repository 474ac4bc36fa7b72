//! Passes the journal on to the host as it is written, so that it is there even if the guest dies.
//!
//! journald sends it to a socket, in the format of systemd.io/JOURNAL_EXPORT_FORMATS.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use store_agent::{CHUNK, Entry, Event, JOURNAL_SOCKET};

use crate::units::Fate;
use crate::{Agent, Context, Result};

/// From systemd's catalogue of messages.
const PROCESS_EXITED: &str = "98e322203f7a4ed290d09fe03c09fe15";
const UNIT_SUCCEEDED: &str = "7ad2d189f7e94e70a38c781354912448";

const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(20);

struct Fields(HashMap<String, String>);

pub(crate) fn listen(agent: &'static Agent) -> Result<()> {
    let socket = Path::new(JOURNAL_SOCKET);
    let _ = fs::remove_file(socket);
    let folder = fs::create_dir_all(socket.parent().unwrap_or(socket));
    let listener = folder.and_then(|()| UnixListener::bind(socket)).to("listen for the journal")?;
    let serve = move || {
        for connection in listener.incoming() {
            let Ok(connection) = connection else {
                // A lack of descriptors or of memory passes, but not while this thread spins.
                thread::sleep(ACCEPT_RETRY_INTERVAL);
                continue;
            };
            let mut connection = BufReader::new(connection);
            while let Ok(Some(fields)) = read(&mut connection) {
                // The host has the entry by the time that a wait fails over it.
                agent.link.send(&Event::Journal(fields.entry()));
                let user =
                    fields.get("USER_UNIT").and(fields.get("_UID").and_then(|it| it.parse().ok()));
                if let Some(unit) = fields.subject() {
                    agent.units.note(user, unit, fields.fate());
                }
            }
        }
    };
    thread::Builder::new().spawn(serve).map(drop).to("start a thread")
}

fn read(from: &mut impl BufRead) -> io::Result<Option<Fields>> {
    let mut fields = HashMap::new();
    loop {
        let mut line = Vec::new();
        if from.read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        line.pop();
        let value = match line.iter().position(|byte| *byte == b'=') {
            _ if line.is_empty() => return Ok(Some(Fields(fields))),
            Some(at) => line.drain(at..).skip(1).collect(),
            // A value that is not one line of text has its length before it.
            None => {
                let mut length = [0; 8];
                from.read_exact(&mut length)?;
                let mut value = vec![0; u64::from_le_bytes(length) as usize];
                from.read_exact(&mut value).and_then(|()| from.read_exact(&mut [0]))?;
                value
            }
        };
        let text =
            |bytes: &[u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(CHUNK / 4)]).into();
        fields.insert(text(&line), text(&value));
    }
}

impl Fields {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    fn first(&self, names: &[&str]) -> &str {
        names.iter().find_map(|name| self.get(name)).unwrap_or_default()
    }

    /// The unit that a manager speaks of.
    fn subject(&self) -> Option<&str> {
        let is_manager = self.get("SYSLOG_IDENTIFIER") == Some("systemd");
        self.get("UNIT").or(self.get("USER_UNIT")).filter(|_| is_manager)
    }

    fn entry(&self) -> Entry {
        let micros = self.first(&["_SOURCE_MONOTONIC_TIMESTAMP", "__MONOTONIC_TIMESTAMP"]).parse();
        let pid = self.get("_PID").map_or(String::new(), |pid| format!("[{pid}]"));
        let own = || self.first(&["UNIT", "_SYSTEMD_USER_UNIT", "_SYSTEMD_UNIT"]);
        let status = self.first(&["EXIT_STATUS"]).parse::<i32>().ok();
        let ended = match (self.first(&["MESSAGE_ID"]), self.first(&["COMMAND"])) {
            (UNIT_SUCCEEDED, _) => Some(0),
            (PROCESS_EXITED, "ExecStart") if self.get("EXIT_CODE") == Some("exited") => status,
            (PROCESS_EXITED, "ExecStart") => status.map(|signal| 128 + signal),
            _ => None,
        };
        Entry {
            time: Duration::from_micros(micros.unwrap_or(0)),
            source: format!("{}{pid}", self.first(&["SYSLOG_IDENTIFIER", "_COMM"])),
            unit: self.subject().unwrap_or_else(own).to_owned(),
            by_systemd: self.subject().is_some(),
            text: self.first(&["MESSAGE"]).to_owned(),
            ended,
        }
    }

    fn fate(&self) -> Option<Fate> {
        let text = self.first(&["MESSAGE"]);
        Some(match (self.get("JOB_TYPE"), self.get("JOB_RESULT")) {
            (Some("stop" | "restart"), _) => Fate::Stopping,
            (Some("start"), None) => Fate::Starting,
            // systemd uses this word for oneshot services only, and "Started" for other services.
            (Some("start"), Some("done")) if text.starts_with("Finished ") => Fate::OneshotDone,
            (Some("start"), Some("done")) if !text.contains(" skipped") => Fate::Started,
            (Some("start"), Some("done" | "dependency" | "assert" | "timeout" | "skipped")) => {
                Fate::Abandoned(text.to_owned())
            }
            (Some("start"), Some("failed")) => Fate::Stopping,
            _ if self.get("MESSAGE_ID") == Some(UNIT_SUCCEEDED) => Fate::Finished,
            _ => return None,
        })
    }
}
