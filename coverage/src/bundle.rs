//! The notes and the shares of some tests: all that a report is made from.
//!
//! A report keeps them in its folder `data`, so that it can be merged with others.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use store_core::{Context, Error, Result, files};

use crate::{Outside, Share, Summary, go, merge, share};

const DATA: &str = "data";
const INDEX: &str = "index.json";
const VERSION: u32 = 1;

/// It is gathered in the folder of its report.
pub struct Bundle {
    folder: PathBuf,
    index: Index,
}

#[derive(Serialize, Deserialize)]
struct Index {
    version: u32,
    /// The names of the archives in `notes`.
    notes: BTreeSet<String>,
    /// Each has its shares in the folder of its position, in `counts`.
    tests: Vec<Test>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Test {
    pub name: String,
    pub machines: Vec<String>,
    /// Without any, it is one case itself.
    pub cases: Vec<Case>,
    /// The steps before all cases.
    pub steps: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Case {
    pub name: String,
    /// A step has the same name in all the cases that share it.
    pub steps: Vec<String>,
}

impl Bundle {
    pub fn create(folder: &Path) -> Result<Self> {
        files::create_folder(&folder.join(DATA).join("notes"))?;
        let index = Index { version: VERSION, notes: BTreeSet::new(), tests: Vec::new() };
        Ok(Self { folder: folder.to_owned(), index })
    }

    /// Whether this is the folder of a report.
    pub fn is_at(folder: &Path) -> bool {
        folder.join(DATA).join(INDEX).is_file()
    }

    pub fn add_archive(&mut self, bytes: &[u8]) -> Result<()> {
        let name = format!("{}.tar.gz", &blake3::hash(bytes).to_hex()[..32]);
        let path = self.notes(&name);
        if self.index.notes.insert(name) {
            fs::write(&path, bytes).path_context("write", &path)
        } else {
            Ok(())
        }
    }

    /// Its tests have to be added first.
    pub fn add_outside(&mut self, all: &[Outside]) -> Result<()> {
        let mut written = BTreeSet::new();
        for (at, test) in self.index.tests.iter().enumerate().filter(|_| !all.is_empty()) {
            let shares = test.shares().filter_map(|it| Share::read(&self.counts(at).join(it)).ok());
            let files = shares.flat_map(|share| share.files).map(|file| file.bytes);
            written.extend(files.filter(|bytes| bytes.starts_with(go::META_MAGIC)));
        }
        all.iter().try_for_each(|outside| self.add_archive(&outside.pack(&written)?))
    }

    /// Takes each of its shares from the first of `folders` that has it. A test of the same name is
    /// taken for another part of this one: a step that both have counts once.
    pub fn add_test(&mut self, test: &Test, folders: &[PathBuf]) -> Result<()> {
        let mut names = test.machines.iter().chain(test.all_steps());
        if let Some(name) = names.find(|it| it.contains('/') || it.starts_with('.')) {
            return Err(Error::input(format!(
                "'{name}' cannot be the name of a machine or a step"
            )));
        }
        let tests = &mut self.index.tests;
        let is_same = |it: &Test| (&it.name, &it.steps) == (&test.name, &test.steps);
        let at = tests.iter().position(is_same).unwrap_or(tests.len());
        match tests.get_mut(at) {
            None => tests.push(test.clone()),
            Some(known) => {
                let is_new = |case: &&Case| !known.cases.iter().any(|it| it.name == case.name);
                let new: Vec<_> = test.cases.iter().filter(is_new).cloned().collect();
                known.cases.extend(new);
                known.cases.sort_by(|a, b| a.name.cmp(&b.name));
            }
        }
        let (counts, wanted) =
            (self.counts(at), BTreeSet::from_iter(self.index.tests[at].shares()));
        files::create_folder(&counts)?;
        for entry in folders.iter().flat_map(fs::read_dir).flatten().flatten() {
            let copy = counts.join(entry.file_name());
            let is_wanted = entry.file_name().to_str().is_some_and(|it| wanted.contains(it));
            if is_wanted
                && entry.metadata().is_ok_and(|it| it.is_file() && it.len() > 0)
                && !copy.exists()
            {
                fs::write(&copy, fs::read(entry.path()).path_context("read", &entry.path())?)
                    .path_context("write", &copy)?;
            }
        }
        Ok(())
    }

    /// Adds all that another report was made from. Its one test may get another name.
    pub fn add_report(&mut self, folder: &Path, name: Option<&str>) -> Result<()> {
        let (data, path) = (folder.join(DATA), folder.join(DATA).join(INDEX));
        let index = serde_json::from_slice::<Index>(&fs::read(&path).path_context("read", &path)?);
        let index = index.map_err(|error| Error::input(error).during(path.display()))?;
        if index.version != VERSION {
            let problem = format!("{} has version {}", path.display(), index.version);
            return Err(Error::input(problem).hint("upgrade store"));
        }
        for notes in index.notes.iter().filter(|it| !it.contains('/')) {
            let path = data.join("notes").join(notes);
            self.add_archive(&fs::read(&path).path_context("read", &path)?)?;
        }
        for (at, test) in index.tests.into_iter().enumerate() {
            let name = name.map_or(test.name, String::from);
            self.add_test(&Test { name, ..test }, &[data.join(format!("counts/{at}"))])?;
        }
        Ok(())
    }

    /// Writes the report.
    pub fn report(self) -> Result<Summary> {
        let path = self.folder.join(DATA).join(INDEX);
        fs::write(&path, serde_json::to_vec(&self.index).expect("it is plain data"))
            .path_context("write", &path)?;
        let notes = self.index.notes.iter().map(|it| self.notes(it));
        let tests = self.index.tests.iter().enumerate().map(|(at, it)| (it, self.counts(at)));
        merge::report(&Vec::from_iter(notes), &Vec::from_iter(tests), &self.folder)
    }

    fn notes(&self, archive: &str) -> PathBuf {
        self.folder.join(DATA).join("notes").join(archive)
    }

    fn counts(&self, test: usize) -> PathBuf {
        self.folder.join(DATA).join(format!("counts/{test}"))
    }
}

impl Test {
    /// Each once.
    pub(crate) fn all_steps(&self) -> Vec<&String> {
        let all = self.steps.iter().chain(self.cases.iter().flat_map(|case| &case.steps));
        let mut seen = BTreeSet::new();
        all.filter(|step| seen.insert(*step)).collect()
    }

    fn shares(&self) -> impl Iterator<Item = String> {
        let steps = self.all_steps().into_iter();
        steps.flat_map(|step| self.machines.iter().map(|machine| share::name(step, machine)))
    }
}
