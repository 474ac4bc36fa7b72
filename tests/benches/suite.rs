//! Measures the time and the peak memory of `store suite` on generated test suites for a small C
//! program, both uncached and cached.
//!
//! The peer is TestCov 3.7 without isolation, which uses the host's gcc, lcov and clang-tidy. Both
//! tools must print the same result.

mod support;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use crate::support::{
    MeasuredRun, RunSummary, bench_directory, install_peers, nonce, print_figure, store,
};

/// The program under test. The tests never cover all of it, so no run stops early.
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
    let work = bench_directory().join("suite");
    fs::create_dir_all(&work).unwrap();
    let flags = |count: usize| {
        ["--test-suite", &write_suite(&work, count), "-64", "program.c"].map(String::from)
    };
    let ours =
        |flags: &[String]| MeasuredRun::of(store(&["suite"]).args(flags).current_dir(&work), &work);
    // The nonce makes the program new to the store, so it is compiled and no test is a cache hit.
    let uncached = |flags: &[String]| {
        fs::write(work.join("program.c"), format!("{PROGRAM}char unique[] = \"{}\";\n", nonce()))
            .unwrap();
        ours(flags)
    };
    uncached(&flags(1));
    let [_, thousand_tests] = [10_000, 1000].map(|count| {
        let flags = flags(count);
        let runs = [(); 3].map(|()| uncached(&flags));
        println!("{count} tests: {}", RunSummary::of(&runs));
        println!("  cached: {}", RunSummary::of(&[(); 3].map(|()| ours(&flags))));
        runs
    });

    let mut testcov = Command::new(install_peers().join("python/bin/testcov"));
    let theirs = [MeasuredRun::of(
        testcov.arg("--no-isolation").args(flags(1000)).current_dir(&work),
        &work,
    )];
    assert_eq!(thousand_tests[0].output, theirs[0].output);
    let thousand_tests = RunSummary::of(&thousand_tests);
    let theirs = RunSummary::of(&theirs);
    println!("TestCov, 1000 tests: {theirs}");
    print_figure(
        "time of store, as a ratio to TestCov's",
        thousand_tests.time.median() / theirs.time.median(),
    );
}

/// Writes a zipped Test-Comp suite of `count` tests into `work`, and returns its file name.
fn write_suite(work: &Path, count: usize) -> String {
    let name = format!("{count}.zip");
    let mut zip = zip::ZipWriter::new(File::create(work.join(&name)).unwrap());
    let mut add = |name: &str, element: &str, body: &str| {
        zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        let doctype = format!(
            "{element} PUBLIC \"+//IDN sosy-lab.org//DTD test-format {element} 1.1//EN\" \"{element}.dtd\""
        );
        write!(
            zip,
            "<?xml version=\"1.0\"?>\n<!DOCTYPE {doctype}>\n<{element}>\n{body}\n</{element}>\n"
        )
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
