//! `cepctl run`: becomes the program, with the shim preloaded.

use std::env;
use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use rustix::fs::StatVfsMountFlags;

use super::wire::{Role, SOCKET_VARIABLE};
use super::{program, socket};
use crate::cli::RunArgs;

static SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim.so"));

/// The program was not started. As in a shell, the exit status is 127 if it was not found, and
/// otherwise 126.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {program}: {why}")]
pub(crate) struct NotRun {
    program: String,
    why: String,
    pub(crate) status: u8,
}

/// It returns only if it fails.
pub(crate) fn run(args: &RunArgs) -> anyhow::Result<()> {
    ensure!(!SHIM.is_empty(), "this build has no shim: install cepctl for a glibc target");
    let (name, arguments) = args.command.split_first().context("name a program")?;
    let not_run = |status, why| NotRun { program: name.display().to_string(), why, status };
    let path = which::which(name).map_err(|_| {
        match Path::new(name).exists() && name.as_encoded_bytes().contains(&b'/') {
            true => not_run(126, "it is not an executable file".into()),
            false => not_run(127, "there is no such program: check its name, and PATH".into()),
        }
    })?;
    program::check(&path, SHIM).map_err(|why| not_run(126, why.into()))?;
    let server = path::absolute(&args.server.socket)?;
    socket::connect(&server, Role::Status)?;

    let mut preload = OsString::from(install_shim()?);
    if let Some(others) = env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
        // Libraries such as rsockets' stand on top of librdmacm, and so come first.
        preload = [others, preload].join(":".as_ref());
    }
    let mut command = Command::new(path);
    command.arg0(name).args(arguments).env("LD_PRELOAD", preload).env(SOCKET_VARIABLE, server);
    let error = command.exec();
    Err(not_run(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }, error.to_string())
        .into())
}

/// Gives the path of a file that holds the shim. It must outlive us, for the program's children.
fn install_shim() -> anyhow::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or(env::home_dir().map(|home| home.join(".cache")));
    // Under `sudo` the home can be another user's, who must not choose what root loads.
    let is_ours = |path: &Path| fs::metadata(path).is_ok_and(|it| it.uid() == user);
    let cache = cache.filter(|cache| cache.ancestors().find(|it| it.exists()).is_some_and(is_ours));
    let folders = [
        cache.map(|it| it.join("rdma-cep")),
        Some(env::temp_dir().join(format!("rdma-cep-{user}"))),
    ];
    (folders.into_iter().flatten().find_map(|folder| install_in(&folder, user))).context(
        "found no folder for the shim: set XDG_CACHE_HOME to one of yours that allows programs",
    )
}

fn install_in(folder: &Path, user: u32) -> Option<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o755).create(folder).ok()?;
    let status = fs::symlink_metadata(folder).ok()?;
    let is_private = status.is_dir() && status.uid() == user && status.mode() & 0o022 == 0;
    let allows_programs =
        !rustix::fs::statvfs(folder).ok()?.f_flag.contains(StatVfsMountFlags::NOEXEC);
    // `LD_PRELOAD` has no way to quote these.
    let is_plain = folder.is_absolute() && !folder.to_str()?.contains([' ', ':', '$']);
    (is_private && allows_programs && is_plain).then_some(())?;

    let path = folder.join(format!("shim-{:08x}.so", crc32fast::hash(SHIM)));
    if fs::read(&path).ok().as_deref() != Some(SHIM) {
        let readable = std::os::unix::fs::PermissionsExt::from_mode(0o644);
        let mut file = tempfile::Builder::new().permissions(readable).tempfile_in(folder).ok()?;
        file.write_all(SHIM).ok()?;
        file.persist(&path).ok()?;
    }
    Some(path)
}
