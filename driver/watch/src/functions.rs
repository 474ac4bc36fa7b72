//! Each copy of each function, from the symbols and the DWARF together, and finding them by name.

use std::collections::{BTreeSet, HashMap};

use object::elf::{STT_FUNC, STT_GNU_IFUNC};

use crate::dwarf::{Die, Instance};
use crate::{Binary, Result, names};

pub(crate) struct Function {
    pub name: String,
    /// Empty if it has none.
    pub symbol: String,
    pub address: u64,
    pub size: u64,
    /// Its position among the DWARF's.
    pub instance: Option<usize>,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Called,
    /// It only chooses the code that is called by its name.
    Resolver,
    Inlined,
}

impl Binary {
    pub(crate) fn all_functions(&self) -> &[Function] {
        self.functions.get_or_init(|| {
            let instances = || self.dwarf.instances.iter().enumerate();
            let mut called: HashMap<_, _> = instances()
                .filter(|(_, it)| !it.is_inlined)
                .map(|(at, it)| (it.entry, at))
                .collect();
            let symbols =
                self.elf.symbols.iter().filter(|it| [STT_FUNC, STT_GNU_IFUNC].contains(&it.kind));
            let symbols = symbols.filter(|it| self.elf.offset(it.address).is_some());
            let named = symbols.clone().filter(|it| !names::is_part(&it.name)).map(|it| Function {
                name: names::plain(&it.name),
                symbol: it.name.clone(),
                address: it.address,
                size: it.size,
                instance: called.get(&it.address).copied(),
                kind: if it.kind == STT_FUNC { Kind::Called } else { Kind::Resolver },
            });
            let mut all: Vec<_> = named.collect();
            for symbol in symbols {
                called.remove(&symbol.address);
            }
            let others =
                instances().filter(|(_, it)| it.is_inlined || called.contains_key(&it.entry));
            let mut known = HashMap::new();
            all.extend(others.filter_map(|(at, it)| self.unnamed(at, it, &mut known)));
            all
        })
    }

    /// All copies and overloads of the one function that `wanted` means.
    pub(crate) fn find_functions(&self, wanted: &str) -> Result<Vec<&Function>> {
        let (all, name) =
            (self.all_functions(), wanted.split('(').next().unwrap_or_default().trim());
        let word = name.split('<').next().and_then(|it| it.rsplit("::").next()).unwrap_or_default();
        let near: Vec<_> =
            all.iter().filter(|it| it.symbol == wanted || it.name.contains(word)).collect();
        let signature = |text: &str| text.replace(' ', "");
        let ways: [&dyn Fn(&Function) -> bool; 4] = [
            &|it| it.symbol == wanted || it.name == wanted,
            &|it| names::bare(&it.name) == wanted,
            &|it| {
                names::ends_with(&it.name, wanted)
                    || names::ends_with(&names::bare(&it.name), wanted)
            },
            &|it| {
                names::ends_with(&it.name, name)
                    && signature(&names::demangle(names::without_clone(&it.symbol)))
                        .contains(&signature(wanted))
            },
        ];
        let found =
            ways.iter().map(|way| near.iter().copied().filter(|it| way(it)).collect::<Vec<_>>());
        let Some(found) = found.into_iter().find(|found| !found.is_empty()) else {
            return Err(self.unknown(wanted));
        };
        let distinct: BTreeSet<_> = found.iter().map(|it| names::bare(&it.name)).collect();
        match distinct.len() {
            1 => Ok(found),
            _ => Err(format!(
                "'{wanted}' may be any of these: {}; give more of its name",
                names::some(distinct)
            )),
        }
    }

    pub(crate) fn die_of(&self, instance: Option<usize>) -> Option<Die<'_>> {
        self.dwarf.die(self.dwarf.instances[instance?].id)
    }

    /// For an instance that has no symbol. `known` saves demangling one name many times.
    fn unnamed(
        &self,
        at: usize,
        it: &Instance,
        known: &mut HashMap<String, String>,
    ) -> Option<Function> {
        let die = self.dwarf.die(it.id)?;
        // gcc splits a function in two, and may then inline the second part into the first.
        let same = |call, declaration| {
            die.number(call).is_some() && die.number(call) == die.number(declaration)
        };
        if same(gimli::DW_AT_call_line, gimli::DW_AT_decl_line)
            && same(gimli::DW_AT_call_column, gimli::DW_AT_decl_column)
        {
            return None;
        }
        let symbol = die.text(gimli::DW_AT_linkage_name);
        let name = match &symbol {
            Some(symbol) => {
                known.entry(symbol.clone()).or_insert_with(|| names::plain(symbol)).clone()
            }
            None => die.full_name()?,
        };
        let size = it
            .ranges
            .iter()
            .fold(0, |sum: u64, it| sum.saturating_add(it.end.saturating_sub(it.start)));
        let kind = if it.is_inlined { Kind::Inlined } else { Kind::Called };
        Some(Function {
            name,
            symbol: symbol.unwrap_or_default(),
            address: it.entry,
            size,
            instance: Some(at),
            kind,
        })
    }

    fn unknown(&self, wanted: &str) -> String {
        let Self { name, remedy, .. } = self;
        if self
            .elf
            .imports
            .iter()
            .any(|it| it == wanted || names::ends_with(&names::plain(it), wanted))
        {
            return format!(
                "{name} only imports {wanted}; watch it in the library that has it, such as libc.so.6"
            );
        }
        let suggestion = names::suggestion(wanted, self.all_functions().iter().map(|it| &*it.name));
        let why = match (self.elf.is_stripped, self.dwarf.units.is_empty()) {
            (true, _) => {
                format!("\nit is stripped, and has only what it exports; for the rest, {remedy}")
            }
            _ if !suggestion.is_empty() => String::new(),
            (_, true) => {
                format!("\nit has no debug information, and the function may be inlined; {remedy}")
            }
            _ => format!("\nfunctions() lists them; if the compiler has removed it, {remedy}"),
        };
        format!("{name} has no function '{wanted}'{suggestion}{why}")
    }
}
