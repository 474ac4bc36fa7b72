//! The figures of `store suite`, beside TestCov 3.7 with no isolation, which uses the host's gcc, lcov and clang-tidy.

mod support;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use crate::support::{Figures, Run, folder, judge, nonce, peers, store};

/// No test reaches all of it, so that none stops the run.
const PROGRAM: &str = "extern int __VERIFIER_nondet_int(void);
int main(void) {
  int steps = 0;
  for (long long n = __VERIFIER_nondet_int(); n > 1; steps++) {
    if (n % 2) n = 3 * n + 1; else n /= 2;
  }
  if (steps < 0) return 1;
  return 0;
}
";

fn main() {
    let work = folder().join("suite");
    fs::create_dir_all(&work).unwrap();
    let flags = |count: usize| {
        ["--test-suite", &write_suite(&work, count), "-64", "program.c"].map(String::from)
    };
    let ours = |flags: &[String]| Run::of(store(&["suite"]).args(flags).current_dir(&work), &work);
    // A program that the store has never seen is compiled, and none of its tests is remembered.
    let anew = |flags: &[String]| {
        fs::write(work.join("program.c"), format!("{PROGRAM}char unique[] = \"{}\";\n", nonce()))
            .unwrap();
        ours(flags)
    };
    anew(&flags(1));
    let [_, few] = [10_000, 1000].map(|count| {
        let flags = flags(count);
        let runs = [(); 3].map(|()| anew(&flags));
        println!("{count} tests: {}", Figures::of(&runs));
        println!("  remembered: {}", Figures::of(&[(); 3].map(|()| ours(&flags))));
        runs
    });

    let mut testcov = Command::new(peers().join("python/bin/testcov"));
    let theirs =
        [Run::of(testcov.arg("--no-isolation").args(flags(1000)).current_dir(&work), &work)];
    assert_eq!(few[0].output, theirs[0].output);
    let (few, theirs) = (Figures::of(&few), Figures::of(&theirs));
    println!("TestCov, 1000 tests: {theirs}");
    judge("store over TestCov", few.time.median() / theirs.time.median(), 0.05);
}

fn write_suite(work: &Path, count: usize) -> String {
    let name = format!("{count}.zip");
    let mut zip = zip::ZipWriter::new(File::create(work.join(&name)).unwrap());
    let mut add = |name: &str, top: &str, body: &str| {
        zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        let doctype = format!(
            "{top} PUBLIC \"+//IDN sosy-lab.org//DTD test-format {top} 1.1//EN\" \"{top}.dtd\""
        );
        write!(zip, "<?xml version=\"1.0\"?>\n<!DOCTYPE {doctype}>\n<{top}>\n{body}\n</{top}>\n")
            .unwrap();
    };
    let tags =
        "sourcecodelang producer specification programfile programhash entryfunction creationtime";
    let fields: String = tags.split(' ').map(|tag| format!("<{tag}>main</{tag}>")).collect();
    add("metadata.xml", "test-metadata", &(fields + "<architecture>64bit</architecture>"));
    for number in 0..count {
        add(&format!("test-{number}.xml"), "testcase", &format!("<input>{number}</input>"));
    }
    zip.finish().unwrap();
    name
}
