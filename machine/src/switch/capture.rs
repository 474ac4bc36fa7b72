//! Writes each VLAN's frames to a file, in the format of pcap-savefile(5).

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use store_core::{Context, Result};

/// A file takes no more frames once it has this many bytes.
const LIMIT: usize = 1 << 30;
/// The magic number, version 2.4, two unused fields, the longest frame, and Ethernet.
const HEADER: [u32; 6] = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 1 << 18, 1];

pub(super) struct Capture {
    folder: PathBuf,
    files: HashMap<u16, (BufWriter<File>, usize)>,
    outcome: io::Result<()>,
}

impl Capture {
    pub(super) fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), files: HashMap::new(), outcome: Ok(()) }
    }

    pub(super) fn add(&mut self, vlan: u16, frame: &[u8]) {
        if self.outcome.is_ok() {
            self.outcome = self.write(vlan, frame);
        }
    }

    pub(super) fn flush(&mut self) {
        if self.outcome.is_ok() {
            self.outcome = self.files.values_mut().try_for_each(|(file, _)| file.flush());
        }
    }

    pub(super) fn finish(mut self) -> Result<()> {
        self.flush();
        self.outcome.path_context("write", &self.folder)
    }

    fn write(&mut self, vlan: u16, frame: &[u8]) -> io::Result<()> {
        let (file, size) = match self.files.entry(vlan) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                fs::create_dir_all(&self.folder)?;
                // A fork goes on with a copy of its parent's file.
                let path = self.folder.join(format!("vlan{vlan}.pcap"));
                let mut file = File::options().create(true).append(true).open(path)?;
                let size = file.metadata()?.len() as usize;
                if size == 0 {
                    file.write_all(HEADER.map(u32::to_le_bytes).as_flattened())?;
                }
                new.insert((BufWriter::new(file), size))
            }
        };
        if *size >= LIMIT {
            return Ok(());
        }
        let (now, length) =
            (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), frame.len() as u32);
        let head =
            [now.as_secs() as u32, now.subsec_micros(), length, length].map(u32::to_le_bytes);
        *size += head.as_flattened().len() + frame.len();
        file.write_all(head.as_flattened()).and_then(|()| file.write_all(frame))
    }
}
