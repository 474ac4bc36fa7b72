//! Runs a test's script with the store's own Python, in a sandbox.

use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread::{self, JoinHandle};

use include_dir::{Dir, include_dir};
use serde_json::{Value, json};
use store_builder::{Job, materialise, sandbox_error};
use store_core::{Blame, Context, Error, Result, Scratch, files};
use store_sandbox::{Attachment, Mount, Process, Root, Sandbox};

use crate::Failure;
use crate::logs::{Log, LogFile};
use crate::network::{Network, TICK};
use crate::protocol::{Ending, Server};
use crate::report::adopt_files;

static CLIENT: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/python/store_driver");
/// Folders in the sandbox: the client's, and the one whose files join the result.
const CLIENT_FOLDER: &str = "/driver";
const OUT: &str = "/out";
const CONNECTION_FD: i32 = 3;
/// Where the script finds the person's standard input, output and error, for its prompt.
const PERSON_FDS: [i32; 3] = [0, 4, 5];
const LINE_LIMIT: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Run,
    /// Give a prompt if the script fails.
    Debug,
    /// Give a prompt instead.
    Prompt,
}

pub(crate) struct Script<'a> {
    text: &'a str,
    mode: Mode,
    /// What the spec says of how to run it.
    options: Value,
    process: Process,
    attachment: Option<Attachment>,
    connection: UnixStream,
    printer: JoinHandle<()>,
    saved: Scratch,
}

/// The name and the text of each file of the Python package `store_driver`.
pub fn client_files() -> impl Iterator<Item = (&'static Path, &'static [u8])> {
    CLIENT.files().map(|file| (file.path(), file.contents()))
}

impl<'a> Script<'a> {
    /// The script can read the store objects that it mentions.
    pub(crate) fn start(job: &Job<'_>, text: &'a str, mode: Mode, log: &Log) -> Result<Self> {
        let (connection, theirs) = UnixStream::pair().to("create a socket")?;
        connection.set_read_timeout(Some(TICK)).to("create a socket")?;
        let (printed, writer) = io::pipe().to("create a pipe")?;
        let (options, saved) = (job.text("scriptOptions")?, job.store.scratch()?);
        files::create_folder(&saved.join("out"))?;

        let root = Root::ReadOnly(materialise(job.store, &job.input("python")?)?);
        let mut sandbox = Sandbox::new(root, "/usr/bin/python3");
        sandbox.args(["-B", "-u", "-m", "store_driver"]).current_dir("/tmp");
        sandbox.env("PYTHONPATH", CLIENT_FOLDER).env("LC_ALL", "C.UTF-8");
        sandbox.env("PATH", "/usr/bin").env("HOME", "/tmp").env("out", OUT);
        sandbox.descriptor(CONNECTION_FD, theirs).output(writer).map_err(sandbox_error)?;
        sandbox.mount(OUT, Mount::Writable(saved.join("out")));
        for (name, source) in client_files() {
            sandbox.mount(
                Path::new(CLIENT_FOLDER).join("store_driver").join(name),
                Mount::Text(source.into()),
            );
        }
        let all = [text, options].concat();
        for object in
            job.store.closure(store_vmimage::mentioned(&all, &job.derivation.input_sources))?
        {
            sandbox.mount(object.to_string(), Mount::ReadOnly(job.store.real_path(&object)));
        }
        let (process, attachment) = match mode {
            Mode::Run => sandbox.spawn().map(|process| (process, None)),
            _ => {
                sandbox.env("TERM", std::env::var_os("TERM").unwrap_or("dumb".into()));
                sandbox
                    .spawn_attached(PERSON_FDS)
                    .map(|(process, attached)| (process, Some(attached)))
            }
        }
        .map_err(sandbox_error)?;
        let (file, log) = (log.file("script.log")?, log.clone());
        let printer = thread::spawn(move || print(printed, file, &log));
        let options = serde_json::from_str(options).map_err(Error::input)?;
        Ok(Self { text, mode, options, process, attachment, connection, printer, saved })
    }

    /// Answers calls until the script ends. Returns its failure, if it failed; an error is one of
    /// the host's, and no verdict on the test.
    pub(crate) fn serve(self, network: &Network<'_>) -> Result<Option<(Error, Failure)>> {
        let ending =
            match Server::serve(network, &self.connection, self.mode, self.describe(network)) {
                Ending::Passed => None,
                Ending::Failed(error, line) => Some((error, line)),
                Ending::Left => {
                    let status = self.process.wait_timeout(20 * TICK);
                    let status = status.map_or("it runs on".into(), |status| status.to_string());
                    Some((
                        Error::work(format!("Python left before the script's end ({status})")),
                        None,
                    ))
                }
            };
        drop((self.process, self.attachment));
        self.printer.join().expect("printing does not panic");
        adopt_files(&self.saved.join("out"), &network.log.folder)?;
        let Some((mut error, line)) = ending else { return Ok(None) };
        if error.blame == Blame::Host {
            return Err(error);
        }
        record_screens(network);
        // What a service has just said may still be on its way.
        if network.nodes.iter().any(|node| node.has_systemd() && node.machine().is_some()) {
            thread::sleep(6 * TICK);
        }
        error.message += &network.circumstances();
        let text = line.and_then(|line| self.text.lines().nth(line.checked_sub(1)?));
        let text = text.map(|text| text.trim().to_owned());
        Ok(Some((error.clone(), Failure { message: error.message, line, text })))
    }

    fn describe(&self, network: &Network<'_>) -> Value {
        let nodes = network.nodes.iter().map(|node| &node.manifest);
        let forwards = nodes.clone().flat_map(|node| {
            node.forwards.iter().map(|it| json!([node.name, it.host, it.guest, it.address]))
        });
        json!({
            "script": self.text,
            "machines": nodes.clone().map(|node| &node.name).collect::<Vec<_>>(),
            "vlans": nodes.clone().flat_map(|node| &node.hardware.vlans).collect::<Vec<_>>(),
            "forwards": forwards.collect::<Vec<_>>(),
            "mode": match self.mode {
                Mode::Run => "run",
                Mode::Debug => "debug",
                Mode::Prompt => "prompt",
            },
            "options": self.options,
        })
    }
}

/// Keeps what each screen shows at a failure.
fn record_screens(network: &Network<'_>) {
    for node in network.nodes.iter().filter(|node| node.has_screen()) {
        if let Some(Ok(picture)) = node.machine().map(|machine| machine.screenshot()) {
            // The failure itself matters more than why this could not be written.
            let _ = std::fs::write(
                network.log.folder.join(format!("machines/{}/failure.png", node.name())),
                picture,
            );
        }
    }
}

fn print(printed: PipeReader, mut file: LogFile, log: &Log) {
    let (mut printed, mut line) = (BufReader::new(printed), Vec::new());
    while let Ok(1..) = printed.by_ref().take(LINE_LIMIT).read_until(b'\n', &mut line) {
        log.show(String::from_utf8_lossy(&line).trim_end_matches('\n'));
        file.append(&std::mem::take(&mut line));
    }
}
