//! `store fetch`

use std::path::PathBuf;

use store_builder::{Errand, Substituter, Wish};
use store_core::{CancellationToken, Error, Store};

use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::{link, subject};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Logical paths, such as /nix/store/HASH-NAME
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// A link that keeps the first; the others get LINK-2, LINK-3 and so on
    #[arg(short, long, value_name = "LINK")]
    out_link: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(Arguments { paths, out_link, json }: &Arguments, settings: &Settings) -> Result {
    let session = Session::here(settings.clone())?;
    let store = session.store()?;
    out_link.as_deref().map(Store::check_link).transpose()?;
    // Another store's real path names the object as well.
    let object = |path: &PathBuf| {
        subject::object(store, path).or_else(|failure| {
            path.file_name().map_or(Err(failure), |it| subject::object(store, it.as_ref()))
        })
    };
    let objects = paths.iter().map(object).collect::<Result<Vec<_>>>()?;
    let outputs = objects.iter().map(|path| (path.to_basename(), path.clone())).collect();
    let errand = Errand { dry_run: false, cancelled: &CancellationToken::new(), begin: &|| () };
    let caches = settings.substituters(store)?;
    caches.as_ref().map(|caches| caches.fetch(&Wish::Objects { outputs, deriver: None }, &errand));
    for object in &objects {
        // One that is missing has stopped them all.
        let alone =
            Wish::Objects { outputs: [("out".into(), object.clone())].into(), deriver: None };
        if !store.contains(object)? && !caches.as_ref().is_some_and(|it| it.fetch(&alone, &errand))
        {
            return Err(match caches {
                Some(_) => Error::failure(format!(
                    "no cache has given {object}, with all that it refers to"
                )),
                None => Error::input(format!("there is no cache to ask for {object}"))
                    .hint("give --substituter URL; --offline leaves only those in folders"),
            }
            .into());
        }
    }
    out_link.iter().try_for_each(|link| link::all(store, link, &objects))?;
    subject::print(store, &objects, *json)
}
