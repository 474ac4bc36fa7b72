//! One stage of a watch as a tracepoint, in the language of the kernel's uprobetracer.rst.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use store_agent::monitoring::{BLOCK, Base, Operand, Point, Read, Sight, Site, Stage};

/// In the order of their numbers in DWARF.
const REGISTERS: [&str; 16] = [
    "ax", "dx", "cx", "bx", "si", "di", "bp", "sp", "r8", "r9", "r10", "r11", "r12", "r13", "r14",
    "r15",
];

/// A sample starts with the common fields, and with the probe's address.
const START: usize = 16;

/// What its samples have: the words, and then the blocks.
pub(super) struct Layout {
    words: Vec<(Base, Vec<i64>)>,
    blocks: Vec<Operand>,
}

pub(super) struct Sample<'a>(pub &'a Layout, pub &'a [u8]);

impl Layout {
    pub(super) fn new(stage: &Stage, is_paired: bool) -> Self {
        let (mut words, mut blocks) = (Vec::new(), Vec::new());
        let operands = stage.reads.iter().flat_map(|(_, read)| read.operands());
        let return_address = stage.return_address();
        for Operand { base, loads, .. } in operands.chain(is_paired.then_some(&return_address)) {
            let first = usize::from(!matches!(base, Base::Register(_)));
            for word in (first..=loads.len()).map(|count| (*base, loads[..count].to_vec())) {
                if !words.contains(&word) {
                    words.push(word);
                }
            }
        }
        for (_, read) in &stage.reads {
            match read {
                Read::Block { address, .. } if !blocks.contains(address) => {
                    blocks.push(address.clone())
                }
                _ => {}
            }
        }
        Self { words, blocks }
    }

    /// Makes the tracepoint `name` in `file`, and returns its ID.
    pub(super) fn define(
        &self,
        tracefs: &OwnedFd,
        name: &str,
        file: &OwnedFd,
        site: &Site,
        point: &Point,
    ) -> io::Result<u64> {
        let origin = site.origin();
        let words = self.words.iter().map(|(base, loads)| fetch(*base, loads, origin) + ":x64");
        let blocks = self.blocks.iter().map(|address| {
            let Operand { base, loads, .. } = address.clone().load();
            format!("{}:x64[{}]", fetch(base, &loads, origin), BLOCK / 8)
        });
        let fetches = words.chain(blocks).enumerate().map(|(at, it)| format!(" a{at}={it}"));
        let fetches: String = fetches.collect();
        let Point::At(offsets) = point else { return Err(io::ErrorKind::Unsupported.into()) };
        // A path of its own could have spaces.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        for offset in offsets {
            command(tracefs, &format!("p:store/{name} {path}:{offset:#x}{fetches}"))?;
        }
        let id = open(tracefs, &format!("events/store/{name}/id"), OFlags::RDONLY)?;
        io::read_to_string(id)?.trim().parse().map_err(io::Error::other)
    }
}

impl Sight for Sample<'_> {
    fn word(&self, base: Base, loads: &[i64]) -> Option<u64> {
        let Self(layout, data) = self;
        match layout.words.iter().position(|word| word.0 == base && word.1 == loads) {
            Some(at) => data.get(START + 8 * at..)?.first_chunk().copied().map(u64::from_le_bytes),
            None => (base == Base::Zero).then_some(0),
        }
    }

    fn block(&self, address: &Operand) -> Option<Vec<u8>> {
        let Self(layout, data) = self;
        let at = layout.blocks.iter().position(|it| it == address)?;
        Some(data.get(START + 8 * layout.words.len() + BLOCK * at..)?.get(..BLOCK)?.into())
    }
}

/// It may be in use no more.
pub(super) fn undefine(tracefs: &OwnedFd, name: &str) {
    let _ = command(tracefs, &format!("-:store/{name}"));
}

fn fetch(base: Base, loads: &[i64], origin: u64) -> String {
    let (start, rest) = match (base, loads) {
        (Base::Register(number), _) => (format!("%{}", REGISTERS[usize::from(number) % 16]), loads),
        // The kernel adds this to the probe's address, less the probe's offset.
        (Base::File, [first, rest @ ..]) => {
            (format!("@+{}", first.wrapping_add_unsigned(origin)), rest)
        }
        _ => ("\\0".into(), loads),
    };
    rest.iter().fold(start, |inner, offset| format!("{offset:+}({inner})"))
}

fn command(tracefs: &OwnedFd, line: &str) -> io::Result<()> {
    let mut events = open(tracefs, "uprobe_events", OFlags::WRONLY | OFlags::APPEND)?;
    events.write_all(format!("{line}\n").as_bytes())
}

fn open(tracefs: &OwnedFd, name: &str, flags: OFlags) -> io::Result<File> {
    Ok(rustix::fs::openat(tracefs, name, flags | OFlags::CLOEXEC, Mode::empty())?.into())
}
