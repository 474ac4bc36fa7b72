//! Converts the linker's symbols for C, C++ and Rust to the names in the source, and compares those
//! names with what a user has typed.

use cpp_demangle::DemangleOptions;

/// A name is suggested if its similarity to the misspelt name, from 0 to 1, is at least this.
const MIN_SIMILARITY: f64 = 0.7;
/// The most names that an error message lists.
const MAX_LISTED_NAMES: usize = 12;

/// Demangles a C++ or Rust symbol. A C++ function keeps its parameter types. Any other symbol is
/// returned unchanged.
pub fn demangle(symbol: &str) -> String {
    demangle_with(symbol, &DemangleOptions::new())
}

/// Demangles a symbol, and leaves out the parameter types, the return type and any clone suffix.
pub(crate) fn source_name(symbol: &str) -> String {
    let is_rust = rustc_demangle::try_demangle(symbol).is_ok();
    let symbol = if is_rust { symbol } else { without_clone_suffix(symbol) };
    demangle_with(symbol, &DemangleOptions::new().no_params().no_return_type())
}

/// Whether gcc made the symbol for a split-off part or an alias of a function. Such a symbol is not
/// a separate copy of the function.
pub(crate) fn is_function_part(symbol: &str) -> bool {
    symbol.split('.').skip(1).any(|word| ["part", "cold", "localalias"].contains(&word))
}

/// Removes the suffix, such as `.isra.0`, that a compiler gives to a specialised copy of a
/// function.
pub(crate) fn without_clone_suffix(symbol: &str) -> &str {
    let suffixes =
        [".constprop.", ".isra.", ".lto_priv.", ".llvm.", ".part.", ".cold", ".specialized."];
    let end = suffixes.iter().filter_map(|suffix| symbol.find(suffix)).min();
    &symbol[..end.unwrap_or(symbol.len())]
}

fn demangle_with(symbol: &str, options: &DemangleOptions) -> String {
    if let Ok(demangled) = rustc_demangle::try_demangle(symbol) {
        // The alternate format leaves out the hash.
        return format!("{demangled:#}");
    }
    if symbol.starts_with("_Z")
        && let Ok(parsed) = cpp_demangle::Symbol::new(symbol)
        && let Ok(demangled) = parsed.demangle_with_options(options)
    {
        return demangled;
    }
    symbol.to_owned()
}

/// Removes template arguments, ABI tags and the trait of a Rust method from a demangled name. For
/// example, `<Type<T> as Trait>::method` becomes `Type::method`.
pub(crate) fn without_generics(name: &str) -> String {
    // The angle brackets in a name such as `operator<<` must be kept.
    let operator_start = match name.find("::operator") {
        Some(start) => start,
        None if name.starts_with("operator") => 0,
        None => name.len(),
    };
    let (name, operator) = name.split_at(operator_start);
    // A leading `<` opens `<Type as Trait>`, whose type is kept.
    let mut depth = if name.starts_with('<') { -1 } else { 0 };
    let mut is_in_trait = false;
    let mut kept = String::new();
    for (index, character) in name.char_indices() {
        match character {
            '<' | '[' => depth += 1,
            '>' if name[..index].ends_with('-') => {}
            '>' | ']' if depth <= 0 => is_in_trait = false,
            '>' | ']' => depth -= 1,
            ' ' if depth == 0 && name[index..].starts_with(" as ") => is_in_trait = true,
            _ if depth == 0 && !is_in_trait => kept.push(character),
            _ => {}
        }
    }
    kept.replace("::::", "::").trim_end_matches("::").to_owned() + operator
}

/// Whether the qualified `name` is `wanted`, or ends with `::` and `wanted`.
pub(crate) fn has_suffix(name: &str, wanted: &str) -> bool {
    name.strip_suffix(wanted).is_some_and(|rest| rest.is_empty() || rest.ends_with("::"))
}

/// Returns `; did you mean 'NAME'?` with the name that is most like `misspelled`, to be appended to
/// an error message. Namespaces are ignored. The result is empty if no name is similar.
pub(crate) fn suggestion<'a>(misspelled: &str, names: impl Iterator<Item = &'a str>) -> String {
    let misspelled = last_component(misspelled);
    let best = names
        .map(|name| {
            (strsim::normalized_damerau_levenshtein(misspelled, last_component(name)), name)
        })
        .filter(|(similarity, _)| *similarity >= MIN_SIMILARITY)
        .max_by(|(left, _), (right, _)| left.total_cmp(right));
    best.map(|(_, name)| format!("; did you mean '{name}'?")).unwrap_or_default()
}

fn last_component(name: &str) -> &str {
    name.rsplit("::").next().unwrap_or_default()
}

/// Joins the first few names with commas, for an error message.
pub(crate) fn short_list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let names: Vec<_> = names.into_iter().take(MAX_LISTED_NAMES + 1).collect();
    let mut shown: Vec<&str> = names.iter().map(AsRef::as_ref).collect();
    if let Some(surplus) = shown.get_mut(MAX_LISTED_NAMES) {
        *surplus = "…";
    }
    shown.join(", ")
}
