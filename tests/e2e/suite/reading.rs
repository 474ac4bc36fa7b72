//! Suites as generators write them, and as nobody should.

use std::fs::File;
use std::io::Write;

use zip::write::SimpleFileOptions;

use super::project;

#[test]
fn each_file_of_a_zip_is_read_or_named() {
    let plain = |value: &str| format!("<testcase><input>{value}</input></testcase>").into_bytes();
    let wide =
        "\u{feff}<?xml version='1.0' encoding='UTF-16'?><testcase><input>4</input></testcase>";
    let laughs: String =
        (1..30).map(|it| format!("<!ENTITY e{it} '&e{0};&e{0};'>", it - 1)).collect();
    let files: [(&str, Vec<u8>); 14] = [
        ("deep/er/one-line.xml", b"<?xml version='1.0'?><!DOCTYPE testcase SYSTEM 'http://127.0.0.1:1/'><testcase><input>1</input></testcase>".into()),
        ("windows.XML", "\u{feff}<?xml version='1.0'?>\r\n<testcase>\r\n  <input variable='x' type='int'>\r\n 2 </input>\r\n</testcase>\r\n".into()),
        ("comments; \"é\".xml", b"\n<!-- a --><testcase coversError='true'><!-- b --><input><!-- c --><![CDATA[3]]></input></testcase>".into()),
        ("wide.xml", wide.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("empty-test.xml", b"<testcase/>".into()),
        ("deep/metadata.xml", b"<test-metadata><architecture>64bit</architecture></test-metadata>".into()),
        ("README", b"text".into()),
        ("cut.xml", b"<testcase><input>1".into()),
        ("other.xml", b"<witness/>".into()),
        ("../outside.xml", plain("9")),
        ("/absolute.xml", plain("9")),
        ("huge.xml", plain(&" ".repeat(65 << 20))),
        ("entity.xml", [b"<!DOCTYPE testcase [<!ENTITY e SYSTEM 'file:///etc/hostname'>]>", &*plain("&e;")].concat()),
        ("laughs.xml", [format!("<!DOCTYPE testcase [<!ENTITY e0 'ha'>{laughs}]>").as_bytes(), &plain("&e29;")].concat()),
    ];
    let project = project(
        "int main(void) { int x = next(); if (x == 1) x = 1; if (x == 9) x = 9; return x; }",
        &[],
    );
    let mut zip = zip::ZipWriter::new(File::create(project.path("suite.zip")).unwrap());
    for (name, bytes) in &files {
        zip.start_file(*name, SimpleFileOptions::default().compression_level(Some(1))).unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap();
    let flags = ["suite", "--test-suite", "suite.zip", "--reduction-output", "kept", "program.c"];
    let run = project.store(&flags).succeeds();
    assert_eq!(project.column("Returncode"), [1, 2, 3, 4, 1]);
    for (name, _) in &files[6..] {
        assert!(
            run.stderr.contains(&format!("warning: {name} is left out: ")),
            "{name}: {}",
            run.stderr
        );
    }
    assert!(run.stderr.contains("the suite is for '64bit'"), "{}", run.stderr);
    assert_eq!(
        project.shell("find output/kept -type f | sort"),
        "output/kept/deep/er/one-line.xml\noutput/kept/metadata.xml\noutput/kept/windows.XML\n"
    );
    project.store(&[&flags[..], &["--results-format", "csv"]].concat()).succeeds();
    assert!(project.read("output/results.csv").contains("\n3;\"comments; \"\"é\"\".xml\";"));
}
