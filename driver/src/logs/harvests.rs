//! What a machine has told of its counters and its sanitizers' findings, until a step ends.

use store_agent::{Counted, Harvest};
use store_core::{Error, Result};
use store_coverage::{CounterFile, Share};

use super::MachineLog;
use crate::held;

pub(crate) const FOUND: &str = "a sanitizer has found a fault";
/// For one machine and one step.
const LIMIT: usize = 512 << 20;
const LINES_SHOWN: usize = 100;

#[derive(Default)]
pub(super) struct Harvests {
    share: Share,
    /// The pieces of one that has not ended yet.
    partial: Vec<u8>,
    size: usize,
    /// The machine is being observed, and has not sent its final one.
    is_due: bool,
    /// The first that has not failed the test yet.
    finding: Option<String>,
}

impl MachineLog {
    pub(super) fn add_harvest(&self, piece: &[u8]) {
        let it = &mut *held(&self.harvests);
        it.size = it.size.saturating_add(piece.len());
        if !piece.is_empty() {
            return it.partial.extend(piece.iter().filter(|_| it.size <= LIMIT));
        }
        let Ok(Harvest { files, losses, is_final }) =
            postcard::from_bytes(&std::mem::take(&mut it.partial))
        else {
            it.share.losses.truncate(LINES_SHOWN);
            return it
                .share
                .losses
                .push("counters are left out: they are damaged, or over 512 MiB".into());
        };
        let file = |Counted { name, bytes, earlier }| CounterFile { name, bytes, earlier };
        it.share.files.extend(files.into_iter().map(file));
        it.share.losses.extend(losses);
        it.is_due &= !is_final;
    }

    pub(super) fn add_finding(&self, text: &str) {
        let (file, report) = text.split_once('\n').unwrap_or(("", text));
        let log = self.log.file(format!("machines/{}/sanitizers.log", self.name));
        log.into_iter().for_each(|mut log| log.append(format!("{file}:\n{report}\n").as_bytes()));
        // It is called KIND.PROGRAM.PROCESS.
        let program =
            file.split_once('.').and_then(|it| it.1.rsplit_once('.')).map_or(file, |it| it.0);
        let lines = report.lines().take_while(|line| !line.starts_with("Shadow bytes around"));
        let lines = lines.filter(|line| !line.trim_matches('=').is_empty()).take(LINES_SHOWN);
        let lines: String = lines.flat_map(|line| ["\n  ", line]).collect();
        let finding = format!("{}: {FOUND} in {program}:{lines}", self.name);
        held(&self.harvests).finding.get_or_insert(finding);
    }

    /// Fails once for a finding.
    pub(crate) fn check_findings(&self) -> Result<()> {
        held(&self.harvests).finding.take().map_or(Ok(()), |it| Err(Error::failure(it)))
    }

    pub(crate) fn expect_harvest(&self) {
        held(&self.harvests).is_due = true;
    }

    pub(crate) fn is_harvest_due(&self) -> bool {
        held(&self.harvests).is_due
    }

    /// `why` is the start of a sentence.
    pub(crate) fn note_loss(&self, why: &str) {
        let loss = format!("{why}, so what it has run since the start of that step is missing");
        held(&self.harvests).share.losses.push(loss);
    }

    /// It is off, and no harvest is to come.
    pub(crate) fn end_harvests(&self) {
        let it = &mut *held(&self.harvests);
        (it.is_due, it.partial) = Default::default();
    }

    pub(crate) fn take_share(&self) -> Share {
        let it = &mut *held(&self.harvests);
        it.size = 0;
        std::mem::take(&mut it.share)
    }
}
