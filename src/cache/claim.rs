//! Keeps threads and processes from compiling one kernel at the same time.

use std::{
    fs::{self, File, TryLockError},
    path::PathBuf,
    sync::Mutex,
};

use blake3::Hash;
use foldhash::HashSet;

use crate::threads::lock;

/// Those of this process.
#[derive(Debug, Default)]
pub struct Claims(Mutex<HashSet<Hash>>);

/// It only saves work, so nothing is wrong if two are held at once.
pub struct Claim<'a> {
    claims: &'a Claims,
    key: Hash,
    locked: Option<(File, PathBuf)>,
}

impl Claims {
    /// `None` if another has it. Other processes see it as a lock on `path`, where that can be had.
    pub fn take(&self, key: Hash, path: Option<PathBuf>) -> Option<Claim<'_>> {
        if !lock(&self.0).insert(key) {
            return None;
        }
        let mut claim = Claim { claims: self, key, locked: None };
        if let Some((file, path)) = path.and_then(|path| Some((File::create(&path).ok()?, path))) {
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                return None;
            }
            claim.locked = Some((file, path));
        }
        Some(claim)
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if let Some((file, path)) = &self.locked {
            // Closing would not do, as a forked child has the file open too.
            let _ = (fs::remove_file(path), file.unlock());
        }
        lock(&self.claims.0).remove(&self.key);
    }
}
