//! Tests that make whole reports from a small synthetic gcc unit, without running a compiler.
//!
//! The unit has one function, [`SOURCE`], with one counter for each outcome of its `if`.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::archive::{PackageArchive, SourceName};
use crate::counters::record_header;
use crate::gcov::{GcovNotes, write_gcda};
use crate::{
    CounterFile, CounterSample, CoverageBundle, CoverageSummary, GcovGoalKind, GcovGoals,
    MeasuredCase, MeasuredTest,
};

const SOURCE: &str = "int pick(int x) {\n  if (x < 0)\n    return 1;\n  return 2;\n}\n";
const SOURCE_PATH: &str = "/build/source/pick.c";
const UNIT_ID: &str = "0123456789012345678901234567890123456789";
const COUNTER_MAP: &[u8] = b"pick 2\n";

/// Returns the `.gcno` file of [`SOURCE`]. Blocks 2 to 4 are on lines 2 to 4, and block 5 returns.
fn gcno() -> Vec<u8> {
    let words =
        |words: &[u32]| -> Vec<u8> { words.iter().flat_map(|word| word.to_le_bytes()).collect() };
    let string = |text: &str| [&words(&[text.len() as u32 + 1]), text.as_bytes(), &[0]].concat();
    let record = |tag: u32, body: Vec<u8>| [words(&[tag, body.len() as u32]), body].concat();

    let mut file = b"oncg*24B".to_vec();
    file.extend([words(&[1, 1]), string("/build/source"), words(&[0])].concat());
    let function =
        [words(&[1, 2, 3]), string("pick"), words(&[0]), string("pick.c"), words(&[1, 1, 5])];
    file.extend(record(0x0100_0000, function.concat()));
    file.extend(record(0x0141_0000, words(&[6])));
    // Each record has a block, followed by pairs of a target and flags. Flags of 0 mean a counter.
    for arcs in [&[0, 2, 1][..], &[2, 3, 0, 4, 0], &[3, 5, 1], &[4, 5, 1], &[5, 1, 1]] {
        file.extend(record(0x0143_0000, words(arcs)));
    }
    for block in 2..=4 {
        let lines = [words(&[block, 0]), string("pick.c"), words(&[block, 0, 0])];
        file.extend(record(0x0145_0000, lines.concat()));
    }
    file
}

fn archive(package: &str, unit_id: &str, report_name: &str, source: &str) -> Vec<u8> {
    let name = SourceName { archive_path: SOURCE_PATH.into(), report_name: report_name.into() };
    let note_files =
        [(format!("{unit_id}.gcno"), gcno()), (format!("{unit_id}.map"), COUNTER_MAP.into())];
    let archive = PackageArchive {
        name: package.into(),
        source_names: [(SOURCE_PATH.into(), name)].into(),
        sources: [(SOURCE_PATH.into(), source.into())].into(),
        note_files: note_files.into(),
    };
    archive.to_bytes().unwrap()
}

/// Returns a counter file in our own format, in which lines 3 and 4 have run the given numbers of
/// times.
fn counter_bytes(line_3: u64, line_4: u64) -> Vec<u8> {
    [&record_header(UNIT_ID, 2)[..], &line_3.to_le_bytes(), &line_4.to_le_bytes()].concat()
}

/// Describes a test with the machines "a" and "b", the first step "start", and `cases` of one step each.
fn test_with_cases(cases: &[&str]) -> MeasuredTest {
    let case = |name: &&str| MeasuredCase {
        name: name.to_string(),
        steps: vec![format!("step-{}", name.len())],
    };
    MeasuredTest {
        name: "test".into(),
        machines: vec!["a".into(), "b".into()],
        cases: cases.iter().map(case).collect(),
        steps: vec!["start".into()],
    }
}

struct BundleFixture(TempDir);

impl BundleFixture {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    fn read(&self, relative: &str) -> String {
        fs::read_to_string(self.path(relative)).unwrap()
    }

    fn add_sample(&self, step: &str, machine: &str, bytes: Vec<u8>, earlier: Vec<u8>) {
        let files = vec![CounterFile { name: "counters".into(), bytes, earlier }];
        CounterSample { files, losses: Vec::new() }
            .write(&self.path("samples"), step, machine)
            .unwrap();
    }

