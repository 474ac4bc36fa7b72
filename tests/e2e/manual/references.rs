//! Checks that the manual's four generated reference pages are up to date, that every link in the
//! manual has a target, and that the index lists every page.
//!
//! To regenerate the reference pages, run these tests with `RENEW_DOCS=1`.

use std::fs;
use std::path::Path;

use super::REPOSITORY;
use super::blocks::{page_paths, read_repository_file, to_anchor};
use crate::support::{Project, Run};

#[test]
fn the_generated_pages_are_up_to_date() {
    let project = Project::with_packages();
    let evaluate =
        |file| project.store(&["eval", "--raw", "-E", &format!("import <store/{file}>")]);
    let api_generator = Path::new(REPOSITORY).join("scripts/api_reference.py");
    let api = Run::of(project.program("python3").arg("-B").arg(api_generator));
    let generated_pages = [
        ("docs/reference/options.md", evaluate("test/reference.nix").succeeds().stdout),
        ("docs/reference/library.md", evaluate("reference.nix").succeeds().stdout),
        ("docs/reference/api.md", api.succeeds().stdout),
        ("docs/reference/flags.md", generate_flags_page(&project)),
    ];
    for (path, text) in generated_pages {
        if std::env::var_os("RENEW_DOCS").is_some() {
            fs::write(Path::new(REPOSITORY).join(path), &text).unwrap();
        }
        assert!(
            read_repository_file(path) == text,
            "{path} is out of date; run this test with RENEW_DOCS=1"
        );
    }
}

#[test]
fn every_link_has_a_target() {
    let mut pages = page_paths();
    pages.extend(["CHANGELOG.md".to_owned(), "CONTRIBUTING.md".to_owned()]);
    for page in pages {
        let markdown = read_repository_file(&page);
        // A link is `[text](target)`.
        for after_text in markdown.split("](").skip(1) {
            let target = after_text.split(')').next().unwrap();
            assert!(link_has_target(&page, target), "{page} has a broken link to {target}");
        }
    }
}

#[test]
fn the_index_lists_every_page() {
    let index = read_repository_file("docs/README.md");
    for path in page_paths() {
        if path.ends_with("README.md") {
            continue;
        }
        let link = format!("]({})", path.strip_prefix("docs/").unwrap());
        assert!(index.contains(&link), "docs/README.md has no link to {path}");
    }
}

/// Whether the file and the heading that `link` names exist. Links to websites are not checked.
fn link_has_target(page: &str, link: &str) -> bool {
    if link.starts_with("https:") {
        return true;
    }
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let page = Path::new(REPOSITORY).join(page);
    let target = if file.is_empty() { page } else { page.with_file_name(file) };
    if anchor.is_empty() {
        return target.exists();
    }
    let markdown = fs::read_to_string(&target).unwrap_or_default();
    markdown.lines().any(|line| line.starts_with('#') && to_anchor(line) == anchor)
}

/// Generates the text of `docs/reference/flags.md` from the `--help` of every command.
fn generate_flags_page(project: &Project) -> String {
    let help = |words: &[&str]| project.store(&[words, &["--help"]].concat()).succeeds().stdout;
    let top = help(&[]);
    // The commands are listed in several sections, whose headings end in "commands:".
    let command_lines = top
        .split("\n\n")
        .filter_map(|section| Some(section.split_once(" commands:\n")?.1))
        .flat_map(str::lines);
    let settings = &top[top.find("\nSettings:").unwrap()..];
    let names = command_lines.filter_map(|line| line.split_whitespace().next());
    let sections = names.filter(|name| *name != "help").map(|name| {
        format!("\n## `store {name}`\n\n```text\n{}```\n", help(&[name]).replace(settings, ""))
    });
    format!(
        "# Flags\n\nThis page lists every flag of every command, and is generated from `--help`. \
         [Commands](commands.md) says what each command is for.\n\n\
         Every command accepts these settings:\n\n```text{settings}```\n{}",
        sections.collect::<String>()
    )
}
