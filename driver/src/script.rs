//! Runs a test's script with the store's own Python, in a sandbox.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use rustix::fs::OFlags;
use serde::Serialize;
use serde_json::{Map, Value, json};
use store_builder::sandbox_error;
use store_core::{Context, Error, Result, Scratch, files};
use store_machine::Tap;
use store_sandbox::{Attachment, Mount, Process};
use store_vmimage::{Draft, Snapshot};

use crate::client;
use crate::logs::{Log, LogFile};
use crate::network::{Network, TICK};
use crate::plan::ROOT;
use crate::protocol::{Ending, Next, Server};
use crate::rig::Rig;

/// Folders in the sandbox: the one whose files join the result, and the one that has the record of
/// each step so far.
const OUT: &str = "/out";
const JOURNAL: &str = "/journal";
const CONNECTION_FD: i32 = 3;
/// Where the script finds the person's standard input, output and error, for its prompt.
const PERSON_FDS: [i32; 3] = [0, 4, 5];
const LINE_LIMIT: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    /// Only look for mistakes.
    Check,
    Run,
    /// Give a prompt if the script fails.
    Debug,
    /// Give a prompt instead.
    Prompt,
    /// The client is another tool, and hears of what would end a script.
    Fork,
}

pub(crate) struct Script {
    mode: Mode,
    process: Process,
    attachment: Option<Attachment>,
    connection: UnixStream,
    printer: JoinHandle<()>,
    printed: Tap,
    folder: Scratch,
}

impl Script {
    /// The script can read the store objects that it mentions.
    pub(crate) fn start(rig: &Rig<'_>, mode: Mode, log: &Log) -> Result<Self> {
        let job = rig.job;
        let (connection, theirs) = UnixStream::pair().context("create a socket")?;
        connection.set_read_timeout(Some(TICK)).context("create a socket")?;
        let (printed, writer) = io::pipe().context("create a pipe")?;
        let folder = job.store.scratch()?;

        let mut sandbox = client::python(job)?;
        sandbox.mount(client::FOLDER, rig.client());
        sandbox.args(["-B", "-u", "-m", "store_driver"]).current_dir("/tmp");
        sandbox.env("PYTHONPATH", client::FOLDER).env("LC_ALL", "C.UTF-8");
        sandbox.env("PATH", "/usr/bin").env("HOME", "/tmp").env("out", OUT);
        sandbox.descriptor(CONNECTION_FD, theirs).output(writer).map_err(sandbox_error)?;
        // A replay has to go through sets in the same order.
        sandbox.env("PYTHONHASHSEED", "0").env("STORE_SCRIPT", "1");
        for inside in [OUT, JOURNAL] {
            files::create_folder(&folder.join(&inside[1..]))?;
            sandbox.mount(inside, Mount::Writable(folder.join(&inside[1..])));
        }
        let all =
            [job.text("testScript")?, job.text("cases")?, job.text("scriptOptions")?].concat();
        for object in
            job.store.closure(store_vmimage::mentioned(&all, &job.derivation.input_sources))?
        {
            sandbox.mount(object.to_string(), Mount::ReadOnly(job.store.real_path(&object)));
        }
        let (process, attachment) = match mode {
            Mode::Run | Mode::Check => sandbox.spawn().map(|process| (process, None)),
            _ => {
                sandbox.env("TERM", std::env::var_os("TERM").unwrap_or("dumb".into()));
                sandbox
                    .spawn_attached(PERSON_FDS)
                    .map(|(process, attached)| (process, Some(attached)))
            }
        }
        .map_err(sandbox_error)?;
        let (file, log) = (log.file("script.log")?, log.clone());
        let printed = Tap::new(printed);
        let source = printed.clone();
        let printer = thread::spawn(move || print(source, file, &log));
        Ok(Self { mode, process, attachment, connection, printer, printed, folder })
    }

    /// Answers calls until the script ends. It first looks for mistakes in the steps that lead to
    /// each of `check`, and replays those that lead to `replay`.
    pub(crate) fn serve(
        &self,
        network: &Network<'_>,
        check: &[usize],
        replay: Option<usize>,
        next: Next<'_>,
    ) -> Result<Ending> {
        let description = self.describe(network.rig, check, replay)?;
        Ok(match Server::serve(network, &self.connection, self.mode, description, next) {
            Ending::Left => {
                let status = self.process.wait_timeout(20 * TICK);
                let status = status.map_or("it runs on".into(), |status| status.to_string());
                let message = format!("Python left before the script's end ({status})");
                Ending::Failed(Error::failure(message), None)
            }
            ending => ending,
        })
    }

    /// Waits until all that it has printed is in the log.
    pub(crate) fn flush(&self) {
        self.printed.drain();
    }

    /// Where it saves files.
    pub(crate) fn saved(&self) -> PathBuf {
        self.folder.join(&OUT[1..])
    }

    /// Returns what keeps [`Self::saved`] in being.
    pub(crate) fn stop(self) -> Scratch {
        drop((self.process, self.attachment));
        self.printer.join().expect("printing does not panic");
        self.folder
    }

    /// Adds the records of the first so many steps.
    pub(crate) fn save_journal(&self, draft: &Draft<'_>, count: usize) -> Result<()> {
        (0..count).try_for_each(|depth| {
            // A link would lead to the host's files.
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let path = self.record(depth);
            let file = rustix::fs::open(&path, flags, 0.into()).path_context("read", &path)?;
            draft.add_file(&format!("journal-{depth}"), File::from(file))
        })
    }

    /// The script reads them only once it is served.
    pub(crate) fn restore_journal(&self, snapshot: &Snapshot, count: usize) -> Result<()> {
        (0..count).try_for_each(|depth| {
            let file =
                File::create_new(self.record(depth)).path_context("create", &self.record(depth))?;
            snapshot.extract(&format!("journal-{depth}"), file)
        })
    }

    fn record(&self, depth: usize) -> PathBuf {
        self.folder.join(&JOURNAL[1..]).join(depth.to_string())
    }

    fn describe(&self, rig: &Rig<'_>, check: &[usize], replay: Option<usize>) -> Result<Value> {
        let (nodes, plan) = (rig.manifests.iter(), &rig.plan);
        let forwards = nodes.clone().flat_map(|node| {
            node.forwards.iter().map(|it| json!([node.name, it.host, it.guest, it.address]))
        });
        let cases = plan.cases[1..].iter();
        let cases = cases.map(|case| (case.name.clone(), json!(plan.texts(case.last)[1..])));
        Ok(json!({
            "script": plan.steps[ROOT].text,
            "cases": cases.collect::<Map<_, _>>(),
            "check": check.iter().map(|&step| plan.texts(step)).collect::<Vec<_>>(),
            "replay": replay.map_or(Vec::new(), |step| plan.texts(step)),
            "machines": nodes.clone().map(|node| &node.name).collect::<Vec<_>>(),
            "vlans": nodes.clone().flat_map(|node| &node.hardware.vlans).collect::<Vec<_>>(),
            "forwards": forwards.collect::<Vec<_>>(),
            "mode": self.mode,
            "options": Rig::parse::<Value>(rig.job, "scriptOptions")?,
        }))
    }
}

fn print(printed: Tap, mut file: LogFile, log: &Log) {
    let (mut printed, mut line) = (BufReader::new(printed), Vec::new());
    while let Ok(1..) = printed.by_ref().take(LINE_LIMIT).read_until(b'\n', &mut line) {
        log.show(String::from_utf8_lossy(&line).trim_end_matches('\n'));
        file.append(&std::mem::take(&mut line));
    }
}
