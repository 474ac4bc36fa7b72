//! The Nix library that the binary carries, and the few functions that it needs from outside Nix.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;

use include_dir::{Dir, DirEntry, include_dir};
use store_eval::{Error, Evaluator};

use crate::session::Session;
use crate::ui;

/// Where the library's files seem to be. Messages call it `<store>`.
pub(crate) const FOLDER: &str = "/<store>";

static FILES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/lib");
static TOP: DirEntry<'_> = DirEntry::Dir(Dir::new("", FILES.entries()));

/// `None` for a path outside the library, and `Some(None)` for one inside that does not exist.
pub(crate) fn entry(path: &Path) -> Option<Option<&'static DirEntry<'static>>> {
    let inside = path.strip_prefix(FOLDER).ok()?;
    Some(if inside == Path::new("") { Some(&TOP) } else { FILES.get_entry(inside) })
}

pub(crate) fn register(nix: &mut Evaluator, session: &Rc<Session>) {
    let host_error = |error: store_core::Error| Error::from_host(error.into());

    let owner = session.clone();
    nix.register("__debianPackages", 1, move |nix, arguments| {
        let packages = owner.debian().and_then(|debian| debian.packages()).map_err(host_error)?;
        Ok(nix.lazy_set(packages.map(|(name, _)| name), arguments[0]))
    });

    let owner = session.clone();
    nix.register("__debianVersion", 1, move |nix, arguments| {
        let wanted = nix.as_str(arguments[0])?;
        let mut packages =
            owner.debian().and_then(|debian| debian.packages()).map_err(host_error)?;
        let found = packages.find(|(name, _)| *name == wanted);
        Ok(found.map_or_else(|| nix.null(), |(_, version)| nix.string(version)))
    });

    nix.register("__harness", 1, |nix, _| Ok(nix.string(env!("STORE_HARNESS"))));

    nix.register("__gitIgnored", 1, |nix, arguments| {
        let ignored = git_ignored(&nix.as_path(arguments[0])?);
        let paths: Vec<_> = ignored.iter().map(|p| nix.string(p.as_os_str().as_bytes())).collect();
        Ok(nix.list(&paths))
    });

    nix.register("__didYouMean", 2, |nix, arguments| {
        let names = nix.as_list(arguments[1])?.into_iter().map(|name| nix.as_str(name));
        let names = names.collect::<Result<Vec<_>, _>>()?;
        Ok(nix.string(did_you_mean(nix.as_str(arguments[0])?, &names)))
    });
}

/// A line for the end of a message, or nothing.
fn did_you_mean(wrong: &str, names: &[&str]) -> String {
    let distances = names.iter().map(|name| (strsim::osa_distance(wrong, name), name));
    let mut near: Vec<_> = distances.filter(|(d, _)| *d <= 1 + wrong.len() / 4).collect();
    near.sort();
    let near: Vec<_> = near.iter().take(3).map(|(_, name)| format!("'{name}'")).collect();
    match (near.is_empty(), names.len()) {
        (false, _) => format!("\nhint: did you mean {}?", near.join(" or ")),
        (true, 1..=12) => format!("\nhint: there are {}", names.join(", ")),
        (true, _) => String::new(),
    }
}

/// The topmost paths under `folder` that Git ignores. Git is asked, since only it knows which files
/// are tracked in spite of a pattern.
fn git_ignored(folder: &Path) -> Vec<PathBuf> {
    if !folder.is_dir() || !folder.ancestors().any(|above| above.join(".git").exists()) {
        return Vec::new();
    }
    let mut git = Command::new("git");
    git.args(["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]);
    // A Git hook sets these for its own repository and folder.
    git.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").env_remove("GIT_INDEX_FILE");
    let problem = match git.current_dir(folder).output() {
        Ok(output) if output.status.success() => {
            let names = output.stdout.split(|byte| *byte == 0).map(OsStr::from_bytes);
            let paths = names.map(|name| folder.join(name).components().collect::<PathBuf>());
            // A folder that was named although it is ignored is taken whole.
            return paths.filter(|path| path != folder).collect();
        }
        Ok(output) => String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or("").into(),
        Err(error) => error.to_string(),
    };
    let folder = folder.display();
    ui::say(&format!(
        "warning: cannot ask Git what to ignore in {folder}, so all is kept: {problem}"
    ));
    Vec::new()
}
