//! Reads a test suite: a zip or a folder, with `metadata.xml` and a file of XML for each test.
//!
//! Nothing is unpacked, and only one test is in memory at a time.

use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use roxmltree::{Document, ParsingOptions};
use store_core::{Error, Result};
use zip::ZipArchive;

use super::Audience;

pub(super) const METADATA: &str = "metadata.xml";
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
const HEADER: [&str; 2] = ["<?xml ", "<!DOCTYPE testcase "];
const FILE_LIMIT: u64 = 64 << 20;
const TOTAL_LIMIT: u64 = 16 << 30;
const COUNT_LIMIT: usize = 1_000_000;

pub(super) struct Suite {
    files: Files,
    /// In the zip's order, or else in that of their names, with numbers by their value.
    cases: Vec<(String, usize)>,
    metadata: Vec<(String, String)>,
}

enum Files {
    Zip(ZipArchive<BufReader<File>>),
    Folder(Vec<PathBuf>),
}

impl Suite {
    /// Warns of each file that is not a test, and fails if the metadata is missing or incomplete.
    pub(super) fn open(path: &Path, audience: &dyn Audience) -> Result<Self> {
        let refused = |why: &dyn std::fmt::Display| {
            Error::input(format!("cannot read the suite {}: {why}", path.display()))
        };
        let (files, names) = if path.is_dir() { list_folder(path) } else { list_zip(path) }
            .map_err(|why| refused(&why))?;
        let (mut suite, mut total) = (Self { files, cases: Vec::new(), metadata: Vec::new() }, 0);
        let mut has_metadata = false;
        for (number, name) in names.into_iter().enumerate().filter(|(_, name)| !name.ends_with('/'))
        {
            let base = name.rsplit(['/', '\\']).next().unwrap_or_default();
            let read = match base {
                _ if name.starts_with('/') || name.split(['/', '\\']).any(|it| it == "..") => {
                    Err("its name leads out of the suite".into())
                }
                base if !base.ends_with(".xml") || base.starts_with("._") => {
                    Err("it is not named like a test, `NAME.xml`".into())
                }
                METADATA if has_metadata => Err("the suite has metadata already".into()),
                _ => suite.read(number, &mut total),
            };
            if total > TOTAL_LIMIT {
                return Err(refused(&"it expands to more than 16 GiB"));
            }
            if base == METADATA && !has_metadata {
                let fields = read.and_then(|bytes| metadata(&bytes));
                suite.metadata =
                    fields.map_err(|why| refused(&format!("{name} is not valid: {why}")))?;
                has_metadata = true;
                continue;
            }
            match read.and_then(|bytes| inputs(&bytes).and_then(|_| check_header(&bytes))) {
                Ok(()) => suite.cases.push((name, number)),
                Err(why) => audience.warn(&format!("{name} is left out: {why}")),
            }
        }
        if !has_metadata {
            let fields = REQUIRED_FIELDS.join(", ");
            let hint =
                format!("TestCov needs it too: a <test-metadata> with the elements {fields}");
            return Err(refused(&format!("it has no {METADATA}")).hint(hint));
        }
        Ok(suite)
    }

    pub(super) fn len(&self) -> usize {
        self.cases.len()
    }

    pub(super) fn name(&self, case: usize) -> &str {
        &self.cases[case].0
    }

    pub(super) fn field(&self, name: &str) -> Option<&str> {
        self.metadata.iter().find(|it| it.0 == name && !it.1.is_empty()).map(|it| &*it.1)
    }

    pub(super) fn architecture(&self) -> Option<&str> {
        self.field("architecture")
    }

    /// The word size that the metadata asks for. Without an architecture it is 32, as in TestCov.
    pub(super) fn bits(&self) -> u32 {
        if self.architecture().is_some_and(|it| it.contains("64")) { 64 } else { 32 }
    }

    pub(super) fn file(&mut self, case: usize) -> Result<Vec<u8>, String> {
        self.read(self.cases[case].1, &mut 0)
    }

    /// A line for each.
    pub(super) fn inputs(&mut self, case: usize) -> Result<Vec<u8>, String> {
        inputs(&self.file(case)?)
    }

