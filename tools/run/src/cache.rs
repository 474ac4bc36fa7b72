//! The cache of `store run --cache`: the cache key of a command, and the store object that holds its result.
//!
//! `store run` runs one command in a sandbox, on copies of the input files that the user has declared.
//!
//! A cached result contains what the command printed, its coverage counters, and those of its output
//! files that it created or changed. Only successful runs are cached. Failures go into a failure
//! history, which keeps a flaky command from being cached again until it has passed several times.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use store_builder::Builder;
use store_core::{
    CancellationToken, Context, Digest, FileListing, FileType, HashedFiles, HistoryKey, Result,
    Store, StorePath, build_text_path,
};
use store_driver::Flakiness;

use crate::environment::RunEnvironment;
use crate::inputs::{InputCopies, ListedInput};
use crate::invocation::Invocation;
use crate::streams;

/// The name of the command's work directory, both in a run's scratch directory and in a cached result.
pub(crate) const WORK_DIRECTORY: &str = "work";
/// The file in a cached result that lists the outputs whose mode is neither 644 nor 755, because a store
/// object cannot record other modes. Each entry is three octal digits, a path, and a NUL.
const MODES_FILE: &str = "modes";
/// Part of every cache key. Change it when the sandbox or the layout of a cached result changes.
const FORMAT_VERSION: &str = "3";
/// A failure history counts passes and failures for each named part of a test. A command has only
/// one part, which gets the empty name.
const WHOLE_COMMAND: &str = "";

/// The software outside the store that can influence a command's result.
pub(crate) struct HostIdentity {
    /// The release and the build of the kernel, which a sandbox shares with the host. For a command in a
    /// virtual machine, this identifies that machine instead.
    kernel: String,
    /// The hash of the sources of `store`, which decide how the sandbox is set up.
    source_hash: &'static str,
}

impl HostIdentity {
    /// `guest` is the output of the derivation of the command's virtual machine, if it has one.
    pub(crate) fn current(source_hash: &'static str, guest: Option<StorePath>) -> Self {
        if let Some(guest) = guest {
            return Self { kernel: guest.to_string(), source_hash };
        }
        let read =
            |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
        Self { kernel: read("osrelease") + &read("version"), source_hash }
    }
}

/// The cached result and the failure history of one command with one set of inputs.
pub(crate) struct CommandCache<'a> {
    store: &'a Store,
    environment: &'a RunEnvironment,
    invocation: &'a Invocation<'a>,
    /// The cache key for a run in which standard output and standard error were recorded separately.
    separate_streams_key: StorePath,
    /// The cache key for a run in which both streams shared one pipe.
    joined_streams_key: StorePath,
}

impl<'a> CommandCache<'a> {
    /// `input_digests` has one digest for each of the invocation's inputs.
    pub(crate) fn new(
        store: &'a Store,
        host: &HostIdentity,
        environment: &'a RunEnvironment,
        invocation: &'a Invocation<'a>,
        input_digests: &[Digest],
        stdin_digest: Option<Digest>,
    ) -> Self {
        let objects = [&environment.search_paths, &environment.rootfs];
        let command_line = environment.command_line(invocation);
        let hasher =
            hash_command(host, objects, &command_line, invocation, input_digests, stdin_digest);
        let key = |are_streams_joined: bool| {
            let digest = hasher.clone().update(&[u8::from(are_streams_joined)]).finalize();
            build_text_path("command", digest.as_bytes(), []).expect("the name is valid")
        };
        Self {
            store,
            environment,
            invocation,
            separate_streams_key: key(false),
            joined_streams_key: key(true),
        }
    }

    /// Returns the cached result, from the store or from a binary cache. A flaky command has none.
    pub(crate) fn look_up(&self, builder: &Builder) -> Result<Option<StorePath>> {
        if self.passes_since_failure()?.is_some() {
            return Ok(None);
        }
        let find =
            |key| builder.cached_object(key, "the command's result", &CancellationToken::new());
        // Separate streams can be replayed to one destination, but joined streams cannot be separated.
        if streams::are_joined()
            && let Some(result) = find(&self.joined_streams_key)?
        {
            return Ok(Some(result));
        }
        find(&self.separate_streams_key)
    }

