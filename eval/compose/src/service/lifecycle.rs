//! Reads a service's restart policy and health check.

use crate::error::Result;
use crate::node::Node;
use crate::syntax::scalars;
use crate::{Healthcheck, Restart};

/// Returns the policy and the limit on restarts. `deploy.restart_policy` takes precedence over
/// `restart`. A limit of 0 means that there is no limit.
pub(super) fn read_restart(service: &Node) -> Result<(Restart, Option<u32>)> {
    let mut policy = service.read("restart", read_short_policy)?.unwrap_or((Restart::No, 0));
    if let Some(node) = service.get_path(&["deploy", "restart_policy"]) {
        node.check_keys("condition delay max_attempts window")?;
        let restart = node.read("condition", read_condition)?.unwrap_or(Restart::Always);
        policy = (restart, node.read("max_attempts", scalars::number)?.unwrap_or(0));
    }
    let (restart, limit) = policy;
    Ok((restart, (limit > 0 && restart != Restart::No).then_some(limit)))
}

fn read_short_policy(node: &Node) -> Result<(Restart, u32)> {
    match node.text()?.strip_prefix("on-failure:") {
        Some(limit) => {
            let limit = limit.parse().map_err(|_| node.invalid("like `on-failure:3`"))?;
            Ok((Restart::OnFailure, limit))
        }
        None => Ok((read_condition(node)?, 0)),
    }
}

/// Docker Compose accepts the words of `restart` and of `restart_policy` in both places.
fn read_condition(node: &Node) -> Result<Restart> {
    match node.text()? {
        "no" | "none" => Ok(Restart::No),
        "always" | "unless-stopped" | "any" => Ok(Restart::Always),
        "on-failure" => Ok(Restart::OnFailure),
        _ => Err(node.invalid("`no`, `always`, `unless-stopped` or `on-failure`")),
    }
}

pub(super) fn read_healthcheck(node: &Node) -> Result<Healthcheck> {
    node.check_keys("test interval timeout retries start_period start_interval disable")?;
    node.read("retries", scalars::number)?;
    node.read("start_period", scalars::duration)?;
    node.read("start_interval", scalars::duration)?;
    let mut test = node.read("test", read_test)?;
    if scalars::is_enabled(node, "disable")? {
        test = Some(vec!["NONE".to_owned()]);
    }
    // For Docker, a duration of zero means that the image's setting applies.
    let positive = |key| Ok(node.read(key, scalars::duration)?.filter(|&seconds| seconds > 0.0));
    Ok(Healthcheck { test, interval: positive("interval")?, timeout: positive("timeout")? })
}

fn read_test(node: &Node) -> Result<Vec<String>> {
    if let Some(script) = node.scalar() {
        return Ok(vec!["CMD-SHELL".to_owned(), script.to_owned()]);
    }
    let mut words = node.texts()?;
    match words.first().map(String::as_str) {
        Some("NONE") => words.truncate(1),
        Some("CMD") if words.len() > 1 => {}
        Some("CMD-SHELL") if words.len() == 2 => {}
        // Docker passes further items to the shell, where they become `$0`, `$1` and so on.
        Some("CMD-SHELL") if words.len() > 2 => {
            words.splice(..1, ["CMD", "/bin/sh", "-c"].map(str::to_owned));
        }
        _ => {
            let message = "`test` must be `[NONE]`, or `CMD` or `CMD-SHELL` followed by a command";
            return Err(node.error(message));
        }
    }
    Ok(words)
}
