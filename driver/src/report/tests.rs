use super::*;

const TEXT: &str = "<i a=\"b\">&\x1b";

fn report() -> Report {
    let text = || TEXT.to_owned();
    Report {
        name: text(),
        seconds: 3.0,
        accelerator: text(),
        failure: Some(Failure {
            message: text(),
            case: None,
            line: Some(1),
            line_in_step: Some(1),
            text: Some(text()),
            place: None,
        }),
        machines: vec![text()],
        network: vec![Card {
            machine: text(),
            interface: text(),
            vlan: 1,
            addresses: vec![text()],
        }],
        steps: [(TEXT, 0.0, 1.0), ("subtest", 0.0, 2.0), ("subtest", 0.5, 1.0)]
            .map(|(call, start, seconds)| Step {
                machine: text(),
                call: call.into(),
                subject: text(),
                line: None,
                start,
                seconds,
                passed: false,
            })
            .into(),
        tests: vec![Case {
            suite: Some(text()),
            case: Some(text()),
            class: Some(text()),
            name: text(),
            seconds: 1.0,
            outcome: Outcome::Failed,
            message: text(),
        }],
        files: vec![text()],
        ..Report::default()
    }
}

#[test]
fn text_stays_text() {
    let (mut report, text) = (report(), || Some(TEXT.to_owned()));
    report.resumed = text();
    report.cases = vec![CaseResult {
        flakiness: Default::default(),
        name: TEXT.into(),
        outcome: Outcome::Skipped,
        remembered: false,
        resumed: text(),
        seconds: 1.0,
        step: text(),
        failure: report.failure.clone().map(|it| Failure { case: text(), ..it }),
        runs: None,
        folder: text(),
    }];
    for page in [junit::write(&[&report]), page::write(&report, Path::new("/nonexistent"))] {
        assert!(page.contains("&#60;i a=&#34;b&#34;&#62;&#38;\u{fffd}"), "{page}");
        assert!(!page.contains("<i ") && !page.contains('\x1b'), "{page}");
    }
}

#[test]
fn our_xml_can_be_imported_and_counts_no_time_twice() {
    let cases = Case::import("", junit::write(&[&report()]).as_bytes()).unwrap();
    let seen: Vec<_> = cases.iter().map(|it| (&*it.name, it.seconds, it.outcome)).collect();
    let name = TEXT.replace('\x1b', "\u{fffd}");
    assert_eq!(seen, [("testScript", 1.0, Outcome::Failed), (&name, 1.0, Outcome::Failed)]);
}

#[test]
fn xml_is_imported_as_tools_write_it() {
    let xml = "<?xml version='1.0'?>\r\n<testsuite><testcase name='é' time='1,000.5'/>\
               <testcase time='NaN'><skipped/></testcase><testcase><error>\x1b</error></testcase></testsuite>";
    let encodings = [
        xml.into(),
        format!("\u{feff}{xml}").into_bytes(),
        xml.chars().map(|it| it as u8).collect(),
        format!("\u{feff}{xml}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    for bytes in encodings {
        let cases = Case::import("", &bytes).unwrap();
        let seen: Vec<_> = cases.iter().map(|it| (&*it.name, it.seconds, it.outcome)).collect();
        let expected = [
            ("é", 1000.5, Outcome::Passed),
            ("", 0.0, Outcome::Skipped),
            ("", 0.0, Outcome::Failed),
        ];
        assert_eq!(seen, expected);
    }
    for (bad, why) in
        [("<html/>", "<html>"), ("<!DOCTYPE a [<!ENTITY b 'c'>]><testsuite/>", "DTD"), ("", "root")]
    {
        let error = Case::import("", bad.as_bytes()).err().unwrap();
        assert!(error.contains(why), "{error}");
    }
}
