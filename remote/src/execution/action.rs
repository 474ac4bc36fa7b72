//! Turns a build or a test into an action of the Remote Execution API: a command and a tree of input files.
//!
//! The build or test is called the *job*. The tree has the running `store` executable in
//! `program/`, the NARs of the job's inputs in `inputs/`, and a manifest that describes the job.
//! The tree is the same on every host, so that hosts can share the cluster's action cache.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::{self, Command};

use bazel_remote_apis::google::protobuf;
use prost::Message;
use serde::Serialize;
use store_core::{ClaimedInfo, Context, Result, Store, StorePath};

use super::action_files::{
    ActionManifest, INPUTS_DIRECTORY, MANIFEST_FILE, OBJECTS_FILE, RESULT_FILE, describe_nar,
};
use super::api::{self, Digest, Directory, DirectoryNode, FileNode, Platform, platform};
use super::blobs::Blob;
use super::settings::ClusterSettings;

const PROGRAM_DIRECTORY: &str = "program";
const DYNAMIC_LOADER: &str = "ld-linux-x86-64.so.2";

pub(super) struct Action {
    /// The digest of the `Action` message, which identifies the action to the cluster.
    pub digest: Digest,
    /// Every blob that the cluster needs in its storage to run the action.
    pub blobs: Vec<Blob>,
}

impl Action {
    /// Creates the action that runs `job`. `inputs` is the closure of everything that the job needs.
    pub(super) fn new(
        store: &Store,
        settings: &ClusterSettings,
        program: &WorkerProgram,
        job: &impl Serialize,
        inputs: &BTreeSet<StorePath>,
        may_cache: bool,
    ) -> Result<Self> {
        let mut nars = BTreeMap::new();
        let mut narinfos = Vec::new();
        for object in inputs {
            let info = store.info(object)?;
            let nar = Blob::for_object(store, &info)?;
            // The deriver of an object can differ between hosts, and must not change the action.
            let narinfo = describe_nar(
                ClaimedInfo { deriver: None, ..ClaimedInfo::of(info)? },
                nar.size() as u64,
            );
            narinfos.push(narinfo.to_text());
            nars.insert(narinfo.url, nar);
        }
        let manifest = ActionManifest {
            job,
            narinfos,
            store_directory: settings.worker_store.clone(),
            timeout: settings.timeout,
        };
        let manifest =
            Blob::new(serde_json::to_vec(&manifest).expect("a manifest can be serialised"));

        let mut blobs = BlobList::default();
        // The protocol requires the entries of a directory to be sorted by name.
        let directories = vec![
            blobs.add_directory(INPUTS_DIRECTORY, nars, FileMode::Regular),
            blobs.add_directory(PROGRAM_DIRECTORY, program.files.clone(), FileMode::Executable),
        ];
        let files = vec![blobs.add_file(MANIFEST_FILE.into(), manifest, FileMode::Regular)];
        let input_root = Directory { files, directories, ..Directory::default() };

        let platform = platform(settings);
        let outputs = vec![OBJECTS_FILE.to_owned(), RESULT_FILE.to_owned()];
        #[expect(
            deprecated,
            reason = "servers before version 2.2 read only `output_files` and this `platform`"
        )]
        let command = api::Command {
            arguments: program.command_line(),
            output_files: outputs.clone(),
            output_paths: outputs,
            platform: platform.clone(),
            ..api::Command::default()
        };
        let action = api::Action {
            command_digest: Some(blobs.add_message(&command)),
            input_root_digest: Some(blobs.add_message(&input_root)),
            timeout: settings.timeout.map(|timeout| protobuf::Duration {
                seconds: timeout.as_secs().max(1) as i64,
                nanos: 0,
            }),
            do_not_cache: !may_cache,
            platform,
            ..api::Action::default()
        };
        Ok(Self { digest: blobs.add_message(&action), blobs: blobs.0 })
    }
}

/// Returns the platform properties in the sorted order that the protocol requires.
fn platform(settings: &ClusterSettings) -> Option<Platform> {
    if settings.properties.is_empty() {
        return None;
    }
    let mut properties = settings.properties.clone();
    properties.sort();
    let properties = properties.into_iter().map(|(name, value)| platform::Property { name, value });
    Some(Platform { properties: properties.collect() })
}

/// Collects the blobs of an action while its messages are put together.
#[derive(Default)]
struct BlobList(Vec<Blob>);

#[derive(Clone, Copy, PartialEq)]
enum FileMode {
    Regular,
    Executable,
}

impl BlobList {
    fn add(&mut self, blob: Blob) -> Digest {
        let digest = blob.digest.clone();
        self.0.push(blob);
        digest
    }

    fn add_message(&mut self, message: &impl Message) -> Digest {
        self.add(Blob::new(message.encode_to_vec()))
    }

    fn add_file(&mut self, name: String, contents: Blob, mode: FileMode) -> FileNode {
        FileNode {
            name,
            digest: Some(self.add(contents)),
            is_executable: mode == FileMode::Executable,
            ..FileNode::default()
        }
    }

