//! `store coverage`

use std::path::{Path, PathBuf};

use serde_json::json;
use store_core::{Error, Store};
use store_coverage::{Bundle, FOLDER, Outside, Share, Test};

use crate::coverage::{self, Threshold};
use crate::failure::Result;
use crate::link::LinkFlags;
use crate::session::Session;
use crate::settings::Settings;
use crate::ui;

/// The one step of folders of counter files.
const STEP: &str = "files";

#[derive(clap::Args)]
#[command(mut_arg("out_link", |link| link.default_value("result-coverage")))]
pub(crate) struct Arguments {
    /// Results that have coverage, or folders of gcc's .gcda and .gcno files, each for one machine
    #[arg(value_name = "RESULT", required = true)]
    results: Vec<PathBuf>,
    /// Where the sources of those .gcno files are [default: the repository]
    #[arg(long, value_name = "DIR")]
    source: Option<PathBuf>,
    #[command(flatten)]
    link: LinkFlags,
    #[command(flatten)]
    threshold: Threshold,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let Arguments { results, source, link, threshold, json } = arguments;
    link.path().map(Store::check_link).transpose()?;
    let session = Session::here(settings)?;
    let store = session.store()?;
    let (summary, result) = coverage::report(store, |bundle| {
        let mut folders = Vec::new();
        for result in results {
            match [result.join(FOLDER), result.clone()].iter().find(|it| Bundle::is_at(it)) {
                Some(report) => bundle.add_report(report, None)?,
                None => folders.push(&**result),
            }
        }
        add_folders(bundle, store, &folders, source.as_deref().unwrap_or(session.repository()))
    })?;
    link.path().map(|link| store.link(link, &result)).transpose()?;
    let real = store.real_path(&result);
    ui::print(match json {
        true => json!({ "coverage": summary, "result": real }).to_string(),
        false => coverage::lines(&summary, link.path().unwrap_or(&real)).join("\n"),
    })?;
    threshold.check(Some(&summary))
}

fn add_folders(bundle: &mut Bundle, store: &Store, folders: &[&Path], sources: &Path) -> Result {
    if folders.is_empty() {
        return Ok(());
    }
    let (scratch, mut machines) = (store.scratch()?, Vec::new());
    for folder in folders {
        let shown = folder.display();
        let mut share = Share::of_folder(folder, |name| name.ends_with(".gcda"))
            .map_err(|error| error.with_category(store_core::ErrorCategory::Input))?;
        if share.files.is_empty() {
            let error = Error::input(format!("{shown} has neither coverage nor .gcda files"));
            return Err(error.hint("run the test with --coverage").into());
        }
        share.files.iter_mut().for_each(|it| it.name = folder.join(&it.name).display().to_string());
        let name = folder.file_name().unwrap_or("here".as_ref()).to_string_lossy();
        let name = name.trim_start_matches('.');
        let is_taken = machines.iter().any(|it| it == name);
        let name = if is_taken { format!("{name}-{}", machines.len() + 1) } else { name.into() };
        share.write(scratch.path(), STEP, &name)?;
        machines.push(name);
    }
    let test = Test { name: STEP.into(), machines, cases: vec![], steps: vec![STEP.into()] };
    bundle.add_test(&test, &[scratch.path().into()])?;
    Ok(bundle.add_outside(&[Outside {
        name: STEP.into(),
        paths: folders.iter().map(PathBuf::from).collect(),
        sources: sources.into(),
        prefix: ".".into(),
    }])?)
}
