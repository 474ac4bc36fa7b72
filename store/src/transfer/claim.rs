//! The metadata that another store claims for an object, before the object has been received.

use std::collections::{BTreeSet, HashMap};

use crate::content_address::address_matches_path;
use crate::store::damaged_object_error;
use crate::{CAHash, Error, NixHash, ObjectInfo, Result, StorePath};

/// An object's metadata as a narinfo states it. [`unpack_nar`](super::unpack_nar) checks the NAR
/// against it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimedInfo {
    pub path: StorePath,
    pub nar_hash: NixHash,
    pub nar_size: u64,
    pub references: BTreeSet<StorePath>,
    pub content_address: Option<CAHash>,
    pub deriver: Option<StorePath>,
}

impl ClaimedInfo {
    /// Parses the hashes in an object's metadata.
    pub fn of(info: ObjectInfo) -> Result<Self> {
        let ObjectInfo { path, nar_hash, nar_size, references, content_address, deriver, .. } =
            info;
        let invalid_hash = |_| damaged_object_error(&path, "its record has an invalid hash");
        let nar_hash = NixHash::parse(&nar_hash).map_err(invalid_hash)?;
        let content_address =
            content_address.as_deref().map(CAHash::parse).transpose().map_err(invalid_hash)?;
        Ok(Self { path, nar_hash, nar_size, references, content_address, deriver })
    }

    /// Returns whether the object can be checked against its store path, and so needs no signature.
    ///
    /// This is false for an object that refers to itself. Nix hashes self-references as zeros, so a
    /// sender could swap a self-reference for real zeros without changing the content address.
    pub fn is_self_verifying(&self) -> bool {
        self.valid_content_address().is_some() && !self.references.contains(&self.path)
    }

    /// Returns the content address, if the store path really is derived from it.
    pub(crate) fn valid_content_address(&self) -> Option<&CAHash> {
        let address = self.content_address.as_ref()?;
        address_matches_path(address, &self.references, &self.path).then_some(address)
    }
}

/// Sorts `items` topologically, into groups. An item refers only to itself, to items in earlier
/// groups, and to objects that are not among `items`. Fails if the references form a cycle.
pub fn group_topologically<T>(
    items: Vec<T>,
    claim_of: impl Fn(&T) -> &ClaimedInfo,
) -> Result<Vec<Vec<T>>> {
    let index_of_path: HashMap<_, _> =
        items.iter().enumerate().map(|(index, item)| (&claim_of(item).path, index)).collect();
    // For each item, the number of its references that are not in a group yet.
    let mut waiting_for = vec![0_usize; items.len()];
    let mut referrers = vec![Vec::new(); items.len()];
    for (index, item) in items.iter().enumerate() {
        for reference in &claim_of(item).references {
            if let Some(&referenced) = index_of_path.get(reference)
                && referenced != index
            {
                waiting_for[index] += 1;
                referrers[referenced].push(index);
            }
        }
    }
    let mut ready: Vec<_> = (0..items.len()).filter(|index| waiting_for[*index] == 0).collect();
    let mut ungrouped: Vec<_> = items.into_iter().map(Some).collect();
    let mut groups = Vec::new();
    while !ready.is_empty() {
        groups.push(ready.iter().filter_map(|index| ungrouped[*index].take()).collect());
        for index in std::mem::take(&mut ready) {
            for &referrer in &referrers[index] {
                waiting_for[referrer] -= 1;
                if waiting_for[referrer] == 0 {
                    ready.push(referrer);
                }
            }
        }
    }
    if let Some(item) = ungrouped.iter().flatten().next() {
        let message = format!("the references of {} form a cycle", claim_of(item).path);
        return Err(Error::failure(message));
    }
    Ok(groups)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Groups objects that are given as numbers, each with the numbers of its references.
    fn group(objects: &[(u8, &[u8])]) -> Result<Vec<Vec<u8>>> {
        let path = |number: &u8| StorePath::from_parts([*number; 20], "a").unwrap();
        let claims = objects.iter().map(|(number, references)| ClaimedInfo {
            path: path(number),
            nar_hash: NixHash::Sha256([0; 32]),
            nar_size: 0,
            references: references.iter().map(path).collect(),
            content_address: None,
            deriver: None,
        });
        let groups = group_topologically(claims.collect(), |claim| claim)?;
        let numbers =
            |group: &Vec<ClaimedInfo>| group.iter().map(|claim| claim.path.digest()[0]).collect();
        Ok(groups.iter().map(numbers).collect())
    }

    #[test]
    fn each_object_comes_after_its_references() {
        let groups = group(&[(1, &[2, 3]), (2, &[3, 9]), (3, &[3]), (4, &[])]).unwrap();
        assert_eq!(groups, [vec![3, 4], vec![2], vec![1]]);
    }

    #[test]
    fn a_cycle_is_an_error() {
        assert!(group(&[(1, &[2]), (2, &[1])]).is_err());
    }
}
