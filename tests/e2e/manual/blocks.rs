//! Reads the Markdown pages of the manual and finds their fenced code blocks, so that a test can
//! run exactly the text that a reader would copy.

use std::fs;
use std::path::Path;

use super::REPOSITORY;

/// A fenced code block of the manual.
pub(super) struct Block {
    /// The file name of the page, without its directory.
    pub page: String,
    /// The anchor of the nearest heading above the block.
    anchor: String,
    /// The position among the blocks under that heading, counted from 1.
    position: usize,
    /// The words after the opening fence, such as `sh` or `diff default.nix`.
    pub info: String,
    /// The lines between the fences.
    pub text: String,
}

impl Block {
    /// Every block of the manual. The blocks of one page are in the page's order.
    pub(super) fn all() -> Vec<Self> {
        let mut blocks = Vec::new();
        for path in page_paths() {
            let file_name = path.rsplit('/').next().unwrap();
            blocks.extend(parse_blocks(file_name, &read_repository_file(&path)));
        }
        blocks
    }

    /// The block with this [ID](Self::id). Panics if the manual has no such block.
    pub(super) fn find(id: &str) -> Self {
        let found = Self::all().into_iter().find(|block| block.id() == id);
        found.unwrap_or_else(|| panic!("the manual has no block {id}"))
    }

    /// `PAGE#HEADING` for the first block under a heading, and `PAGE#HEADING 2` for the second.
    pub(super) fn id(&self) -> String {
        match self.position {
            1 => format!("{}#{}", self.page, self.anchor),
            position => format!("{}#{} {position}", self.page, self.anchor),
        }
    }

    /// The lines that are neither blank nor comments. Panics unless there are exactly `N`, so that
    /// nobody can add a line to the block without also testing it.
    #[track_caller]
    pub(super) fn lines<const N: usize>(&self) -> [&str; N] {
        let lines: Vec<_> =
            self.text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
        lines.try_into().unwrap_or_else(|lines: Vec<_>| {
            panic!("{} has {} lines, but its test runs {N}", self.id(), lines.len())
        })
    }

    /// Wraps a block of bare Nix attributes into a module that a system test can import.
    pub(super) fn as_module(&self) -> String {
        format!("{{ pkgs, ... }}: {{\n{}}}\n", self.text)
    }
}

/// Replaces placeholders in an example, such as the names of outside services. Panics if a
/// placeholder is absent, so that an edited example fails here instead of contacting a real
/// service.
#[track_caller]
pub(super) fn substitute(text: &str, replacements: &[(&str, &str)]) -> String {
    let mut text = text.to_owned();
    for (placeholder, value) in replacements {
        assert!(text.contains(placeholder), "no `{placeholder}` in:\n{text}");
        text = text.replace(placeholder, value);
    }
    text
}

/// The paths of the README and of every page under `docs/`, relative to the top of the repository.
pub(super) fn page_paths() -> Vec<String> {
    let mut pages = vec!["README.md".to_owned()];
    let mut unvisited_directories = vec!["docs".to_owned()];
    while let Some(directory) = unvisited_directories.pop() {
        for entry in fs::read_dir(Path::new(REPOSITORY).join(&directory)).unwrap() {
            let entry = entry.unwrap();
            let path = format!("{directory}/{}", entry.file_name().display());
            if entry.file_type().unwrap().is_dir() {
                unvisited_directories.push(path);
            } else if path.ends_with(".md") {
                pages.push(path);
            }
        }
    }
    pages
}

/// Reads a text file whose path is relative to the top of the repository.
pub(super) fn read_repository_file(path: &str) -> String {
    fs::read_to_string(Path::new(REPOSITORY).join(path)).expect(path)
}

/// Converts a Markdown heading to the URL fragment that links to it, as GitHub does.
pub(super) fn to_anchor(heading: &str) -> String {
    let is_kept = |character: &char| character.is_alphanumeric() || " -_".contains(*character);
    let kept: String = heading.chars().filter(is_kept).collect();
    kept.trim().replace(' ', "-").to_lowercase()
}

fn parse_blocks(page: &str, markdown: &str) -> Vec<Block> {
    let mut blocks: Vec<Block> = Vec::new();
    let mut anchor = String::new();
    let mut lines = markdown.lines();
    while let Some(line) = lines.next() {
        if line.starts_with('#') {
            anchor = to_anchor(line);
        }
        // A block within a list is indented.
        let opening = line.trim_start();
        if !opening.starts_with("```") && !opening.starts_with("~~~") {
            continue;
        }
        let info = opening.trim_start_matches(['`', '~']);
        let fence = opening.strip_suffix(info).unwrap();
        let indent = line.strip_suffix(opening).unwrap();
        let text = lines
            .by_ref()
            .take_while(|line| line.trim() != fence)
            .map(|line| format!("{}\n", line.strip_prefix(indent).unwrap_or(line)))
            .collect();
        let position = blocks.iter().filter(|block| block.anchor == anchor).count() + 1;
        blocks.push(Block {
            page: page.to_owned(),
            anchor: anchor.clone(),
            position,
            info: info.to_owned(),
            text,
        });
    }
    blocks
}

#[test]
fn a_block_is_named_by_its_page_its_heading_and_its_position() {
    let markdown = "# Top\n```sh\n# a comment\n```\n- A list\n  ~~~\n  a\n   b\n  ~~~\n\
                    ## Your own `.deb`\n````diff a.md\n```\n````\n";
    let blocks = parse_blocks("a.md", markdown);
    let found: Vec<_> =
        blocks.iter().map(|block| [block.id(), block.info.clone(), block.text.clone()]).collect();
    let expected = [
        ["a.md#top", "sh", "# a comment\n"],
        ["a.md#top 2", "", "a\n b\n"],
        ["a.md#your-own-deb", "diff a.md", "```\n"],
    ];
    assert_eq!(found, expected);
}
