//! Follows `docs/getting-started/tutorial.md` from its first code block to its last.
//!
//! The words after a block's opening fence say what to do with it: `diff FILE` is applied to that
//! file, `LANGUAGE FILE` is written to that file, and the commands of a `console` block are run.

use super::blocks::Block;
use super::shell::exchanges;
use crate::support::{Project, nonce};

#[test]
fn the_tutorial_works_as_written() {
    let project = Project::with_packages();
    // All tests share one store. A unique variable keeps an earlier run from being a cache hit.
    let name = "  name = \"visits\";";
    let fresh_name = format!("{name} defaults.environment.variables.RUN = \"{}\";", nonce());
    for block in Block::all().iter().filter(|block| block.page == "tutorial.md") {
        match block.info.split_once(' ') {
            Some(("diff", file)) => {
                // The text before the change lacks the `+` lines, and the text after it the `-`
                // lines.
                let without = |sign| {
                    let lines = block.text.lines().filter(|line| !line.starts_with(sign));
                    lines.map(|line| format!("{}\n", &line[1..])).collect::<String>()
                };
                project.edit(file, &without('+'), &without('-'));
            }
            Some((_, file)) => {
                project.write(file, block.text.replace(name, &fresh_name));
            }
            None => {
                for exchange in exchanges(&block.text) {
                    if let Some(flags) = exchange.command.strip_prefix("store vm") {
                        // Of the tutorial's flags, only `--coverage NAME` changes the packages.
                        project.fetch_with(&Vec::from_iter(flags.split_whitespace().take(2)));
                    }
                    project.run_and_compare(&exchange);
                }
            }
        }
    }
}
