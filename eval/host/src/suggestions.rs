//! Suggests corrections for a misspelt name.

const MAX_SUGGESTIONS: usize = 3;
/// If no name is similar and there are at most this many, the hint lists them all.
const MAX_LISTED: usize = 12;

/// Returns a hint to append to the error about the unknown name `wrong`. The hint starts with a newline,
/// and is empty if there is nothing useful to say.
pub fn did_you_mean(wrong: &str, names: &[&str]) -> String {
    match similar_names_hint(wrong, names) {
        Some(hint) => hint,
        None if (1..=MAX_LISTED).contains(&names.len()) => {
            format!("\nhint: the choices are {}", names.join(", "))
        }
        None => String::new(),
    }
}

/// Returns a hint with the `names` that are closest to `wrong`, or `None` if no name is close.
pub(crate) fn similar_names_hint(wrong: &str, names: &[&str]) -> Option<String> {
    let max_distance = 1 + wrong.len() / 4;
    let mut similar: Vec<_> = names
        .iter()
        .map(|name| (strsim::osa_distance(wrong, name), name))
        .filter(|(distance, _)| *distance <= max_distance)
        .collect();
    if similar.is_empty() {
        return None;
    }
    similar.sort();
    let quoted: Vec<_> =
        similar.iter().take(MAX_SUGGESTIONS).map(|(_, name)| format!("'{name}'")).collect();
    Some(format!("\nhint: did you mean {}?", quoted.join(" or ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn similar_names_are_preferred_to_a_complete_list() {
        assert_eq!(did_you_mean("crul", &["bash", "curl"]), "\nhint: did you mean 'curl'?");
        assert_eq!(did_you_mean("nginx", &["bash", "curl"]), "\nhint: the choices are bash, curl");
        assert_eq!(did_you_mean("nginx", &["bash"; MAX_LISTED + 1]), "");
    }
}
