//! Starting a program with the shim preloaded.

mod install;
pub mod private;
mod program;
mod secret_folder;

use std::env;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::{self, Path};
use std::process::Command;

use anyhow::{Context, ensure};

use crate::protocol::{SOCKET_VARIABLE, SOFT_VARIABLE};
use crate::report;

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

/// Becomes the program, served by the server at `socket`. It returns only if it fails.
pub fn exec(command_line: &[OsString], socket: &Path) -> anyhow::Result<()> {
    let mut command = prepare(command_line, socket)?;
    show_device(&mut command, report::sysfs_of(socket)?.as_deref());
    let error = command.exec();
    Err(NotRun::of(&command, &error).into())
}

/// Makes the software device the only one that libibverbs finds, if there is one.
fn show_device(command: &mut Command, sysfs: Option<&Path>) {
    match sysfs {
        Some(sysfs) => _ = command.env(SOFT_VARIABLE, "1").env("SYSFS_PATH", sysfs),
        None if env::var_os(SOFT_VARIABLE).is_some() => {
            _ = command.env_remove(SOFT_VARIABLE).env_remove("SYSFS_PATH")
        }
        None => {}
    }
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

    let mut preload = OsString::from(install::install(SHIM)?);
    if let Some(others) = env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
        // Libraries such as rsockets' stand on top of librdmacm, and so come first.
        preload = [others, preload].join(":".as_ref());
    }
    let mut command = Command::new(path);
    command
        .arg0(name)
        .args(arguments)
        .env("LD_PRELOAD", preload)
        .env(SOCKET_VARIABLE, path::absolute(socket)?);
    Ok(command)
}
