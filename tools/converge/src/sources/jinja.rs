//! Finds the names of files in Jinja, the template language of Ansible.
//!
//! This is a heuristic, not a parser. A name that it finds may still contain `{{ variable }}`.

/// The starts of the calls that read a file. The first argument of each is the name of a lookup plugin.
const LOOKUP_CALLS: [&str; 3] = ["lookup(", "query(", "q("];
/// The statements whose argument is the name of a file.
const FILE_STATEMENTS: [&str; 4] = ["include ", "import ", "extends ", "from "];
/// The keywords that end the argument of such a statement.
const CLOSING_KEYWORDS: [&str; 5] = ["as", "ignore", "import", "with", "without"];

/// Returns the paths that the Jinja in `text` reads, with lookups or with statements such as `include`.
pub(super) fn referenced_paths(text: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for (open, close) in [("{{", "}}"), ("{%", "%}")] {
        for code in text.split(open).skip(1).filter_map(|rest| rest.split(close).next()) {
            for arguments in LOOKUP_CALLS.iter().flat_map(|call| code_after_each(code, call)) {
                paths.extend(arguments_as_templates(arguments).into_iter().skip(1));
            }
            for arguments in
                FILE_STATEMENTS.iter().flat_map(|keyword| code_after_each(code, keyword))
            {
                paths.extend(arguments_as_templates(arguments));
            }
        }
    }
    paths
}

/// Whether a character can be part of a variable's name, including fields as in `item.src`.
pub(super) fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_' || character == '.'
}

/// Returns the rest of `code` after each occurrence of `word` that is not the end of a longer name.
fn code_after_each<'a>(code: &'a str, word: &'a str) -> impl Iterator<Item = &'a str> {
    let starts = code.match_indices(word).map(|(start, _)| start);
    starts
        .filter(|start| !code[..*start].ends_with(is_name_character))
        .map(|start| &code[start + word.len()..])
}

/// Turns each argument of a call into a template. For example, `'keys/' + user` becomes `keys/{{ user }}`.
fn arguments_as_templates(mut code: &str) -> Vec<String> {
    let mut templates = Vec::new();
    let mut template = String::new();
    while let Some(first) = code.chars().next() {
        let mut rest = &code[first.len_utf8()..];
        if first == '\'' || first == '"' {
            let (literal, after) = rest.split_once(first).unwrap_or((rest, ""));
            template += literal;
            rest = after;
        } else if is_name_character(first) {
            let name_length =
                code.find(|character| !is_name_character(character)).unwrap_or(code.len());
            let (name, after) = code.split_at(name_length);
            if CLOSING_KEYWORDS.contains(&name) {
                break;
            }
            template += &format!("{{{{ {name} }}}}");
            rest = after;
        } else if first == ')' {
            break;
        } else if matches!(first, ',' | '|' | '=' | ':') {
            templates.push(std::mem::take(&mut template));
        }
        code = rest;
    }
    templates.push(template);
    templates
}

#[cfg(test)]
mod tests {
    use super::referenced_paths;

    #[test]
    fn lookups_and_includes_name_files() {
        assert_eq!(referenced_paths("{{ lookup('file', 'keys/' + user) }}"), ["keys/{{ user }}"]);
        assert_eq!(referenced_paths("{% include 'part.j2' ignore missing %}"), ["part.j2"]);
        assert!(referenced_paths("{{ seq('a', 'b') }} include 'outside'").is_empty());
    }
}
