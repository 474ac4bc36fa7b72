//! What each resolved derivation gave, where its text does not say.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;

use rayon::prelude::*;

use crate::record::BaseName;
use crate::store::{REALISATIONS, object_named};
use crate::{Context, Outputs, Result, Store, StorePath, files};

impl Store {
    /// What a resolved derivation gave, if all of that is still here.
    pub fn realisation(&self, derivation: &StorePath) -> Result<Option<Outputs>> {
        self.if_here(self.read_realisation(derivation))
    }

    /// Remembers what a resolved derivation gave, in the place of any earlier answer.
    pub fn add_realisation(&self, derivation: &StorePath, outputs: &Outputs) -> Result<()> {
        let (pending, target) = (self.area().new_name(), self.file(REALISATIONS, derivation));
        let write = || {
            let mut file = File::create_new(&pending)?;
            file.write_all(&encode(outputs))?;
            file.sync_all()?;
            fs::rename(&pending, &target)
        };
        write().path_context("write", &target)?;
        self.reinstate(derivation);
        files::sync(&self.root().join(REALISATIONS))
    }

    /// Forgets what a resolved derivation gave. The objects stay.
    pub fn remove_realisation(&self, derivation: &StorePath) -> Result<()> {
        let file = self.file(REALISATIONS, derivation);
        if !files::exists(&file)? {
            return Ok(());
        }
        files::remove(&file)?;
        files::sync(&self.root().join(REALISATIONS))
    }

    /// Whether or not its objects exist. One that is damaged is as good as none.
    pub fn read_realisation(&self, derivation: &StorePath) -> Option<Outputs> {
        decode(&fs::read(self.file(REALISATIONS, derivation)).ok()?)
    }

    /// All that can be read, whether or not their objects exist.
    pub fn realisations(&self) -> Result<BTreeMap<StorePath, Outputs>> {
        let all = self.names_in(REALISATIONS)?.into_par_iter().filter_map(|name| {
            let derivation = object_named(&name)?;
            self.read_realisation(&derivation).map(|outputs| (derivation, outputs))
        });
        Ok(all.collect())
    }
}

pub(crate) fn encode(outputs: &Outputs) -> Vec<u8> {
    serde_json::to_vec(outputs).expect("outputs are plain data")
}

pub(crate) fn decode(text: &[u8]) -> Option<Outputs> {
    let outputs: BTreeMap<String, BaseName> = serde_json::from_slice(text).ok()?;
    (!outputs.is_empty()).then(|| outputs.into_iter().map(|(name, path)| (name, path.0)).collect())
}
