//! Records and their cubins in one file, for machines that have only a driver.
//!
//! The file is an [`archive`] of `manifest.toml`, `records.toml`, and `kernels/<checksum>.cubin` in order
//! of checksum. The same contents always give the same bytes.

mod archive;
mod coverage;
mod format_1;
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
use foldhash::HashMap;
pub use listing::{Listing, PackedShape, spell_constants};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    arch::{Arch, Target},
    cuda::Version,
    db::{self, Database, Dispatcher, PackedKind, Source},
    error::{Error, Result, ensure, error},
    files,
    identity::KernelId,
    kernels::Config,
    plan::{Kernel, Launch, Program},
    problem::Problem,
};

pub const FORMAT: u32 = 2;
pub const MAX_BYTES: u64 = 512 << 20;
pub const MAX_UNPACKED_BYTES: u64 = 2 << 30;
pub const MAX_ENTRY_BYTES: u64 = db::MAX_BYTES;

const MANIFEST: &str = "manifest.toml";
const RECORDS: &str = "records.toml";

/// The formats differ only in `L`, their listing of a cubin.
#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Manifest<L> {
    format: u32,
    written_by: String,
    records_checksum: String,
    shape: Vec<PackedShape>,
    kind: Vec<PackedKind>,
    kernel: Vec<L>,
}

impl<L> Default for Manifest<L> {
    fn default() -> Self {
        let (format, written_by, records_checksum, shape, kind, kernel) = Default::default();
        Self { format, written_by, records_checksum, shape, kind, kernel }
    }
}

#[derive(Clone, Default)]
pub struct Bundle {
    /// For errors.
    name: String,
    path: Option<PathBuf>,
    is_format_1: bool,
    database: Database,
    shapes: BTreeSet<PackedShape>,
    kinds: Vec<PackedKind>,
    listings: BTreeSet<Listing>,
    /// That of each kernel's cubin.
    checksums: HashMap<KernelId, String>,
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
    pub fn add(&mut self, launch: &Launch, cubin: &[u8], nvrtc: impl ToString) -> Result<()> {
        let (id, Kernel { name, arch, threads, shared_bytes, .. }) = (KernelId::of(launch)?, &launch.kernel);
        if !self.checksums.contains_key(&id) {
            let checksum = checksum(cubin);
            self.cubins.insert(checksum.clone(), Stored::Plain(cubin.to_vec()));
            self.list(Listing {
                arch: *arch,
                name: (*name).to_owned(),
                constants: spell_constants(&launch.kernel),
                threads: *threads,
                shared_bytes: *shared_bytes,
                id: Some(id),
                nvrtc: nvrtc.to_string(),
                checksum,
            });
        }
        Ok(())
    }

    fn list(&mut self, listing: Listing) {
        self.checksums.extend(listing.id.map(|id| (id, listing.checksum.clone())));
        self.listings.insert(listing);
    }

    /// Without the cubins of format 1, which no release that reads a later format runs.
    #[must_use]
    pub fn in_current_format(self) -> Self {
        if !self.is_format_1 {
            return self;
        }
        Self {
            name: self.name,
            path: self.path,
            database: self.database,
            shapes: self.shapes,
            ..Self::default()
        }
    }

    pub fn is_format_1(&self) -> bool {
        self.is_format_1
    }

    pub fn database(&self) -> &Database {
        &self.database
    }

    pub fn database_mut(&mut self) -> &mut Database {
        &mut self.database
    }

    pub fn shapes(&self) -> &BTreeSet<PackedShape> {
        &self.shapes
    }

    pub fn shapes_mut(&mut self) -> &mut BTreeSet<PackedShape> {
        &mut self.shapes
    }

    pub fn kinds(&self) -> &[PackedKind] {
        &self.kinds
    }

    pub fn set_kinds(&mut self, mut kinds: Vec<PackedKind>) {
        kinds.sort_unstable();
        self.kinds = kinds;
    }

    /// The records that dispatch asks, in its order.
    pub fn databases<'a>(&'a self, user: &'a Database) -> Result<[(Source, &'a Database); 3]> {
        Ok([(Source::User, user), (Source::Bundle, &self.database), (Source::Shipped, Database::shipped()?)])
    }

    /// One that keeps to what was packed. `gpu` is the device's name, where that is known.
    pub fn dispatcher(&self, target: Target, gpu: Option<&str>, user: &Database) -> Result<Dispatcher> {
        let dispatcher = Dispatcher::new(target, gpu, self.databases(user)?);
        Ok(dispatcher.with_packed(self.packed(target.arch)).with_kinds(&self.kinds))
    }

    /// The problems and configs of its shapes for `arch`, as far as this release knows them.
    pub fn packed(&self, arch: Arch) -> impl Iterator<Item = (Problem, Config)> + use<'_> {
        let shapes = self.shapes.iter().filter(move |shape| shape.arch == arch);
        shapes.filter_map(|shape| shape.problem().ok().zip(shape.config().ok()))
    }

    pub fn listings(&self) -> impl Iterator<Item = &Listing> {
        self.listings.iter()
    }

    /// Those for `arch` that some launch might run.
    pub fn listings_for(&self, arch: Arch) -> impl Iterator<Item = &Listing> {
        self.listings().filter(move |listing| listing.arch == arch && listing.id.is_some())
    }

    /// A kernel that does not render is in no bundle, and compiling it gives the error.
    fn checksum_of(&self, launch: &Launch) -> Option<&String> {
        if self.checksums.is_empty() { None } else { self.checksums.get(&KernelId::of(launch).ok()?) }
    }

    /// Whether the launch's very kernel is here.
    pub fn has(&self, launch: &Launch) -> bool {
        self.checksum_of(launch).is_some()
    }

    /// The first launch whose kernel is not here.
    pub fn first_missing<'a>(&self, program: &'a Program) -> Option<&'a Launch> {
        program.launches().find(|launch| !self.has(launch))
    }

    /// Whether the launch's kernel is here only as another release had it.
    pub fn has_outdated(&self, launch: &Launch) -> bool {
        self.listings().any(|listing| listing.stands_for(&launch.kernel)) && !self.has(launch)
    }

    /// Unpacks the cubin of the launch's kernel, if the bundle [has](Self::has) it.
    pub fn cubin(&self, launch: &Launch) -> Result<Option<Cow<'_, [u8]>>> {
        self.checksum_of(launch).map(|sum| self.unpack_cubin(sum)).transpose()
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
        for Listing { nvrtc, .. } in self.listings_for(arch) {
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
        let text = files::as_utf8(&bytes, &name)?;
        let format = files::check_format(text, &name, FORMAT)?;
        self.is_format_1 = format.ok_or_else(|| damaged(&self.name, "its manifest has no format"))? == 1;
        if self.is_format_1 {
            self.read_parts::<format_1::Listing>(text, &name)
        } else {
            self.read_parts::<Listing>(text, &name)
        }
    }

    fn read_parts<L: DeserializeOwned + Into<Listing>>(&mut self, text: &str, name: &str) -> Result<String> {
        let mut records_checksum = String::new();
        for part in files::parse_parts::<Manifest<L>>(text, name) {
            let (part, _) = part?;
            records_checksum += &part.records_checksum;
            self.shapes.extend(part.shape);
            self.kinds.extend(part.kind);
            part.kernel.into_iter().for_each(|listing| self.list(listing.into()));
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
            kind: self.kinds.clone(),
            kernel: self.listings().collect(),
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
