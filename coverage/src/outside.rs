//! Programs that were instrumented outside the store, and so come without an archive.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::PathBuf;

use object::{Object, ObjectSegment, ObjectSymbol};
use store_core::{Context, Error, Result};

use crate::archive::Package;
use crate::paths::{normal, walk};
use crate::unit::Unit;
use crate::{counters, go, llvm};

/// Paths with these in them are other people's code, whatever the user's own files are called.
const FOREIGN: [&str; 5] = ["/.cargo/", "/.rustup/", "/rustc/", "/usr/include/", "/usr/lib/"];

pub struct Outside {
    pub name: String,
    /// Programs, or folders that have programs or gcc's notes.
    pub paths: Vec<PathBuf>,
    /// The folder that has its sources, and what a report calls that.
    pub sources: PathBuf,
    pub prefix: String,
}

/// How to tell that a process runs a program, and how to read its counters.
pub struct Probe {
    pub name: String,
    /// The size of the file, and its first bytes.
    pub size: u64,
    pub start: Vec<u8>,
    /// A counter file is this header and those ranges of memory. Each is given by its distance from
    /// the program's entry point, and its length. There is none if the program is stripped.
    pub header: Vec<u8>,
    pub ranges: Vec<(i64, u64)>,
}

impl Outside {
    /// Fails unless something in it is instrumented.
    pub fn probes(&self) -> Result<Vec<Probe>> {
        let (mut probes, mut has_notes) = (Vec::new(), false);
        self.each_file(|name, bytes| {
            has_notes |= name.ends_with(".gcno");
            probes.extend(probe(name, &bytes));
        })?;
        if probes.is_empty() && !has_notes {
            let problem = format!("coverage.objects: nothing in '{}' is instrumented", self.name);
            return Err(Error::input(problem).hint(
                "build it with `go build -cover`, or with `-C instrument-coverage` in RUSTFLAGS; \
                 for `gcc --coverage`, give the folder of its .gcno files",
            ));
        }
        Ok(probes)
    }

    /// Its archive. A Go program writes its notes when it starts, and `written` has all those.
    pub(crate) fn pack(&self, written: &BTreeSet<Vec<u8>>) -> Result<Vec<u8>> {
        let mut package = Package { name: self.name.clone(), ..Package::default() };
        let mut unstarted = Vec::new();
        let mut add = |kind: &str, bytes: Vec<u8>| {
            package.units.insert(format!("{}.{kind}", &blake3::hash(&bytes).to_hex()[..40]), bytes);
        };
        self.each_file(|name, bytes| {
            let holds = |hash: &[u8; 16]| memchr::memmem::find(&bytes, hash).is_some();
            let is_own =
                |it: &&Vec<u8>| go::Meta::read(it).is_ok_and(|it| it.hashes.iter().all(holds));
            let metas = Vec::from_iter(written.iter().filter(is_own));
            if metas.is_empty()
                && probe(name, &bytes).is_some_and(|it| it.header == go::MEMORY_MAGIC)
            {
                unstarted.push(format!("{}.unstarted", name.replace('/', "-")));
            }
            for meta in metas {
                add("covmeta", meta.clone());
            }
            if name.ends_with(".gcno") {
                add("gcno", bytes);
            } else if let Ok(sections) = llvm::Sections::of_program(&bytes) {
                add("llvm", postcard::to_stdvec(&sections).expect("sections are plain data"));
            }
        })?;
        package.units.extend(unstarted.into_iter().map(|name| (name, Vec::new())));
        let units = package.units.keys().filter_map(|it| Unit::read(it, &package.units).ok()?);
        let paths: BTreeSet<_> = units.flat_map(|unit| unit.files().to_vec()).collect();
        for (path, inside) in self.locate(&paths)? {
            let (file, key) = (self.sources.join(&inside), format!("/{inside}"));
            package.sources.insert(key.clone(), fs::read(&file).path_context("read", &file)?);
            package.names.insert(path, (key, format!("{}/{inside}", self.prefix)));
        }
        package.write().context("pack notes")
    }

