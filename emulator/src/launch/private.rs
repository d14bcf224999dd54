//! A command with a private software device, which this process serves for as long as the command runs.

use std::ffi::OsString;
use std::io;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::secret_folder::SecretFolder;
use super::{NotRun, prepare, show_device};
use crate::machine::{Machine, Settings};
use crate::report::LogEntry;
use crate::server::Server;
use crate::server::socket::Socket;

/// Both ends of every connection are here, so their last messages take no time unless a fault loses them.
const CLOSING_TIME: Duration = Duration::from_millis(100);

/// The signals that a parent passes on, and the one that says that its child has ended.
pub struct Signals(SignalDelivery<UnixStream, WithRawSiginfo>);

impl Signals {
    /// They are caught from now on.
    pub fn catch() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        let signals = [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
        SignalDelivery::with_pipe(reader, writer, WithRawSiginfo, signals).map(Self)
    }
}

/// A command that has been started. Its first call waits until it is served.
pub struct Private {
    child: Child,
    machine: Machine,
    socket: Socket,
    folder: SecretFolder,
}

/// The device of a command. It goes when this is dropped.
pub struct Device {
    server: Server,
    child: Child,
    _folder: SecretFolder,
}

impl Private {
    /// `adjust` may change the command before it starts.
    pub fn start(
        command_line: &[OsString],
        settings: Settings,
        adjust: impl FnOnce(&mut Command),
    ) -> anyhow::Result<Self> {
        let folder = SecretFolder::new()
            .context("cannot make a folder for the device: set TMPDIR to one of yours")?;
        let mut command = prepare(command_line, &folder.socket())?;
        let machine = Machine::open(settings, folder.path())?;
        let socket = folder.listen()?;
        show_device(&mut command, machine.soft_port.as_ref().map(|port| port.sysfs.path()));
        adjust(&mut command);
        let child = command.spawn().map_err(|error| NotRun::of(&command, &error))?;
        Ok(Self { child, machine, socket, folder })
    }

    fn into_device(self, signals: &Signals) -> io::Result<Device> {
        let server =
            Server::new(self.machine, self.socket, signals.0.get_read().try_clone()?.into())?;
        Ok(Device { server, child: self.child, _folder: self.folder })
    }

    /// Serves the command until it ends, and passes signals on to it.
    pub fn serve(self, mut log: impl FnMut(LogEntry)) -> io::Result<ExitStatus> {
        // The command has already inherited what we ignore, as under `nohup`.
        let mut signals = Signals::catch()?;
        let mut device = self.into_device(&signals)?;
        let status = loop {
            if let Some(status) = device.child.try_wait()? {
                break status;
            }
            device.serve_until_signal(None, &mut log)?;
            // A terminal sends its signals to the command too.
            for signal in signals
                .0
                .pending()
                .filter(|it| it.si_signo != SIGCHLD && it.si_code != libc::SI_KERNEL)
            {
                Signal::from_named_raw(signal.si_signo)
                    .map(|signal| kill_process(Pid::from_child(&device.child), signal));
            }
        };
        device.server.wind_down(CLOSING_TIME)?;
        device.server.take_log().into_iter().for_each(log);
        Ok(status)
    }

    /// Serves the command until it ends or `end` comes. Any signal to us is an error.
    pub(crate) fn serve_until(
        self,
        end: Instant,
        signals: &mut Signals,
        mut log: impl FnMut(LogEntry),
    ) -> anyhow::Result<(Option<ExitStatus>, Device)> {
        let mut device = self.into_device(signals)?;
        loop {
            if signals.0.pending().filter(|it| it.si_signo != SIGCHLD).count() > 0 {
                bail!("interrupted");
            }
            let status = device.child.try_wait()?;
            if status.is_some() || end <= Instant::now() {
                return Ok((status, device));
            }
            device.serve_until_signal(Some(end), &mut log)?;
        }
    }
}

impl Device {
    fn serve_until_signal(
        &mut self,
        end: Option<Instant>,
        log: &mut impl FnMut(LogEntry),
    ) -> io::Result<()> {
        loop {
            let goes_on = self.server.turn_until(end)?;
            self.server.take_log().into_iter().for_each(&mut *log);
            if !goes_on || end.is_some_and(|end| end <= Instant::now()) {
                return Ok(());
            }
        }
    }
}
