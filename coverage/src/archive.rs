//! All that a report needs of one package, as a `.tar.gz`. `lib/variants/pack-notes.sh` writes it too.
//!
//! | Entry | Holds |
//! |---|---|
//! | `package` | Its name |
//! | `names` | For each source: its path in the notes, its path in `sources`, and its name, between tabs |
//! | `sources/…` | The sources |
//! | `units/…` | The compilers' notes, and an empty `NAME.unstarted` for a Go program that wrote none |

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};

use crate::paths::normal;

const LIMIT: u64 = 4 << 30;
/// Where a build in the store has its own files.
const BUILD_FOLDERS: [&str; 3] = ["/build/source/", "/build/", "/tmp/"];
/// A path with one of these in it is a toolchain's or a dependency's, wherever it lies.
const FOREIGN: [&str; 7] =
    ["/.cargo/", "/.rustup/", "/rustc/", "/vendor/", "/pkg/mod/", "<built-in>", "<command-line>"];
/// Where Debian's packages have code that gets compiled into other programs, besides `include` folders.
const SYSTEM_FOLDERS: [&str; 5] =
    ["/lib/", "/usr/lib/", "/usr/share/", "/usr/src/linux-headers-", "/usr/src/rustc-"];

#[derive(Default)]
pub(crate) struct Package {
    pub name: String,
    /// By a path in the notes, the key of its source and its name.
    pub names: BTreeMap<String, (String, String)>,
    pub sources: HashMap<String, Vec<u8>>,
    pub units: BTreeMap<String, Vec<u8>>,
}

impl Package {
    pub(crate) fn read(archive: impl Read) -> io::Result<Self> {
        let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(archive).take(LIMIT));
        let mut package = Self::default();
        for entry in archive.entries()? {
            let (mut entry, mut bytes) = (entry?, Vec::new());
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            entry.read_to_end(&mut bytes)?;
            if let Some(name) = path.strip_prefix("units/").filter(|it| !it.contains('/')) {
                package.units.insert(name.into(), bytes);
            } else if let Some(key) = path.strip_prefix("sources") {
                package.sources.insert(key.into(), bytes);
            } else if path == "package" {
                package.name = String::from_utf8_lossy(&bytes).trim().into();
            } else if path == "names" {
                for line in String::from_utf8_lossy(&bytes).lines() {
                    if let [path, key, name] = Vec::from_iter(line.split('\t'))[..] {
                        package.names.insert(path.into(), (key.into(), name.into()));
                    }
                }
            }
        }
        // The checksum comes last.
        io::copy(&mut archive.into_inner(), &mut io::sink())?;
        Ok(package)
    }

    /// Names a path in the notes that has no source in the archive: a file that was deleted, or that
    /// only a `#line` mentions. `None` if the path is another package's code, which is not measured.
    pub(crate) fn name_of_missing(&self, path: &str) -> Option<String> {
        let path = normal(path);
        if FOREIGN.iter().any(|part| path.contains(part)) {
            return None;
        }
        let own_folders = BUILD_FOLDERS.into_iter().map(String::from).chain(self.outside_folders());
        let mut inside = own_folders.filter_map(|folder| path.strip_prefix(&folder));
        let inside = match inside.next() {
            Some(inside) => inside,
            None if path.contains("/include/") => return None,
            None if SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder)) => return None,
            // Go names a file by its import path, so this file is in another module.
            None if !path.starts_with('/') && !self.names.is_empty() => return None,
            None => path
                .strip_prefix("/nix/store/")
                .and_then(|it| Some(it.split_once('-')?.1))
                .unwrap_or(&path),
        };
        Some(format!("{}/{}", self.name, inside.trim_start_matches('/')))
    }

    /// For a program that was built elsewhere, the folders in which its compiler saw the sources.
    fn outside_folders(&self) -> impl Iterator<Item = String> {
        self.names.iter().filter_map(|(path, (key, _))| {
            let path = normal(path);
            // What the two paths have in common at their ends is the path within the sources.
            let pairs = path.rsplit('/').zip(key.rsplit('/'));
            let shared: usize = pairs.take_while(|(a, b)| a == b).map(|(a, _)| a.len() + 1).sum();
            let folder = path.get(..(path.len() + 1).checked_sub(shared)?)?;
            (folder.len() > 1).then(|| folder.to_owned())
        })
    }

    pub(crate) fn write(&self) -> io::Result<Vec<u8>> {
        let encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        let mut archive = tar::Builder::new(encoder);
        let names = self.names.iter().map(|(path, (key, name))| format!("{path}\t{key}\t{name}\n"));
        let names: String = names.collect();
        let mut all = BTreeMap::from([
            ("package".into(), self.name.as_bytes()),
            ("names".into(), names.as_bytes()),
        ]);
        all.extend(self.sources.iter().map(|(key, it)| (format!("sources{key}"), &it[..])));
        all.extend(self.units.iter().map(|(name, it)| (format!("units/{name}"), &it[..])));
        for (path, bytes) in all {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            header.set_mode(0o644);
            archive.append_data(&mut header, path, bytes)?;
        }
        archive.into_inner()?.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::Package;

    /// `known` is a path in the notes that has a source, and the key of that source.
    fn check(known: (&str, &str), cases: &[(&str, Option<&str>)]) {
        let names = [(known.0.into(), (known.1.into(), String::new()))].into();
        let package = Package { name: "it".into(), names, ..Package::default() };
        for (path, name) in cases {
            assert_eq!(package.name_of_missing(path).as_deref(), *name, "{path}");
        }
    }

    #[test]
    fn a_missing_file_is_the_packages_own_unless_it_is_a_dependencys() {
        check(
            ("/build/source/a.c", "/build/source/a.c"),
            &[
                ("/build/source/./grammar.rl", Some("it/grammar.rl")),
                ("/build/source/include/gone.h", Some("it/include/gone.h")),
                ("/usr/src/app/parse.y", Some("it/usr/src/app/parse.y")),
                ("/nix/store/0000-grammar/parse.y", Some("it/grammar/parse.y")),
                ("/nix/store/0000-zlib/include/zlib.h", None),
                ("/usr/bin/../lib/gcc/x86_64-linux-gnu/14/x.h", None),
                ("/usr/include/c++/14/vector", None),
                ("/build/source/vendor/serde/src/lib.rs", None),
            ],
        );
        check(
            ("/home/ann/app/src/a.c", "/src/a.c"),
            &[
                ("/home/ann/app/include/generated.h", Some("it/include/generated.h")),
                ("/opt/boost/include/boost/any.hpp", None),
                ("/home/ann/.cargo/registry/src/serde/lib.rs", None),
            ],
        );
        check(
            ("example.org/app/main.go", "/main.go"),
            &[
                ("example.org/app/parser/parse.y", Some("it/parser/parse.y")),
                ("fmt/print.go", None),
            ],
        );
    }
}