    fn each_file(&self, mut take: impl FnMut(&str, Vec<u8>)) -> Result<()> {
        for top in &self.paths {
            if !top.is_dir() {
                take(&self.name, fs::read(top).path_context("read", top)?);
                continue;
            }
            // A program's name has no dot, as a rule.
            for name in
                walk(top, |it| it.ends_with(".gcno") || it.ends_with(".test") || !it.contains('.'))?
            {
                let path = top.join(&name);
                take(&name, fs::read(&path).path_context("read", &path)?);
            }
        }
        Ok(())
    }

    /// Where among the sources each of these paths is, if it is.
    fn locate(&self, paths: &BTreeSet<String>) -> Result<BTreeMap<String, String>> {
        let present: BTreeSet<_> = walk(&self.sources, |_| true)?.into_iter().collect();
        // Go names a file by its module.
        let modules = present.iter().filter_map(|file| {
            let folder =
                file.strip_suffix("go.mod").filter(|it| it.is_empty() || it.ends_with('/'))?;
            let text = fs::read_to_string(self.sources.join(file)).ok()?;
            let line = text
                .lines()
                .find_map(|it| it.trim_start_matches('\u{feff}').trim().strip_prefix("module"))?;
            Some((format!("{}/", line.split_whitespace().next()?.trim_matches('"')), folder))
        });
        let modules: Vec<_> = modules.collect();
        let is_own = |path: &&String| {
            !FOREIGN.iter().any(|it| path.contains(it)) && !path.contains(char::is_control)
        };
        let plain: Vec<_> = paths.iter().filter(is_own).map(|it| (it, normal(it))).collect();
        // The others have some folder of the machine that compiled them in front: that which fits most.
        let mut votes: HashMap<&str, usize> = HashMap::new();
        for (_, path) in &plain {
            let ends = path.match_indices('/').map(|(at, _)| at + 1).chain([0]);
            ends.filter(|at| present.contains(&path[*at..]))
                .for_each(|at| *votes.entry(&path[..at]).or_default() += 1);
        }
        let best =
            votes.into_iter().max_by_key(|&(it, votes)| (votes, std::cmp::Reverse((it.len(), it))));
        let found = plain.iter().filter_map(|(path, plain)| {
            let starts = modules.iter().map(|(name, folder)| (&**name, *folder));
            let starts = starts.chain(best.map(|(start, _)| (start, "")));
            let mut all = starts.filter_map(|(start, folder)| {
                Some(format!("{folder}{}", plain.strip_prefix(start)?))
            });
            Some((path.to_string(), all.find(|inside| present.contains(inside))?))
        });
        Ok(found.collect())
    }
}

fn probe(name: &str, bytes: &[u8]) -> Option<Probe> {
    let file =
        object::File::parse(bytes).ok().filter(|it| it.segments().any(|it| it.size() > 0))?;
    let range = |address: u64, length| (address.wrapping_sub(file.entry()) as i64, length);
    let symbol = |name| file.symbol_by_name(name).map(|it| it.address());
    let has = |text: &str| memchr::memmem::find(bytes, text.as_bytes()).is_some();
    let (header, ranges) = match llvm::Sections::of_program(bytes) {
        Ok(it) => {
            (counters::header(&it.id(), it.size), vec![range(it.address, 8 * it.size as u64)])
        }
        Err(_) if has("GOCOVERDIR not set") => {
            let ranges = || {
                let hash = symbol("internal/coverage/cfile.finalHash")
                    .or(symbol("runtime/coverage.finalHash"))?;
                let (first, end) = (symbol("runtime.covctrs")?, symbol("runtime.ecovctrs")?);
                Some(vec![range(hash, 16), range(first, end.checked_sub(first)?)])
            };
            (go::MEMORY_MAGIC.into(), ranges().unwrap_or_default())
        }
        Err(_) => return None,
    };
    let start = bytes[..bytes.len().min(4096)].to_vec();
    Some(Probe { name: name.into(), size: bytes.len() as u64, start, header, ranges })
}
