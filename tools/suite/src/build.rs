//! Compiles a program so that it tells which goals it reaches. The result is an object of the store.
//!
//! Branches and calls are marks that [`labels`] puts into its text. Statements and conditions are gcov's
//! lines and branches. Either way it counts in one section, which the harness maps onto a file.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use store_builder::{materialise, sandbox_error, tail};
use store_core::{Context, Error, Result, Scratch, Source as Files, Store, StorePath, files};
use store_coverage::{Goals, Measure, Reached};
use store_sandbox::{Limits, Mount, Root, Sandbox};

use super::labels::{self, COUNTERS};
use super::source::Source;
use super::{Goal, Options, harness};

/// The bytes before the counters, of which the first says why the harness has ended the program.
pub(super) const HEADER: usize = 8;
const SIZE_LIMIT: u64 = 1 << 30;
const WORK: &str = "/work";
const SOURCES: &str = "/src";
/// Test-Comp's programs are older than gcc 14's errors, and have kernels' aliases that lead nowhere.
const FLAGS: [&str; 6] =
    ["-std=gnu11", "-fpermissive", "-w", "-fno-pie", "-no-pie", "-D__alias__(x)="];
/// The counters stay plain local symbols, and nothing registers them with libgcov.
const COUNTING: [&str; 4] = [
    "-ftest-coverage",
    "-fprofile-arcs",
    "-fprofile-update=atomic",
    "-fprofile-info-section=.store.unused",
];

pub(super) struct Program {
    /// It has `program` and `launcher`.
    pub object: StorePath,
    /// All that it was made from.
    pub key: StorePath,
    pub root: PathBuf,
    /// The line of each goal, or the number of its mark.
    pub goals: Vec<u32>,
    /// The size of the file that it counts in.
    pub size: usize,
    /// Without marks.
    counted: Option<Goals>,
    /// As it was given, and the functions that it lacks.
    pub text: Vec<u8>,
    pub lacking: String,
}

struct Compiler<'a> {
    root: &'a Path,
    work: Scratch,
    bits: u32,
    options: &'a Options,
}

impl Program {
    pub(super) fn build(
        store: &Store,
        compiler: &StorePath,
        release: &str,
        bits: u32,
        options: &Options,
    ) -> Result<Self> {
        let (file, root) = (&options.program, materialise(store, compiler)?);
        let unreadable = |cause| Error::input(format!("cannot read {}: {cause}", file.display()));
        if file.metadata().map_err(unreadable)?.len() > SIZE_LIMIT {
            return Err(Error::input(format!("{} is larger than 1 GiB", file.display())));
        }
        let (text, gcc) = (
            fs::read(file).map_err(unreadable)?,
            Compiler { root: &root, work: store.scratch()?, bits, options },
        );
        let plain = gcc.preprocess(&text)?;
        let given =
            format!("{release} {compiler} {:?} {} {}", options.goal, bits, blake3::hash(&plain));
        let key = store_core::build_text_path("suite-program", given.as_bytes(), [])
            .map_err(Error::failure)?;
        let known = store.realisation(&key)?.and_then(|mut it| it.remove("out"));
        let object = match known {
            Some(object) => object,
            None => {
                let object =
                    store.add_source("suite-program", Files::read(&gcc.compile(&plain)?, None)?)?;
                store
                    .add_realisation(&key, &[("out".into(), object.clone())].into())
                    .map(|()| object)?
            }
        };
        let read = |name| {
            fs::read(store.real_path(&object).join(name))
                .path_context("read", &store.real_path(&object))
        };
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let counted = |measure, only| {
            Goals::new(&read("notes")?, &read("map")?, measure, only).map_err(Error::failure)
        };
        let counted = match options.goal {
            Goal::Statements => Some(counted(Measure::Lines, Some(&name))?),
            Goal::Conditions => Some(counted(Measure::Branches, None)?),
            _ => None,
        };
        let (goals, size) = match &counted {
            Some(counted) => (counted.lines(), 8 * counted.counters()),
            None => {
                let marks = Vec::from_iter(
                    String::from_utf8_lossy(&read("map")?).lines().flat_map(str::parse::<u32>),
                );
                let size = marks.last().map_or(0, |last| *last as usize + 1);
                (marks, size)
            }
        };
        let (size, lacking) = (
            (HEADER + size).next_multiple_of(4096),
            String::from_utf8_lossy(&read("lacking.c")?).into(),
        );
        Ok(Self { object, key, root, goals, size, counted, text, lacking })
    }

