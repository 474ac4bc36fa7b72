//! Finds the files that a playbook uses: Ansible's standard folders beside it, and the files that it
//! names, directly or through other files.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::yaml::{Value, Yaml};
use super::{Selection, entries, read_text};

/// The folders that Ansible looks for beside a playbook, besides those that end with `_plugins`.
const PLAYBOOK_FOLDERS: [&str; 11] = [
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
const INVENTORY_FOLDERS: [&str; 2] = ["group_vars", "host_vars"];
/// The keywords, modules and arguments whose value is a path on the controller.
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
/// The arguments that are paths only under one module or keyword.
const PATH_ARGUMENTS: [(&str, &str); 5] = [
    ("dependencies", "name"),
    ("import_role", "name"),
    ("include_role", "name"),
    ("roles", "name"),
    ("script", "cmd"),
];
/// The Jinja that is followed by the name of a file.
const READERS: [&str; 7] = ["lookup(", "query(", "q(", "include ", "import ", "extends ", "from "];
/// The endings of the settings in `ansible.cfg` that are paths.
const PATH_SETTINGS: [&str; 8] = [
    "inventory",
    "library",
    "module_utils",
    "_plugins",
    "s_path",
    "s_paths",
    "password_file",
    "identity_list",
];
/// How many variables may stand for each other in a row, and how many paths one name may stand for.
const DEPTH_LIMIT: usize = 4;
const EXPANSION_LIMIT: usize = 1000;

/// A place where a file names another.
struct Reference {
    /// The folder of the file that has the reference.
    folder: PathBuf,
    /// A path, which may have Jinja's `{{ … }}` in it.
    template: String,
    /// The values of `item`, if the reference is in a task that loops.
    items: Vec<Value>,
}

struct Finder {
    selection: Selection,
    playbook_folders: BTreeSet<PathBuf>,
    references: Vec<Reference>,
    /// The values under each key of any file. Any key may be a variable.
    variables: HashMap<String, Vec<Value>>,
}

/// The paths under `top` that a playbook needs. `top` is Ansible's working directory, and
/// `extra_vars` is JSON.
pub fn of_playbook(
    top: &Path,
    playbook: &Path,
    inventory: Option<&Path>,
    extra_vars: &str,
) -> BTreeSet<PathBuf> {
    let mut finder = Finder {
        selection: Selection::new(top),
        playbook_folders: BTreeSet::new(),
        references: Vec::new(),
        variables: HashMap::new(),
    };
    finder.selection.add(playbook);
    finder.add_playbook_folder(playbook.parent().unwrap_or(top));
    finder.add_configuration(top);
    if let Some(inventory) = inventory {
        finder.add_inventory(inventory);
    }
    finder.read_yaml(top, &Yaml::parse(extra_vars), "", &[]);
    // A new file may give a value to a variable in a reference that was followed before.
    while !finder.selection.unread.is_empty() {
        while let Some(file) = finder.selection.unread.pop() {
            finder.read(&file);
        }
        let found = Vec::from_iter(finder.references.iter().flat_map(|it| finder.resolve(it)));
        for path in found {
            finder.selection.add(&path);
        }
    }
    finder.selection.chosen
}

impl Finder {
    fn add_playbook_folder(&mut self, folder: &Path) {
        if !self.playbook_folders.insert(folder.to_owned()) {
            return;
        }
        for entry in entries(folder) {
            let name = entry.file_name().unwrap_or_default().to_string_lossy();
            if PLAYBOOK_FOLDERS.contains(&&*name) || name.ends_with("_plugins") {
                self.selection.add(&entry);
            }
        }
    }

    fn add_inventory(&mut self, inventory: &Path) {
        self.selection.add(inventory);
        for name in INVENTORY_FOLDERS {
            self.selection.add(&inventory.with_file_name(name));
        }
    }

    fn add_configuration(&mut self, top: &Path) {
        let file = top.join("ansible.cfg");
        self.selection.add(&file);
        for line in read_text(&file).unwrap_or_default().lines() {
            let Some((key, value)) = line.split_once(['=', ':']) else { continue };
            let (key, value) = (key.trim(), value.split(" ;").next().unwrap_or_default());
            if key.starts_with(['#', ';']) || !PATH_SETTINGS.iter().any(|it| key.ends_with(it)) {
                continue;
            }
            for word in value.split([',', ':', '@']) {
                // Roles in the top folder are found by their names.
                for path in self.selection.find(top, word.trim()).iter().filter(|it| *it != top) {
                    if key == "inventory" {
                        self.add_inventory(path);
                    } else {
                        self.selection.add(path);
                    }
                }
            }
        }
    }

    fn read(&mut self, file: &Path) {
        // A collection is complete in itself, and may have thousands of files.
        if file.iter().any(|name| name == "ansible_collections") {
            return;
        }
        let (Some(folder), Some(text)) = (file.parent(), read_text(file)) else { return };
        if file.extension().is_none_or(|it| {
            ["yml", "yaml", "json"].iter().any(|known| it.eq_ignore_ascii_case(known))
        }) {
            self.read_yaml(folder, &Yaml::parse(&text), "", &[]);
        } else {
            self.refer(folder, paths_in_jinja(&text), &[]);
        }
    }

    /// `key` is the nearest key above `yaml`, and `items` are the values of the nearest loop.
    fn read_yaml(&mut self, folder: &Path, yaml: &Yaml, key: &str, items: &[Value]) {
        match yaml {
            Yaml::Text(text) => {
                let (words, mut paths) = (split_words(text), paths_in_jinja(text));
                if PATH_KEYS.contains(&key) {
                    // The first word may be followed by arguments.
                    paths.extend([text.clone()].into_iter().chain(words.first().cloned()));
                }
                for (argument, value) in words.iter().filter_map(|word| word.split_once('=')) {
                    if ["src", "file", "dir"].contains(&argument)
                        || PATH_ARGUMENTS.contains(&(key, argument))
                    {
                        paths.push(value.to_owned());
                    }
                }
                self.refer(folder, paths, items);
            }
            Yaml::List(list) => {
                for entry in list {
                    self.read_yaml(folder, entry, key, items);
                }
            }
            Yaml::Map(pairs) => {
                let looping = pairs.iter().find(|it| it.0 == "loop" || it.0.starts_with("with_"));
                let own_items = looping.map(|(_, list)| list.values(""));
                let items = own_items.as_deref().unwrap_or(items);
                for (name, value) in pairs {
                    self.variables.entry(name.clone()).or_default().extend(value.values(""));
                    // A module may be named with its collection, as in `ansible.builtin.script`.
                    let mut name = name.rsplit('.').next().unwrap_or_default();
                    if PATH_ARGUMENTS.contains(&(key, name)) {
                        name = "src";
                    } else if name == "hosts" && key.is_empty() {
                        self.add_playbook_folder(folder);
                    } else if let ("loop_var", Yaml::Text(variable)) = (name, value) {
                        self.variables
                            .entry(variable.clone())
                            .or_default()
                            .extend_from_slice(items);
                    }
                    self.read_yaml(folder, value, name, items);
                }
            }
        }
    }

    fn refer(&mut self, folder: &Path, templates: Vec<String>, items: &[Value]) {
        for template in templates {
            self.references.push(Reference {
                folder: folder.into(),
                template,
                items: items.into(),
            });
        }
    }

    /// The existing paths that a reference may mean.
    fn resolve(&self, reference: &Reference) -> Vec<PathBuf> {
        let top = &self.selection.top;
        let is_in_role = reference
            .folder
            .strip_prefix(top)
            .is_ok_and(|it| it.iter().any(|name| name == "roles"));
        let mut found = Vec::new();
        for pattern in self.expand(&reference.template, &reference.items, 0) {
            let mut bases = BTreeSet::from([&reference.folder]);
            // A role's `{{ ansible_os_family }}.yml` means its own files, not all that lie beside the playbook.
            let has_wildcard = pattern.contains('*');
            if !(is_in_role && has_wildcard) {
                bases.extend(&self.playbook_folders);
            }
            if !has_wildcard {
                bases.insert(top);
            }
            for base in bases {
                found.extend(self.selection.find(base, &pattern));
            }
        }
        // A name such as `.` is too weak a reason to copy the folder that the playbook lies in.
        found.retain(|path| !self.playbook_folders.iter().any(|folder| folder.starts_with(path)));
        found
    }

    /// The patterns that a template may stand for, with each known value of each variable.
    fn expand(&self, template: &str, items: &[Value], depth: usize) -> BTreeSet<String> {
        let Some((before, (expression, after))) = template
            .split_once("{{")
            .and_then(|(before, rest)| Some((before, rest.split_once("}}")?)))
        else {
            return BTreeSet::from([template.to_owned()]);
        };
        let mut middles = BTreeSet::new();
        if depth < DEPTH_LIMIT {
            for value in self.values_of(expression, items, 0) {
                middles.extend(self.expand(&value.text, items, depth + 1));
            }
        }
        // An unknown variable before the first slash is most likely an absolute path.
        if !before.is_empty() || !after.starts_with('/') {
            middles.insert("*".into());
        }
        let ends = self.expand(after, items, depth);
        let all = middles
            .iter()
            .flat_map(|middle| ends.iter().map(move |end| format!("{before}{middle}{end}")));
        all.take(EXPANSION_LIMIT).collect()
    }

    /// The known values of an expression such as `item.src | basename`. Filters are ignored.
    fn values_of(&self, expression: &str, items: &[Value], depth: usize) -> Vec<Value> {
        let name = expression.trim().split(|it| !is_in_name(it)).next().unwrap_or_default();
        let (variable, field) = (name.split('.').next().unwrap_or_default(), name.rsplit_once('.'));
        let direct = match variable {
            "playbook_dir" => return vec![Value { key: String::new(), text: ".".into() }],
            "item" => items,
            _ => self.variables.get(variable).map_or(&[][..], Vec::as_slice),
        };
        let mut values = Vec::new();
        for value in direct {
            // `loop: "{{ pages }}"` stands for a list, whose entries may have fields.
            let whole = value.text.strip_prefix("{{").and_then(|it| it.strip_suffix("}}"));
            match whole.filter(|it| value.key.is_empty() && !it.contains("}}")) {
                Some(inner) if depth < DEPTH_LIMIT => {
                    values.extend(self.values_of(inner, items, depth + 1))
                }
                _ => values.push(value.clone()),
            }
        }
        // The entries of `with_dict` have the fields `key` and `value`.
        if let Some((_, field)) = field.filter(|(_, field)| *field != "value") {
            values.retain(|value| value.key == field);
        }
        values
    }
}

fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || character == '_' || character == '.'
}

