//! Forwards systemd's journal to the host as it is written, so that the host has it even if the
//! machine crashes. The entries also tell the agent, which is our program inside the machine, what
//! happens to each unit.
//!
//! journald sends the entries to a socket, in the format of
//! <https://systemd.io/JOURNAL_EXPORT_FORMATS>. It can do that only since systemd 256. So in a container
//! image, which may have any version, journalctl prints the entries in the same format instead.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use store_agent::{Event, JOURNAL_SOCKET, JournalEntry, MAX_CHUNK_SIZE};

use crate::units::UnitStatus;
use crate::{Agent, OperationContext, Result};

/// The `MESSAGE_ID` with which systemd reports that a process of a unit has exited.
const PROCESS_EXITED: &str = "98e322203f7a4ed290d09fe03c09fe15";
/// The `MESSAGE_ID` with which systemd reports that a unit has ended successfully.
const UNIT_SUCCEEDED: &str = "7ad2d189f7e94e70a38c781354912448";

const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// journald creates this directory when it accepts the output of the first service.
const JOURNALD_IS_RUNNING: &str = "/run/systemd/journal/streams";
const JOURNALD_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The fields of one journal entry, by name.
struct Fields(HashMap<String, String>);

/// Creates the socket for journald, and starts the thread that reads it.
pub(crate) fn listen(agent: &'static Agent) -> Result<()> {
    let socket = Path::new(JOURNAL_SOCKET);
    let _ = fs::remove_file(socket);
    let directory = fs::create_dir_all(socket.parent().unwrap_or(socket));
    let listener =
        directory.and_then(|()| UnixListener::bind(socket)).context("listen for the journal")?;
    let serve = move || {
        for connection in listener.incoming() {
            let Ok(connection) = connection else {
                // `accept` fails while descriptors or memory are short. The kernel offers no event
                // for the end of a shortage, and a busy loop would prolong the shortage.
                thread::sleep(ACCEPT_RETRY_INTERVAL);
                continue;
            };
            forward_entries(agent, connection);
        }
    };
    thread::Builder::new().spawn(serve).map(drop).context("start a thread")
}

/// Starts the thread that reads this boot's journal from journalctl.
pub(crate) fn follow_with_journalctl(agent: &'static Agent) -> Result<()> {
    let follow_once = move || {
        let (output, writer) = io::pipe()?;
        let mut journalctl = agent.command("journalctl");
        journalctl.args(["--boot", "--follow", "--no-tail", "--all", "--output=export"]);
        journalctl.stdout(writer).stderr(Stdio::null());
        agent.children.spawn(journalctl)?;
        io::Result::Ok(forward_entries(agent, output))
    };
    let follow = move || {
        // journalctl ends without an entry if it starts before journald has created a journal.
        while !Path::new(JOURNALD_IS_RUNNING).exists() || matches!(follow_once(), Ok(0)) {
            thread::sleep(JOURNALD_POLL_INTERVAL);
        }
    };
    thread::Builder::new().spawn(follow).map(drop).context("start a thread")
}

/// Sends each entry of a stream to the host, until the stream ends. Returns the number of entries.
fn forward_entries(agent: &Agent, stream: impl Read) -> usize {
    let mut stream = BufReader::new(stream);
    let mut count = 0;
    while let Ok(Some(fields)) = read_entry(&mut stream) {
        count += 1;
        // The entry is sent first, so that the host has it by the time that the new status makes a
        // request that waits for the unit fail.
        agent.host.send(&Event::Journal(fields.entry()));
        let user = fields.get("USER_UNIT").and(fields.get("_UID").and_then(|uid| uid.parse().ok()));
        if let Some(unit) = fields.subject_unit() {
            agent.units.record(user, unit, fields.status());
        }
    }
    count
}

/// Reads one entry, which ends with an empty line. Returns `None` at the end of the stream. Long
/// values are truncated, so that the entry fits into one message to the host.
fn read_entry(from: &mut impl BufRead) -> io::Result<Option<Fields>> {
    let mut fields = HashMap::new();
    loop {
        let mut line = Vec::new();
        if from.read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        line.pop();
        let value = match line.iter().position(|byte| *byte == b'=') {
            _ if line.is_empty() => return Ok(Some(Fields(fields))),
            Some(separator) => line.drain(separator..).skip(1).collect(),
            // A binary or multi-line value follows its name's line, as a 64-bit length, the data
            // and a newline.
            None => {
                let mut length = [0; 8];
                from.read_exact(&mut length)?;
                let mut value = vec![0; u64::from_le_bytes(length) as usize];
                from.read_exact(&mut value).and_then(|()| from.read_exact(&mut [0]))?;
                value
            }
        };
        let text = |bytes: &[u8]| {
            String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_CHUNK_SIZE / 4)]).into()
        };
        fields.insert(text(&line), text(&value));
    }
}

