//! A cache in a folder.

use std::fs::File;
use std::io::ErrorKind;
use std::path::PathBuf;

use store_core::{Context, Error, Result, files};

use super::{Answer, Transport};

pub(super) struct Folder(pub PathBuf);

impl Transport for Folder {
    fn get(&self, name: &str) -> Result<Answer> {
        let path = self.0.join(name);
        match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Answer::Missing),
            // A pipe would keep us waiting.
            Ok(it) if !it.is_file() => Err(Error::failure(format!("{name} is not a file"))),
            _ => Ok(Answer::Found(Box::new(File::open(&path).path_context("read", &path)?))),
        }
    }

    fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.0.join(name);
        // A new cache is as private as the store. Its files follow the umask, so the folder's mode
        // alone decides who shares it.
        files::create_private_folder(&self.0)?;
        path.parent().map_or(Ok(()), files::create_folder)?;
        files::write_atomically(&path, bytes)
    }
}
