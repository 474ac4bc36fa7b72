//! Checks that the blobs which a Bazel action result names are still in the cache.
//!
//! Bazel downloads an output only when it needs it, which may be long after the cache hit. If the
//! blob has been evicted by then, the build fails with status 39. So a result is a hit only if all
//! its blobs are here, and each hit makes them the last to be evicted.

use std::collections::HashSet;
use std::fs::File;

use bazel_remote_apis::build::bazel::remote::execution::v2::{
    ActionResult, Digest, Directory, Tree,
};
use prost::Message;
use store_core::Context;

use super::body::Content;
use super::{Refusal, State, entries};

/// Marks every blob that `result` names as used. Refuses with 404 if a blob is missing.
pub(super) fn refresh_blobs(state: &State, result: &[u8]) -> Result<(), Refusal> {
    // With `layout=bazel`, ccache keeps values of its own format under `ac/`. They name no blobs.
    let Ok(result) = ActionResult::decode(result) else { return Ok(()) };
    state.keeper.without_eviction(|| {
        let files = result.output_files.iter().flat_map(|file| &file.digest);
        for digest in files.chain(&result.stdout_digest).chain(&result.stderr_digest) {
            open_blob(state, digest)?;
        }
        for output in &result.output_directories {
            if let Some(digest) = &output.tree_digest {
                let tree: Tree = read_message(state, digest)?;
                for directory in tree.root.iter().chain(&tree.children) {
                    refresh_files(state, directory)?;
                }
            }
            if let Some(digest) = &output.root_directory_digest {
                refresh_directories(state, digest)?;
            }
        }
        Ok(())
    })
}

/// Walks an output that has a blob for each directory, rather than one `Tree` for them all.
fn refresh_directories(state: &State, root: &Digest) -> Result<(), Refusal> {
    let (mut pending, mut seen) = (vec![root.clone()], HashSet::new());
    while let Some(digest) = pending.pop() {
        if seen.insert(digest.hash.clone()) {
            let directory: Directory = read_message(state, &digest)?;
            refresh_files(state, &directory)?;
            pending.extend(directory.directories.into_iter().filter_map(|child| child.digest));
        }
    }
    Ok(())
}

fn refresh_files(state: &State, directory: &Directory) -> Result<(), Refusal> {
    for digest in directory.files.iter().flat_map(|file| &file.digest) {
        open_blob(state, digest)?;
    }
    Ok(())
}

/// A blob that cannot be decoded counts as missing, so that Bazel runs the action again.
fn read_message<M: Message + Default>(state: &State, digest: &Digest) -> Result<M, Refusal> {
    let Some((file, size)) = open_blob(state, digest)? else { return Ok(M::default()) };
    let content = Content::of(file, size).context("read a blob")?;
    M::decode(content.as_bytes()).map_err(|_| Refusal::missing())
}

/// Returns `None` for the empty blob, which clients need neither upload nor download.
fn open_blob(state: &State, digest: &Digest) -> Result<Option<(File, u64)>, Refusal> {
    if digest.size_bytes == 0 {
        return Ok(None);
    }
    entries::open(state, &entries::blob_name(&digest.hash)).map(Some)
}
