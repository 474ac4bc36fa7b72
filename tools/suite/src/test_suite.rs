//! Reads a test suite in the format of Test-Comp, the competition on software testing: a zip file
//! or a directory, with a `metadata.xml` and one XML file for each test.
//!
//! A suite may be huge or hostile. So nothing is unpacked to disk, only one test is in memory at a time, and
//! all sizes are limited. Files that TestCov, the competition's validator, would skip are skipped here too.

use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use roxmltree::{Document, Node, ParsingOptions};
use store_core::{Error, Result};
use zip::ZipArchive;

use crate::SuiteObserver;

pub(super) const METADATA_FILE: &str = "metadata.xml";
/// TestCov rejects a suite whose metadata lacks one of these.
const REQUIRED_FIELDS: [&str; 8] = [
    "sourcecodelang",
    "producer",
    "specification",
    "programfile",
    "programhash",
    "entryfunction",
    "architecture",
    "creationtime",
];
/// TestCov skips a test unless its first two lines start with these.
const REQUIRED_LINE_STARTS: [&str; 2] = ["<?xml ", "<!DOCTYPE testcase "];
const MAX_FILE_SIZE: u64 = 64 << 20;
const MAX_TOTAL_SIZE: u64 = 16 << 30;
const MAX_FILE_COUNT: usize = 1_000_000;

/// An open test suite. Its tests are identified by their indices.
pub(super) struct TestSuite {
    storage: SuiteStorage,
    /// For a zip file, the tests are in its own order. For a directory, they are sorted by name, with numbers
    /// in the names compared by their values.
    tests: Vec<SuiteFile>,
    metadata: Vec<XmlField>,
}

enum SuiteStorage {
    Zip(ZipArchive<BufReader<File>>),
    /// The paths of all files under the directory.
    Directory(Vec<PathBuf>),
}

struct SuiteFile {
    /// The path within the suite.
    name: String,
    /// The index of the file in the [`SuiteStorage`].
    entry: usize,
}

/// An element directly below the root of an XML file.
struct XmlField {
    tag: String,
    text: String,
}

impl TestSuite {
    /// Checks every file of the suite. Warns of each file that is not a valid test, and fails if the metadata
    /// is missing or incomplete.
    pub(super) fn open(path: &Path, observer: &dyn SuiteObserver) -> Result<Self> {
        let refuse =
            |error: Error| error.during(format!("cannot read the suite {}", path.display()));
        let listing = if path.is_dir() { list_directory(path) } else { list_zip(path) };
        let (mut storage, names) = listing.map_err(refuse)?;

        let mut tests = Vec::new();
        let mut metadata = None;
        let mut total_size = 0;
        for (entry, name) in names.into_iter().enumerate() {
            if name.ends_with('/') {
                continue;
            }
            let is_metadata = base_name(&name) == METADATA_FILE;
            let contents = match check_name(&name) {
                Ok(()) if is_metadata && metadata.is_some() => {
                    Err(Error::input("the suite has metadata already"))
                }
                Ok(()) => storage.read(entry, &mut total_size),
                Err(error) => Err(error),
            };
            if total_size > MAX_TOTAL_SIZE {
                return Err(refuse(Error::input("it expands to more than 16 GiB")));
            }
            if is_metadata && metadata.is_none() {
                let fields = contents.and_then(|bytes| parse_metadata(&bytes));
                metadata = Some(
                    fields.map_err(|error| refuse(error.during(format!("{name} is not valid"))))?,
                );
                continue;
            }
            match contents.and_then(|bytes| check_test(&bytes)) {
                Ok(()) => tests.push(SuiteFile { name, entry }),
                Err(error) => observer.warn(&format!("{name} is left out: {error}")),
            }
        }
        let Some(metadata) = metadata else {
            let fields = REQUIRED_FIELDS.join(", ");
            let hint =
                format!("TestCov needs it too: a <test-metadata> with the elements {fields}");
            return Err(refuse(Error::input(format!("it has no {METADATA_FILE}"))).hint(hint));
        };
        Ok(Self { storage, tests, metadata })
    }

    /// Returns the number of valid tests.
    pub(super) fn len(&self) -> usize {
        self.tests.len()
    }

