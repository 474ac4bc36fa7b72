//! Reads a unit's properties from systemd's private D-Bus socket. `systemctl` would take a third of
//! a second under emulation.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

const METHOD_RETURN: u8 = 2;
const ERROR: u8 = 3;

#[derive(Debug)]
pub(crate) struct Unit {
    /// Its own name, where it was asked for by an alias.
    pub id: String,
    pub load_state: String,
    pub active_state: String,
    pub has_job: bool,
}

/// The inner error is systemd's refusal.
pub(crate) fn unit(socket: &str, name: &str) -> io::Result<Result<Unit, String>> {
    let mut bus = BufReader::new(UnixStream::connect(socket)?);
    bus.get_ref().set_read_timeout(Some(Duration::from_secs(30)))?;
    // 30 is the user ID "0", in hexadecimal.
    bus.get_mut().write_all(b"\0AUTH EXTERNAL 30\r\nBEGIN\r\n")?;
    bus.read_line(&mut String::new())?;
    let escape = |byte: u8| match byte.is_ascii_alphabetic() {
        true => char::from(byte).to_string(),
        false => format!("_{byte:02x}"),
    };
    let path =
        format!("/org/freedesktop/systemd1/unit/{}", name.bytes().map(escape).collect::<String>());
    let properties = ["Id", "LoadState", "ActiveState", "Job"];
    let calls = (1..).zip(properties).flat_map(|(serial, name)| get(serial, &path, name));
    bus.get_mut().write_all(&calls.collect::<Vec<_>>())?;
    let mut values = Vec::new();
    while values.len() < properties.len() {
        match receive(&mut bus)? {
            (METHOD_RETURN, body) => values.push(body),
            (ERROR, body) => return Ok(Err(string(&body))),
            _ => {}
        }
    }
    // Each is a variant: a signature, then the value. That of a job is padded to 8 bytes.
    let text = |index: usize| string(values[index].get(4..).unwrap_or_default());
    let has_job = values[3].get(8..12).is_some_and(|id| id != [0; 4]);
    Ok(Ok(Unit { id: text(0), load_state: text(1), active_state: text(2), has_job }))
}

fn get(serial: u32, path: &str, property: &str) -> Vec<u8> {
    let (mut fields, mut body) = (Vec::new(), Vec::new());
    for (code, kind, value) in
        [(1, b'o', path), (2, b's', "org.freedesktop.DBus.Properties"), (3, b's', "Get")]
    {
        fields.extend([code, 1, kind, 0]);
        put(&mut fields, value);
        fields.resize(fields.len().next_multiple_of(8), 0);
    }
    fields.extend(b"\x08\x01g\0\x02ss\0");
    ["org.freedesktop.systemd1.Unit", property].iter().for_each(|text| put(&mut body, text));
    let numbers = [body.len() as u32, serial, fields.len() as u32].map(u32::to_le_bytes);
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
