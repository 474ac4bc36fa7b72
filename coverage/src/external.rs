//! Supports programs that were instrumented outside the store, which a test lists in the option
//! `coverage.objects`.
//!
//! A report needs an archive of each program's source files and *notes*, the compiler's description
//! of what each counter stands for. A build in the store creates that archive. For any other
//! program, this module builds it from the program and its source directory.
//!
//! The module also tells the *agent*, the program that `store` runs in each test machine, how to
//! read the counters from the memory of a running process.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::PathBuf;

use memchr::memmem;
use object::{Object, ObjectSegment, ObjectSymbol};
use store_core::{Context, Error, Result};

use crate::archive::{PackageArchive, SourceName};
use crate::counters::record_header;
use crate::go::{self, GoMetadata};
use crate::llvm::CoverageSections;
use crate::paths::{list_files, normalise};
use crate::unit::CoverageUnit;

/// A path that contains one of these strings is never the user's code, even if its last components are the
/// path of a file in the user's source directory.
const DEPENDENCY_MARKERS: [&str; 5] =
    ["/.cargo/", "/.rustup/", "/rustc/", "/usr/include/", "/usr/lib/"];
/// A message in Go's coverage runtime. It identifies a program that was built with `-cover`.
const GO_COVERAGE_MARKER: &[u8] = b"GOCOVERDIR not set";
/// The agent compares this many bytes at the start of an executable to recognise it.
const RECOGNITION_BYTES: usize = 4096;

/// Instrumented code that was not built in the store.
pub struct ExternalProgram {
    /// The name under which the report lists the code as a package.
    pub name: String,
    /// Executables, or directories that contain executables or `.gcno` files.
    pub paths: Vec<PathBuf>,
    /// The directory that contains the source files.
    pub sources: PathBuf,
    /// The name that the report gives to that directory.
    pub prefix: String,
}

/// Tells the agent how to recognise the processes of a program, and where their counters are in memory.
pub struct CounterProbe {
    pub name: String,
    /// The size of the executable.
    pub size: u64,
    /// The first bytes of the executable.
    pub start: Vec<u8>,
    /// The agent makes a counter file from this header, followed by the memory in `ranges`.
    pub header: Vec<u8>,
    /// Each range is an offset from the program's entry point, and a length. There is no range for a Go
    /// program whose symbols were stripped.
    pub ranges: Vec<(i64, u64)>,
}

impl ExternalProgram {
    /// Returns a probe for each LLVM or Go executable. Fails if nothing at all is instrumented.
    pub fn probes(&self) -> Result<Vec<CounterProbe>> {
        let mut probes = Vec::new();
        let mut has_gcov_notes = false;
        self.visit_files(|name, bytes| {
            has_gcov_notes |= name.ends_with(".gcno");
            probes.extend(CounterProbe::for_executable(name, &bytes));
        })?;
        if probes.is_empty() && !has_gcov_notes {
            let message = format!("coverage.objects: nothing in '{}' is instrumented", self.name);
            return Err(Error::input(message).hint(
                "build it with `go build -cover`, or with `-C instrument-coverage` in RUSTFLAGS; \
                 for `gcc --coverage`, give the directory of its .gcno files",
            ));
        }
        Ok(probes)
    }

    /// Builds the coverage archive.
    ///
    /// A Go program writes its notes when it starts. `go_metadata` holds the contents of every such
    /// file that the tests have collected.
    pub(crate) fn build_archive(&self, go_metadata: &BTreeSet<Vec<u8>>) -> Result<Vec<u8>> {
        let note_files = self.collect_note_files(go_metadata)?;
        let mut compiler_paths = BTreeSet::new();
        for name in note_files.keys() {
            if let Ok(Some(unit)) = CoverageUnit::parse(name, &note_files) {
                compiler_paths.extend(unit.files().iter().cloned());
            }
        }
        let mut archive =
            PackageArchive { name: self.name.clone(), note_files, ..PackageArchive::default() };
        for (compiler_path, relative) in self.locate_sources(&compiler_paths)? {
            let file = self.sources.join(&relative);
            let archive_path = format!("/{relative}");
            let report_name = format!("{}/{relative}", self.prefix);
            archive
                .sources
                .insert(archive_path.clone(), fs::read(&file).path_context("read", &file)?);
            archive.source_names.insert(compiler_path, SourceName { archive_path, report_name });
        }
        archive.to_bytes().context("pack notes")
    }

