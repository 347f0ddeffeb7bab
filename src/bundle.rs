//! Records and their cubins in one file, for machines that have only a driver.
//!
//! The file is a zstd-compressed tar of `manifest.toml`, `records.toml` and `kernels/<checksum>.cubin`.
//! The same contents always give the same bytes.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    path::Path,
};

use serde::{Deserialize, Serialize};

use crate::{
    arch::Arch,
    db::{self, Database},
    error::{Result, ensure, error},
    files::{self, as_text},
    plan::{Constant, Launch},
};

pub const FORMAT: u32 = 1;
pub const MAX_BYTES: u64 = 512 << 20;
pub const MAX_UNPACKED_BYTES: u64 = 2 << 30;
pub const MAX_ENTRY_BYTES: u64 = db::MAX_BYTES;

/// How every zstd frame starts.
const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
const MANIFEST: &str = "manifest.toml";
const RECORDS: &str = "records.toml";

/// Which kernel a cubin is. This takes no rendering to know, and outlives changes to the templates.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Identity {
    #[serde(with = "as_text")]
    pub arch: Arch,
    pub name: String,
    /// `NAME=value`, sorted and joined by spaces.
    pub constants: String,
}

/// What a launch has to agree on with the cubin.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Interface {
    pub revision: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    /// The fields of the parameter struct, in order, as `type name`.
    pub params: Vec<String>,
}

impl Identity {
    pub fn of(launch: &Launch) -> Self {
        let spell = |(name, constant): &(&str, Constant)| match constant {
            Constant::Int(number) => format!("{name}={number}"),
            Constant::Bool(on) => format!("{name}={on}"),
            Constant::Type(dtype) => format!("{name}={dtype}"),
        };
        let mut constants: Vec<_> = launch.kernel.constants.iter().map(spell).collect();
        constants.sort_unstable();
        Self { arch: launch.kernel.arch, name: launch.kernel.name.to_owned(), constants: constants.join(" ") }
    }
}

impl Interface {
    fn of(launch: &Launch) -> Self {
        let (kernel, params) = (&launch.kernel, launch.params.0.iter());
        let params = params.map(|(name, value)| format!("{} {name}", value.type_name())).collect();
        Self { revision: kernel.revision, threads: kernel.threads, shared_bytes: kernel.shared_bytes, params }
    }
}

/// The manifest's line on one cubin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    /// BLAKE3 of the cubin.
    pub checksum: String,
    pub nvrtc: String,
    pub identity: Identity,
    pub interface: Interface,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    format: u32,
    written_by: String,
    records_checksum: String,
    #[serde(default)]
    kernel: Vec<Listing>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bundle {
    database: Database,
    listings: BTreeMap<Identity, Vec<Listing>>,
    /// By checksum.
    cubins: BTreeMap<String, Vec<u8>>,
}

impl Bundle {
    /// These records, with no cubins yet.
    pub fn new(database: Database) -> Self {
        Self { database, ..Self::default() }
    }

    /// Adds the cubin of a launch's kernel, unless that has one.
    pub fn add(&mut self, launch: &Launch, cubin: &[u8], nvrtc: impl ToString) {
        if self.cubin(launch).is_none() {
            let (identity, interface) = (Identity::of(launch), Interface::of(launch));
            let listing =
                Listing { checksum: checksum(cubin), nvrtc: nvrtc.to_string(), identity, interface };
            self.cubins.insert(listing.checksum.clone(), cubin.to_vec());
            self.list(listing);
        }
    }

    pub fn add_records(&mut self, database: &Database) {
        self.database.merge(database);
    }

    /// One identity can have several interfaces, as the threads of a block are no constant.
    fn list(&mut self, listing: Listing) {
        let alike = self.listings.entry(listing.identity.clone()).or_default();
        alike.push(listing);
        alike.sort_by(|a, b| (&a.interface, &a.checksum).cmp(&(&b.interface, &b.checksum)));
    }

    pub fn database(&self) -> &Database {
        &self.database
    }

    pub fn listings(&self) -> impl Iterator<Item = &Listing> {
        self.listings.values().flatten()
    }

    /// The cubin of the launch's kernel, if there is one with the launch's interface.
    pub fn cubin(&self, launch: &Launch) -> Option<&[u8]> {
        let (alike, interface) = (self.listings.get(&Identity::of(launch))?, Interface::of(launch));
        Some(&self.cubins[&alike.iter().find(|listing| listing.interface == interface)?.checksum])
    }

    /// Whether the launch's kernel is here only with another interface, from another release.
    pub fn has_outdated(&self, launch: &Launch) -> bool {
        self.listings.contains_key(&Identity::of(launch)) && self.cubin(launch).is_none()
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::from_bytes(&files::read_limited(path, MAX_BYTES)?, &path.display().to_string())
    }

