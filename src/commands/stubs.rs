//! `store stubs`

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use store_core::files;

use crate::expression::{Expression, Mode};
use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::ui;

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.value_name("SPEC").help("A spec whose machines are to be declared too")))]
pub(crate) struct Arguments {
    #[command(flatten)]
    expression: Expression,
    /// The folder to write the package `store_driver` into
    #[arg(short, long, alias = "out", value_name = "DIR", default_value = "typings")]
    output: PathBuf,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let Arguments { expression, output } = arguments;
    let mut names = vec!["machine".to_owned()];
    if expression.is_given() || std::path::Path::new("default.nix").exists() {
        let evaluation =
            expression.evaluate(Session::new(settings, &expression.folder()?), Mode::default())?;
        for &spec in &evaluation.values {
            let nodes = evaluation.nix.required_attr(evaluation.only_test(spec)?, "nodes")?;
            names.extend(
                evaluation.nix.attr_names(nodes)?.iter().map(|name| name.replace('-', "_")),
            );
        }
    }
    names.retain(|name| !name.starts_with(|first: char| first.is_ascii_digit()));
    names.sort();
    names.dedup();
    let machines: String = names.iter().map(|name| format!("{name}: Machine\n")).collect();

    let folder = output.join("store_driver");
    files::create_folder(&folder)?;
    for (name, text) in
        store_driver::client_files().filter(|(name, _)| !name.ends_with("__main__.py"))
    {
        let more =
            if name.ends_with("prelude.pyi") { format!("\n{machines}") } else { String::new() };
        files::write_atomically(&folder.join(name), &[text, more.as_bytes()].concat())?;
    }
    Ok(ui::print(folder.as_os_str().as_bytes())?)
}
