//! The signing key that a store uses unless the user names another.
//!
//! A store directory gets copied into CI caches, so the key is kept outside it, in the user's state
//! directory. The store directory holds only the file `key-id`, with a random name for the key's file. A
//! store therefore keeps its key when it is moved, and no store signs with or trusts the key of another.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use store_core::{Context, Error, Result, Store, files};

use crate::keys::{SecretKey, random_token};

const KEY_ID_FILE: &str = "key-id";
/// The file in the store directory in which release 0.1.0 kept the key.
const OLD_KEY_FILE: &str = "secret-key";

/// Finds, creates and migrates the default signing key of one store.
pub struct DefaultKey<'a> {
    store_directory: &'a Path,
    /// The directory that has this user's keys, or the reason why there is no such directory.
    keys_directory: Result<PathBuf>,
    /// The effective user ID of this process.
    user_id: u32,
    print_message: &'a dyn Fn(&str),
}

impl<'a> DefaultKey<'a> {
    /// `state_directory` is the user's directory for generated secrets. If it holds an error, that error is
    /// reported only when a key has to be written. `print_message` shows a notice to the user.
    pub fn new(
        store_directory: &'a Path,
        state_directory: Result<PathBuf>,
        print_message: &'a dyn Fn(&str),
    ) -> Self {
        Self {
            store_directory,
            keys_directory: state_directory.map(|directory| directory.join("keys")),
            user_id: rustix::process::geteuid().as_raw(),
            print_message,
        }
    }

    /// Returns the store's key, or `None` if this user has no key for the store.
    pub fn read(&self) -> Result<Option<SecretKey>> {
        // The old file is still there only if it could not be moved.
        let old_file = Some(self.old_file()).filter(|file| file.exists());
        self.existing_file().or(old_file).map(|file| SecretKey::read(&file)).transpose()
    }

    /// Returns the store's key, and creates it first if this user has no key for the store.
    pub fn read_or_create(&self) -> Result<SecretKey> {
        if let Some(key) = self.read()? {
            return Ok(key);
        }
        let (keys_directory, _lock) = self
            .lock_keys()
            .map_err(|error| error.during("cannot make the store's signing key"))?;
        let id = match self.read_id() {
            Some(id) => {
                // The file may exist after all, if another process created it while this one waited.
                if !keys_directory.join(&id).exists() {
                    (self.print_message)(&format!(
                        "warning: this store's signing key is not in {}, so a new key is made\n\
                         hint: to keep one key across short-lived hosts such as CI runners, use --secret-key",
                        keys_directory.display()
                    ));
                }
                id
            }
            None => self.create_id()?,
        };
        SecretKey::read_or_create(&keys_directory.join(id))
    }

    /// Moves a key that release 0.1.0 has left in the store directory to the state directory.
    ///
    /// `configured_key` is the setting `secret-key`. If the setting names the old key file, that file stays
    /// where it is.
    pub fn move_out_of_store(&self, configured_key: Option<&Path>) {
        let old_file = self.old_file();
        // Another user's key would end up in the wrong home directory, for example under `sudo store gc`.
        if !old_file
            .metadata()
            .is_ok_and(|metadata| metadata.is_file() && metadata.uid() == self.user_id)
        {
            return;
        }
        if configured_key
            .is_some_and(|file| file.canonicalize().ok() == old_file.canonicalize().ok())
        {
            return;
        }
        // If the directory cannot be opened as a store, the file may not be ours, and must stay untouched.
        if Store::open_unpinned(self.store_directory).is_err() {
            return;
        }
        if let Err(error) = self.move_old_file(&old_file) {
            (self.print_message)(&format!(
                "warning: cannot move the signing key {} out of the store: {error}",
                old_file.display()
            ));
        }
    }

    /// Removes the old file last, so that a crash at any point loses no key.
    fn move_old_file(&self, old_file: &Path) -> Result<()> {
        let (keys_directory, _lock) = self.lock_keys()?;
        // Another process may have moved the file while this one waited for the lock.
        let Some(contents) = files::read_optional(old_file)? else { return Ok(()) };
        let old_key = SecretKey::read(old_file)?;
        let current_key = self.existing_file().map(|file| SecretKey::read(&file)).transpose()?;
        if current_key.as_ref().is_some_and(|key| key.public() == old_key.public()) {
            return fs::remove_file(old_file).path_context("remove", old_file);
        }
        // The old key may have been restored from a CI cache. Save it under a new random ID, so that other
        // copies of this store, which keep the old `key-id`, do not start using it.
        let id = random_token()?;
        let new_file = keys_directory.join(&id);
        files::create_private_file(&new_file, &contents)?;
        if current_key.is_none() {
            files::write_atomically(&self.id_file(), format!("{id}\n").as_bytes())?;
        }
        fs::remove_file(old_file).path_context("remove", old_file)?;
        (self.print_message)(&format!(
            "moved the signing key {} to {}",
            old_file.display(),
            new_file.display()
        ));
        if current_key.is_some() {
            (self.print_message)(
                "the store has another key already, and does not use or trust the moved key",
            );
        } else {
            (self.print_message)(
                "if this store has ever been in a CI cache, treat that key as leaked",
            );
        }
        Ok(())
    }

