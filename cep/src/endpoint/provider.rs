//! The choice of what an endpoint runs on.

use std::boxed::Box;
use std::os::fd::{AsFd, OwnedFd};
use std::{fmt, io};

use umad_io::Transport;

use super::backend::Backend;
use super::backend::mad::MadBackend;
use super::backend::socket::{SocketBackend, SocketCm};
use crate::Config;
use crate::driver::engine::Engine;

/// What an [`Endpoint`](crate::Endpoint) runs on: any [`Transport`], or a [`SocketCm`].
pub struct Provider(Box<dyn FnOnce(Config) -> io::Result<Started> + Send>);

pub(super) struct Started {
    pub(super) backend: Box<dyn Backend>,
    /// The socket CM has none: its sockets never block, so the backend keeps them.
    pub(super) transport: Option<Box<dyn Transport>>,
    /// Readable when there is input. It is a copy, so that sleeping on it needs no lock.
    pub(super) input: OwnedFd,
}

impl Provider {
    pub(super) fn start(self, config: Config) -> io::Result<Started> {
        self.0(config)
    }
}

impl<T: Transport + 'static> From<T> for Provider {
    fn from(mut transport: T) -> Self {
        Self(Box::new(move |config| {
            let backend = Box::new(MadBackend::new(Engine::for_transport(&mut transport, config)?));
            let input = transport.as_fd().try_clone_to_owned()?;
            Ok(Started { backend, transport: Some(Box::new(transport)), input })
        }))
    }
}

impl From<SocketCm> for Provider {
    fn from(settings: SocketCm) -> Self {
        Self(Box::new(move |config| {
            let backend = Box::new(SocketBackend::new(settings, config)?);
            let input = backend.as_fd().try_clone_to_owned()?;
            Ok(Started { backend, transport: None, input })
        }))
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Provider").finish_non_exhaustive()
    }
}
