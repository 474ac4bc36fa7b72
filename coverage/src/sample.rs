//! The raw counter files that a test collects, and how they are stored until a report is made.
//!
//! A test is divided into *steps*, which are pieces of Python. A *case* is a named list of steps.
//! At the end of each step, the counter files of each machine are saved, unparsed, as one sample. A
//! sample is a file named `STEP.MACHINE`, in postcard compressed with zstd.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};
use store_core::{Context, Result, files};

use crate::ParseResult;
use crate::paths::list_files;
use crate::reader::DAMAGED;

/// A sample is decompressed up to this size.
const MAX_SAMPLE_SIZE: u64 = 1 << 30;

/// The counter files that were collected from one machine during one step.
#[derive(Default, Serialize, Deserialize)]
pub struct CounterSample {
    pub files: Vec<CounterFile>,
    /// Warnings about counters that could not be collected.
    pub losses: Vec<String>,
}

/// The counters of a program, in its compiler's format or in the format that the module `counters`
/// describes.
#[derive(Serialize, Deserialize)]
pub struct CounterFile {
    /// The name by which warnings refer to the file.
    pub name: String,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// Another counter file, with the part of the counts in `bytes` that an earlier sample already
    /// includes. That part is subtracted. This field is usually empty.
    #[serde(with = "serde_bytes")]
    pub earlier: Vec<u8>,
}

/// The machines, steps and cases of a test. They determine which samples the test has.
#[derive(Clone, Serialize, Deserialize)]
pub struct MeasuredTest {
    pub name: String,
    pub machines: Vec<String>,
    /// If this is empty, the report treats the whole test as one case.
    pub cases: Vec<MeasuredCase>,
    /// The names of the steps that run before all cases.
    pub steps: Vec<String>,
}

/// One case of a [`MeasuredTest`].
#[derive(Clone, Serialize, Deserialize)]
pub struct MeasuredCase {
    pub name: String,
    /// The names of the case's steps. A step that several cases share has the same name in all of them.
    pub steps: Vec<String>,
}

impl CounterSample {
    /// Reads the files under `top` whose names pass `is_wanted`. Symbolic links are not followed.
    pub fn from_directory(top: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let mut sample = Self::default();
        for name in list_files(top, is_wanted)? {
            let path = top.join(&name);
            let bytes = fs::read(&path).path_context("read", &path)?;
            sample.files.push(CounterFile { name, bytes, earlier: Vec::new() });
        }
        Ok(sample)
    }

    /// Saves the sample in `directory`, together with any sample that is already there for the same step
    /// and machine. An empty sample is not saved.
    pub fn write(mut self, directory: &Path, step: &str, machine: &str) -> Result<()> {
        if self.files.is_empty() && self.losses.is_empty() {
            return Ok(());
        }
        let path = directory.join(sample_file_name(step, machine));
        if path.exists() {
            match Self::read(&path) {
                Ok(existing) => {
                    self.files.extend(existing.files);
                    self.losses.extend(existing.losses);
                }
                Err(reason) => self.losses.push(format!("earlier counters are left out: {reason}")),
            }
        }
        let encoded = postcard::to_stdvec(&self).expect("a sample is plain data");
        let mut compressor = zstd::bulk::Compressor::new(1).context("compress")?;
        compressor.include_checksum(true).context("compress")?;
        files::create_directory(directory)?;
        let compressed = compressor.compress(&encoded).context("compress")?;
        fs::write(&path, compressed).path_context("write", &path)
    }

    pub(crate) fn read(path: &Path) -> ParseResult<Self> {
        let file = fs::File::open(path).or(Err("it cannot be read"))?;
        let decoder = zstd::Decoder::new(file).or(Err(DAMAGED))?;
        let mut encoded = Vec::new();
        decoder.take(MAX_SAMPLE_SIZE).read_to_end(&mut encoded).or(Err(DAMAGED))?;
        postcard::from_bytes(&encoded).or(Err(DAMAGED))
    }
}

impl MeasuredTest {
    /// Returns the steps of the test and of all its cases, each step once.
    pub(crate) fn all_steps(&self) -> Vec<&String> {
        let steps = self.steps.iter().chain(self.cases.iter().flat_map(|case| &case.steps));
        let mut seen = BTreeSet::new();
        steps.filter(|step| seen.insert(*step)).collect()
    }

    /// Returns the file name of every sample that the test can have.
    pub(crate) fn sample_file_names(&self) -> impl Iterator<Item = String> {
        let steps = self.all_steps().into_iter();
        steps.flat_map(|step| self.machines.iter().map(|machine| sample_file_name(step, machine)))
    }
}

pub(crate) fn sample_file_name(step: &str, machine: &str) -> String {
    format!("{step}.{machine}")
}
