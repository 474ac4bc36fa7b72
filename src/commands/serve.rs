//! `store serve`

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;

use store_builder::size;
use store_core::{Error, Store, files};
use store_remote::{ServeSettings, Server, Tokens, random_token};

use crate::amounts::{Size, Time};
use crate::failure::Result;
use crate::interrupt;
use crate::settings::{Settings, state_folder};
use crate::ui::{self, Ui};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// HOST:PORT, or a port of loopback; 0 takes any free port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8420")]
    listen: String,
    /// A line `read TOKEN` or `write TOKEN` for each token [default: $XDG_STATE_HOME/store/serve-token, which is generated]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Take a token only for writing
    #[arg(long)]
    public_reads: bool,
    /// Refuse an object or a result that has neither a content address nor a trusted signature
    #[arg(long)]
    require_sigs: bool,
    /// Keep the whole store under this size, by removing what was least recently used
    #[arg(long, value_name = "SIZE", default_value = "50G")]
    max_size: Size,
    /// Refuse a larger upload
    #[arg(long, value_name = "SIZE", default_value = "4G")]
    max_upload: Size,
    /// Close a connection that has been silent for this long
    #[arg(long, value_name = "TIME", default_value = "30")]
    idle_timeout: Time,
    /// For the archives of objects
    #[arg(long, value_parser = ["zstd", "none"], default_value = "zstd")]
    compression: String,
}

pub(crate) fn run(arguments: &Arguments, settings: &Settings) -> Result {
    let Arguments { listen, token_file, public_reads, max_size, max_upload, idle_timeout, .. } =
        arguments;
    // An interrupt is this command's ordinary end, so it handles that itself.
    let mut signals = interrupt::signals()?;
    let addresses = addresses(listen)?;
    let token_file = token_file.clone().map_or_else(default_token_file, Ok)?;
    let tokens = Tokens::read(&token_file, *public_reads)?;
    let store = Store::open_to_look(&settings.served_root()?)?;
    let root = store.root().to_owned();
    let key = settings.signing_key(&store, false)?;
    let public = key.public().clone();
    // As for the limits of builds, 0 is none.
    let limit = |Size(bytes): &Size| if *bytes == 0 { u64::MAX } else { *bytes };
    let serving = ServeSettings {
        root: root.clone(),
        tokens,
        key,
        required: arguments.require_sigs.then(|| settings.trusted(&store)).transpose()?,
        max_size: limit(max_size),
        max_upload: limit(max_upload),
        idle_limit: idle_timeout.0,
        compresses: arguments.compression == "zstd",
        progress: Arc::new(Ui),
    };
    if !(0.1..=86_400.0).contains(&serving.idle_limit.as_secs_f64()) {
        return Err(Error::input("--idle-timeout takes a time from 0.1 seconds to a day").into());
    }
    drop(store);
    let server = Server::start(&addresses, serving)?;
    let room = if max_size.0 == 0 {
        "no limit".into()
    } else {
        format!("a limit of {}", size(max_size.0))
    };
    ui::say(&format!(
        "serving {} with {room} on its size; interrupt to stop\n\
         clients need a token from {}\n\
         signing with {public}",
        root.display(),
        token_file.display()
    ));
    ui::print(format!("http://{}", server.address))?;
    signals.forever().next();
    Ok(())
}

/// Returns the file of the user's own token, which is generated on first use. The token itself is
/// never printed, since a server's output often goes to a log that others can read.
fn default_token_file() -> store_core::Result<PathBuf> {
    let folder = state_folder()?;
    let file = folder.join("serve-token");
    if !file.exists() {
        files::create_private_folder(&folder)?;
        files::create_private_file(&file, format!("{}\n", random_token()?).as_bytes())?;
    }
    Ok(file)
}

fn addresses(text: &str) -> Result<Vec<SocketAddr>> {
    let port = text.strip_prefix(':').unwrap_or(text).parse::<u16>();
    let found =
        port.map_or_else(|_| text.to_socket_addrs(), |port| ("127.0.0.1", port).to_socket_addrs());
    let wrong =
        |cause| Error::input(format!("cannot listen on '{text}': {cause}")).hint("write HOST:PORT");
    Ok(found.map_err(wrong)?.collect())
}
