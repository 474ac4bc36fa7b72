//! The messages that the driver, which is this crate, exchanges with its *client*. The client is
//! the Python process that runs a test script, or another tool. `docs/reference/protocol.md`
//! specifies the messages.
//!
//! Each message is one line of JSON, which may be followed by a binary payload. This module reads
//! and writes messages, and [`call`] gives each request its type. Neither needs a machine.

pub(crate) mod call;
mod parameters;

use std::fmt::Display;
use std::io::{BufRead, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use store_core::{Error, Result};

/// The size limit for a request's line, and also for its payload.
const MAX_REQUEST_BYTES: usize = 32 << 20;

/// What the client is to do with the test. The driver sends this in its answer to the client's
/// request `describe`.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ScriptMode {
    /// Only look for mistakes in the script.
    Check,
    Run,
    /// Run the script, and open a prompt if it fails.
    Debug,
    /// Open a prompt instead of running the script.
    Prompt,
    /// The client is another tool that has got its own copy of the test's machines from the command
    /// `store forks`. A failure that would end a script is sent to this client as an error.
    Fork,
}

/// A request as it arrives. [`call::ScriptCall::parse`] interprets its method and its parameters.
#[derive(Deserialize)]
pub(crate) struct ScriptRequest {
    /// Any JSON value that the client has chosen. Every answer to the request repeats it.
    #[serde(default)]
    pub id: Value,
    pub method: String,
    #[serde(default)]
    pub params: Value,
    /// The line of the script that makes the call.
    pub line: Option<usize>,
    /// The length of the binary payload after the JSON line.
    #[serde(default, rename = "bytes")]
    payload_length: usize,
    #[serde(skip)]
    pub payload: Vec<u8>,
}

impl ScriptRequest {
    /// Whether the client wants the call to be left out of the log and the report.
    pub(crate) fn is_quiet(&self) -> bool {
        self.params["quiet"] == true
    }
}

/// Reads the next request. Returns `None` when the client has closed the connection.
///
/// `reader` should have a read timeout. `check` is called before each read and after the last one,
/// and an error from it ends the wait.
pub(crate) fn read_request(
    reader: &mut impl BufRead,
    mut check: impl FnMut() -> Result<()>,
) -> Result<Option<ScriptRequest>> {
    let mut line = Vec::new();
    while !line.ends_with(b"\n") {
        check()?;
        if line.len() >= MAX_REQUEST_BYTES {
            return Err(protocol_error("more than 32 MiB"));
        }
        let room = (MAX_REQUEST_BYTES - line.len()) as u64;
        if is_end_of_stream(reader.take(room).read_until(b'\n', &mut line)) {
            return Ok(None);
        }
    }
    let mut request: ScriptRequest = serde_json::from_slice(&line).map_err(protocol_error)?;
    loop {
        check()?;
        if request.payload_length > MAX_REQUEST_BYTES {
            return Err(protocol_error("more than 32 MiB"));
        }
        let missing = (request.payload_length - request.payload.len()) as u64;
        if missing == 0 {
            return Ok(Some(request));
        }
        if is_end_of_stream(reader.take(missing).read_to_end(&mut request.payload)) {
            return Ok(None);
        }
    }
}

/// Whether a read shows that the client has gone. A read that has timed out does not.
fn is_end_of_stream(read: std::io::Result<usize>) -> bool {
    match read {
        Ok(length) => length == 0,
        Err(error) => error.kind() != ErrorKind::WouldBlock,
    }
}

/// Returns the error with which a test fails if its client breaks the protocol.
pub(crate) fn protocol_error(cause: impl Display) -> Error {
    Error::failure(format!("the script sent an invalid request: {cause}"))
}

/// Sends answers to a client. Any number of threads may use it at once. Each method takes the ID of
/// the request that it answers.
pub(crate) struct AnswerWriter<'a> {
    socket: &'a UnixStream,
    /// Is held while a message is written, so that messages are not interleaved.
    write_lock: Mutex<()>,
}

impl<'a> AnswerWriter<'a> {
    pub(crate) fn new(socket: &'a UnixStream) -> Self {
        Self { socket, write_lock: Mutex::new(()) }
    }

    /// Sends a piece of a call's output, ahead of the call's result.
    pub(crate) fn send_output(&self, id: &Value, bytes: &[u8]) {
        self.send(id, json!({ "bytes": bytes.len() }), bytes);
    }

    pub(crate) fn send_result(&self, id: &Value, result: Value) {
        self.send(id, json!({ "result": result }), &[]);
    }

    /// Sends an error. `kind` tells the Python client which exception to raise.
    pub(crate) fn send_error(&self, id: &Value, kind: &str, message: &str) {
        self.send(id, json!({ "error": { "kind": kind, "message": message } }), &[]);
    }

    /// Sends the error for a command that had to succeed, with the end of its standard error.
    pub(crate) fn send_command_failure(&self, id: &Value, message: &str, stderr: &str) {
        let error = json!({ "kind": "assertion", "message": message, "stderr": stderr });
        self.send(id, json!({ "error": error }), &[]);
    }

    fn send(&self, id: &Value, mut message: Value, payload: &[u8]) {
        if !id.is_null() {
            message["id"] = id.clone();
        }
        let bytes = [format!("{message}\n").as_bytes(), payload].concat();
        let _write_lock = self.write_lock.lock();
        let mut socket = self.socket;
        // If the client has gone, the next read shows that.
        let _ = socket.write_all(&bytes);
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    fn read(mut bytes: &[u8]) -> Result<Option<ScriptRequest>> {
        read_request(&mut bytes, || Ok(()))
    }

    #[test]
    fn a_request_that_arrives_in_pieces_is_read_whole() {
        let (mut client, server) = UnixStream::pair().unwrap();
        server.set_nonblocking(true).unwrap();
        let mut pieces =
            ["", r#"{"id": 7, "method": "in"#, "put\", \"bytes\": 3}\na", "", "\nc"].into_iter();
        let send_next_piece = || {
            client.write_all(pieces.next().unwrap_or_default().as_bytes()).unwrap();
            Ok(())
        };
        let request = read_request(&mut BufReader::new(server), send_next_piece).unwrap().unwrap();
        assert_eq!(
            (request.id, &*request.method, &*request.payload),
            (json!(7), "input", &b"a\nc"[..])
        );
    }

    #[test]
    fn an_incomplete_request_is_the_end_of_the_connection() {
        for bytes in ["", r#"{"method": "finish"}"#, "{\"method\": \"input\", \"bytes\": 2}\na"] {
            assert!(read(bytes.as_bytes()).unwrap().is_none(), "{bytes}");
        }
    }

    #[test]
    fn an_invalid_or_oversized_request_fails_the_test() {
        for bytes in ["text\n", "{}\n", "{\"method\": \"input\", \"bytes\": 33554433}\n"] {
            let error = read(bytes.as_bytes()).err().unwrap();
            assert!(error.message.starts_with("the script sent an invalid request: "), "{error}");
        }
    }

    #[test]
    fn an_answer_has_an_id_only_if_the_request_had_one() {
        let (mut client, server) = UnixStream::pair().unwrap();
        let writer = AnswerWriter::new(&server);
        writer.send_output(&json!(1), b"ab");
        writer.send_result(&Value::Null, json!(true));
        drop(server);
        let mut text = String::new();
        client.read_to_string(&mut text).unwrap();
        assert_eq!(text, "{\"bytes\":2,\"id\":1}\nab{\"result\":true}\n");
    }
}
