//! Follows the tutorial from its first block to its last.

use super::blocks::Block;
use super::shell::exchanges;
use crate::support::{Project, nonce};

#[test]
fn the_tutorial_goes_as_it_says() {
    let project = Project::with_packages();
    // The shared store must not remember an earlier run.
    let name = "  name = \"visits\";";
    let fresh_name = format!("{name} defaults.environment.variables.RUN = \"{}\";", nonce());
    for block in Block::all().iter().filter(|block| block.page == "tutorial.md") {
        match block.info.split_once(' ') {
            Some(("diff", file)) => {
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
                    project.follow(&exchange);
                }
            }
        }
    }
}
