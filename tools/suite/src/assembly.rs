//! Rewrites gcc's assembly of the program under test, so that all its coverage counters lie in one section.
//!
//! The harness (the C code that `store suite` links with the program) maps that section onto a
//! file, so the counts survive however the program ends. The counters are either gcov's, or one
//! byte for each *mark*. A mark is an instruction that the module `instrument` inserts to record
//! that a place was reached. The section has this layout:
//!
//! | Symbol | Contents |
//! |---|---|
//! | `__store_shared` | A header, whose first byte says why the harness ended the program |
//! | `__store_counters` | gcov's counters for each function, or one byte for each mark |
//! | `__store_shared_end` | The end of the section, at a page boundary |

use std::collections::BTreeSet;

use crate::CoverageGoal;
use crate::harness::LIBC_FUNCTIONS;
use crate::instrument::COUNTERS_SYMBOL;

/// The size of the header that precedes the counters.
pub(super) const HEADER_SIZE: usize = 8;
pub(super) const PAGE_SIZE: usize = 4096;
/// gcc names the array of a function's counters with this prefix and the function's name.
const GCOV_COUNTERS_PREFIX: &str = "__gcov0.";

pub(super) struct RewrittenAssembly {
    pub text: String,
    /// For gcov, this has a line "FUNCTION COUNT" for each array of counters, in the section's order.
    /// Otherwise it has a line with the number of each mark that the compiler has kept.
    pub counter_map: String,
}

pub(super) fn gather_counters(assembly: &str, goal: &CoverageGoal) -> RewrittenAssembly {
    let mut text = String::new();
    let mut gcov_arrays = String::new();
    let mut counter_map = String::new();
    let mut marks = BTreeSet::new();
    if goal.is_call() {
        // The goal is a call of one function, which mark 0 records. The mark needs its byte even if
        // this assembly lacks it, as when the harness defines the function or the compiler has
        // dropped the function.
        marks.insert(0);
    }

    let mark_prefix = format!("movb $1, {COUNTERS_SYMBOL}+");
    for line in assembly.lines() {
        if let Some(number) = line.trim().strip_prefix(&mark_prefix)
            && let Ok(number) = number.parse::<usize>()
        {
            marks.insert(number);
        }
        let (operation, operands) = line.trim().split_once(char::is_whitespace).unwrap_or_default();
        let operands = operands.trim();
        let gcov_operands: Vec<_> = match operands.strip_prefix(GCOV_COUNTERS_PREFIX) {
            Some(rest) => rest.split(',').collect(),
            None => Vec::new(),
        };
        match (operation, gcov_operands.as_slice()) {
            // These two directives declare an array of counters, which moves to our section instead.
            (".local", [_function]) => continue,
            (".comm", [function, size, ..]) => {
                gcov_arrays += &format!("{GCOV_COUNTERS_PREFIX}{function}:\n.zero {size}\n");
                counter_map += &format!("{function} {}\n", size.parse::<usize>().unwrap_or(0) / 8);
                continue;
            }
            // If the program defines a libc function that the harness calls, keep that definition local.
            (".globl", _) if LIBC_FUNCTIONS.contains(&operands) => continue,
            // The program is not linked with libgcov, so references to it have to go.
            (".long" | ".quad", _) if operands == "__gcov_merge_add" => {
                text += &format!("{operation} 0");
            }
            // gcc calls wrappers such as `__gcov_fork`. Shared counters need none, so call the real function.
            ("call", _) => text += &line.replacen("__gcov_", "", 1),
            _ => text += line,
        }
        text.push('\n');
    }

    for mark in &marks {
        counter_map += &format!("{mark}\n");
    }
    let mark_bytes = marks.last().map_or(0, |last| last + 1);
    text += &format!(
        ".section store_counters,\"aw\",@nobits\n\
         .globl __store_shared, __store_shared_end, {COUNTERS_SYMBOL}\n\
         .balign {PAGE_SIZE}\n\
         __store_shared:\n\
         .zero {HEADER_SIZE}\n\
         {COUNTERS_SYMBOL}:\n\
         {gcov_arrays}.fill {mark_bytes}\n\
         .balign {PAGE_SIZE}\n\
         __store_shared_end:\n"
    );
    RewrittenAssembly { text, counter_map }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gcov_counters_move_to_the_shared_section() {
        let assembly = "\t.local\t__gcov0.main\n\t.comm\t__gcov0.main,16,16\n\tcall\t__gcov_fork\n\
                        \t.quad\t__gcov_merge_add\n\t.globl\tmalloc\n";
        let rewritten = gather_counters(assembly, &CoverageGoal::Statements);
        assert_eq!(rewritten.counter_map, "main 2\n");
        assert!(
            rewritten.text.starts_with("\tcall\tfork\n.quad 0\n.section"),
            "{}",
            rewritten.text
        );
        assert!(rewritten.text.contains("__store_counters:\n__gcov0.main:\n.zero 16\n"));
    }

    #[test]
    fn only_the_marks_that_the_compiler_kept_are_listed() {
        let assembly = "\tmovb $1, __store_counters+3\n\tmovb $1, __store_counters+1\n";
        let rewritten = gather_counters(assembly, &CoverageGoal::Branches);
        assert_eq!(rewritten.counter_map, "1\n3\n");
        assert!(rewritten.text.contains(".fill 4\n"));
    }
}
