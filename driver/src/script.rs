//! Runs a test's script with the store's own Python, in a sandbox, and answers its calls.

use std::io::{self, BufRead, BufReader, ErrorKind, PipeReader, Write};
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};

use serde::Deserialize;
use serde_json::{Value, json};
use store_builder::{Job, materialise, sandbox_error};
use store_core::{Blame, Context, Error, Result, StorePath};
use store_sandbox::{Mount, Process, Root, Sandbox};

use crate::Failure;
use crate::calls::{self, Raised};
use crate::logs::{Log, LogFile};
use crate::network::{Network, TICK};

const CLIENT: [(&str, &str); 4] = [
    ("__init__.py", include_str!("../python/store_driver/__init__.py")),
    ("__main__.py", include_str!("../python/store_driver/__main__.py")),
    ("connection.py", include_str!("../python/store_driver/connection.py")),
    ("machine.py", include_str!("../python/store_driver/machine.py")),
];
const CLIENT_FOLDER: &str = "/driver";
const CONNECTION_FD: i32 = 3;

pub(crate) struct Script<'a> {
    text: &'a str,
    process: Process,
    connection: BufReader<UnixStream>,
    printer: JoinHandle<()>,
}

#[derive(Deserialize)]
struct Request {
    method: String,
    #[serde(default)]
    params: Value,
    /// The line of the script that makes the call.
    line: Option<usize>,
}

/// How Python says that the script failed.
#[derive(Deserialize)]
struct Exception {
    message: String,
    line: Option<usize>,
    #[serde(default)]
    syntax: bool,
}

impl<'a> Script<'a> {
    /// The script can read the store objects that it mentions.
    pub(crate) fn start(job: &Job<'_>, text: &'a str, root: &StorePath, log: &Log) -> Result<Self> {
        let (connection, theirs) = UnixStream::pair().to("create a socket")?;
        connection.set_read_timeout(Some(TICK)).to("create a socket")?;
        let (printed, writer) = io::pipe().to("create a pipe")?;
        let root = Root::ReadOnly(materialise(job.store, root)?);
        let mut sandbox = Sandbox::new(root, "/usr/bin/python3");
        sandbox.args(["-B", "-u", "-m", "store_driver"]).current_dir("/tmp");
        sandbox.env("PYTHONPATH", CLIENT_FOLDER).env("LC_ALL", "C.UTF-8");
        sandbox.env("PATH", "/usr/bin").env("HOME", "/tmp");
        sandbox.descriptor(CONNECTION_FD, theirs).output(writer).map_err(sandbox_error)?;
        for (name, source) in CLIENT {
            sandbox
                .mount(format!("{CLIENT_FOLDER}/store_driver/{name}"), Mount::Text(source.into()));
        }
        let mentioned = store_vmimage::mentioned(text, &job.derivation.input_sources);
        for object in job.store.closure(mentioned)? {
            sandbox.mount(object.to_string(), Mount::ReadOnly(job.store.real_path(&object)));
        }
        let process = sandbox.spawn().map_err(sandbox_error)?;
        let (file, log) = (log.file("script.log")?, log.clone());
        let printer = thread::spawn(move || print(printed, file, &log));
        Ok(Self { text, process, connection: BufReader::new(connection), printer })
    }

    /// Answers calls until the script ends. Returns its failure, if it failed; an error is one of
    /// the host's, and no verdict on the test.
    pub(crate) fn serve(mut self, network: &Network<'_>) -> Result<Option<(Error, Failure)>> {
        let mut line = None;
        let ending = self.answer_calls(network, &mut line);
        drop(self.process);
        self.printer.join().expect("printing does not panic");
        match ending {
            Ok(()) => Ok(None),
            Err(error) if error.blame == Blame::Host => Err(error),
            Err(error) => {
                let text = line.and_then(|line| self.text.lines().nth(line.checked_sub(1)?));
                let text = text.map(|text| text.trim().to_owned());
                Ok(Some((error.clone(), Failure { message: error.message, line, text })))
            }
        }
    }

    /// `line` follows the line of the script that is being served.
    fn answer_calls(&mut self, network: &Network<'_>, line: &mut Option<usize>) -> Result<()> {
        loop {
            *line = None;
            let request = self.receive(network)?;
            *line = request.line;
            let answer = match request.method.as_str() {
                "describe" => Ok(json!({ "script": self.text, "machines": network.names() })),
                "finish" => match calls::parse(request.params["failure"].clone()) {
                    Ok(None) => return network.check(),
                    Ok(Some(Exception { message, line: at, syntax })) => {
                        *line = at;
                        return Err(if syntax {
                            Error::input(message)
                        } else {
                            Error::work(message)
                        });
                    }
                    Err(raised) => Err(raised),
                },
                method => calls::answer(network, method, request.params),
            };
            let error = |kind, message| json!({ "error": { "kind": kind, "message": message } });
            let answer = match answer {
                Ok(result) => json!({ "result": result }),
                Err(Raised::Assertion(message)) => error("assertion", message),
                Err(Raised::Machine(message)) => error("machine", message),
                Err(Raised::Fatal(error)) => return Err(error),
            };
            // If Python has gone, the next read says so.
            let _ = self.connection.get_ref().write_all(format!("{answer}\n").as_bytes());
        }
    }

    fn receive(&mut self, network: &Network<'_>) -> Result<Request> {
        let mut line = Vec::new();
        loop {
            network.check()?;
            match self.connection.read_until(b'\n', &mut line) {
                Ok(_) if line.ends_with(b"\n") => break,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                _ => {
                    let status = self.process.wait_timeout(20 * TICK);
                    let status = status.map_or("it runs on".into(), |status| status.to_string());
                    return Err(Error::work(format!(
                        "Python left before the script's end ({status})"
                    )));
                }
            }
        }
        serde_json::from_slice(&line)
            .map_err(|e| Error::work(format!("the script sent nonsense: {e}")))
    }
}

fn print(printed: PipeReader, mut file: LogFile, log: &Log) {
    for line in BufReader::new(printed).split(b'\n').map_while(io::Result::ok) {
        log.show(&String::from_utf8_lossy(&line));
        file.append(&[&line[..], b"\n"].concat());
    }
}
