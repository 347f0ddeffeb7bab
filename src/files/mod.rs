//! Where files live, and how they are read and replaced.

mod as_text;
mod parts;
mod text;

use std::{
    env, fs,
    io::{self, Read, Write},
    iter,
    path::{Path, PathBuf},
};

use etcetera::{BaseStrategy, choose_base_strategy};
pub use parts::{check_format, parse_parts};
pub use text::*;

use crate::error::{Result, ensure, error};

/// The path in an environment variable, unless that is unset or empty.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The trimmed text of an environment variable, unless that is unset or blank.
pub fn text_variable(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
}

/// `SDPA_TUNE_CACHE`, or else our folder in the user's cache. None without a home.
pub fn cache_dir() -> Option<PathBuf> {
    path_variable("SDPA_TUNE_CACHE").or_else(default_cache_dir)
}

pub fn default_cache_dir() -> Option<PathBuf> {
    Some(choose_base_strategy().ok()?.cache_dir().join("sdpa-tune"))
}

/// The file in the user's data folder. None without a home.
pub fn default_database() -> Option<PathBuf> {
    Some(choose_base_strategy().ok()?.data_dir().join("sdpa-tune/tuning.toml"))
}

/// Whether nothing is there. A file that cannot be looked at may be.
pub fn is_absent(path: &Path) -> bool {
    matches!(path.try_exists(), Ok(false))
}

/// The contents of a file of at most `limit` bytes.
pub fn read_limited(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let name = path.display();
    let unreadable = |cause| error!(File, "cannot read {name}: {cause}");
    let file = fs::File::open(path).map_err(unreadable)?;
    let mut bytes = Vec::new();
    // A pipe has no length to check beforehand.
    let stated = file.metadata().map_err(unreadable)?.len();
    if stated <= limit {
        bytes.reserve_exact(stated as usize);
        file.take(limit + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    }
    ensure!(stated.max(bytes.len() as u64) <= limit, File, "{name} is over {} MiB; split it", limit >> 20);
    Ok(bytes)
}

/// Replaces a file in one step, so that readers see the old contents or the new. The file keeps
/// its permissions, and a link stays a link.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let replace = || -> io::Result<()> {
        let path = follow_links(path);
        let (old, folder) = (regular_file(&path)?, create_parent(&path)?);
        // Created by hand, as a temporary file would otherwise ignore the umask and be private.
        let mut file = tempfile::Builder::new()
            .prefix(&partial_prefix(&path))
            .make_in(folder, |name| fs::File::create_new(name))?;
        if let Some(old) = old {
            file.as_file().set_permissions(old.permissions())?;
        }
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        Ok(())
    };
    replace().map_err(|cause| error!(File, "cannot write {}: {cause}", path.display()))
}

/// Copies a file of at most `limit` bytes to its own name with `.suffix`, and returns that path. Where another
/// file has the name, a number follows.
pub fn copy_beside(path: &Path, suffix: &str, limit: u64) -> Result<PathBuf> {
    let bytes = read_limited(path, limit)?;
    let numbered = |number: u32| {
        let mut name = path.as_os_str().to_owned();
        name.push(if number == 1 { format!(".{suffix}") } else { format!(".{suffix}.{number}") });
        PathBuf::from(name)
    };
    let is_free =
        |copy: &PathBuf| !copy.exists() || read_limited(copy, limit).is_ok_and(|held| held == bytes);
    let copy = (1..).map(numbered).find(is_free).expect("a folder has only so many files");
    write_atomically(&copy, &bytes)?;
    let permitted = fs::metadata(path).and_then(|file| fs::set_permissions(&copy, file.permissions()));
    permitted.map_err(|cause| error!(File, "cannot write {}: {cause}", copy.display()))?;
    Ok(copy)
}

/// The file that is there, if any. Nothing is made beside a folder or a device, which cannot be replaced.
fn regular_file(path: &Path) -> io::Result<Option<fs::Metadata>> {
    match fs::metadata(path) {
        Ok(found) if !found.is_file() => Err(io::Error::other("it is not a regular file")),
        found => Ok(found.ok()),
    }
}

/// Refuses a file that exists and does not start with `start`, as every one of our `kind` does.
pub fn check_replaceable(path: &Path, start: &[u8], kind: &str) -> Result<()> {
    let (name, mut found) = (path.display(), Vec::new());
    if path.is_file() {
        let read =
            fs::File::open(path).and_then(|file| file.take(start.len() as u64).read_to_end(&mut found));
        read.map_err(|cause| error!(File, "cannot read {name}: {cause}"))?;
    }
    ensure!(
        start.starts_with(&found),
        File,
        "{name} exists and is no {kind}; remove it, or name another file"
    );
    Ok(())
}

/// How the name of a file's replacement starts until it is whole.
fn partial_prefix(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    // A hash, as the name may be as long as names can be.
    format!(".sdpa-tune-partial-{}-", &blake3::hash(name).to_hex()[..8])
}

/// The file that `path` stands for, whether or not it exists yet.
fn follow_links(path: &Path) -> PathBuf {
    const MOST_LINKS: usize = 40;
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    iter::successors(Some(path.to_owned()), follow).take(MOST_LINKS).last().unwrap_or_default()
}

/// Waits for the turn to replace a file, which lasts until the result is dropped or the process ends.
pub fn lock(path: &Path) -> Result<fs::File> {
    let lock = || -> io::Result<fs::File> {
        let path = follow_links(path);
        regular_file(&path)?;
        let folder = create_parent(&path)?;
        // Another file, as replacing this one would drop a lock on it.
        let beside = folder.join(format!(".{}.lock", path.file_name().unwrap_or_default().display()));
        // Reading is enough where another user made the lock file.
        let file = fs::File::options().append(true).create(true).open(&beside);
        let file = file.or_else(|cause| fs::File::open(&beside).map_err(|_| cause))?;
        file.lock()?;
        // Nobody else is writing, so these are what killed writers left.
        let (names, prefix) = (fs::read_dir(folder).into_iter().flatten().flatten(), partial_prefix(&path));
        for left in names.filter(|it| it.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())) {
            let _ = fs::remove_file(left.path());
        }
        Ok(file)
    };
    lock().map_err(|cause| error!(File, "cannot write {}: {cause}", path.display()))
}

pub fn remove_if_there(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|cause| if cause.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(cause) })
}

/// The folder that holds `path`, made if it is missing.
pub fn create_parent(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(folder)?;
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn replacing_keeps_the_link_and_the_mode() {
        let folder = tempfile::tempdir().unwrap();
        let (file, link) = (folder.path().join("new/file"), folder.path().join("link"));
        symlink("new/file", &link).unwrap();
        write_atomically(&link, b"old").unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
        write_atomically(&link, b"new").unwrap();
        assert_eq!(fs::read(&file).unwrap(), b"new");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o640);
    }

    #[test]
    fn nothing_is_left_beside_a_folder_that_was_taken_for_a_file() {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("folder");
        fs::create_dir(&folder).unwrap();
        for refusal in [lock(&folder).unwrap_err(), write_atomically(&folder, b"new").unwrap_err()] {
            assert!(refusal.to_string().ends_with("it is not a regular file"), "{refusal}");
        }
        assert_eq!(fs::read_dir(&parent).unwrap().count(), 1);
    }

    #[test]
    fn a_file_past_the_limit_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len((1 << 20) + 1).unwrap();
        assert!(read_limited(file.path(), 1 << 20).unwrap_err().to_string().contains("over 1 MiB"));
        assert_eq!(read_limited(file.path(), 2 << 20).unwrap().len(), (1 << 20) + 1);
    }
}