    /// Returns the files of notes for the archive, by their names. A Go program that has written no notes
    /// gets an empty file `NAME.unstarted`, so that the report can warn about it.
    fn collect_note_files(
        &self,
        go_metadata: &BTreeSet<Vec<u8>>,
    ) -> Result<BTreeMap<String, Vec<u8>>> {
        let named_by_hash = |extension: &str, bytes: Vec<u8>| {
            (format!("{}.{extension}", &blake3::hash(&bytes).to_hex()[..40]), bytes)
        };
        let mut note_files = Vec::new();
        self.visit_files(|name, bytes| {
            let mut has_go_metadata = false;
            for metadata in go_metadata {
                if describes_executable(metadata, &bytes) {
                    has_go_metadata = true;
                    note_files.push(named_by_hash("covmeta", metadata.clone()));
                }
            }
            if !has_go_metadata
                && let Some(probe) = CounterProbe::for_executable(name, &bytes)
                && probe.header == go::MEMORY_DUMP_MAGIC
            {
                note_files.push((format!("{}.unstarted", name.replace('/', "-")), Vec::new()));
            }
            if name.ends_with(".gcno") {
                note_files.push(named_by_hash("gcno", bytes));
            } else if let Ok(sections) = CoverageSections::from_elf(&bytes) {
                let encoded = postcard::to_stdvec(&sections).expect("sections are plain data");
                note_files.push(named_by_hash("llvm", encoded));
            }
        })?;
        Ok(note_files.into_iter().collect())
    }

    /// Calls `visit` with the name and the contents of each file that may be an executable or notes.
    fn visit_files(&self, mut visit: impl FnMut(&str, Vec<u8>)) -> Result<()> {
        // An executable's name usually has no dot, except that of a Go test.
        let is_candidate =
            |name: &str| name.ends_with(".gcno") || name.ends_with(".test") || !name.contains('.');
        for top in &self.paths {
            if !top.is_dir() {
                visit(&self.name, fs::read(top).path_context("read", top)?);
                continue;
            }
            for name in list_files(top, is_candidate)? {
                let path = top.join(&name);
                visit(&name, fs::read(&path).path_context("read", &path)?);
            }
        }
        Ok(())
    }

    /// Maps each path that the compiler recorded to a relative path in the source directory. Paths that
    /// match no source file are left out.
    fn locate_sources(
        &self,
        compiler_paths: &BTreeSet<String>,
    ) -> Result<BTreeMap<String, String>> {
        let sources: BTreeSet<_> = list_files(&self.sources, |_| true)?.into_iter().collect();
        let mut candidates = Vec::new();
        for path in compiler_paths {
            let is_dependency = DEPENDENCY_MARKERS.iter().any(|marker| path.contains(marker));
            if !is_dependency && !path.contains(char::is_control) {
                candidates.push((path, normalise(path)));
            }
        }

        let mut mappings: Vec<_> = sources.iter().filter_map(|file| self.go_module(file)).collect();
        let normalised = candidates.iter().map(|(_, normalised)| normalised.as_str());
        if let Some(prefix) = guess_build_directory(normalised, &sources) {
            mappings.push(PrefixMapping { compiler_prefix: prefix.to_owned(), source_prefix: "" });
        }

        let mut located = BTreeMap::new();
        for (path, normalised) in &candidates {
            let mut guesses = mappings.iter().filter_map(|mapping| mapping.apply(normalised));
            if let Some(relative) = guesses.find(|relative| sources.contains(relative)) {
                located.insert(path.to_string(), relative);
            }
        }
        Ok(located)
    }

    /// If `file` is a `go.mod`, maps its module's import path to its directory. Go's notes name each
    /// source file by an import path.
    fn go_module<'a>(&self, file: &'a str) -> Option<PrefixMapping<'a>> {
        let directory = file.strip_suffix("go.mod")?;
        if !directory.is_empty() && !directory.ends_with('/') {
            return None;
        }
        let text = fs::read_to_string(self.sources.join(file)).ok()?;
        let mut lines = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim());
        let directive = lines.find_map(|line| line.strip_prefix("module"))?;
        let module = directive.split_whitespace().next()?.trim_matches('"');
        Some(PrefixMapping { compiler_prefix: format!("{module}/"), source_prefix: directory })
    }
}

