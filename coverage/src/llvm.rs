//! LLVM's source-based coverage, which rustc and clang share: the regions of each function, and the
//! sums of counters that count them. It reads what LLVM 14 and later write.

mod lines;
mod profile;
mod sections;

use std::collections::{BTreeMap, HashMap, HashSet};

use self::lines::{Kind, Span};
pub(crate) use self::profile::{MAGIC as PROFILE_MAGIC, read as read_profile};
pub(crate) use self::sections::Sections;
use crate::Parsed;
use crate::reader::{NONSENSE, Reader};
use crate::unit::{LINE_LIMIT, Point, Sink, intern};

const UNKNOWN: &str = "it is from an LLVM that is not known";

pub(crate) struct Module {
    pub files: Vec<String>,
    pub size: usize,
    /// The counters are the first values, and zero the next. Each of these makes a further one, as the
    /// sum of two earlier ones or, with `true`, as their difference.
    sums: Vec<(usize, usize, bool)>,
    /// Each is a file, the first and the last line, a name and a value.
    functions: Vec<(usize, u32, u32, String, usize)>,
    /// The values that add up to the count of each span.
    spans: Vec<Vec<usize>>,
    /// Each is a file, a line, and the spans of which it has the highest count.
    lines: Vec<(usize, u32, Vec<usize>)>,
    /// By file, line, column and outcome.
    branches: BTreeMap<(usize, u32, u32, u8), Vec<usize>>,
}

/// A region as a function's record has it.
struct Region {
    /// Among the function's own files.
    part: usize,
    span: Span,
    /// One for code, and two for a branch.
    counters: Vec<u64>,
    /// The part that has the macro which is expanded here.
    expands: Option<usize>,
}

/// Turns one function's counters and expressions into values of the module.
struct Values<'a> {
    module: &'a mut Module,
    counters: std::ops::Range<usize>,
    expressions: Vec<[u64; 2]>,
    known: HashMap<u64, usize>,
}

impl Module {
    pub(crate) fn read(sections: &Sections) -> Parsed<Self> {
        let (files, sums, functions, spans, lines, branches) = Default::default();
        let size = sections.size;
        let mut module = Self { files, size, sums, functions, spans, lines, branches };
        let (names, tables, counters) =
            (sections.names()?, sections.files()?, sections.counters()?);
        let mut records = sections.functions()?;
        // A function that one object does not use has a stand-in there.
        records.sort_by_key(|it| (it.name, !counters.contains_key(&(it.name, it.hash))));
        records.dedup_by_key(|it| it.name);
        let mut spans: BTreeMap<usize, BTreeMap<Span, Vec<usize>>> = BTreeMap::new();
        for record in records {
            let (mut reader, table) =
                (Reader(record.data), tables.get(&record.files).ok_or(NONSENSE)?);
            let parts = (0..reader.count()?).map(|_| {
                let path = table.get(reader.small()? as usize).ok_or(NONSENSE)?;
                Ok(intern(&mut module.files, path))
            });
            let parts = parts.collect::<Parsed<Vec<_>>>()?;
            let expressions =
                (0..reader.count()?).map(|_| Ok([reader.number()?, reader.number()?]));
            let expressions = expressions.collect::<Parsed<_>>()?;
            let regions = regions(reader, parts.len())?;
            let counters = counters.get(&(record.name, record.hash)).cloned().unwrap_or_default();
            let mut values =
                Values { module: &mut module, counters, expressions, known: HashMap::new() };
            for (at, region) in regions.iter().enumerate() {
                let own = region.counted_as(&regions).iter().map(|it| values.of(*it));
                let (own, file, span) =
                    (own.collect::<Parsed<Vec<_>>>()?, parts[region.part], region.span);
                if let (0, Some(name), [value]) = (at, names.get(&record.name), &own[..]) {
                    let function = (file, span.start.0, span.end.0, name.clone(), *value);
                    values.module.functions.push(function);
                }
                if span.kind != Kind::Branch {
                    spans.entry(file).or_default().entry(span).or_default().extend(own);
                } else if region.counters != [0, 0] {
                    for (outcome, value) in (0..).zip(own) {
                        let key = (file, span.start.0, span.start.1, outcome);
                        values.module.branches.entry(key).or_default().push(value);
                    }
                }
            }
        }
        // rustc leaves a stand-in for a generic function that only other crates use.
        let counted = module.functions.iter().filter(|it| it.4 != size);
        let counted: HashSet<_> = counted.map(|it| (it.0, it.1, it.2)).collect();
        module.functions.retain(|it| {
            it.4 != size || !(it.3.starts_with("_RI") && counted.contains(&(it.0, it.1, it.2)))
        });
        for (file, spans) in spans {
            let first = module.spans.len();
            for (line, own) in lines::cover(&Vec::from_iter(spans.keys().copied())) {
                module.lines.push((file, line, own.into_iter().map(|it| first + it).collect()));
            }
            module.spans.extend(spans.into_values());
        }
        Ok(module)
    }

