//! The signing key that a store has by default.
//!
//! A store's root gets copied into CI caches, so the key is kept outside it, in the user's state
//! folder. The root holds only `key-id`, a random name for the key's file. A store therefore keeps
//! its key when it is moved, and no store signs with or trusts the key of another.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use store_core::{Context, Error, Result, Store, files};
use store_remote::{SecretKey, random_token};

use crate::settings::state_folder;
use crate::ui;

const KEY_ID: &str = "key-id";
/// The file in the root in which release 0.1.0 kept the key.
const OLD_KEY: &str = "secret-key";

/// Returns the key of the store at `root`, or `None` if this user has none for it.
pub(crate) fn read(root: &Path) -> Result<Option<SecretKey>> {
    // The old file is still there only if it could not be moved.
    let old = Some(root.join(OLD_KEY)).filter(|file| file.exists());
    existing_file(root).or(old).map(|file| SecretKey::read(&file)).transpose()
}

/// Returns the key of the store at `root`, which is made if this user has none for it.
pub(crate) fn read_or_create(root: &Path) -> Result<SecretKey> {
    if let Some(key) = read(root)? {
        return Ok(key);
    }
    let (folder, _lock) =
        lock_keys().map_err(|error| error.during("cannot make the store's signing key"))?;
    let id = match read_id(root) {
        Some(id) if folder.join(&id).exists() => id,
        Some(id) => {
            ui::say(&format!(
                "warning: this store's signing key is not in {}, so a new key is made\n\
                 hint: to keep one key on hosts that come and go, use --secret-key",
                folder.display()
            ));
            id
        }
        None => {
            let file = root.join(KEY_ID);
            files::create_private_file(&file, format!("{}\n", random_token()?).as_bytes())?;
            read_id(root).ok_or_else(|| {
                Error::host(format!("{} is damaged", file.display()))
                    .hint("delete it, to give the store a new signing key")
            })?
        }
    };
    SecretKey::read_or_create(&folder.join(id))
}

/// Moves a key that an older release has left in `root` to the state folder. Every command calls
/// this, so that the key is gone before a CI job saves the root.
///
/// `named_key` is the setting `secret-key`. A file that the user names there stays where it is.
pub(crate) fn move_out_of_root(root: &Path, named_key: Option<&Path>) {
    let old = root.join(OLD_KEY);
    // Another user's key would go to the wrong home folder, as under `sudo store gc`.
    let user = rustix::process::geteuid().as_raw();
    if !old.metadata().is_ok_and(|file| file.is_file() && file.uid() == user)
        || named_key.is_some_and(|named| named.canonicalize().ok() == old.canonicalize().ok())
        // A folder that is not a store of this format must stay untouched.
        || Store::open_to_look(root).is_err()
    {
        return;
    }
    if let Err(error) = move_key(root, &old) {
        let old = old.display();
        ui::say(&format!("warning: cannot move the signing key {old} out of the store: {error}"));
    }
}

/// The old file goes last, so a crash at any point loses no key.
fn move_key(root: &Path, old: &Path) -> Result<()> {
    let (folder, _lock) = lock_keys()?;
    // Another command may have moved it while this one waited for the lock.
    let Some(text) = files::read_optional(old)? else { return Ok(()) };
    let key = SecretKey::read(old)?;
    let current = existing_file(root).map(|file| SecretKey::read(&file)).transpose()?;
    if current.as_ref().is_some_and(|current| current.public() == key.public()) {
        return fs::remove_file(old).path_context("remove", old);
    }
    // The old key may have been restored from a CI cache. Save it under a new random ID, so that other
    // copies of this store, which keep the old `key-id`, do not start using it.
    let id = random_token()?;
    let file = folder.join(&id);
    files::create_private_file(&file, &text)?;
    if current.is_none() {
        files::write_atomically(&root.join(KEY_ID), format!("{id}\n").as_bytes())?;
    }
    fs::remove_file(old).path_context("remove", old)?;
    ui::say(&format!("moved the signing key {} to {}", old.display(), file.display()));
    if current.is_some() {
        ui::say("the store has another key already, and does not use or trust the moved key");
    } else {
        ui::say("if this store has ever been in a CI cache, treat that key as leaked");
    }
    Ok(())
}

/// Creates the folder of keys, and keeps other commands from changing it until the file is dropped.
fn lock_keys() -> Result<(PathBuf, fs::File)> {
    let folder = keys_folder()?;
    files::create_private_folder(&folder)?;
    let lock = files::lock(&folder.join(".lock"))?;
    Ok((folder, lock))
}

fn keys_folder() -> Result<PathBuf> {
    Ok(state_folder()?.join("keys"))
}

fn existing_file(root: &Path) -> Option<PathBuf> {
    Some(keys_folder().ok()?.join(read_id(root)?)).filter(|file| file.exists())
}

/// Anything but hexadecimal digits counts as no ID, so a root cannot name a file elsewhere.
fn read_id(root: &Path) -> Option<String> {
    let id = fs::read_to_string(root.join(KEY_ID)).ok()?.trim().to_owned();
    Some(id).filter(|id| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}
