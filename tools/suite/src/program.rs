//! Compiles the C program under test so that it records which goals it reaches.
//!
//! A *goal* is one thing that the test suite should cover. If the goals are branches or a function
//! call, the module `instrument` inserts *marks* into the source: statements that record that they
//! were reached. For statements and conditions, gcc adds gcov's counters. gcc runs in a sandbox,
//! and the result is cached as a store object:
//!
//! | File | Contents |
//! |---|---|
//! | `program` | The instrumented program, linked with the *harness*, our C code that provides its inputs |
//! | `launcher` | The program that starts one test and measures it |
//! | `map` | The order of the counters or marks, from the module `assembly` |
//! | `notes` | For gcov, the `.gcno` file |
//! | `lacking.c` | The harness's definitions of the functions that the program declares but does not define |

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use store_builder::{error_kind_in_log, log_tail, materialise, sandbox_error};
use store_core::{Context, Error, HashedFiles, Result, ScratchDirectory, Store, StorePath, files};
use store_coverage::{GcovGoalKind, GcovGoals, PointSet};
use store_sandbox::{Mount, Sandbox, SandboxLimits, SandboxRootfs};

use crate::assembly::{self, HEADER_SIZE, PAGE_SIZE};
use crate::c_source::CSource;
use crate::{CoverageGoal, SuiteOptions, harness, instrument};

const MAX_SOURCE_SIZE: u64 = 1 << 30;
/// Where the compiler's sandbox has its writable working directory, and the user's sources.
const WORK_MOUNT: &str = "/work";
const SOURCES_MOUNT: &str = "/src";
/// Many programs of the Test-Comp competition do things that became errors in gcc 14. The programs
/// that come from the Linux kernel also declare aliases of functions that do not exist.
const COMMON_FLAGS: [&str; 6] =
    ["-std=gnu11", "-fpermissive", "-w", "-fno-pie", "-no-pie", "-D__alias__(x)="];
/// With these flags, gcov's counters are plain local symbols, and no constructor registers them with libgcov.
const GCOV_FLAGS: [&str; 4] = [
    "-ftest-coverage",
    "-fprofile-arcs",
    "-fprofile-update=atomic",
    "-fprofile-info-section=.store.unused",
];

/// The software that compiles the program under test. Both fields are part of the cache keys.
pub struct SuiteToolchain<'a> {
    /// The root file system that has gcc.
    pub compiler: &'a StorePath,
    /// The hash of the sources of `store`, which decide how the program is instrumented.
    pub source_hash: &'a str,
}

/// The compiled program, and what is needed to interpret its counters.
pub(super) struct CompiledProgram {
    /// The store object that contains `program` and `launcher`.
    pub object: StorePath,
    /// The cache key of `object`. It covers everything that the program was made from.
    pub cache_key: StorePath,
    /// The directory that holds the compiler's root file system, with the libraries that the program needs.
    pub rootfs: PathBuf,
    /// For each goal, its source line if gcov counts it, and otherwise the number of its mark.
    pub goal_positions: Vec<u32>,
    /// The size of the file that the running program maps to hold its counters, including the header
    /// before them.
    pub counter_file_size: usize,
    /// This is `None` if the program has marks instead of gcov's counters.
    gcov_goals: Option<GcovGoals>,
    /// The program's source as the user gave it.
    pub source: Vec<u8>,
    /// The harness's definitions of the functions that the program lacks.
    pub missing_definitions: String,
}

