//! Talks to systemd on its private D-Bus socket. `systemctl` would take a third of a second under
//! emulation.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::Context;

const METHOD_RETURN: u8 = 2;
const ERROR: u8 = 3;
const MANAGER: &str = "/org/freedesktop/systemd1";
/// A reload on a busy, emulated machine is the slowest call.
const PATIENCE: Duration = Duration::from_secs(300);

/// systemd tells every connection of all that happens, so none is kept for long.
pub(crate) struct Bus(BufReader<UnixStream>);

/// The inner error is systemd's refusal.
type Answer<T> = io::Result<Result<T, String>>;

#[derive(Debug)]
pub(crate) struct Unit {
    /// Its own name, where it was asked for by an alias.
    pub id: String,
    pub load_state: String,
    pub active_state: String,
    pub has_job: bool,
}

/// Does `work` on a new connection to the system's manager.
pub(crate) fn ask<T>(work: impl FnOnce(&mut Bus) -> Answer<T>) -> crate::Result<T> {
    let answer = Bus::connect("/run/systemd/private").and_then(|mut bus| work(&mut bus));
    answer.to("reach systemd")?.to("steer systemd")
}

impl Bus {
    pub(crate) fn connect(socket: &str) -> io::Result<Self> {
        let mut bus = BufReader::new(UnixStream::connect(socket)?);
        bus.get_ref().set_read_timeout(Some(PATIENCE))?;
        // 30 is the user ID "0", in hexadecimal.
        bus.get_mut().write_all(b"\0AUTH EXTERNAL 30\r\nBEGIN\r\n")?;
        bus.read_line(&mut String::new()).map(|_| Self(bus))
    }

    /// This has systemd load it.
    pub(crate) fn unit(&mut self, name: &str) -> Answer<Unit> {
        let properties = ["Id", "LoadState", "ActiveState", "Job"];
        let calls = properties.map(|property| get(&unit_path(name), "Unit", property));
        let values: Result<Vec<_>, _> = self.exchange(&calls)?.into_iter().collect();
        Ok(values.map(|values| {
            // Each is a variant: a signature, then the value. That of a job is padded to 8 bytes.
            let text = |index: usize| string(values[index].get(4..).unwrap_or_default());
            let has_job = values[3].get(8..12).is_some_and(|id| id != [0; 4]);
            Unit { id: text(0), load_state: text(1), active_state: text(2), has_job }
        }))
    }

    /// The `Type` of a service, such as "oneshot".
    pub(crate) fn service_type(&mut self, name: &str) -> Answer<String> {
        let value = self.exchange(&[get(&unit_path(name), "Service", "Type")])?.remove(0);
        Ok(value.map(|value| string(value.get(4..).unwrap_or_default())))
    }

    /// Calls a method of the manager's that takes strings.
    pub(crate) fn call(&mut self, method: &str, arguments: &[&str]) -> Answer<()> {
        let call = message(MANAGER, "org.freedesktop.systemd1.Manager", method, arguments);
        Ok(self.exchange(&[call])?.remove(0).map(drop))
    }

    /// A property of the manager's that is a count.
    pub(crate) fn count(&mut self, property: &str) -> Answer<u32> {
        let value = self.exchange(&[get(MANAGER, "Manager", property)])?.remove(0);
        Ok(value.map(|value| value.last_chunk().copied().map_or(0, u32::from_le_bytes)))
    }

    /// When a timer is next due by the wall clock, as time since the epoch.
    pub(crate) fn next_elapse(&mut self, timer: &str) -> io::Result<Option<Duration>> {
        let value = self.exchange(&[get(&unit_path(timer), "Timer", "NextElapseUSecRealtime")])?;
        let micros = value.into_iter().flatten().find_map(|it| it.last_chunk().copied());
        let micros = micros.map(u64::from_le_bytes).filter(|it| ![0, u64::MAX].contains(it));
        Ok(micros.map(Duration::from_micros))
    }

