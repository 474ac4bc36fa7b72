//! Serves one disk to QEMU with the Network Block Device (NBD) protocol, on a thread of this process.
//!
//! Only what QEMU's client needs is implemented. The protocol is described in `doc/proto.md` of the
//! project NetworkBlockDevice/nbd. Integers on the wire are big-endian. QEMU is not trusted, because a
//! guest may have taken it over.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use store_core::{Context, Result};

use super::OverlayDisk;

const GREETING: &[u8] = b"NBDMAGICIHAVEOPT";
const FLAG_FIXED_NEWSTYLE: u16 = 1;
const OPTION_REPLY_MAGIC: u64 = 0x3e889045565a9;
/// The option with which a client asks for the disk's size and ends the handshake.
const OPTION_GO: u32 = 7;
const REPLY_ACK: u32 = 1;
const REPLY_INFO: u32 = 3;
const REPLY_UNSUPPORTED: u32 = 1 << 31 | 1;
const INFO_EXPORT: u16 = 0;
/// The flags `HAS_FLAGS`, `SEND_TRIM` and `SEND_WRITE_ZEROES`. Without `SEND_FLUSH`, QEMU completes a
/// guest's flush by itself. Every write has then reached the host's page cache, which is durable enough
/// for a test.
const TRANSMISSION_FLAGS: u16 = 1 | 1 << 5 | 1 << 6;

const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;
const COMMAND_READ: u16 = 0;
const COMMAND_WRITE: u16 = 1;
const COMMAND_TRIM: u16 = 4;
const COMMAND_WRITE_ZEROES: u16 = 6;
const ERROR_IO: u32 = 5;
/// The protocol's default limit on the length of a read or a write.
const MAX_PAYLOAD: u64 = 32 << 20;

/// The server for one disk of one QEMU process. Dropping it stops its thread.
pub(crate) struct NbdServer {
    shared: Arc<NbdServerState>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// The state that a server shares with its thread.
struct NbdServerState {
    socket: UnixStream,
    size: u64,
    /// The disk reads as zeros until this is set. QEMU may be started before it is known which snapshot
    /// it will restore, and it reads the first sector at once to guess the disk's geometry.
    disk: OnceLock<Arc<OverlayDisk>>,
    first_error: OnceLock<String>,
}

impl NbdServer {
    /// Starts to serve a disk of `size` bytes on `socket`. [`Self::attach`] provides its contents.
    pub(crate) fn start(socket: UnixStream, size: u64) -> Result<Self> {
        let shared = Arc::new(NbdServerState {
            socket,
            size,
            disk: OnceLock::new(),
            first_error: OnceLock::new(),
        });
        let thread = thread::Builder::new().name("disk".into()).spawn({
            let shared = shared.clone();
            move || {
                // This ends with an error when QEMU exits or breaks the protocol.
                let _ = shared.serve();
                let _ = shared.socket.shutdown(Shutdown::Both);
            }
        });
        Ok(Self { shared, thread: Mutex::new(Some(thread.context("start a thread")?)) })
    }

    pub(crate) fn attach(&self, disk: Arc<OverlayDisk>) {
        let _ = self.shared.disk.set(disk);
    }

    /// Describes the first request that has failed on the host, for example because the host's disk is
    /// full.
    pub(crate) fn first_error(&self) -> Option<&str> {
        self.shared.first_error.get().map(String::as_str)
    }

    /// Disconnects QEMU. When this returns, no further write of that QEMU can reach the disk.
    pub(crate) fn stop(&self) {
        let _ = self.shared.socket.shutdown(Shutdown::Both);
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }
}

impl Drop for NbdServer {
    fn drop(&mut self) {
        self.stop();
    }
}

impl NbdServerState {
    fn serve(&self) -> io::Result<()> {
        let mut input = BufReader::new(&self.socket);
        self.shake_hands(&mut input)?;
        loop {
            self.answer_request(&mut input)?;
        }
    }

    /// Refuses the client's options until it sends [`OPTION_GO`].
    fn shake_hands(&self, input: &mut impl Read) -> io::Result<()> {
        self.send(&[GREETING, &FLAG_FIXED_NEWSTYLE.to_be_bytes()])?;
        let _client_flags: [u8; 4] = read_bytes(input)?;
        loop {
            let _magic: [u8; 8] = read_bytes(input)?;
            let option = u32::from_be_bytes(read_bytes(input)?);
            let length = u32::from_be_bytes(read_bytes(input)?);
            io::copy(&mut input.take(length.into()), &mut io::sink())?;
            let reply = |kind: u32, body: &[u8]| {
                let header = [option, kind, body.len() as u32].map(u32::to_be_bytes);
                self.send(&[&OPTION_REPLY_MAGIC.to_be_bytes(), header.as_flattened(), body])
            };
            if option == OPTION_GO {
                let size = self.size.to_be_bytes();
                let info =
                    [&INFO_EXPORT.to_be_bytes()[..], &size, &TRANSMISSION_FLAGS.to_be_bytes()];
                reply(REPLY_INFO, &info.concat())?;
                return reply(REPLY_ACK, &[]);
            }
            reply(REPLY_UNSUPPORTED, &[])?;
        }
    }