    /// Replaces only a bundle, so that a slip of the hand costs no database.
    pub fn write(&self, path: &Path) -> Result<()> {
        let mut start = Vec::new();
        if path.is_file() {
            let read =
                File::open(path).and_then(|file| file.take(MAGIC.len() as u64).read_to_end(&mut start));
            read.map_err(|cause| error!(File, "cannot read {}: {cause}", path.display()))?;
        }
        ensure!(
            MAGIC.starts_with(&start),
            File,
            "{} exists and is no bundle; remove it, or name another file",
            path.display()
        );
        files::write_atomically(path, &self.to_bytes()?)
    }

    /// Checks every checksum. `name` is for errors.
    pub fn from_bytes(bytes: &[u8], name: &str) -> Result<Self> {
        ensure!(bytes.starts_with(&MAGIC), File, "{name} is no bundle; `sdpa-tune bundle` makes one");
        let damaged = |cause: &dyn std::fmt::Display| {
            error!(File, "{name} is not a sound bundle: {cause}; copy or build it again")
        };
        let mut entries = unpack(bytes).map_err(|cause| damaged(&cause))?;
        let manifest = entries.remove(MANIFEST).ok_or_else(|| damaged(&"it has no manifest"))?;
        let manifest_name = format!("{name}: {MANIFEST}");
        let manifest = files::as_utf8(&manifest, &manifest_name)?;
        files::check_format(manifest, &manifest_name, FORMAT)?;
        let manifest: Manifest = files::parse_toml(manifest, &manifest_name)?;

        let mut take = |path: &str, expected: &str| match entries.remove(path) {
            Some(contents) if checksum(&contents) == expected => Ok(contents),
            Some(_) => Err(damaged(&format!("{path} does not match its checksum"))),
            None => Err(damaged(&format!("{path} is missing"))),
        };
        let mut bundle = Self::new(Database::parse(
            take(RECORDS, &manifest.records_checksum)?,
            &format!("{name}: {RECORDS}"),
        )?);
        for listing in manifest.kernel {
            if !bundle.cubins.contains_key(&listing.checksum) {
                bundle.cubins.insert(
                    listing.checksum.clone(),
                    take(&cubin_path(&listing.checksum), &listing.checksum)?,
                );
            }
            bundle.list(listing);
        }
        Ok(bundle)
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let failed = |cause: &dyn std::fmt::Display| error!(File, "cannot pack the bundle: {cause}");
        let records = self.database.to_string();
        let manifest = Manifest {
            format: FORMAT,
            written_by: concat!("sdpa-tune ", env!("CARGO_PKG_VERSION")).to_owned(),
            records_checksum: checksum(records.as_bytes()),
            kernel: self.listings().cloned().collect(),
        };
        let manifest = toml::to_string(&manifest).map_err(|cause| failed(&cause))?;
        let texts = [(MANIFEST, &manifest), (RECORDS, &records)]
            .map(|(path, text)| (path.to_owned(), text.as_bytes()));
        let cubins = self.cubins.iter().map(|(checksum, cubin)| (cubin_path(checksum), &cubin[..]));
        let bytes = pack(texts.into_iter().chain(cubins)).map_err(|cause| failed(&cause))?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            File,
            "the bundle is over {} MiB; split it",
            MAX_BYTES >> 20
        );
        Ok(bytes)
    }
}

fn checksum(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex().to_string()
}

fn cubin_path(checksum: &str) -> String {
    format!("kernels/{checksum}.cubin")
}

/// Counts an entry against the limits, alike in writing and in reading.
fn admit(path: &str, size: u64, total: &mut u64) -> io::Result<()> {
    *total = total.saturating_add(size).saturating_add(1024);
    if size > MAX_ENTRY_BYTES {
        return Err(io::Error::other(format!("{path} is over {} MiB", MAX_ENTRY_BYTES >> 20)));
    }
    if *total > MAX_UNPACKED_BYTES {
        return Err(io::Error::other(format!("it unpacks to over {} MiB", MAX_UNPACKED_BYTES >> 20)));
    }
    Ok(())
}

fn pack<'a>(entries: impl Iterator<Item = (String, &'a [u8])>) -> io::Result<Vec<u8>> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 12)?;
    encoder.include_checksum(true)?;
    let (mut archive, mut total) = (tar::Builder::new(encoder), 0);
    for (path, contents) in entries {
        admit(&path, contents.len() as u64, &mut total)?;
        let mut header = tar::Header::new_ustar();
        header.set_size(contents.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        archive.append_data(&mut header, path, contents)?;
    }
    archive.into_inner()?.finish()
}

