//! What `pkgs.pythonEnv` needs from outside Nix. Its requirements never enter the store, since they
//! may hold an index's credentials.

use std::rc::Rc;

use store_core::{Error, StorePath};
use store_eval::{Evaluator, Kind, Value};
use store_packages::{Requirements, object_name};

use crate::host::Host;
use crate::primitives::{host_error, strings};

/// `__pythonFiles` takes the requirements, the `.drv` path of pip's files, and a function from a
/// source archive to the `.drv` path of pip's report on it. It gives the files that are pinned.
pub(crate) fn register(nix: &mut Evaluator, host: &Rc<Host>) {
    let host = host.clone();
    nix.register("__pythonFiles", 3, move |nix, arguments| {
        let requirements = match nix.kind(arguments[0])? {
            Kind::List => Requirements::of_lines(&strings(nix, arguments[0])?),
            _ => {
                host.on_disk(&nix.as_path(arguments[0])?).and_then(|file| Requirements::read(&file))
            }
        };
        let pip = nix.as_str(arguments[1])?;
        let tools = || Ok(host.session.store()?.real_path(&build(&host, pip)?));
        // An error in the user's expression has to keep its position.
        let mut failure = None;
        let inspect = |file: &str, hash: &str| {
            let report = nix.call(arguments[2], &[describe(nix, file, hash)]);
            match report.and_then(|derivation| nix.as_str(derivation)) {
                Ok(derivation) => build(&host, derivation),
                Err(error) => Err(Error::input(failure.insert(error).message())),
            }
        };
        let files =
            requirements.and_then(|it| host.session.debian()?.python_files(&it, tools, inspect));
        let files = files.map_err(|error| failure.unwrap_or_else(|| host_error(error)))?;
        Ok(nix.list(&Vec::from_iter(files.iter().map(|(file, hash)| describe(nix, file, hash)))))
    });
}

fn describe(nix: &Evaluator, file: &str, hash: &str) -> Value {
    let name = nix.string(object_name(file));
    nix.set(&[("name", name), ("file", nix.string(file)), ("sha256", nix.string(hash))])
}

fn build(host: &Host, derivation: &str) -> store_core::Result<StorePath> {
    let derivation = derivation.parse().map_err(Error::input)?;
    Ok(host.build(&[(derivation, "out".into())])?.remove(0))
}
