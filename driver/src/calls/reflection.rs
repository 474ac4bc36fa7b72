//! The calls that list what a binary has, and finding that binary.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::json;
use store_agent::Command;
use store_core::{Context, Error};
use store_watch::{Binary, Header};

use super::{Answer, MachineCall, Raised};
use crate::held;
use crate::network::Progress;

/// For a file that is not in the store.
const COPY_LIMIT: usize = 2 << 30;

/// A file of a machine's.
pub(super) struct Found {
    /// There, without links.
    pub path: String,
    pub on_host: PathBuf,
    /// `None` unless it is a program or a library.
    pub header: Option<Header>,
    /// On the host, the file that the header names.
    pub debug: Option<PathBuf>,
}

impl MachineCall<'_> {
    pub(super) fn reflect(&self) -> Answer {
        let (binary, _) = self.binary()?;
        let pattern = self.call.param::<Option<String>>("pattern")?.unwrap_or("*".into());
        let listed = match self.call.method {
            "functions" => Ok(json!(binary.functions(&pattern))),
            "variables" => Ok(json!(binary.variables(&pattern))),
            "types" => binary
                .types(&pattern)
                .and_then(|it| serde_json::to_value(it).map_err(|why| why.to_string())),
            _ => binary.lines(&pattern).map(|it| json!(it)),
        };
        listed.map_err(|why| self.cannot(&why))
    }

    /// The one that the call names, and its path in the machine.
    pub(super) fn binary(&self) -> Answer<(Arc<Binary>, String)> {
        let Found { path, on_host, debug, .. } =
            self.find(&self.call.param::<String>("binary")?)?;
        let (rig, key) = (self.network.rig, (path.clone(), on_host.clone(), debug.clone()));
        if let Some(known) = held(&rig.binaries.parsed).get(&key) {
            return Ok((known.clone(), path));
        }
        let read = |file: PathBuf| fs::read(&file).path_context("read", &file);
        let (bytes, debug) = (read(on_host)?, debug.map(read).transpose()?);
        let package = rig.binaries.package(rig.job.store, &self.node.manifest, &path);
        let binary = Binary::new(&path, bytes, debug.as_deref(), package.as_deref());
        let binary = Arc::new(binary.map_err(|why| self.cannot(&why))?);
        held(&rig.binaries.parsed).insert(key, binary.clone());
        Ok((binary, path))
    }

    /// `name` is a path, or the name of a program or of a library.
    pub(super) fn find(&self, name: &str) -> Answer<Found> {
        let (path, on_host) = self.locate(name)?;
        let header = Header::read(File::open(&on_host).path_context("read", &on_host)?);
        let debug = match header.as_ref().and_then(|it| it.debug_file.as_ref()) {
            None => None,
            Some(file) => match self.locate(&format!("/usr/lib/debug/{file}")) {
                Err(Raised::Machine(_)) => None,
                found => Some(found?.1),
            },
        };
        Ok(Found { path, on_host, header, debug })
    }

    /// What the agent sends for a request.
    pub(super) fn output_of(&self, command: Command) -> Answer<(i32, Vec<u8>)> {
        let mut output = Vec::new();
        let status = self.receive(command, 16 << 20, &mut output)?;
        Ok((status, output))
    }

    fn locate(&self, name: &str) -> Answer<(String, PathBuf)> {
        let (rig, (_, said)) = (self.network.rig, self.output_of(Command::Locate(name.into()))?);
        let said = String::from_utf8_lossy(&said);
        let (stamp, path) = said.split_once(' ').unwrap_or_default();
        if let Some(found) = rig.binaries.find(rig.job.store, &self.node.manifest, path, stamp)? {
            return Ok((path.into(), found));
        }
        let key = [self.node.name(), path, stamp].map(str::to_owned);
        if !held(&rig.binaries.copies).contains_key(&key) {
            let folder = rig.job.store.scratch()?;
            let mut copy =
                File::create(folder.join("copy")).path_context("write", folder.path())?;
            self.receive(Command::Fetch(path.into()), COPY_LIMIT, &mut copy)?;
            held(&rig.binaries.copies).entry(key.clone()).or_insert(folder);
        }
        Ok((path.into(), held(&rig.binaries.copies)[&key].join("copy")))
    }

    fn receive(&self, command: Command, limit: usize, to: &mut impl Write) -> Answer<i32> {
        let mut size = 0;
        let status = self.request(command, |progress| {
            let Progress::Output(_, bytes) = progress else { return Ok(()) };
            size += bytes.len();
            match size > limit {
                true => Err(Error::failure(format!(
                    "{} sent more than {} MiB",
                    self.node.name(),
                    limit >> 20
                ))),
                false => to.write_all(bytes).context("copy a machine's file"),
            }
        })?;
        status.ok_or_else(|| self.late(&format!("{} did not end", self.call.method), ""))
    }
}
