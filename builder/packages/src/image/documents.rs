//! Reads the JSON documents of a container image, in the formats of both the OCI and Docker.
//!
//! An *index* lists one manifest for each platform, and may list further indexes. A *manifest* names the
//! image's configuration and its layers. The *configuration* says how to run the image, and has the layers'
//! *diff IDs*, which are the hashes of the layers' uncompressed tar archives.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use store_core::{Error, Result};

use super::reference::Sha256;

/// The size limit of one document. Real documents have a few kilobytes.
pub(super) const MAX_DOCUMENT_SIZE: u64 = 16 << 20;
/// The limit on the indexes that lead to one manifest.
const MAX_INDEX_DEPTH: usize = 8;
/// Docker itself allows about 125 layers.
const MAX_LAYERS: usize = 1000;
/// The only platform that machines have.
const PLATFORM: &str = "linux/amd64";
/// The annotation with which an OCI layout gives an image its tag.
const NAME_ANNOTATION: &str = "org.opencontainers.image.ref.name";

/// What the documents say about the image for our platform.
pub(super) struct ImageDocuments {
    /// The lowest layer comes first, here and in `diff_ids`.
    pub layers: Vec<Descriptor>,
    pub diff_ids: Vec<Sha256>,
    pub settings: RunSettings,
}

/// A document's pointer to another document or to a layer.
#[derive(Serialize, Deserialize)]
pub(super) struct Descriptor {
    pub digest: Sha256,
    pub size: u64,
    #[serde(skip_serializing)]
    platform: Option<Platform>,
    #[serde(skip_serializing)]
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Platform {
    os: Option<String>,
    architecture: Option<String>,
    variant: Option<String>,
}

/// An index has `manifests`, and a manifest has the other two fields.
#[derive(Deserialize)]
struct IndexOrManifest {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// An image's configuration.
#[derive(Deserialize)]
pub(super) struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<RunSettings>,
    rootfs: Option<LayerList>,
}

#[derive(Deserialize)]
struct LayerList {
    diff_ids: Option<Vec<Sha256>>,
}

/// How to run an image. The fields keep Docker's names for the Nix code, and any of them may be null.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct RunSettings {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    stop_signal: Option<String>,
    stop_timeout: Option<u32>,
    shell: Option<Vec<String>>,
    healthcheck: Option<HealthCheck>,
    #[serde(default, deserialize_with = "keys")]
    volumes: BTreeSet<String>,
    #[serde(default, deserialize_with = "keys")]
    exposed_ports: BTreeSet<String>,
}

/// The two durations are in nanoseconds.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HealthCheck {
    test: Option<Vec<String>>,
    interval: Option<i64>,
    timeout: Option<i64>,
}

impl ImageDocuments {
    /// Follows the index or manifest `top` to the image for our platform. `fetch` returns the document with
    /// a digest, and must verify that digest. Its first argument is the part of a registry's URL that names
    /// the kind of document: "manifests" or "blobs".
    pub(super) fn read(
        top: &[u8],
        fetch: impl Fn(&str, &Sha256) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let mut document: IndexOrManifest = parse("manifest", top)?;
        for _ in 0..MAX_INDEX_DEPTH {
            let Some(entries) = &document.manifests else { break };
            document = parse("manifest", &fetch("manifests", &choose_entry(entries)?.digest)?)?;
        }
        let Some(config) = document.config else {
            return Err(Error::input(
                "its manifest is in neither the OCI's format nor Docker's version 2",
            ));
        };
        let layers = document.layers.unwrap_or_default();
        let (settings, diff_ids) =
            Configuration::read(&fetch("blobs", &config.digest)?, layers.len())?;
        Ok(Self { layers, diff_ids, settings })
    }
}

impl Configuration {
    /// Returns the settings and the diff IDs of an image whose manifest lists `layer_count` layers. Fails if
    /// the image is for another platform.
    pub(super) fn read(bytes: &[u8], layer_count: usize) -> Result<(RunSettings, Vec<Sha256>)> {
        let Self { platform, config, rootfs } = parse("configuration", bytes)?;
        let Some(rootfs) = rootfs else {
            return Err(Error::input(
                "it is not a container image: its configuration has no `rootfs`",
            ));
        };
        if platform.name() != PLATFORM {
            return Err(wrong_platform_error(&platform.name()));
        }
        if layer_count > MAX_LAYERS {
            return Err(Error::input(format!("it has more than {MAX_LAYERS} layers")));
        }
        let diff_ids = rootfs.diff_ids.unwrap_or_default();
        if diff_ids.len() != layer_count {
            return Err(Error::input(format!(
                "it is damaged: its manifest has {layer_count} layers, and its configuration {}",
                diff_ids.len()
            )));
        }
        Ok((config.unwrap_or_default(), diff_ids))
    }
}

impl Platform {
    fn name(&self) -> String {
        let part = |name: &Option<String>| name.clone().unwrap_or("unknown".into());
        format!("{}/{}", part(&self.os), part(&self.architecture))
    }
}