    /// The name and the invocation ID of each active unit whose name has one of these endings.
    pub(crate) fn invocations(&mut self, endings: &[&str]) -> Answer<Vec<(String, Vec<u8>)>> {
        let list = message(MANAGER, "org.freedesktop.systemd1.Manager", "ListUnits", &[]);
        let mut names = match self.exchange(&[list])?.remove(0) {
            Ok(body) => active_units(&body),
            Err(refusal) => return Ok(Err(refusal)),
        };
        names.retain(|name| endings.iter().any(|ending| name.ends_with(ending)));
        let calls = names.iter().map(|name| get(&unit_path(name), "Unit", "InvocationID"));
        let ids = self.exchange(&Vec::from_iter(calls))?;
        Ok(names.into_iter().zip(ids).map(|(name, id)| Ok((name, id?))).collect())
    }

    /// The body of each call's answer.
    fn exchange(&mut self, calls: &[Vec<u8>]) -> io::Result<Vec<Result<Vec<u8>, String>>> {
        self.0.get_mut().write_all(&calls.concat())?;
        let mut answers = Vec::new();
        while answers.len() < calls.len() {
            match receive(&mut self.0)? {
                (METHOD_RETURN, body) => answers.push(Ok(body)),
                (ERROR, body) => answers.push(Err(string(&body))),
                _ => {}
            }
        }
        Ok(answers)
    }
}

/// Reads the answer to `ListUnits`: an array of structures, each of which is aligned to 8 bytes.
fn active_units(body: &[u8]) -> Vec<String> {
    let (mut names, mut at) = (Vec::new(), 8);
    while at < body.len() {
        let mut texts = Vec::new();
        for kind in "ssssssouso".chars() {
            at = at.next_multiple_of(4);
            let text = string(body.get(at..).unwrap_or_default());
            at += if kind == 'u' { 4 } else { 4 + text.len() + 1 };
            texts.push(text);
        }
        if texts[3] == "active" {
            names.push(texts.swap_remove(0));
        }
        at = at.next_multiple_of(8);
    }
    names
}

fn unit_path(name: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphabetic() {
        true => char::from(byte).to_string(),
        false => format!("_{byte:02x}"),
    };
    format!("{MANAGER}/unit/{}", name.bytes().map(escape).collect::<String>())
}

fn get(path: &str, interface: &str, property: &str) -> Vec<u8> {
    let interface = format!("org.freedesktop.systemd1.{interface}");
    message(path, "org.freedesktop.DBus.Properties", "Get", &[&interface, property])
}

/// Answers come in the order of their calls, so all have the serial number 1.
fn message(path: &str, interface: &str, method: &str, arguments: &[&str]) -> Vec<u8> {
    let (mut fields, mut body) = (Vec::new(), Vec::new());
    for (code, kind, value) in [(1, b'o', path), (2, b's', interface), (3, b's', method)] {
        fields.extend([code, 1, kind, 0]);
        put(&mut fields, value);
        fields.resize(fields.len().next_multiple_of(8), 0);
    }
    fields.extend([8, 1, b'g', 0, arguments.len() as u8]);
    fields.extend(arguments.iter().map(|_| b's').chain([0]));
    arguments.iter().for_each(|text| put(&mut body, text));
    let numbers = [body.len() as u32, 1, fields.len() as u32].map(u32::to_le_bytes);
    fields.resize(fields.len().next_multiple_of(8), 0);
    [b"l\x01\0\x01", numbers.as_flattened(), &fields, &body].concat()
}

/// A message's type and body.
fn receive(bus: &mut impl Read) -> io::Result<(u8, Vec<u8>)> {
    let mut head = [[0; 4]; 4];
    bus.read_exact(head.as_flattened_mut())?;
    let [_, body, _, fields] = head.map(|word| u32::from_le_bytes(word) as usize);
    let mut rest = vec![0; fields.next_multiple_of(8) + body];
    bus.read_exact(&mut rest)?;
    Ok((head[0][1], rest.split_off(fields.next_multiple_of(8))))
}

fn put(to: &mut Vec<u8>, text: &str) {
    to.resize(to.len().next_multiple_of(4), 0);
    to.extend((text.len() as u32).to_le_bytes().into_iter().chain(text.bytes()).chain([0]));
}

fn string(bytes: &[u8]) -> String {
    let text = bytes.get(4..).unwrap_or_default().split(|byte| *byte == 0).next();
    String::from_utf8_lossy(text.unwrap_or_default()).into_owned()
}