/// Says that a prefix of the compiler's paths corresponds to a directory among the sources.
struct PrefixMapping<'a> {
    compiler_prefix: String,
    source_prefix: &'a str,
}

impl PrefixMapping<'_> {
    fn apply(&self, compiler_path: &str) -> Option<String> {
        Some(format!(
            "{}{}",
            self.source_prefix,
            compiler_path.strip_prefix(&self.compiler_prefix)?
        ))
    }
}

/// Guesses where the sources lay on the computer that compiled them.
///
/// The guess is the prefix whose removal turns the most `compiler_paths` into one of `sources`. Of equally
/// good prefixes, the shortest wins.
fn guess_build_directory<'a>(
    compiler_paths: impl Iterator<Item = &'a str>,
    sources: &BTreeSet<String>,
) -> Option<&'a str> {
    let mut votes: HashMap<&str, usize> = HashMap::new();
    for path in compiler_paths {
        for prefix_length in path.match_indices('/').map(|(slash, _)| slash + 1).chain([0]) {
            let (prefix, relative) = path.split_at(prefix_length);
            if sources.contains(relative) {
                *votes.entry(prefix).or_default() += 1;
            }
        }
    }
    let (best, _) = votes
        .into_iter()
        .max_by_key(|&(prefix, count)| (count, Reverse((prefix.len(), prefix))))?;
    Some(best)
}

/// Whether a Go metadata file belongs to an executable, which then contains the hash of each package.
fn describes_executable(metadata: &[u8], executable: &[u8]) -> bool {
    let Ok(metadata) = GoMetadata::parse(metadata) else { return false };
    metadata.package_hashes.iter().all(|hash| memmem::find(executable, hash).is_some())
}

impl CounterProbe {
    /// Returns `None` unless `bytes` is an executable that LLVM or Go has instrumented.
    fn for_executable(name: &str, bytes: &[u8]) -> Option<Self> {
        let elf = object::File::parse(bytes).ok()?;
        // An object file has no segments, and cannot run.
        if !elf.segments().any(|segment| segment.size() > 0) {
            return None;
        }
        let header;
        let address_ranges;
        if let Ok(sections) = CoverageSections::from_elf(bytes) {
            header = record_header(&sections.id(), sections.counter_count);
            address_ranges = vec![(sections.counters_address, 8 * sections.counter_count as u64)];
        } else if memmem::find(bytes, GO_COVERAGE_MARKER).is_some() {
            header = go::MEMORY_DUMP_MAGIC.into();
            address_ranges = go_address_ranges(&elf).unwrap_or_default();
        } else {
            return None;
        }
        let from_entry_point =
            |(address, length): (u64, u64)| (address.wrapping_sub(elf.entry()) as i64, length);
        Some(Self {
            name: name.into(),
            size: bytes.len() as u64,
            start: bytes[..bytes.len().min(RECOGNITION_BYTES)].to_vec(),
            header,
            ranges: address_ranges.into_iter().map(from_entry_point).collect(),
        })
    }
}

/// Returns the address and length of a Go program's metadata hash, and those of its counters.
fn go_address_ranges(elf: &object::File<'_>) -> Option<Vec<(u64, u64)>> {
    let address_of = |name| elf.symbol_by_name(name).map(|symbol| symbol.address());
    // The package that holds the hash depends on the version of Go.
    let hash = address_of("internal/coverage/cfile.finalHash")
        .or_else(|| address_of("runtime/coverage.finalHash"))?;
    let start = address_of("runtime.covctrs")?;
    let end = address_of("runtime.ecovctrs")?;
    Some(vec![(hash, 16), (start, end.checked_sub(start)?)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_build_directory_is_the_prefix_that_explains_most_paths() {
        let sources = ["main.c", "src/main.c", "src/util.c"].map(String::from).into();
        let paths = ["/ci/app/src/main.c", "/ci/app/src/util.c", "/opt/other/main.c"];
        assert_eq!(guess_build_directory(paths.into_iter(), &sources), Some("/ci/app/"));
        assert_eq!(guess_build_directory(["/x/y.c"].into_iter(), &sources), None);
    }
}
