//! What another store says of an object.

use std::collections::{BTreeSet, HashMap};

use crate::{CAHash, Error, NixHash, ObjectInfo, Result, StorePath, build_ca_path};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub path: StorePath,
    pub nar_hash: NixHash,
    pub nar_size: u64,
    pub references: BTreeSet<StorePath>,
    pub content_address: Option<CAHash>,
    pub deriver: Option<StorePath>,
}

impl Claim {
    pub fn of(info: ObjectInfo) -> Result<Self> {
        let ObjectInfo { path, nar_hash, nar_size, references, content_address, deriver, .. } =
            info;
        let wrong = |_| crate::store::damaged(&path, "its record has a wrong hash");
        let nar_hash = NixHash::parse(&nar_hash).map_err(wrong)?;
        let content_address =
            content_address.map(|it| CAHash::parse(&it)).transpose().map_err(wrong)?;
        Ok(Self { path, nar_hash, nar_size, references, content_address, deriver })
    }

    /// Whether contents that fit its content address need nobody's word. Not so if it refers to
    /// itself: Nix's address cannot tell its own hash from zeros.
    pub fn is_self_evident(&self) -> bool {
        self.has_own_address() && !self.references.contains(&self.path)
    }

    /// Whether its path follows from its content address and references.
    pub(crate) fn has_own_address(&self) -> bool {
        self.content_address.as_ref().is_some_and(|it| leads_to(it, &self.references, &self.path))
    }
}

pub(crate) fn leads_to(
    address: &CAHash,
    references: &BTreeSet<StorePath>,
    path: &StorePath,
) -> bool {
    let others = references.iter().filter(|other| *other != path);
    build_ca_path(path.name(), address, others, references.contains(path))
        .is_ok_and(|it| it == *path)
}

/// Groups `items` so that each refers only to those of earlier groups.
pub fn in_layers<T>(items: Vec<T>, claim: impl Fn(&T) -> &Claim) -> Result<Vec<Vec<T>>> {
    let places: HashMap<_, _> =
        items.iter().enumerate().map(|(at, it)| (&claim(it).path, at)).collect();
    let (mut waits, mut waiters) = (vec![0_usize; items.len()], vec![Vec::new(); items.len()]);
    for (at, item) in items.iter().enumerate() {
        for &other in
            claim(item).references.iter().filter_map(|it| places.get(it)).filter(|it| **it != at)
        {
            waits[at] += 1;
            waiters[other].push(at);
        }
    }
    let mut ready = Vec::from_iter((0..items.len()).filter(|at| waits[*at] == 0));
    let (mut items, mut layers) = (Vec::from_iter(items.into_iter().map(Some)), Vec::new());
    while !ready.is_empty() {
        layers.push(ready.iter().filter_map(|at| items[*at].take()).collect());
        ready = ready.iter().flat_map(|at| &waiters[*at]).copied().collect();
        ready.retain(|at| {
            waits[*at] -= 1;
            waits[*at] == 0
        });
    }
    match items.iter().flatten().next() {
        Some(left) => {
            Err(Error::failure(format!("the references of {} form a cycle", claim(left).path)))
        }
        None => Ok(layers),
    }
}
