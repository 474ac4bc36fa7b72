//! Runs a command on a pseudo-terminal, so that a test can type keys and wait for output as a user
//! does.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use super::eventually;

/// A command that runs on a pseudo-terminal. Dropping it kills the command.
pub(crate) struct Terminal {
    child: Child,
    /// The master side of the pseudo-terminal. Bytes written to it arrive as key presses.
    keyboard: File,
    /// The output that [`Self::expect`] has not consumed yet.
    screen: Arc<Mutex<String>>,
}

impl Terminal {
    /// Starts `command` on a new terminal of 24 rows and 120 columns.
    pub(crate) fn run(mut command: Command) -> Self {
        let keyboard = File::options().read(true).write(true).open("/dev/ptmx").unwrap();
        let size = libc::winsize { ws_row: 24, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: The ioctls read no memory but `size`, and TIOCGPTPEER returns a new descriptor
        // that nothing else owns. Between fork and exec, the child makes only plain system calls.
        // They make this terminal its controlling terminal, so that Ctrl-C sends it a signal.
        let child = unsafe {
            assert_eq!(libc::unlockpt(keyboard.as_raw_fd()), 0);
            libc::ioctl(keyboard.as_raw_fd(), libc::TIOCSWINSZ, &size);
            let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
            let slave = libc::ioctl(keyboard.as_raw_fd(), libc::TIOCGPTPEER, flags);
            assert!(slave >= 0, "{}", std::io::Error::last_os_error());
            let slave = File::from_raw_fd(slave);
            let clone_slave = || slave.try_clone().unwrap();
            command
                .env("TERM", "xterm")
                .stdin(clone_slave())
                .stdout(clone_slave())
                .stderr(clone_slave());
            command.pre_exec(|| {
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY, 0);
                Ok(())
            });
            command.spawn().unwrap()
        };
        let screen = Arc::new(Mutex::new(String::new()));
        let mut output = keyboard.try_clone().unwrap();
        let shared_screen = screen.clone();
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut bytes) {
                *shared_screen.lock().unwrap() += &String::from_utf8_lossy(&bytes[..length]);
            }
        });
        Self { child, keyboard, screen }
    }

    /// Types `keys`.
    pub(crate) fn send(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits until `text` appears. Consumes and returns the output up to the end of `text`.
    #[track_caller]
    pub(crate) fn expect(&self, text: &str) -> String {
        eventually(&format!("{text:?} is shown"), || self.screen.lock().unwrap().contains(text));
        let mut screen = self.screen.lock().unwrap();
        let end = screen.find(text).unwrap() + text.len();
        screen.drain(..end).collect()
    }

    /// Waits for the command to exit. Returns its exit code, or `None` if a signal killed it.
    pub(crate) fn status(mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        eprintln!("the screen ends with {:?}", self.screen.lock().unwrap());
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
