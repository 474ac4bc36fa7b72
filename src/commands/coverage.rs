//! `store coverage` merges the code coverage of several test runs into one report.

use std::path::PathBuf;

use serde_json::json;
use store_core::GcRoots;
use store_eval_host::HostServices;
use store_inspect::{CoverageReport, merge_coverage};

use crate::error::Result;
use crate::flags::coverage::CoverageThreshold;
use crate::flags::link::LinkFlags;
use crate::output::{self, coverage};
use crate::session::Session;
use crate::settings::GlobalSettings;
use crate::terminal;

#[derive(clap::Args)]
#[command(mut_arg("out_link", |link| link.default_value("result-coverage")))]
pub(crate) struct CoverageArguments {
    /// The result of a run that measured coverage, such as `result`, an lcov tracefile, or a directory with gcc's .gcda and .gcno files from one machine
    #[arg(value_name = "RESULT", required = true)]
    results: Vec<PathBuf>,
    /// The directory with the source files that tracefiles and .gcno files refer to [default: the current Git repository]
    #[arg(long, value_name = "DIR")]
    source: Option<PathBuf>,
    #[command(flatten)]
    link: LinkFlags,
    #[command(flatten)]
    threshold: CoverageThreshold,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &CoverageArguments, settings: GlobalSettings) -> Result {
    let link = arguments.link.path();
    if let Some(link) = link {
        GcRoots::check_link(link)?;
    }
    let session = Session::in_current_directory(settings)?;
    let store = session.store()?;
    let source_directory = arguments.source.as_deref().unwrap_or(session.repository());
    let CoverageReport { object, summary } =
        merge_coverage(store, &arguments.results, source_directory)?;
    coverage::print_warnings(&summary);
    if let Some(link) = link {
        GcRoots::new(store).add_link(link, &object)?;
    }
    let real_path = store.real_path(&object);
    if arguments.json {
        output::print_json(&json!({ "coverage": summary, "result": real_path }))?;
    } else {
        terminal::print(coverage::summary_lines(&summary, link.unwrap_or(&real_path)).join("\n"))?;
    }
    Ok(arguments.threshold.check(Some(&summary))?)
}
