//! Resolves the paths in Compose files, and decides which of the host's files a machine can be given.

use std::fs;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use crate::context::Context;
use crate::error::Result;
use crate::node::Node;

/// The files in these trees describe the running host, so a copy of them is of no use.
const SYSTEM_TREES: [&str; 6] =
    ["/proc", "/sys", "/dev", "/lib/modules", "/usr/lib/modules", "/var/lib/docker"];
/// These directories are mounted to reach the host's daemons. A file below them may be ordinary.
const SYSTEM_DIRECTORIES: [&str; 3] = ["/", "/run", "/var/run"];

/// What a path on the host refers to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FileKind {
    Missing,
    File,
    Directory,
}

/// Returns the absolute path on the host that a scalar names.
pub(crate) fn resolve(context: &Context, node: &Node) -> Result<PathBuf> {
    let text = node.text()?;
    let scope = &node.origin.scope;
    let Some(rest) = text.strip_prefix('~') else {
        return Ok(normalize(&scope.directory.join(text)));
    };
    let Some(home) = context.variable(scope, "HOME").filter(|home| home.starts_with('/')) else {
        let message = format!("cannot expand {}, because HOME is not set", node.quoted());
        return Err(node.error(message));
    };
    Ok(normalize(Path::new(&format!("{home}/{rest}"))))
}

/// Returns the normalised path inside a machine at which something is mounted. `path` is the text of
/// `node`, or was derived from that text.
pub(crate) fn mount_target(path: &str, node: &Node) -> Result<String> {
    let target = normalize(Path::new(path));
    if !path.starts_with('/') || target == Path::new("/") {
        let path = node.origin.quote(path);
        return Err(node.error(format!("the target {path} is not an absolute path below `/`")));
    }
    Ok(target.to_string_lossy().into_owned())
}

/// Removes `.` and `..` from an absolute path. Like Docker Compose, it ignores symbolic links.
pub(crate) fn normalize(path: &Path) -> PathBuf {
    let mut normalized = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            normalized.pop();
        } else {
            normalized.push(component);
        }
    }
    normalized
}

pub(crate) fn parent(file: &Path) -> PathBuf {
    file.parent().unwrap_or(file).to_owned()
}

/// Returns whether `text` names something on a server, such as a Git repository.
pub(crate) fn is_remote(text: &str) -> bool {
    text.contains("://") || text.starts_with("git@") || text.starts_with("github.com/")
}

/// Checks that `path`, which `node` names, can be copied into a machine, and says what is there.
pub(crate) fn check_copyable(path: &Path, node: &Node) -> Result<FileKind> {
    let refuse = |reason: &str| node.error(format!("cannot mount {}: {reason}", node.quoted()));
    let real_path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    for path in [path, &real_path] {
        // The name decides, so that the result is the same on a host without Docker.
        if path.ends_with("docker.sock") || path.ends_with("podman.sock") {
            return Err(refuse("a test has no Docker daemon, so there is no socket for it"));
        }
        if SYSTEM_TREES.iter().any(|tree| path.starts_with(tree))
            || SYSTEM_DIRECTORIES.iter().any(|directory| path == Path::new(directory))
        {
            return Err(refuse("a machine cannot reach the host's kernel, devices or daemons"));
        }
    }
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_dir() => Ok(FileKind::Directory),
        Ok(metadata) if metadata.is_file() => Ok(FileKind::File),
        Ok(_) => Err(refuse("a socket, a device or a pipe cannot be copied into a machine")),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(FileKind::Missing),
        Err(error) => Err(refuse(&error.to_string())),
    }
}
