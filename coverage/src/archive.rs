//! Reads and writes the coverage archive of a package: a `.tar.gz` of its compiler notes and
//! sources. *Notes* are the compiler's description of what each counter of an instrumented program
//! stands for, such as a `.gcno` file.
//!
//! For a package that is built in the store, `lib/variants/pack-notes.sh` writes the archive.
//!
//! | Entry | Holds |
//! |---|---|
//! | `package` | The package's name |
//! | `names` | A line for each source file, with three fields between tabs: its path in the notes, its path under `sources`, and its name in reports |
//! | `sources/…` | The source files |
//! | `units/…` | The compilers' notes, and an empty `NAME.unstarted` for each Go program that wrote no notes. A tracefile `NAME.lcov` lists the source files that are measured with tracefiles |

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};

use crate::paths::normalise;

/// The first bytes of an archive, which are those of gzip.
pub(crate) const MAGIC: &[u8] = b"\x1f\x8b";
/// An archive is decompressed up to this size.
const MAX_ARCHIVE_SIZE: u64 = 4 << 30;
/// The directories in which a build in the store has its own files.
const BUILD_DIRECTORIES: [&str; 3] = ["/build/source/", "/build/", "/tmp/"];
/// A path that contains one of these strings belongs to a toolchain or to a dependency.
const DEPENDENCY_MARKERS: [&str; 7] =
    ["/.cargo/", "/.rustup/", "/rustc/", "/vendor/", "/pkg/mod/", "<built-in>", "<command-line>"];
/// The directories, other than `include`, where Debian has code that is compiled into other programs.
const SYSTEM_DIRECTORIES: [&str; 5] =
    ["/lib/", "/usr/lib/", "/usr/share/", "/usr/src/linux-headers-", "/usr/src/rustc-"];

/// The contents of an archive.
#[derive(Default)]
pub(crate) struct PackageArchive {
    pub name: String,
    /// Maps a path, as the compiler saw it, to the source file in this archive.
    pub source_names: BTreeMap<String, SourceName>,
    /// The contents of the source files, by [`SourceName::archive_path`].
    pub sources: HashMap<String, Vec<u8>>,
    /// The contents of the files in `units/`, by their names.
    pub note_files: BTreeMap<String, Vec<u8>>,
}

/// Says where a source file is in the archive, and what a report calls it.
pub(crate) struct SourceName {
    /// The path under `sources`, with a leading slash.
    pub archive_path: String,
    pub report_name: String,
}

