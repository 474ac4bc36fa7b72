//! The logic of the commands that examine what a store already holds: `store graph`, `store why-depends`,
//! `store path-info`, `store coverage` and `store verify --repair`. Nothing here prints anything.

mod coverage;
mod graph;
mod references;
mod repair;

pub use coverage::{CoverageReport, merge_coverage};
pub use graph::DependencyGraph;
pub use references::{ChainLink, ObjectInfos, closure_size, has_name, shortest_reference_chain};
pub use repair::{RepairSummary, finish_repair};
