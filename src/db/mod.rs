//! The tuning database: its files, and the choice of a config from it.

mod borrow;
mod comments;
mod config;
mod file;
mod lookup;
mod origin;
mod packed_kind;
mod record;
mod shape;
#[cfg(test)]
mod tests;
mod variants;

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    fmt,
    path::Path,
    sync::{Arc, LazyLock},
};

pub use config::StoredConfig;
pub use file::DatabaseFile;
use include_dir::{Dir, include_dir};
pub use lookup::Dispatcher;
pub use origin::{Choice, Origin, Source};
pub use packed_kind::PackedKind;
pub use record::{Candidates, Machine, Record, Search};
pub use shape::Shape;
pub use variants::{Variant, Variants};

use crate::{
    arch::Arch,
    error::{Result, error},
    files,
    workload::Workload,
};

pub const FORMAT: u32 = 1;
pub const MAX_BYTES: u64 = 256 << 20;
/// Names the user's database.
pub const VARIABLE: &str = "SDPA_TUNE_DB";

/// At most one record for each architecture, GPU name and workload, in that order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Database(BTreeMap<Key, Arc<Record>>);

type Key = (Arch, String, Workload);

impl Database {
    /// Every `tuning/sm_*.toml`, as embedded at build time.
    pub fn shipped() -> Result<&'static Self> {
        static TUNING: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/tuning");
        static SHIPPED: LazyLock<Result<Database>> = LazyLock::new(|| {
            let mut all = Database::default();
            for file in TUNING.files() {
                let name = file.path().to_string_lossy();
                if name.starts_with("sm_") && name.ends_with(".toml") {
                    all.merge(&Database::parse(file.contents(), &format!("tuning/{name}"))?);
                }
            }
            Ok(all)
        });
        SHIPPED.as_ref().map_err(Clone::clone)
    }

    /// `name` is for errors. Records are kept as written: [`Record::checked`] judges them.
    pub fn parse(bytes: impl AsRef<[u8]>, name: &str) -> Result<Self> {
        let mut database = Self::default();
        file::parse(bytes.as_ref(), name, |record, _| {
            record.into_iter().for_each(|record| database.keep_better(Arc::new(record)))
        })?;
        Ok(database)
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(files::read_limited(path, MAX_BYTES)?, &path.display().to_string())
    }

    /// Like [`read`](Self::read), where a file that is not there yet is an empty database.
    #[cfg(feature = "internals")]
    pub fn read_or_empty(path: &Path) -> Result<Self> {
        if files::is_absent(path) { Ok(Self::default()) } else { Self::read(path) }
    }

    /// The `named` file, or else that of `SDPA_TUNE_DB`, or else the usual one, which need not be there.
    pub fn of_user(named: Option<&Path>) -> Result<Self> {
        if named.is_none() {
            Self::check_variable()?;
        }
        let named = named.map(Path::to_owned).or_else(|| files::path_variable(VARIABLE));
        // A home that cannot be entered, as in many containers, has none.
        let usual = || files::default_database().filter(|usual| usual.exists());
        named.or_else(usual).map_or(Ok(Self::default()), |path| Self::read(&path))
    }

    /// Refuses an `SDPA_TUNE_DB` that names no file.
    pub fn check_variable() -> Result<()> {
        let Some(path) = files::path_variable(VARIABLE) else { return Ok(()) };
        path.metadata().map(drop).map_err(|cause| {
            let path = path.display();
            error!(File, "{VARIABLE} is {path}: {cause}; correct or unset it, or tune to create the file")
        })
    }

    /// [`DatabaseFile::update`], for a change to the records.
    pub fn update(path: &Path, change: impl FnOnce(&mut Self)) -> Result<()> {
        DatabaseFile::update(path, |file| change(&mut file.database))
    }

    /// Adds a new measurement, in place of any earlier one.
    pub fn insert(&mut self, record: Record) {
        self.0.insert(key(&record), Arc::new(record));
    }

    /// Adds another database's records. The result does not depend on the order of merging.
    pub fn merge(&mut self, other: &Self) {
        other.0.values().for_each(|record| self.keep_better(record.clone()));
    }

    /// Of two records with one key: a usable one, then one that is not stale, then the faster.
    fn keep_better(&mut self, record: Arc<Record>) {
        match self.0.entry(key(&record)) {
            Entry::Vacant(vacant) => drop(vacant.insert(record)),
            Entry::Occupied(mut held) => {
                // The bits of positive floats sort as the floats do.
                let rank = |it: &Record| {
                    (
                        it.checked().is_err(),
                        it.is_stale(),
                        record::as_stored(it.time_us).to_bits(),
                        it.to_string(),
                    )
                };
                if record != *held.get() && rank(&record) < rank(held.get()) {
                    held.insert(record);
                }
            }
        }
    }

    pub fn contains(&self, record: &Record) -> bool {
        self.rival_of(record) == Some(record)
    }

    /// The record that [`insert`](Self::insert) would replace.
    pub fn rival_of(&self, record: &Record) -> Option<&Record> {
        self.record_of(&record.measured_on, &record.workload)
    }

    /// That of the machine's kind of GPU.
    pub fn record_of(&self, machine: &Machine, workload: &Workload) -> Option<&Record> {
        self.0.get(&(machine.arch, machine.gpu.clone(), workload.clone())).map(Arc::as_ref)
    }

    /// The knobs of its records that this release lacks and ignores.
    pub fn retired_knobs(&self) -> BTreeSet<&str> {
        self.records().flat_map(|record| record.config.retired_knobs()).collect()
    }

    pub fn records(&self) -> impl ExactSizeIterator<Item = &Record> {
        self.0.values().map(Arc::as_ref)
    }
}

fn key(record: &Record) -> Key {
    (record.measured_on.arch, record.measured_on.gpu.clone(), record.workload.clone())
}

impl FromIterator<Record> for Database {
    fn from_iter<I: IntoIterator<Item = Record>>(records: I) -> Self {
        let mut database = Self::default();
        records.into_iter().for_each(|record| database.keep_better(Arc::new(record)));
        database
    }
}

/// The text of its file.
impl fmt::Display for Database {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "{}\nformat = {FORMAT}", file::BANNER)?;
        self.records().try_for_each(|record| write!(formatter, "\n{record}"))
    }
}
