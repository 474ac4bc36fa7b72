//! The files that go to a remote worker with an action, and the files that come back. An *action*
//! is a command that a cluster runs through Bazel's Remote Execution API, and the *job* is the
//! build or test that this command performs.
//!
//! The client sends its own executable to the worker, so both ends always agree on these formats.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use store_builder::RemoteResult;
use store_core::{
    ClaimedInfo, Context, Error, ErrorCategory, FailureHistory, Result, Store, UnpackedNar,
    transfer,
};

use crate::nar::compressed_nar;
use crate::narinfo::NarInfo;

/// The input directory that has a compressed NAR for each store object that the job needs.
pub(super) const INPUTS_DIRECTORY: &str = "inputs";
/// The input file that has the [`ActionManifest`].
pub(super) const MANIFEST_FILE: &str = "manifest.json";
/// The output file that has the compressed NARs of the job's outputs, one after another.
pub(super) const OBJECTS_FILE: &str = "objects";
/// The output file that has the [`WorkerResult`].
pub(super) const RESULT_FILE: &str = "receipt.json";

const READ_BUFFER_SIZE: usize = 128 << 10;

/// Tells a worker what to do. The type of the job is a parameter so that the client can pass a reference.
#[derive(Serialize, Deserialize)]
pub(super) struct ActionManifest<Job> {
    #[serde(rename = "order")]
    pub job: Job,
    /// The text of a narinfo for each file in [`INPUTS_DIRECTORY`].
    #[serde(rename = "objects")]
    pub narinfos: Vec<String>,
    /// The store directory to use on the worker. Without one, the worker uses a temporary store.
    #[serde(rename = "root")]
    pub store_directory: Option<String>,
    /// The action's timeout, if the client has set one.
    pub timeout: Option<Duration>,
}

/// Tells the client how a job has ended. It is the serialised form of the builder's result.
#[derive(Serialize, Deserialize)]
pub(super) struct WorkerResult {
    /// The name and the narinfo text of each output, in the order of their NARs in [`OBJECTS_FILE`].
    outputs: Vec<(String, String)>,
    failure: Option<WorkerError>,
    /// Whether the outputs were already in the worker's store, so that the job did not have to run.
    is_cached: bool,
    /// For a test, the records of its earlier failures, updated with this run.
    histories: Vec<FailureHistory>,
    /// Whether the test has passed although the same inputs have failed before.
    is_flaky: bool,
    /// Whether the worker could not create a sandbox as the root user. The job might succeed as another
    /// user.
    pub failed_as_root: bool,
}

/// The parts of an [`Error`] that are sent to the client.
#[derive(Serialize, Deserialize)]
struct WorkerError {
    #[serde(with = "SerialisedCategory")]
    category: ErrorCategory,
    message: String,
    hint: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ErrorCategory")]
enum SerialisedCategory {
    Failure,
    Input,
    Host,
}

impl WorkerResult {
    /// Writes the NARs of the job's outputs to `objects_file`, and describes them. This runs on the worker.
    /// `store` is `None` if the worker has failed before it could open a store.
    pub(super) fn pack(
        store: Option<&Store>,
        result: RemoteResult,
        objects_file: &Path,
    ) -> Result<Self> {
        let mut file = File::create(objects_file).path_context("create", objects_file)?;
        let mut outputs = Vec::new();
        if let Some(store) = store {
            for (name, object) in result.outputs {
                let claim = ClaimedInfo::of(store.info(&object)?)?;
                let nar = compressed_nar(store, &object, claim.nar_size)?;
                file.write_all(&nar).path_context("write", objects_file)?;
                outputs.push((name, describe_nar(claim, nar.len() as u64).to_text()));
            }
        }
        Ok(Self {
            outputs,
            failure: result.failure.map(|Error { category, message, hint, .. }| WorkerError {
                category,
                message,
                hint,
            }),
            is_cached: result.is_cache_hit,
            histories: result.histories,
            is_flaky: result.is_flaky,
            failed_as_root: false,
        })
    }

    /// Adds the job's outputs from `objects_file` to the store. This runs on the client.
    pub(super) fn unpack(self, store: &Store, objects_file: &Path) -> Result<RemoteResult> {
        let mut file = File::open(objects_file).path_context("read", objects_file)?;
        let mut outputs = BTreeMap::new();
        let mut unpacked = Vec::new();
        let mut offset = 0_u64;
        for (name, narinfo) in self.outputs {
            let NarInfo { claim, file_size, .. } = parse_narinfo(&narinfo)?;
            let size = file_size.unwrap_or(0);
            file.seek(SeekFrom::Start(offset)).path_context("read", objects_file)?;
            unpacked.push(unpack_compressed_nar(store, &claim, (&file).take(size))?);
            offset = offset.saturating_add(size);
            outputs.insert(name, claim.path);
        }
        transfer::register_unpacked(store, unpacked)?;
        let failure = self.failure.map(|WorkerError { category, message, hint }| {
            let error = Error { hint, ..Error::new(category, message) };
            // Without this, the user would look for the problem on the client's host.
            if category == ErrorCategory::Host { error.during("on the worker") } else { error }
        });
        Ok(RemoteResult {
            outputs,
            failure,
            is_cache_hit: self.is_cached,
            histories: self.histories,
            is_flaky: self.is_flaky,
        })
    }
}

/// Creates the narinfo for a NAR that is compressed with zstd to `compressed_size` bytes.
pub(super) fn describe_nar(claim: ClaimedInfo, compressed_size: u64) -> NarInfo {
    let file_name = NarInfo::file_name(&claim.path).replace("narinfo", "nar.zst");
    NarInfo { file_size: Some(compressed_size), ..NarInfo::new(claim, file_name, "zstd") }
}

pub(super) fn parse_narinfo(text: &str) -> Result<NarInfo> {
    NarInfo::parse(text.as_bytes()).map_err(Error::host)
}

/// Unpacks a NAR that is compressed with zstd, and checks it against `claim`. The object is not registered yet.
pub(super) fn unpack_compressed_nar(
    store: &Store,
    claim: &ClaimedInfo,
    compressed: impl Read,
) -> Result<UnpackedNar> {
    let nar = zstd::Decoder::with_buffer(BufReader::with_capacity(READ_BUFFER_SIZE, compressed))
        .context("decompress")?;
    transfer::unpack_nar(store, claim, nar)
        .map_err(|error| error.with_category(ErrorCategory::Host).during(claim.path.name()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::TestStore;

    #[test]
    fn the_outputs_and_the_error_of_a_job_reach_the_client() {
        let worker = TestStore::new();
        let library = worker.add_built("library", "code", &[], &[]);
        let app = worker.add_built("app", "more code", &[&library], &[]);
        let outputs = BTreeMap::from([("bin".into(), app), ("lib".into(), library)]);
        let result = RemoteResult {
            outputs: outputs.clone(),
            ..RemoteResult::failed(Error::host("no KVM").hint("enable it"))
        };
        let objects_file = worker.temporary_path();
        let json =
            serde_json::to_vec(&WorkerResult::pack(Some(&worker), result, &objects_file).unwrap())
                .unwrap();

        let client = TestStore::new();
        let result = serde_json::from_slice::<WorkerResult>(&json)
            .unwrap()
            .unpack(&client, &objects_file)
            .unwrap();
        assert_eq!(result.outputs, outputs);
        assert!(outputs.values().all(|output| client.contains(output).unwrap()));
        let error = result.failure.unwrap();
        assert_eq!(error.category, ErrorCategory::Host);
        assert_eq!(error.to_string(), "on the worker: no KVM\nhint: enable it");
    }
}
