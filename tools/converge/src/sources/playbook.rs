//! Finds the files that an Ansible playbook uses, so that only those are copied into the store.
//!
//! These are Ansible's standard directories beside the playbook, and the files that the playbook
//! names, directly or through other files. A name may contain variables. The value of a variable is
//! not known before Ansible runs. So each value that any selected file gives the variable is tried,
//! and so is the wildcard `*`.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::yaml::{KeyedScalar, YamlNode};
use super::{FileSelection, jinja, list_directory, read_text};

/// The directories that Ansible looks for beside a playbook, other than those that end with `_plugins`.
const PLAYBOOK_DIRECTORIES: [&str; 11] = [
    "collections",
    "files",
    "group_vars",
    "handlers",
    "host_vars",
    "library",
    "module_utils",
    "roles",
    "tasks",
    "templates",
    "vars",
];
/// The directories that Ansible looks for beside an inventory.
const INVENTORY_DIRECTORIES: [&str; 2] = ["group_vars", "host_vars"];
/// The keywords, modules and arguments whose value is a path on the computer that runs Ansible.
const PATH_KEYS: [&str; 22] = [
    "dependencies",
    "dir",
    "file",
    "files",
    "import_playbook",
    "import_tasks",
    "include",
    "include_tasks",
    "include_vars",
    "paths",
    "role",
    "roles",
    "script",
    "src",
    "vars_files",
    "with_csvfile",
    "with_file",
    "with_fileglob",
    "with_filetree",
    "with_first_found",
    "with_ini",
    "with_template",
];
/// Pairs of a module or keyword, and an argument that is a path only there.
const PATH_ARGUMENTS: [(&str, &str); 5] = [
    ("dependencies", "name"),
    ("import_role", "name"),
    ("include_role", "name"),
    ("roles", "name"),
    ("script", "cmd"),
];
/// A setting in `ansible.cfg` holds paths if its name ends with one of these.
const PATH_SETTING_SUFFIXES: [&str; 8] = [
    "inventory",
    "library",
    "module_utils",
    "_plugins",
    "s_path",
    "s_paths",
    "password_file",
    "identity_list",
];
/// A variable's value may name another variable. Such chains are followed up to this length.
const MAX_VARIABLE_DEPTH: usize = 4;
/// One name with variables expands to at most this many patterns.
const MAX_EXPANSIONS: usize = 1000;

/// Returns the paths under `top` that a playbook needs. `top` is Ansible's working directory, and
/// `extra_vars` is the JSON for its flag `--extra-vars`.
pub fn playbook_files(
    top: &Path,
    playbook: &Path,
    inventory: Option<&Path>,
    extra_vars: &str,
) -> BTreeSet<PathBuf> {
    let mut scanner = PlaybookScanner {
        selection: FileSelection::new(top),
        playbook_directories: BTreeSet::new(),
        references: Vec::new(),
        variables: HashMap::new(),
    };
    scanner.selection.add(playbook);
    scanner.add_playbook_directory(playbook.parent().unwrap_or(top));
    scanner.add_configuration(top);
    if let Some(inventory) = inventory {
        scanner.add_inventory(inventory);
    }
    scanner.scan_yaml(top, &YamlNode::parse(extra_vars), "", &[]);
    while !scanner.selection.unread.is_empty() {
        while let Some(file) = scanner.selection.unread.pop() {
            scanner.scan_file(&file);
        }
        // All references are resolved again, because a new file may give a variable another value.
        let found: Vec<_> =
            scanner.references.iter().flat_map(|reference| scanner.resolve(reference)).collect();
        for path in found {
            scanner.selection.add(&path);
        }
    }
    scanner.selection.selected
}

/// Collects the selected files, and what has been learnt from reading them.
struct PlaybookScanner {
    selection: FileSelection,
    /// The directories that contain a playbook. Ansible resolves relative paths against them.
    playbook_directories: BTreeSet<PathBuf>,
    references: Vec<FileReference>,
    /// The values under each key of each YAML file, because any key may be the name of a variable.
    variables: HashMap<String, Vec<KeyedScalar>>,
}

/// A text in one file that may be the name of another file.
struct FileReference {
    /// The directory of the file that contains the text.
    directory: PathBuf,
    /// The name, which may contain Jinja's `{{ … }}`.
    template: String,
    /// The values of the variable `item`, if the text is in a task that has a loop.
    loop_items: Vec<KeyedScalar>,
}

impl PlaybookScanner {
    fn add_playbook_directory(&mut self, directory: &Path) {
        if !self.playbook_directories.insert(directory.to_owned()) {
            return;
        }
        for entry in list_directory(directory) {
            let name = entry.file_name().unwrap_or_default().to_string_lossy();
            if PLAYBOOK_DIRECTORIES.contains(&&*name) || name.ends_with("_plugins") {
                self.selection.add(&entry);
            }
        }
    }