    /// gcov's counts follow from each other only if the program has ended `at_a_call`.
    pub(super) fn reached(&self, counters: &[u8], at_a_call: bool) -> Reached {
        match &self.counted {
            None => Reached::of(&Vec::from_iter(
                self.goals.iter().map(|it| u64::from(counters[*it as usize])),
            )),
            Some(goals) if at_a_call => {
                let words = counters.as_chunks().0.iter().take(goals.counters());
                goals.reached(&Vec::from_iter(words.copied().map(i64::from_le_bytes)))
            }
            Some(_) => Reached::default(),
        }
    }
}

impl Compiler<'_> {
    fn preprocess(&self, text: &[u8]) -> Result<Vec<u8>> {
        let Options { program, sources, .. } = self.options;
        let (folder, name) =
            (program.parent().unwrap_or(sources), program.file_name().unwrap_or_default());
        let folder = Path::new(SOURCES).join(folder.strip_prefix(sources).unwrap_or(Path::new("")));
        let mut gcc = self.gcc();
        gcc.mount(SOURCES, Mount::ReadOnly(sources.clone())).current_dir(&folder);
        // Its lines are to be its own, and not those of the files that it was made from.
        let is_marker = |line: &[u8]| {
            let rest = line.trim_ascii_start().strip_prefix(b"#").map(<[u8]>::trim_ascii_start);
            rest.is_some_and(|it| {
                it.starts_with(b"line ") || it.first().is_some_and(u8::is_ascii_digit)
            })
        };
        let lines = text.split(|it| *it == b'\n').map(|it| if is_marker(it) { &[] } else { it });
        gcc.mount(folder.join(name), Mount::Text(Vec::from_iter(lines).join(&b'\n')));
        gcc.args(["-E", "-x", "c", "-o", "/work/plain.i"]).args([Path::new(".").join(name)]);
        self.run(gcc).and_then(|()| self.read("plain.i"))
    }

    /// Gives the folder of the object.
    fn compile(&self, plain: &[u8]) -> Result<PathBuf> {
        let (goal, source) = (&self.options.goal, Source::new(plain));
        let marked = source.as_ref().and_then(|source| match goal {
            Goal::Branches => labels::with_branches(source),
            Goal::Call(name) => Some(labels::with_call(source, name)),
            _ => Some(plain.into()),
        });
        // The compiler's word on the program as it was written says more than one on ours.
        let explain =
            |error: Error| self.run_with(&["-fsyntax-only", "plain.i"]).err().unwrap_or(error);
        let (source, marked) = source
            .zip(marked)
            .ok_or_else(|| explain(Error::input("the program nests too deeply")))?;
        let is_counted = matches!(goal, Goal::Statements | Goal::Conditions);
        files::create_folder(&self.work.join("out"))?;
        self.write("program.i", &marked)?;
        let counting = if is_counted { &COUNTING[..] } else { &[] };
        self.run_with(&[counting, &["-S", "program.i"]].concat()).map_err(explain)?;

        let (assembly, map) = lay_out(&String::from_utf8_lossy(&self.read("program.s")?), goal);
        let target = if let Goal::Call(name) = goal { Some(&**name) } else { None };
        self.write("program.s", assembly.as_bytes())?;
        self.write("harness.c", harness::for_build(&source, target).as_bytes())?;
        self.write("launcher.c", include_bytes!("helpers/launcher.c"))?;
        self.write("out/map", map.as_bytes())?;
        self.write("out/lacking.c", harness::functions(&source, None).as_bytes())?;
        if is_counted {
            self.write("out/notes", &self.read("program.gcno")?)?;
        }
        self.run_with(&[
            "-o",
            "out/program",
            "program.s",
            "harness.c",
            "-lm",
            "-Wl,--as-needed",
            "-latomic",
        ])?;
        self.run_with(&["-m64", "-O1", "-s", "-static", "-o", "out/launcher", "launcher.c"])?;
        Ok(self.work.join("out"))
    }

    fn gcc(&self) -> Sandbox {
        let mut gcc = Sandbox::new(Root::ReadOnly(self.root.into()), "/usr/bin/gcc");
        gcc.mount(WORK, Mount::Writable(self.work.path().into())).current_dir(WORK);
        gcc.env("PATH", "/usr/bin").env("TMPDIR", WORK).env("SOURCE_DATE_EPOCH", "1");
        gcc.args(FLAGS).args([format!("-m{}", self.bits), "-frandom-seed=1".into()]);
        gcc.limit(Limits { processes: Some(64), ..Limits::default() });
        gcc
    }

    fn run_with(&self, words: &[&str]) -> Result<()> {
        let mut gcc = self.gcc();
        gcc.args(words);
        self.run(gcc)
    }

    fn run(&self, mut gcc: Sandbox) -> Result<()> {
        let log = self.work.join("log");
        gcc.output(File::create(&log).path_context("create", &log)?).map_err(sandbox_error)?;
        if gcc.spawn().map_err(sandbox_error)?.wait().success() {
            return Ok(());
        }
        Err(Error::input(format!(
            "{} does not compile:{}",
            self.options.program.display(),
            tail(&self.read("log")?)
        )))
    }

    fn read(&self, name: &str) -> Result<Vec<u8>> {
        fs::read(self.work.join(name)).path_context("read", &self.work.join(name))
    }

    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        fs::write(self.work.join(name), bytes).path_context("write", &self.work.join(name))
    }
}

