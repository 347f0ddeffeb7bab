//! Records and their cubins in one file, for machines that have only a driver.
//!
//! The file is an [`archive`] of `manifest.toml`, `records.toml`, and `kernels/<checksum>.cubin` in order
//! of checksum. The same contents always give the same bytes.

mod archive;
pub mod call;
mod listing;
#[cfg(test)]
mod tests;

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::{Path, PathBuf},
};

use archive::{MAGIC, Stored};
pub use listing::{Identity, Interface, Listing, Shape};
use serde::{Deserialize, Serialize};

use crate::{
    arch::Arch,
    cuda::Version,
    db::{self, Database},
    error::{Error, Result, ensure, error},
    files,
    kernels::Config,
    plan::Launch,
    problem::Problem,
};

pub const FORMAT: u32 = 1;
pub const MAX_BYTES: u64 = 512 << 20;
pub const MAX_UNPACKED_BYTES: u64 = 2 << 30;
pub const MAX_ENTRY_BYTES: u64 = db::MAX_BYTES;

const MANIFEST: &str = "manifest.toml";
const RECORDS: &str = "records.toml";

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Manifest {
    format: u32,
    written_by: String,
    records_checksum: String,
    shape: Vec<Shape>,
    kernel: Vec<Listing>,
}

#[derive(Clone, Default)]
pub struct Bundle {
    /// For errors.
    name: String,
    path: Option<PathBuf>,
    database: Database,
    shapes: BTreeSet<Shape>,
    listings: BTreeMap<Identity, Vec<Listing>>,
    /// By checksum.
    cubins: BTreeMap<String, Stored>,
}

impl Bundle {
    /// These records, with no cubins yet.
    #[cfg(feature = "internals")]
    pub fn new(database: Database) -> Self {
        Self { database, ..Self::default() }
    }

    /// Adds the cubin of a launch's kernel, unless that has one.
    pub fn add(&mut self, launch: &Launch, cubin: &[u8], nvrtc: impl ToString) {
        if !self.has(launch) {
            let (identity, interface) = (Identity::of(launch), Interface::of(launch));
            let listing =
                Listing { checksum: checksum(cubin), nvrtc: nvrtc.to_string(), identity, interface };
            self.cubins.insert(listing.checksum.clone(), Stored::Plain(cubin.to_vec()));
            self.list(listing);
        }
    }

    /// One identity can have several interfaces, as the threads of a block are no constant.
    fn list(&mut self, listing: Listing) {
        let alike = self.listings.entry(listing.identity.clone()).or_insert_with(|| Vec::with_capacity(1));
        let is_before =
            |it: &Listing| (&it.interface, &it.checksum) <= (&listing.interface, &listing.checksum);
        alike.insert(alike.partition_point(is_before), listing);
    }

    pub fn database(&self) -> &Database {
        &self.database
    }

    pub fn database_mut(&mut self) -> &mut Database {
        &mut self.database
    }

    pub fn shapes(&self) -> &BTreeSet<Shape> {
        &self.shapes
    }

    pub fn shapes_mut(&mut self) -> &mut BTreeSet<Shape> {
        &mut self.shapes
    }

    /// The problems and configs of its shapes for `arch`, as far as this release knows them.
    pub fn packed(&self, arch: Arch) -> impl Iterator<Item = (Problem, Config)> {
        let shapes = self.shapes.iter().filter(move |shape| shape.arch == arch);
        shapes.filter_map(|shape| shape.problem().ok().zip(shape.config().ok()))
    }

    pub fn listings(&self) -> impl Iterator<Item = &Listing> {
        self.listings.values().flatten()
    }

    fn listing(&self, launch: &Launch) -> Option<&Listing> {
        let (alike, interface) = (self.listings.get(&Identity::of(launch))?, Interface::of(launch));
        alike.iter().find(|listing| listing.interface == interface)
    }

    /// Whether the launch's kernel is here, with the launch's interface.
    pub fn has(&self, launch: &Launch) -> bool {
        self.listing(launch).is_some()
    }

