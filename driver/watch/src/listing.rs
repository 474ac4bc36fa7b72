//! Lists a binary's functions, variables, types and source lines, for the test script's calls
//! `functions()`, `variables()`, `types()` and `lines()`.
//!
//! The structs here reach the script as JSON, so users see their field names. A `pattern` may have
//! the wildcards `*` and `?`, and may leave out leading namespaces or directories.

use std::collections::{BTreeMap, HashMap, HashSet};

use gimli::Operation;
use object::elf::STT_TLS;
use serde::Serialize;
use store_agent::tracking::glob_matches;

use crate::dwarf::{Die, MAX_DEPTH};
use crate::functions::{CopyKind, FunctionCopy};
use crate::lines::DeclarationSite;
use crate::scope::parameters;
use crate::types::{TypeLayout, type_name};
use crate::{Binary, Result, names};

/// The functions, variables or types of the binary that share the same name.
#[derive(Serialize)]
pub struct NamedItems<T> {
    name: String,
    #[serde(flatten)]
    first: T,
    /// Further items with the same name, such as overloads.
    others: Vec<T>,
}

/// One entry of `functions()`. The optional fields are `None` if the binary does not say.
#[derive(Serialize)]
pub struct FunctionInfo {
    symbol: Option<String>,
    signature: String,
    /// The address of the code, or `None` if the function is only ever inlined.
    address: Option<u64>,
    size: Option<u64>,
    /// The number of places in which the function is inlined.
    inlined: usize,
    file: Option<String>,
    line: Option<u64>,
    parameters: Option<Vec<FieldInfo>>,
    /// The name of the return type.
    returns: Option<String>,
}

/// One entry of `variables()`. Without debug information, only the address and the size are known.
#[derive(Serialize)]
pub struct VariableInfo {
    address: Option<u64>,
    size: Option<u64>,
    r#type: Option<String>,
    file: Option<String>,
    line: Option<u64>,
}

/// One entry of `types()`.
#[derive(Serialize)]
pub struct TypeInfo {
    kind: &'static str,
    size: Option<u64>,
    file: Option<String>,
    line: Option<u64>,
    /// For a typedef, the type that it stands for.
    r#type: Option<String>,
    members: Vec<FieldInfo>,
    /// For an enum, the value of each enumerator.
    values: BTreeMap<String, i128>,
}

/// A parameter of a function, or a member of a struct, class or union.
#[derive(Serialize)]
struct FieldInfo {
    name: Option<String>,
    r#type: String,
    /// A member's offset in bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    offset: Option<u64>,
    /// A bit-field's width.
    #[serde(skip_serializing_if = "Option::is_none")]
    bits: Option<u64>,
}

/// The result of a listing call.
type ItemsByName<T> = BTreeMap<String, NamedItems<T>>;

impl Binary {
    /// Lists the functions whose names match `pattern`.
    pub fn functions(&self, pattern: &str) -> ItemsByName<FunctionInfo> {
        let mut copies: Vec<_> =
            self.all_functions().iter().filter(|copy| name_matches(pattern, &copy.name)).collect();
        // Inlined copies come last, so an inlined copy is listed only if its function has no other
        // copy.
        copies.sort_by_key(|copy| copy.kind);
        let mut inlined_counts = HashMap::<_, usize>::new();
        for copy in copies.iter().filter(|copy| copy.kind == CopyKind::Inlined) {
            *inlined_counts.entry(&copy.name).or_default() += 1;
        }
        let mut seen_names = HashSet::new();
        let mut seen_addresses = HashSet::new();
        let mut functions = Vec::new();
        for copy in copies {
            let is_new_name = seen_names.insert(&copy.name);
            let is_new_address =
                copy.kind != CopyKind::Inlined && seen_addresses.insert((&copy.name, copy.address));
            if is_new_name || is_new_address {
                let inlined = inlined_counts.get(&copy.name).copied().unwrap_or(0);
                functions.push((copy.name.clone(), self.function_info(copy, inlined)));
            }
        }
        group_by_name(functions)
    }