    pub(crate) fn visit<'a>(&'a self, counters: &[i64], sink: Sink<'a, '_>) {
        let mut values = [counters, &[0]].concat();
        for &(left, right, subtracts) in &self.sums {
            let (left, right) = (values[left], values[right]);
            values.push(if subtracts {
                left.wrapping_sub(right)
            } else {
                left.wrapping_add(right)
            });
        }
        let total =
            |own: &Vec<usize>| own.iter().map(|it| values[*it].max(0)).fold(0, i64::saturating_add);
        for (file, line, end, name, value) in &self.functions {
            sink(*file, Point::Function { line: *line, name, end: *end }, values[*value]);
        }
        let spans: Vec<_> = self.spans.iter().map(total).collect();
        for (file, line, own) in &self.lines {
            sink(*file, Point::Line(*line), own.iter().map(|it| spans[*it]).max().unwrap_or(0));
        }
        let (mut place, mut number) = ((0, 0), 0);
        for (&(file, line, ..), own) in &self.branches {
            (number, place) = (if place == (file, line) { number + 1 } else { 0 }, (file, line));
            sink(file, Point::Branch { line, number, is_exception: false }, total(own));
        }
    }
}

impl Region {
    /// The use of a macro has the count of the macro's first region.
    fn counted_as<'a>(&'a self, all: &'a [Region]) -> &'a [u64] {
        let first =
            |it: &&Region| all.get(all.partition_point(|other| Some(other.part) < it.expands));
        let mut chain = std::iter::successors(Some(self), first).take(all.len());
        chain.find(|it| it.expands.is_none()).map_or(&[], |it| &it.counters)
    }
}

impl Values<'_> {
    /// The two low bits of a code say whether it is zero, a counter, a difference or a sum.
    fn of(&mut self, top: u64) -> Parsed<usize> {
        let (mut pending, zero) = (vec![top], self.module.size);
        while let Some(&code) = pending.last() {
            let index = (code >> 2) as usize;
            let value = match code & 3 {
                0 => zero,
                1 => self.counters.clone().nth(index).unwrap_or(zero),
                _ => {
                    let operands = self.expressions.get(index).ok_or(NONSENSE)?;
                    if let Some(open) = operands.iter().find(|it| !self.known.contains_key(it)) {
                        if pending.len() > 2 * self.expressions.len() {
                            return Err(NONSENSE);
                        }
                        pending.push(*open);
                        continue;
                    }
                    let [left, right] = operands.map(|it| self.known[&it]);
                    self.module.sums.push((left, right, code & 3 == 2));
                    zero + self.module.sums.len()
                }
            };
            self.known.insert(code, value);
            pending.pop();
        }
        Ok(self.known[&top])
    }
}

fn regions(mut reader: Reader<'_>, parts: usize) -> Parsed<Vec<Region>> {
    const GAP: u32 = 1 << 31;
    let mut all = Vec::new();
    for part in 0..parts {
        let mut line = 0_u32;
        for _ in 0..reader.count()? {
            let head = reader.number()?;
            let mut numbers =
                |count| (0..count).map(|_| reader.number()).collect::<Parsed<Vec<_>>>();
            let (mut kind, counters, expands) = match (head & 7, head >> 3) {
                (4, expanded) => (Kind::Code, vec![], Some(expanded as usize)),
                (0, 2) => (Kind::Skipped, vec![], None),
                (0, 4) => (Kind::Branch, numbers(2)?, None),
                // A decision and a condition of MC/DC.
                (0, 5) => (Kind::Branch, numbers(2).map(|_| vec![0, 0])?, None),
                (0, 6) => (Kind::Branch, numbers(5)?[..2].to_vec(), None),
                _ => (Kind::Code, vec![head], None),
            };
            line = line.saturating_add(reader.small()?);
            let (column, last) = (reader.small()?, line.saturating_add(reader.small()?));
            let end = reader.small()?;
            if end & GAP != 0 {
                kind = Kind::Gap;
            }
            if last >= LINE_LIMIT {
                return Err(NONSENSE);
            }
            let (column, end) =
                if (column, end) == (0, 0) { (1, !GAP) } else { (column, end & !GAP) };
            all.push(Region {
                part,
                span: Span { start: (line, column), end: (last, end), kind },
                counters,
                expands,
            });
        }
    }
    Ok(all)
}
