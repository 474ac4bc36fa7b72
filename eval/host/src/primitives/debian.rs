//! The built-in functions with which the Nix library in `lib/` looks up Debian packages. The
//! answers come from the project's lock file `store.lock`, which pins package versions, or from a
//! Debian mirror's index.

use std::rc::Rc;
use std::sync::Arc;

use store_eval::{Evaluator, NixValue, Result};
use store_packages::PackageSources;

use super::{as_strings, string_list, to_eval_error};
use crate::host::StoreHost;

pub(super) fn register(evaluator: &mut Evaluator, host: &Rc<StoreHost>) {
    let mut define =
        |name,
         arity,
         primitive: fn(&Evaluator, &Arc<PackageSources>, &[NixValue]) -> Result<NixValue>| {
            let services = host.services.clone();
            evaluator.register(name, arity, move |evaluator, arguments| {
                primitive(evaluator, services.debian().map_err(to_eval_error)?, arguments)
            });
        };
    define("__debianOffered", 1, available_packages);
    define("__debianWithdrawn", 1, withdrawn_packages);
    define("__debianVersion", 1, version);
    define("__debianSourceOf", 1, source_package_name);
    define("__debianSource", 1, source_package);
    define("__debianBrought", 2, sources_in_closure);
    define("__repositoryVersions", 1, repository_versions);
}

/// `__debianOffered function` returns a set with the attribute `NAME = function "NAME"` for every package.
fn available_packages(
    evaluator: &Evaluator,
    debian: &Arc<PackageSources>,
    arguments: &[NixValue],
) -> Result<NixValue> {
    Ok(evaluator.lazy_set(debian.available_names().map_err(to_eval_error)?, arguments[0]))
}

/// `__debianWithdrawn function` returns a set like `__debianOffered`, for the packages that the
/// lock file pins and the mirror no longer has.
fn withdrawn_packages(
    evaluator: &Evaluator,
    debian: &Arc<PackageSources>,
    arguments: &[NixValue],
) -> Result<NixValue> {
    Ok(evaluator.lazy_set(debian.withdrawn_names().map_err(to_eval_error)?, arguments[0]))
}

/// `__debianVersion name` returns the version of a binary package, or null.
fn version(
    evaluator: &Evaluator,
    debian: &Arc<PackageSources>,
    arguments: &[NixValue],
) -> Result<NixValue> {
    let version = debian.version(evaluator.as_str(arguments[0])?).map_err(to_eval_error)?;
    Ok(version.map_or_else(|| evaluator.null(), |version| evaluator.string(version)))
}

/// `__debianSourceOf name` returns the name of the source package of a binary package, or null.
fn source_package_name(
    evaluator: &Evaluator,
    debian: &Arc<PackageSources>,
    arguments: &[NixValue],
) -> Result<NixValue> {
    let source = debian.source_name(evaluator.as_str(arguments[0])?).map_err(to_eval_error)?;
    Ok(source.map_or_else(|| evaluator.null(), |source| evaluator.string(source)))
}

/// `__debianSource name` returns the version, the build dependencies and the files of a source package.
fn source_package(
    evaluator: &Evaluator,
    debian: &Arc<PackageSources>,
    arguments: &[NixValue],
) -> Result<NixValue> {
    let (name, source) =
        debian.source_package(evaluator.as_str(arguments[0])?).map_err(to_eval_error)?;
    let mut files = Vec::new();
    for file in &source.files {
        files.push(evaluator.set(&[
            ("file", evaluator.string(&file.file)),
            ("size", evaluator.string(file.size.to_string())),
            ("sha256", evaluator.string(&file.sha256)),
        ]));
    }
    // These attributes let a download find a file on Debian's snapshot service.
    let mut index = Vec::new();
    if let Some((archive, date)) = source.archive.zip(source.date) {
        index.push(("archive", evaluator.string(archive.name())));
        index.push(("date", evaluator.string(date.to_string())));
    }
    // This attribute says that the service may lack the file, which therefore must not be evicted.
    if source.own_keyring {
        index.push(("ownKeyring", evaluator.string("1")));
    }
    Ok(evaluator.set(&[
        ("name", evaluator.string(name)),
        ("version", evaluator.string(&source.version)),
        ("index", evaluator.set(&index)),
        ("isIndependent", evaluator.bool(source.independent)),
        ("buildDepends", string_list(evaluator, &source.build_depends)),
        ("buildDependsIndep", string_list(evaluator, &source.build_depends_indep)),
        ("files", evaluator.list(&files)),
    ]))
}

/// `__debianBrought sources names` filters the list of source packages `sources`. It keeps a source
/// package if installing the binary packages `names`, with their dependencies, installs something
/// that is built from that source.
fn sources_in_closure(
    evaluator: &Evaluator,
    debian: &Arc<PackageSources>,
    arguments: &[NixValue],
) -> Result<NixValue> {
    let sources = as_strings(evaluator, arguments[0])?.into_iter().map(String::from).collect();
    let names = as_strings(evaluator, arguments[1])?.into_iter().map(String::from).collect();
    Ok(string_list(
        evaluator,
        debian.sources_installed_with(&sources, &names).map_err(to_eval_error)?,
    ))
}

/// `__repositoryVersions json` returns the version of each package in the third-party apt repository that
/// `json` describes.
fn repository_versions(
    evaluator: &Evaluator,
    debian: &Arc<PackageSources>,
    arguments: &[NixValue],
) -> Result<NixValue> {
    let json = evaluator.as_str(arguments[0])?;
    let versions = debian.repository_versions(json).map_err(to_eval_error)?;
    let attributes: Vec<_> =
        versions.iter().map(|(name, version)| (name.as_str(), evaluator.string(version))).collect();
    Ok(evaluator.set(&attributes))
}