    fn add_counts(&self, step: &str, machine: &str, line_3: u64, line_4: u64) {
        self.add_sample(step, machine, counter_bytes(line_3, line_4), Vec::new());
    }

    fn report_with(
        &self,
        directory: &str,
        test: &MeasuredTest,
        archives: &[Vec<u8>],
    ) -> CoverageSummary {
        let mut bundle = CoverageBundle::create(&self.path(directory)).unwrap();
        for archive in archives {
            bundle.add_archive(archive).unwrap();
        }
        bundle.add_test(test, &[self.path("samples")]).unwrap();
        bundle.write_report().unwrap()
    }

    fn report(&self, directory: &str, test: &MeasuredTest) -> CoverageSummary {
        self.report_with(directory, test, &[archive("app", UNIT_ID, "pick.c", SOURCE)])
    }

    /// Returns the counts of lines 2 to 4 in a tracefile.
    fn line_counts(&self, tracefile: &str) -> Vec<u64> {
        let text = self.read(tracefile);
        let records = text.lines().filter_map(|line| line.strip_prefix("DA:")?.split_once(','));
        records.map(|(_, count)| count.parse().unwrap()).collect()
    }
}

#[test]
fn counters_become_lcov_and_cobertura_files() {
    let fixture = BundleFixture::new();
    fixture.add_counts("start", "a", 3, 0);
    fixture.report("out", &test_with_cases(&[]));
    let expected = "TN:\nSF:pick.c\nFN:1,pick\nFNDA:3,pick\nFNF:1\nFNH:1\nBRDA:2,0,0,3\nBRDA:2,0,1,0\n\
                    BRF:2\nBRH:1\nDA:2,3\nDA:3,3\nDA:4,0\nLF:3\nLH:2\nend_of_record\n";
    assert_eq!(fixture.read("out/lcov.info"), expected);
    assert!(fixture.read("out/machines/b.info").contains("BRDA:2,0,0,-\n"));
    let cobertura = fixture.read("out/cobertura.xml");
    let line = r#"<line number="2" hits="3" branch="true" condition-coverage="50% (1/2)"/>"#;
    assert!(cobertura.contains(line), "{cobertura}");
    assert!(cobertura.contains(r#"line-rate="0.6667" branch-rate="0.5000""#), "{cobertura}");
}

#[test]
fn a_shared_step_counts_for_each_case_but_once_in_the_total() {
    let fixture = BundleFixture::new();
    fixture.add_counts("start", "a", 1, 0);
    fixture.add_counts("step-1", "a", 10, 0);
    fixture.add_counts("step-2", "b", 0, 100);
    let summary = fixture.report("out", &test_with_cases(&["x", "yy"]));
    assert_eq!(fixture.line_counts("out/lcov.info"), [111, 11, 100]);
    assert_eq!(fixture.line_counts("out/cases/x.info"), [11, 11, 0]);
    assert_eq!(fixture.line_counts("out/cases/yy.info"), [101, 1, 100]);
    assert_eq!(fixture.line_counts("out/machines/b.info"), [100, 0, 100]);
    assert_eq!(summary.growth.iter().map(|case| case.lines.hit).collect::<Vec<_>>(), [2, 3]);
    assert_eq!(summary.table().last().unwrap(), "the same total with 1 of the 2 cases: yy");
    let page = fixture.read("out/files/pick.c.html");
    assert!(page.contains("return 1;<td>a<td>x, yy</tr>"), "{page}");
    assert!(
        page.contains(r#"<tr id="2" class="hit"><td>2<td>111<td title="taken 11, 100">2/2"#),
        "{page}"
    );
}

#[test]
fn merging_parts_of_one_test_counts_their_shared_step_once() {
    let fixture = BundleFixture::new();
    fixture.add_counts("start", "a", 1, 0);
    fixture.add_counts("step-1", "a", 10, 0);
    fixture.add_counts("step-2", "a", 0, 100);
    fixture.report("first", &test_with_cases(&["x"]));
    fixture.report("second", &test_with_cases(&["yy"]));
    let merge = |directory: &str, second_name| {
        let mut bundle = CoverageBundle::create(&fixture.path(directory)).unwrap();
        bundle.add_report(&fixture.path("first"), None).unwrap();
        bundle.add_report(&fixture.path("second"), second_name).unwrap();
        bundle.write_report().unwrap();
        fixture.line_counts(&format!("{directory}/lcov.info"))
    };
    assert_eq!(merge("same", None), [111, 11, 100]);
    assert_eq!(merge("different", Some("other")), [112, 12, 100]);
}

#[test]
fn earlier_counts_are_subtracted_unless_the_program_reset_its_counters() {
    let fixture = BundleFixture::new();
    fixture.add_sample("start", "a", counter_bytes(5, 5), counter_bytes(4, 2));
    fixture.add_sample("start", "b", counter_bytes(5, 1), counter_bytes(4, 2));
    fixture.report("out", &test_with_cases(&[]));
    assert_eq!(fixture.line_counts("out/machines/a.info"), [4, 1, 3]);
    assert_eq!(fixture.line_counts("out/machines/b.info"), [6, 5, 1]);
}

#[test]
fn a_gcda_file_that_we_wrote_is_read_back() {
    let fixture = BundleFixture::new();
    let gcda = write_gcda(&GcovNotes::parse(&gcno(), None).unwrap(), &[7, 1 << 33]);
    fixture.add_sample("start", "a", gcda.clone(), Vec::new());
    fixture.report("out", &test_with_cases(&[]));
    assert_eq!(fixture.line_counts("out/lcov.info"), [7 + (1 << 33), 7, 1 << 33]);
    assert_eq!(fs::read(fixture.path("out/machines/a/pick-012345678901.gcda")).unwrap(), gcda);
}

#[test]
fn a_damaged_counter_file_is_left_out_with_a_warning() {
    let fixture = BundleFixture::new();
    fixture.add_counts("start", "a", 1, 0);
    for _ in 0..2 {
        fixture.add_sample("start", "a", counter_bytes(1, 1)[..70].to_vec(), Vec::new());
    }
    let summary = fixture.report("out", &test_with_cases(&["x", "yy"]));
    assert_eq!(summary.warnings, ["a: counters is left out: it ends too soon (2 times)"]);
    assert_eq!(fixture.line_counts("out/lcov.info"), [1, 1, 0]);
}

#[test]
fn files_of_one_name_are_one_source_only_if_their_text_is_equal() {
    let fixture = BundleFixture::new();
    let archives = [
        archive("app", UNIT_ID, "pick.c", SOURCE),
        archive("copy", "copy", "pick.c", SOURCE),
        archive("fork", "fork", "pick.c", &SOURCE.replace('2', "3")),
    ];
    let summary = fixture.report_with("out", &test_with_cases(&[]), &archives);
    assert_eq!(summary.total.lines.found, 6);
    assert!(fixture.path("out/sources/fork/pick.c").exists());
}

#[test]
fn names_and_source_code_never_become_markup_or_leave_the_report() {
    let hostile = "<i a=\"b\">&\x1b";
    let fixture = BundleFixture::new();
    fixture.add_counts("start", "a", 1, 1);
    let archive =
        archive(hostile, UNIT_ID, &format!("../../{hostile}"), &format!("{hostile}\n{SOURCE}"));
    fixture.report_with("out", &test_with_cases(&[hostile, &hostile.repeat(5)]), &[archive]);
    let source_page = Path::new("files").join(hostile.replace('\x1b', "?") + ".html");
    for name in ["index.html", "growth.svg", "cobertura.xml", source_page.to_str().unwrap()] {
        let text = fixture.read(&format!("out/{name}"));
        assert!(text.contains("&#60;i a=&#34;b&#34;&#62;&#38;\u{fffd}"), "{name}: {text}");
        assert!(!text.contains("<i ") && !text.contains('\x1b'), "{name}: {text}");
        assert!(!text.contains("&#38;#"), "{name} was escaped twice: {text}");
    }
}

#[test]
fn goals_are_the_lines_or_the_branches_of_a_unit() {
    let goals = |kind, only_file| GcovGoals::new(&gcno(), COUNTER_MAP, kind, only_file).unwrap();
    let lines = goals(GcovGoalKind::Lines, Some("pick.c"));
    assert_eq!(lines.lines(), [2, 3, 4]);
    assert_eq!([0, 1, 2].map(|goal| lines.reached(&[0, 1]).contains(goal)), [true, false, true]);
    assert_eq!(goals(GcovGoalKind::Branches, None).lines(), [2, 2]);
    assert!(goals(GcovGoalKind::Lines, Some("other.c")).lines().is_empty());
}
