//! What `pkgs.pythonEnv` needs from outside Nix. Its requirements never enter the store, since they
//! may hold an index's credentials.

use std::rc::Rc;

use store_builder::{Requirements, object_name};
use store_core::Error;
use store_eval::{Evaluator, Kind};

use crate::host::Host;
use crate::primitives::{host_error, strings};
use crate::realise;

pub(crate) fn register(nix: &mut Evaluator, host: &Rc<Host>) {
    let host = host.clone();
    nix.register("__pythonFiles", 2, move |nix, arguments| {
        let requirements = match nix.kind(arguments[0])? {
            Kind::List => Requirements::of_lines(&strings(nix, arguments[0])?),
            _ => {
                host.on_disk(&nix.as_path(arguments[0])?).and_then(|file| Requirements::read(&file))
            }
        };
        let pip = nix.as_str(arguments[1])?;
        let tools = || {
            host.flush()?;
            let outputs = realise::for_evaluation(
                &host.session,
                &[(pip.parse().map_err(Error::input)?, "out".into())],
            )?;
            Ok(host.session.store()?.real_path(&outputs[0]))
        };
        let files = requirements.and_then(|it| host.session.debian()?.python_files(&it, tools));
        let files = files.map_err(host_error)?.into_iter().map(|(file, hash)| {
            let name = nix.string(object_name(&file));
            nix.set(&[("name", name), ("file", nix.string(file)), ("sha256", nix.string(hash))])
        });
        Ok(nix.list(&Vec::from_iter(files)))
    });
}
