//! Starts the command of `store run`, either in a sandbox or in a *guest* (a virtual machine).

use std::fs::File;
use std::os::fd::OwnedFd;
use std::process::ExitStatus;

use store_builder::sandbox_error;
use store_eval_host::ErrorList;
use store_sandbox::Sandbox;

use crate::environment::RunEnvironment;
use crate::guest::{GuestCommand, GuestRunner, GuestStreams};

/// A command that is ready to start.
pub(crate) enum Launcher<'a> {
    Sandbox(Sandbox),
    Guest { command: GuestCommand, runner: &'a GuestRunner, environment: &'a RunEnvironment },
}

impl Launcher<'_> {
    /// Runs the command to its end, with this process's standard input, output and error.
    pub(crate) fn run_attached(self) -> Result<ExitStatus, ErrorList> {
        match self {
            Self::Sandbox(sandbox) => Ok(sandbox.run_attached().map_err(sandbox_error)?),
            Self::Guest { command, runner, environment } => {
                runner.run(command, GuestStreams::of_this_process()?, || {
                    environment.realise_guest().map(drop)
                })
            }
        }
    }

    /// Runs the command to its end, and closes the given streams. Without `stdin`, its input is empty. Without
    /// `stderr`, its errors go to `stdout`.
    pub(crate) fn run_with(
        self,
        stdin: Option<File>,
        stdout: OwnedFd,
        stderr: Option<OwnedFd>,
    ) -> Result<ExitStatus, ErrorList> {
        match self {
            Self::Sandbox(mut sandbox) => {
                if let Some(stdin) = stdin {
                    sandbox.descriptor(0, stdin);
                }
                match stderr {
                    Some(stderr) => sandbox.descriptor(1, stdout).descriptor(2, stderr),
                    None => sandbox.output(stdout).map_err(sandbox_error)?,
                };
                Ok(sandbox.spawn().map_err(sandbox_error)?.wait())
            }
            Self::Guest { command, runner, environment } => {
                let streams = GuestStreams {
                    stdin,
                    stdout: stdout.into(),
                    stderr: stderr.map(File::from),
                    is_terminal: false,
                };
                runner.run(command, streams, || environment.realise_guest().map(drop))
            }
        }
    }
}
