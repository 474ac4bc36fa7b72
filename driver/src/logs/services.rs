//! Keeps copies of the log files that a machine's services write under `/var/log`, and adds their lines to
//! the merged log of all machines.

use std::collections::HashMap;

use super::merged::{MergedLog, take_lines};
use super::{BranchLog, LogFile};

/// Further files of one machine are left out.
const MAX_FILES: usize = 64;
const MAX_NAME_CHARACTERS: usize = 100;

/// The log files of one machine, by their names in the test's result.
#[derive(Default)]
pub(super) struct ServiceLogs(HashMap<String, ServiceLog>);

struct ServiceLog {
    file: LogFile,
    unfinished_line: Vec<u8>,
}

impl ServiceLogs {
    /// Appends to the copy of a file of `machine`. `path` is relative to `/var/log`, and is not trusted.
    pub(super) fn append(
        &mut self,
        branch_log: &BranchLog,
        merged_log: &MergedLog,
        machine: &str,
        path: &str,
        bytes: &[u8],
    ) {
        let name = file_name(path);
        if !self.0.contains_key(&name)
            && self.0.len() < MAX_FILES
            && let Ok(file) =
                branch_log.open_file(format!("machines/{machine}/services/{name}.log"))
        {
            self.0.insert(name.clone(), ServiceLog { file, unfinished_line: Vec::new() });
        }
        let Some(log) = self.0.get_mut(&name) else { return };
        log.file.append(bytes);
        for line in take_lines(&mut log.unfinished_line, bytes) {
            merged_log.add(machine, &format!("{name}: {line}"));
        }
    }
}

/// Turns a path such as "nginx/error.log" into a safe name such as "nginx-error".
fn file_name(path: &str) -> String {
    let characters = path.trim_end_matches(".log").chars().take(MAX_NAME_CHARACTERS);
    characters
        .map(|character| if character.is_ascii_alphanumeric() { character } else { '-' })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_cannot_choose_a_path_on_the_host() {
        assert_eq!(file_name("nginx/error.log"), "nginx-error");
        assert_eq!(file_name("../../a"), "------a");
    }
}