impl Fields {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Returns the value of the first of these fields that exists, or an empty string.
    fn first(&self, names: &[&str]) -> &str {
        names.iter().find_map(|name| self.get(name)).unwrap_or_default()
    }

    /// If systemd wrote the entry, returns the unit that the entry is about.
    fn subject_unit(&self) -> Option<&str> {
        let is_manager = self.get("SYSLOG_IDENTIFIER") == Some("systemd");
        self.get("UNIT").or(self.get("USER_UNIT")).filter(|_| is_manager)
    }

    /// Converts the fields to the form that the host gets.
    fn entry(&self) -> JournalEntry {
        let micros = self.first(&["_SOURCE_MONOTONIC_TIMESTAMP", "__MONOTONIC_TIMESTAMP"]).parse();
        let pid = self.get("_PID").map_or(String::new(), |pid| format!("[{pid}]"));
        let writing_unit = || self.first(&["UNIT", "_SYSTEMD_USER_UNIT", "_SYSTEMD_UNIT"]);
        let status = self.first(&["EXIT_STATUS"]).parse::<i32>().ok();
        let ended = match (self.first(&["MESSAGE_ID"]), self.first(&["COMMAND"])) {
            (UNIT_SUCCEEDED, _) => Some(0),
            (PROCESS_EXITED, "ExecStart") if self.get("EXIT_CODE") == Some("exited") => status,
            (PROCESS_EXITED, "ExecStart") => status.map(|signal| 128 + signal),
            _ => None,
        };
        JournalEntry {
            time: Duration::from_micros(micros.unwrap_or(0)),
            source: format!("{}{pid}", self.first(&["SYSLOG_IDENTIFIER", "_COMM"])),
            unit: self.subject_unit().unwrap_or_else(writing_unit).to_owned(),
            by_systemd: self.subject_unit().is_some(),
            text: self.first(&["MESSAGE"]).to_owned(),
            ended,
        }
    }

    /// Returns the change in a unit's status that the entry reports, if any.
    fn status(&self) -> Option<UnitStatus> {
        let text = self.first(&["MESSAGE"]);
        Some(match (self.get("JOB_TYPE"), self.get("JOB_RESULT")) {
            (Some("stop" | "restart"), _) => UnitStatus::Stopping,
            (Some("start"), None) => UnitStatus::Starting,
            // systemd says "Finished" only for oneshot services, and "Started" for the others.
            (Some("start"), Some("done")) if text.starts_with("Finished ") => {
                UnitStatus::OneshotDone
            }
            (Some("start"), Some("done")) if !text.contains(" skipped") => UnitStatus::Started,
            (Some("start"), Some("done" | "dependency" | "assert" | "timeout" | "skipped")) => {
                UnitStatus::Abandoned(text.to_owned())
            }
            (Some("start"), Some("failed")) => UnitStatus::Stopping,
            _ if self.get("MESSAGE_ID") == Some(UNIT_SUCCEEDED) => UnitStatus::Finished,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(mut bytes: &[u8]) -> Fields {
        read_entry(&mut bytes).unwrap().unwrap()
    }

    #[test]
    fn text_and_binary_fields_are_read() {
        let entry = parse(b"_COMM=a=b\n_PID=7\nMESSAGE\n\x03\0\0\0\0\0\0\0x\ny\n\n").entry();
        assert_eq!(entry.source, "a=b[7]");
        assert_eq!(entry.text, "x\ny");
        assert!(!entry.by_systemd);
    }

    #[test]
    fn a_killed_main_process_has_a_shell_style_status() {
        let text = format!(
            "MESSAGE_ID={PROCESS_EXITED}\nCOMMAND=ExecStart\nEXIT_CODE=killed\nEXIT_STATUS=9\n\n"
        );
        assert_eq!(parse(text.as_bytes()).entry().ended, Some(137));
    }

    #[test]
    fn the_message_distinguishes_the_ways_in_which_a_start_ends() {
        let status = |message| {
            parse(format!("JOB_TYPE=start\nJOB_RESULT=done\nMESSAGE={message}\n\n").as_bytes())
                .status()
        };
        assert_eq!(status("Started a"), Some(UnitStatus::Started));
        assert_eq!(status("Finished a"), Some(UnitStatus::OneshotDone));
        assert_eq!(status("a was skipped"), Some(UnitStatus::Abandoned("a was skipped".into())));
    }
}
