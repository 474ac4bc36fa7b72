//! The keys and the caches that the settings name.

use std::sync::Arc;

use store_core::{Error, Result, Store};
use store_remote::{Cache, PublicKey, SecretKey, Substituters};

use crate::own_key;
use crate::settings::Settings;
use crate::ui::Ui;

impl Settings {
    /// The store's own is made when it is first needed. One that is named is made only if `creates`.
    pub(crate) fn signing_key(&self, store: &Store, creates: bool) -> Result<SecretKey> {
        match &self.secret_key {
            // An error would quote it, perhaps into a public log.
            Some(file) if !file.exists() && file.to_string_lossy().trim_end().ends_with("==") => {
                Err(Error::input(
                    "--secret-key and STORE_SECRET_KEY name a file, and not the key itself",
                ))
            }
            Some(file) if creates => SecretKey::read_or_create(file),
            Some(file) => SecretKey::read(file),
            None => own_key::read_or_create(store.root()),
        }
    }

    /// With that of the key that it signs with, if there is one.
    pub(crate) fn trusted(&self, store: &Store) -> Result<Vec<PublicKey>> {
        let own = match self.secret_key {
            Some(_) => Some(self.signing_key(store, false)?),
            None => own_key::read(store.root())?,
        };
        let own = own.map(|key| Ok(key.public().clone()));
        self.trusted_keys.iter().map(|text| text.parse()).chain(own).collect()
    }

    pub(crate) fn substituters(&self, store: &Arc<Store>) -> Result<Option<Substituters>> {
        let mut caches =
            self.substituters.iter().map(|url| Cache::new(url)).collect::<Result<Vec<_>>>()?;
        caches.retain(|cache| cache.is_local() || !self.offline);
        if caches.is_empty() {
            return Ok(None);
        }
        Ok(Some(Substituters::new(store.clone(), caches, self.trusted(store)?, Arc::new(Ui))))
    }
}
