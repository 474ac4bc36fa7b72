//! Creates the files that a machine's configuration declares, replacing whatever the root file
//! system has at their paths.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use store_agent::{DeclaredFile, FileContent};

use crate::{OperationContext, Result, accounts};

pub(crate) fn create(file: &DeclaredFile) -> Result<()> {
    let operation = format_args!("create {}", file.path);
    let mut owner = None;
    if let Some((user, group)) = &file.owner {
        let uid = accounts::id("/etc/passwd", user).context(operation)?;
        let gid = accounts::id("/etc/group", group).context(operation)?;
        owner = Some((uid, gid));
    }
    let path = match file.content {
        // A systemd drop-in extends the existing unit instead of hiding it.
        FileContent::Unit(_) if unit_exists(&file.path) => {
            format!("{}.d/store.conf", file.path).into()
        }
        _ => PathBuf::from(&file.path),
    };
    replace(&path, &file.content, owner).context(operation)
}

fn replace(path: &Path, content: &FileContent, owner: Option<(u32, u32)>) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    match fs::symlink_metadata(path) {
        Ok(_) if matches!(content, FileContent::LinkIfAbsent(_)) => return Ok(()),
        Ok(old) if old.is_dir() => fs::remove_dir_all(path)?,
        Ok(_) => fs::remove_file(path)?,
        Err(_) => {}
    }
    let mode = match content {
        FileContent::Link(target) | FileContent::LinkIfAbsent(target) => {
            return symlink(target, path);
        }
        FileContent::Text { text, mode } => {
            fs::write(path, text)?;
            *mode
        }
        FileContent::Unit(text) => {
            fs::write(path, text)?;
            0o644
        }
        FileContent::Copy { source, mode } => {
            fs::copy(source, path)?;
            *mode
        }
    };
    // The kernel clears the setuid bit when the owner changes, so the mode is set last.
    if let Some((uid, gid)) = owner {
        chown(path, Some(uid), Some(gid))?;
    }
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Returns whether the systemd unit that would be written to `path` already has a definition. A
/// symbolic link at `path` is an alias of another unit.
fn unit_exists(path: &str) -> bool {
    Path::new(path).is_symlink()
        || other_definitions(path).iter().any(|other| Path::new(other).exists())
}

/// Lists the other files that could define the unit at `path`, which is under `/etc`: a package's
/// unit, a template, or a System V init script.
fn other_definitions(path: &str) -> Vec<String> {
    let unit = path.trim_start_matches("/etc/");
    let template = unit
        .split_once('@')
        .zip(unit.rsplit_once('.'))
        .map(|((prefix, _), (_, suffix))| format!("{prefix}@.{suffix}"));
    let mut paths = Vec::new();
    for name in [Some(unit), template.as_deref()].into_iter().flatten() {
        paths.push(format!("/usr/lib/{name}"));
        paths.push(format!("/usr/local/lib/{name}"));
    }
    if let Some(name) = unit.strip_prefix("systemd/system/")
        && let Some(service) = name.strip_suffix(".service")
    {
        paths.push(format!("/etc/init.d/{service}"));
    }
    if let Some(template) = template
        && template != unit
    {
        paths.push(format!("/etc/{template}"));
    }
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_defines_its_instances_but_not_itself() {
        let template = String::from("/etc/systemd/system/getty@.service");
        let paths = other_definitions("/etc/systemd/system/getty@tty1.service");
        assert!(paths.contains(&template));
        assert!(paths.contains(&"/usr/lib/systemd/system/getty@.service".into()));
        assert!(!other_definitions(&template).contains(&template));
    }
}