    /// Asks the binary caches whether the command has failed on another host.
    pub(crate) fn download_failures(&self, builder: &Builder) {
        builder.fetch_failures(&self.history_key());
    }

    /// Counts a failure, and invalidates every cached result of the command.
    pub(crate) fn record_failure(&self) -> Result<()> {
        let cache = self.store.cache();
        cache.update_failure_history(&self.history_key(), |history| {
            history.add_failure(WHOLE_COMMAND);
        })?;
        cache.invalidate(&self.separate_streams_key)?;
        cache.invalidate(&self.joined_streams_key)
    }

    /// Counts a pass, and returns whether the command is still flaky. A flaky pass must not be cached.
    pub(crate) fn record_pass(&self) -> Result<Flakiness> {
        let cache = self.store.cache();
        cache.update_failure_history(&self.history_key(), |history| {
            history.add_pass(WHOLE_COMMAND);
        })?;
        Ok(Flakiness::new(self.passes_since_failure()?))
    }

    /// Selects the files to cache from `run_directory`, in which the command has run on `copies`.
    pub(crate) fn collect_result(
        &self,
        run_directory: &Path,
        copies: &InputCopies,
    ) -> Result<HashedFiles> {
        // Each output's path relative to the run directory, and its path on the host.
        let outputs: Vec<_> = self
            .invocation
            .outputs
            .iter()
            .map(|output| (Path::new(WORK_DIRECTORY).join(&output.relative), &output.host))
            .collect();
        let is_cached = |path: &Path| {
            for (output, host_path) in &outputs {
                if let Ok(rest) = path.strip_prefix(output) {
                    // An unchanged input that would be copied back onto itself need not be stored.
                    let copy = run_directory.join(path);
                    let target: PathBuf = host_path.iter().chain(rest).collect();
                    let metadata = copy.symlink_metadata();
                    return !metadata
                        .is_ok_and(|metadata| copies.is_unchanged(&copy, &metadata, &target));
                }
            }
            let is_parent_of_output = outputs.iter().any(|(output, _)| output.starts_with(path));
            !path.starts_with(WORK_DIRECTORY) || is_parent_of_output
        };

        // The list of modes is itself part of the result, so it is written in a pass of its own.
        let mut modes = Vec::new();
        let mut record_mode = |path: &Path, file_type| {
            if !is_cached(path) {
                return Ok(false);
            }
            if file_type == FileType::Regular
                && path.starts_with(WORK_DIRECTORY)
                && let Ok(metadata) = run_directory.join(path).metadata()
                && let mode = metadata.mode() & 0o777
                && ![0o644, 0o755].contains(&mode)
            {
                modes.extend(format!("{mode:03o}").as_bytes());
                modes.extend(path.as_os_str().as_bytes());
                modes.push(0);
            }
            Ok(true)
        };
        FileListing::new(run_directory, Some(&mut record_mode))?;
        fs::write(run_directory.join(MODES_FILE), modes).path_context("write in", run_directory)?;
        HashedFiles::read(run_directory, Some(&mut |path, _| Ok(is_cached(path))))
    }

    /// Adds the files from [`collect_result`](Self::collect_result) to the store, under the cache key.
    pub(crate) fn store_result(&self, files: HashedFiles) -> Result<()> {
        let result = self.store.add_source("command-result", files)?;
        let RunEnvironment { search_paths, rootfs, .. } = self.environment;
        let cache = self.store.cache();
        cache.set_inputs(&result, vec![search_paths.clone(), rootfs.clone()]);
        let key = if streams::are_joined() {
            &self.joined_streams_key
        } else {
            &self.separate_streams_key
        };
        cache.add_object(key, &result)
    }