    fn add_inventory(&mut self, inventory: &Path) {
        self.selection.add(inventory);
        for name in INVENTORY_DIRECTORIES {
            self.selection.add(&inventory.with_file_name(name));
        }
    }

    /// Selects `ansible.cfg`, and the paths that it sets.
    fn add_configuration(&mut self, top: &Path) {
        let file = top.join("ansible.cfg");
        self.selection.add(&file);
        for line in read_text(&file).unwrap_or_default().lines() {
            let Some((key, value)) = line.split_once(['=', ':']) else { continue };
            let key = key.trim();
            let is_comment = key.starts_with(['#', ';']);
            if is_comment || !PATH_SETTING_SUFFIXES.iter().any(|suffix| key.ends_with(suffix)) {
                continue;
            }
            let value_without_comment = value.split(" ;").next().unwrap_or_default();
            for pattern in value_without_comment.split([',', ':', '@']) {
                // `roles_path = .` must not select everything. Such roles are found by their names.
                for path in
                    self.selection.glob(top, pattern.trim()).iter().filter(|path| *path != top)
                {
                    if key == "inventory" {
                        self.add_inventory(path);
                    } else {
                        self.selection.add(path);
                    }
                }
            }
        }
    }

    /// Collects the references and variables of a selected file.
    fn scan_file(&mut self, file: &Path) {
        // A collection refers to nothing outside itself, and may have thousands of files.
        if file.iter().any(|component| component == "ansible_collections") {
            return;
        }
        let Some(directory) = file.parent() else { return };
        let Some(text) = read_text(file) else { return };
        let may_be_yaml = file.extension().is_none_or(|extension| {
            ["yml", "yaml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known))
        });
        if may_be_yaml {
            self.scan_yaml(directory, &YamlNode::parse(&text), "", &[]);
        } else {
            self.add_references(directory, jinja::referenced_paths(&text), &[]);
        }
    }

    /// `key` is the nearest key above `node`, and `loop_items` are the values of the nearest loop.
    fn scan_yaml(
        &mut self,
        directory: &Path,
        node: &YamlNode,
        key: &str,
        loop_items: &[KeyedScalar],
    ) {
        match node {
            YamlNode::Scalar(text) => {
                self.add_references(directory, paths_in_scalar(key, text), loop_items);
            }
            YamlNode::List(items) => {
                for item in items {
                    self.scan_yaml(directory, item, key, loop_items);
                }
            }
            YamlNode::Map(pairs) => self.scan_map(directory, pairs, key, loop_items),
        }
    }

    fn scan_map(
        &mut self,
        directory: &Path,
        pairs: &[(String, YamlNode)],
        parent_key: &str,
        outer_loop_items: &[KeyedScalar],
    ) {
        let own_loop = pairs.iter().find(|(key, _)| key == "loop" || key.starts_with("with_"));
        let own_loop_items = own_loop.map(|(_, list)| list.scalars());
        let loop_items = own_loop_items.as_deref().unwrap_or(outer_loop_items);
        for (full_key, value) in pairs {
            self.variables.entry(full_key.clone()).or_default().extend(value.scalars());
            // A module may be named with its collection, as in `ansible.builtin.script`.
            let mut key = full_key.rsplit('.').next().unwrap_or_default();
            if PATH_ARGUMENTS.contains(&(parent_key, key)) {
                // Treat the value like that of `src`, which is a path everywhere.
                key = "src";
            } else if key == "hosts" && parent_key.is_empty() {
                // This map is a play, so the file is a playbook.
                self.add_playbook_directory(directory);
            } else if key == "loop_var"
                && let YamlNode::Scalar(variable) = value
            {
                self.variables.entry(variable.clone()).or_default().extend_from_slice(loop_items);
            }
            self.scan_yaml(directory, value, key, loop_items);
        }
    }

    fn add_references(
        &mut self,
        directory: &Path,
        templates: Vec<String>,
        loop_items: &[KeyedScalar],
    ) {
        for template in templates {
            self.references.push(FileReference {
                directory: directory.into(),
                template,
                loop_items: loop_items.into(),
            });
        }
    }

    /// Returns the existing paths that a reference may mean.
    fn resolve(&self, reference: &FileReference) -> Vec<PathBuf> {
        let top = &self.selection.top;
        let relative_directory = reference.directory.strip_prefix(top);
        let is_in_role =
            relative_directory.is_ok_and(|path| path.iter().any(|name| name == "roles"));
        let mut found = Vec::new();
        for pattern in self.expand(&reference.template, &reference.loop_items, 0) {
            let mut bases = BTreeSet::from([&reference.directory]);
            let has_wildcard = pattern.contains('*');
            // In a role, `{{ ansible_os_family }}.yml` means the role's own files, and not every YAML file
            // beside the playbook.
            if !(is_in_role && has_wildcard) {
                bases.extend(&self.playbook_directories);
            }
            if !has_wildcard {
                bases.insert(top);
            }
            for base in bases {
                found.extend(self.selection.glob(base, &pattern));
            }
        }
        // A name such as `.` is too weak a reason to copy the whole directory that a playbook lies in.
        found.retain(|path| {
            !self.playbook_directories.iter().any(|directory| directory.starts_with(path))
        });
        found
    }

    /// Returns the glob patterns that a template may stand for. Each `{{ … }}` is replaced with each of its
    /// known values, and with a wildcard.
    fn expand(&self, template: &str, loop_items: &[KeyedScalar], depth: usize) -> BTreeSet<String> {
        let unchanged = || BTreeSet::from([template.to_owned()]);
        let Some((before, rest)) = template.split_once("{{") else { return unchanged() };
        let Some((expression, after)) = rest.split_once("}}") else { return unchanged() };

        let mut replacements = BTreeSet::new();
        if depth < MAX_VARIABLE_DEPTH {
            for value in self.values_of(expression, loop_items, 0) {
                replacements.extend(self.expand(&value.text, loop_items, depth + 1));
            }
        }
        // In `{{ home }}/file`, an unknown variable most likely holds an absolute path in the machine.
        let is_leading_directory = before.is_empty() && after.starts_with('/');
        if !is_leading_directory {
            replacements.insert("*".into());
        }
        let endings = self.expand(after, loop_items, depth);
        let patterns = replacements.iter().flat_map(|replacement| {
            endings.iter().map(move |ending| format!("{before}{replacement}{ending}"))
        });
        patterns.take(MAX_EXPANSIONS).collect()
    }

    /// Returns the known values of an expression such as `item.src | basename`. Filters are ignored.
    fn values_of(
        &self,
        expression: &str,
        loop_items: &[KeyedScalar],
        depth: usize,
    ) -> Vec<KeyedScalar> {
        let mut names = expression.trim().split(|character| !jinja::is_name_character(character));
        let dotted_name = names.next().unwrap_or_default();
        let direct_values = match dotted_name.split('.').next().unwrap_or_default() {
            "playbook_dir" => return vec![KeyedScalar { key: String::new(), text: ".".into() }],
            "item" => loop_items,
            variable => self.variables.get(variable).map_or(&[][..], Vec::as_slice),
        };
        let mut values = Vec::new();
        for value in direct_values {
            // `loop: "{{ pages }}"` stands for the entries of that variable, which may have fields.
            if depth < MAX_VARIABLE_DEPTH
                && value.key.is_empty()
                && let Some(inner) = sole_expression(&value.text)
            {
                values.extend(self.values_of(inner, loop_items, depth + 1));
            } else {
                values.push(value.clone());
            }
        }
        // `item.value` is any value of a `with_dict` loop, whatever its key is.
        if let Some((_, field)) = dotted_name.rsplit_once('.')
            && field != "value"
        {
            values.retain(|value| value.key == field);
        }
        values
    }
}

/// If `text` consists of one `{{ … }}`, returns what is between the braces.
fn sole_expression(text: &str) -> Option<&str> {
    text.strip_prefix("{{")?.strip_suffix("}}").filter(|inner| !inner.contains("}}"))
}

/// Returns the parts of a YAML scalar that may be paths. `key` is the nearest key above the scalar.
fn paths_in_scalar(key: &str, text: &str) -> Vec<String> {
    let words = split_words(text);
    let mut paths = jinja::referenced_paths(text);
    if PATH_KEYS.contains(&key) {
        paths.push(text.to_owned());
        // As in `script: run.sh --flag`, the path may be followed by arguments.
        paths.extend(words.first().cloned());
    }
    // A module's arguments may be written on one line, as in `copy: src=a dest=b`.
    for (argument, value) in words.iter().filter_map(|word| word.split_once('=')) {
        if ["src", "file", "dir"].contains(&argument) || PATH_ARGUMENTS.contains(&(key, argument)) {
            paths.push(value.to_owned());
        }
    }
    paths
}

/// Splits at white space outside quotes and `{{ … }}`, and removes the quotes.
fn split_words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word = String::new();
    let mut open_quote = None;
    let mut open_braces = 0_usize;
    for character in text.chars() {
        match character {
            '{' => open_braces += 1,
            '}' => open_braces = open_braces.saturating_sub(1),
            _ if open_braces > 0 => {}
            '"' | '\'' if open_quote.is_none_or(|quote| quote == character) => {
                open_quote = if open_quote.is_none() { Some(character) } else { None };
                continue;
            }
            _ if character.is_whitespace() && open_quote.is_none() => {
                words.push(std::mem::take(&mut word));
                continue;
            }
            _ => {}
        }
        word.push(character);
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    words
}
