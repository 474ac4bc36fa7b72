//! Reads and writes a binary cache in a local directory, which has a `file://` URL.

use std::fs::File;
use std::io::ErrorKind;
use std::path::PathBuf;

use store_core::{CancellationToken, Context, Error, Result, files};
use url::Url;

use super::{GetResponse, Transport};

pub(super) struct DirectoryTransport(pub PathBuf);

impl Transport for DirectoryTransport {
    fn get(&self, name: &str, _: &CancellationToken) -> Result<GetResponse> {
        let path = self.0.join(name);
        match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(GetResponse::Missing),
            // Opening a named pipe would block.
            Ok(metadata) if !metadata.is_file() => {
                Err(Error::failure(format!("{name} is not a file")))
            }
            _ => {
                let file = File::open(&path).path_context("read", &path)?;
                Ok(GetResponse::Found { body: Box::new(file), encoding: None })
            }
        }
    }

    /// A directory is used even with `--offline`, so it must not lead to the network. Nix has the same rule.
    fn get_absolute(&self, _: &Url, _: &CancellationToken) -> Result<GetResponse> {
        Err(Error::failure("a cache in a directory cannot name a NAR by an absolute URL"))
    }

    fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.0.join(name);
        // Like the store directory, a new cache is accessible only to its owner. Its files follow the
        // umask, so the mode of the top directory alone decides who can use the cache.
        files::create_private_directory(&self.0)?;
        if let Some(parent) = path.parent() {
            files::create_directory(parent)?;
        }
        files::write_atomically(&path, bytes)
    }
}
