//! `store key`

use serde_json::json;
use store_core::Store;

use crate::failure::Result;
use crate::settings::Settings;
use crate::ui;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(Arguments { json }: &Arguments, settings: &Settings) -> Result {
    let key =
        settings.signing_key(&Store::open_to_look(&settings.root)?, true)?.public().to_string();
    Ok(ui::print(if *json { json!({ "publicKey": key }).to_string() } else { key })?)
}