    /// Answers one request. Fails on an invalid request, and on the request to disconnect.
    fn answer_request(&self, input: &mut impl Read) -> io::Result<()> {
        let magic = u32::from_be_bytes(read_bytes(input)?);
        let _flags: [u8; 2] = read_bytes(input)?;
        let command = u16::from_be_bytes(read_bytes(input)?);
        let cookie: [u8; 8] = read_bytes(input)?;
        let offset = u64::from_be_bytes(read_bytes(input)?);
        let length = u64::from(u32::from_be_bytes(read_bytes(input)?));
        if magic != REQUEST_MAGIC || offset.saturating_add(length) > self.size {
            return Err(io::ErrorKind::InvalidData.into());
        }

        let mut data = Vec::new();
        let result = match (command, self.disk.get()) {
            (COMMAND_READ, disk) if length <= MAX_PAYLOAD => {
                data = vec![0; length as usize];
                disk.map_or(Ok(()), |disk| disk.read_at(&mut data, offset))
            }
            (COMMAND_WRITE, Some(disk)) if length <= MAX_PAYLOAD => {
                let mut payload = vec![0; length as usize];
                input.read_exact(&mut payload)?;
                disk.write_at(&payload, offset)
            }
            (COMMAND_TRIM | COMMAND_WRITE_ZEROES, Some(disk)) => {
                disk.write_zeros(offset..offset + length)
            }
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        if let Err(cause) = result {
            let verb = if command == COMMAND_READ { "read" } else { "write" };
            let _ = self.first_error.set(format!(
                "the host cannot {verb} its disk image, which is in the store directory: {cause}"
            ));
            return self.send(&[&REPLY_MAGIC.to_be_bytes(), &ERROR_IO.to_be_bytes(), &cookie]);
        }
        self.send(&[&REPLY_MAGIC.to_be_bytes(), &0_u32.to_be_bytes(), &cookie, &data])
    }

    fn send(&self, parts: &[&[u8]]) -> io::Result<()> {
        (&self.socket).write_all(&parts.concat())
    }
}

fn read_bytes<const LENGTH: usize>(input: &mut impl Read) -> io::Result<[u8; LENGTH]> {
    let mut bytes = [0; LENGTH];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use store_vmimage::Volume;

    use super::*;

    const SIZE: u64 = 1 << 20;

    /// Returns a server whose disk stores writes in the file `overlay`, and a client that has finished
    /// the handshake.
    fn connect(overlay: File) -> (NbdServer, UnixStream) {
        let (socket, mut client) = UnixStream::pair().unwrap();
        let server = NbdServer::start(socket, SIZE).unwrap();
        server.attach(Arc::new(OverlayDisk::new(Volume::zeros(SIZE), overlay)));
        client.write_all(b"\0\0\0\x01IHAVEOPT\0\0\0\x07\0\0\0\x06\0\0\0\0\0\0").unwrap();
        let replies: [u8; 18 + 32 + 20] = read_bytes(&mut client).unwrap();
        assert_eq!(replies[40..48], SIZE.to_be_bytes());
        (server, client)
    }

    /// Sends a request, and returns the error number in its reply.
    fn request(
        client: &mut UnixStream,
        command: u16,
        offset: u64,
        length: u32,
        payload: &[u8],
    ) -> io::Result<u32> {
        let header = [&REQUEST_MAGIC.to_be_bytes()[..], &[0; 2], &command.to_be_bytes(), &[7; 8]];
        let range = [&offset.to_be_bytes()[..], &length.to_be_bytes(), payload];
        client.write_all(&[header.concat(), range.concat()].concat())?;
        let reply: [u8; 16] = read_bytes(client)?;
        Ok(u32::from_be_bytes(reply[4..8].try_into().unwrap()))
    }

    #[test]
    fn a_request_beyond_the_end_of_the_disk_ends_the_connection_and_writes_nothing() {
        for offset in [SIZE - 3, SIZE, u64::MAX - 1] {
            let overlay = tempfile::tempfile().unwrap();
            let (_server, mut client) = connect(overlay.try_clone().unwrap());
            assert_eq!(request(&mut client, COMMAND_WRITE, 0, 4, b"data").unwrap(), 0);
            assert!(request(&mut client, COMMAND_WRITE, offset, 4, b"data").is_err());
            assert_eq!(overlay.metadata().unwrap().len(), 4096);
        }
    }

    #[test]
    fn a_full_disk_on_the_host_is_recorded() {
        let (server, mut client) = connect(File::options().write(true).open("/dev/full").unwrap());
        assert_eq!(request(&mut client, COMMAND_WRITE, 0, 4, b"data").unwrap(), ERROR_IO);
        assert!(server.first_error().unwrap().contains("No space left on device"));
    }
}
