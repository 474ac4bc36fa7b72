//! A minimal D-Bus client for systemd's private socket. The agent, our program inside each machine,
//! uses this client instead of `systemctl`, which takes a third of a second to run under emulation.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::OperationContext;

/// The D-Bus message type of a successful reply.
const METHOD_RETURN: u8 = 2;
/// The D-Bus message type of an error reply.
const ERROR: u8 = 3;
const MANAGER_PATH: &str = "/org/freedesktop/systemd1";
/// The timeout has to allow for the slowest call, which is a reload on a busy, emulated machine.
const REPLY_TIMEOUT: Duration = Duration::from_secs(300);

/// A connection to a systemd instance. systemd sends all its signals to every connection, so a
/// connection should be closed soon.
pub(crate) struct SystemdBus(BufReader<UnixStream>);

/// The outer error is a failure of the connection. The inner error is an error reply from systemd.
type BusResult<T> = io::Result<Result<T, String>>;

/// Some properties of a systemd unit.
#[derive(Debug)]
pub(crate) struct Unit {
    /// The unit's primary name, which differs from the requested name if that was an alias.
    pub id: String,
    pub load_state: String,
    pub active_state: String,
    /// Whether systemd has a pending job, such as a start or a stop, for the unit.
    pub has_job: bool,
}

/// Runs `work` with a new connection to the system's instance of systemd.
pub(crate) fn with_systemd<T>(
    work: impl FnOnce(&mut SystemdBus) -> BusResult<T>,
) -> crate::Result<T> {
    let reply = SystemdBus::connect("/run/systemd/private").and_then(|mut bus| work(&mut bus));
    reply.context("reach systemd")?.context("control systemd")
}

impl SystemdBus {
    pub(crate) fn connect(socket: &str) -> io::Result<Self> {
        let mut bus = BufReader::new(UnixStream::connect(socket)?);
        bus.get_ref().set_read_timeout(Some(REPLY_TIMEOUT))?;
        // This authenticates as root: 30 is the hexadecimal encoding of the user ID "0".
        bus.get_mut().write_all(b"\0AUTH EXTERNAL 30\r\nBEGIN\r\n")?;
        bus.read_line(&mut String::new())?;
        Ok(Self(bus))
    }

    /// Returns the state of a unit. As a side effect, systemd loads the unit.
    pub(crate) fn unit(&mut self, name: &str) -> BusResult<Unit> {
        let properties = ["Id", "LoadState", "ActiveState", "Job"];
        let calls = properties.map(|property| get_property(&unit_path(name), "Unit", property));
        let values: Result<Vec<_>, _> = self.exchange(&calls)?.into_iter().collect();
        Ok(values.map(|values| {
            // Each value is a D-Bus variant: a signature padded to 4 bytes, and then the data. The
            // job is a structure, which is aligned to 8 bytes and starts with the job's ID.
            let text = |index: usize| read_string(values[index].get(4..).unwrap_or_default());
            let has_job = values[3].get(8..12).is_some_and(|id| id != [0; 4]);
            Unit { id: text(0), load_state: text(1), active_state: text(2), has_job }
        }))
    }

    /// Returns the `Type=` of a service, such as "oneshot".
    pub(crate) fn service_type(&mut self, name: &str) -> BusResult<String> {
        let value = self.exchange(&[get_property(&unit_path(name), "Service", "Type")])?.remove(0);
        Ok(value.map(|value| read_string(value.get(4..).unwrap_or_default())))
    }

    /// Calls a method of systemd's `Manager` interface whose arguments are all strings.
    pub(crate) fn call(&mut self, method: &str, arguments: &[&str]) -> BusResult<()> {
        let call = method_call(MANAGER_PATH, "org.freedesktop.systemd1.Manager", method, arguments);
        Ok(self.exchange(&[call])?.remove(0).map(drop))
    }

    /// Reads a numeric property of systemd's `Manager` interface.
    pub(crate) fn count(&mut self, property: &str) -> BusResult<u32> {
        let value = self.exchange(&[get_property(MANAGER_PATH, "Manager", property)])?.remove(0);
        Ok(value.map(|value| value.last_chunk().copied().map_or(0, u32::from_le_bytes)))
    }

