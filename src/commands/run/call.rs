//! What a command line gives a command, and takes from it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use store_core::Error;

use super::{Arguments, inputs};
use crate::failure::Result;

/// A file or folder that goes in or comes out.
pub(super) struct Place {
    pub host: PathBuf,
    /// From the command's folder.
    pub inside: PathBuf,
}

pub(super) type Variables = Vec<(OsString, OsString)>;

/// All that a command is given, besides its packages.
pub(super) struct Call<'a> {
    pub command: &'a [OsString],
    pub variables: Variables,
    pub secrets: Variables,
    pub inputs: Vec<Place>,
    pub outputs: Vec<Place>,
    /// Whether standard input has been named as an input.
    pub has_input: bool,
}

impl<'a> Call<'a> {
    pub(super) fn new(arguments: &'a Arguments, here: &Path) -> Result<Self> {
        let is_stream =
            |path: &PathBuf| path.as_os_str() == "-" && (arguments.cache || !path.exists());
        let (streams, files): (Vec<_>, Vec<_>) =
            arguments.inputs.iter().cloned().partition(is_stream);
        let (inputs, outputs) = (places(&files, here)?, places(&arguments.outputs, here)?);
        inputs::check(&inputs)?;
        let (variables, secrets) = (variables(&arguments.variables)?, secrets(&arguments.secrets)?);
        Ok(Self {
            command: &arguments.command,
            variables,
            secrets,
            inputs,
            outputs,
            has_input: !streams.is_empty(),
        })
    }

    /// The outputs that are not named as inputs too.
    pub(super) fn products(&self) -> impl Iterator<Item = &Path> {
        self.outputs
            .iter()
            .map(|it| &*it.host)
            .filter(|it| self.inputs.iter().all(|input| input.host != *it))
    }
}

/// A path below the current folder keeps its place, and any other goes by its last name.
fn places(paths: &[PathBuf], here: &Path) -> Result<Vec<Place>> {
    let mut places: Vec<Place> = Vec::new();
    for path in paths {
        let mut host = PathBuf::new();
        for component in here.join(path).components() {
            match component {
                Component::ParentDir => {
                    host = host.canonicalize().unwrap_or(host);
                    host.pop();
                }
                component => host.push(component),
            }
        }
        let inside = host.strip_prefix(here).ok().or(host.file_name().map(Path::new));
        let inside =
            inside.ok_or_else(|| Error::input("/ cannot be an input or an output"))?.into();
        let place = Place { host, inside };
        // One place may lie in another, if it does so on the host too.
        let strays = |inner: &Place, outer: &Place| {
            let rest = inner.inside.strip_prefix(&outer.inside);
            rest.is_ok_and(|rest| outer.host.join(rest) != inner.host)
                && (outer.host != here || here.join(&inner.inside).exists())
        };
        if let Some(other) = places.iter().find(|o| strays(o, &place) || strays(&place, o)) {
            let (first, second) = (other.host.display(), place.host.display());
            let problem = format!("{first} and {second} would be in one place for the command");
            return Err(Error::input(problem).hint("run from a folder that holds both").into());
        }
        places.push(place);
    }
    // A folder comes before what is in it.
    places.sort_by(|a, b| a.inside.cmp(&b.inside));
    places.dedup_by(|a, b| a.inside == b.inside);
    Ok(places)
}

/// A variable that has no value here has none for the command.
fn variables(words: &[OsString]) -> Result<Variables> {
    let mut variables = Variables::new();
    for word in words {
        let mut parts = word.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        let name = parts.next().filter(|name| !name.is_empty());
        let name = name.ok_or_else(|| Error::input("--env needs the name of a variable"))?;
        let value = parts.next().map(OsStr::to_owned).or_else(|| env::var_os(name));
        variables.extend(value.map(|value| (name.to_owned(), value)));
    }
    Ok(variables)
}

fn secrets(names: &[OsString]) -> Result<Variables> {
    let secret = |name: &OsString| {
        if name.is_empty() || name.as_bytes().contains(&b'=') {
            return Err(Error::input("--secret-env takes only the name of a variable")
                .hint("others can read a command line, so export the value instead"));
        }
        let unset = || Error::input(format!("--secret-env: {} is not set", name.display()));
        Ok((name.clone(), env::var_os(name).ok_or_else(unset)?))
    };
    Ok(names.iter().map(secret).collect::<Result<_, _>>()?)
}
