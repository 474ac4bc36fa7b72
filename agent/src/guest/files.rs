//! Puts the machine's declared files in place, over whatever the root has there.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use store_agent::{Content, File};

use crate::{Context, Result};

pub(crate) fn create(file: &File) -> Result<()> {
    let path = Path::new(&file.path);
    let create = || -> io::Result<()> {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        match fs::symlink_metadata(path) {
            Ok(old) if old.is_dir() => fs::remove_dir_all(path)?,
            Ok(_) => fs::remove_file(path)?,
            Err(_) => {}
        }
        let mode = match &file.content {
            Content::Link(target) => return symlink(target, path),
            Content::Text { text, mode } => fs::write(path, text).map(|()| mode)?,
            Content::Copy { source, mode } => fs::copy(source, path).map(|_| mode)?,
        };
        fs::set_permissions(path, Permissions::from_mode(*mode))
    };
    create().to(format_args!("create {}", file.path))
}
