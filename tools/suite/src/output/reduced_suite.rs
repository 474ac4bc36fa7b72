//! Writes the reduced test suite of `store suite`: a subset of the original suite's tests that has
//! the same coverage, with new metadata. Both suites are in the format of Test-Comp, the
//! competition on software testing.
//!
//! The result is a zip file if its name ends in `.zip`, and a directory otherwise.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use askama::Template;
use store_core::{Context, Error, HashAlgorithm, Result, files, hash_file};
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::SuiteOptions;
use crate::test_suite::{METADATA_FILE, TestSuite};

/// Writes the suite with the tests at the indices `kept_tests`. If there are none, nothing is written.
pub(super) fn write(
    suite: &mut TestSuite,
    kept_tests: &[usize],
    options: &SuiteOptions,
) -> Result<()> {
    if kept_tests.is_empty() {
        return Ok(());
    }
    let metadata = store_markup::render(&SuiteMetadata::new(suite, options)?);
    let mut writer = SuiteWriter::create(destination(options))?;
    writer.add(METADATA_FILE, metadata.as_bytes())?;
    for &test in kept_tests {
        let bytes = suite.read_file(test).map_err(|error| error.during(suite.name(test)))?;
        writer.add(suite.name(test), &bytes)?;
    }
    writer.finish()
}

/// Removes the reduced suite of an earlier run. Fails if something else is in its place.
pub(super) fn remove_previous(options: &SuiteOptions) -> Result<()> {
    let path = destination(options);
    let real_path = path.canonicalize().ok();
    let contains_suite = real_path.as_ref().is_some_and(|real_path| {
        options.suite.canonicalize().is_ok_and(|suite| suite.starts_with(real_path))
    });
    let contains_program = options.program.starts_with(real_path.as_ref().unwrap_or(&path));
    let is_unrelated_directory = path.is_dir()
        && !path.join(METADATA_FILE).exists()
        && path.read_dir().is_ok_and(|mut entries| entries.next().is_some());
    if contains_suite || contains_program || is_unrelated_directory {
        let message = format!(
            "the reduced suite would replace {}, which holds an input or is not a suite",
            path.display()
        );
        return Err(Error::input(message).hint("give another --output or --reduction-output"));
    }
    files::remove(&path)
}

fn destination(options: &SuiteOptions) -> PathBuf {
    options.output.join(&options.reduced_suite)
}

/// Writes files into a zip file or into a directory.
struct SuiteWriter {
    path: PathBuf,
    /// This is `None` if `path` is a directory.
    zip: Option<ZipWriter<BufWriter<File>>>,
}

impl SuiteWriter {
    fn create(path: PathBuf) -> Result<Self> {
        files::create_directory(path.parent().unwrap_or(&path))?;
        let mut zip = None;
        if path.extension().is_some_and(|extension| extension == "zip") {
            let file = File::create(&path).path_context("create", &path)?;
            zip = Some(ZipWriter::new(BufWriter::new(file)));
        }
        Ok(Self { path, zip })
    }

    fn add(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        if let Some(zip) = &mut self.zip {
            zip.start_file(name, SimpleFileOptions::default()).path_context("write", &self.path)?;
            return zip.write_all(bytes).path_context("write", &self.path);
        }
        let file = self.path.join(name);
        files::create_directory(file.parent().unwrap_or(&self.path))?;
        fs::write(&file, bytes).path_context("write", &file)
    }

    fn finish(self) -> Result<()> {
        let Some(zip) = self.zip else { return Ok(()) };
        let mut file = zip.finish().path_context("write", &self.path)?;
        file.flush().path_context("write", &self.path)
    }
}

/// The contents of the reduced suite's `metadata.xml`.
#[derive(Template)]
#[template(path = "metadata.xml")]
struct SuiteMetadata<'a> {
    store_version: &'static str,
    specification: String,
    program_name: String,
    program_hash: String,
    entry_function: &'a str,
    architecture: String,
    original_suite_name: String,
    /// This is `None` if the original suite is a directory.
    original_suite_hash: Option<String>,
    creation_time: humantime::Rfc3339Timestamp,
}

impl<'a> SuiteMetadata<'a> {
    fn new(suite: &'a TestSuite, options: &SuiteOptions) -> Result<Self> {
        let file_name =
            |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let bits = options.bits.unwrap_or(suite.bits());
        Ok(Self {
            store_version: env!("CARGO_PKG_VERSION"),
            specification: options.goal.specification(),
            program_name: file_name(&options.program),
            program_hash: sha1_hex(&options.program)?,
            entry_function: suite.metadata_field("entryfunction").unwrap_or("main"),
            architecture: suite.architecture().map_or(format!("{bits}bit"), str::to_owned),
            original_suite_name: file_name(&options.suite),
            original_suite_hash: if options.suite.is_file() {
                Some(sha1_hex(&options.suite)?)
            } else {
                None
            },
            creation_time: humantime::format_rfc3339_seconds(SystemTime::now()),
        })
    }
}

fn sha1_hex(file: &Path) -> Result<String> {
    let hash = hash_file(file, HashAlgorithm::Sha1)?;
    Ok(hash.digest_as_bytes().iter().map(|byte| format!("{byte:02x}")).collect())
}
