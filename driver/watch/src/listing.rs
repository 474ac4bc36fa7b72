//! What `functions()`, `variables()`, `types()` and `lines()` give a script.

use std::collections::{BTreeMap, HashMap, HashSet};

use gimli::Operation;
use object::elf::STT_TLS;
use serde::Serialize;
use store_agent::tracking::matches;

use crate::dwarf::Die;
use crate::functions::Kind;
use crate::scope::parameters;
use crate::types::{self, Shape};
use crate::{Binary, Result, names};

/// The first of one name, with the further ones, such as overloads.
#[derive(Serialize)]
pub struct Named<T> {
    name: String,
    #[serde(flatten)]
    first: T,
    others: Vec<T>,
}

#[derive(Serialize)]
pub struct FunctionInfo {
    symbol: Option<String>,
    signature: String,
    /// `None` if it is only ever inlined.
    address: Option<u64>,
    size: Option<u64>,
    /// In how many places.
    inlined: usize,
    file: Option<String>,
    line: Option<u64>,
    parameters: Option<Vec<Field>>,
    returns: Option<String>,
}

#[derive(Serialize)]
pub struct VariableInfo {
    address: Option<u64>,
    size: Option<u64>,
    r#type: Option<String>,
    file: Option<String>,
    line: Option<u64>,
}

#[derive(Serialize)]
pub struct TypeInfo {
    kind: &'static str,
    size: Option<u64>,
    file: Option<String>,
    line: Option<u64>,
    /// What a typedef stands for.
    r#type: Option<String>,
    members: Vec<Field>,
    values: BTreeMap<String, i128>,
}

#[derive(Serialize)]
struct Field {
    name: Option<String>,
    r#type: String,
    /// A member's, in bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    offset: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bits: Option<u64>,
}

type Listing<T> = BTreeMap<String, Named<T>>;

