//! The test driver: it runs a test's Python script against the test's machines, and writes the
//! report.
//!
//! A test is a derivation whose builder is `builtin:vm-test`, and [`register_builtins`] teaches a
//! `Builder` to build such derivations. Starting the machines is left to the crate `store-machine`,
//! so this crate knows nothing of QEMU's flags.
//!
//! A test has a setup script, `testScript`, and may have *cases*, each of which is one scenario,
//! written as a list of *steps*. A step is a piece of Python. Cases that begin with the same steps
//! share them, so the steps form a tree. A *branch* is one network of machines and one Python
//! process that follow one path down that tree. Where cases continue differently, a new branch is
//! *forked*: it starts from a snapshot of the machines.
//!
//! | Module | Purpose |
//! |---|---|
//! | `builtins`, `context` | Turn a derivation into the state that all branches of a test share |
//! | `case_tree`, `cache_keys` | The tree of steps, and the cache keys of its steps and cases |
//! | `case_runner` | Runs the branches, and forks them from snapshots |
//! | `script`, `protocol`, `server` | Run Python, and answer the calls that it makes |
//! | `calls` | What each call does |
//! | `network`, `node` | The machines of one branch |
//! | `logs`, `timeline`, `watches` | What the machines have printed, what the script has called, and the hits of its breakpoints |
//! | `results`, `coverage`, `report` | The test's output |
//! | `fork_server`, `machine_pool` | Machines for tools other than a test script |

mod accept;
mod backends;
mod binaries;
mod builtins;
mod cache_keys;
mod calls;
mod capacity;
mod case_runner;
mod case_tree;
mod change_signal;
mod clock;
mod context;
mod coverage;
mod deadline;
mod flakiness;
mod fork_server;
mod instrumentation;
mod logs;
mod machine_pool;
mod network;
mod node;
mod port_forwarding;
mod protocol;
mod python;
mod report;
mod results;
mod script;
mod server;
mod settings;
mod stopwatch;
mod tasks;
#[cfg(test)]
mod test_support;
mod timeline;
mod watches;

pub use builtins::{MachineHarness, register_builtins};
pub use machine_pool::{AgentResponse, MachinePool, PoolPurpose, PoolSnapshot, RunningMachines};
pub use network::agent::RequestEvent;
pub use python::python_client_files;
pub use report::{
    CaseResult, CombinedReport, Flakiness, RepeatCounts, ScriptFailure, TestOutcome, TestReport,
};
pub use settings::{ForkServerSettings, LineLocator, TestSelection, TestSettings};
pub use store_agent::tracking::glob_matches;
pub use store_machine::{
    Accelerator, Trial, container_host, describe_containers, open_kvm, renew_kvm_verdict,
};
