//! A lock file that replicas and `huggingface_hub` all respect.

use std::fs::{File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

/// Waits for the lock, which lasts as long as the result.
pub fn acquire(path: &Path) -> io::Result<File> {
    loop {
        // Another user's lock file may be read-only to this one, which is enough to lock it.
        let writable = File::options().create(true).append(true).open(path);
        let file = writable.or_else(|error| File::open(path).map_err(|_| error))?;
        let _ = file.set_permissions(Permissions::from_mode(0o664));
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                tracing::info!(lock = %path.display(), "waiting for another process");
                file.lock()?;
            }
            // Some network file systems have no locks.
            Err(TryLockError::Error(error)) if error.kind() == ErrorKind::Unsupported => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        // `huggingface_hub` may delete the file as it unlocks, and then a new file must be locked.
        let locked = file.metadata()?.ino();
        if path.metadata().is_ok_and(|named| named.ino() == locked) {
            return Ok(file);
        }
    }
}
