//! What the control file of a user's own package says about installing it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::package::{RELATIONS, is_name, is_word};

/// By the name of the package.
pub(crate) type Controls = BTreeMap<String, Control>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Control {
    version: String,
    architecture: String,
    /// By the field's name in lower case.
    #[serde(flatten)]
    relations: BTreeMap<String, String>,
}

impl Control {
    /// Gives the package's name too. The error says what is wrong with the text.
    pub(crate) fn parse(text: &str) -> Result<(String, Self), String> {
        let mut fields = BTreeMap::new();
        // A line that starts with a blank continues the one before.
        let text = text.trim_start().replace("\n ", " ").replace("\n\t", " ");
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let (name, value) = line.split_once(':').ok_or("a line that is no field")?;
            let (name, words) = (name.trim().to_lowercase(), value.split_whitespace());
            if fields.insert(name.clone(), words.collect::<Vec<_>>().join(" ")).is_some() {
                return Err(format!("'{name}' twice"));
            }
        }
        fields.retain(|_, value| !value.is_empty());
        let mut take =
            |name: &str| fields.remove(&name.to_lowercase()).ok_or(format!("no '{name}'"));
        let (name, version) = (take("Package")?.to_lowercase(), take("Version")?);
        let architecture = take("Architecture")?;
        fields.retain(|name, _| is_relation(name));
        let control = Self { version, architecture, relations: fields };
        let is_named = is_name(&name) && name.len() <= 60;
        match control.invalid_field().or((!is_named).then_some("package")) {
            Some(field) => Err(format!("an invalid '{field}'")),
            None => Ok((name, control)),
        }
    }

    /// A control file as the start of its stanza in an index, which says itself where the file is.
    pub(crate) fn for_index(text: &str) -> String {
        let is_own = |line: &&str| {
            let name = line.split(':').next().unwrap_or_default().to_lowercase();
            !line.trim().is_empty() && !["filename", "size", "sha256"].contains(&name.as_str())
        };
        text.lines().filter(is_own).flat_map(|line| [line, "\n"]).collect()
    }

    pub(crate) fn architecture(&self) -> &str {
        &self.architecture
    }

    /// The stanza that apt reads. Nothing is downloaded by it, so its file is made up.
    pub(crate) fn stanza(&self, name: &str) -> String {
        let Self { version, architecture, relations } = self;
        let relations: String = relations.iter().map(|(k, v)| format!("{k}: {v}\n")).collect();
        format!(
            "Package: {name}\nVersion: {version}\nArchitecture: {architecture}\n\
             Filename: {name}.deb\nSize: 1\n{relations}\n"
        )
    }

    /// The first field that holds something which it must not. They end up in apt's files.
    pub(crate) fn invalid_field(&self) -> Option<&str> {
        let checks = [
            ("version", is_word(&self.version, "+-.~:")),
            ("architecture", is_word(&self.architecture, "-")),
        ];
        let relations = self.relations.iter().map(|(name, value)| {
            let is_valid = value.split([',', '|']).all(is_reference);
            (name.as_str(), is_relation(name) && is_valid)
        });
        checks.into_iter().chain(relations).find(|(_, valid)| !valid).map(|(name, _)| name)
    }

    fn clauses(&self, field: &str) -> impl Iterator<Item = &str> {
        self.relations.get(field).into_iter().flat_map(|value| value.split(','))
    }
}

/// What these packages ask of Debian's, as a package, a field and a clause of that. It leaves out
/// their versions and what they ask of each other, which change whenever they are rebuilt.
pub(crate) fn demands(local: &Controls) -> BTreeSet<(&str, &str, String)> {
    let provided = local.values().flat_map(|control| control.clauses("provides").map(target));
    let own: BTreeSet<_> = local.keys().map(String::as_str).chain(provided).collect();
    let mut demands = BTreeSet::new();
    for (name, control) in local {
        demands.insert((name.as_str(), "package", String::new()));
        demands
            .extend(control.clauses("provides").map(|c| (&**name, "provides", target(c).into())));
        for field in ["pre-depends", "depends", "conflicts", "breaks"] {
            let others =
                control.clauses(field).filter(|c| !c.split('|').any(|r| own.contains(target(r))));
            demands.extend(others.map(|clause| (&**name, field, clause.replace(' ', ""))));
        }
    }
    demands
}

fn is_relation(name: &str) -> bool {
    RELATIONS.iter().any(|known| known.eq_ignore_ascii_case(name))
}

/// Whether this is "NAME", "NAME:ARCHITECTURE" or either with "(OPERATOR VERSION)".
fn is_reference(text: &str) -> bool {
    let (name, bound) = text.split_once('(').unwrap_or((text, "= 0)"));
    let version =
        bound.trim_matches(' ').strip_suffix(')').filter(|b| b.starts_with(['<', '=', '>']));
    let version = version.map(|bound| bound.trim_start_matches(['<', '=', '>']).trim_matches(' '));
    is_word(name.trim_matches(' '), "+-.:_") && version.is_some_and(|v| is_word(v, "+-.~:"))
}

/// The package that a reference names.
fn target(reference: &str) -> &str {
    reference.trim().split([' ', '(', ':']).next().unwrap_or("")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn pair(version: &str, depends: &str) -> Controls {
        let head = format!("Version: {version}\nArchitecture: amd64\nDescription: a\n b: c\n .\n");
        let program = format!("Package: a\n{head}depends: liba (= {version}),\n {depends}\n");
        let library = format!("Package: liba\n{head}Provides: abi (= {version})\n");
        [program, library].iter().map(|text| Control::parse(text).unwrap()).collect()
    }

    #[test]
    fn only_what_is_asked_of_debian_is_a_demand() {
        let old = pair("1", "x (>= 2) | y, z");
        assert_eq!(demands(&old), demands(&pair("2~rc1", "z,x(>=2)|y")));
        assert_ne!(demands(&old), demands(&pair("1", "x (>= 3) | y, z")));
        assert_ne!(demands(&old), demands(&pair("1", "y | x (>= 2), z")));
    }

    #[test]
    fn what_is_wrong_is_named() {
        let good = "Package: a\nVersion: 1\nArchitecture: all\nDepends: b (>= 1)\n";
        let cases = [
            ("Version: 1\n", "", "no 'Version'"),
            ("Package: a", "Package: ../a", "an invalid 'package'"),
            ("Package: a", "Package: a\nPackage: b", "'package' twice"),
            ("(>= 1)", "(>= 1", "an invalid 'depends'"),
            ("b (>= 1)", "${shlibs:Depends}", "an invalid 'depends'"),
            ("Depends:", "Depends", "a line that is no field"),
        ];
        for (from, to, expected) in cases {
            assert_eq!(Control::parse(&good.replace(from, to)).unwrap_err(), expected);
        }
    }

    proptest! {
        #[test]
        fn apt_reads_what_was_parsed(tail in "((Depends|Provides|X): [ab1 ,|(=)\n\r\t:]{0,12}\n){0,3}") {
            let text = format!("Package: a\nVersion: 1\nArchitecture: all\n{tail}");
            if let Ok((name, control)) = Control::parse(&text) {
                let stanza = control.stanza(&name);
                prop_assert!(!stanza.trim_end().contains("\n\n"));
                prop_assert_eq!(Control::parse(&stanza), Ok((name, control)));
            }
        }
    }
}