    /// Returns `None` unless the command has failed recently enough to count as flaky.
    fn passes_since_failure(&self) -> Result<Option<u32>> {
        Ok(self.store.cache().failure_history(&self.history_key())?.passes_since_failure(|_| true))
    }

    /// Both cache keys of the command share one failure history.
    fn history_key(&self) -> HistoryKey {
        HistoryKey::of(&self.separate_streams_key)
    }
}

/// Hashes everything that can influence the command's result.
fn hash_command(
    host: &HostIdentity,
    [search_paths, rootfs]: [&StorePath; 2],
    command_line: &[OsString],
    invocation: &Invocation<'_>,
    input_digests: &[Digest],
    stdin_digest: Option<Digest>,
) -> blake3::Hasher {
    let mut hasher = blake3::Hasher::new();
    // Hashing each list's length and each item's hash keeps the boundaries between items unambiguous.
    let mut add_list = |items: Vec<&[u8]>| {
        hasher.update(&items.len().to_le_bytes());
        for item in items {
            hasher.update(blake3::hash(item).as_bytes());
        }
    };
    add_list(vec![FORMAT_VERSION.as_bytes(), search_paths.digest(), rootfs.digest()]);
    add_list(vec![host.kernel.as_bytes(), host.source_hash.as_bytes()]);
    add_list(command_line.iter().map(|argument| argument.as_bytes()).collect());
    for (name, value) in BTreeMap::from_iter(invocation.variables.iter().cloned()) {
        add_list(vec![name.as_bytes(), value.as_bytes()]);
    }
    // An empty list marks the end of the variables.
    add_list(Vec::new());
    for paths in [&invocation.inputs, &invocation.outputs] {
        add_list(paths.iter().map(|path| path.relative.as_os_str().as_bytes()).collect());
    }
    add_list(input_digests.iter().chain(&stdin_digest).map(|digest| &digest.0[..]).collect());

    // A result lacks the unchanged inputs that would be copied back onto themselves. So it is valid only
    // for runs in which the same inputs and outputs overlap on the host.
    let mut overlaps = Vec::new();
    for input in &invocation.inputs {
        for output in &invocation.outputs {
            let overlap =
                input.host.starts_with(&output.host) || output.host.starts_with(&input.host);
            overlaps.push(u8::from(overlap));
        }
    }
    add_list(vec![&overlaps]);
    hasher
}

/// Returns the mode of each file in a cached result that had a mode other than 644 or 755.
pub(crate) fn read_modes(result: &Path) -> Result<HashMap<PathBuf, u32>> {
    let list = fs::read(result.join(MODES_FILE)).path_context("read", result)?;
    let modes = list.split(|byte| *byte == 0).filter_map(|entry| {
        let (mode, path) = entry.split_at_checked(3)?;
        let mode = u32::from_str_radix(str::from_utf8(mode).ok()?, 8).ok()?;
        Some((result.join(OsStr::from_bytes(path)), mode))
    });
    Ok(modes.collect())
}

/// Hashes the contents of each input.
pub(crate) fn input_digests(store: &Store, inputs: &[ListedInput<'_>]) -> Result<Vec<Digest>> {
    inputs.iter().map(|input| store.cache().tree_digest(&input.listing)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_key_depends_on_the_kernel_and_on_the_sources_of_store() {
        let object = build_text_path("object", b"", []).unwrap();
        let invocation = Invocation {
            command: &["true".into()],
            program: None,
            variables: Vec::new(),
            secrets: Vec::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            reads_stdin: false,
        };
        let hash = |kernel: &str, source_hash| {
            let host = HostIdentity { kernel: kernel.into(), source_hash };
            hash_command(&host, [&object; 2], invocation.command, &invocation, &[], None).finalize()
        };
        assert_eq!(hash("6.1", "a"), hash("6.1", "a"));
        assert_ne!(hash("6.1", "a"), hash("6.2", "a"));
        assert_ne!(hash("6.1", "a"), hash("6.1", "b"));
        assert!(HostIdentity::current("a", None).kernel.starts_with(char::is_numeric));
    }
}
