//! The Nix library in `lib/`, which is embedded in the binary. It defines `pkgs`, `lib` and the
//! options with which a test configures its machines.

use std::path::Path;

use include_dir::{Dir, DirEntry, include_dir};
use store_packages::Ecosystem;

/// The virtual directory in which the evaluator sees the library. Error messages call it `<store>`.
pub const DIRECTORY: &str = "/<store>";

static FILES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../../lib");
static TOP_DIRECTORY: DirEntry<'_> = DirEntry::Dir(Dir::new("", FILES.entries()));

/// Returns whether `path` is in the library's virtual directory. The file need not exist.
pub(crate) fn contains(path: &Path) -> bool {
    path.starts_with(DIRECTORY)
}

/// Returns the library's file or directory at `path`, which starts with [`DIRECTORY`].
pub(crate) fn entry(path: &Path) -> Option<&'static DirEntry<'static>> {
    let relative = path.strip_prefix(DIRECTORY).ok()?;
    if relative == Path::new("") { Some(&TOP_DIRECTORY) } else { FILES.get_entry(relative) }
}

/// Returns the example test that `store init` writes.
pub fn template() -> &'static str {
    template_text("templates/default.nix")
}

/// Returns the test that `store init` writes beside the Compose file called `file_name`.
pub fn compose_template(file_name: &str) -> String {
    template_text("templates/compose.nix").replace("compose.yaml", file_name)
}

/// Returns the test that `store init` writes for a Cargo, npm, Go or Python project. `command` starts the project.
pub fn project_template(ecosystem: Ecosystem, name: &str, command: &str) -> String {
    let (function, source_attribute) = match ecosystem {
        Ecosystem::Cargo => ("rustPlatform.buildRustPackage", "src"),
        Ecosystem::Npm => ("buildNpmPackage", "src"),
        Ecosystem::Go => ("buildGoModule", "src"),
        Ecosystem::Python => ("pythonEnv", "project"),
    };
    let escape = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('$', r"\$");
    let words: Vec<_> = command.split(' ').map(escape).collect();
    template_text("templates/project.nix")
        .replace("FUNCTION", function)
        .replace("SOURCE", source_attribute)
        .replace("\"NAME\"", &format!("\"{}\"", escape(name)))
        .replace("/COMMAND", &format!("/{}", words.join("\" \"")))
}

fn template_text(path: &str) -> &'static str {
    FILES
        .get_file(path)
        .and_then(|file| file.contents_utf8())
        .expect("the library has the template")
}
