//! Finds the store paths that a build's outputs mention inside compressed files.
//!
//! A content-addressed output is built under a provisional path, and every mention of that path is
//! rewritten afterwards. A mention in a compressed file cannot be rewritten, so such a derivation
//! is built under its input-addressed paths instead, and its outputs keep them.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use rayon::prelude::*;
use store_core::{
    CompressedReferences, Context, Derivation, ErrorCategory, Kind, Listing, Output, Outputs,
    Result, Scanner, StorePath,
};

use crate::Job;
use crate::compression::search::search;
use crate::memory::paths_of;

#[derive(Default)]
pub(super) struct Findings {
    pub references: CompressedReferences,
    /// Why the outputs cannot be moved to other paths, such as "$out/page.gz names $out".
    pub obstacle: Option<String>,
}

/// Searches the outputs that `job` has built for `candidates` and for their own paths.
pub(super) fn search_outputs(job: &Job<'_>, candidates: &BTreeSet<StorePath>) -> Result<Findings> {
    let mut findings = Findings::default();
    // A fixed output has its path already, and has no references.
    if job.derivation.outputs.values().any(|output| matches!(output, Output::Fixed(_))) {
        return Ok(findings);
    }
    let candidates = Vec::from_iter(candidates.iter().chain(job.outputs.values()));
    for name in job.outputs.keys() {
        let top = job.output(name)?;
        // A missing output is reported when the outputs are registered.
        if top.symlink_metadata().is_err() {
            continue;
        }
        let listing = Listing::unlocking(&top)
            .map_err(|error| error.with_category(ErrorCategory::Failure))?;
        let tree = listing.tree();
        let files = (0..tree.count()).into_par_iter().filter_map(|position| {
            let Kind::File { size, .. } = tree.entry(position).kind else { return None };
            let found = job.check_wanted().and_then(|()| tree.locate(&top, position));
            let found = found.and_then(|file| search_file(&file, size, &candidates));
            Some(found.map(|found| (position, found)))
        });
        for (position, (mentioned, is_complete)) in files.collect::<Result<Vec<_>>>()? {
            let own = job.outputs.iter().find(|(_, path)| mentioned.contains(path));
            if findings.obstacle.is_none() && (own.is_some() || !is_complete) {
                let file = tree.path_under(Path::new(&format!("${name}")), position);
                findings.obstacle = Some(match own {
                    Some((own, _)) => format!("{} names ${own}", file.display()),
                    None => format!("{} cannot be searched for ${name}", file.display()),
                });
            }
            findings.references.entry(name.clone()).or_default().extend(mentioned);
        }
    }
    Ok(findings)
}

/// The candidates that a file's compressed data mentions, and whether all of that data was read.
fn search_file(
    path: &Path,
    size: u64,
    candidates: &[&StorePath],
) -> Result<(BTreeSet<StorePath>, bool)> {
    // Most files have nothing compressed, and need no scanner.
    let mut scanner = None;
    let mut feed = |bytes: &[u8]| {
        scanner.get_or_insert_with(|| Scanner::new(candidates.iter().copied())).feed(bytes);
    };
    let mut file = File::open(path).path_context("read", path)?;
    let searched = search(&mut file, size, &mut feed).path_context("read", path)?;
    if searched.has_zip {
        file.rewind().path_context("read", path)?;
        let mut buffer = vec![0; 64 << 10];
        while let count @ 1.. = file.read(&mut buffer).path_context("read", path)? {
            feed(&buffer[..count]);
        }
    }
    Ok((scanner.map(Scanner::finish).unwrap_or_default(), searched.is_complete))
}

/// The paths that the outputs of a resolved derivation would have if it were input-addressed.
pub(super) fn input_addressed_paths(resolved: &Derivation) -> Result<Outputs> {
    let mut derivation = resolved.clone();
    for output in derivation.outputs.values_mut() {
        *output = Output::Deferred;
    }
    derivation.assign_paths(|_| unreachable!("a resolved derivation has no input derivations"))?;
    Ok(paths_of(&derivation)?.expect("every output was just given a path"))
}
