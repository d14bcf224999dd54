//! Writing a file without losing the one that it replaces.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

/// A new file that is written beside its path, and takes that path only at [`keep`](Self::keep).
/// If it is dropped first, it is removed, and any older file is untouched.
///
/// A pipe or a device holds nothing to lose, and is written directly.
#[derive(Debug)]
#[must_use = "the file is removed unless it is kept"]
pub struct OutputFile(Option<(TempPath, PathBuf)>);

fn cannot_write(path: &Path, error: &io::Error) -> io::Error {
    // The error's own text would name the temporary file.
    let why = match error.kind() {
        ErrorKind::NotFound => "its folder does not exist".into(),
        kind => kind.to_string(),
    };
    io::Error::new(error.kind(), format!("cannot create {}: {why}", path.display()))
}

impl OutputFile {
    /// Begins a file for `path`, and gives its writer too. A symbolic link is followed.
    pub fn create(path: &Path) -> io::Result<(Self, BufWriter<File>)> {
        let (output, file) = Self::beside(path).map_err(|error| cannot_write(path, &error))?;
        Ok((output, BufWriter::new(file)))
    }

    fn beside(path: &Path) -> io::Result<(Self, File)> {
        // Opening the old file shows that we may write to it, and changes nothing in it.
        let old = match File::options().write(true).open(path) {
            Ok(file) if !file.metadata()?.is_file() => return Ok((Self(None), file)),
            Ok(file) => Some(file.metadata()?),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        let mut target = std::path::absolute(path)?;
        // This also follows a link to a file that does not exist yet. A loop has failed to open.
        while let Ok(next) = fs::read_link(&target) {
            target = target.with_file_name("").join(next);
        }
        let folder = target.parent().ok_or(ErrorKind::IsADirectory)?;
        let mut builder = tempfile::Builder::new();
        builder
            .prefix(".rdma-cep-")
            .permissions(Permissions::from_mode(old.as_ref().map_or(0o666, |_| 0o600)));
        let (file, temporary) = builder.tempfile_in(folder)?.into_parts();
        if let Some(old) = old {
            // Only root can give a file away, so for others a failure here is usual.
            let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
            file.set_permissions(old.permissions())?;
        }
        Ok((Self(Some((temporary, target))), file))
    }

    /// Puts the file in place. Flush the writer first, unless it is a recording that goes on.
    pub fn keep(self) -> io::Result<()> {
        let Some((temporary, target)) = self.0 else { return Ok(()) };
        temporary.persist(&target).map_err(|failure| cannot_write(&target, &failure.error))
    }
}
