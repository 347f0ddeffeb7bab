//! Cubins on disk, named by a hash of the kernel's id and the compiler's fingerprint.
//!
//! An entry is a checksum, the length of the compiler's log, the log and the cubin.

pub mod background;
mod claim;
mod exit;

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, OnceLock},
    thread,
    time::{Duration, Instant, SystemTime},
};

use blake3::Hash;
use claim::{Claim, Claims};
use foldhash::HashMap;

use crate::{
    arch::Arch,
    cuda::{Compiler, Cubin},
    error::{Result, error},
    files,
    identity::KernelId,
    plan::Launch,
    render::render,
    threads::lock,
};

const MAX_ENTRY_BYTES: u64 = 64 << 20;
const DEFAULT_LIMIT_MIB: u64 = 1024;
/// How the name of an entry starts until it is whole.
const PARTIAL: &str = ".tmp";
/// How long to wait for another's compile. It may have a low priority, or its process may be stopped.
const PATIENCE: Duration = Duration::from_secs(3);

/// Never fails for the disk's sake: a damaged entry is rebuilt, and one that cannot be written
/// stays in memory. Past its limit, the entries that were used longest ago go.
#[derive(Debug)]
pub struct Cache {
    root: Option<PathBuf>,
    /// Made and checked on first use.
    folder: OnceLock<Option<PathBuf>>,
    unwritten: Mutex<HashMap<Hash, Cubin>>,
    claims: Claims,
    limit_bytes: u64,
    /// How much more may be stored before the folder is measured again.
    allowance: Mutex<u64>,
}

/// One of our files in the folder.
pub struct Entry {
    path: PathBuf,
    pub bytes: u64,
    used: SystemTime,
}

impl Cache {
    /// A cache under `root`, or in memory alone.
    pub fn new(root: Option<PathBuf>) -> Self {
        Self { limit_bytes: limit_bytes(), ..Self::of_usual_size(root) }
    }

    /// Whatever the environment says.
    pub fn of_usual_size(root: Option<PathBuf>) -> Self {
        let (unwritten, claims, allowance) = Default::default();
        Self {
            root,
            folder: OnceLock::new(),
            unwritten,
            claims,
            limit_bytes: DEFAULT_LIMIT_MIB << 20,
            allowance,
        }
    }

    pub fn limit_bytes(&self) -> u64 {
        self.limit_bytes
    }

    /// The launch's kernel, compiled if it has to be.
    pub fn cubin(&self, compiler: &Compiler, launch: &Launch) -> Result<Cubin> {
        let (id, arch) = (KernelId::of(launch)?, launch.kernel.arch);
        self.get_or_build(&compiler.fingerprint(arch), id, || compiler.compile(&render(launch)?, arch))
    }

    /// Compiles the launch's kernel, unless it is here or another thread or process has started on it.
    pub fn add(&self, compiler: &Compiler, launch: &Launch) -> Result<()> {
        let (id, arch) = (KernelId::of(launch)?, launch.kernel.arch);
        let key = key_of(id, &compiler.fingerprint(arch));
        let is_here = || self.unwritten().contains_key(&key) || self.path(&key).is_some_and(|it| it.exists());
        if !is_here()
            && let Some(_claim) = self.claim(&key)
            && !is_here()
        {
            self.keep(key, &compiler.compile(&render(launch)?, arch)?);
        }
        Ok(())
    }

    pub fn compile(&self, compiler: &Compiler, source: &str, arch: Arch) -> Result<Cubin> {
        let id = KernelId::of_source(source, arch);
        self.get_or_build(&compiler.fingerprint(arch), id, || compiler.compile(source, arch))
    }

    /// Where entries are stored, unless that is not possible.
    pub fn folder(&self) -> Option<&Path> {
        let open = || {
            let folder = self.root.as_ref()?.join("kernels");
            let warn = |cause: &io::Error| {
                tracing::warn!("keeping kernels in memory, not in {}: {cause}", folder.display())
            };
            make_private(&folder).inspect_err(warn).ok()?;
            Some(folder)
        };
        self.folder.get_or_init(open).as_deref()
    }

    /// How many kernels were compiled that only this process has.
    pub fn unwritten_count(&self) -> usize {
        self.unwritten().len()
    }

    /// Files with other names are not ours to count or remove.
    pub fn entries(&self) -> Vec<Entry> {
        let entry = |found: fs::DirEntry| {
            let name = found.file_name().into_string().ok()?;
            let file = found.metadata().ok()?;
            let is_ours = file.is_file() && (Hash::from_hex(&name).is_ok() || name.starts_with(PARTIAL));
            is_ours.then_some(Entry { path: found.path(), bytes: file.len(), used: file.modified().ok()? })
        };
        self.folder().into_iter().flat_map(fs::read_dir).flatten().flatten().filter_map(entry).collect()
    }

