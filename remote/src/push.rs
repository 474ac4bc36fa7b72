//! Writes objects and results to a cache.
//!
//! Each file comes after all that it names, so a push that is cut off leaves a sound cache.

mod selection;

use std::collections::{BTreeMap, BTreeSet};

use store_builder::{Activity, Progress, Task};
use store_core::{
    Claim, HashAlgorithm, Outcome, Result, Store, StorePath, hash_bytes, in_layers, nixbase32,
};

pub use self::selection::Selection;
use self::selection::{Chosen, choose};
use crate::archive::compress;
use crate::cache::{DESCRIPTION, description, unless_damaged};
use crate::narinfo::NarInfo;
use crate::results::SignedOutcome;
use crate::{Cache, SecretKey, in_parallel};

#[derive(Default)]
pub struct Pushed {
    pub objects: usize,
    pub new_objects: usize,
    /// As they were sent.
    pub bytes: u64,
    pub results: usize,
    pub new_results: usize,
    /// The objects that stay local because of files that Git ignores, each with the reason.
    pub left_out: BTreeMap<StorePath, String>,
    /// How many failure histories had something that the cache lacked.
    pub new_failures: usize,
}

struct Push<'a> {
    cache: &'a Cache,
    store: &'a Store,
    key: &'a SecretKey,
    force: bool,
    progress: &'a dyn Progress,
}

impl Cache {
    pub fn push(
        &self,
        store: &Store,
        paths: &[StorePath],
        selection: Selection,
        key: &SecretKey,
        progress: &dyn Progress,
    ) -> Result<Pushed> {
        let (Chosen { objects, left_out }, outcomes) = select(store, paths, selection)?;
        let is_new = !self.check()?;
        if is_new {
            self.put(DESCRIPTION, description().as_bytes())?;
        }
        let new_failures = self.push_failures(store, key, is_new || selection.force)?;
        let push = Push { cache: self, store, key, force: selection.force, progress };
        let known = in_parallel(&Vec::from_iter(&objects), |path| push.look(path))?;
        let missing: Vec<_> = known.into_iter().flatten().collect();
        let mut pushed = Pushed {
            objects: objects.len(),
            results: outcomes.len(),
            left_out,
            ..Pushed::default()
        };
        pushed.new_objects = missing.len();
        pushed.new_failures = new_failures;
        for layer in in_layers(missing, |claim| claim)? {
            pushed.bytes += in_parallel(&layer, |claim| push.object(claim))?.iter().sum::<u64>();
        }
        let written = in_parallel(&Vec::from_iter(outcomes), |(key, it)| push.outcome(key, it))?;
        Ok(Pushed { new_results: written.into_iter().filter(|is_new| *is_new).count(), ..pushed })
    }
}

fn select(
    store: &Store,
    paths: &[StorePath],
    selection: Selection,
) -> Result<(Chosen, BTreeMap<StorePath, Outcome>)> {
    let realisations = store.realisations()?;
    let remembered: BTreeSet<_> = realisations.values().flat_map(|it| it.values()).collect();
    let chosen = choose(store, paths, &remembered, selection)?;
    let shortcuts = chosen.objects.iter().flat_map(|path| store.trail(path).shortcuts);
    let direct = realisations
        .iter()
        .map(|(key, it)| (key.clone(), Outcome { outputs: it.clone(), via: None }));
    let mut outcomes = BTreeMap::from_iter(direct);
    for key in shortcuts {
        outcomes.extend(store.outcome(&key)?.map(|outcome| (key, outcome)));
    }
    outcomes.retain(|_, it| it.outputs.values().all(|path| chosen.objects.contains(path)));
    Ok((chosen, outcomes))
}

impl Push<'_> {
    /// What has to be sent. An object that is there gets our signature, if it has our bytes.
    fn look(&self, path: &StorePath) -> Result<Option<Claim>> {
        let claim = Claim::of(self.store.info(path)?)?;
        let known = unless_damaged(self.cache.narinfo(path))?.filter(|_| !self.force);
        let Some(mut known) = known else { return Ok(Some(claim)) };
        let is_ours = (&known.claim.nar_hash, &known.claim.references)
            == (&claim.nar_hash, &claim.references);
        if is_ours
            && known.signatures.insert(self.key.sign(&known.fingerprint()))
            && !claim.is_self_evident()
        {
            self.cache.put(&NarInfo::name_of(path), known.text().as_bytes())?;
        }
        Ok(None)
    }

    /// Returns how many bytes its archive has taken.
    fn object(&self, claim: &Claim) -> Result<u64> {
        let task = Task { activity: Activity::Push, name: claim.path.name().to_owned() };
        self.progress.queued(&task);
        self.progress.started(&task);
        let sent = self.send(claim).map_err(|error| error.during(claim.path.name()));
        self.progress.finished(&task);
        sent
    }

    fn send(&self, claim: &Claim) -> Result<u64> {
        let archive = compress(self.store, &claim.path, claim.nar_size)?;
        let hash = hash_bytes(HashAlgorithm::Sha256, &archive);
        let mut info = NarInfo {
            claim: claim.clone(),
            url: format!("nar/{}.nar.zst", nixbase32::encode(hash.digest_as_bytes())),
            compression: "zstd".into(),
            file_hash: Some(hash),
            file_size: Some(archive.len() as u64),
            signatures: BTreeSet::new(),
        };
        info.signatures.insert(self.key.sign(&info.fingerprint()));
        self.cache.put(&info.url, &archive)?;
        self.cache.put(&NarInfo::name_of(&claim.path), info.text().as_bytes())?;
        Ok(archive.len() as u64)
    }

    /// Says whether the cache lacked it.
    fn outcome(&self, key: &StorePath, outcome: &Outcome) -> Result<bool> {
        let known = unless_damaged(self.cache.outcome(key))?.filter(|it| it.outcome == *outcome);
        let signatures = known.map(|it| it.signatures).unwrap_or_default();
        let mut signed = SignedOutcome { key: key.clone(), outcome: outcome.clone(), signatures };
        let is_new = signed.signatures.insert(self.key.sign(&signed.fingerprint()));
        if is_new {
            self.cache.put(&SignedOutcome::name_of(key), signed.text().as_bytes())?;
        }
        Ok(is_new)
    }
}
