//! Has the user's own image builder (Docker, Podman or Buildah) build a Dockerfile, and adds the image that
//! results to the store as an archive.
//!
//! The builder runs outside our sandbox, with the user's rights and network. So it runs only if the user has
//! chosen one with the setting `image-builder`. It runs at every evaluation, and its own cache makes that quick.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde::Deserialize;
use store_builder::log_tail;
use store_core::{CacheEntry, Context, Error, HashedFiles, Result, StorePath};

use super::build_program::ImageBuilder;
use crate::context::SourceContext;

/// The name of the saved image, in the builder's working directory and in the store.
const ARCHIVE_NAME: &str = "built-image.tar";

/// The key `build` of a Compose service.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BuildRequest {
    pub context: PathBuf,
    dockerfile: Option<PathBuf>,
    dockerfile_inline: Option<String>,
    args: BTreeMap<String, String>,
    target: Option<String>,
    additional_contexts: BTreeMap<String, String>,
    network: Option<String>,
    no_cache: bool,
    pull: bool,
}

/// Maps the ID of a built image to the base name of its archive in the store.
struct SavedImage;

impl CacheEntry for SavedImage {
    const KIND: &str = "built-image";
    type Key = str;
    type Value = String;
}

/// Builds the image, and returns the store object that is its archive.
pub(super) fn build_archive(context: &SourceContext, request: &BuildRequest) -> Result<StorePath> {
    let Some(builder) = context.settings.image_builder else {
        return Err(Error::input("`build` needs an image builder, and none is set")
            .hint(ImageBuilder::HINT));
    };
    let store = &context.store;
    let scratch = store.scratch()?;
    let new_command = || {
        let mut command = Command::new(builder.program());
        command.current_dir(scratch.path()).stdin(Stdio::null());
        command
    };

    let id_file = scratch.join("id");
    let mut build = new_command();
    build.arg("build").arg("--iidfile").arg(&id_file);
    add_flags(&mut build, builder, request, context.settings.offline);
    if let Some(text) = &request.dockerfile_inline {
        let file = scratch.join("Dockerfile");
        fs::write(&file, text).path_context("write", &file)?;
        build.arg("--file").arg(file);
    }
    context.progress.note(&format!(
        "running {} for {}",
        builder.program(),
        request.context.display()
    ));
    run(build.arg(&request.context))?;
    let id = fs::read_to_string(&id_file).path_context("read", &id_file)?;
    let id = id.trim();

    if let Some(name) = store.cache().get::<SavedImage>(id)
        && let Ok(archive) = StorePath::from_basename(name.as_bytes())
        && store.contains(&archive)?
    {
        return Ok(archive);
    }
    // The archive's name is relative, because these programs give a colon in a path a meaning.
    let mut save = new_command();
    match builder {
        ImageBuilder::Buildah => save.args([
            "push",
            id.trim_start_matches("sha256:"),
            &format!("docker-archive:{ARCHIVE_NAME}"),
        ]),
        ImageBuilder::Docker | ImageBuilder::Podman => {
            save.args(["save", "--output", ARCHIVE_NAME, id])
        }
    };
    run(&mut save)?;
    let archive =
        store.move_source(ARCHIVE_NAME, HashedFiles::read(&scratch.join(ARCHIVE_NAME), None)?)?;
    store.cache().put::<SavedImage>(id, &archive.to_basename());
    Ok(archive)
}

fn add_flags(build: &mut Command, builder: ImageBuilder, request: &BuildRequest, is_offline: bool) {
    if builder != ImageBuilder::Docker {
        // The OCI's format has no place for `HEALTHCHECK` and `SHELL`.
        build.args(["--layers", "--format=docker"]);
        if is_offline {
            build.arg("--pull=never");
        }
    }
    if request.pull && !is_offline {
        build.arg("--pull");
    }
    if request.no_cache {
        build.arg("--no-cache");
    }
    if let Some(file) = &request.dockerfile {
        build.arg("--file").arg(file);
    }
    for (flag, value) in [("target", &request.target), ("network", &request.network)] {
        build.args(value.iter().map(|value| format!("--{flag}={value}")));
    }
    for (flag, pairs) in
        [("build-arg", &request.args), ("build-context", &request.additional_contexts)]
    {
        build.args(pairs.iter().map(|(name, value)| format!("--{flag}={name}={value}")));
    }
}

/// Runs the builder. The error quotes the end of its output, but not its arguments, which may hold secrets.
fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let output = command.output().map_err(|cause| {
        Error::host(format!("cannot run {program}: {cause}"))
            .with_source(cause)
            .hint("install it, or choose another image-builder")
    })?;
    if output.status.success() {
        return Ok(());
    }
    let tail = log_tail(&[output.stdout, output.stderr].concat());
    Err(Error::failure(format!("{program} failed ({}); its output ends:{tail}", output.status)))
}
