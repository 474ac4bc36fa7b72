//! The virtio-serial port that leads to the host.

use std::fs::{self, File};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use store_agent::Event;

use crate::{Context, Result};

pub(crate) struct Link(Mutex<File>);

impl Link {
    /// Also returns the port, for reading.
    pub(crate) fn open() -> Result<(Self, File)> {
        // The driver creates the device once QEMU has told it of the port.
        let port = loop {
            let mut devices = fs::read_dir("/dev").to("read /dev")?.flatten();
            let port = devices.find(|d| d.file_name().as_encoded_bytes().starts_with(b"vport"));
            match port.map(|port| File::options().read(true).write(true).open(port.path())) {
                Some(Ok(port)) => break port,
                _ => thread::sleep(Duration::from_millis(2)),
            }
        };
        Ok((Self(Mutex::new(port.try_clone().to("open the port")?)), port))
    }

    pub(crate) fn send(&self, event: &Event) {
        // If the host has gone, the reading end finds out.
        let _ = store_agent::send(&mut *self.0.lock().unwrap(), event);
    }
}
