//! Putting the shim in a file that no other user can replace. The file outlives `cepctl run`, since
//! the program's children load it too.

use std::env;
use std::fs::{self, DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::StatVfsMountFlags;

const WRITABLE_BY_OTHERS: u32 = 0o022;
const STICKY: u32 = 0o1000;
const SEARCHABLE_BY_ALL: u32 = 0o011;

pub(super) fn install(shim: &[u8]) -> anyhow::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or(env::home_dir().map(|home| home.join(".cache")));
    let shared_name = format!("rdma-cep-{user}");
    let folders = [
        cache.map(|cache| cache.join("rdma-cep")),
        (user == 0).then(|| "/var/cache/rdma-cep".into()),
        Some(env::temp_dir().join(&shared_name)),
        Some(Path::new("/tmp").join(&shared_name)),
    ];
    (folders
        .into_iter()
        .flatten()
        .find_map(|folder| install_in(&make_safe(&folder, user)?, user, shim)))
    .context(
        "found no folder for the shim: set XDG_CACHE_HOME to one that allows programs, \
         and that no other user can change",
    )
}

/// Makes `folder`, and gives its path without links, if only root and `user` can change any part of that.
fn make_safe(folder: &Path, user: u32) -> Option<PathBuf> {
    if !folder.exists() {
        let made = make_safe(folder.parent()?, user)?.join(folder.file_name()?);
        if DirBuilder::new().mode(0o700).create(&made).is_ok() {
            fs::set_permissions(&made, Permissions::from_mode(0o755)).ok()?;
        }
    }
    // In a user namespace, the real root has another number.
    let trusted = [user, 0, fs::metadata("/").ok()?.uid()];
    let is_safe = |part: &Path| {
        fs::symlink_metadata(part).is_ok_and(|it| {
            let is_closed = it.mode() & WRITABLE_BY_OTHERS == 0 || it.mode() & STICKY != 0;
            // A launcher may drop root before it starts the program, which must still find the shim.
            let is_reachable = user != 0 || it.mode() & SEARCHABLE_BY_ALL == SEARCHABLE_BY_ALL;
            it.is_dir() && trusted.contains(&it.uid()) && is_closed && is_reachable
        })
    };
    folder.canonicalize().ok().filter(|path| path.ancestors().all(is_safe))
}

fn install_in(folder: &Path, user: u32, shim: &[u8]) -> Option<PathBuf> {
    let is_ours = |path: &Path| {
        fs::symlink_metadata(path)
            .is_ok_and(|it| it.uid() == user && it.mode() & WRITABLE_BY_OTHERS == 0)
    };
    let allows_programs =
        !rustix::fs::statvfs(folder).ok()?.f_flag.contains(StatVfsMountFlags::NOEXEC);
    // `LD_PRELOAD` has no way to quote these.
    let is_plain = !folder.to_str()?.contains([' ', ':', '$']);
    (is_ours(folder) && allows_programs && is_plain).then_some(())?;

    let path = folder.join(format!("shim-{:08x}.so", crc32fast::hash(shim)));
    if !is_ours(&path) || fs::read(&path).ok().as_deref() != Some(shim) {
        let mut file = tempfile::NamedTempFile::new_in(folder).ok()?;
        file.write_all(shim).ok()?;
        file.as_file().set_permissions(Permissions::from_mode(0o644)).ok()?;
        file.persist(&path).ok()?;
    }
    Some(path)
}
