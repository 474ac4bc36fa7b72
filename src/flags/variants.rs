//! The flags that build packages with coverage counters or sanitizers, or that replace packages. A
//! *variant* is another way to build a package, such as `coverage` or `asan`.

use store_eval_host::Variants;

#[derive(clap::Args)]
#[command(next_help_heading = "Variants")]
pub(crate) struct VariantFlags {
    /// Measure the code coverage of these packages, wherever they are used
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = parse_name)]
    coverage: Vec<String>,
    /// Build these packages in another way; KIND is `coverage`, `asan`, `ubsan`, `debug` or a variant that you define
    #[arg(long = "variant", value_name = "KIND=NAME,…", value_parser = parse_pair)]
    variants: Vec<(String, String)>,
    /// Replace the package NAME with EXPR wherever it is used; EXPR can use `pkgs`, `lib` and `old` (the original package)
    #[arg(long = "replace", value_name = "NAME=EXPR", value_parser = parse_pair)]
    replacements: Vec<(String, String)>,
}

impl VariantFlags {
    pub(crate) fn to_variants(&self) -> Variants {
        let mut variants =
            Variants { replacements: self.replacements.clone(), ..Variants::default() };
        let mut add = |kind: &str, names: &str| {
            let names = names.split(',').map(str::trim).filter(|name| !name.is_empty());
            variants
                .packages_by_kind
                .entry(kind.into())
                .or_default()
                .extend(names.map(String::from));
        };
        for name in &self.coverage {
            add("coverage", name);
        }
        for (kind, names) in &self.variants {
            add(kind, names);
        }
        variants
    }
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("a name is empty"),
        name => Ok(name.to_owned()),
    }
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("it has no '='")?;
    Ok((parse_name(name)?, parse_name(value).map_err(|_| "nothing follows the '='")?))
}