    /// Removes entries, the least recently used first, until the rest take at most `bytes`.
    pub fn shrink_to(&self, bytes: u64) -> io::Result<()> {
        let mut entries = self.entries();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.used));
        let mut total = 0;
        for entry in entries {
            total += entry.bytes.max(1);
            if total > bytes {
                files::remove_if_there(&entry.path)?;
            }
        }
        Ok(())
    }

    /// Listing a full cache takes a while, so each listing makes room for many entries.
    fn make_room(&self, bytes: u64) -> io::Result<()> {
        let mut allowance = lock(&self.allowance);
        if *allowance < bytes {
            let room = bytes.max(self.limit_bytes / 32);
            let rest = self.limit_bytes.checked_sub(room);
            self.shrink_to(rest.ok_or_else(|| io::Error::other("it is larger than SDPA_TUNE_CACHE_MIB"))?)?;
            *allowance = room;
        }
        *allowance -= bytes;
        Ok(())
    }

    /// With no wait for the disk: the checksum catches what a crash leaves.
    fn store(&self, path: &Path, entry: &[u8]) -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        make_private(folder)?;
        self.make_room(entry.len() as u64)?;
        let mut file = tempfile::NamedTempFile::with_prefix_in(PARTIAL, folder)?;
        file.write_all(entry)?;
        file.persist(path)?;
        Ok(())
    }

    fn get_or_build(
        &self,
        fingerprint: &str,
        id: KernelId,
        build: impl FnOnce() -> Result<Cubin>,
    ) -> Result<Cubin> {
        let (key, start) = (key_of(id, fingerprint), Instant::now());
        let _claim = loop {
            if let Some(cubin) = self.get(&key) {
                return Ok(cubin);
            }
            match self.claim(&key) {
                None if start.elapsed() < PATIENCE => thread::sleep(Duration::from_millis(5)),
                claim => break claim,
            }
        };
        // Another may have finished just before the claim.
        self.get(&key).map_or_else(|| build().inspect(|cubin| self.keep(key, cubin)), Ok)
    }

    fn path(&self, key: &Hash) -> Option<PathBuf> {
        Some(self.folder()?.join(key.to_hex().as_str()))
    }

    fn claim(&self, key: &Hash) -> Option<Claim<'_>> {
        self.claims.take(*key, self.folder().map(|folder| folder.join(format!("{PARTIAL}{key}"))))
    }

    fn get(&self, key: &Hash) -> Option<Cubin> {
        let unwritten = self.unwritten().get(key).cloned();
        unwritten.or_else(|| fetch(&self.path(key)?, key))
    }

    fn keep(&self, key: Hash, cubin: &Cubin) {
        exit::guard_other_threads();
        let warn = |cause: &io::Error| tracing::info!("keeping a kernel in memory: {cause}");
        if self
            .path(&key)
            .is_none_or(|path| self.store(&path, &encode(&key, cubin)).inspect_err(warn).is_err())
        {
            self.unwritten().insert(key, cubin.clone());
        }
    }

    fn unwritten(&self) -> MutexGuard<'_, HashMap<Hash, Cubin>> {
        lock(&self.unwritten)
    }
}

fn key_of(id: KernelId, fingerprint: &str) -> Hash {
    blake3::hash(format!("{id} {fingerprint}").as_bytes())
}

/// Entries are code, so nobody else may be able to put one there.
fn make_private(folder: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let found = fs::metadata(folder)?;
    let user = rustix::process::geteuid().as_raw();
    if ![user, 0].contains(&found.uid()) || found.mode() & 0o022 != 0 {
        return Err(io::Error::other(
            "another user can write there; set SDPA_TUNE_CACHE to a folder of your own",
        ));
    }
    // Root's own cache is private too.
    fs::read_dir(folder).map(drop)
}

fn limit_bytes() -> u64 {
    let mebibytes = limit_mib().unwrap_or_else(|cause| {
        tracing::warn!("{cause}; using {DEFAULT_LIMIT_MIB}");
        DEFAULT_LIMIT_MIB
    });
    mebibytes.saturating_mul(1 << 20)
}

pub fn limit_mib() -> Result<u64> {
    let Some(asked) = files::text_variable("SDPA_TUNE_CACHE_MIB") else { return Ok(DEFAULT_LIMIT_MIB) };
    asked.parse().map_err(|_| error!(Invalid, "SDPA_TUNE_CACHE_MIB is `{asked}`, not a whole number"))
}

/// The entry's cubin if it is sound, which then counts as just used.
fn fetch(path: &Path, key: &Hash) -> Option<Cubin> {
    let cubin = decode(key, &files::read_limited(path, MAX_ENTRY_BYTES).ok()?)?;
    // A cache that cannot be written still serves.
    let _ = fs::File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
    Some(cubin)
}