/// Splits at white space outside quotes and `{{ … }}`, and removes the quotes.
fn split_words(text: &str) -> Vec<String> {
    let (mut words, mut word, mut quote, mut braces) = (Vec::new(), String::new(), None, 0_usize);
    for character in text.chars() {
        match character {
            '{' => braces += 1,
            '}' => braces = braces.saturating_sub(1),
            _ if braces > 0 => {}
            '"' | '\'' if quote.is_none_or(|open| open == character) => {
                quote = if quote.is_none() { Some(character) } else { None };
                continue;
            }
            _ if character.is_whitespace() && quote.is_none() => {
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

/// The paths that the Jinja in a text reads, with lookups or with statements such as `include`.
fn paths_in_jinja(text: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for (open, close) in [("{{", "}}"), ("{%", "%}")] {
        for code in text.split(open).skip(1).filter_map(|rest| rest.split(close).next()) {
            for reader in READERS {
                for (at, _) in code.match_indices(reader) {
                    if !code[..at].ends_with(is_in_name) {
                        // The first argument of a lookup is the name of its plugin.
                        let arguments = arguments(&code[at + reader.len()..]);
                        paths
                            .extend(arguments.into_iter().skip(usize::from(reader.ends_with('('))));
                    }
                }
            }
        }
    }
    paths
}

/// Turns each argument of a call into a template: `'keys/' + user` becomes `keys/{{ user }}`.
fn arguments(mut code: &str) -> Vec<String> {
    let (mut all, mut argument) = (Vec::new(), String::new());
    while let Some(first) = code.chars().next() {
        let mut rest = &code[first.len_utf8()..];
        if first == '\'' || first == '"' {
            let (literal, after) = rest.split_once(first).unwrap_or((rest, ""));
            argument += literal;
            rest = after;
        } else if is_in_name(first) {
            let (name, after) =
                code.split_at(code.find(|it| !is_in_name(it)).unwrap_or(code.len()));
            if ["as", "ignore", "import", "with", "without"].contains(&name) {
                break;
            }
            argument += &format!("{{{{ {name} }}}}");
            rest = after;
        } else if first == ')' {
            break;
        } else if matches!(first, ',' | '|' | '=' | ':') {
            all.push(std::mem::take(&mut argument));
        }
        code = rest;
    }
    all.push(argument);
    all
}
