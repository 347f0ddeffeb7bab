//! Shared libraries on disk, which every test process shares.

use std::{
    cmp::Reverse,
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

/// Several times what one run of all tests compiles.
const LIMIT_BYTES: u64 = 256 << 20;

pub struct Cache(PathBuf);

impl Cache {
    /// Under `SDPA_TUNE_CACHE`, or `target/tmp/`, or the user's cache where there is no checkout.
    pub fn open() -> Result<Self, String> {
        let variable = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let target = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../target/tmp");
        let root = variable("SDPA_TUNE_CACHE")
            .or_else(|| target.is_dir().then(|| target.join("cache")))
            .or_else(|| Some(variable("HOME")?.join(".cache/sdpa-tune")))
            .ok_or("the simulator has no folder for its kernels; set SDPA_TUNE_CACHE")?;
        let cache = Self(root.join("simulator"));
        let opened = fs::create_dir_all(&cache.0).and_then(|()| cache.shrink_to(LIMIT_BYTES));
        opened.map_err(|cause| format!("cannot use {}: {cause}; set SDPA_TUNE_CACHE", cache.0.display()))?;
        Ok(cache)
    }

    /// The library `name`. If there is none, `build` makes it in an empty folder and returns its path.
    pub fn library(
        &self,
        name: &str,
        build: impl FnOnce(&Path) -> Result<PathBuf, String>,
    ) -> Result<PathBuf, String> {
        let (library, lock_path) = (self.0.join(format!("{name}.so")), self.0.join(format!("{name}.lock")));
        let mark_used = || File::open(&library).and_then(|file| file.set_modified(SystemTime::now()));
        if mark_used().is_ok() {
            return Ok(library);
        }
        let cannot_store = |cause| format!("cannot store {}: {cause}", library.display());
        // Only so that two processes do not do the same work: the rename keeps a library whole.
        let lock = File::create(&lock_path).map_err(cannot_store)?;
        lock.lock().map_err(cannot_store)?;
        if !library.exists() {
            let scratch = tempfile::tempdir_in(&self.0).map_err(cannot_store)?;
            fs::rename(build(scratch.path())?, &library).map_err(cannot_store)?;
        }
        let _ = fs::remove_file(lock_path);
        Ok(library)
    }

    /// Removes what was used longest ago. Another process may be doing the same.
    fn shrink_to(&self, bytes: u64) -> io::Result<()> {
        let describe = |entry: fs::DirEntry| {
            let found = entry.metadata().ok()?;
            Some((Reverse(found.modified().ok()?), found.len(), entry.path()))
        };
        let mut entries: Vec<_> = fs::read_dir(&self.0)?.flatten().filter_map(describe).collect();
        entries.sort();
        let mut total = 0;
        for (_, size, path) in entries {
            total += size;
            if total > bytes {
                let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_used_longest_ago_goes_first() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache(folder.path().to_owned());
        let build = |scratch: &Path| {
            let mut file = File::create(scratch.join("built")).unwrap();
            io::Write::write_all(&mut file, &[0; 100]).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
            Ok(scratch.join("built"))
        };
        let libraries = ["a", "b", "c"].map(|name| cache.library(name, build).unwrap());
        cache.library("b", |_| Err("built again".to_owned())).unwrap();
        cache.shrink_to(150).unwrap();
        assert_eq!(libraries.map(|it| it.exists()), [false, true, false]);
    }
}
