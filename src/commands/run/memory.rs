//! `--cache`: the key of a command, and the object that holds what it has printed and made.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use store_core::{
    CancellationToken, Context, Digest, FileType, HistoryKey, Listing, Result, Source, Store,
    StorePath, build_text_path,
};
use store_driver::Flakiness;

use super::environment::Environment;
use super::inputs::{Copies, Input};
use super::{Call, WORK, streams};

const MODES: &str = "modes";
/// It changes with what a command sees, and with the layout of the object.
const VERSION: &str = "3";

pub(super) struct Memory<'a> {
    environment: &'a Environment,
    store: &'a Store,
    call: &'a Call<'a>,
    /// For a run whose two streams were kept apart, and for one that had them in one pipe.
    keys: [StorePath; 2],
}

impl<'a> Memory<'a> {
    /// `digests` has one for each input, and `typed` is that of standard input.
    pub(super) fn new(
        environment: &'a Environment,
        store: &'a Store,
        call: &'a Call<'a>,
        digests: &[Digest],
        typed: Option<Digest>,
    ) -> Self {
        let mut hasher = blake3::Hasher::new();
        let mut add = |list: Vec<&[u8]>| {
            hasher.update(&list.len().to_le_bytes());
            list.iter().for_each(|part| _ = hasher.update(blake3::hash(part).as_bytes()));
        };
        let objects = [&environment.variables, &environment.root];
        add(vec![VERSION.as_bytes(), objects[0].digest(), objects[1].digest()]);
        add(call.command.iter().map(|word| word.as_bytes()).collect());
        for (name, value) in BTreeMap::from_iter(call.variables.iter().cloned()) {
            add(vec![name.as_bytes(), value.as_bytes()]);
        }
        add(Vec::new());
        for places in [&call.inputs, &call.outputs] {
            add(places.iter().map(|place| place.inside.as_os_str().as_bytes()).collect());
        }
        add(digests.iter().chain(&typed).map(|digest| &digest.0[..]).collect());
        // An untouched copy is not kept, if it would go back to where it is from.
        let pairs = call
            .inputs
            .iter()
            .flat_map(|input| call.outputs.iter().map(move |output| (&input.host, &output.host)));
        add(vec![&Vec::from_iter(
            pairs.map(|(a, b)| u8::from(a.starts_with(b) || b.starts_with(a))),
        )]);
        let keys = [0, 1].map(|is_joined| {
            let digest = hasher.clone().update(&[is_joined]).finalize();
            build_text_path("command", digest.as_bytes(), []).expect("the name is valid")
        });
        Self { environment, store, call, keys }
    }

    /// Streams that were kept apart can be joined, but not the other way round.
    pub(super) fn recall(&self) -> Result<Option<StorePath>> {
        let (builder, is_cancelled) =
            (self.environment.session().builder()?, CancellationToken::new());
        if self.passes_since_failure()?.is_some() {
            return Ok(None);
        }
        let keys = self.keys[..=usize::from(streams::are_joined())].iter().rev();
        keys.map(|key| builder.remembered(key, "the command's result", &is_cancelled))
            .find_map(Result::transpose)
            .transpose()
    }

    /// Learns from the caches whether the command has failed on another host.
    pub(super) fn fetch_failures(&self) -> Result<()> {
        self.environment.session().builder()?.fetch_failures(&self.history_key());
        Ok(())
    }

    /// Invalidates every earlier pass of the command.
    pub(super) fn record_failure(&self) -> Result<()> {
        self.store
            .update_failure_history(&self.history_key(), |history| history.add_failure(""))?;
        self.keys.iter().try_for_each(|key| self.store.remove_realisation(key))
    }

    /// Counts a pass, and returns whether it is flaky. A flaky pass must not be remembered.
    pub(super) fn record_pass(&self) -> Result<Flakiness> {
        self.store.update_failure_history(&self.history_key(), |history| history.add_pass(""))?;
        Ok(Flakiness::new(self.passes_since_failure()?))
    }

    fn passes_since_failure(&self) -> Result<Option<u32>> {
        Ok(self.store.failure_history(&self.history_key())?.passes_since_failure(|_| true))
    }

    /// Both of the command's keys share one history.
    fn history_key(&self) -> HistoryKey {
        HistoryKey::of(&self.keys[0])
    }

    /// What is to be kept of `folder`, in which the command has run on `copies`.
    pub(super) fn gather(&self, folder: &Path, copies: &Copies) -> Result<Source> {
        let outputs = Vec::from_iter(
            self.call.outputs.iter().map(|it| (Path::new(WORK).join(&it.inside), &it.host)),
        );
        let keeps = |path: &Path| {
            let Some((rest, host)) =
                outputs.iter().find_map(|(it, host)| Some((path.strip_prefix(it).ok()?, host)))
            else {
                return !path.starts_with(WORK)
                    || outputs.iter().any(|(it, _)| it.starts_with(path));
            };
            let (copy, target) = (folder.join(path), PathBuf::from_iter(host.iter().chain(rest)));
            !copy.symlink_metadata().is_ok_and(|it| copies.is_untouched(&copy, &it, &target))
        };
        let mut unusual = Vec::new();
        let mut note = |path: &Path, kind| {
            let is_kept = keeps(path);
            let mode = || {
                Some(folder.join(path).metadata().ok()?.mode() & 0o777)
                    .filter(|it| ![0o644, 0o755].contains(it))
            };
            if let Some(mode) = (is_kept && kind == FileType::Regular && path.starts_with(WORK))
                .then(mode)
                .flatten()
            {
                unusual.extend(
                    [format!("{mode:03o}").as_bytes(), path.as_os_str().as_bytes(), b"\0"].concat(),
                );
            }
            Ok(is_kept)
        };
        Listing::new(folder, Some(&mut note))?;
        fs::write(folder.join(MODES), unusual).path_context("write in", folder)?;
        Source::read(folder, Some(&mut |path, _| Ok(keeps(path))))
    }

    pub(super) fn remember(&self, source: Source) -> Result<()> {
        let object = self.store.add_source("command-result", source)?;
        self.store.note_inputs(
            &object,
            vec![self.environment.variables.clone(), self.environment.root.clone()],
        );
        self.store.add_realisation(
            &self.keys[usize::from(streams::are_joined())],
            &[("out".into(), object)].into(),
        )
    }
}

/// The modes of the files of an object that has them otherwise than 644 or 755.
pub(super) fn modes(kept: &Path) -> Result<HashMap<PathBuf, u32>> {
    let list = fs::read(kept.join(MODES)).path_context("read", kept)?;
    let modes = list.split(|byte| *byte == 0).filter_map(|entry| {
        let (mode, path) = entry.split_at_checked(3)?;
        Some((
            kept.join(OsStr::from_bytes(path)),
            u32::from_str_radix(str::from_utf8(mode).ok()?, 8).ok()?,
        ))
    });
    Ok(modes.collect())
}

pub(super) fn digests(store: &Store, inputs: &[Input<'_>]) -> Result<Vec<Digest>> {
    inputs.iter().map(|input| store.digest_of(&input.listing)).collect()
}
