//! The state of one call of `load`. All files and variables are read through it, so that it can record
//! what was read and enforce the limits on size.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::node::{Node, Origin, Scope};
use crate::{Error, Location, Project, Request, Service};

/// The limit on the nesting of YAML, of `${...}`, of `extends` and of `include`.
pub(crate) const MAX_DEPTH: usize = 64;
const MAX_FILE_MIB: usize = 4;
/// The limit on everything that is read or copied. Aliases, variables and includes can each make a
/// small file expand exponentially.
const MAX_EXPANDED_MIB: usize = 64;
/// What opening a file counts towards `MAX_EXPANDED_MIB`, even if the file is empty.
const BYTES_PER_FILE: usize = 4096;

pub(crate) struct Context<'a> {
    pub request: &'a Request<'a>,
    /// The default of the variable `COMPOSE_PROJECT_NAME`.
    pub project_name: OnceCell<String>,
    /// The value of the variable `PWD`.
    pub project_directory: OnceCell<PathBuf>,
    pub has_private_values: Cell<bool>,
    files_read: RefCell<BTreeSet<PathBuf>>,
    warnings: RefCell<BTreeSet<(Location, String)>>,
    expanded_bytes: Cell<usize>,
}

impl<'a> Context<'a> {
    pub(crate) fn new(request: &'a Request<'a>) -> Self {
        Self {
            request,
            project_name: OnceCell::new(),
            project_directory: OnceCell::new(),
            has_private_values: Cell::new(false),
            files_read: RefCell::default(),
            warnings: RefCell::default(),
            expanded_bytes: Cell::new(0),
        }
    }

    pub(crate) fn into_project(self, services: BTreeMap<String, Service>) -> Project {
        let warnings = self.warnings.into_inner().into_iter();
        Project {
            services,
            files_read: self.files_read.into_inner().into_iter().collect(),
            has_private_values: self.has_private_values.get(),
            warnings: warnings.map(|(location, text)| format!("{location}: {text}")).collect(),
        }
    }

    pub(crate) fn warn(&self, origin: &Origin, message: impl Into<String>) {
        self.warnings.borrow_mut().insert((origin.location(), message.into()));
    }

    /// Returns the value of a variable that a file in `scope` names.
    pub(crate) fn variable(&self, scope: &Scope, name: &str) -> Option<String> {
        if let Some(value) = self.request.environment.get(name) {
            return Some(value.clone());
        }
        // People run Docker Compose in the project directory, but they run a test from anywhere.
        if name == "PWD" {
            return Some(self.project_directory.get()?.to_string_lossy().into_owned());
        }
        let private = (self.request.process_variable)(name).or_else(|| scope.dotenv_value(name));
        if private.is_some() {
            self.has_private_values.set(true);
        } else if name == "COMPOSE_PROJECT_NAME" {
            return self.project_name.get().cloned();
        }
        private
    }

    /// Counts `bytes` towards the limit on the project's expanded size.
    pub(crate) fn count_bytes(&self, bytes: usize, origin: &Origin) -> Result<()> {
        self.expanded_bytes.set(self.expanded_bytes.get().saturating_add(bytes));
        if self.expanded_bytes.get() > MAX_EXPANDED_MIB << 20 {
            return Err(origin
                .error(format!("the project expands to more than {MAX_EXPANDED_MIB} MiB"))
                .with_hint("look for aliases, variables or files that repeat each other"));
        }
        Ok(())
    }

    /// Clones a node, and counts the clone towards the limit on the project's expanded size.
    pub(crate) fn copy(&self, node: &Node, origin: &Origin) -> Result<Node> {
        self.count_bytes(node.size(), origin)?;
        Ok(node.clone())
    }

    /// Returns the text of a file, without a byte order mark and with Unix line endings. `reference` is
    /// the node that names the file, if there is such a node.
    pub(crate) fn read_file(&self, path: &Path, reference: Option<&Node>) -> Result<String> {
        // Projects name this device to say that there is no file.
        if path == Path::new("/dev/null") {
            return Ok(String::new());
        }
        let bytes = read_regular_file(path).map_err(|error| match reference {
            Some(node) => node.error(format!("cannot read {}: {error}", node.quoted())),
            None => Error::without_location(format!("cannot read {}: {error}", path.display())),
        })?;
        if let Some(node) = reference {
            self.count_bytes(BYTES_PER_FILE + bytes.len(), &node.origin)?;
        }
        self.files_read.borrow_mut().insert(path.to_owned());

        let text = String::from_utf8_lossy(&bytes);
        let is_malformed = matches!(text, Cow::Owned(_));
        let is_invalid = |c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER);
        if let Some(offset) = text.find(is_invalid) {
            let line = text[..offset].matches('\n').count() + 1;
            return Err(Error {
                location: Some(Location { file: path.to_owned(), line }),
                message: "this line is not UTF-8 text".to_owned(),
                hint: Some("save the file as UTF-8".to_owned()),
            });
        }
        Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
    }
}

fn read_regular_file(path: &Path) -> io::Result<Vec<u8>> {
    // The type is checked first, because opening a FIFO blocks until the FIFO has a writer.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let limit = MAX_FILE_MIB << 20;
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(io::Error::other(format!("it is larger than {MAX_FILE_MIB} MiB")));
    }
    Ok(bytes)
}
