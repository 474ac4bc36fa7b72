//! The built-in functions with which the Nix library reads container images and Compose files.
//!
//! Both are read here, and not in a derivation, because that needs the user's credentials, environment
//! variables and files. Each function returns JSON.

use std::env;
use std::fs;
use std::rc::Rc;

use serde_json::json;
use store_core::{
    Context, Error, IgnoredFiles, IgnoredFilesTable, PRIVATE_MARKER_NAME, Result, StorePath,
};
use store_eval::{Evaluator, NixValue, ValueKind};
use store_packages::BuildRequest;

use super::{as_strings, to_eval_error};
use crate::git_ignore;
use crate::host::StoreHost;

pub(super) fn register(evaluator: &mut Evaluator, host: &Rc<StoreHost>) {
    let image_host = host.clone();
    evaluator.register("__image", 2, move |evaluator, arguments| {
        image(evaluator, &image_host, arguments)
    });
    let host = host.clone();
    evaluator.register("__compose", 1, move |evaluator, arguments| {
        compose(evaluator, &host, arguments[0])
    });
}

/// `__image where from` returns `{ image, privateMarker }`. `where` is the "FILE:LINE" for error messages.
/// `from` is a reference, the path of an archive or a layout, or a set whose attribute `build` has that key of
/// a Compose service as JSON. `privateMarker` is null, or a path from [`add_private_marker`].
fn image(
    evaluator: &Evaluator,
    host: &StoreHost,
    arguments: &[NixValue],
) -> store_eval::Result<NixValue> {
    let location = evaluator.as_str(arguments[0])?;
    let from = arguments[1];
    let sources = host.services.debian().map_err(to_eval_error)?;
    let result = match evaluator.kind(from)? {
        ValueKind::Set => {
            let text = evaluator.as_str(evaluator.required_attr(from, "build")?)?;
            serde_json::from_str::<BuildRequest>(text).map_err(Error::input).and_then(|request| {
                // The builder may have copied files that Git ignores into the image.
                Ok((sources.built_image(&request)?, Some(add_private_marker(host)?)))
            })
        }
        ValueKind::Path => host.real_path(&evaluator.as_path(from)?).and_then(|path| {
            let image = sources.image_in_archive(&path)?;
            let is_private = !path.starts_with(host.services.store()?.directory())
                && git_ignore::may_be_ignored(&path);
            Ok((image, if is_private { Some(add_private_marker(host)?) } else { None }))
        }),
        _ => sources.image_in_registry(evaluator.as_str(from)?).map(|image| (image, None)),
    };
    let (image, marker) = result.map_err(|error| to_eval_error(error.during(location)))?;
    let marker = marker.map(|marker| marker.to_string());
    Ok(evaluator.string(json!({ "image": image, "privateMarker": marker }).to_string()))
}

/// `__compose { files, findOverride, profiles, environment }` returns `{ services, privateMarker }`. The crate
/// `store-compose` defines the form of a service.
fn compose(
    evaluator: &Evaluator,
    host: &StoreHost,
    arguments: NixValue,
) -> store_eval::Result<NixValue> {
    let attribute = |name| evaluator.required_attr(arguments, name);
    let mut files = Vec::new();
    for file in evaluator.as_list(attribute("files")?)? {
        files.push(host.real_path(&evaluator.as_path(file)?).map_err(to_eval_error)?);
    }
    let mut request = store_compose::Request {
        files,
        find_override: evaluator.as_bool(attribute("findOverride")?)?,
        profiles: as_strings(evaluator, attribute("profiles")?)?
            .into_iter()
            .map(str::to_owned)
            .collect(),
        environment: [].into(),
        process_variable: &|name| env::var(name).ok(),
    };
    for (name, value) in evaluator.attrs(attribute("environment")?)? {
        request.environment.insert(name, evaluator.as_str(value)?.to_owned());
    }
    let mut project = store_compose::load(&request).map_err(|error| {
        to_eval_error(Error { hint: error.hint.clone(), ..Error::input(&error) })
    })?;
    for warning in &project.warnings {
        host.services.print_message(&format!("warning: {warning}"));
    }
    // Docker follows a symbolic link at the source of a mount, whereas Nix would copy the link itself.
    for mount in project.services.values_mut().flat_map(|service| &mut service.mounts) {
        if let store_compose::MountSource::Bind { path }
        | store_compose::MountSource::File { path: Some(path), .. } = &mut mount.source
        {
            *path = path.canonicalize().path_context("read", path).map_err(to_eval_error)?;
            project.has_private_values |= git_ignore::may_be_ignored(path);
        }
    }
    let mut marker = None;
    if project.has_private_values {
        marker = Some(add_private_marker(host).map_err(to_eval_error)?.to_string());
    }
    let services = serde_json::to_value(&project.services)
        .map_err(|cause| to_eval_error(Error::input(cause)))?;
    Ok(evaluator.string(json!({ "services": services, "privateMarker": marker }).to_string()))
}

/// Adds the [private marker](PRIVATE_MARKER_NAME) to the store. `store push` holds back whatever is built
/// from it.
fn add_private_marker(host: &StoreHost) -> Result<StorePath> {
    let store = host.services.store()?;
    let scratch = store.scratch()?;
    let file = scratch.join(PRIVATE_MARKER_NAME);
    // There is only one marker, so that images with equal layers still share them.
    fs::write(&file, "What is built from this file may hold private data.\n")
        .path_context("write", &file)?;
    let marker = store.add_file(PRIVATE_MARKER_NAME, &file)?;
    let table = IgnoredFilesTable::new(store);
    if table.get(&marker)?.is_none() {
        table.set(&marker, &IgnoredFiles::for_private_marker())?;
    }
    Ok(marker)
}
