//! The values of the setting `image-builder`, which names the program that builds Dockerfiles.

use serde::Deserialize;

/// A program that builds images.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ImageBuilder {
    Docker,
    Podman,
    Buildah,
}

impl ImageBuilder {
    /// Says how to choose a builder.
    pub const HINT: &str = "set STORE_IMAGE_BUILDER, or `image-builder` in ~/.config/store/config.toml, to \
        docker, podman or buildah. That builder runs the Dockerfile outside the sandbox of `store`";

    pub(super) fn program(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::Podman => "podman",
            Self::Buildah => "buildah",
        }
    }
}

impl std::str::FromStr for ImageBuilder {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let builders = [Self::Docker, Self::Podman, Self::Buildah];
        builders
            .into_iter()
            .find(|builder| builder.program() == text)
            .ok_or("it must be docker, podman or buildah".into())
    }
}
