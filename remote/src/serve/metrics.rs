//! Counters, in Prometheus's text format.

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering};

use hyper::StatusCode;

use super::keeper::Keeper;

const PROTOCOLS: [&str; 3] = ["nix", "bazel", "kv"];
const OUTCOMES: [&str; 5] = ["hit", "miss", "write", "refused", "error"];

#[derive(Clone, Copy)]
pub(super) enum Protocol {
    Nix,
    Bazel,
    Kv,
}

#[derive(Default)]
pub(super) struct Metrics {
    requests: [[AtomicU64; OUTCOMES.len()]; PROTOCOLS.len()],
    connections: AtomicU64,
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

pub(super) struct Connection<'a>(&'a AtomicU64);

impl Metrics {
    pub(super) fn count(&self, protocol: Protocol, writes: bool, status: StatusCode) {
        let outcome = match status.as_u16() {
            ..300 if writes => "write",
            ..300 => "hit",
            404 => "miss",
            500 => "error",
            _ => "refused",
        };
        let counters = self.requests[protocol as usize].iter().zip(OUTCOMES);
        counters
            .filter(|(_, it)| *it == outcome)
            .for_each(|(it, _)| _ = it.fetch_add(1, Ordering::Relaxed));
    }

    /// It is counted for as long as this lasts.
    pub(super) fn connection(&self) -> Connection<'_> {
        self.connections.fetch_add(1, Ordering::Relaxed);
        Connection(&self.connections)
    }

    pub(super) fn text(&self, keeper: &Keeper) -> String {
        let value = |counter: &AtomicU64| counter.load(Ordering::Relaxed);
        let head = |name: &str, help: &str| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            format!("# HELP store_{name} {help}\n# TYPE store_{name} {kind}\n")
        };
        let mut text = head("requests_total", "Requests that have been answered.");
        for (protocol, counters) in PROTOCOLS.iter().zip(&self.requests) {
            for (outcome, count) in OUTCOMES.iter().zip(counters.iter().map(value)) {
                let labels = format!(r#"protocol="{protocol}",outcome="{outcome}""#);
                let _ = writeln!(text, "store_requests_total{{{labels}}} {count}");
            }
        }
        for (name, help, value) in [
            ("sent_bytes_total", "Bytes of responses.", value(&self.sent)),
            ("received_bytes_total", "Bytes of uploads.", value(&self.received)),
            ("evicted_objects_total", "Objects removed to make room.", value(&keeper.evicted)),
            ("connections", "Open connections.", value(&self.connections)),
            (
                "size_bytes",
                "The size of the store at its last count, with all uploads since.",
                value(&keeper.size),
            ),
            ("max_size_bytes", "The limit on that size.", keeper.limit),
        ] {
            let _ = writeln!(text, "{}store_{name} {value}", head(name, help));
        }
        text
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
