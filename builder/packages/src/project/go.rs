//! Reads a Go module or workspace. Its skeleton has every `go.mod`, `go.sum` and `go.work`.
//!
//! | Detail | Meaning |
//! |---|---|
//! | `goVersion` | The version on the `go` line of `go.work` or `go.mod`, or "" |
//! | `imports` | The packages of other modules that the project's code imports |
//! | `testImports` | The same for the project's tests |

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use store_core::Result;

use super::access::AccessBuilder;
use super::skeleton::Skeleton;

/// The settings that say where modules come from.
const DOWNLOAD_SETTINGS: [&str; 5] = ["GOINSECURE", "GONOPROXY", "GOPRIVATE", "GOPROXY", "GOVCS"];

pub(super) fn read(skeleton: &mut Skeleton, root: &Path) -> Result<()> {
    let mut modules = Vec::new();
    let mut imports = BTreeSet::new();
    let mut test_imports = BTreeSet::new();
    let mut programs = BTreeSet::new();
    for path in list_files(skeleton)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if ["go.mod", "go.sum", "go.work", "go.work.sum"].contains(&&*name) {
            skeleton.copy(&path)?;
            skeleton.has_downloads |= name == "go.sum";
            modules.extend(directive(&skeleton.read_text(&path)?, "module"));
        } else if name.ends_with("_test.go") {
            test_imports.extend(imports_of(&skeleton.read_text(&path)?));
        } else if name.ends_with(".go") {
            let text = skeleton.read_text(&path)?;
            imports.extend(imports_of(&text));
            if directive(&text, "package").as_deref() == Some("main")
                && !text.contains("//go:build ignore")
            {
                programs.extend(path.parent().map(Path::to_owned));
            }
        }
    }

    // The first component of a path in the standard library has no dot.
    let is_dependency = |import: &String| {
        import.split('/').next().is_some_and(|host| host.contains('.'))
            && !modules.iter().any(|module| Path::new(import).starts_with(module))
    };
    imports.retain(is_dependency);
    test_imports.retain(is_dependency);
    skeleton.set_detail("imports", imports);
    skeleton.set_detail("testImports", test_imports);

    let manifest =
        root.join(if skeleton.has_file(&root.join("go.work")) { "go.work" } else { "go.mod" });
    let manifest = skeleton.read_text(&manifest)?;
    let version = directive(&manifest, "go").unwrap_or_default();
    // Go ignores `vendor` in a module that was written for a version before 1.14.
    let minor_version = version.split('.').nth(1).and_then(|minor| minor.parse::<u32>().ok());
    if minor_version >= Some(14) && skeleton.has_file(&root.join("vendor/modules.txt")) {
        skeleton.whole_directories.insert(root.join("vendor"));
        skeleton.has_downloads = false;
    }
    skeleton.set_detail("goVersion", version);
    skeleton.name = directive(&manifest, "module").map(|module| program_name(&module).to_owned());
    let program = programs
        .iter()
        .find(|path| *path == root || path.starts_with(root.join("cmd")))
        .or(programs.first());
    skeleton.command = match program {
        Some(path) if path == root => skeleton.name.clone(),
        path => {
            path.and_then(|path| path.file_name()).map(|name| name.to_string_lossy().into_owned())
        }
    };
    Ok(())
}

/// Lists the files of the sources, except for those that Go itself ignores.
fn list_files(skeleton: &Skeleton) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    let mut directories = vec![PathBuf::new()];
    while let Some(directory) = directories.pop() {
        for path in skeleton.glob(&directory, "[!._]*")? {
            if skeleton.is_link(&path)
                || ["node_modules", "testdata", "vendor"].iter().any(|name| path.ends_with(name))
            {
                continue;
            }
            if skeleton.has_file(&path) { files.push(path) } else { directories.push(path) }
        }
    }
    Ok(files)
}

/// Returns the word after `keyword`, on the first line that starts with that keyword.
fn directive(text: &str, keyword: &str) -> Option<String> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()? == keyword {
            Some(words.next()?.trim_matches('"').to_owned())
        } else {
            None
        }
    })
}

/// Returns the import paths of a source file. Imports come before all other declarations.
///
/// The result only decides which dependencies are compiled ahead of the project. If it misses one, that
/// dependency is compiled with the project instead.
fn imports_of(text: &str) -> Vec<String> {
    let is_declaration = |line: &&str| {
        ["func ", "type ", "var ", "const "].iter().any(|word| line.starts_with(word))
    };
    let header = text
        .lines()
        .skip_while(|line| !line.starts_with("import"))
        .take_while(|line| !is_declaration(line));
    let paths = header.filter_map(|line| line.split("//").next()?.split('"').nth(1));
    let is_path = |path: &&str| {
        path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~/+".contains(&byte))
    };
    paths.filter(is_path).filter(|path| !path.starts_with(['-', '.'])).map(str::to_owned).collect()
}

/// Returns the name that Go gives to the program at the top of a module. It leaves out a suffix such as `/v2`.
fn program_name(module: &str) -> &str {
    let is_version = |component: &&str| {
        component.strip_prefix('v').is_some_and(|number| number.parse::<u32>().is_ok())
    };
    module.rsplit('/').find(|component| !is_version(component)).unwrap_or(module)
}

/// Passes on the user's module proxy, and the Git settings that private modules need.
pub(super) fn add_settings(access: &mut AccessBuilder) {
    // `go env -w` writes this file.
    let file = access.variable("GOENV").map_or(access.config_home().join("go/env"), PathBuf::from);
    let text = fs::read_to_string(file).unwrap_or_default();
    let is_wanted =
        |line: &&str| line.split('=').next().is_some_and(|key| DOWNLOAD_SETTINGS.contains(&key));
    access.add_settings(
        ".config/go/env",
        &text.lines().filter(is_wanted).collect::<Vec<_>>().join("\n"),
    );
    access.pass_variables(|name| DOWNLOAD_SETTINGS.contains(&name));
    access.add_git_settings();
}
