//! A command on a terminal, as a person has it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use super::eventually;

pub(crate) struct Terminal {
    child: Child,
    keyboard: File,
    /// What has been shown since the last thing that was expected.
    screen: Arc<Mutex<String>>,
}

impl Terminal {
    pub(crate) fn run(mut command: Command) -> Self {
        let keyboard = File::options().read(true).write(true).open("/dev/ptmx").unwrap();
        let size = libc::winsize { ws_row: 24, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: only `size` is read, and TIOCGPTPEER returns a descriptor that nothing owns. What
        // the child does are plain system calls, with which Ctrl-C becomes a signal.
        let child = unsafe {
            assert_eq!(libc::unlockpt(keyboard.as_raw_fd()), 0);
            libc::ioctl(keyboard.as_raw_fd(), libc::TIOCSWINSZ, &size);
            let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
            let theirs = libc::ioctl(keyboard.as_raw_fd(), libc::TIOCGPTPEER, flags);
            assert!(theirs >= 0, "{}", std::io::Error::last_os_error());
            let theirs = File::from_raw_fd(theirs);
            let end = || theirs.try_clone().unwrap();
            command.env("TERM", "xterm").stdin(end()).stdout(end()).stderr(end());
            command.pre_exec(|| {
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY, 0);
                Ok(())
            });
            command.spawn().unwrap()
        };
        let screen = Arc::new(Mutex::new(String::new()));
        let (mut output, shown) = (keyboard.try_clone().unwrap(), screen.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut bytes) {
                *shown.lock().unwrap() += &String::from_utf8_lossy(&bytes[..length]);
            }
        });
        Self { child, keyboard, screen }
    }

    pub(crate) fn send(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Returns what was shown up to its end.
    #[track_caller]
    pub(crate) fn expect(&self, text: &str) -> String {
        eventually(&format!("{text:?} is shown"), || self.screen.lock().unwrap().contains(text));
        let mut screen = self.screen.lock().unwrap();
        let end = screen.find(text).unwrap() + text.len();
        screen.drain(..end).collect()
    }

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