    /// Returns the path of a test within the suite.
    pub(super) fn name(&self, test: usize) -> &str {
        &self.tests[test].name
    }

    /// Returns the text of an element of `metadata.xml`, unless it is missing or empty.
    pub(super) fn metadata_field(&self, tag: &str) -> Option<&str> {
        let field =
            self.metadata.iter().find(|field| field.tag == tag && !field.text.is_empty())?;
        Some(&field.text)
    }

    pub(super) fn architecture(&self) -> Option<&str> {
        self.metadata_field("architecture")
    }

    /// Returns the word size that the metadata asks for. Without an architecture it is 32, as in TestCov.
    pub(super) fn bits(&self) -> u32 {
        if self.architecture().is_some_and(|architecture| architecture.contains("64")) {
            64
        } else {
            32
        }
    }

    /// Returns the XML file of a test.
    pub(super) fn read_file(&mut self, test: usize) -> Result<Vec<u8>> {
        self.storage.read(self.tests[test].entry, &mut 0)
    }

    /// Returns the input values of a test, one on each line.
    pub(super) fn read_inputs(&mut self, test: usize) -> Result<Vec<u8>> {
        parse_inputs(&self.read_file(test)?)
    }
}

impl SuiteStorage {
    /// Reads a file, and adds the number of bytes read to `total_size`, even if the file turns out to be bad.
    ///
    /// The size that a zip file declares is not trusted.
    fn read(&mut self, entry: usize, total_size: &mut u64) -> Result<Vec<u8>> {
        let reader: Box<dyn Read> = match self {
            Self::Zip(zip) => Box::new(zip.by_index(entry).map_err(input_error)?),
            Self::Directory(paths) if !paths[entry].is_file() => {
                return Err(Error::input("it is not a regular file"));
            }
            Self::Directory(paths) => Box::new(File::open(&paths[entry]).map_err(input_error)?),
        };
        let mut bytes = Vec::new();
        let result = reader.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes);
        *total_size += bytes.len() as u64;
        if result.map_err(input_error)? as u64 > MAX_FILE_SIZE {
            return Err(Error::input("it is larger than 64 MiB"));
        }
        Ok(bytes)
    }
}

/// Opens a zip file, and returns it with the names of its entries.
fn list_zip(path: &Path) -> Result<(SuiteStorage, Vec<String>)> {
    let file = File::open(path).map_err(input_error)?;
    let zip = ZipArchive::new(BufReader::new(file)).map_err(|cause| {
        Error::input(format!("it is neither a directory nor a zip ({cause})")).with_source(cause)
    })?;
    if zip.len() > MAX_FILE_COUNT
        || zip.decompressed_size().is_some_and(|size| size > MAX_TOTAL_SIZE.into())
    {
        return Err(Error::input(
            "it has more than a million files, or expands to more than 16 GiB",
        ));
    }
    let name_of = |entry| match zip.name_for_index(entry) {
        Some(Ok(name)) => name.into(),
        _ => format!("entry {entry}"),
    };
    let names = (0..zip.len()).map(name_of).collect();
    Ok((SuiteStorage::Zip(zip), names))
}

/// Lists the files under a directory, with their relative names. Links to directories are not followed.
fn list_directory(top: &Path) -> Result<(SuiteStorage, Vec<String>)> {
    let mut pending = vec![top.to_owned()];
    let mut paths = Vec::new();
    while let Some(directory) = pending.pop() {
        let unreadable = |cause| input_error(cause).during(directory.display());
        for entry in fs::read_dir(&directory).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            if entry.file_type().map_err(unreadable)?.is_dir() {
                pending.push(entry.path());
            } else {
                paths.push(entry.path());
            }
        }
        if paths.len() > MAX_FILE_COUNT {
            return Err(Error::input("it has more than a million files"));
        }
    }
    let name_of =
        |path: &PathBuf| path.strip_prefix(top).unwrap_or(path).to_string_lossy().into_owned();
    paths.sort_by_cached_key(|path| natural_sort_key(&name_of(path)));
    let names = paths.iter().map(name_of).collect();
    Ok((SuiteStorage::Directory(paths), names))
}

