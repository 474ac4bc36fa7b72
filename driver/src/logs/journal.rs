//! The recent entries of a machine's systemd journal, which are kept to be quoted when a test
//! fails.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use store_builder::log_tail;

/// Bounds both the number of entries and the number of failed units that are kept.
const MAX_ENTRIES: usize = 4096;
/// Longer lines and names of units are cut off.
const MAX_CHARACTERS: usize = 1000;
/// How many entries an error message quotes.
const QUOTED_ENTRIES: usize = 12;

/// The last entries of one machine's journal, and the units that have failed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct RecentJournal {
    entries: VecDeque<JournalLine>,
    /// The units whose main process last ended with an error, each with that exit status.
    pub failed_units: BTreeMap<String, i32>,
}

#[derive(Clone, Serialize, Deserialize)]
struct JournalLine {
    unit: String,
    /// Ends with a newline.
    text: String,
}

impl RecentJournal {
    /// Adds an entry, and drops the oldest one if there are too many.
    pub(super) fn add(&mut self, unit: &str, line: &str) {
        if self.entries.len() == MAX_ENTRIES {
            self.entries.pop_front();
        }
        let text = truncate(line).trim_end().to_owned() + "\n";
        self.entries.push_back(JournalLine { unit: truncate(unit), text });
    }

    /// Records the exit status of a unit's main process.
    pub(super) fn record_exit(&mut self, unit: &str, status: i32) {
        if status == 0 {
            self.failed_units.remove(&truncate(unit));
        } else if self.failed_units.len() < MAX_ENTRIES {
            self.failed_units.insert(truncate(unit), status);
        }
    }

    /// Quotes the last entries of the units whose names occur as words in `subject`, which is the
    /// argument of a script's call, such as a command. If no such unit has an entry, this quotes
    /// the last entries of all units.
    ///
    /// `quoted_units` are the units whose entries the error message shows elsewhere. If the quote
    /// would end with an entry of one of those units, the result is empty.
    pub(super) fn quote_related(&self, subject: &str, quoted_units: &[&str]) -> String {
        let is_name_character =
            |character: char| character.is_alphanumeric() || "-_@".contains(character);
        let words: Vec<_> = subject
            .split(|character| !is_name_character(character))
            .filter(|word| !word.is_empty())
            .collect();
        let is_named =
            |unit: &str| unit.rsplit_once('.').is_some_and(|(name, _)| words.contains(&name));
        let names_a_unit = self.entries.iter().any(|entry| is_named(&entry.unit));
        let is_related = |unit: &str| !names_a_unit || is_named(unit);
        let last_entry = self.entries.iter().rfind(|entry| is_related(&entry.unit));
        if last_entry.is_some_and(|entry| quoted_units.contains(&entry.unit.as_str())) {
            return String::new();
        }
        self.quote(is_related)
    }

    /// Quotes the last entries of the units that `is_wanted` selects, each on a new, indented line.
    pub(super) fn quote(&self, is_wanted: impl Fn(&str) -> bool) -> String {
        let newest_first = self.entries.iter().rev().filter(|entry| is_wanted(&entry.unit));
        let mut lines: Vec<_> =
            newest_first.take(QUOTED_ENTRIES).map(|entry| &*entry.text).collect();
        lines.reverse();
        log_tail(lines.concat().as_bytes())
    }
}

fn truncate(text: &str) -> String {
    text.chars().take(MAX_CHARACTERS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_units_that_a_command_names_are_preferred() {
        let mut journal = RecentJournal::default();
        journal.add("nginx.service", "from nginx\n");
        journal.add("cron.service", "from cron\n");
        assert_eq!(journal.quote_related("systemctl restart nginx", &[]), "\n  | from nginx");
        assert_eq!(journal.quote_related("true", &[]), "\n  | from nginx\n  | from cron");
    }

    #[test]
    fn a_quote_that_would_end_in_an_already_quoted_unit_is_left_out() {
        let mut journal = RecentJournal::default();
        journal.add("nginx.service", "from nginx\n");
        journal.add("cron.service", "from cron\n");
        assert_eq!(journal.quote_related("true", &["cron.service"]), "");
        assert_eq!(journal.quote_related("nginx", &["cron.service"]), "\n  | from nginx");
    }
}
