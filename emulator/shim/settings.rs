//! What the environment says. It is read once, at load, so a program may clear it afterwards.

use std::env;
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;

use crate::abi::protocol::{DEFAULT_SOCKET, SOCKET_VARIABLE, SOFT_VARIABLE};

pub(crate) struct Settings {
    pub(crate) socket: Vec<u8>,
    /// The folder that stands for the root of this host, if that has software devices.
    pub(crate) root: Option<Vec<u8>>,
    pub(crate) host: u8,
    pub(crate) is_under_valgrind: bool,
    /// Whether the heaps of glibc's arenas have their usual size.
    pub(crate) has_usual_heaps: bool,
}

pub(crate) fn get() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    SETTINGS.get_or_init(|| {
        let text = |name| env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
        Settings {
            socket: env::var_os(SOCKET_VARIABLE).unwrap_or(DEFAULT_SOCKET.into()).into_vec(),
            root: env::var_os(SOFT_VARIABLE).map(OsStringExt::into_vec),
            host: text(SOFT_VARIABLE)
                .rsplit('-')
                .next()
                .and_then(|number| number.parse().ok())
                .unwrap_or(1),
            is_under_valgrind: text("LD_PRELOAD").contains("vgpreload"),
            has_usual_heaps: !text("GLIBC_TUNABLES").contains("hugetlb"),
        }
    })
}
