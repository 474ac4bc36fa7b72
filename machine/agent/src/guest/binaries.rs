//! Finds programs and libraries for the host, which reads their symbols.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use store_agent::CHUNK;

use crate::open::Open;
use crate::{Agent, Context, Result};

const LIBRARIES: [&str; 3] = ["/usr/local/lib", "/usr/lib/x86_64-linux-gnu", "/usr/lib"];

pub(crate) fn locate(agent: &Agent, id: u32, name: &str) -> Result<()> {
    let path = agent.environment.lock().unwrap().get("PATH").cloned().unwrap_or_default();
    let found = match name.contains('/') {
        true => PathBuf::from(name),
        false => (path.split(':').chain(LIBRARIES).map(|folder| Path::new(folder).join(name)))
            .find(|file| file.is_file())
            .ok_or_else(|| missing(name))?,
    };
    let found = fs::canonicalize(found).to(format_args!("find {name}"))?;
    let file = found.metadata().ok().filter(|it| it.is_file());
    let file = file.ok_or_else(|| format!("{name} is not a file"))?;
    let bytes = format!("{}.{} {}", file.ctime(), file.ctime_nsec(), found.display()).into();
    agent.link.output(id, bytes);
    Ok(())
}

/// Only a library's development package has its name without the version.
fn missing(name: &str) -> String {
    let entries = LIBRARIES.iter().flat_map(fs::read_dir).flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let longer = names.filter(|it| it.starts_with(&format!("{name}.")) && it.contains(".so"));
    let hint = longer.min().map(|it| format!("; did you mean '{it}'?")).unwrap_or_default();
    format!("there is no '{name}' on its PATH, nor among its libraries{hint}")
}

pub(crate) fn fetch(agent: &Agent, id: u32, path: &str, open: &Open) -> Result<()> {
    let file = File::open(path).to(format_args!("open {path}"))?;
    while !open.is_cancelled() {
        let mut bytes = Vec::with_capacity(CHUNK);
        match (&file).take(CHUNK as u64).read_to_end(&mut bytes).to(format_args!("read {path}"))? {
            0 => break,
            _ => agent.link.output(id, bytes),
        }
    }
    Ok(())
}
