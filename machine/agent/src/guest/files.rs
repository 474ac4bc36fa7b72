//! Puts the machine's declared files in place, over whatever the root has there.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use store_agent::{Content, File};

use crate::{Context, Result, accounts};

pub(crate) fn create(file: &File) -> Result<()> {
    let what = format_args!("create {}", file.path);
    let owner = file.owner.as_ref().map(|(user, group)| -> Result<_> {
        Ok((accounts::id("/etc/passwd", user)?, accounts::id("/etc/group", group)?))
    });
    let owner = owner.transpose().to(what)?;
    let path = &match file.content {
        Content::Unit(_) if is_packaged(&file.path) => format!("{}.d/store.conf", file.path).into(),
        _ => PathBuf::from(&file.path),
    };
    let create = || -> io::Result<()> {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        match fs::symlink_metadata(path) {
            Ok(_) if matches!(file.content, Content::LinkIfAbsent(_)) => return Ok(()),
            Ok(old) if old.is_dir() => fs::remove_dir_all(path)?,
            Ok(_) => fs::remove_file(path)?,
            Err(_) => {}
        }
        let mode = match &file.content {
            Content::Link(target) | Content::LinkIfAbsent(target) => return symlink(target, path),
            Content::Text { text, mode } => fs::write(path, text).map(|()| *mode)?,
            Content::Unit(text) => fs::write(path, text).map(|()| 0o644)?,
            Content::Copy { source, mode } => fs::copy(source, path).map(|_| *mode)?,
        };
        // A new owner clears the setuid bit, so the mode comes after it.
        owner.map_or(Ok(()), |(uid, gid)| chown(path, Some(uid), Some(gid)))?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    };
    create().to(what)
}

/// Whether a package has the unit that would be at `path`, or its template or init script.
fn is_packaged(path: &str) -> bool {
    let inside = path.trim_start_matches("/etc/");
    let template = inside.split_once('@').zip(inside.rsplit_once('.'));
    let template = template.map(|((start, _), (_, kind))| format!("{start}@.{kind}"));
    let units = [inside.to_owned()].into_iter().chain(template.clone());
    let units =
        units.flat_map(|unit| ["/usr/lib", "/usr/local/lib"].map(|it| format!("{it}/{unit}")));
    let script = inside.strip_prefix("systemd/system/").and_then(|it| it.strip_suffix(".service"));
    let declared = template.filter(|it| it != inside).map(|it| format!("/etc/{it}"));
    // A link that is there already is an alias.
    let mut places = units.chain(script.map(|it| format!("/etc/init.d/{it}"))).chain(declared);
    Path::new(path).is_symlink() || places.any(|place| Path::new(&place).exists())
}
