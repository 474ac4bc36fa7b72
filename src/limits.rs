//! The limits on builds as flags, variables and keys.

use std::env;
use std::str::FromStr;

use serde::Deserialize;
use store_builder::Limits;
use store_core::{Error, Result};

use crate::amounts::{Size, Time};

// Zero means no limit.
#[derive(clap::Args, Default, Deserialize)]
#[command(next_help_heading = "Limits on each build (0 for none)")]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct LimitSettings {
    /// How long it may run, such as 90 or 10m [env: STORE_TIMEOUT]
    #[arg(long, value_name = "TIME")]
    timeout: Option<Time>,
    /// How long it may print nothing [env: STORE_MAX_SILENT_TIME]
    #[arg(long, value_name = "TIME")]
    max_silent_time: Option<Time>,
    /// How much memory it may use, such as 2G [env: STORE_MAX_MEMORY]
    #[arg(long, value_name = "SIZE")]
    max_memory: Option<Size>,
    /// How many processes and threads it may have [env: STORE_MAX_PROCESSES] [default: 8192]
    #[arg(long, value_name = "N")]
    max_processes: Option<u64>,
    /// How much it may print [env: STORE_MAX_LOG_SIZE] [default: 1G]
    #[arg(long, alias = "max-build-log-size", value_name = "SIZE")]
    max_log_size: Option<Size>,
}

impl LimitSettings {
    pub(crate) fn from_environment() -> Result<Self> {
        Ok(Self {
            timeout: variable("STORE_TIMEOUT")?,
            max_silent_time: variable("STORE_MAX_SILENT_TIME")?,
            max_memory: variable("STORE_MAX_MEMORY")?,
            max_processes: variable("STORE_MAX_PROCESSES")?,
            max_log_size: variable("STORE_MAX_LOG_SIZE")?,
        })
    }

    /// These where they are set, and `others` elsewhere.
    pub(crate) fn over(&self, others: Limits) -> Limits {
        fn either<T: Default + PartialEq>(set: Option<T>, other: Option<T>) -> Option<T> {
            set.or(other).filter(|limit| *limit != T::default())
        }
        Limits {
            time: either(self.timeout.map(|time| time.0), others.time),
            silence: either(self.max_silent_time.map(|time| time.0), others.silence),
            memory: either(self.max_memory.map(|size| size.0), others.memory),
            processes: either(self.max_processes, others.processes),
            log: either(self.max_log_size.map(|size| size.0), others.log),
        }
    }
}

fn variable<T: FromStr<Err: std::fmt::Display>>(name: &str) -> Result<Option<T>> {
    let text = env::var(name).ok().filter(|text| !text.is_empty());
    let parse = |text: String| {
        text.parse().map_err(|why| Error::input(format!("{name} is '{text}': {why}")))
    };
    text.map(parse).transpose()
}
