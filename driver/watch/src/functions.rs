//! Finds a binary's functions by name.
//!
//! One function in the source can have several copies in the binary, because the compiler inlines,
//! clones and instantiates it. The list of copies comes from the symbol table and the DWARF
//! together.

use std::collections::{BTreeSet, HashMap};

use object::elf::{STT_FUNC, STT_GNU_IFUNC};

use crate::dwarf::Die;
use crate::{Binary, Result, names};

/// One copy of a function's machine code.
pub(crate) struct FunctionCopy {
    /// The demangled name, without parameter types.
    pub name: String,
    /// The linker's name for the function. It is empty if the copy has none.
    pub symbol: String,
    pub address: u64,
    pub size: u64,
    /// The copy's index among the DWARF's function instances, if the DWARF describes it.
    pub instance: Option<usize>,
    pub kind: CopyKind,
}

/// How a copy of a function is entered.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CopyKind {
    /// An ordinary function, which is entered by a call.
    OutOfLine,
    /// The resolver of an IFUNC. It runs at load time, and only chooses the real implementation.
    Resolver,
    Inlined,
}

impl Binary {
    /// Returns all copies and overloads of the one function that the user's name `wanted` means.
    pub(crate) fn find_functions(&self, wanted: &str) -> Result<Vec<&FunctionCopy>> {
        let without_parameters = wanted.split('(').next().unwrap_or_default().trim();
        let without_generics = without_parameters.split('<').next().unwrap_or_default();
        let last_component = without_generics.rsplit("::").next().unwrap_or_default();
        let candidates: Vec<_> = self
            .all_functions()
            .iter()
            .filter(|copy| copy.symbol == wanted || copy.name.contains(last_component))
            .collect();

        let matches_exactly = |copy: &FunctionCopy| copy.symbol == wanted || copy.name == wanted;
        let matches_without_generics =
            |copy: &FunctionCopy| names::without_generics(&copy.name) == wanted;
        let matches_without_namespace = |copy: &FunctionCopy| {
            names::has_suffix(&copy.name, wanted)
                || names::has_suffix(&names::without_generics(&copy.name), wanted)
        };
        let matches_signature = |copy: &FunctionCopy| {
            names::has_suffix(&copy.name, without_parameters)
                && names::demangle(names::without_clone_suffix(&copy.symbol))
                    .replace(' ', "")
                    .contains(&wanted.replace(' ', ""))
        };
        // The strictest rule that matches anything decides.
        let rules: [&dyn Fn(&FunctionCopy) -> bool; 4] = [
            &matches_exactly,
            &matches_without_generics,
            &matches_without_namespace,
            &matches_signature,
        ];
        for rule in rules {
            let found: Vec<_> = candidates.iter().copied().filter(|copy| rule(copy)).collect();
            let distinct: BTreeSet<_> =
                found.iter().map(|copy| names::without_generics(&copy.name)).collect();
            match distinct.len() {
                0 => {}
                1 => return Ok(found),
                _ => {
                    let choices = names::short_list(distinct);
                    return Err(format!(
                        "'{wanted}' may be any of these: {choices}; give more of its name"
                    ));
                }
            }
        }
        Err(self.unknown_function_message(wanted))
    }

    /// Returns every copy of every function. The copies that have a symbol come first.
    pub(crate) fn all_functions(&self) -> &[FunctionCopy] {
        self.functions.get_or_init(|| self.collect_functions())
    }

