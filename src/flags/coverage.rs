//! The flag `--fail-under`, which makes a command fail if its line coverage is too low.

use store_core::{Error, Result};
use store_coverage::CoverageSummary;

#[derive(clap::Args)]
pub(crate) struct CoverageThreshold {
    /// Fail if line coverage is below this percentage
    #[arg(long, value_name = "PERCENT", value_parser = parse_percentage, help_heading = None)]
    fail_under: Option<f64>,
}

impl CoverageThreshold {
    /// Fails if the flag is given and the coverage does not meet it. `summary` is `None` if no coverage
    /// was measured.
    pub(crate) fn check(&self, summary: Option<&CoverageSummary>) -> Result<()> {
        let Some(minimum) = self.fail_under else { return Ok(()) };
        let Some(summary) = summary else {
            return Err(Error::input("--fail-under needs coverage, but no coverage was measured")
                .hint("name packages with --coverage, or programs in coverage.objects"));
        };
        let lines = summary.total.lines;
        if lines.percent() < minimum {
            return Err(Error::failure(format!(
                "{} of {} lines have run, which is under {minimum}%",
                lines.hit, lines.found
            )));
        }
        if minimum > 0.0 && !summary.unmeasured.is_empty() {
            return Err(Error::failure(format!(
                "--fail-under cannot be checked, since code is missing from the total: {}",
                summary.unmeasured.join("; ")
            )));
        }
        Ok(())
    }
}

fn parse_percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number.filter(|number| (0.0..=100.0).contains(number)).ok_or("give a number from 0 to 100")
}
