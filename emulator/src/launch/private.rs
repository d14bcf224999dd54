//! A command with private software devices, which this process serves for as long as the command runs.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::process::{Resource, getrlimit, setrlimit};

use super::secret_folder::SecretFolder;
use super::signals::Signals;
use super::{NotRun, prepare};
use crate::abi::protocol::SOFT_VARIABLE;
use crate::log::LogEntry;
use crate::server::Server;
use crate::world::{Settings, World};

/// Both ends of every connection are here, so their last messages take no time unless a fault loses them.
const CLOSING_TIME: Duration = Duration::from_millis(100);

/// A command that has been started, and its devices. These go when this is dropped.
pub struct Private {
    server: Server,
    child: Child,
    _folder: SecretFolder,
}

impl Private {
    /// `adjust` may change the command before it starts. Its first call waits until it is served.
    pub fn start(
        command_line: &[OsString],
        settings: Settings,
        signals: &Signals,
        adjust: impl FnOnce(&mut Command),
    ) -> anyhow::Result<Self> {
        let folder = SecretFolder::new()
            .context("cannot make a folder for the device: set TMPDIR to one of yours")?;
        let mut command = prepare(command_line, &folder.socket())?;
        let open_files = getrlimit(Resource::Nofile);
        let mut server = Server::new(World::open(settings)?, folder.listen()?)?;
        server.stop_on(signals)?;
        command.envs(server.root_of(1)?.map(|root| (SOFT_VARIABLE, root)));
        // SAFETY: the closure makes only a system call. The server has raised this limit for itself.
        #[allow(unsafe_code, reason = "it runs between `fork` and `exec`")]
        unsafe {
            command.pre_exec(move || Ok(setrlimit(Resource::Nofile, open_files)?))
        };
        signals.prepare(&mut command)?;
        adjust(&mut command);
        let child = command.spawn().map_err(|error| NotRun::of(&command, &error))?;
        Ok(Self { server, child, _folder: folder })
    }

    /// What is served.
    pub fn world(&self) -> &World {
        &self.server.world
    }

    /// Serves the command until it ends, and passes signals on to it.
    pub fn serve(
        &mut self,
        signals: &Signals,
        mut log: impl FnMut(LogEntry),
    ) -> io::Result<ExitStatus> {
        let status = loop {
            signals.pass_on(&self.child);
            if let Some(status) = self.child.try_wait()? {
                break status;
            }
            self.serve_until_signal(&mut log)?;
        };
        self.server.wind_down(CLOSING_TIME)?;
        self.server.world.take_log().into_iter().for_each(log);
        Ok(status)
    }

    /// The ID of the command's own process.
    pub(crate) fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    /// Takes one turn of the server, which waits until `end` at most. Gives its log, and whether a
    /// signal has come. The caller waits for the command itself.
    pub(crate) fn serve_once(&mut self, end: Instant) -> io::Result<(Vec<LogEntry>, bool)> {
        let goes_on = self.server.turn(Some(end))?;
        Ok((self.server.world.take_log(), !goes_on))
    }

    fn serve_until_signal(&mut self, log: &mut impl FnMut(LogEntry)) -> io::Result<()> {
        loop {
            let goes_on = self.server.turn(None)?;
            self.server.world.take_log().into_iter().for_each(&mut *log);
            if !goes_on {
                return Ok(());
            }
        }
    }
}
