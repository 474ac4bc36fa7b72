//! Answers questions about the references among store objects: why one object depends on another, and
//! how large a closure is.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::iter;
use std::path::PathBuf;

use store_core::{ObjectInfo, Result, Store, StorePath, find_mentions};

/// The metadata of some store objects, by their paths.
pub type ObjectInfos = BTreeMap<StorePath, ObjectInfo>;

/// One object in a chain of references.
pub struct ChainLink {
    pub object: StorePath,
    /// The files in `object` that contain the path of the next object. This is `None` for the last object.
    pub mentioning_files: Option<Vec<PathBuf>>,
}

/// Returns a shortest chain of references from `start` to an object for which `is_goal` holds. The chain
/// includes both ends, and is empty if the closure of `start` has no such object.
pub fn shortest_reference_chain(
    store: &Store,
    start: &StorePath,
    is_goal: impl Fn(&StorePath) -> bool,
) -> Result<Vec<ChainLink>> {
    let objects = breadth_first_search(store, start, is_goal)?;
    let mut chain = Vec::new();
    for (index, object) in objects.iter().enumerate() {
        let mentioning_files = match objects.get(index + 1) {
            Some(next) => Some(find_mentions(store, object, next)?),
            None => None,
        };
        chain.push(ChainLink { object: object.clone(), mentioning_files });
    }
    Ok(chain)
}

fn breadth_first_search(
    store: &Store,
    start: &StorePath,
    is_goal: impl Fn(&StorePath) -> bool,
) -> Result<Vec<StorePath>> {
    let mut predecessors = HashMap::from([(start.clone(), None)]);
    let mut queue = VecDeque::from([start.clone()]);
    while let Some(object) = queue.pop_front() {
        let references = store.info(&object)?.references;
        if is_goal(&object) {
            let mut chain: Vec<_> =
                iter::successors(Some(object), |object| predecessors[object].clone()).collect();
            chain.reverse();
            return Ok(chain);
        }
        for reference in references {
            if let Entry::Vacant(entry) = predecessors.entry(reference.clone()) {
                entry.insert(Some(object.clone()));
                queue.push_back(reference);
            }
        }
    }
    Ok(Vec::new())
}

/// Returns whether a user could mean `object` by `name`. The name may leave out the object's version, the
/// suffix `.drv` and the prefix `debian-`.
pub fn has_name(object: &StorePath, name: &str) -> bool {
    let matches = |full_name: &str| {
        let Some(rest) = full_name.strip_prefix(name) else { return false };
        rest.is_empty()
            || rest.strip_prefix('-').is_some_and(|rest| rest.starts_with(char::is_numeric))
    };
    let full_name = object.name().trim_end_matches(".drv");
    object.name() == name
        || matches(full_name)
        || full_name.strip_prefix("debian-").is_some_and(matches)
}

/// Returns the total NAR size, in bytes, of `object` and everything that it refers to. `infos` must
/// contain that closure.
pub fn closure_size(object: &ObjectInfo, infos: &ObjectInfos) -> u64 {
    let mut seen = HashSet::from([&object.path]);
    let mut pending = vec![object];
    let mut bytes = 0;
    while let Some(info) = pending.pop() {
        bytes += info.nar_size;
        for reference in &info.references {
            if seen.insert(reference) {
                pending.extend(infos.get(reference));
            }
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_leave_out_the_version_and_the_debian_prefix() {
        let object = store_core::build_text_path("debian-lib-z-1.3.drv", b"", []).unwrap();
        for name in ["debian-lib-z-1.3.drv", "debian-lib-z", "lib-z-1.3", "lib-z"] {
            assert!(has_name(&object, name), "{name}");
        }
        for name in ["lib", "z", "lib-z-1"] {
            assert!(!has_name(&object, name), "{name}");
        }
    }
}
