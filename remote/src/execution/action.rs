//! From an order to an action: its command, and the tree of its inputs.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use bazel_remote_apis::google::protobuf;
use prost::Message;
use store_builder::Commission;
use store_core::{Context, Result, Store};

use super::ClusterSettings;
use super::api::{self, Digest, Directory, DirectoryNode, FileNode, Platform, platform};
use super::blobs::Blob;
use super::parcel::{self, INPUTS, MANIFEST, Manifest, OBJECTS, RECEIPT};

const PROGRAM: &str = "program";
const LOADER: &str = "ld-linux-x86-64.so.2";

/// This program, and the libraries that it is linked with, so that a worker needs none of its own.
pub(super) struct Program(BTreeMap<String, Blob>);

pub(super) struct Action {
    pub digest: Digest,
    /// All that the cluster has to have.
    pub blobs: Vec<Blob>,
}

impl Program {
    pub(super) fn ours() -> Result<Self> {
        // It is the file that runs, even if another has taken its name.
        let own = format!("/proc/{}/exe", std::process::id());
        let mut list = Command::new(&own);
        let list = list
            .arg("--version")
            .env_remove("LD_PRELOAD")
            .env("LD_TRACE_LOADED_OBJECTS", "1")
            .output();
        let list = String::from_utf8_lossy(&list.context("list this program's libraries")?.stdout)
            .into_owned();
        // A line is `NAME => PATH (ADDRESS)`, or `PATH (ADDRESS)` for the loader.
        let libraries = list.lines().filter_map(|line| {
            let line = line.trim().rsplit_once(" (")?.0;
            let (name, path) = line.split_once(" => ").unwrap_or((line, line));
            path.starts_with('/').then_some((name.rsplit('/').next()?, path))
        });
        let files = libraries.chain([("store", &*own)]).map(|(name, path)| {
            Ok((name.to_owned(), Blob::of(fs::read(path).path_context("read", path.as_ref())?)))
        });
        files.collect::<Result<_>>().map(Self)
    }

    fn words(&self) -> Vec<String> {
        let loader = [format!("./{PROGRAM}/{LOADER}"), "--library-path".into(), PROGRAM.into()];
        let loader = loader.into_iter().filter(|_| self.0.contains_key(LOADER));
        loader.chain([format!("./{PROGRAM}/store"), "worker".into()]).collect()
    }
}

impl Action {
    pub(super) fn new(
        store: &Store,
        settings: &ClusterSettings,
        program: &Program,
        commission: &Commission<'_>,
    ) -> Result<Self> {
        let (archives, objects) = parcel::archives(store, &commission.inputs)?;
        let manifest = Manifest {
            order: &commission.order,
            objects,
            root: settings.worker_root.clone(),
            timeout: settings.timeout,
        };
        let manifest = Blob::of(serde_json::to_vec(&manifest).expect("a manifest is plain data"));
        let mut blobs = Vec::new();
        let mut add = |blob: Blob| {
            blobs.push(blob);
            blobs.last().map(|blob| blob.digest.clone())
        };
        let mut files = |files: BTreeMap<String, Blob>, is_executable| {
            let node = |(name, blob)| FileNode {
                name,
                digest: add(blob),
                is_executable,
                ..FileNode::default()
            };
            files.into_iter().map(node).collect()
        };
        let folders = [(INPUTS, files(archives, false)), (PROGRAM, files(program.0.clone(), true))];
        let files = files([(MANIFEST.to_owned(), manifest)].into(), false);
        let directories = folders.map(|(name, files)| DirectoryNode {
            name: name.into(),
            digest: add(Blob::of(Directory { files, ..Directory::default() }.encode_to_vec())),
        });
        let top = Directory { files, directories: directories.into(), ..Directory::default() };

        let mut properties = settings.properties.clone();
        properties.sort();
        let properties =
            properties.into_iter().map(|(name, value)| platform::Property { name, value });
        let platform = Some(Platform { properties: properties.collect() })
            .filter(|it| !it.properties.is_empty());
        let outputs = vec![OBJECTS.to_owned(), RECEIPT.to_owned()];
        #[expect(deprecated, reason = "servers before version 2.2 read only those")]
        let command = api::Command {
            arguments: program.words(),
            output_files: outputs.clone(),
            output_paths: outputs,
            platform: platform.clone(),
            ..api::Command::default()
        };
        let action = api::Action {
            command_digest: add(Blob::of(command.encode_to_vec())),
            input_root_digest: add(Blob::of(top.encode_to_vec())),
            timeout: settings
                .timeout
                .map(|it| protobuf::Duration { seconds: it.as_secs().max(1) as i64, nanos: 0 }),
            do_not_cache: !commission.may_cache,
            platform,
            ..api::Action::default()
        };
        let digest = add(Blob::of(action.encode_to_vec())).unwrap_or_default();
        Ok(Self { digest, blobs })
    }
}
