//! Looks into a process that a watch holds. gdb runs on the host, where it is fast, in the script's
//! root; it reaches that one thread through a [stub].

mod stub;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};
use store_agent::Command;
use store_agent::monitoring::{Order, Touch};
use store_builder::{sandbox_error, tail};
use store_core::Context;
use store_sandbox::Mount;

use super::reflection::Found;
use super::{Answer, MachineCall, Raised};
use crate::client;
use crate::network::Patience;
use crate::rig::Rig;

/// For putting the thread back as it was.
const END_LIMIT: Duration = Duration::from_secs(10);
const FILE_LIMIT: usize = 1024;

impl MachineCall<'_> {
    pub(super) fn probe(&self) -> Answer {
        if Rig::parse::<Value>(self.network.rig.job, "scriptOptions")?["probes"] != true {
            return Err(self.cannot("a probe needs `enableProbes = true` in the spec"));
        }
        let ((id, _), hold) = self.hold()?;
        let mut request = json!({
            "method": self.call.method,
            "expression": self.call.param::<Option<String>>("expression")?,
            "frame": self.call.param::<Option<u32>>("frame")?,
        });
        let watch = self
            .node
            .log
            .watches
            .ledger()
            .watches
            .get(id as usize)
            .map(|it| json!([it.binary, it.stops]));
        request["watch"] = watch.into();
        let hold = hold.ok_or_else(|| self.cannot("that process is no longer held"))?;
        let (_, maps) = self.touch(hold, Touch::Begin)?;
        let answer = self.debug(hold, &String::from_utf8_lossy(&maps), request);
        let end = Command::Monitor(Order::Held(hold, Touch::End { undo: answer.is_err() }));
        self.network.request(self.node, end, Patience::of(END_LIMIT), |_| Ok(()))?;
        answer
    }

    fn touch(&self, hold: u32, touch: Touch) -> Answer<(i32, Vec<u8>)> {
        self.output_of(Command::Monitor(Order::Held(hold, touch)))
    }

    fn debug(&self, hold: u32, maps: &str, mut request: Value) -> Answer {
        let (job, mut files) = (self.network.rig.job, Vec::new());
        let (folder, mut sandbox) = (job.store.scratch()?, client::sandbox(job, "/usr/bin/gdb")?);
        for (number, (start, Found { path, on_host, header, debug })) in
            self.mapped(maps)?.into_iter().enumerate()
        {
            let Some(header) = header else { continue };
            let inside = format!("/files/{number}");
            sandbox.mount(&inside, Mount::ReadOnly(on_host));
            if let Some((name, debug)) = header.debug_file.zip(debug) {
                sandbox.mount(format!("/debug/{name}"), Mount::ReadOnly(debug));
            }
            files.push(json!({ "file": inside, "path": path, "start": start, "shift": start.wrapping_sub(header.first_address) }));
        }
        request["files"] = files.into();
        sandbox.mount("/request", Mount::Text(request.to_string().into()));
        sandbox.mount("/probe.py", Mount::Text(include_bytes!("probes/probe.py").into()));
        sandbox.mount("/line", Mount::Writable(folder.path().into()));
        sandbox.args(["--nx", "--batch", "--command=/probe.py"]).env("LC_ALL", "C.UTF-8");
        let log = folder.join("log");
        sandbox.output(File::create(&log).path_context("create", &log)?).map_err(sandbox_error)?;

        // A socket's path has to be short.
        let top = File::open(folder.path()).path_context("open", folder.path())?;
        let listener =
            UnixListener::bind(PathBuf::from(format!("/proc/self/fd/{}/socket", top.as_raw_fd())));
        let listener = listener
            .and_then(|it| it.set_nonblocking(true).map(|()| it))
            .context("listen for gdb")?;
        let gdb = sandbox.spawn().map_err(sandbox_error)?;
        let late = || self.late(&format!("{} did not end", self.call.method), "");
        let accepted = self.network.poll(self.patience, || match listener.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Ok(gdb.wait_timeout(Duration::ZERO).map(|_| None))
            }
            accepted => accepted.map(|it| Some(Some(it.0))).context("hear gdb"),
        })?;
        accepted.ok_or_else(late)?.map(|socket| stub::serve(self, hold, socket)).transpose()?;
        self.network.wait(self.patience, |time| Ok(gdb.wait_timeout(time)))?.ok_or_else(late)?;

        let answer = read_own(folder.join("answer"))
            .ok()
            .and_then(|it| serde_json::from_slice::<Value>(&it).ok());
        match answer {
            Some(mut answer) => match answer["error"].as_str() {
                Some(error) => Err(self.cannot(error)),
                None => Ok(answer["result"].take()),
            },
            None => Err(self
                .cannot(&format!("gdb has failed:{}", tail(&read_own(log).unwrap_or_default())))),
        }
    }

    /// Each file with code in a proc_pid_maps(5), and where its first mapping starts.
    fn mapped(&self, maps: &str) -> Answer<Vec<(u64, Found)>> {
        let mappings: Vec<_> =
            maps.lines().filter_map(store_agent::monitoring::Mapping::parse).collect();
        let (mut first, mut found) = (None, Vec::new());
        for mapping in mappings.iter().filter(|it| it.path.starts_with('/')) {
            if mapping.offset == 0 {
                first = Some(mapping);
            }
            if let Some(first) = first.take_if(|it| {
                mapping.is_code && it.path == mapping.path && found.len() < FILE_LIMIT
            }) {
                match self.find(first.path) {
                    // It has been deleted, or was never a file.
                    Err(Raised::Machine(_)) => {}
                    file => found.push((first.addresses.start, file?)),
                }
            }
        }
        Ok(found)
    }
}

/// A link that gdb has made would lead to the host's files.
fn read_own(path: PathBuf) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if fs::symlink_metadata(&path)?.is_file() {
        File::open(path)?.take(64 << 20).read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}
