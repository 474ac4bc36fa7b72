//! What a test suite is meant to cover, as stated in a property file of Test-Comp, the competition
//! on software testing.
//!
//! Such a file has one line in the query language FQL, for example
//! `COVER( init(main()), FQL(COVER EDGES(@DECISIONEDGE)) )`.

use std::fs;
use std::path::Path;

use store_core::{Error, Result};

/// The text of a property file before and after its kind of edges, without white space.
const PROPERTY_PREFIX: &str = "COVER(init(main()),FQL(COVEREDGES(";
const PROPERTY_SUFFIX: &str = ")))";

#[derive(Clone, Debug, PartialEq)]
pub enum CoverageGoal {
    /// The branches of the source code, as TestCov (the competition's own validator) defines them.
    Branches,
    /// The branches that gcov counts.
    Conditions,
    /// The lines that gcov counts.
    Statements,
    /// One call of the function with this name.
    Call(String),
}

impl CoverageGoal {
    /// Reads a property file.
    pub fn read(file: &Path) -> Result<Self> {
        let operation = format!("cannot read the goal in {}", file.display());
        let bytes = fs::read(file)
            .map_err(|cause| Error::input(&cause).with_source(cause).during(&operation))?;
        let text = store_markup::decode_xml(&bytes);
        Self::parse(&text).ok_or_else(|| {
            let example = Self::Branches.specification();
            let alternatives = "@CONDITIONEDGE, @BASICBLOCKENTRY or @CALL(reach_error)";
            Error::input(format!("{operation}: it is '{:.100}'", text.trim())).hint(format!(
                "write `{example}`, or replace @DECISIONEDGE in it with {alternatives}"
            ))
        })
    }

    fn parse(text: &str) -> Option<Self> {
        let compact: String = text.split_whitespace().collect();
        match compact.strip_prefix(PROPERTY_PREFIX)?.strip_suffix(PROPERTY_SUFFIX)? {
            "@DECISIONEDGE" => Some(Self::Branches),
            "@CONDITIONEDGE" => Some(Self::Conditions),
            "@BASICBLOCKENTRY" => Some(Self::Statements),
            edges => {
                let name = edges.strip_prefix("@CALL(")?.strip_suffix(')')?;
                let is_identifier = !name.is_empty()
                    && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
                is_identifier.then_some(Self::Call(name.into()))
            }
        }
    }

    /// Returns the line that a property file has for this goal.
    pub(super) fn specification(&self) -> String {
        let edges = match self {
            Self::Branches => "@DECISIONEDGE".into(),
            Self::Conditions => "@CONDITIONEDGE".into(),
            Self::Statements => "@BASICBLOCKENTRY".into(),
            Self::Call(name) => format!("@CALL({name})"),
        };
        format!("COVER( init(main()), FQL(COVER EDGES({edges})) )")
    }

    pub(super) fn is_call(&self) -> bool {
        matches!(self, Self::Call(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_goal_is_parsed_from_its_own_specification() {
        for goal in [
            CoverageGoal::Branches,
            CoverageGoal::Conditions,
            CoverageGoal::Statements,
            CoverageGoal::Call("reach_error".into()),
        ] {
            assert_eq!(CoverageGoal::parse(&format!("{}\n", goal.specification())), Some(goal));
        }
    }

    #[test]
    fn the_function_of_a_call_must_be_an_identifier() {
        for name in ["", "f(){}"] {
            assert_eq!(CoverageGoal::parse(&CoverageGoal::Call(name.into()).specification()), None);
        }
    }
}
