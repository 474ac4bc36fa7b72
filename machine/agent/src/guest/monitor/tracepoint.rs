//! Defines the uprobe tracepoint for one stage of a watch, and decodes the samples that the
//! tracepoint records. The definition uses the syntax of the kernel's
//! `Documentation/trace/uprobetracer.rst`.
//!
//! A *watch* is a breakpoint that a test script sets on a function or a source line of a program in
//! a machine. Each time that a thread gets there is a *hit*. A *site* is one copy of the watched
//! code, of which an inlined function has several. A *stage* is a point of a site at which values
//! are read, such as the function's entry or its return.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use store_agent::monitoring::{
    Base, MAX_BLOCK_SIZE, Operand, Site, Stage, StagePoint, ThreadState, ValueSource,
};

/// The kernel's names for the general-purpose registers, in the order of their DWARF numbers.
const REGISTERS: [&str; 16] = [
    "ax", "dx", "cx", "bx", "si", "di", "bp", "sp", "r8", "r9", "r10", "r11", "r12", "r13", "r14",
    "r15",
];

/// A sample starts with the fields that all trace events have, and the address of the probe.
const SAMPLE_HEADER_SIZE: usize = 16;

/// The contents of a tracepoint's samples: first the words, and then the blocks.
pub(super) struct SampleLayout {
    /// The 64-bit values to record, each as a starting value (such as a register) and the offsets
    /// of a chain of memory loads from there. The intermediate pointers of each chain are recorded
    /// too, so that a null pointer can be detected.
    words: Vec<(Base, Vec<i64>)>,
    /// The addresses of the strings and arrays to record.
    blocks: Vec<Operand>,
}

/// The data that a tracepoint recorded at one hit.
pub(super) struct UprobeSample<'a> {
    pub layout: &'a SampleLayout,
    pub data: &'a [u8],
}

impl SampleLayout {
    /// Lays out the values that a stage reads. `is_paired` says that the site has several stages,
    /// whose samples are matched by the call's return address.
    pub(super) fn new(stage: &Stage, is_paired: bool) -> Self {
        let mut words = Vec::new();
        let operands = stage.reads.iter().flat_map(|(_, read)| read.operands());
        let return_address = stage.return_address();
        for Operand { base, loads, .. } in operands.chain(is_paired.then_some(&return_address)) {
            // Without a load, only a register has a value that the kernel can record.
            let first = usize::from(!matches!(base, Base::Register(_)));
            for word in (first..=loads.len()).map(|count| (*base, loads[..count].to_vec())) {
                if !words.contains(&word) {
                    words.push(word);
                }
            }
        }
        let mut blocks = Vec::new();
        for (_, read) in &stage.reads {
            if let ValueSource::Block { address, .. } = read
                && !blocks.contains(address)
            {
                blocks.push(address.clone());
            }
        }
        Self { words, blocks }
    }

    /// Creates the tracepoint `name` at `point` in `file`, and returns the tracepoint's ID.
    pub(super) fn define(
        &self,
        tracefs: &OwnedFd,
        name: &str,
        file: &OwnedFd,
        site: &Site,
        point: &StagePoint,
    ) -> io::Result<u64> {
        let origin = site.origin();
        let words =
            self.words.iter().map(|(base, loads)| fetch_argument(*base, loads, origin) + ":x64");
        let blocks = self.blocks.iter().map(|address| {
            let Operand { base, loads, .. } = address.clone().load();
            format!("{}:x64[{}]", fetch_argument(base, &loads, origin), MAX_BLOCK_SIZE / 8)
        });
        let fetches = words
            .chain(blocks)
            .enumerate()
            .map(|(index, argument)| format!(" a{index}={argument}"));
        let fetches: String = fetches.collect();
        let StagePoint::At(offsets) = point else { return Err(io::ErrorKind::Unsupported.into()) };
        // The kernel splits the definition at spaces, which the file's real path could contain.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        for offset in offsets {
            write_uprobe_event(tracefs, &format!("p:store/{name} {path}:{offset:#x}{fetches}"))?;
        }
        let id = open(tracefs, &format!("events/store/{name}/id"), OFlags::RDONLY)?;
        io::read_to_string(id)?.trim().parse().map_err(io::Error::other)
    }
}