    fn add_directory(
        &mut self,
        name: &str,
        files: BTreeMap<String, Blob>,
        mode: FileMode,
    ) -> DirectoryNode {
        let files =
            files.into_iter().map(|(name, contents)| self.add_file(name, contents, mode)).collect();
        DirectoryNode {
            name: name.into(),
            digest: Some(self.add_message(&Directory { files, ..Directory::default() })),
        }
    }
}

/// The running program and its shared libraries. Both are sent, so a worker needs no libraries of its own.
pub(super) struct WorkerProgram {
    /// The contents of each file, by its name.
    files: BTreeMap<String, Blob>,
}

impl WorkerProgram {
    pub(super) fn current() -> Result<Self> {
        // This path leads to the running executable even if its file has since been replaced.
        let executable = format!("/proc/{}/exe", process::id());
        // With this variable, the dynamic loader lists the libraries and exits, as it does for `ldd`. A
        // statically linked program prints its version instead.
        let output = Command::new(&executable)
            .arg("--version")
            .env_remove("LD_PRELOAD")
            .env("LD_TRACE_LOADED_OBJECTS", "1")
            .output()
            .context("list this program's libraries")?;
        let listing = String::from_utf8_lossy(&output.stdout);
        let mut files = BTreeMap::new();
        for (name, path) in
            listing.lines().filter_map(parse_library_line).chain([("store", &*executable)])
        {
            files.insert(
                name.to_owned(),
                Blob::new(fs::read(path).path_context("read", path.as_ref())?),
            );
        }
        Ok(Self { files })
    }

    fn command_line(&self) -> Vec<String> {
        let mut arguments = Vec::new();
        if self.files.contains_key(DYNAMIC_LOADER) {
            arguments.push(format!("./{PROGRAM_DIRECTORY}/{DYNAMIC_LOADER}"));
            arguments.extend(["--library-path".into(), PROGRAM_DIRECTORY.into()]);
        }
        arguments.extend([format!("./{PROGRAM_DIRECTORY}/store"), "worker".into()]);
        arguments
    }
}

/// Returns the file name and the path in a line `NAME => PATH (ADDRESS)`, or in the dynamic loader's own
/// line `PATH (ADDRESS)`. Returns `None` for a library that has no file, such as the vDSO.
fn parse_library_line(line: &str) -> Option<(&str, &str)> {
    let (line, _address) = line.trim().rsplit_once(" (")?;
    let (name, path) = line.split_once(" => ").unwrap_or((line, line));
    path.starts_with('/').then_some((name.rsplit('/').next()?, path))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::TestStore;

    /// Creates the action for a job whose only input is a file with `contents`, in a new store.
    fn action(settings: &ClusterSettings, contents: &str, may_cache: bool) -> (Action, TestStore) {
        let store = TestStore::new();
        let program = WorkerProgram { files: [("store".into(), Blob::new("program"))].into() };
        let inputs = [store.add_source("input", contents)].into();
        (Action::new(&store, settings, &program, &"job", &inputs, may_cache).unwrap(), store)
    }

    fn with_properties(names: [&str; 2]) -> ClusterSettings {
        ClusterSettings {
            properties: names.map(|name| (name.into(), "1".into())).into(),
            ..ClusterSettings::default()
        }
    }

    #[test]
    fn the_digest_depends_on_the_inputs_but_not_on_the_store_or_the_order_of_flags() {
        let digest = |names, contents, may_cache| {
            action(&with_properties(names), contents, may_cache).0.digest
        };
        let original = digest(["a", "b"], "text", true);
        assert_eq!(digest(["b", "a"], "text", true), original);
        assert_ne!(digest(["a", "c"], "text", true), original);
        assert_ne!(digest(["a", "b"], "other text", true), original);
        assert_ne!(digest(["a", "b"], "text", false), original);
    }

    #[test]
    fn the_blobs_include_the_whole_input_tree() {
        let (action, store) = action(&ClusterSettings::default(), "text", true);
        let contents = |digest: &Option<Digest>| {
            let blob =
                action.blobs.iter().find(|blob| Some(&blob.digest) == digest.as_ref()).unwrap();
            blob.contents(&store).ok().unwrap()
        };
        let message = api::Action::decode(contents(&Some(action.digest.clone()))).unwrap();
        assert_eq!(
            api::Command::decode(contents(&message.command_digest)).unwrap().arguments,
            ["./program/store", "worker"]
        );
        let input_root = Directory::decode(contents(&message.input_root_digest)).unwrap();
        let manifest: ActionManifest<String> =
            serde_json::from_slice(&contents(&input_root.files[0].digest)).unwrap();
        let inputs = Directory::decode(contents(&input_root.directories[0].digest)).unwrap();
        assert!(manifest.narinfos[0].contains(&format!("URL: {}\n", inputs.files[0].name)));
        assert!(!contents(&inputs.files[0].digest).is_empty());
    }

    #[test]
    fn only_libraries_with_a_file_are_sent() {
        assert_eq!(
            parse_library_line("\tlibc.so.6 => /lib/libc.so.6 (0x1)"),
            Some(("libc.so.6", "/lib/libc.so.6"))
        );
        assert_eq!(parse_library_line("\t/lib64/ld.so (0x1)"), Some(("ld.so", "/lib64/ld.so")));
        assert_eq!(parse_library_line("\tlinux-vdso.so.1 (0x1)"), None);
    }
}
