//! Keeps a stale hash from passing for a new download.
//!
//! A fixed output's path follows from its name and hash alone, so after a change of URL the old
//! file would still be found. So each fetch leaves a realisation under its origin, which stands
//! for how it fetches. A file that is here, but came from another origin, is fetched again.

use std::collections::{BTreeSet, HashMap};

use bstr::{BString, ByteSlice};
use store_core::{Derivation, Output, Result, STORE_DIR, StorePath};

use crate::Builder;

impl Builder {
    /// `None` unless this is a fetch whose hash a person has written.
    pub(crate) fn origin(&self, derivation: &Derivation) -> Result<Option<StorePath>> {
        let is_fetch = matches!(derivation.outputs.get("out"), Some(Output::Fixed(_)));
        let is_ours = derivation.builder.starts_with(b"builtin:debian-");
        if !is_fetch || is_ours {
            return Ok(None);
        }
        // A new version of a tool fetches the same, but a new script may not.
        let is_script = |word: &BString| {
            derivation.input_sources.iter().any(|source| *word == source.to_string())
        };
        let word =
            |word: &BString| if is_script(word) { word.clone() } else { without_hashes(word) };
        let origin = Derivation {
            name: derivation.name.clone(),
            outputs: derivation.outputs.clone(),
            system: "origin".into(),
            builder: word(&derivation.builder),
            args: derivation.args.iter().map(word).collect(),
            env: derivation
                .env
                .iter()
                .map(|(name, it)| (name.clone(), without_hashes(it)))
                .collect(),
            ..Derivation::default()
        };
        origin.path(&origin.to_aterm()).map(Some)
    }

    /// Whether the object at `output` may stand for a fetch from `origin`.
    pub(crate) fn came_from(&self, origin: &StorePath, output: &StorePath) -> Result<bool> {
        if !self.store.contains(output)? {
            return Ok(false);
        }
        if self.store.realisation(origin)?.is_some() {
            return Ok(true);
        }
        // One that was added by hand, as a file behind a login has to be, is believed.
        let Some(deriver) = self.store.info(output)?.deriver else { return Ok(true) };
        let Ok(deriver) = self.store.read_derivation(&deriver) else { return Ok(false) };
        Ok(self.origin(&deriver)?.is_none_or(|earlier| earlier == *origin))
    }
}

/// For each derivation that was looked at, the fetches at or under it that have changed since its
/// outputs were built. The paths of input-addressed outputs do not show that.
#[derive(Default)]
pub(crate) struct ChangedFetches(HashMap<StorePath, BTreeSet<StorePath>>);

impl ChangedFetches {
    pub(crate) fn of(
        &mut self,
        builder: &Builder,
        top: &StorePath,
    ) -> Result<&BTreeSet<StorePath>> {
        let mut pending = vec![(top.clone(), None::<Vec<StorePath>>)];
        while let Some((path, inputs)) = pending.pop() {
            if let Some(inputs) = inputs {
                let changed = inputs.iter().flat_map(|input| &self.0[input]).cloned().collect();
                self.0.insert(path, changed);
            } else if !self.0.contains_key(&path) {
                let derivation = builder.store.read_derivation(&path)?;
                let output =
                    builder.known_outputs(&derivation)?.and_then(|it| it.into_values().next());
                if let Some(origin) = builder.origin(&derivation)? {
                    let is_sound =
                        output.map_or(Ok(false), |it| builder.came_from(&origin, &it))?;
                    self.0.insert(path.clone(), (!is_sound).then_some(path).into_iter().collect());
                    continue;
                }
                // What this very derivation gave was built from these very fetches.
                let deriver =
                    output.map(|it| builder.store.info(&it)).transpose()?.and_then(|it| it.deriver);
                let inputs = derivation.input_derivations.into_keys();
                let inputs: Vec<_> = inputs.filter(|_| deriver.as_ref() != Some(&path)).collect();
                pending.push((path, Some(inputs.clone())));
                pending.extend(inputs.into_iter().map(|input| (input, None)));
            }
        }
        Ok(&self.0[top])
    }
}

/// Leaves out the hashes of store paths, and the placeholders that stand for such paths.
fn without_hashes(text: &BString) -> BString {
    let mut plain = BString::default();
    for part in text.split_inclusive(|byte| *byte == b'/') {
        let is_digit = |byte: &&u8| byte.is_ascii_digit() || byte.is_ascii_lowercase();
        let digits = part.iter().take_while(is_digit).count();
        let is_path =
            digits == 32 && plain.strip_suffix(b"/").is_some_and(|it| it.ends_with_str(STORE_DIR));
        // A URL may have 52 such characters after a slash too, but there the slash starts no word.
        let before = plain.len().checked_sub(2).map(|at| plain[at]);
        let is_placeholder = digits == 52
            && plain.ends_with(b"/")
            && !before.is_some_and(|it| it.is_ascii_alphanumeric() || it == b'/');
        plain.extend_from_slice(&part[if is_path || is_placeholder { digits } else { 0 }..]);
    }
    plain
}