    /// Returns when a timer is next due, as time since the epoch. Returns `None` if the timer is
    /// not scheduled by the wall clock.
    pub(crate) fn next_elapse(&mut self, timer: &str) -> io::Result<Option<Duration>> {
        let value =
            self.exchange(&[get_property(&unit_path(timer), "Timer", "NextElapseUSecRealtime")])?;
        let micros = value.into_iter().flatten().find_map(|value| value.last_chunk().copied());
        let micros =
            micros.map(u64::from_le_bytes).filter(|micros| ![0, u64::MAX].contains(micros));
        Ok(micros.map(Duration::from_micros))
    }

    /// Returns the name and the invocation ID of each active unit whose name has one of the
    /// suffixes.
    pub(crate) fn invocations(&mut self, suffixes: &[&str]) -> BusResult<Vec<(String, Vec<u8>)>> {
        let list = method_call(MANAGER_PATH, "org.freedesktop.systemd1.Manager", "ListUnits", &[]);
        let mut names = match self.exchange(&[list])?.remove(0) {
            Ok(body) => active_units(&body),
            Err(refusal) => return Ok(Err(refusal)),
        };
        names.retain(|name| suffixes.iter().any(|suffix| name.ends_with(suffix)));
        let calls = names.iter().map(|name| get_property(&unit_path(name), "Unit", "InvocationID"));
        let ids = self.exchange(&Vec::from_iter(calls))?;
        Ok(names.into_iter().zip(ids).map(|(name, id)| Ok((name, id?))).collect())
    }

    /// Returns the units that systemd is starting or stopping now. Units that are still waiting for
    /// their turn are left out.
    pub(crate) fn units_with_running_operation(&mut self) -> BusResult<Vec<String>> {
        let list = method_call(MANAGER_PATH, "org.freedesktop.systemd1.Manager", "ListJobs", &[]);
        Ok(self.exchange(&[list])?.remove(0).map(|body| {
            // Field 1 is the unit's name, and field 3 the operation's state.
            let running =
                read_structures(&body, "usssoo").into_iter().filter(|job| job[3] == "running");
            running.map(|mut job| job.swap_remove(1)).collect()
        }))
    }

    /// Sends all calls at once, and returns the body or the error message of each reply. Signals
    /// are skipped.
    fn exchange(&mut self, calls: &[Vec<u8>]) -> io::Result<Vec<Result<Vec<u8>, String>>> {
        self.0.get_mut().write_all(&calls.concat())?;
        let mut replies = Vec::new();
        while replies.len() < calls.len() {
            match receive(&mut self.0)? {
                (METHOD_RETURN, body) => replies.push(Ok(body)),
                (ERROR, body) => replies.push(Err(read_string(&body))),
                _ => {}
            }
        }
        Ok(replies)
    }
}

/// Extracts the names of the active units from the reply to `ListUnits`, which has a unit's name in field 0
/// and its state in field 3.
fn active_units(body: &[u8]) -> Vec<String> {
    let active = read_structures(body, "ssssssouso").into_iter().filter(|unit| unit[3] == "active");
    active.map(|mut unit| unit.swap_remove(0)).collect()
}

/// Decodes an array of structures, each of which is aligned to 8 bytes and has the fields in `signature`.
/// A field that is a number (`u`) is returned as a meaningless text.
fn read_structures(body: &[u8], signature: &str) -> Vec<Vec<String>> {
    let mut structures = Vec::new();
    // Skip the array's length and its padding.
    let mut offset = 8;
    while offset < body.len() {
        let mut texts = Vec::new();
        for kind in signature.chars() {
            offset = offset.next_multiple_of(4);
            let text = read_string(body.get(offset..).unwrap_or_default());
            offset += if kind == 'u' { 4 } else { 4 + text.len() + 1 };
            texts.push(text);
        }
        structures.push(texts);
        offset = offset.next_multiple_of(8);
    }
    structures
}

