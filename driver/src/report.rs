//! What happened in a test, and the files that say so.

mod markup;

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use store_core::{Context, Result};

const JSON: &str = "report.json";

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub name: String,
    pub passed: bool,
    pub seconds: f64,
    pub(crate) accelerator: String,
    pub failure: Option<Failure>,
    pub(crate) machines: Vec<String>,
    pub(crate) steps: Vec<Step>,
}

#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub message: String,
    /// In the script, from 1.
    pub line: Option<usize>,
    /// That line.
    pub text: Option<String>,
}

/// One call of the script's on one machine.
#[derive(Serialize, Deserialize)]
pub(crate) struct Step {
    pub machine: String,
    pub call: String,
    /// The command, or the port.
    pub subject: String,
    /// Seconds into the test.
    pub start: f64,
    pub seconds: f64,
    pub passed: bool,
}

impl Report {
    /// Reads the report in a test's result.
    pub fn read(folder: &Path) -> Result<Self> {
        let file = folder.join(JSON);
        serde_json::from_slice(&fs::read(&file).at("read", &file)?).at("read", &file)
    }

    /// Writes the report beside the logs in `folder`.
    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        let tree = store_core::Source::read(folder, None)?.tree;
        let files = (0..tree.count()).filter(|&at| !tree.entry(at).kind.is_directory());
        let mut logs: Vec<_> = files.map(|at| tree.path(at).display().to_string()).collect();
        logs.sort();
        let json = serde_json::to_string_pretty(self).expect("a report is plain data") + "\n";
        let pages = [
            (JSON, json),
            ("junit.xml", markup::junit(self)),
            ("index.html", markup::html(self, &logs)),
        ];
        pages
            .iter()
            .try_for_each(|(name, text)| fs::write(folder.join(name), text).at("write", folder))
    }
}