    /// Returns the debugging entry of the function instance with this index.
    pub(crate) fn instance_die(&self, instance: Option<usize>) -> Option<Die<'_>> {
        self.dwarf.die(self.dwarf.instances[instance?].id)
    }

    fn collect_functions(&self) -> Vec<FunctionCopy> {
        let instances = self.dwarf.instances.iter().enumerate();
        let mut out_of_line_by_address: HashMap<u64, usize> = instances
            .clone()
            .filter(|(_, instance)| !instance.is_inlined)
            .map(|(index, instance)| (instance.entry, index))
            .collect();
        let symbols = self.elf.symbols.iter().filter(|symbol| {
            [STT_FUNC, STT_GNU_IFUNC].contains(&symbol.kind)
                && self.elf.file_offset(symbol.address).is_some()
        });
        let mut copies: Vec<_> = symbols
            .clone()
            .filter(|symbol| !names::is_function_part(&symbol.name))
            .map(|symbol| FunctionCopy {
                name: names::source_name(&symbol.name),
                symbol: symbol.name.clone(),
                address: symbol.address,
                size: symbol.size,
                instance: out_of_line_by_address.get(&symbol.address).copied(),
                kind: if symbol.kind == STT_FUNC {
                    CopyKind::OutOfLine
                } else {
                    CopyKind::Resolver
                },
            })
            .collect();

        // Add the copies that only the DWARF knows.
        for symbol in symbols {
            out_of_line_by_address.remove(&symbol.address);
        }
        let mut demangled = HashMap::new();
        for (index, instance) in instances {
            if (instance.is_inlined || out_of_line_by_address.contains_key(&instance.entry))
                && let Some(copy) = self.copy_from_dwarf(index, &mut demangled)
            {
                copies.push(copy);
            }
        }
        copies
    }

    /// Describes a function instance that is not in the symbol table. `demangled` caches the source
    /// name of each symbol, because one function may be inlined many times.
    fn copy_from_dwarf(
        &self,
        index: usize,
        demangled: &mut HashMap<String, String>,
    ) -> Option<FunctionCopy> {
        let instance = &self.dwarf.instances[index];
        let die = self.dwarf.die(instance.id)?;
        // gcc may split a function in two, and then inline the second part into the first. That is
        // not another copy. Such a part can be recognised because its call site is the same as its
        // declaration.
        let are_equal = |call, declaration| {
            die.number(call).is_some() && die.number(call) == die.number(declaration)
        };
        if are_equal(gimli::DW_AT_call_line, gimli::DW_AT_decl_line)
            && are_equal(gimli::DW_AT_call_column, gimli::DW_AT_decl_column)
        {
            return None;
        }
        let symbol = die.string(gimli::DW_AT_linkage_name);
        let name = match &symbol {
            Some(symbol) => demangled
                .entry(symbol.clone())
                .or_insert_with(|| names::source_name(symbol))
                .clone(),
            None => die.qualified_name()?,
        };
        let lengths = instance.ranges.iter().map(|range| range.end.saturating_sub(range.start));
        Some(FunctionCopy {
            name,
            symbol: symbol.unwrap_or_default(),
            address: instance.entry,
            size: lengths.fold(0, u64::saturating_add),
            instance: Some(index),
            kind: if instance.is_inlined { CopyKind::Inlined } else { CopyKind::OutOfLine },
        })
    }

    /// Explains why no function is called `wanted`, and what the user can do about it.
    fn unknown_function_message(&self, wanted: &str) -> String {
        let Self { name, rebuild_hint, .. } = self;
        let is_wanted = |import: &String| {
            import == wanted || names::has_suffix(&names::source_name(import), wanted)
        };
        if self.elf.imports.iter().any(is_wanted) {
            return format!(
                "{name} only imports {wanted}; watch it in the library that has it, such as libc.so.6"
            );
        }
        let suggestion =
            names::suggestion(wanted, self.all_functions().iter().map(|copy| &*copy.name));
        let advice = if self.elf.is_stripped {
            format!("\nit is stripped, and has only what it exports; for the rest, {rebuild_hint}")
        } else if !suggestion.is_empty() {
            String::new()
        } else if self.dwarf.units.is_empty() {
            format!(
                "\nit has no debug information, and the function may be inlined; {rebuild_hint}"
            )
        } else {
            format!("\nfunctions() lists them; if the compiler has removed it, {rebuild_hint}")
        };
        format!("{name} has no function '{wanted}'{suggestion}{advice}")
    }
}
