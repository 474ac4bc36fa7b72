//! Groups of flags that several subcommands share, and the parsers for their values.

pub(crate) mod amounts;
pub(crate) mod build;
pub(crate) mod cluster;
pub(crate) mod coverage;
pub(crate) mod expression;
pub(crate) mod limits;
pub(crate) mod link;
pub(crate) mod machines;
pub(crate) mod variants;
