//! Reads the manual's pages, and finds their fenced blocks.

use std::fs;
use std::path::Path;

use super::TOP;

pub(super) struct Block {
    /// The file name of the page, without its folder.
    pub page: String,
    /// The anchor of the nearest heading above the block.
    anchor: String,
    /// The position among the blocks under that heading, from 1.
    position: usize,
    /// The words after the opening fence, such as `sh` or `diff default.nix`.
    pub info: String,
    pub text: String,
}

impl Block {
    pub(super) fn all() -> Vec<Self> {
        let name = |path: &str| path.trim_start_matches("docs/").to_owned();
        pages().iter().flat_map(|path| parse(&name(path), &page(path))).collect()
    }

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

    /// The lines that are neither blank nor comments. A test names each of them, so that a line
    /// cannot be added to the block without a check.
    #[track_caller]
    pub(super) fn lines<const N: usize>(&self) -> [&str; N] {
        let lines: Vec<_> =
            self.text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
        lines.try_into().unwrap_or_else(|lines: Vec<_>| {
            panic!("{} has {} lines, but its test runs {N}", self.id(), lines.len())
        })
    }

    /// Wraps a block of bare Nix attributes into a module.
    pub(super) fn as_module(&self) -> String {
        format!("{{ pkgs, ... }}: {{\n{}}}\n", self.text)
    }
}

/// Replaces placeholders, such as the names of outside services. Each one has to be in the text, so
/// that an edited example fails here instead of contacting the service that it names.
#[track_caller]
pub(super) fn substitute(text: &str, replacements: &[(&str, &str)]) -> String {
    let mut text = text.to_owned();
    for (placeholder, value) in replacements {
        assert!(text.contains(placeholder), "no `{placeholder}` in:\n{text}");
        text = text.replace(placeholder, value);
    }
    text
}

/// The paths of all pages, from the top of the repository.
pub(super) fn pages() -> Vec<String> {
    let docs = fs::read_dir(Path::new(TOP).join("docs")).unwrap();
    let docs = docs.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    docs.chain(["README.md".to_owned()]).collect()
}

pub(super) fn page(path: &str) -> String {
    fs::read_to_string(Path::new(TOP).join(path)).expect(path)
}

/// The fragment by which a link names a heading.
pub(super) fn to_anchor(heading: &str) -> String {
    let kept = heading.chars().filter(|it| it.is_alphanumeric() || " -_".contains(*it));
    kept.collect::<String>().trim().replace(' ', "-").to_lowercase()
}

fn parse(page: &str, markdown: &str) -> Vec<Block> {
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
        let (page, anchor, info) = (page.to_owned(), anchor.clone(), info.to_owned());
        blocks.push(Block { page, anchor, position, info, text });
    }
    blocks
}

#[test]
fn a_block_is_named_by_its_page_its_heading_and_its_position() {
    let markdown = "# Top\n```sh\n# a comment\n```\n- A list\n  ~~~\n  a\n   b\n  ~~~\n\
                    ## Your own `.deb`\n````diff a.md\n```\n````\n";
    let blocks = parse("a.md", markdown);
    let found: Vec<_> =
        blocks.iter().map(|it| [it.id(), it.info.clone(), it.text.clone()]).collect();
    let expected = [
        ["a.md#top", "sh", "# a comment\n"],
        ["a.md#top 2", "", "a\n b\n"],
        ["a.md#your-own-deb", "diff a.md", "```\n"],
    ];
    assert_eq!(found, expected);
}
