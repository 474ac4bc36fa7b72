//! Suites as generators write them, and as nobody should.

use std::fs::File;
use std::io::Write;

use zip::write::SimpleFileOptions;

use super::project;

#[test]
fn each_file_of_a_zip_is_read_or_named() {
    let project = project(
        "int main(void) { int x = next(); if (x == 1) x = 1; if (x == 9) x = 9; return x; }",
        &[],
    );
    let headed = |body: &str| {
        format!("<?xml version='1.0'?>\n<!DOCTYPE testcase SYSTEM 'http://127.0.0.1:1/'>\n{body}")
            .into_bytes()
    };
    let bare = |value: &str| format!("<testcase><input>{value}</input></testcase>").into_bytes();
    let plain = |value: &str| headed(&String::from_utf8(bare(value)).unwrap());
    let laughs: String =
        (1..30).map(|it| format!("<!ENTITY e{it} '&e{0};&e{0};'>", it - 1)).collect();
    let files: [(&str, Vec<u8>); 17] = [
        ("deep/er/one-line.xml", b"<?xml version='1.0'?><!DOCTYPE testcase SYSTEM 'http://127.0.0.1:1/'><testcase><input>1</input></testcase>".into()),
        ("windows.xml", "<?xml version='1.0'?>\r\n<!DOCTYPE testcase >\r\n<testcase>\r\n  <input variable='x' type='int'>\r\n 2 </input>\r\n</testcase>\r\n".into()),
        ("comments; \"é\".xml", headed("<!-- a --><testcase coversError='true'><!-- b --><input><!-- c --><![CDATA[3]]></input></testcase>")),
        ("empty-test.xml", headed("<testcase/>")),
        ("deep/metadata.xml", project.read("suite/metadata.xml").replace("32bit", "64bit").into()),
        // TestCov skips the next four too.
        ("no-header.xml", bare("9")),
        ("no-doctype.xml", [b"<?xml version='1.0'?>\n", &*bare("9")].concat()),
        ("byte-order-mark.xml", ["\u{feff}".as_bytes(), &plain("9")].concat()),
        ("capitals.XML", plain("9")),
        ("README", b"text".into()),
        ("cut.xml", b"<testcase><input>1".into()),
        ("other.xml", b"<witness/>".into()),
        ("../outside.xml", plain("9")),
        ("/absolute.xml", plain("9")),
        ("huge.xml", plain(&" ".repeat(65 << 20))),
        ("entity.xml", [b"<?xml version='1.0'?>\n<!DOCTYPE testcase [<!ENTITY e SYSTEM 'file:///etc/hostname'>]>", &*bare("&e;")].concat()),
        ("laughs.xml", [format!("<?xml version='1.0'?>\n<!DOCTYPE testcase [<!ENTITY e0 'ha'>{laughs}]>").as_bytes(), &bare("&e29;")].concat()),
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