/// Gathers the counters in one section. Also gives a line for each mark that the compiler has kept, or
/// for each function with the number of its counters.
fn lay_out(assembly: &str, goal: &Goal) -> (String, String) {
    let (mut text, mut symbols, mut map, mut marks) =
        (String::new(), String::new(), String::new(), BTreeSet::new());
    marks.extend(matches!(goal, Goal::Call(_)).then_some(0));
    let mark = format!("movb $1, {COUNTERS}+");
    for line in assembly.lines() {
        let (first, rest) = line.trim().split_once(char::is_whitespace).unwrap_or_default();
        marks.extend(line.trim().strip_prefix(&mark).and_then(|it| it.parse::<usize>().ok()));
        match (
            first,
            Vec::from_iter(
                rest.trim().strip_prefix("__gcov0.").into_iter().flat_map(|it| it.split(',')),
            )
            .as_slice(),
        ) {
            (".local", [_]) => continue,
            (".globl", _) if harness::BORROWED.contains(&rest.trim()) => continue,
            (".comm", [function, size, ..]) => {
                symbols += &format!("__gcov0.{function}:\n.zero {size}\n");
                map += &format!("{function} {}\n", size.parse::<usize>().unwrap_or(0) / 8);
                continue;
            }
            (".long" | ".quad", _) if rest.trim() == "__gcov_merge_add" => {
                text += &format!("{first} 0")
            }
            // With shared counters, a fork or an exec needs no help from libgcov.
            ("call", _) => text += &line.replacen("__gcov_", "", 1),
            _ => text += line,
        }
        text.push('\n');
    }
    let size = marks.last().map_or(0, |last| last + 1);
    map.extend(marks.iter().map(|it| format!("{it}\n")));
    text += &format!(
        ".section store_counters,\"aw\",@nobits\n.globl __store_shared, __store_shared_end, {COUNTERS}\n.balign 4096\n\
         __store_shared:\n.zero {HEADER}\n{COUNTERS}:\n{symbols}.fill {size}\n.balign 4096\n__store_shared_end:\n"
    );
    (text, map)
}
