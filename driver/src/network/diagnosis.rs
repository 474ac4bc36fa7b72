//! Adds to the message of a failed test whatever in its network may explain the failure.
//!
//! The script only sees a symptom, such as a timeout. The cause is often elsewhere: a service has
//! died, a machine has run out of memory, or the script has left a network fault behind, or a
//! process that one of its breakpoints keeps stopped (a *held* process). Each paragraph that is
//! added starts with a newline.

use std::time::Duration;
use std::{fs, thread};

use store_core::{Error, ErrorKind};

use super::TestNetwork;

/// How long to wait for journal entries that are still on their way from a machine. Nothing
/// announces that no more will come.
const JOURNAL_DELAY: Duration = Duration::from_millis(300);
const MAX_FAILED_SERVICES: usize = 5;
const MAX_FAULTY_LINKS: usize = 6;

/// Returns the message of `error` with all explanations added. This also saves a screenshot of each
/// machine that has a screen, so call it while the machines still run.
pub(crate) fn diagnose(network: &TestNetwork<'_>, error: &Error) -> String {
    let findings = describe_sanitizer_findings(network, error);
    save_screenshots(network);
    if network.nodes.iter().any(|node| node.has_systemd() && node.is_on()) {
        thread::sleep(JOURNAL_DELAY);
    }
    format!("{}{findings}{}", error.message, describe_circumstances(network))
}

/// Describes the held processes, the network faults, the journal of the machine that was used last,
/// the failed services, and the processes that were killed for lack of memory.
pub(crate) fn describe_circumstances(network: &TestNetwork<'_>) -> String {
    let mut text = String::new();
    for node in &network.nodes {
        text += &node.log.watches.table().describe_holds(node.name());
    }
    text += &describe_network_faults(network);

    let failed_services: Vec<_> = network
        .nodes
        .iter()
        .flat_map(|node| node.log.describe_failed_services())
        .take(MAX_FAILED_SERVICES)
        .collect();
    if let Some(call) = network.timeline.last_machine_call()
        && let Some(node) = network.node(&call.machine)
    {
        let quoted_units: Vec<&str> = failed_services
            .iter()
            .filter(|service| service.machine == call.machine)
            .filter_map(|service| service.quoted_unit.as_deref())
            .collect();
        text += &node.log.quote_journal(&call.subject, &quoted_units);
    }
    for service in &failed_services {
        text += &service.paragraph;
    }
    text + &describe_oom_kills(network)
}

/// Returns the sanitizers' reports, except for a report that is itself the test's `failure`.
fn describe_sanitizer_findings(network: &TestNetwork<'_>, failure: &Error) -> String {
    let mut findings: Vec<Error> = Vec::new();
    findings.extend(
        network.watchdog.failure().filter(|error| error.kind == ErrorKind::SanitizerFinding),
    );
    findings.extend(network.nodes.iter().filter_map(|node| node.log.check_sanitizers().err()));
    if failure.kind == ErrorKind::SanitizerFinding {
        findings.retain(|finding| finding.message != failure.message);
    }
    findings.iter().map(|finding| format!("\n{}", finding.message)).collect()
}

fn describe_oom_kills(network: &TestNetwork<'_>) -> String {
    let mut text = String::new();
    for node in &network.nodes {
        let victims = node.log.oom_victims();
        if !victims.is_empty() {
            text += &format!(
                "\n{} ran out of memory, and its kernel killed process {}; its \
                 virtualisation.memorySize is {} MiB",
                node.name(),
                victims.join(", "),
                node.manifest.hardware.memory_size
            );
        }
    }
    text
}

/// Lists the links on which the script has added a fault, such as a partition, and has not healed
/// it.
fn describe_network_faults(network: &TestNetwork<'_>) -> String {
    let links = network.switch.faulty_paths();
    if links.is_empty() {
        return String::new();
    }
    let mut descriptions: Vec<_> = links
        .iter()
        .take(MAX_FAULTY_LINKS)
        .map(|&(from, to)| format!("{} → {}", network.nodes[from].name(), network.nodes[to].name()))
        .collect();
    if links.len() > MAX_FAULTY_LINKS {
        descriptions.push("…".into());
    }
    format!("\nthe script's faults still hold for {}", descriptions.join(", "))
}

fn save_screenshots(network: &TestNetwork<'_>) {
    for node in &network.nodes {
        if node.has_screen()
            && let Some(machine) = node.machine()
            && let Ok(png) = machine.screenshot()
        {
            let path = network.log.directory.join(format!("machines/{}/failure.png", node.name()));
            // The failure itself matters more than a screenshot that cannot be written.
            let _ = fs::write(path, png);
        }
    }
}