/// Into memory: no path in the archive ever reaches the file system.
fn unpack(bytes: &[u8]) -> io::Result<BTreeMap<String, Vec<u8>>> {
    let mut archive =
        tar::Archive::new(zstd::Decoder::with_buffer(bytes)?.take(MAX_UNPACKED_BYTES + (1 << 20)));
    let (mut entries, mut total) = (BTreeMap::new(), 0);
    for entry in archive.entries()?.raw(true) {
        let mut entry = entry?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        if path.split('/').any(|part| ["", ".."].contains(&part)) || !entry.header().entry_type().is_file() {
            return Err(io::Error::other(format!("{path:?} is not a plain file inside the archive")));
        }
        admit(&path, entry.size(), &mut total)?;
        let mut contents = Vec::new();
        entry.read_to_end(&mut contents)?;
        if entries.insert(path.clone(), contents).is_some() {
            return Err(io::Error::other(format!("{path:?} is there twice")));
        }
    }
    // zstd checks its own checksum, which covers the manifest, only at the very end.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{Kernel, Params, Value};

    fn launch(arch: &str, block_q: u32) -> Launch {
        let (arch, constants) =
            (arch.parse().unwrap(), vec![("BLOCK_Q", block_q.into()), ("CAUSAL", true.into())]);
        let kernel =
            Kernel { name: "kernel", revision: 1, arch, threads: 128, shared_bytes: 1024, constants };
        Launch { kernel, blocks: 1, params: Params(vec![("len_q", Value::Int(5))]) }
    }

    fn bundle(order: [usize; 3]) -> Bundle {
        let mut bundle = Bundle::default();
        for (arch, block_q) in order.map(|index| [("sm_90", 64), ("sm_90", 128), ("sm_80", 64)][index]) {
            bundle.add(&launch(arch, block_q), format!("{arch} {block_q}").as_bytes(), "13.0");
        }
        bundle
    }

    fn refusal(bytes: &[u8]) -> String {
        Bundle::from_bytes(bytes, "mine").unwrap_err().to_string()
    }

    #[test]
    fn the_same_contents_give_the_same_bytes_and_read_back() {
        let bytes = bundle([0, 1, 2]).to_bytes().unwrap();
        assert_eq!(bytes, bundle([2, 1, 0]).to_bytes().unwrap());
        let read = Bundle::from_bytes(&bytes, "mine").unwrap();
        assert_eq!(read.cubin(&launch("sm_80", 64)), Some(&b"sm_80 64"[..]));
        assert_eq!(read.cubin(&launch("sm_80", 128)), None);
    }

    #[test]
    fn a_cubin_serves_any_values_but_only_its_interface() {
        let (bundle, same) = (bundle([0, 1, 2]), launch("sm_90", 64));
        let with = |name, value| Launch { params: Params(vec![(name, value)]), blocks: 9, ..same.clone() };
        assert!(bundle.cubin(&with("len_q", Value::Int(77))).is_some());
        let revised = Launch { kernel: Kernel { revision: 2, ..same.kernel.clone() }, ..same.clone() };
        for changed in [with("len_k", Value::Int(5)), with("len_q", Value::Divisor(5)), revised] {
            assert!(bundle.cubin(&changed).is_none() && bundle.has_outdated(&changed));
        }
    }

    #[test]
    fn damage_never_passes_for_other_contents() {
        let bundle = bundle([0, 1, 2]);
        let whole = bundle.to_bytes().unwrap();
        for at in 0..whole.len() {
            assert!(refusal(&whole[..at]).contains("mine"));
            let mut flipped = whole.clone();
            flipped[at] ^= 1 << (at % 8);
            assert!(Bundle::from_bytes(&flipped, "mine").ok().is_none_or(|read| read == bundle), "byte {at}");
        }
    }

    #[test]
    fn altered_entries_are_named() {
        let entries = unpack(&bundle([0, 1, 2]).to_bytes().unwrap()).unwrap();
        let cubin = cubin_path(&checksum(b"sm_80 64"));
        for (path, contents, words) in
            [(&cubin[..], "other", "does not match"), (MANIFEST, "format = 2", "has format 2")]
        {
            let mut entries = entries.clone();
            entries.insert(path.to_owned(), contents.into());
            let message =
                refusal(&pack(entries.iter().map(|(path, bytes)| (path.clone(), &bytes[..]))).unwrap());
            assert!(message.contains(path) && message.contains(words), "{message}");
        }
    }

    #[test]
    fn a_header_past_the_limits_is_refused_unread() {
        for (path, size, words) in
            [("../out", 0, "inside the archive"), ("huge", MAX_ENTRY_BYTES + 1, "is over 256 MiB")]
        {
            let mut header = tar::Header::new_ustar();
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_size(size);
            header.set_cksum();
            let message = refusal(&zstd::encode_all(&header.as_bytes()[..], 1).unwrap());
            assert!(message.contains(words), "{message}");
        }
    }
}