impl CompiledProgram {
    /// Compiles the program for a word size of `bits`, unless the result is cached.
    pub(super) fn build(
        store: &Store,
        toolchain: &SuiteToolchain<'_>,
        bits: u32,
        options: &SuiteOptions,
    ) -> Result<Self> {
        let SuiteToolchain { compiler, source_hash } = *toolchain;
        let rootfs = materialise(store, compiler)?;
        let source = read_source(&options.program)?;
        let gcc = SandboxedGcc { rootfs: &rootfs, work: store.scratch()?, bits, options };
        let preprocessed = gcc.preprocess(&source)?;
        let inputs = format!(
            "{source_hash} {compiler} {:?} {bits} {}",
            options.goal,
            blake3::hash(&preprocessed)
        );
        let cache_key = store_core::build_text_path("suite-program", inputs.as_bytes(), [])
            .map_err(Error::failure)?;
        let object = match store.cache().object(&cache_key)? {
            Some(object) => object,
            None => {
                let directory = gcc.compile(&preprocessed)?;
                let object =
                    store.add_source("suite-program", HashedFiles::read(&directory, None)?)?;
                store.cache().add_object(&cache_key, &object)?;
                object
            }
        };

        let directory = store.real_path(&object);
        let read = |name| fs::read(directory.join(name)).path_context("read", &directory);
        let counter_map = read("map")?;
        let parse_notes = |kind, only_file| {
            GcovGoals::new(&read("notes")?, &counter_map, kind, only_file).map_err(Error::failure)
        };
        let file_name = options.program.file_name().unwrap_or_default().to_string_lossy();
        let gcov_goals = match options.goal {
            CoverageGoal::Statements => Some(parse_notes(GcovGoalKind::Lines, Some(&file_name))?),
            CoverageGoal::Conditions => Some(parse_notes(GcovGoalKind::Branches, None)?),
            CoverageGoal::Branches | CoverageGoal::Call(_) => None,
        };
        let goal_positions: Vec<u32> = match &gcov_goals {
            Some(goals) => goals.lines(),
            None => String::from_utf8_lossy(&counter_map).lines().flat_map(str::parse).collect(),
        };
        let counters_size = match &gcov_goals {
            Some(goals) => 8 * goals.counter_count(),
            None => goal_positions.last().map_or(0, |last_mark| *last_mark as usize + 1),
        };
        Ok(Self {
            missing_definitions: String::from_utf8_lossy(&read("lacking.c")?).into(),
            counter_file_size: (HEADER_SIZE + counters_size).next_multiple_of(PAGE_SIZE),
            object,
            cache_key,
            rootfs,
            goal_positions,
            gcov_goals,
            source,
        })
    }

    /// Returns the goals that a run has reached, given the bytes of its counters.
    ///
    /// gcov derives most counts from others. That only works if the program ended in a call, such as `exit` or
    /// `abort`, and was not killed in the middle of a block. Otherwise no gcov goal counts as reached.
    pub(super) fn reached_goals(&self, counters: &[u8], ended_in_call: bool) -> PointSet {
        let Some(gcov_goals) = &self.gcov_goals else {
            let hits: Vec<_> = self
                .goal_positions
                .iter()
                .map(|mark| u64::from(counters[*mark as usize]))
                .collect();
            return PointSet::from_hits(&hits);
        };
        if !ended_in_call {
            return PointSet::default();
        }
        let (words, _) = counters.as_chunks();
        let words = words.iter().take(gcov_goals.counter_count());
        gcov_goals.reached(&words.copied().map(i64::from_le_bytes).collect::<Vec<_>>())
    }
}

fn read_source(file: &Path) -> Result<Vec<u8>> {
    let unreadable =
        |cause| Error::input(format!("cannot read {}: {cause}", file.display())).with_source(cause);
    if file.metadata().map_err(unreadable)?.len() > MAX_SOURCE_SIZE {
        return Err(Error::input(format!("{} is larger than 1 GiB", file.display())));
    }
    fs::read(file).map_err(unreadable)
}

/// Runs gcc from its own root file system, in a temporary working directory.
struct SandboxedGcc<'a> {
    rootfs: &'a Path,
    work: ScratchDirectory,
    bits: u32,
    options: &'a SuiteOptions,
}