/// Chooses the entry of an index that leads to the image for our platform. Attestations are skipped, because
/// they have the platform `unknown/unknown`.
fn choose_entry(entries: &[Descriptor]) -> Result<&Descriptor> {
    let platform_of = |entry: &Descriptor| entry.platform.as_ref().map(Platform::name);
    let candidates: Vec<_> = entries
        .iter()
        .filter(|entry| platform_of(entry).is_none_or(|name| name == PLATFORM))
        .collect();
    // A variant such as `v3` needs instructions that an emulated processor may lack.
    let needs_variant = |entry: &&&Descriptor| {
        let variant = entry.platform.as_ref().and_then(|platform| platform.variant.as_deref());
        !matches!(variant, None | Some("" | "v1"))
    };
    let Some(chosen) = candidates.iter().min_by_key(needs_variant) else {
        let mut platforms: BTreeSet<_> = entries.iter().filter_map(platform_of).collect();
        platforms.remove("unknown/unknown");
        if platforms.is_empty() {
            return Err(Error::input("its index lists no image"));
        }
        return Err(wrong_platform_error(&Vec::from_iter(platforms).join(", ")));
    };
    let name_of = |entry: &Descriptor| entry.annotations.as_ref()?.get(NAME_ANNOTATION).cloned();
    let is_other_image =
        |entry: &&Descriptor| entry.digest != chosen.digest && name_of(entry) != name_of(chosen);
    if candidates.iter().any(is_other_image) {
        return Err(several_images_error(candidates.iter().filter_map(|entry| name_of(entry))));
    }
    Ok(chosen)
}

fn wrong_platform_error(platforms: &str) -> Error {
    Error::input(format!("it is for {platforms}, and machines are {PLATFORM}"))
        .hint(format!("build or pull it with `--platform {PLATFORM}`"))
}

pub(super) fn several_images_error(names: impl Iterator<Item = String>) -> Error {
    Error::input(format!("it holds several images: {}", Vec::from_iter(names).join(", ")))
        .hint("save the image that the machine needs into an archive of its own")
}

/// Parses a document. `kind` names the document in the error.
pub(super) fn parse<T: DeserializeOwned>(kind: &str, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|cause| Error::input(format!("its {kind} is damaged: {cause}")).with_source(cause))
}

/// Reads a set that is written as an object with empty values, or as null.
fn keys<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<BTreeSet<String>, D::Error> {
    let object = Option::<BTreeMap<String, IgnoredAny>>::deserialize(deserializer)?;
    Ok(object.unwrap_or_default().into_keys().collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Reads the last of `documents`, which may refer to the others.
    fn read(documents: &[Value]) -> Result<ImageDocuments> {
        let texts: Vec<_> =
            documents.iter().map(|document| document.to_string().into_bytes()).collect();
        ImageDocuments::read(texts.last().unwrap(), |_, digest| {
            Ok(texts.iter().find(|text| Sha256::of(text) == *digest).expect("it is known").clone())
        })
    }

    fn pointer(document: &Value, platform: &str) -> Value {
        let mut pointer =
            json!({ "digest": Sha256::of(document.to_string().as_bytes()), "size": 1 });
        if let [os, architecture, rest @ ..] = &platform.split('/').collect::<Vec<_>>()[..] {
            pointer["platform"] =
                json!({ "os": os, "architecture": architecture, "variant": rest.first() });
        }
        pointer
    }

    fn image(architecture: &str) -> [Value; 2] {
        let config = json!({
            "os": "linux", "architecture": architecture, "rootfs": { "diff_ids": null },
            "config": { "User": "app", "Volumes": { "/data": {} }, "ExposedPorts": null },
        });
        let manifest = json!({ "config": pointer(&config, ""), "layers": [] });
        [config, manifest]
    }

    #[test]
    fn nested_indexes_lead_past_attestations_and_variants_to_our_platform() {
        let [config, manifest] = image("amd64");
        let absent = json!("absent");
        let inner = json!({ "manifests": [
            pointer(&absent, "unknown/unknown"), pointer(&absent, "linux/arm64"),
            pointer(&absent, "linux/amd64/v3"), pointer(&manifest, "linux/amd64"),
        ] });
        let outer = json!({ "manifests": [pointer(&inner, "")] });
        let settings = read(&[config, manifest, inner, outer]).unwrap().settings;
        assert_eq!(settings.user.as_deref(), Some("app"));
        assert_eq!(Vec::from_iter(settings.volumes), ["/data"]);
    }

    #[test]
    fn another_platform_is_refused_by_name() {
        let message = |documents: &[Value]| read(documents).err().unwrap().message;
        assert_eq!(message(&image("arm64")), "it is for linux/arm64, and machines are linux/amd64");
        let entries = ["linux/s390x", "unknown/unknown"].map(|name| pointer(&json!(0), name));
        assert!(
            message(&[json!({ "manifests": entries })]).starts_with("it is for linux/s390x, and")
        );
        assert!(message(&[json!({ "schemaVersion": 1 })]).contains("neither"));
    }
}
