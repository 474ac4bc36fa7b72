//! `results.json` and `results.csv`: TestCov's columns, and one more that says how each test has ended.

use std::fs::File;
use std::io::{self, BufWriter, Write};

use serde_json::{Value, json};
use store_core::{Context, Result};

use crate::cases::Suite;
use crate::{Options, Results, Row};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Json,
    Csv,
}

impl Format {
    pub(super) fn file(self) -> &'static str {
        ["results.json", "results.csv"][self as usize]
    }
}

/// `chosen` is sorted.
pub(super) fn write(
    results: &Results,
    suite: &Suite,
    chosen: &[usize],
    options: &Options,
) -> Result<()> {
    let columns = |row: &Row| {
        let (execution, is_individual) = (row.execution, options.is_individual);
        let has_failed = execution.end.is_limit() || options.fails_on_signal && execution.code < 0;
        let all = [
            ("id", Some(json!(row.case + 1))),
            ("Test", is_individual.then(|| json!(suite.name(row.case)))),
            (
                "Coverage (individual)",
                is_individual.then(|| json!(results.percent(row.reached.count()))),
            ),
            ("Coverage (accumulated)", Some(json!(results.percent(row.accumulated)))),
            (
                "Part of reduced suite",
                (is_individual && !chosen.is_empty())
                    .then(|| json!(chosen.binary_search(&row.case).is_ok())),
            ),
            ("Execution success", Some(json!(!has_failed))),
            ("Returncode", Some(json!(execution.code))),
            ("CPU-Time (s)", Some(json!(execution.cpu))),
            ("Wall-Time (s)", Some(json!(execution.wall))),
            ("Memory used (byte)", Some(json!(execution.memory))),
            ("Termination", Some(json!(execution.end.describe()))),
        ];
        Vec::from_iter(all.into_iter().filter_map(|(name, value)| Some((name, value?))))
    };
    let (path, rows) =
        (options.output.join(options.format.file()), results.rows.iter().map(columns));
    let mut file = BufWriter::new(File::create(&path).path_context("create", &path)?);
    let written = match options.format {
        Format::Json => json(&mut file, rows),
        Format::Csv => csv(&mut file, rows),
    };
    written.and_then(|()| file.flush()).path_context("write", &path)
}

fn json(
    file: &mut impl Write,
    rows: impl Iterator<Item = Vec<(&'static str, Value)>>,
) -> io::Result<()> {
    write!(file, "[")?;
    for (number, row) in rows.enumerate() {
        let fields =
            Vec::from_iter(row.iter().map(|(name, value)| format!("    \"{name}\": {value}")));
        write!(file, "{}\n  {{\n{}\n  }}", if number > 0 { "," } else { "" }, fields.join(",\n"))?;
    }
    writeln!(file, "\n]")
}

/// As Python's `csv` writes it, with semicolons.
fn csv(
    file: &mut impl Write,
    rows: impl Iterator<Item = Vec<(&'static str, Value)>>,
) -> io::Result<()> {
    let field = |value: &Value| match value {
        Value::Bool(is) => if *is { "True" } else { "False" }.into(),
        Value::String(text) if text.contains([';', '"', '\r', '\n']) => {
            format!("\"{}\"", text.replace('"', "\"\""))
        }
        Value::String(text) => text.clone(),
        number => number.to_string(),
    };
    for (number, row) in rows.enumerate() {
        if number == 0 {
            write!(file, "{}\r\n", Vec::from_iter(row.iter().map(|it| it.0)).join(";"))?;
        }
        write!(file, "{}\r\n", Vec::from_iter(row.iter().map(|it| field(&it.1))).join(";"))?;
    }
    Ok(())
}