impl PackageArchive {
    pub(crate) fn read(compressed: impl Read) -> io::Result<Self> {
        let decoder = flate2::read::GzDecoder::new(compressed).take(MAX_ARCHIVE_SIZE);
        let mut tar = tar::Archive::new(decoder);
        let mut package = Self::default();
        for entry in tar.entries()? {
            let mut entry = entry?;
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes)?;
            if let Some(name) = path.strip_prefix("units/").filter(|name| !name.contains('/')) {
                package.note_files.insert(name.into(), bytes);
            } else if let Some(archive_path) = path.strip_prefix("sources") {
                package.sources.insert(archive_path.into(), bytes);
            } else if path == "package" {
                package.name = String::from_utf8_lossy(&bytes).trim().into();
            } else if path == "names" {
                package.parse_names(&String::from_utf8_lossy(&bytes));
            }
        }
        // The decoder verifies gzip's checksum only when it reaches the end of the file.
        io::copy(&mut tar.into_inner(), &mut io::sink())?;
        Ok(package)
    }

    fn parse_names(&mut self, text: &str) {
        for line in text.lines() {
            if let [path, archive_path, report_name] = line.split('\t').collect::<Vec<_>>()[..] {
                let name = SourceName {
                    archive_path: archive_path.into(),
                    report_name: report_name.into(),
                };
                self.source_names.insert(path.into(), name);
            }
        }
    }

    /// Returns the archive as a `.tar.gz`. Equal contents give equal bytes.
    pub(crate) fn to_bytes(&self) -> io::Result<Vec<u8>> {
        let mut names = String::new();
        for (path, SourceName { archive_path, report_name }) in &self.source_names {
            names += &format!("{path}\t{archive_path}\t{report_name}\n");
        }
        let mut entries: BTreeMap<String, &[u8]> = BTreeMap::new();
        entries.insert("package".into(), self.name.as_bytes());
        entries.insert("names".into(), names.as_bytes());
        for (archive_path, bytes) in &self.sources {
            entries.insert(format!("sources{archive_path}"), bytes);
        }
        for (name, bytes) in &self.note_files {
            entries.insert(format!("units/{name}"), bytes);
        }

        let encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        let mut tar = tar::Builder::new(encoder);
        for (path, bytes) in entries {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            header.set_mode(0o644);
            tar.append_data(&mut header, path, bytes)?;
        }
        tar.into_inner()?.finish()
    }

    /// Chooses the report's name for a path that the notes mention but that the archive has no file for.
    ///
    /// The build may have deleted that file, or only a `#line` directive may name it. Returns `None` if
    /// the path belongs to another package, whose code is not measured.
    pub(crate) fn name_missing_source(&self, path: &str) -> Option<String> {
        let path = normalise(path);
        if DEPENDENCY_MARKERS.iter().any(|marker| path.contains(marker)) {
            return None;
        }
        let mut own_directories =
            BUILD_DIRECTORIES.into_iter().map(String::from).chain(self.source_directories());
        let relative = match own_directories.find_map(|directory| path.strip_prefix(&directory)) {
            Some(relative) => relative,
            None if self.belongs_to_other_package(&path) => return None,
            None => strip_store_hash(&path).unwrap_or(&path),
        };
        Some(format!("{}/{}", self.name, relative.trim_start_matches('/')))
    }

    /// Whether a path outside the package's own directories is the code of a dependency.
    fn belongs_to_other_package(&self, path: &str) -> bool {
        // Go names a file by its import path, so a relative path is in another Go module.
        let is_in_other_module = !path.starts_with('/') && !self.source_names.is_empty();
        is_in_other_module
            || path.contains("/include/")
            || SYSTEM_DIRECTORIES.iter().any(|directory| path.starts_with(directory))
    }

    /// For a program that was built outside the store, returns the directories that held its sources.
    fn source_directories(&self) -> impl Iterator<Item = String> {
        self.source_names.iter().filter_map(|(path, name)| {
            let path = normalise(path);
            // The common suffix of the two paths is the file's path within the source directory.
            let components = path.rsplit('/').zip(name.archive_path.rsplit('/'));
            let common = components.take_while(|(a, b)| a == b);
            let suffix_length: usize = common.map(|(component, _)| component.len() + 1).sum();
            let directory = path.get(..(path.len() + 1).checked_sub(suffix_length)?)?;
            if directory.len() > 1 { Some(directory.to_owned()) } else { None }
        })
    }
}

/// Turns `/nix/store/HASH-NAME/PATH` into `NAME/PATH`.
fn strip_store_hash(path: &str) -> Option<&str> {
    let (_hash, rest) = path.strip_prefix("/nix/store/")?.split_once('-')?;
    Some(rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks the names of missing files in the package "app", which has one source file. The compiler
    /// saw that file at `compiler_path`.
    #[track_caller]
    fn check(compiler_path: &str, archive_path: &str, expected: &[(&str, Option<&str>)]) {
        let name = SourceName { archive_path: archive_path.into(), report_name: String::new() };
        let source_names = [(compiler_path.into(), name)].into();
        let package =
            PackageArchive { name: "app".into(), source_names, ..PackageArchive::default() };
        for (path, name) in expected {
            assert_eq!(package.name_missing_source(path).as_deref(), *name, "{path}");
        }
    }

    #[test]
    fn missing_files_of_a_store_build_are_named_unless_they_belong_to_a_dependency() {
        check(
            "/build/source/a.c",
            "/build/source/a.c",
            &[
                ("/build/source/./grammar.rl", Some("app/grammar.rl")),
                ("/build/source/include/gone.h", Some("app/include/gone.h")),
                ("/usr/src/app/parse.y", Some("app/usr/src/app/parse.y")),
                ("/nix/store/0000-grammar/parse.y", Some("app/grammar/parse.y")),
                ("/nix/store/0000-zlib/include/zlib.h", None),
                ("/usr/bin/../lib/gcc/x86_64-linux-gnu/14/x.h", None),
                ("/usr/include/c++/14/vector", None),
                ("/build/source/vendor/serde/src/lib.rs", None),
            ],
        );
    }

    #[test]
    fn missing_files_of_an_external_build_are_named_from_its_source_directory() {
        check(
            "/home/ann/app/src/a.c",
            "/src/a.c",
            &[
                ("/home/ann/app/include/generated.h", Some("app/include/generated.h")),
                ("/opt/boost/include/boost/any.hpp", None),
                ("/home/ann/.cargo/registry/src/serde/lib.rs", None),
            ],
        );
    }

    #[test]
    fn missing_go_files_are_named_only_within_the_module() {
        check(
            "example.org/app/main.go",
            "/main.go",
            &[
                ("example.org/app/parser/parse.y", Some("app/parser/parse.y")),
                ("fmt/print.go", None),
            ],
        );
    }
}