    /// Creates and locks the directory of keys. The lock lasts until the returned file is dropped.
    fn lock_keys(&self) -> Result<(PathBuf, File)> {
        let directory = self.keys_directory.clone()?;
        files::create_private_directory(&directory)?;
        let lock = files::lock(&directory.join(".lock"))?;
        Ok((directory, lock))
    }

    /// Returns the file of the store's key, if it exists in this user's state directory.
    fn existing_file(&self) -> Option<PathBuf> {
        let file = self.keys_directory.as_ref().ok()?.join(self.read_id()?);
        file.exists().then_some(file)
    }

    /// Reads the name of the key's file. Anything but hexadecimal digits counts as no ID, so that a copied
    /// store cannot point to a file outside the directory of keys.
    fn read_id(&self) -> Option<String> {
        let id = fs::read_to_string(self.id_file()).ok()?.trim().to_owned();
        let is_valid = !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_valid.then_some(id)
    }

    fn create_id(&self) -> Result<String> {
        // This does not replace an existing file, so the ID is read back.
        files::create_private_file(&self.id_file(), format!("{}\n", random_token()?).as_bytes())?;
        self.read_id().ok_or_else(|| {
            Error::host(format!("{} is damaged", self.id_file().display()))
                .hint("delete it, to give the store a new signing key")
        })
    }

    fn id_file(&self) -> PathBuf {
        self.store_directory.join(KEY_ID_FILE)
    }

    fn old_file(&self) -> PathBuf {
        self.store_directory.join(OLD_KEY_FILE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::TestStore;

    /// Returns the default key of `store` for a user whose state directory is `state`.
    fn default_key<'a>(store: &'a TestStore, state: &tempfile::TempDir) -> DefaultKey<'a> {
        DefaultKey::new(store.directory(), Ok(state.path().into()), &|_| {})
    }

    #[test]
    fn each_store_gets_its_own_key_outside_its_directory() {
        let state = tempfile::tempdir().unwrap();
        let stores = [TestStore::new(), TestStore::new()];
        let [first, second] = stores.each_ref().map(|store| default_key(store, &state));
        assert!(first.read().unwrap().is_none());
        let key = first.read_or_create().unwrap();
        assert_eq!(first.read().unwrap().unwrap().public(), key.public());
        assert!(first.existing_file().unwrap().starts_with(state.path()));
        assert_ne!(second.read_or_create().unwrap().public(), key.public());
    }

    #[test]
    fn a_key_id_cannot_name_a_file_outside_the_keys_directory() {
        let state = tempfile::tempdir().unwrap();
        let store = TestStore::new();
        let default_key = default_key(&store, &state);
        fs::create_dir(state.path().join("keys")).unwrap();
        SecretKey::read_or_create(&state.path().join("other")).unwrap();
        fs::write(default_key.id_file(), "../other").unwrap();
        assert!(default_key.read().unwrap().is_none());
        assert!(default_key.read_or_create().is_err());
    }

    #[test]
    fn an_old_key_is_moved_out_of_the_store_and_stays_in_use() {
        let state = tempfile::tempdir().unwrap();
        let store = TestStore::new();
        let default_key = default_key(&store, &state);
        let old_key = SecretKey::read_or_create(&default_key.old_file()).unwrap();
        default_key.move_out_of_store(None);
        assert!(!default_key.old_file().exists());
        assert_eq!(default_key.read().unwrap().unwrap().public(), old_key.public());
    }

    #[test]
    fn an_old_key_that_another_user_owns_is_not_moved() {
        let state = tempfile::tempdir().unwrap();
        let store = TestStore::new();
        let mut default_key = default_key(&store, &state);
        SecretKey::read_or_create(&default_key.old_file()).unwrap();
        default_key.user_id += 1;
        default_key.move_out_of_store(None);
        assert!(default_key.old_file().exists());
        assert_eq!(state.path().read_dir().unwrap().count(), 0);
    }

    #[test]
    fn an_old_key_that_the_settings_name_is_not_moved() {
        let state = tempfile::tempdir().unwrap();
        let store = TestStore::new();
        let default_key = default_key(&store, &state);
        SecretKey::read_or_create(&default_key.old_file()).unwrap();
        default_key.move_out_of_store(Some(&default_key.old_file()));
        assert!(default_key.old_file().exists());
    }

    #[test]
    fn an_old_key_does_not_replace_the_current_key() {
        let state = tempfile::tempdir().unwrap();
        let store = TestStore::new();
        let default_key = default_key(&store, &state);
        let current_key = default_key.read_or_create().unwrap();
        SecretKey::read_or_create(&default_key.old_file()).unwrap();
        default_key.move_out_of_store(None);
        assert!(!default_key.old_file().exists());
        assert_eq!(default_key.read().unwrap().unwrap().public(), current_key.public());
    }
}