impl SandboxedGcc<'_> {
    /// Preprocesses the program, whose text is `source`. The result is also left in `preprocessed.i`.
    fn preprocess(&self, source: &[u8]) -> Result<Vec<u8>> {
        let SuiteOptions { program, sources, .. } = self.options;
        let name = program.file_name().unwrap_or_default();
        let relative_directory = program.parent().unwrap_or(sources).strip_prefix(sources);
        let directory = Path::new(SOURCES_MOUNT).join(relative_directory.unwrap_or(Path::new("")));
        let mut gcc = self.sandbox();
        gcc.mount(SOURCES_MOUNT, Mount::ReadOnly(sources.clone())).current_dir(&directory);
        gcc.mount(directory.join(name), Mount::Text(blank_line_directives(source)));
        gcc.args(["-E", "-x", "c", "-o", "/work/preprocessed.i"]).args([Path::new(".").join(name)]);
        self.run_sandbox(gcc)?;
        self.read("preprocessed.i")
    }

    /// Instruments, compiles and links the program. Returns the directory that becomes the store object.
    fn compile(&self, preprocessed: &[u8]) -> Result<PathBuf> {
        let goal = &self.options.goal;
        // If instrumenting or compiling fails, the original program may be invalid. gcc's message
        // about the original is then the most useful one, so it replaces the error.
        let explain =
            |error: Error| self.run(&["-fsyntax-only", "preprocessed.i"]).err().unwrap_or(error);
        let refuse = || explain(Error::input("the program nests too deeply"));
        let source = CSource::parse(preprocessed).ok_or_else(refuse)?;
        let instrumented = match goal {
            CoverageGoal::Branches => instrument::mark_branches(&source).ok_or_else(refuse)?,
            CoverageGoal::Call(name) => instrument::mark_call(&source, name),
            CoverageGoal::Statements | CoverageGoal::Conditions => preprocessed.into(),
        };
        let uses_gcov = matches!(goal, CoverageGoal::Statements | CoverageGoal::Conditions);
        files::create_directory(&self.work.join("out"))?;
        self.write("program.i", &instrumented)?;
        let gcov_flags = if uses_gcov { &GCOV_FLAGS[..] } else { &[] };
        self.run(&[gcov_flags, &["-S", "program.i"]].concat()).map_err(explain)?;

        let rewritten =
            assembly::gather_counters(&String::from_utf8_lossy(&self.read("program.s")?), goal);
        let goal_function =
            if let CoverageGoal::Call(name) = goal { Some(name.as_str()) } else { None };
        self.write("program.s", rewritten.text.as_bytes())?;
        self.write("harness.c", harness::linked_harness(&source, goal_function).as_bytes())?;
        self.write("launcher.c", include_bytes!("helpers/launcher.c"))?;
        self.write("out/map", rewritten.counter_map.as_bytes())?;
        self.write("out/lacking.c", harness::missing_definitions(&source, None).as_bytes())?;
        if uses_gcov {
            self.write("out/notes", &self.read("program.gcno")?)?;
        }
        self.run(&[
            "-o",
            "out/program",
            "program.s",
            "harness.c",
            "-lm",
            "-Wl,--as-needed",
            "-latomic",
        ])?;
        self.run(&["-m64", "-O1", "-s", "-static", "-o", "out/launcher", "launcher.c"])?;
        Ok(self.work.join("out"))
    }

    /// Returns a sandbox that runs gcc with the flags that all its runs share.
    fn sandbox(&self) -> Sandbox {
        let mut gcc = Sandbox::new(SandboxRootfs::ReadOnly(self.rootfs.into()), "/usr/bin/gcc");
        gcc.mount(WORK_MOUNT, Mount::Writable(self.work.path().into())).current_dir(WORK_MOUNT);
        gcc.env("PATH", "/usr/bin").env("TMPDIR", WORK_MOUNT).env("SOURCE_DATE_EPOCH", "1");
        gcc.args(COMMON_FLAGS).args([format!("-m{}", self.bits), "-frandom-seed=1".into()]);
        gcc.limit(SandboxLimits { processes: Some(64), ..SandboxLimits::default() });
        gcc
    }

    fn run(&self, arguments: &[&str]) -> Result<()> {
        let mut gcc = self.sandbox();
        gcc.args(arguments);
        self.run_sandbox(gcc)
    }

    fn run_sandbox(&self, mut gcc: Sandbox) -> Result<()> {
        let log = self.work.join("log");
        gcc.output(File::create(&log).path_context("create", &log)?).map_err(sandbox_error)?;
        if gcc.spawn().map_err(sandbox_error)?.wait().success() {
            return Ok(());
        }
        let messages = self.read("log")?;
        let program = self.options.program.display();
        let error = Error::input(format!("{program} does not compile:{}", log_tail(&messages)));
        Err(error.with_kind(error_kind_in_log(&messages)))
    }

    /// Reads a file in the working directory.
    fn read(&self, name: &str) -> Result<Vec<u8>> {
        let path = self.work.join(name);
        fs::read(&path).path_context("read", &path)
    }

    /// Writes a file in the working directory.
    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.work.join(name);
        fs::write(&path, bytes).path_context("write", &path)
    }
}

/// Empties each line that is a `#line` directive or a line marker such as `# 1 "a.c"`.
///
/// Goals then have the program's own line numbers, and not those of the files that it was generated from.
fn blank_line_directives(source: &[u8]) -> Vec<u8> {
    let is_line_directive = |line: &[u8]| {
        let Some(directive) = line.trim_ascii_start().strip_prefix(b"#") else { return false };
        let directive = directive.trim_ascii_start();
        directive.starts_with(b"line ") || directive.first().is_some_and(u8::is_ascii_digit)
    };
    let lines = source.split(|byte| *byte == b'\n');
    lines
        .map(|line| if is_line_directive(line) { &[] } else { line })
        .collect::<Vec<_>>()
        .join(&b'\n')
}
