//! `--cache`: the key of a command, and the object that holds what it has printed and made.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use memchr::memmem::Finder;
use store_core::{Digest, Error, Kind, Result, Source, Store, StorePath, build_text_path};

use super::environment::Environment;
use super::inputs::Input;
use super::{Call, WORK};

/// It changes with what a command sees, and with the layout of the object.
const VERSION: &str = "1";

pub(super) struct Memory<'a> {
    environment: &'a Environment,
    store: &'a Store,
    call: &'a Call<'a>,
    key: StorePath,
}

impl<'a> Memory<'a> {
    /// `digests` has one for each input, and `typed` is that of standard input.
    pub(super) fn new(
        environment: &'a Environment,
        store: &'a Store,
        call: &'a Call<'a>,
        digests: &[Digest],
        typed: Option<Digest>,
    ) -> Self {
        let mut hasher = blake3::Hasher::new();
        let mut add = |list: Vec<&[u8]>| {
            hasher.update(&list.len().to_le_bytes());
            list.iter().for_each(|part| _ = hasher.update(blake3::hash(part).as_bytes()));
        };
        let objects = [&environment.variables, &environment.root];
        add(vec![VERSION.as_bytes(), objects[0].digest(), objects[1].digest()]);
        add(call.command.iter().map(|word| word.as_bytes()).collect());
        let secrets = call.secrets.iter().map(|(name, _)| (name, None));
        let variables = call.variables.iter().map(|(name, value)| (name, Some(value)));
        for (name, value) in BTreeMap::from_iter(variables.chain(secrets)) {
            add([name].into_iter().chain(value).map(|it| it.as_bytes()).collect());
        }
        add(Vec::new());
        for places in [&call.inputs, &call.outputs] {
            add(places.iter().map(|place| place.inside.as_os_str().as_bytes()).collect());
        }
        add(digests.iter().chain(&typed).map(|digest| &digest.0[..]).collect());
        let key = build_text_path("command", hasher.finalize().as_bytes(), [])
            .expect("the name is valid");
        Self { environment, store, call, key }
    }

    pub(super) fn recall(&self) -> Result<Option<StorePath>> {
        let builder = self.environment.session().builder()?;
        builder.remembered(&self.key, "the command's result", &AtomicBool::new(false))
    }

    /// The command has failed, so no earlier pass is to be believed.
    pub(super) fn forget(&self) -> Result<()> {
        self.store.revoke(&self.key)
    }

    /// What is to be kept of `folder`, in which the command has run. An error says why it cannot be.
    pub(super) fn gather(&self, folder: &Path) -> Result<Source> {
        let outputs =
            Vec::from_iter(self.call.outputs.iter().map(|it| Path::new(WORK).join(&it.inside)));
        let is_output =
            |path: &Path| outputs.iter().any(|it| it.starts_with(path) || path.starts_with(it));
        let source = Source::read(
            folder,
            Some(&mut |path, _| Ok(!path.starts_with(WORK) || is_output(path))),
        )?;
        match self.call.secrets.iter().find(|(_, value)| !value.is_empty() && holds(&source, value))
        {
            Some((name, _)) => {
                Err(Error::work(format!("its output holds the value of {}", name.display())))
            }
            None => Ok(source),
        }
    }

    pub(super) fn remember(&self, source: Source) -> Result<()> {
        let object = self.store.add_source("command-result", source)?;
        self.store.note_inputs(
            &object,
            vec![self.environment.variables.clone(), self.environment.root.clone()],
        );
        self.store.add_realisation(&self.key, &[("out".into(), object)].into())
    }
}

pub(super) fn digests(store: &Store, inputs: &[Input<'_>]) -> Result<Vec<Digest>> {
    inputs.iter().map(|input| store.digest_of(&input.listing)).collect()
}

/// What cannot be read counts as holding it.
fn holds(Source { tree, location, .. }: &Source, secret: &OsString) -> bool {
    let finder = Finder::new(secret.as_bytes());
    let is_in = |mut file: File| {
        let mut window = Vec::new();
        while file.by_ref().take(256 << 10).read_to_end(&mut window)? > 0 {
            if finder.find(&window).is_some() {
                return Ok(true);
            }
            window.drain(..window.len().saturating_sub(secret.len()));
        }
        Ok(false)
    };
    (0..).zip(tree.entries()).any(|(position, entry)| {
        finder.find(&entry.name).is_some()
            || match &entry.kind {
                Kind::Directory(_) => false,
                Kind::Symlink(target) => finder.find(target).is_some(),
                Kind::File { .. } => {
                    File::open(tree.path_under(location, position)).and_then(is_in).unwrap_or(true)
                }
            }
    })
}