/// Returns a key under which `test-2` sorts before `test-10`.
fn natural_sort_key(name: &str) -> Vec<u8> {
    let mut key = Vec::new();
    for run in name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        if run[0].is_ascii_digit() {
            // The number still sorts like a digit among other characters, and then by its length.
            key.extend([b'0', run.len() as u8]);
        }
        key.extend_from_slice(run);
    }
    key
}

/// Zip files from Windows may separate directories with backslashes.
fn base_name(name: &str) -> &str {
    name.rsplit(['/', '\\']).next().unwrap_or_default()
}

fn check_name(name: &str) -> Result<()> {
    if name.starts_with('/') || name.split(['/', '\\']).any(|component| component == "..") {
        return Err(Error::input("its name leads out of the suite"));
    }
    // macOS puts the attributes of `NAME` into a file `._NAME` when it creates a zip file.
    if !name.ends_with(".xml") || base_name(name).starts_with("._") {
        return Err(Error::input("it is not named like a test, `NAME.xml`"));
    }
    Ok(())
}

fn check_test(file: &[u8]) -> Result<()> {
    parse_inputs(file)?;
    let lines = file.split_inclusive(|byte| *byte == b'\n');
    for ((number, line), start) in (1..).zip(lines).zip(REQUIRED_LINE_STARTS) {
        if !line.starts_with(start.as_bytes()) {
            let message =
                format!("TestCov skips it, since line {number} does not start with `{start}`");
            return Err(Error::input(message));
        }
    }
    Ok(())
}

fn parse_metadata(file: &[u8]) -> Result<Vec<XmlField>> {
    let fields = parse_fields(file, "test-metadata")?;
    for tag in REQUIRED_FIELDS {
        if !fields.iter().any(|field| field.tag == tag) {
            return Err(Error::input(format!("it has no <{tag}>")));
        }
    }
    Ok(fields)
}

/// Returns the text of each `<input>` on a line of its own. A line break within a value becomes `\n`.
fn parse_inputs(file: &[u8]) -> Result<Vec<u8>> {
    let mut lines = String::new();
    for field in parse_fields(file, "testcase")?.iter().filter(|field| field.tag == "input") {
        lines += &field.text.replace('\n', "\\n");
        lines.push('\n');
    }
    Ok(lines.into_bytes())
}

/// Parses an XML file whose root element must be `root_tag`, and returns the children of that element.
///
/// The parser fetches no external entity, and limits the expansion of internal ones.
fn parse_fields(file: &[u8], root_tag: &str) -> Result<Vec<XmlField>> {
    let text = store_markup::decode_xml(file);
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    let document = Document::parse_with_options(text.trim_start(), options).map_err(input_error)?;
    let root = document.root_element();
    let actual_tag = root.tag_name().name();
    if actual_tag != root_tag {
        return Err(Error::input(format!(
            "it starts with <{actual_tag:.50}>, not with <{root_tag}>"
        )));
    }
    let fields = root.children().filter(Node::is_element).map(|element| {
        let text: String =
            element.children().filter(Node::is_text).filter_map(|node| node.text()).collect();
        XmlField { tag: element.tag_name().name().to_owned(), text: text.trim().to_owned() }
    });
    Ok(fields.collect())
}

/// Blames a library's error on the user's suite.
fn input_error(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::input(&cause).with_source(cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_in_names_sort_by_their_values() {
        let mut names = ["test-10.xml", "test-a.xml", "test-2.xml"];
        names.sort_by_key(|name| natural_sort_key(name));
        assert_eq!(names, ["test-2.xml", "test-10.xml", "test-a.xml"]);
    }

    #[test]
    fn each_input_becomes_one_line() {
        let xml = b"<testcase><input> 1 </input><other/><input><!-- c --><![CDATA[a\nb]]></input></testcase>";
        assert_eq!(parse_inputs(xml).unwrap(), b"1\na\\nb\n");
        assert!(check_test(xml).unwrap_err().message.contains("line 1 does not start with"));
    }

    #[test]
    fn a_name_must_stay_within_the_suite_and_end_in_xml() {
        assert!(check_name("deep/er/a.xml").is_ok());
        for name in ["/a.xml", "../a.xml", "a\\..\\b.xml", "a.XML", "deep/._a.xml"] {
            assert!(check_name(name).is_err(), "{name}");
        }
    }
}