impl ThreadState for UprobeSample<'_> {
    fn word(&self, base: Base, loads: &[i64]) -> Option<u64> {
        let Self { layout, data } = self;
        match layout.words.iter().position(|word| word.0 == base && word.1 == loads) {
            Some(index) => data
                .get(SAMPLE_HEADER_SIZE + 8 * index..)?
                .first_chunk()
                .copied()
                .map(u64::from_le_bytes),
            None => (base == Base::Zero).then_some(0),
        }
    }

    fn block(&self, address: &Operand) -> Option<Vec<u8>> {
        let Self { layout, data } = self;
        let index = layout.blocks.iter().position(|block| block == address)?;
        Some(
            data.get(SAMPLE_HEADER_SIZE + 8 * layout.words.len() + MAX_BLOCK_SIZE * index..)?
                .get(..MAX_BLOCK_SIZE)?
                .into(),
        )
    }
}

/// Removes a tracepoint. The kernel refuses that while a perf event still uses it.
pub(super) fn undefine(tracefs: &OwnedFd, name: &str) {
    let _ = write_uprobe_event(tracefs, &format!("-:store/{name}"));
}

/// Translates a base and a chain of loads into the kernel's syntax, such as `+8(%di)`. `origin` is
/// the file offset of the site's first instruction.
fn fetch_argument(base: Base, loads: &[i64], origin: u64) -> String {
    let (start, rest) = match (base, loads) {
        (Base::Register(number), _) => (format!("%{}", REGISTERS[usize::from(number) % 16]), loads),
        // `@+OFFSET` loads from the address at which that offset of the probed file is mapped.
        (Base::File, [first, rest @ ..]) => {
            (format!("@+{}", first.wrapping_add_unsigned(origin)), rest)
        }
        _ => ("\\0".into(), loads),
    };
    rest.iter().fold(start, |inner, offset| format!("{offset:+}({inner})"))
}

fn write_uprobe_event(tracefs: &OwnedFd, line: &str) -> io::Result<()> {
    let mut events = open(tracefs, "uprobe_events", OFlags::WRONLY | OFlags::APPEND)?;
    events.write_all(format!("{line}\n").as_bytes())
}

fn open(tracefs: &OwnedFd, name: &str, flags: OFlags) -> io::Result<File> {
    Ok(rustix::fs::openat(tracefs, name, flags | OFlags::CLOEXEC, Mode::empty())?.into())
}

#[cfg(test)]
mod tests {
    use store_agent::monitoring::{NumberKind, WatchValue, Word};

    use super::*;

    #[test]
    fn loads_are_nested_in_the_kernels_syntax() {
        assert_eq!(fetch_argument(Base::Register(5), &[8, -16], 0), "-16(+8(%di))");
        assert_eq!(fetch_argument(Base::File, &[-4, 0], 100), "+0(@+96)");
    }

    #[test]
    fn a_sample_has_the_pointer_through_which_a_value_was_loaded() {
        let operand = Operand::new(Base::Register(5), 8).load();
        let read =
            ValueSource::Word(Word { operand, shift: 0, bits: 64, number: NumberKind::Unsigned });
        let stage = Stage {
            point: StagePoint::Return,
            frame: Operand::new(Base::Zero, 0),
            reads: vec![(0, read.clone())],
        };
        let layout = SampleLayout::new(&stage, false);
        for (pointer, expected) in [(0x5000, WatchValue::Int(42)), (0, WatchValue::None)] {
            let data = [0, 0, pointer, 42].map(u64::to_le_bytes);
            assert_eq!(
                read.evaluate(&UprobeSample { layout: &layout, data: data.as_flattened() }),
                expected
            );
        }
    }
}