impl Binary {
    /// `pattern` may have `*` and `?`, and may leave out namespaces.
    pub fn functions(&self, pattern: &str) -> Listing<FunctionInfo> {
        let mut all: Vec<_> =
            self.all_functions().iter().filter(|it| fits(pattern, &it.name)).collect();
        all.sort_by_key(|it| it.kind);
        let mut inlined = HashMap::<_, usize>::new();
        for function in all.iter().filter(|it| it.kind == Kind::Inlined) {
            *inlined.entry(&function.name).or_default() += 1;
        }
        let (mut names, mut addresses) = (HashSet::new(), HashSet::new());
        all.retain(|it| {
            names.insert(&it.name)
                | (it.kind != Kind::Inlined && addresses.insert((&it.name, it.address)))
        });
        by_name(all.into_iter().map(|it| {
            let (die, is_called) = (self.die_of(it.instance), it.kind != Kind::Inlined);
            let (file, line) = die.as_ref().map(Die::source).unwrap_or_default();
            let field = |it: &Die<'_>| Field {
                name: it.name(),
                r#type: types::name(it.kind()),
                offset: None,
                bits: None,
            };
            let symbol = Some(it.symbol.clone()).filter(|it| !it.is_empty());
            let info = FunctionInfo {
                signature: symbol.as_deref().map_or(it.name.clone(), names::demangle),
                symbol,
                address: is_called.then_some(it.address),
                size: is_called.then_some(it.size),
                inlined: inlined.get(&it.name).copied().unwrap_or(0),
                file,
                line,
                parameters: die.as_ref().map(|it| parameters(it).iter().map(field).collect()),
                returns: die.map(|it| types::name(it.kind())),
            };
            (it.name.clone(), info)
        }))
    }

    pub fn variables(&self, pattern: &str) -> Listing<VariableInfo> {
        let dies = self.dwarf.globals();
        let described = dies.filter(|it| it.tag() == gimli::DW_TAG_variable).filter_map(|die| {
            let ((file, line), size) = (die.source(), Shape::of(die.kind()).size());
            let r#type = Some(types::name(die.kind()));
            Some((
                die.full_name()?,
                VariableInfo { address: address(&die), size, r#type, file, line },
            ))
        });
        let mut all: Vec<_> = described.filter(|(_, it)| it.address != Some(0)).collect();
        let addresses: HashSet<_> = all.iter().filter_map(|(_, it)| it.address).collect();
        let symbols = self.elf.variables();
        all.extend(symbols.filter(|it| it.size > 0 && !addresses.contains(&it.address)).map(
            |it| {
                let (address, size) =
                    (Some(it.address).filter(|_| it.kind != STT_TLS), Some(it.size));
                (
                    names::plain(&it.name),
                    VariableInfo { address, size, r#type: None, file: None, line: None },
                )
            },
        ));
        let mut seen = HashSet::new();
        all.retain(|(name, it)| fits(pattern, name) && seen.insert((name.clone(), it.address)));
        by_name(all)
    }

    pub fn types(&self, pattern: &str) -> Result<Listing<TypeInfo>> {
        self.need_dwarf("types()")?;
        let mut seen = HashSet::new();
        let all = self.dwarf.types();
        let all =
            all.filter_map(|die| Some((die.full_name().filter(|it| fits(pattern, it))?, die)));
        // Each unit has its own copy of what a header declares.
        let all = all.filter(|(name, die)| {
            let [size, line] =
                [gimli::DW_AT_byte_size, gimli::DW_AT_decl_line].map(|it| die.number(it));
            seen.insert((name.clone(), die.tag(), size, line))
        });
        Ok(by_name(all.map(|(name, die)| (name, type_info(die)))))
    }

    /// For each source file, the lines that a watch can be on.
    pub fn lines(&self, pattern: &str) -> Result<BTreeMap<String, Vec<u64>>> {
        self.need_dwarf("lines()")?;
        let all =
            self.lines_of(|path| matches(pattern, path) || matches(&format!("*/{pattern}"), path));
        Ok(all.into_iter().map(|(path, lines)| (path, lines.into_keys().collect())).collect())
    }
}

fn fits(pattern: &str, name: &str) -> bool {
    matches(pattern, name) || matches(&format!("*::{pattern}"), name)
}

fn by_name<T>(all: impl IntoIterator<Item = (String, T)>) -> Listing<T> {
    let mut listing = Listing::new();
    for (name, it) in all {
        match listing.get_mut(&name) {
            Some(first) => first.others.push(it),
            None => {
                drop(listing.insert(name.clone(), Named { name, first: it, others: Vec::new() }))
            }
        }
    }
    listing
}

fn address(variable: &Die<'_>) -> Option<u64> {
    let code = variable.entry.attr_value(gimli::DW_AT_location)?.exprloc_value()?;
    match code.operations(variable.unit().encoding()).next().ok()?? {
        Operation::Address { address } => Some(address),
        Operation::AddressIndex { index } => variable.unit().address(index).ok(),
        _ => None,
    }
}

fn type_info(die: Die<'_>) -> TypeInfo {
    let kind = match die.tag() {
        gimli::DW_TAG_structure_type => "struct",
        gimli::DW_TAG_class_type => "class",
        gimli::DW_TAG_union_type => "union",
        gimli::DW_TAG_enumeration_type => "enum",
        gimli::DW_TAG_typedef => "typedef",
        _ => "base",
    };
    let ((file, line), shape) = (die.source(), Shape::of(Some(die.clone())));
    let members = if let Shape::Record(record) = &shape { record.members() } else { Vec::new() };
    let members = members.into_iter().map(|it| Field {
        name: it.name,
        r#type: types::name(it.kind),
        offset: Some(it.offset / 8),
        bits: it.bits,
    });
    let r#type = (kind == "typedef").then(|| types::name(die.kind()));
    let mut meanings = std::iter::successors(Some(die), Die::kind).take(crate::dwarf::DEPTH);
    let meant = meanings.find(|it| it.tag() != gimli::DW_TAG_typedef);
    let values =
        meant.iter().flat_map(Die::children).filter(|it| it.tag() == gimli::DW_TAG_enumerator);
    let values = values.filter_map(|it| Some((it.name()?, it.constant()?))).collect();
    TypeInfo { kind, size: shape.size(), file, line, r#type, members: members.collect(), values }
}
