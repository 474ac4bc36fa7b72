//! The result of several tests that were run together.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde::Serialize;
use store_core::{Context, Result, Source, Store, StorePath, files};
use store_coverage::{Bundle, FOLDER};
use store_markup::{document, escape, href, verdict};

use super::{JSON, JUNIT, PAGE, Report, junit};
use crate::logs::brief;

#[derive(Default, Serialize)]
pub struct Summary {
    pub passed: bool,
    pub tests: Vec<Member>,
    /// Of them all together, once it is stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coverage: Option<store_coverage::Summary>,
}

#[derive(Serialize)]
pub struct Member {
    /// Where its own result is, within the whole.
    pub folder: String,
    pub remembered: bool,
    #[serde(flatten)]
    pub report: Report,
    /// `None` if it could not be run.
    #[serde(skip)]
    pub result: Option<StorePath>,
}

impl Summary {
    /// Its folder is called `name`, or nearly so.
    pub fn add(
        &mut self,
        name: &str,
        mut report: Report,
        result: Option<StorePath>,
        remembered: bool,
    ) {
        report.cases.iter_mut().for_each(|case| case.remembered |= remembered);
        let is_plain = |it: char| it.is_alphanumeric() || "-_+.".contains(it);
        let name: String = name
            .trim_matches('.')
            .chars()
            .take(60)
            .map(|it| if is_plain(it) { it } else { '-' })
            .collect();
        self.tests.push(Member { folder: self.free_folder(&name), remembered, report, result });
        self.passed = self.tests.iter().all(|test| test.report.passed);
    }

    fn free_folder(&self, name: &str) -> String {
        let mut candidates =
            (1..).map(|count| if count == 1 { name.into() } else { format!("{name}-{count}") });
        let is_taken = |name: &str| {
            ["", JSON, JUNIT, PAGE].contains(&name)
                || self.tests.iter().any(|test| test.folder == name)
        };
        candidates.find(|name: &String| !is_taken(name)).expect("there are numbers enough")
    }

    /// Makes the object that leads to each result, and has a page, XML and JSON for them all.
    pub fn store(&mut self, store: &Store) -> Result<StorePath> {
        if self.tests.iter().any(|test| test.report.coverage.is_some()) {
            let free = self.free_folder(FOLDER);
            self.tests
                .iter_mut()
                .filter(|it| it.folder == FOLDER)
                .for_each(|it| it.folder.clone_from(&free));
        }
        // Their own names may all be the same.
        self.tests.iter_mut().for_each(|test| test.report.name.clone_from(&test.folder));
        let scratch = store.scratch()?;
        let top = scratch.join("tests");
        files::create_folder(&top)?;
        self.coverage = self.merge_coverage(store, &top)?;
        let reports: Vec<_> = self.tests.iter().map(|test| &test.report).collect();
        let json = serde_json::to_string_pretty(self).expect("a summary is plain data") + "\n";
        for (name, text) in [(JSON, json), (JUNIT, junit::write(&reports)), (PAGE, self.page())] {
            fs::write(top.join(name), text).path_context("write", &top)?;
        }
        let results =
            self.tests.iter().filter_map(|test| Some((&test.folder, test.result.as_ref()?)));
        for (folder, result) in results.clone() {
            // This leads there in the store on the host, and in `/nix/store` too.
            symlink(Path::new("..").join(result.to_basename()), top.join(folder))
                .path_context("write", &top)?;
        }
        let references = results.map(|(_, result)| result.clone()).collect();
        store.move_source_with("vm-tests", Source::read(&top, None)?, references)
    }

    fn merge_coverage(&self, store: &Store, top: &Path) -> Result<Option<store_coverage::Summary>> {
        let measured = self.tests.iter().filter(|test| test.report.coverage.is_some());
        let measured =
            Vec::from_iter(measured.filter_map(|it| Some((&it.folder, it.result.as_ref()?))));
        if measured.is_empty() {
            return Ok(None);
        }
        let mut bundle = Bundle::create(&top.join(FOLDER))?;
        for (name, result) in measured {
            bundle.add_report(&store.real_path(result).join(FOLDER), Some(name))?;
        }
        bundle.report().map(Some)
    }

    fn page(&self) -> String {
        let rows = self.tests.iter().map(|Member { folder, remembered, report, result }| {
            let name = escape(folder);
            let verdict = if report.flakiness.is_flaky() { "flaky" } else { verdict(report.passed) };
            let link = href(&format!("{folder}/{PAGE}"));
            let name = if result.is_some() { format!("<a href=\"{link}\">{name}</a>") } else { name };
            let why = report.failure.as_ref().map(|it| brief(&it.message).to_string());
            let why = escape(&why.or(report.flakiness.message()).unwrap_or_default());
            let time = if *remembered { "remembered".into() } else { format!("{:.1} s", report.seconds) };
            format!("<tr><td class=\"{verdict}\">{verdict}<td>{name}<td><code>{why}</code><td class=\"number\">{time}</tr>\n")
        });
        let passes = self.tests.iter().filter(|test| test.report.passed).count();
        let (title, verdict) =
            (format!("{passes} of {} tests passed", self.tests.len()), verdict(self.passed));
        let rows: String = rows.collect();
        let coverage: String = self.coverage.iter().map(super::page::coverage).collect();
        document(
            &title,
            &format!(
                "<h1 class=\"{verdict}\">{title}</h1>\n<p>\n<table>\n{rows}</table>\n{coverage}"
            ),
        )
    }
}
