//! Where a private device keeps its files.
//!
//! A command's children may change their user, so no permission can admit just them. Instead the
//! folder has a name that nobody can list or guess, and they inherit it in their environment.

use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tempfile::TempDir;

use super::helper::Helper;
use crate::server::socket::{Access, Socket};

/// It is removed, with all that it holds, when this is dropped or this process is killed.
pub(super) struct SecretFolder {
    outer: TempDir,
    inner: PathBuf,
    _janitor: Helper,
}

impl SecretFolder {
    pub(super) fn new() -> io::Result<Self> {
        // A socket's path has at most 107 bytes.
        let temporary = Some(std::env::temp_dir())
            .filter(|path| path.is_absolute() && path.as_os_str().len() < 64)
            .unwrap_or("/tmp".into());
        let outer = tempfile::Builder::new()
            .prefix("cepctl-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(temporary)?;
        let secret = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let inner = outer.path().join(format!("{secret:016x}"));
        fs::create_dir(&inner)?;
        for path in [&inner, outer.path()] {
            fs::set_permissions(path, Permissions::from_mode(0o711))?;
        }
        let _janitor = Helper::start(c"janitor", |mut line| {
            // A session of its own spares it a signal that kills our whole group.
            let _ = rustix::process::setsid();
            let _ = line.read(&mut [0]);
            let _ = fs::remove_dir_all(outer.path());
        })?;
        Ok(Self { outer, inner, _janitor })
    }

    pub(super) fn socket(&self) -> PathBuf {
        self.inner.join("cm.sock")
    }

    /// `/proc/net/unix` shows everyone the name that a socket was bound to, so that is another.
    pub(super) fn listen(&self) -> anyhow::Result<Socket> {
        let mut socket = Socket::listen(&self.outer.path().join("new"), &Access::like(&[]))?;
        fs::rename(&socket.path, self.socket())?;
        socket.path = self.socket();
        fs::set_permissions(&socket.path, Permissions::from_mode(0o666))?;
        Ok(socket)
    }
}
