//! Names as the source has them, and which of them a script means.

use cpp_demangle::DemangleOptions;

/// With the types of a C++ function's parameters.
pub fn demangle(symbol: &str) -> String {
    with_options(symbol, &DemangleOptions::new())
}

/// Without those, and without the suffix of a compiler's clone.
pub(crate) fn plain(symbol: &str) -> String {
    let is_rust = rustc_demangle::try_demangle(symbol).is_ok();
    let symbol = if is_rust { symbol } else { without_clone(symbol) };
    with_options(symbol, &DemangleOptions::new().no_params().no_return_type())
}

/// gcc's names for a part of a function, which its first part leads to.
pub(crate) fn is_part(symbol: &str) -> bool {
    symbol.split('.').skip(1).any(|word| ["part", "cold", "localalias"].contains(&word))
}

pub(crate) fn without_clone(symbol: &str) -> &str {
    let suffixes =
        [".constprop.", ".isra.", ".lto_priv.", ".llvm.", ".part.", ".cold", ".specialized."];
    &symbol[..suffixes.iter().filter_map(|it| symbol.find(it)).min().unwrap_or(symbol.len())]
}

fn with_options(symbol: &str, options: &DemangleOptions) -> String {
    let rust = rustc_demangle::try_demangle(symbol).map(|it| format!("{it:#}")).ok();
    let cpp = || {
        let parsed = cpp_demangle::Symbol::new(Some(symbol).filter(|it| it.starts_with("_Z"))?);
        parsed.ok()?.demangle_with_options(options).ok()
    };
    rust.or_else(cpp).unwrap_or_else(|| symbol.to_owned())
}

/// Without the arguments of templates, the tags of an ABI, and the trait of a Rust method.
pub(crate) fn bare(name: &str) -> String {
    let (name, operator) = name.split_at(
        name.find("::operator").or(name.starts_with("operator").then_some(0)).unwrap_or(name.len()),
    );
    // `<Type as Trait>::method` becomes `Type::method`.
    let (mut depth, mut is_in_trait, mut bare) =
        (-i32::from(name.starts_with('<')), false, String::new());
    for (at, letter) in name.char_indices() {
        match letter {
            '<' | '[' => depth += 1,
            '>' if name[..at].ends_with('-') => {}
            '>' | ']' if depth <= 0 => is_in_trait = false,
            '>' | ']' => depth -= 1,
            ' ' if depth == 0 && name[at..].starts_with(" as ") => is_in_trait = true,
            _ if depth == 0 && !is_in_trait => bare.push(letter),
            _ => {}
        }
    }
    bare.replace("::::", "::").trim_end_matches("::").to_owned() + operator
}

/// Whether `name` is `wanted`, perhaps within namespaces.
pub(crate) fn ends_with(name: &str, wanted: &str) -> bool {
    name.strip_suffix(wanted).is_some_and(|rest| rest.is_empty() || rest.ends_with("::"))
}

/// The end of a sentence.
pub(crate) fn suggestion<'a>(wrong: &str, names: impl Iterator<Item = &'a str>) -> String {
    let last = |name: &str| name.rsplit("::").next().unwrap_or_default().to_owned();
    let wrong = last(wrong);
    let rated =
        names.map(|name| (strsim::normalized_damerau_levenshtein(&wrong, &last(name)), name));
    let best = rated.filter(|(rating, _)| *rating >= 0.7).max_by(|a, b| a.0.total_cmp(&b.0));
    best.map(|(_, name)| format!("; did you mean '{name}'?")).unwrap_or_default()
}

/// The first few.
pub(crate) fn some(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const SHOWN: usize = 12;
    let names: Vec<_> = names.into_iter().take(SHOWN + 1).collect();
    let shown = names.iter().enumerate().map(|(at, it)| if at < SHOWN { it.as_ref() } else { "…" });
    shown.collect::<Vec<_>>().join(", ")
}