/// Returns the D-Bus object path of a unit. Bytes other than letters are escaped as `_` and two
/// hexadecimal digits.
fn unit_path(name: &str) -> String {
    let escape = |byte: u8| {
        if byte.is_ascii_alphabetic() {
            char::from(byte).to_string()
        } else {
            format!("_{byte:02x}")
        }
    };
    format!("{MANAGER_PATH}/unit/{}", name.bytes().map(escape).collect::<String>())
}

/// Encodes the call that reads a property of one of systemd's objects.
fn get_property(path: &str, interface: &str, property: &str) -> Vec<u8> {
    let interface = format!("org.freedesktop.systemd1.{interface}");
    method_call(path, "org.freedesktop.DBus.Properties", "Get", &[&interface, property])
}

/// Encodes a method call with string arguments. systemd replies in the order of the calls, so every
/// call can have the serial number 1.
fn method_call(path: &str, interface: &str, method: &str, arguments: &[&str]) -> Vec<u8> {
    let mut fields = Vec::new();
    // A header field is a code, a one-character signature, and a value.
    for (code, kind, value) in [(1, b'o', path), (2, b's', interface), (3, b's', method)] {
        fields.extend([code, 1, kind, 0]);
        append_string(&mut fields, value);
        fields.resize(fields.len().next_multiple_of(8), 0);
    }
    // Header field 8 is the signature of the body.
    fields.extend([8, 1, b'g', 0, arguments.len() as u8]);
    fields.extend(arguments.iter().map(|_| b's').chain([0]));
    let mut body = Vec::new();
    for argument in arguments {
        append_string(&mut body, argument);
    }
    let numbers = [body.len() as u32, 1, fields.len() as u32].map(u32::to_le_bytes);
    fields.resize(fields.len().next_multiple_of(8), 0);
    // The first bytes mean: little-endian, a method call, no flags, protocol version 1.
    [b"l\x01\0\x01", numbers.as_flattened(), &fields, &body].concat()
}

/// Reads one message, and returns its type and its body.
fn receive(bus: &mut impl Read) -> io::Result<(u8, Vec<u8>)> {
    let mut head = [[0; 4]; 4];
    bus.read_exact(head.as_flattened_mut())?;
    let [_, body_length, _, fields_length] = head.map(|word| u32::from_le_bytes(word) as usize);
    let body_start = fields_length.next_multiple_of(8);
    let mut rest = vec![0; body_start + body_length];
    bus.read_exact(&mut rest)?;
    Ok((head[0][1], rest.split_off(body_start)))
}

/// Appends a D-Bus string: padding to 4 bytes, the length, the text and a NUL.
fn append_string(to: &mut Vec<u8>, text: &str) {
    to.resize(to.len().next_multiple_of(4), 0);
    to.extend((text.len() as u32).to_le_bytes().into_iter().chain(text.bytes()).chain([0]));
}

/// Decodes the D-Bus string at the start of `bytes`.
fn read_string(bytes: &[u8]) -> String {
    let text = bytes.get(4..).unwrap_or_default().split(|byte| *byte == 0).next();
    String::from_utf8_lossy(text.unwrap_or_default()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_name_is_escaped_in_its_object_path() {
        assert_eq!(unit_path("a-b.service"), "/org/freedesktop/systemd1/unit/a_2db_2eservice");
    }

    #[test]
    fn an_encoded_call_decodes_to_its_arguments() {
        let encoded = method_call("/a", "b.c", "Start", &["ab", "replace"]);
        let (kind, body) = receive(&mut &encoded[..]).unwrap();
        assert_eq!(kind, 1);
        assert_eq!([read_string(&body), read_string(&body[8..])], ["ab", "replace"]);
    }

    #[test]
    fn only_active_units_are_listed() {
        let mut body = vec![0; 8];
        for (name, state) in [("a.timer", "inactive"), ("bb.socket", "active")] {
            body.resize(body.len().next_multiple_of(8), 0);
            for text in [name, "", "loaded", state, "", "", "/unit"] {
                append_string(&mut body, text);
            }
            let job_id_size = 4;
            body.resize(body.len().next_multiple_of(4) + job_id_size, 0);
            append_string(&mut body, "");
            append_string(&mut body, "/");
        }
        assert_eq!(active_units(&body), ["bb.socket"]);
    }
}
