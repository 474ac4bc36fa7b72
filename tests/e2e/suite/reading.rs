//! Tests how `store suite` reads a zipped test suite, with the XML that real test generators write
//! and with malformed or hostile files. A suite has one XML file for each test, which lists the
//! inputs for one run of a C program.

use std::fs::File;
use std::io::Write;

use zip::write::SimpleFileOptions;

use super::suite_project;

#[test]
fn each_file_in_a_zip_is_either_read_or_named_in_a_warning() {
    let project = suite_project(
        "int main(void) { int x = next(); if (x == 1) x = 1; if (x == 9) x = 9; return x; }",
        &[],
    );
    let with_header = |body: &str| {
        format!("<?xml version='1.0'?>\n<!DOCTYPE testcase SYSTEM 'http://127.0.0.1:1/'>\n{body}")
            .into_bytes()
    };
    let test_without_header =
        |value: &str| format!("<testcase><input>{value}</input></testcase>").into_bytes();
    let valid_test =
        |value: &str| with_header(&String::from_utf8(test_without_header(value)).unwrap());
    // These entities expand exponentially, as in the "billion laughs" attack.
    let nested_entities: String =
        (1..30).map(|level| format!("<!ENTITY e{level} '&e{0};&e{0};'>", level - 1)).collect();
    let files: [(&str, Vec<u8>); 17] = [
        ("deep/er/one-line.xml", b"<?xml version='1.0'?><!DOCTYPE testcase SYSTEM 'http://127.0.0.1:1/'><testcase><input>1</input></testcase>".into()),
        ("windows.xml", "<?xml version='1.0'?>\r\n<!DOCTYPE testcase >\r\n<testcase>\r\n  <input variable='x' type='int'>\r\n 2 </input>\r\n</testcase>\r\n".into()),
        ("comments; \"é\".xml", with_header("<!-- a --><testcase coversError='true'><!-- b --><input><!-- c --><![CDATA[3]]></input></testcase>")),
        ("empty-test.xml", with_header("<testcase/>")),
        ("deep/metadata.xml", project.read("suite/metadata.xml").replace("32bit", "64bit").into()),
        // Every file from here on is left out with a warning. TestCov also skips the first four.
        ("no-header.xml", test_without_header("9")),
        ("no-doctype.xml", [b"<?xml version='1.0'?>\n", &*test_without_header("9")].concat()),
        ("byte-order-mark.xml", ["\u{feff}".as_bytes(), &valid_test("9")].concat()),
        ("capitals.XML", valid_test("9")),
        ("README", b"text".into()),
        ("cut.xml", b"<testcase><input>1".into()),
        ("other.xml", b"<witness/>".into()),
        ("../outside.xml", valid_test("9")),
        ("/absolute.xml", valid_test("9")),
        ("huge.xml", valid_test(&" ".repeat(65 << 20))),
        ("entity.xml", [b"<?xml version='1.0'?>\n<!DOCTYPE testcase [<!ENTITY e SYSTEM 'file:///etc/hostname'>]>", &*test_without_header("&e;")].concat()),
        ("laughs.xml", [format!("<?xml version='1.0'?>\n<!DOCTYPE testcase [<!ENTITY e0 'ha'>{nested_entities}]>").as_bytes(), &test_without_header("&e29;")].concat()),
    ];
    let mut zip = zip::ZipWriter::new(File::create(project.path("suite.zip")).unwrap());
    for (name, bytes) in &files {
        zip.start_file(*name, SimpleFileOptions::default().compression_level(Some(1))).unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap();
    let flags =
        ["suite", "--test-suite", "suite.zip", "--reduction-output", "kept", "-32", "program.c"];
    let run = project.store(&flags).succeeds();
    assert_eq!(project.column("Returncode"), [1, 2, 3, 1]);
    for (name, _) in &files[5..] {
        assert!(
            run.stderr.contains(&format!("warning: {name} is left out: ")),
            "{name}: {}",
            run.stderr
        );
    }
    assert!(run.stderr.contains("the suite is for '64bit'"), "{}", run.stderr);
    assert_eq!(
        project.shell("find output/kept -type f | sort"),
        "output/kept/deep/er/one-line.xml\noutput/kept/metadata.xml\noutput/kept/windows.xml\n"
    );
    project.store(&[&flags[..], &["--results-format", "csv"]].concat()).succeeds();
    assert!(project.read("output/results.csv").contains("\n3;\"comments; \"\"é\"\".xml\";"));
}
