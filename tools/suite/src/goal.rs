//! What a suite is to cover, as Test-Comp's property files say it.

use std::fs;
use std::path::Path;

use store_core::{Error, Result};

const AROUND: [&str; 2] = ["COVER(init(main()),FQL(COVEREDGES(", ")))"];

#[derive(Clone, Debug, PartialEq)]
pub enum Goal {
    Branches,
    Conditions,
    Statements,
    /// Of this function.
    Call(String),
}

impl Goal {
    pub fn read(file: &Path) -> Result<Self> {
        let failed = |cause: &dyn std::fmt::Display| {
            Error::input(format!("cannot read the goal in {}: {cause}", file.display()))
        };
        let text = store_markup::decode(&fs::read(file).map_err(|it| failed(&it))?);
        let words: String = text.split_whitespace().collect();
        let edges = words.strip_prefix(AROUND[0]).and_then(|it| it.strip_suffix(AROUND[1]));
        let called = edges.and_then(|it| it.strip_prefix("@CALL(")?.strip_suffix(')'));
        Ok(match (edges, called) {
            (Some("@DECISIONEDGE"), _) => Self::Branches,
            (Some("@CONDITIONEDGE"), _) => Self::Conditions,
            (Some("@BASICBLOCKENTRY"), _) => Self::Statements,
            (_, Some(name))
                if !name.is_empty()
                    && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_') =>
            {
                Self::Call(name.into())
            }
            _ => {
                let others = "@CONDITIONEDGE, @BASICBLOCKENTRY or @CALL(reach_error)";
                let hint =
                    format!("write `{}`, or that with {others}", Self::Branches.specification());
                return Err(failed(&format_args!("it is '{:.100}'", text.trim())).hint(hint));
            }
        })
    }

    pub(super) fn specification(&self) -> String {
        let edges = match self {
            Self::Branches => "@DECISIONEDGE".into(),
            Self::Conditions => "@CONDITIONEDGE".into(),
            Self::Statements => "@BASICBLOCKENTRY".into(),
            Self::Call(name) => format!("@CALL({name})"),
        };
        format!("COVER( init(main()), FQL(COVER EDGES({edges})) )")
    }
}