    /// Whether the launch's kernel is here only with another interface, from another release.
    pub fn has_outdated(&self, launch: &Launch) -> bool {
        self.listings.contains_key(&Identity::of(launch)) && !self.has(launch)
    }

    /// Unpacks the cubin of the launch's kernel, if the bundle [has](Self::has) it.
    pub fn cubin(&self, launch: &Launch) -> Result<Option<Cow<'_, [u8]>>> {
        self.listing(launch).map(|listing| self.unpack_cubin(&listing.checksum)).transpose()
    }

    fn unpack_cubin(&self, sum: &str) -> Result<Cow<'_, [u8]>> {
        let path = cubin_path(sum);
        let contents = self.cubins[sum].contents(&path).map_err(|cause| damaged(&self.name, cause))?;
        checked(contents, &path, sum, &self.name)
    }

    /// Unpacks and checks every cubin, which opening leaves for later.
    pub fn check_cubins(&self) -> Result<()> {
        let mut total = 0;
        self.cubins.keys().try_for_each(|sum| {
            let size = self.unpack_cubin(sum)?.len() as u64;
            archive::admit(&cubin_path(sum), size, &mut total).map_err(|cause| damaged(&self.name, cause))
        })
    }

    /// Refuses a bundle with kernels for `arch` that this driver is too old to load.
    pub fn check_driver(&self, arch: Arch, driver: Version) -> Result<()> {
        for Listing { nvrtc, .. } in self.listings().filter(|listing| listing.identity.arch == arch) {
            let major = nvrtc.split('.').next().and_then(|major| major.parse::<u32>().ok());
            ensure!(
                major.is_none_or(|major| major <= driver.major),
                Unavailable,
                "{} has kernels from NVRTC {nvrtc}, which a CUDA {driver} driver cannot run; upgrade the \
                 driver, or build the bundle anew with SDPA_TUNE_NVRTC at an NVRTC {}",
                self.name,
                driver.major
            );
        }
        Ok(())
    }

    /// The error for a kernel of `problem` that is not here, and cannot be compiled because of `cause`.
    pub fn miss(&self, launch: &Launch, problem: &Problem, cause: &Error) -> Error {
        let Identity { arch, name, constants } = Identity::of(launch);
        let kernel = format!("this call needs {name} for {arch} ({constants})");
        let shape = format!("--gpu {arch} --call '{}'", call::spell(problem));
        let file = self.path.as_ref().map_or("FILE".to_owned(), |path| quoted(&path.to_string_lossy()));
        let (state, start) = match self.has_outdated(launch) {
            _ if self.name.is_empty() => ("There is no bundle", String::new()),
            true => ("The bundle has it only from another release", format!("--upgrade {file} ")),
            false => ("The bundle lacks it", format!("--upgrade {file} ")),
        };
        error!(
            Unavailable,
            "{kernel}, and cannot compile it: {cause}. {state}; this adds it, on any machine with NVRTC:\n\
             sdpa-tune bundle {start}{shape}"
        )
    }

    pub fn read(path: &Path) -> Result<Self> {
        let bundle = Self::from_bytes(files::read_limited(path, MAX_BYTES)?, &path.display().to_string())?;
        Ok(Self { path: Some(path.to_owned()), ..bundle })
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        files::write_atomically(path, &self.to_bytes()?)
    }

    /// What a write to `path` would replace. Any file but a sound bundle is refused, so that a slip of the
    /// hand costs no database, other archive or shape.
    pub fn read_replaceable(path: &Path) -> Result<Self> {
        files::check_replaceable(path, &MAGIC, "bundle")?;
        if !path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
            return Ok(Self::default());
        }
        Self::read(path)
            .map_err(|cause| error!(File, "{cause}. It is left as it is: remove it, or give --out"))
    }

    /// Checks the whole file against its checksum, and unpacks no cubin. `name` is for errors.
    pub fn from_bytes(bytes: impl Into<Cow<'static, [u8]>>, name: &str) -> Result<Self> {
        let bytes = bytes.into();
        ensure!(bytes.starts_with(&MAGIC), File, "{name} is no bundle; `sdpa-tune bundle` makes one");
        let (mut entries, frames) = archive::open(bytes).map_err(|cause| damaged(name, cause))?;
        let manifest = entries.remove(MANIFEST).ok_or_else(|| damaged(name, "it has no manifest"))?;
        let mut bundle = Self { name: name.to_owned(), ..Self::default() };
        let records_checksum = bundle.read_manifest(manifest)?;
        let records = checked(entries.remove(RECORDS), RECORDS, &records_checksum, name)?;
        bundle.database = Database::parse(records, &format!("{name}: {RECORDS}"))?;
        let sums: BTreeSet<_> = bundle.listings().map(|listing| listing.checksum.clone()).collect();
        let mut frames = frames.into_iter();
        for sum in sums {
            let path = cubin_path(&sum);
            let stored = match frames.next() {
                Some(frame) => frame,
                None => Stored::Plain(checked(entries.remove(&path), &path, &sum, name)?),
            };
            bundle.cubins.insert(sum, stored);
        }
        Ok(bundle)
    }

    /// Takes in its shapes and listings, and returns the checksum of the records.
    fn read_manifest(&mut self, bytes: Vec<u8>) -> Result<String> {
        let name = format!("{}: {MANIFEST}", self.name);
        let (text, mut records_checksum) = (files::as_utf8(&bytes, &name)?, String::new());
        if !files::check_format(text, &name, FORMAT)? {
            return Err(damaged(&self.name, "its manifest has no format"));
        }
        for part in files::parse_parts::<Manifest>(text, &name) {
            let (part, _) = part?;
            records_checksum += &part.records_checksum;
            self.shapes.extend(part.shape);
            part.kernel.into_iter().for_each(|listing| self.list(listing));
        }
        Ok(records_checksum)
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        fn failed(cause: impl fmt::Display) -> Error {
            error!(File, "cannot pack the bundle: {cause}")
        }
        let records = self.database.to_string();
        let manifest = Manifest {
            format: FORMAT,
            written_by: concat!("sdpa-tune ", env!("CARGO_PKG_VERSION")).to_owned(),
            records_checksum: checksum(records.as_bytes()),
            shape: self.shapes.iter().cloned().collect(),
            kernel: self.listings().cloned().collect(),
        };
        let manifest = toml::to_string(&manifest).map_err(failed)?;
        let texts = [(MANIFEST, manifest.as_bytes()), (RECORDS, records.as_bytes())];
        let mut writer = archive::Writer::new(&texts).map_err(failed)?;
        for sum in self.cubins.keys() {
            writer.add_frame(&[(&cubin_path(sum), &self.unpack_cubin(sum)?)]).map_err(failed)?;
        }
        let bytes = writer.finish().map_err(failed)?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            File,
            "the bundle is over {} MiB; split it",
            MAX_BYTES >> 20
        );
        Ok(bytes)
    }
}

impl fmt::Debug for Bundle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Bundle").field("name", &self.name).finish_non_exhaustive()
    }
}

fn checksum(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex().to_string()
}

fn cubin_path(checksum: &str) -> String {
    format!("kernels/{checksum}.cubin")
}

fn checked<T: AsRef<[u8]>>(contents: Option<T>, path: &str, expected: &str, name: &str) -> Result<T> {
    match contents {
        Some(contents) if checksum(contents.as_ref()) == expected => Ok(contents),
        Some(_) => Err(damaged(name, format_args!("{path} does not match its checksum"))),
        None => Err(damaged(name, format_args!("{path} is missing"))),
    }
}

fn damaged(name: &str, cause: impl fmt::Display) -> Error {
    error!(File, "{name} is not a sound bundle: {cause}; copy or build it again")
}

/// As one word of a shell.
fn quoted(word: &str) -> String {
    if word.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-./".contains(letter)) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
