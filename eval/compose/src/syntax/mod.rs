//! Parsers for the small languages that Compose files use. They know nothing about services.

pub(crate) mod command;
pub(crate) mod dotenv;
pub(crate) mod interpolation;
pub(crate) mod scalars;
pub(crate) mod yaml;
mod yaml_repair;
