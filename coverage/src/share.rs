//! The counter files that one machine has given during one step, as it gave them.

use std::fs;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};
use store_core::{Context, Result, files};

use crate::Parsed;
use crate::paths::walk;
use crate::reader::NONSENSE;

const LIMIT: u64 = 1 << 30;

#[derive(Default, Serialize, Deserialize)]
pub struct Share {
    pub files: Vec<CounterFile>,
    /// Sentences on what could not be had.
    pub losses: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct CounterFile {
    /// For messages.
    pub name: String,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// Those of its counts that an earlier share has, as another counter file. Mostly empty.
    #[serde(with = "serde_bytes")]
    pub earlier: Vec<u8>,
}

impl Share {
    /// Of the files in a folder whose names `is_wanted`. It follows no link.
    pub fn of_folder(top: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let files = walk(top, is_wanted)?.into_iter().map(|name| {
            let path = top.join(&name);
            Ok(CounterFile {
                name,
                bytes: fs::read(&path).path_context("read", &path)?,
                earlier: Vec::new(),
            })
        });
        Ok(Self { files: files.collect::<Result<_>>()?, losses: Vec::new() })
    }

    /// Adds it to any that is there. It writes nothing if it is empty.
    pub fn write(mut self, folder: &Path, step: &str, machine: &str) -> Result<()> {
        if self.files.is_empty() && self.losses.is_empty() {
            return Ok(());
        }
        let path = folder.join(name(step, machine));
        match path.exists().then(|| Self::read(&path)) {
            Some(Ok(Self { files, losses })) => {
                self.files.extend(files);
                self.losses.extend(losses);
            }
            Some(Err(why)) => self.losses.push(format!("earlier counters are left out: {why}")),
            None => {}
        }
        let plain = postcard::to_stdvec(&self).expect("a share is plain data");
        let mut encoder = zstd::bulk::Compressor::new(1).context("compress")?;
        encoder.include_checksum(true).context("compress")?;
        files::create_folder(folder)?;
        fs::write(&path, encoder.compress(&plain).context("compress")?).path_context("write", &path)
    }

    pub(crate) fn read(path: &Path) -> Parsed<Self> {
        let (file, mut plain) = (fs::File::open(path).or(Err("it cannot be read"))?, Vec::new());
        let decoder = zstd::Decoder::new(file).or(Err(NONSENSE))?;
        decoder.take(LIMIT).read_to_end(&mut plain).or(Err(NONSENSE))?;
        postcard::from_bytes(&plain).or(Err(NONSENSE))
    }
}

/// That of a share's file.
pub(crate) fn name(step: &str, machine: &str) -> String {
    format!("{step}.{machine}")
}