/// The checksum is keyed, so an entry under the wrong name is damaged too.
fn encode(key: &Hash, cubin: &Cubin) -> Vec<u8> {
    let body = [&(cubin.log.len() as u32).to_le_bytes(), cubin.log.as_bytes(), &cubin.bytes].concat();
    [blake3::keyed_hash(key.as_bytes(), &body).as_bytes(), &body[..]].concat()
}

fn decode(key: &Hash, entry: &[u8]) -> Option<Cubin> {
    let (_, body) =
        entry.split_first_chunk().filter(|&(sum, body)| blake3::keyed_hash(key.as_bytes(), body) == *sum)?;
    let (log_bytes, rest) = body.split_first_chunk()?;
    let (log, bytes) = rest.split_at_checked(u32::from_le_bytes(*log_bytes) as usize)?;
    Some(Cubin::new(bytes.to_vec(), String::from_utf8(log.to_vec()).ok()?))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    /// Whether asking for this source built it.
    fn builds(cache: &Cache, fingerprint: &str, source: &str) -> bool {
        let (cubin, mut built) = (Cubin::new(source.into(), "Used 7 registers".to_owned()), false);
        let got = cache.get_or_build(fingerprint, KernelId::of_source(source, Arch::SM_90), || {
            built = true;
            Ok(cubin.clone())
        });
        assert_eq!(got.unwrap(), cubin);
        built
    }

    #[test]
    fn another_source_or_compiler_misses() {
        let root = tempfile::tempdir().unwrap();
        let fresh = || Cache::new(Some(root.path().into()));
        assert!(builds(&fresh(), "13.0", "a") && !builds(&fresh(), "13.0", "a"));
        assert!(builds(&fresh(), "13.0", "b") && builds(&fresh(), "13.1", "a"));
        assert_eq!(fs::metadata(fresh().folder().unwrap()).unwrap().mode() & 0o777, 0o700);
    }

    #[test]
    fn a_damaged_entry_heals() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(Some(root.path().into()));
        builds(&cache, "13.0", "kernel");
        let path = fs::read_dir(cache.folder().unwrap()).unwrap().next().unwrap().unwrap().path();
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &whole[..at]] {
                fs::write(&path, damaged).unwrap();
                assert!(builds(&cache, "13.0", "kernel"));
                assert_eq!(fs::read(&path).unwrap(), whole);
            }
        }
    }

    #[test]
    fn past_the_limit_the_least_recently_used_go() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache { limit_bytes: 10_000, ..Cache::new(Some(root.path().into())) };
        let stranger = cache.folder().unwrap().join("notes");
        fs::write(&stranger, [0; 20_000]).unwrap();
        let source = |number: usize| format!("{number:1000}");
        for number in 1..30 {
            // A file's time is only as fine as the kernel's tick.
            std::thread::sleep(std::time::Duration::from_millis(12));
            assert!(builds(&cache, "13.0", &source(number)));
            assert!(!builds(&cache, "13.0", &source(1)));
            assert!(cache.entries().iter().map(|entry| entry.bytes).sum::<u64>() <= 10_000);
        }
        assert!(!builds(&cache, "13.0", &source(25)) && builds(&cache, "13.0", &source(2)));

        let (held, huge) = (cache.entries().len(), "x".repeat(10_000));
        assert!(builds(&cache, "13.0", &huge) && !builds(&cache, "13.0", &huge));
        assert_eq!(cache.entries().len(), held);
        cache.shrink_to(0).unwrap();
        assert!(cache.entries().is_empty() && stranger.exists());
    }

    #[test]
    fn a_plain_copy_serves() {
        let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (cache, copy) = (Cache::new(Some(first.path().into())), second.path().join("kernels"));
        builds(&cache, "13.0", "a");
        fs::DirBuilder::new().mode(0o755).create(&copy).unwrap();
        let entry = cache.entries().remove(0).path;
        fs::write(copy.join(entry.file_name().unwrap()), fs::read(entry).unwrap()).unwrap();
        assert!(!builds(&Cache::new(Some(second.path().into())), "13.0", "a"));
    }

    #[test]
    fn without_a_private_folder_it_stays_in_memory() {
        let (file, shared) = (tempfile::NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap());
        let open = shared.path().join("kernels");
        fs::create_dir(&open).unwrap();
        fs::set_permissions(&open, fs::Permissions::from_mode(0o777)).unwrap();
        for root in [None, Some(file.path().into()), Some(shared.path().into())] {
            let cache = Cache::new(root);
            assert!(builds(&cache, "13.0", "a") && !builds(&cache, "13.0", "a"));
        }
        assert_eq!(fs::read_dir(open).unwrap().count(), 0);
    }
}
