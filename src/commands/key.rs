//! `store key` prints the public half of the key that `store push` and `store serve` sign with. Other
//! hosts pass that public key to `--trusted-key`.

use serde_json::json;
use store_core::Store;

use crate::error::Result;
use crate::settings::GlobalSettings;
use crate::{output, terminal};

#[derive(clap::Args)]
pub(crate) struct KeyArguments {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &KeyArguments, settings: &GlobalSettings) -> Result {
    let store = Store::open_unpinned(&settings.store_directory)?;
    let public_key = settings.signing_key_or_create(&store)?.public().to_string();
    if arguments.json {
        output::print_json(&json!({ "publicKey": public_key }))?;
    } else {
        terminal::print(public_key)?;
    }
    Ok(())
}
