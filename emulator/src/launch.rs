//! Starting a program with the shim preloaded.
//!
//! | File | Job |
//! |---|---|
//! | `install`, `program` | Putting the shim in a file, and whether a program can load it |
//! | `helper` | Forking a process that waits beside us |
//! | `signals` | Passing each signal on once |
//! | `secret_folder`, [`private`] | A command with a device of its own |

mod helper;
mod install;
pub mod private;
mod program;
mod secret_folder;
mod signals;

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::{self, Path};
use std::process::Command;

use anyhow::{Context, ensure};

pub use self::signals::Signals;
use crate::abi::protocol::{SOCKET_VARIABLE, SOFT_VARIABLE};
use crate::server::control::Control;

static SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim.so"));

/// The program was not started.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {program}: {why}")]
pub struct NotRun {
    program: String,
    why: String,
    /// As in a shell, this is 127 if the program was not found, and otherwise 126.
    pub status: u8,
}

impl NotRun {
    fn of(command: &Command, error: &io::Error) -> Self {
        let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
        Self {
            program: command.get_program().display().to_string(),
            why: error.to_string(),
            status,
        }
    }
}

/// Becomes the program, on a host of the server at `socket`. It returns only if it fails.
pub fn exec(command_line: &[OsString], socket: &Path, host: u8) -> anyhow::Result<()> {
    let mut command = prepare(command_line, socket)?;
    match Control::connect(socket)?.root_of(host)? {
        Some(root) => command.env(SOFT_VARIABLE, root),
        None => command.env_remove(SOFT_VARIABLE),
    };
    let error = command.exec();
    Err(NotRun::of(&command, &error).into())
}

fn prepare(command_line: &[OsString], socket: &Path) -> anyhow::Result<Command> {
    ensure!(!SHIM.is_empty(), "this build has no shim: install cepctl for a glibc target");
    let (name, arguments) = command_line.split_first().context("name a program")?;
    let not_run = |status, why| NotRun { program: name.display().to_string(), why, status };
    let path = which::which(name).map_err(|_| {
        match Path::new(name).exists() && name.as_encoded_bytes().contains(&b'/') {
            true => not_run(126, "it is not an executable file".into()),
            false => not_run(127, "there is no such program: check its name, and PATH".into()),
        }
    })?;
    program::check(&path, SHIM).map_err(|why| not_run(126, why.into()))?;

    // Libraries such as rsockets' stand on top of librdmacm, and so come first.
    let preload = with_last("LD_PRELOAD", install::install(SHIM)?.as_ref());
    let mut command = Command::new(path);
    command
        .arg0(name)
        .args(arguments)
        .env("LD_PRELOAD", preload)
        // gcc's AddressSanitizer otherwise refuses to start behind a preloaded library.
        .env("ASAN_OPTIONS", with_last("ASAN_OPTIONS", "verify_asan_link_order=0".as_ref()))
        .env(SOCKET_VARIABLE, path::absolute(socket)?);
    Ok(command)
}

/// The value of a variable that is a list, with `item` at its end and nowhere else.
fn with_last(variable: &str, item: &OsStr) -> OsString {
    let old = env::var_os(variable).unwrap_or_default();
    let others = env::split_paths(&old)
        .map(OsString::from)
        .filter(|other| !other.is_empty() && other != item);
    others.chain([item.into()]).collect::<Vec<_>>().join(":".as_ref())
}
