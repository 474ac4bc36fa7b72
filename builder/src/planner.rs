//! Decides what a derivation needs next. Running things, and when, is the scheduler's job.
//!
//! A derivation is resolved against the paths that its inputs were realised to, and its result is
//! remembered under that resolved form. So an input that is rebuilt to the same bytes changes
//! nothing downstream.

use std::collections::HashMap;

use store_core::{Derivation, Error, Outputs, Result, StorePath};

use crate::debian::{Recipe, Wanted, WantedIndex};
use crate::job::Ready;
use crate::{Activity, Builder, Task};

const SYSTEM: &str = "x86_64-linux";

pub(crate) enum Next {
    /// Ask again once these derivations are realised.
    Wait(Vec<StorePath>),
    Done(Outputs),
    /// Its packages are in the lock, which is all that was asked.
    Pinned,
    Run(Box<Ready>),
}

pub(crate) struct Planner<'a> {
    builder: &'a Builder,
    derivations: HashMap<StorePath, Derivation>,
    wanted: WantedIndex,
    /// The outputs of every derivation that is finished.
    pub realised: HashMap<StorePath, Outputs>,
}

impl<'a> Planner<'a> {
    pub(crate) fn new(builder: &'a Builder) -> Self {
        let (derivations, wanted, realised) = Default::default();
        Self { builder, derivations, wanted, realised }
    }

    /// With `lock_only`, goes no further than to pin the derivation's Debian packages.
    pub(crate) fn next(&mut self, path: &StorePath, lock_only: bool) -> Result<Next> {
        let builder = self.builder;
        let derivation = match self.derivations.remove(path) {
            Some(derivation) => derivation,
            None => builder.store.read_derivation(path)?,
        };
        let next = self.plan(path, &derivation, lock_only)?;
        if matches!(next, Next::Wait(_)) {
            self.derivations.insert(path.clone(), derivation);
        }
        Ok(next)
    }

    fn plan(&mut self, path: &StorePath, derivation: &Derivation, lock_only: bool) -> Result<Next> {
        let builder = self.builder;
        if !lock_only && let Some(outputs) = builder.known_outputs(derivation)? {
            return Ok(Next::Done(outputs));
        }
        let inputs = derivation.input_derivations.keys();
        let missing: Vec<_> = inputs.filter(|p| !self.realised.contains_key(p)).cloned().collect();
        if !missing.is_empty() {
            if let Ok(Some(builtin)) = builder.builtin(derivation) {
                builtin.check_host()?;
            }
            return Ok(Next::Wait(missing));
        }
        let mut resolved = derivation.resolve(|input, output| {
            let path = self.realised[input].get(output).cloned();
            path.ok_or_else(|| Error::input(format!("{input} has no output '{output}'")))
        })?;

        let mut wanted = || self.wanted.of(&builder.store, &resolved.input_sources);
        if let Some(recipe) = builder.debian.stand_in(&resolved, &mut wanted)? {
            let outputs = Outputs::from([("out".to_owned(), recipe.output.clone())]);
            let next = self.wait_for(&recipe).unwrap_or(Next::Done(outputs));
            return Ok(if lock_only { Next::Pinned } else { next });
        }
        let builtin = builder.builtin(&resolved)?;
        let root = match builtin {
            Some(_) => None,
            None => Some(wanted().and_then(|wanted| self.root(&wanted, &mut resolved))?),
        };
        if lock_only {
            return Ok(Next::Pinned);
        }

        resolved
            .assign_paths(|_| unreachable!("a resolved derivation has no input derivations"))?;
        let key = resolved.path(&resolved.to_aterm())?;
        if let Some(outputs) = builder.recall(&resolved, &key)? {
            return Ok(Next::Done(outputs));
        }
        if let Some(wait) = root.as_ref().and_then(|root| self.wait_for(root)) {
            return Ok(wait);
        }
        let task = builtin.map_or_else(
            || Task { activity: Activity::Build, name: resolved.name.clone() },
            |builtin| builtin.task(&resolved),
        );
        let root = root.map(|root| root.output);
        Ok(Next::Run(Box::new(Ready { path: path.clone(), resolved, key, root, task })))
    }

    /// The root that a command runs in. It enters the key only if a package was named, so that a
    /// plain derivation keeps Nix's paths: for that one, the base is what `/bin/sh` is in Nix.
    fn root(&self, wanted: &Wanted, resolved: &mut Derivation) -> Result<Recipe> {
        if resolved.system != SYSTEM {
            let system = &resolved.system;
            return Err(Error::input(format!("it is for '{system}'; only {SYSTEM} can be built")));
        }
        let root = self.builder.debian.root(wanted)?;
        if !wanted.is_empty() {
            resolved.env.insert("__debianRoot".into(), root.output.to_string().into());
        }
        Ok(root)
    }

    fn wait_for(&self, recipe: &Recipe) -> Option<Next> {
        let needed = !self.realised.contains_key(&recipe.path);
        needed.then(|| Next::Wait(vec![recipe.path.clone()]))
    }
}
