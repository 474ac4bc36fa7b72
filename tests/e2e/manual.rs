//! The manual's examples work, its references are those of the product, and its links lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::{Project, Run, STORE};

const TOP: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_tutorial_goes_as_it_says() {
    let project = Project::with_packages();
    // The shared store must not remember an earlier run.
    let fresh = format!(
        "  name = \"visits\"; defaults.environment.variables.RUN = \"{}\";",
        crate::support::nonce()
    );
    for (words, text) in blocks(&page("docs/tutorial.md")) {
        match words.split_once(' ') {
            Some(("diff", file)) => {
                let side = |other| {
                    let lines = text.lines().filter(|line| !line.starts_with(other));
                    lines.map(|line| format!("{}\n", &line[1..])).collect::<String>()
                };
                project.edit(file, &side('+'), &side('-'));
            }
            Some((_, file)) => {
                project.write(file, text.replace("  name = \"visits\";", &fresh));
            }
            None => format!("\n{text}")
                .split("\n$ ")
                .skip(1)
                .for_each(|exchange| follow(&project, exchange)),
        }
    }
}

#[test]
fn every_whole_spec_in_it_is_valid_and_every_other_expression_parses() {
    let project = Project::with_packages();
    let mut specs = 0;
    for (path, text) in pages() {
        for (_, code) in blocks(&text).filter(|(words, _)| *words == "nix") {
            let is_whole = code.contains("testScript") && !code.contains("./");
            let is_set = !code.lines().any(|line| line.starts_with(['{', 'l', 'p', 'f']));
            let code = if is_set { format!("{{\n{code}}}") } else { code.to_owned() };
            let expression = match is_whole {
                true => format!("(pkgs.runTest ({code})).drvPath != null"),
                false => format!("builtins.isFunction (_: with {{ }}; {code})"),
            };
            let run = project.store(&["eval", "--read-only", "-E", &expression]);
            assert_eq!(run.stdout, "true\n", "{}:\n{code}\n{}", path.display(), run.stderr);
            specs += usize::from(is_whole);
        }
    }
    assert!(specs >= 4, "{specs}");
}

#[test]
#[ignore = "it boots several machines with systemd; run it with --ignored"]
fn every_whole_spec_in_it_passes() {
    for (_, text) in pages() {
        let all = blocks(&text).filter(|(words, _)| *words == "nix").map(|(_, code)| code);
        for spec in all.filter(|code| code.contains("testScript") && !code.contains("./")) {
            Project::with_spec(spec).store(&["vm", "--rerun"]).succeeds();
        }
    }
}

#[test]
fn a_store_that_tar_has_carried_still_remembers() {
    let mut project = Project::with_own_base();
    let build = ["build", r#"pkgs.runCommand "carried" { } "echo made >$out""#];
    assert_eq!(project.store(&build).succeeds().work(), ["building carried"]);
    project.shell("mkdir ../new; tar --posix -cC ../root . | tar -xC ../new");
    project.root = project.folder.with_file_name("new");
    assert_eq!(project.store(&build).succeeds().work(), [""; 0]);
    project.store(&["verify", "result"]).succeeds();
}

#[test]
fn the_references_are_those_of_the_product() {
    let project = Project::with_packages();
    let evaluate =
        |file| project.store(&["eval", "--raw", "-E", &format!("import <store/{file}>")]);
    let api = Run::of(
        project.program("python3").arg("-B").arg(Path::new(TOP).join("scripts/api_reference.py")),
    );
    let references = [
        ("docs/options.md", evaluate("test/reference.nix").succeeds().stdout),
        ("docs/library.md", evaluate("reference.nix").succeeds().stdout),
        ("docs/api.md", api.succeeds().stdout),
        ("docs/flags.md", flags(&project)),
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
    let anchor = |heading: &str| {
        let kept = heading.chars().filter(|it| it.is_alphanumeric() || " -_".contains(*it));
        kept.collect::<String>().trim().replace(' ', "-").to_lowercase()
    };
    for (path, text) in pages() {
        for link in text.split("](").skip(1).filter_map(|rest| rest.split(')').next()) {
            let (file, part) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let text = fs::read_to_string(&target).unwrap_or_default();
            let has_part = text.lines().any(|line| line.starts_with('#') && anchor(line) == part);
            let is_sound =
                link.starts_with("https:") || target.exists() && (part.is_empty() || has_part);
            assert!(is_sound, "{}: {link}", path.display());
        }
        let name = path.strip_prefix(TOP).unwrap().to_str().unwrap();
        assert!(name == "README.md" || page("README.md").contains(name), "{name}");
    }
}

#[test]
fn the_release_archive_installs_with_its_man_pages_and_completions() {
    let project = Project::empty();
    let made = Run::of(
        project.program(Path::new(TOP).join("scripts/release")).arg(STORE).arg(&project.folder),
    );
    made.succeeds();
    let text = page("docs/install.md");
    let install = text.split('`').find(|it| it.contains("tar -xf")).unwrap();
    let complete = "source ~/.local/share/bash-completion/completions/store; \
                    COMP_WORDS=(store vm --cov); COMP_CWORD=2; _store store --cov vm; echo $COMPREPLY";
    let script = format!(
        "sha256sum --quiet -c *.sha256; {install}; ~/.local/bin/store eval 1+1; bash -c '{complete}'"
    );
    assert_eq!(project.shell(&script), "2\n--coverage\n");
    assert!(project.read("../.local/share/man/man1/store-vm.1").contains(r"\-\-rerun"));
    assert!(project.path("../.local/share/doc/store/examples/greet/default.nix").exists());
}

/// Runs the first line. Each other has to be among what that prints, with `…` for any text.
fn follow(project: &Project, exchange: &str) {
    let (command, expected) = exchange.split_once('\n').unwrap_or((exchange, ""));
    let words: Vec<_> = command.split(' ').collect();
    let run = match &words[..] {
        ["store", words @ ..] => {
            project.fetch_with(words.get(1..3).unwrap_or_default());
            project.store(words)
        }
        _ => Run::of(project.program("sh").args(["-c", command])),
    };
    let all = format!("{}{}", run.stderr, run.stdout);
    assert_eq!(run.status, Some(expected.contains("error:").into()), "{command}:\n{all}");
    for line in expected.lines() {
        let pattern = line.replace('…', "*");
        assert!(all.lines().any(|it| store_driver::matches(&pattern, it)), "{line}:\n{all}");
    }
}

/// The text of docs/flags.md.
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

fn page(path: &str) -> String {
    fs::read_to_string(Path::new(TOP).join(path)).unwrap_or_default()
}

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let docs = fs::read_dir(Path::new(TOP).join("docs")).unwrap().map(|it| it.unwrap().path());
    let all = docs.chain([Path::new(TOP).join("README.md")]);
    all.map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

/// Each block of code, after the words that follow its fence.
fn blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
}
