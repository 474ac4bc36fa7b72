//! The cache server's counters, which `/metrics` shows in Prometheus's text format.

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering};

use hyper::StatusCode;

use super::storage::ServerStorage;

/// The protocol that a request belongs to.
#[derive(Clone, Copy)]
pub(super) enum CacheProtocol {
    Nix,
    Bazel,
    KeyValue,
}

#[derive(Clone, Copy)]
enum RequestOutcome {
    Hit,
    Miss,
    Write,
    Refused,
    Error,
}

/// The labels for the variants of [`CacheProtocol`], in the same order.
const PROTOCOL_LABELS: [&str; 3] = ["nix", "bazel", "kv"];
/// The labels for the variants of [`RequestOutcome`], in the same order.
const OUTCOME_LABELS: [&str; 5] = ["hit", "miss", "write", "refused", "error"];

#[derive(Default)]
pub(super) struct Metrics {
    /// The number of requests, by protocol and then by outcome.
    requests: [[AtomicU64; OUTCOME_LABELS.len()]; PROTOCOL_LABELS.len()],
    open_connections: AtomicU64,
    pub sent_bytes: AtomicU64,
    pub received_bytes: AtomicU64,
}

/// Counts as one open connection until it is dropped.
pub(super) struct ConnectionGuard<'a>(&'a AtomicU64);

impl Metrics {
    pub(super) fn count_request(
        &self,
        protocol: CacheProtocol,
        is_write: bool,
        status: StatusCode,
    ) {
        let outcome = match status.as_u16() {
            ..300 if is_write => RequestOutcome::Write,
            ..300 => RequestOutcome::Hit,
            404 => RequestOutcome::Miss,
            500 => RequestOutcome::Error,
            _ => RequestOutcome::Refused,
        };
        self.requests[protocol as usize][outcome as usize].fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn count_connection(&self) -> ConnectionGuard<'_> {
        self.open_connections.fetch_add(1, Ordering::Relaxed);
        ConnectionGuard(&self.open_connections)
    }

    pub(super) fn to_text(&self, storage: &ServerStorage) -> String {
        let load = |counter: &AtomicU64| counter.load(Ordering::Relaxed);
        let mut text = metric_header("requests_total", "Requests that have been answered.");
        for (protocol, counters) in PROTOCOL_LABELS.iter().zip(&self.requests) {
            for (outcome, counter) in OUTCOME_LABELS.iter().zip(counters) {
                let labels = format!(r#"protocol="{protocol}",outcome="{outcome}""#);
                let _ = writeln!(text, "store_requests_total{{{labels}}} {}", load(counter));
            }
        }
        for (name, help, value) in [
            ("sent_bytes_total", "Bytes of responses.", load(&self.sent_bytes)),
            ("received_bytes_total", "Bytes of uploads.", load(&self.received_bytes)),
            (
                "evicted_objects_total",
                "Objects removed to make room.",
                load(&storage.evicted_objects),
            ),
            ("connections", "Open connections.", load(&self.open_connections)),
            (
                "size_bytes",
                "The size of the store when it was last measured, plus all uploads since.",
                load(&storage.estimated_size),
            ),
            ("max_size_bytes", "The limit on the size of the store.", storage.max_size),
        ] {
            let _ = writeln!(text, "{}store_{name} {value}", metric_header(name, help));
        }
        text
    }
}

impl Drop for ConnectionGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Returns the `HELP` and `TYPE` lines of a metric. By Prometheus's convention, a counter's name ends in `_total`.
fn metric_header(name: &str, help: &str) -> String {
    let metric_type = if name.ends_with("_total") { "counter" } else { "gauge" };
    format!("# HELP store_{name} {help}\n# TYPE store_{name} {metric_type}\n")
}
