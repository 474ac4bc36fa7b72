//! Detects a download whose URL or script has changed while its hash has stayed the same.
//!
//! The path of a fixed output depends only on its name and hash. So if a user changes the URL and
//! forgets the hash, Nix finds the old file and never notices. To catch this, each fixed-output
//! derivation has an *origin*: a cache key that stands for its URL, script and other attributes. A
//! successful download is cached under its origin. An output that is in the store but came from
//! another origin is downloaded again, which either confirms the hash or reports a mismatch.

use std::collections::{BTreeSet, HashMap};

use bstr::{BString, ByteSlice};
use store_core::{Derivation, DerivationOutput, Result, STORE_DIR, StorePath};

use crate::Builder;

/// The number of characters in the hash part of a store path.
const STORE_HASH_LENGTH: usize = 32;
/// The number of characters after the slash in a placeholder for an output that has no path yet.
const PLACEHOLDER_LENGTH: usize = 52;

/// Returns the origin of a fixed-output derivation whose hash a person has written. Returns `None`
/// for any other derivation, such as a Debian package whose hash comes from the lock file.
pub(crate) fn origin_of(builder: &Builder, derivation: &Derivation) -> Result<Option<StorePath>> {
    let is_fixed_output = matches!(derivation.outputs.get("out"), Some(DerivationOutput::Fixed(_)));
    if !is_fixed_output || builder.packages.has_pinned_hash(derivation) {
        return Ok(None);
    }
    // Upgrading a tool such as curl does not change what is downloaded, so the hashes in store
    // paths are left out of the origin. Editing the download script may change it, so a source file
    // on the builder's command line keeps its hash.
    let normalise_argument = |argument: &BString| {
        let is_script =
            derivation.input_sources.iter().any(|source| *argument == source.to_string());
        if is_script { argument.clone() } else { without_hashes(argument) }
    };
    let origin = Derivation {
        name: derivation.name.clone(),
        outputs: derivation.outputs.clone(),
        system: "origin".into(),
        builder: normalise_argument(&derivation.builder),
        args: derivation.args.iter().map(normalise_argument).collect(),
        env: derivation
            .env
            .iter()
            .map(|(name, value)| (name.clone(), without_hashes(value)))
            .collect(),
        ..Derivation::default()
    };
    Ok(Some(origin.path(&origin.to_aterm())?))
}

/// Whether `output` is in the store and can be used as the result of a download from `origin`.
pub(crate) fn matches_origin(
    builder: &Builder,
    origin: &StorePath,
    output: &StorePath,
) -> Result<bool> {
    if !builder.store.contains(output)? {
        return Ok(false);
    }
    if builder.store.cache().realisation(origin)?.is_some() {
        return Ok(true);
    }
    // An object without a deriver was added with `store add`, for example because downloading it
    // needs a login. Such an object is trusted.
    let Some(deriver) = builder.store.info(output)?.deriver else { return Ok(true) };
    let Ok(deriver) = builder.store.read_derivation(&deriver) else { return Ok(false) };
    Ok(origin_of(builder, &deriver)?.is_none_or(|earlier_origin| earlier_origin == *origin))
}

/// Finds the downloads in a derivation's graph that have to be repeated before its existing outputs can
/// be trusted. This is needed because an input-addressed path does not change with the URL of an input.
#[derive(Default)]
pub(crate) struct ChangedFetches {
    /// The answer for each derivation that has been visited.
    by_derivation: HashMap<StorePath, BTreeSet<StorePath>>,
}

/// An item on the stack of the depth-first search in [`ChangedFetches::find`].
enum SearchItem {
    Visit(StorePath),
    /// The inputs have all been visited, and their answers can be combined.
    Combine {
        path: StorePath,
        inputs: Vec<StorePath>,
    },
}

impl ChangedFetches {
    /// Returns the fixed-output derivations, among `target` and its transitive inputs, whose output is
    /// missing or came from another origin.
    pub(crate) fn find(
        &mut self,
        builder: &Builder,
        target: &StorePath,
    ) -> Result<&BTreeSet<StorePath>> {
        let mut stack = vec![SearchItem::Visit(target.clone())];
        while let Some(item) = stack.pop() {
            match item {
                SearchItem::Visit(path) if self.by_derivation.contains_key(&path) => {}
                SearchItem::Visit(path) => self.visit(builder, path, &mut stack)?,
                SearchItem::Combine { path, inputs } => {
                    let changed = inputs
                        .iter()
                        .flat_map(|input| &self.by_derivation[input])
                        .cloned()
                        .collect();
                    self.by_derivation.insert(path, changed);
                }
            }
        }
        Ok(&self.by_derivation[target])
    }

    fn visit(
        &mut self,
        builder: &Builder,
        path: StorePath,
        stack: &mut Vec<SearchItem>,
    ) -> Result<()> {
        let derivation = builder.store.read_derivation(&path)?;
        let output =
            builder.existing_outputs(&derivation)?.and_then(|outputs| outputs.into_values().next());
        if let Some(origin) = origin_of(builder, &derivation)? {
            let is_current = match &output {
                Some(output) => matches_origin(builder, &origin, output)?,
                None => false,
            };
            let changed = if is_current { BTreeSet::new() } else { BTreeSet::from([path.clone()]) };
            self.by_derivation.insert(path, changed);
            return Ok(());
        }
        // If this exact derivation built the output, then it did so from exactly these downloads.
        if let Some(output) = &output
            && builder.store.info(output)?.deriver.as_ref() == Some(&path)
        {
            self.by_derivation.insert(path, BTreeSet::new());
            return Ok(());
        }
        let inputs: Vec<_> = derivation.input_derivations.into_keys().collect();
        stack.push(SearchItem::Combine { path, inputs: inputs.clone() });
        stack.extend(inputs.into_iter().map(SearchItem::Visit));
        Ok(())
    }
}

/// Removes from `text` the hashes of store paths, and the placeholders that stand for store paths.
fn without_hashes(text: &BString) -> BString {
    let is_hash_character = |byte: &&u8| byte.is_ascii_digit() || byte.is_ascii_lowercase();
    let mut result = BString::default();
    for part in text.split_inclusive(|byte| *byte == b'/') {
        let hash_length = part.iter().take_while(is_hash_character).count();
        let is_hash = match result.strip_suffix(b"/") {
            Some(before) if hash_length == STORE_HASH_LENGTH => before.ends_with_str(STORE_DIR),
            // A placeholder's slash starts a word. In a URL, a letter, a digit or a slash comes before it.
            Some(before) if hash_length == PLACEHOLDER_LENGTH => {
                !before.last().is_some_and(|byte| byte.is_ascii_alphanumeric() || *byte == b'/')
            }
            _ => false,
        };
        result.extend_from_slice(if is_hash { &part[hash_length..] } else { part });
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_are_removed_from_store_paths_and_placeholders_but_not_from_urls() {
        let check = |text: &str, expected: &str| assert_eq!(without_hashes(&text.into()), expected);
        let hash = "a".repeat(STORE_HASH_LENGTH);
        let placeholder = "b".repeat(PLACEHOLDER_LENGTH);
        check(&format!("{STORE_DIR}/{hash}-curl/bin"), &format!("{STORE_DIR}/-curl/bin"));
        check(&format!("cp /{placeholder}/file"), "cp //file");
        for url in [format!("https://host/{hash}"), format!("https://host/{placeholder}")] {
            check(&url, &url);
        }
    }
}
