//! Writes `results.json` or `results.csv`, the table with one row for each test of a suite.
//!
//! The columns and their order are those of TestCov, the tool that `store suite` replaces, followed
//! by our own column `Termination`.

use std::fs::File;
use std::io::{self, BufWriter, Write};

use serde_json::{Value, json};
use store_core::{Context, Result};

use crate::test_suite::TestSuite;
use crate::{SuiteOptions, SuiteResults, TableFormat};

/// The name and the value of each column.
type TableRow = Vec<(&'static str, Value)>;

/// Writes the table. `kept_tests` has the sorted indices of the tests in the reduced suite, a subset of
/// the tests with the same coverage.
pub(super) fn write(
    results: &SuiteResults,
    suite: &TestSuite,
    kept_tests: &[usize],
    options: &SuiteOptions,
) -> Result<()> {
    let rows = results.tests.iter().enumerate().map(|(index, test)| {
        let execution = test.execution;
        let has_failed = execution.termination.is_limit()
            || options.fails_on_signal && execution.return_code < 0;
        let mut row = vec![("id", json!(index + 1))];
        if options.reports_individual_coverage {
            row.push(("Test", json!(suite.name(index))));
            row.push(("Coverage (individual)", json!(results.percent(test.reached.count()))));
        }
        row.push(("Coverage (accumulated)", json!(results.percent(test.accumulated))));
        if options.reports_individual_coverage && !kept_tests.is_empty() {
            row.push(("Part of reduced suite", json!(kept_tests.binary_search(&index).is_ok())));
        }
        row.extend([
            ("Execution success", json!(!has_failed)),
            ("Returncode", json!(execution.return_code)),
            ("CPU-Time (s)", json!(execution.cpu_seconds)),
            ("Wall-Time (s)", json!(execution.wall_seconds)),
            ("Memory used (byte)", json!(execution.peak_memory)),
            ("Termination", json!(execution.termination.describe())),
        ]);
        row
    });

    let path = options.output.join(options.format.file_name());
    let mut file = BufWriter::new(File::create(&path).path_context("create", &path)?);
    let written = match options.format {
        TableFormat::Json => write_json(&mut file, rows),
        TableFormat::Csv => write_csv(&mut file, rows),
    };
    written.path_context("write", &path)?;
    file.flush().path_context("write", &path)
}

/// Writes an array of objects, one row at a time, and keeps the order of the columns.
fn write_json(file: &mut impl Write, rows: impl Iterator<Item = TableRow>) -> io::Result<()> {
    write!(file, "[")?;
    for (index, row) in rows.enumerate() {
        if index > 0 {
            write!(file, ",")?;
        }
        let fields: Vec<_> =
            row.iter().map(|(name, value)| format!("    \"{name}\": {value}")).collect();
        write!(file, "\n  {{\n{}\n  }}", fields.join(",\n"))?;
    }
    writeln!(file, "\n]")
}

/// Writes the table as TestCov does with Python's module `csv`, with semicolons between the fields.
fn write_csv(file: &mut impl Write, rows: impl Iterator<Item = TableRow>) -> io::Result<()> {
    for (index, row) in rows.enumerate() {
        if index == 0 {
            let names: Vec<_> = row.iter().map(|(name, _)| *name).collect();
            write!(file, "{}\r\n", names.join(";"))?;
        }
        let fields: Vec<_> = row.iter().map(|(_, value)| csv_field(value)).collect();
        write!(file, "{}\r\n", fields.join(";"))?;
    }
    Ok(())
}

fn csv_field(value: &Value) -> String {
    match value {
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::String(text) if text.contains([';', '"', '\r', '\n']) => {
            format!("\"{}\"", text.replace('"', "\"\""))
        }
        Value::String(text) => text.clone(),
        number => number.to_string(),
    }
}
