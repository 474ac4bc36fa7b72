//! `store serve` runs an HTTP server through which other hosts share store objects and cached
//! results, until it is interrupted. The server is in the crate `store-remote`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;

use store_builder::format_size;
use store_core::{Error, Store};
use store_remote::{AccessTokens, CacheServer, ServerSettings, default_token_file};

use crate::error::Result;
use crate::flags::amounts::{ByteSize, TimeSpan};
use crate::progress::TerminalProgress;
use crate::settings::{GlobalSettings, state_directory};
use crate::{interrupt, terminal};

#[derive(clap::Args)]
pub(crate) struct ServeArguments {
    /// The address to listen on: HOST:PORT, or PORT alone for 127.0.0.1; with the port 0, a free port is chosen
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8420")]
    listen: String,
    /// A file with one line `read TOKEN` or `write TOKEN` for each access token [default: $XDG_STATE_HOME/store/serve-token, which is generated]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Let clients read without a token; writing still needs one
    #[arg(long)]
    public_reads: bool,
    /// Refuse uploads that are not signed with a trusted key, except for content-addressed objects
    #[arg(long)]
    require_sigs: bool,
    /// Keep the server's store under this size by evicting the least recently used objects; 0 for no limit
    #[arg(long, value_name = "SIZE", default_value = "50G")]
    max_size: ByteSize,
    /// Refuse uploads that are larger than this; 0 for no limit
    #[arg(long, value_name = "SIZE", default_value = "4G")]
    max_upload: ByteSize,
    /// Close a connection that has been idle for this long, in seconds or with the unit m or h
    #[arg(long, value_name = "TIME", default_value = "30")]
    idle_timeout: TimeSpan,
    /// How to compress the NARs that the server sends
    #[arg(long, value_parser = ["zstd", "none"], default_value = "zstd")]
    compression: String,
}

pub(crate) fn run(arguments: &ServeArguments, settings: &GlobalSettings) -> Result {
    // A signal is the normal way to end this subcommand. So it waits for the signal itself, and
    // does not install the handler from `interrupt`, which would report an interruption.
    let mut signals = interrupt::termination_signals()?;
    let addresses = resolve_address(&arguments.listen)?;
    let token_file = match &arguments.token_file {
        Some(file) => file.clone(),
        None => default_token_file(&state_directory()?)?,
    };
    let tokens = AccessTokens::read(&token_file, arguments.public_reads)?;
    let server_settings = server_settings(arguments, settings, tokens)?;

    let size_limit = match arguments.max_size.0 {
        0 => "no limit".into(),
        bytes => format!("a limit of {}", format_size(bytes)),
    };
    // No token is printed, because a server's output often goes to a log that others can read.
    let banner = format!(
        "serving {} with {size_limit} on its size; press Ctrl-C to stop\n\
         clients need a token from {}\n\
         signing with {}",
        server_settings.store_directory.display(),
        token_file.display(),
        server_settings.signing_key.public(),
    );
    let server = CacheServer::start(&addresses, server_settings)?;
    terminal::eprint(&banner);
    terminal::print(format!("http://{}", server.address))?;
    signals.forever().next();
    Ok(())
}

fn server_settings(
    arguments: &ServeArguments,
    settings: &GlobalSettings,
    tokens: AccessTokens,
) -> Result<ServerSettings> {
    let store = Store::open_unpinned(&settings.server_store_directory()?)?;
    let signing_key = settings.signing_key(&store)?;
    let required_keys =
        if arguments.require_sigs { Some(settings.trusted_keys(&store)?) } else { None };
    let idle_timeout = arguments.idle_timeout.0;
    if !(0.1..=86_400.0).contains(&idle_timeout.as_secs_f64()) {
        return Err(Error::input("--idle-timeout takes a time from 0.1 seconds to a day").into());
    }
    let zero_as_unlimited = |ByteSize(bytes)| if bytes == 0 { u64::MAX } else { bytes };
    Ok(ServerSettings {
        store_directory: store.directory().to_owned(),
        tokens,
        signing_key,
        required_keys,
        max_store_size: zero_as_unlimited(arguments.max_size),
        max_upload_size: zero_as_unlimited(arguments.max_upload),
        idle_timeout,
        compress_nars: arguments.compression == "zstd",
        progress: Arc::new(TerminalProgress),
    })
}

/// Resolves `HOST:PORT`, `:PORT` or `PORT`. Without a host, the server listens on loopback.
fn resolve_address(text: &str) -> Result<Vec<SocketAddr>> {
    let addresses = match text.strip_prefix(':').unwrap_or(text).parse::<u16>() {
        Ok(port) => ("127.0.0.1", port).to_socket_addrs(),
        Err(_) => text.to_socket_addrs(),
    };
    let addresses = addresses.map_err(|cause| {
        Error::input(format!("cannot listen on '{text}': {cause}"))
            .hint("write HOST:PORT")
            .with_source(cause)
    })?;
    Ok(addresses.collect())
}