    /// Lists the global and static variables whose names match `pattern`.
    pub fn variables(&self, pattern: &str) -> ItemsByName<VariableInfo> {
        let mut variables = Vec::new();
        for die in self.dwarf.globals().filter(|die| die.tag() == gimli::DW_TAG_variable) {
            let Some(name) = die.qualified_name() else { continue };
            let address = static_address(&die);
            // The linker gives the address 0 to a variable that it has discarded.
            if address == Some(0) {
                continue;
            }
            let DeclarationSite { file, line } = die.declaration_site();
            let size = TypeLayout::of(die.type_die()).size();
            let r#type = Some(type_name(die.type_die()));
            variables.push((name, VariableInfo { address, size, r#type, file, line }));
        }

        // Add the variables that only the symbol table knows.
        let described: HashSet<_> = variables.iter().filter_map(|(_, info)| info.address).collect();
        for symbol in self.elf.variables() {
            if symbol.size > 0 && !described.contains(&symbol.address) {
                let info = VariableInfo {
                    address: (symbol.kind != STT_TLS).then_some(symbol.address),
                    size: Some(symbol.size),
                    r#type: None,
                    file: None,
                    line: None,
                };
                variables.push((names::source_name(&symbol.name), info));
            }
        }
        let mut seen = HashSet::new();
        variables.retain(|(name, info)| {
            name_matches(pattern, name) && seen.insert((name.clone(), info.address))
        });
        group_by_name(variables)
    }

    /// Lists the types whose names match `pattern`.
    pub fn types(&self, pattern: &str) -> Result<ItemsByName<TypeInfo>> {
        self.require_dwarf("types()")?;
        let mut seen = HashSet::new();
        let mut types = Vec::new();
        for die in self.dwarf.types() {
            let Some(name) = die.qualified_name().filter(|name| name_matches(pattern, name)) else {
                continue;
            };
            // Each compilation unit has its own copy of a type that a header declares.
            let size = die.number(gimli::DW_AT_byte_size);
            let line = die.number(gimli::DW_AT_decl_line);
            if seen.insert((name.clone(), die.tag(), size, line)) {
                types.push((name, type_info(die)));
            }
        }
        Ok(group_by_name(types))
    }

    /// For each source file whose path matches `pattern`, lists the lines that have code, on which
    /// a script can set a breakpoint (a watch).
    pub fn lines(&self, pattern: &str) -> Result<BTreeMap<String, Vec<u64>>> {
        self.require_dwarf("lines()")?;
        let files = self.line_addresses(|path| {
            glob_matches(pattern, path) || glob_matches(&format!("*/{pattern}"), path)
        });
        Ok(files.into_iter().map(|(path, lines)| (path, lines.into_keys().collect())).collect())
    }

    fn function_info(&self, copy: &FunctionCopy, inlined: usize) -> FunctionInfo {
        let die = self.instance_die(copy.instance);
        let is_out_of_line = copy.kind != CopyKind::Inlined;
        let DeclarationSite { file, line } =
            die.as_ref().map(Die::declaration_site).unwrap_or_default();
        let parameter_info = |parameter: &Die<'_>| FieldInfo {
            name: parameter.name(),
            r#type: type_name(parameter.type_die()),
            offset: None,
            bits: None,
        };
        let symbol = Some(copy.symbol.clone()).filter(|symbol| !symbol.is_empty());
        FunctionInfo {
            signature: symbol.as_deref().map_or(copy.name.clone(), names::demangle),
            symbol,
            address: is_out_of_line.then_some(copy.address),
            size: is_out_of_line.then_some(copy.size),
            inlined,
            file,
            line,
            parameters: die
                .as_ref()
                .map(|die| parameters(die).iter().map(parameter_info).collect()),
            returns: die.map(|die| type_name(die.type_die())),
        }
    }
}

fn name_matches(pattern: &str, name: &str) -> bool {
    glob_matches(pattern, name) || glob_matches(&format!("*::{pattern}"), name)
}

fn group_by_name<T>(items: Vec<(String, T)>) -> ItemsByName<T> {
    let mut listing = ItemsByName::new();
    for (name, item) in items {
        if let Some(group) = listing.get_mut(&name) {
            group.others.push(item);
        } else {
            listing.insert(name.clone(), NamedItems { name, first: item, others: Vec::new() });
        }
    }
    listing
}

/// Returns a variable's address, if it has a fixed one.
fn static_address(variable: &Die<'_>) -> Option<u64> {
    let expression = variable.entry.attr_value(gimli::DW_AT_location)?.exprloc_value()?;
    match expression.operations(variable.unit().encoding()).next().ok()?? {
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
    let DeclarationSite { file, line } = die.declaration_site();
    let layout = TypeLayout::of(Some(die.clone()));
    let mut members = Vec::new();
    if let TypeLayout::Record(record) = &layout {
        for member in record.members() {
            members.push(FieldInfo {
                name: member.name,
                r#type: type_name(member.type_die),
                offset: Some(member.bit_offset / 8),
                bits: member.bit_width,
            });
        }
    }
    let r#type =
        if die.tag() == gimli::DW_TAG_typedef { Some(type_name(die.type_die())) } else { None };
    TypeInfo { kind, size: layout.size(), file, line, r#type, members, values: enumerators(die) }
}

/// Returns the enumerators of an enum, or of a typedef of an enum. Any other type has none.
fn enumerators(die: Die<'_>) -> BTreeMap<String, i128> {
    let mut aliases = std::iter::successors(Some(die), Die::type_die).take(MAX_DEPTH);
    let Some(underlying) = aliases.find(|die| die.tag() != gimli::DW_TAG_typedef) else {
        return BTreeMap::new();
    };
    underlying
        .children()
        .iter()
        .filter(|child| child.tag() == gimli::DW_TAG_enumerator)
        .filter_map(|enumerator| Some((enumerator.name()?, enumerator.constant_value()?)))
        .collect()
}
