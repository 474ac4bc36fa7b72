//! Records the frames that pass through the virtual Ethernet switch, in one file for each VLAN. The
//! files have the format of pcap-savefile(5), which Wireshark and tcpdump read.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use store_core::{Context, Result};

/// No more frames are added to a file once it has this size.
const MAX_FILE_SIZE: usize = 1 << 30;
/// The file header: the magic number, version 2.4, two unused fields, the maximum frame length, and
/// the link type Ethernet.
const HEADER: [u32; 6] = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 1 << 18, 1];

/// A running packet capture.
pub(super) struct PacketCapture {
    directory: PathBuf,
    /// The file of each VLAN, and its size so far.
    files: HashMap<u16, (BufWriter<File>, usize)>,
    /// The first write error, after which nothing more is written.
    result: io::Result<()>,
}

impl PacketCapture {
    pub(super) fn new(directory: &Path) -> Self {
        Self { directory: directory.to_owned(), files: HashMap::new(), result: Ok(()) }
    }

    pub(super) fn add(&mut self, vlan: u16, frame: &[u8]) {
        if self.result.is_ok() {
            self.result = self.write(vlan, frame);
        }
    }

    pub(super) fn flush(&mut self) {
        if self.result.is_ok() {
            self.result = self.flush_files();
        }
    }

    pub(super) fn finish(mut self) -> Result<()> {
        self.flush();
        self.result.path_context("write", &self.directory)
    }

    fn flush_files(&mut self) -> io::Result<()> {
        for (file, _) in self.files.values_mut() {
            file.flush()?;
        }
        Ok(())
    }

    fn write(&mut self, vlan: u16, frame: &[u8]) -> io::Result<()> {
        let (file, size) = match self.files.entry(vlan) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                fs::create_dir_all(&self.directory)?;
                // The file may exist, because a network that is restored from a snapshot continues
                // with a copy of the files that the snapshot holds.
                let path = self.directory.join(format!("vlan{vlan}.pcap"));
                let mut file = File::options().create(true).append(true).open(path)?;
                let size = file.metadata()?.len() as usize;
                if size == 0 {
                    file.write_all(HEADER.map(u32::to_le_bytes).as_flattened())?;
                }
                new.insert((BufWriter::new(file), size))
            }
        };
        if *size >= MAX_FILE_SIZE {
            return Ok(());
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let length = frame.len() as u32;
        let record_header =
            [now.as_secs() as u32, now.subsec_micros(), length, length].map(u32::to_le_bytes);
        *size += record_header.as_flattened().len() + frame.len();
        file.write_all(record_header.as_flattened()).and_then(|()| file.write_all(frame))
    }
}
