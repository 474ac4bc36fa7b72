//! The generated pages are those of the product, and links lead somewhere.

use std::fs;
use std::path::Path;

use super::TOP;
use super::blocks::{page, pages, to_anchor};
use crate::support::{Project, Run};

#[test]
fn the_references_are_those_of_the_product() {
    let project = Project::with_packages();
    let evaluate =
        |file| project.store(&["eval", "--raw", "-E", &format!("import <store/{file}>")]);
    let api = Run::of(
        project.program("python3").arg("-B").arg(Path::new(TOP).join("scripts/api_reference.py")),
    );
    let references = [
        ("docs/reference/options.md", evaluate("test/reference.nix").succeeds().stdout),
        ("docs/reference/library.md", evaluate("reference.nix").succeeds().stdout),
        ("docs/reference/api.md", api.succeeds().stdout),
        ("docs/reference/flags.md", flags(&project)),
    ];
    for (path, text) in references {
        if std::env::var_os("RENEW_DOCS").is_some() {
            fs::write(Path::new(TOP).join(path), &text).unwrap();
        }
        assert!(page(path) == text, "{path} is out of date; run this test with RENEW_DOCS=1");
    }
}

#[test]
fn its_links_lead_somewhere_and_the_readme_has_every_page() {
    for name in pages() {
        let path = Path::new(TOP).join(&name);
        for link in page(&name).split("](").skip(1).filter_map(|rest| rest.split(')').next()) {
            let (file, part) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let text = fs::read_to_string(&target).unwrap_or_default();
            let has_part =
                text.lines().any(|line| line.starts_with('#') && to_anchor(line) == part);
            let is_sound =
                link.starts_with("https:") || target.exists() && (part.is_empty() || has_part);
            assert!(is_sound, "{name}: {link}");
        }
        assert!(name == "README.md" || page("README.md").contains(&name), "{name}");
    }
}

/// The text of docs/reference/flags.md.
fn flags(project: &Project) -> String {
    let help = |words: &[&str]| project.store(&[words, &["--help"]].concat()).succeeds().stdout;
    let top = help(&[]);
    let commands = top.split("\n\n").find_map(|part| part.strip_prefix("Commands:\n")).unwrap();
    let settings = &top[top.find("\nSettings:").unwrap()..];
    let names = commands.lines().filter_map(|line| line.split_whitespace().next());
    let sections = names.filter(|name| *name != "help").map(|name| {
        format!("\n## `store {name}`\n\n```text\n{}```\n", help(&[name]).replace(settings, ""))
    });
    format!(
        "# Flags\n\n[Commands](commands.md) explains these. This page is generated from `--help`. Every command \
         takes the settings.\n\n```text{settings}```\n{}",
        sections.collect::<String>()
    )
}
