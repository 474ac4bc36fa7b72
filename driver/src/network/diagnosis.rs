//! What the machines have to add to the message of a failure.

use std::thread;

use super::{Network, TICK};
use crate::held;
use crate::logs::FOUND;

impl Network<'_> {
    /// The whole message. It also keeps what each screen shows.
    pub(crate) fn diagnose(&self, message: &str) -> String {
        [message, &self.findings(message), &self.examine()].concat()
    }

    /// The report of a sanitizer, if `message` of a failure lacks that.
    fn findings(&self, message: &str) -> String {
        let end = held(&self.fate).end.clone().filter(|it| it.message.contains(FOUND));
        let all =
            end.into_iter().chain(self.nodes.iter().flat_map(|it| it.log.check_findings().err()));
        all.filter(|it| !message.contains(&it.message))
            .map(|it| format!("\n{}", it.message))
            .collect()
    }

    /// For the end of a failure's message: the journal of the machine that was used last, and what
    /// has died anywhere.
    pub(crate) fn circumstances(&self) -> String {
        let last =
            self.timeline.last().and_then(|(name, subject)| Some((self.node(&name)?, subject)));
        let deaths: String = self.nodes.iter().flat_map(|node| node.log.deaths()).take(5).collect();
        let journal =
            last.map(|(node, subject)| node.log.journal_tail(&subject)).unwrap_or_default();
        let is_told = journal.lines().last().is_some_and(|line| deaths.contains(line));
        let holds =
            self.nodes.iter().flat_map(|it| it.log.watches.ledger().describe_holds(it.name()));
        holds.collect::<String>()
            + &self.faults()
            + if is_told { "" } else { &journal }
            + &deaths
            + &self.oom_kills()
    }

    /// A paragraph for each machine that has run out of memory.
    fn oom_kills(&self) -> String {
        let mut text = String::new();
        for node in &self.nodes {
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

    /// A paragraph on those that the script has not healed.
    fn faults(&self) -> String {
        const SHOWN: usize = 6;
        let (ways, name) = (self.switch.faulty(), |at: usize| self.nodes[at].name());
        let shown =
            ways.iter().take(SHOWN).map(|&(from, to)| format!("{} → {}", name(from), name(to)));
        let shown: Vec<_> = shown.chain((ways.len() > SHOWN).then(|| "…".into())).collect();
        match shown.is_empty() {
            true => String::new(),
            false => format!("\nthe script's faults still hold for {}", shown.join(", ")),
        }
    }

    /// Keeps what each screen shows, and returns [`Self::circumstances`].
    fn examine(&self) -> String {
        for node in self.nodes.iter().filter(|node| node.has_screen()) {
            if let Some(Ok(picture)) = node.machine().map(|machine| machine.screenshot()) {
                // The failure itself matters more than why this could not be written.
                let file = self.log.folder.join(format!("machines/{}/failure.png", node.name()));
                let _ = std::fs::write(file, picture);
            }
        }
        // What a service has just said may still be on its way.
        if self.nodes.iter().any(|node| node.has_systemd() && node.machine().is_some()) {
            thread::sleep(6 * TICK);
        }
        self.circumstances()
    }
}