    /// What a zip says of a file's size is not believed.
    fn read(&mut self, number: usize, total: &mut u64) -> Result<Vec<u8>, String> {
        let source: Box<dyn Read> = match &mut self.files {
            Files::Zip(zip) => Box::new(zip.by_index(number).map_err(|it| it.to_string())?),
            Files::Folder(paths) if !paths[number].is_file() => {
                return Err("it is no plain file".into());
            }
            Files::Folder(paths) => {
                Box::new(File::open(&paths[number]).map_err(|it| it.to_string())?)
            }
        };
        let mut bytes = Vec::new();
        let read = source.take(FILE_LIMIT + 1).read_to_end(&mut bytes);
        *total += bytes.len() as u64;
        match read.map_err(|it| it.to_string())? as u64 > FILE_LIMIT {
            true => Err("it is larger than 64 MiB".into()),
            false => Ok(bytes),
        }
    }
}

fn list_zip(path: &Path) -> Result<(Files, Vec<String>), String> {
    let file = File::open(path).map_err(|it| it.to_string())?;
    let zip = ZipArchive::new(BufReader::new(file))
        .map_err(|it| format!("it is neither a folder nor a zip ({it})"))?;
    if zip.len() > COUNT_LIMIT || zip.decompressed_size().is_some_and(|it| it > TOTAL_LIMIT.into())
    {
        return Err("it has more than a million files, or expands to more than 16 GiB".into());
    }
    let name =
        |it| zip.name_for_index(it).and_then(Result::ok).map_or(format!("entry {it}"), Into::into);
    let names = (0..zip.len()).map(name).collect();
    Ok((Files::Zip(zip), names))
}

/// No link to a folder is followed.
fn list_folder(top: &Path) -> Result<(Files, Vec<String>), String> {
    let (mut folders, mut paths) = (vec![top.to_owned()], Vec::new());
    while let Some(folder) = folders.pop() {
        let failed = |cause| format!("{}: {cause}", folder.display());
        for entry in fs::read_dir(&folder).map_err(failed)? {
            let entry = entry.map_err(failed)?;
            if entry.file_type().map_err(failed)?.is_dir() { &mut folders } else { &mut paths }
                .push(entry.path());
        }
        if paths.len() > COUNT_LIMIT {
            return Err("it has more than a million files".into());
        }
    }
    let name =
        |path: &PathBuf| path.strip_prefix(top).unwrap_or(path).to_string_lossy().into_owned();
    paths.sort_by_cached_key(|path| {
        let name = name(path);
        let parts = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        let parts = parts.map(|it| {
            if it[0].is_ascii_digit() { [&[b'0', it.len() as u8], it].concat() } else { it.into() }
        });
        parts.flatten().collect::<Vec<u8>>()
    });
    let names = paths.iter().map(name).collect();
    Ok((Files::Folder(paths), names))
}

fn metadata(file: &[u8]) -> Result<Vec<(String, String)>, String> {
    let fields = children(file, "test-metadata")?;
    match REQUIRED_FIELDS.iter().find(|name| !fields.iter().any(|(tag, _)| tag == *name)) {
        Some(missing) => Err(format!("it has no <{missing}>")),
        None => Ok(fields),
    }
}

fn check_header(file: &[u8]) -> Result<(), String> {
    let lines = file.split_inclusive(|byte| *byte == b'\n');
    for ((number, line), start) in (1..).zip(lines).zip(HEADER) {
        if !line.starts_with(start.as_bytes()) {
            return Err(format!(
                "TestCov skips it, since line {number} does not start with `{start}`"
            ));
        }
    }
    Ok(())
}

fn inputs(file: &[u8]) -> Result<Vec<u8>, String> {
    let values = children(file, "testcase")?.into_iter().filter(|(tag, _)| tag == "input");
    Ok(values.flat_map(|(_, value)| (value.replace('\n', "\\n") + "\n").into_bytes()).collect())
}

/// The name and the text of each element in the top one. The parser fetches nothing, and bounds entities.
fn children(file: &[u8], top: &str) -> Result<Vec<(String, String)>, String> {
    let text = store_markup::decode(file);
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    let document =
        Document::parse_with_options(text.trim_start(), options).map_err(|it| it.to_string())?;
    let found = document.root_element().tag_name().name();
    if found != top {
        return Err(format!("it starts with <{found:.50}>, not with <{top}>"));
    }
    let elements = document.root_element().children().filter(|it| it.is_element()).map(|element| {
        let text: String =
            element.children().filter(|it| it.is_text()).filter_map(|it| it.text()).collect();
        (element.tag_name().name().to_owned(), text.trim().to_owned())
    });
    Ok(elements.collect())
}
