//! Finds the store paths that a build's outputs mention inside compressed files.
//!
//! A content-addressed output is built under a provisional path, and every mention of that path is
//! rewritten afterwards. A mention in a compressed file cannot be rewritten, so such a derivation is
//! built under its input-addressed paths instead, and its outputs keep those paths.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use rayon::prelude::*;
use store_core::{
    CompressedReferences, Context, Derivation, DerivationOutput, EntryKind, ErrorCategory,
    FileListing, Outputs, ReferenceScanner, Result, StorePath,
};

use crate::BuildJob;
use crate::compression::search::search;
use crate::result_cache::static_output_paths;

/// What the compressed files in a build's outputs mention.
#[derive(Default)]
pub(super) struct OutputSearch {
    pub references: CompressedReferences,
    /// Why the outputs cannot be moved to other paths, such as "$out/page.gz names $out".
    pub rewrite_obstacle: Option<String>,
}

/// What the compressed data in one file mentions.
struct FileSearch {
    mentioned: BTreeSet<StorePath>,
    /// Whether all the compressed data could be read.
    is_complete: bool,
}

/// Searches the outputs that `job` has built for `candidates` and for the outputs' own paths.
pub(super) fn search_outputs(
    job: &BuildJob<'_>,
    candidates: &BTreeSet<StorePath>,
) -> Result<OutputSearch> {
    let mut result = OutputSearch::default();
    // A fixed output already has its final path, and is not allowed to have references.
    if job.derivation.outputs.values().any(|output| matches!(output, DerivationOutput::Fixed(_))) {
        return Ok(result);
    }
    let candidates = Vec::from_iter(candidates.iter().chain(job.outputs.values()));
    for name in job.outputs.keys() {
        let output = job.output(name)?;
        // A missing output is reported later, when the outputs are registered.
        if output.symlink_metadata().is_err() {
            continue;
        }
        let listing = FileListing::new_making_writable(&output)
            .map_err(|error| error.with_category(ErrorCategory::Failure))?;
        let tree = listing.tree();
        let search_entry = |position, size| {
            job.check_cancelled()?;
            Ok((position, search_file(&tree.locate(&output, position)?, size, &candidates)?))
        };
        let searches = (0..tree.count()).into_par_iter().filter_map(|position| {
            let EntryKind::File { size, .. } = tree.entry(position).kind else { return None };
            Some(search_entry(position, size))
        });
        for (position, FileSearch { mentioned, is_complete }) in
            searches.collect::<Result<Vec<_>>>()?
        {
            let mentioned_output = job.outputs.iter().find(|(_, path)| mentioned.contains(path));
            if result.rewrite_obstacle.is_none() && (mentioned_output.is_some() || !is_complete) {
                let file = tree.path_under(Path::new(&format!("${name}")), position);
                result.rewrite_obstacle = Some(match mentioned_output {
                    Some((output_name, _)) => format!("{} names ${output_name}", file.display()),
                    None => format!("{} cannot be searched for ${name}", file.display()),
                });
            }
            result.references.entry(name.clone()).or_default().extend(mentioned);
        }
    }
    Ok(result)
}

/// Returns the paths that the outputs of a resolved derivation would have if it were input-addressed.
pub(super) fn input_addressed_paths(resolved: &Derivation) -> Result<Outputs> {
    let mut derivation = resolved.clone();
    for output in derivation.outputs.values_mut() {
        *output = DerivationOutput::Deferred;
    }
    derivation.assign_paths(|_| unreachable!("a resolved derivation has no input derivations"))?;
    Ok(static_output_paths(&derivation)?.expect("every output was just given a path"))
}

fn search_file(path: &Path, size: u64, candidates: &[&StorePath]) -> Result<FileSearch> {
    // The scanner is created on demand, because most files contain nothing compressed.
    let mut scanner = None;
    let mut feed = |bytes: &[u8]| {
        scanner
            .get_or_insert_with(|| ReferenceScanner::new(candidates.iter().copied()))
            .feed(bytes);
    };
    let mut file = File::open(path).path_context("read", path)?;
    let summary = search(&mut file, size, &mut feed).path_context("read", path)?;
    // A zip archive also has a checksum of each entry that it stores uncompressed. A path in such
    // an entry cannot be rewritten either, so the file's raw bytes are searched too.
    if summary.has_zip {
        file.rewind().path_context("read", path)?;
        let mut buffer = vec![0; 64 << 10];
        while let count @ 1.. = file.read(&mut buffer).path_context("read", path)? {
            feed(&buffer[..count]);
        }
    }
    let mentioned = scanner.map(ReferenceScanner::finish).unwrap_or_default();
    Ok(FileSearch { mentioned, is_complete: summary.is_complete })
}
