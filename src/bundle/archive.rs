//! A zstd-compressed tar whose large entries are unpacked only when they are asked for.
//!
//! The first zstd frame holds the entries that every reader needs. Each later entry has a frame of its
//! own, and a skippable frame at the end seals all before it with a hash. To `tar` this is one
//! ordinary archive, and an ordinary archive is read too, only all at once.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    io::{self, Read, Write},
    ops::Range,
    sync::Arc,
};

use super::{MAX_ENTRY_BYTES, MAX_UNPACKED_BYTES};

/// How every zstd frame starts.
pub const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
/// The start of a skippable frame of 32 bytes.
const SEAL: [u8; 8] = [0x50, 0x2a, 0x4d, 0x18, 32, 0, 0, 0];
const BLOCK: usize = 512;

pub type Entries = BTreeMap<String, Vec<u8>>;

/// An entry's contents, or where they lie.
#[derive(Clone)]
pub enum Stored {
    Plain(Vec<u8>),
    Frame(Arc<Cow<'static, [u8]>>, Range<usize>),
}

impl Stored {
    /// `None` if the frame holds another entry than `path`.
    pub fn contents(&self, path: &str) -> io::Result<Option<Cow<'_, [u8]>>> {
        Ok(match self {
            Self::Plain(contents) => Some(contents.into()),
            Self::Frame(file, range) => unpack(&file[range.clone()])?.remove(path).map(Cow::Owned),
        })
    }
}

/// The entries that are unpacked at once, and the frames of the others in order.
pub fn open(file: Cow<'static, [u8]>) -> io::Result<(Entries, Vec<Stored>)> {
    let sealed = file.split_last_chunk().and_then(|(rest, hash)| Some((rest.strip_suffix(&SEAL)?, hash)));
    let Some((body, hash)) = sealed else { return Ok((unpack(&file)?, Vec::new())) };
    if blake3::hash(body) != *hash {
        return Err(io::Error::other("it does not match its checksum"));
    }
    let (mut frames, mut start) = (Vec::new(), 0);
    while start < body.len() {
        let size = zstd::zstd_safe::find_frame_compressed_size(&body[start..]);
        let size = size.map_err(|code| io::Error::other(zstd::zstd_safe::get_error_name(code)))?;
        check_total((frames.len() * 2 * BLOCK) as u64)?;
        frames.push(start..start + size);
        start += size;
    }
    let first = unpack(&body[frames.first().cloned().unwrap_or_default()])?;
    let file = Arc::new(file);
    Ok((first, frames.into_iter().skip(1).map(|range| Stored::Frame(file.clone(), range)).collect()))
}

/// The same entries always give the same bytes.
pub struct Writer {
    file: Vec<u8>,
    unpacked_bytes: u64,
}

impl Writer {
    pub fn new(first: &[(&str, &[u8])]) -> io::Result<Self> {
        let mut writer = Self { file: Vec::new(), unpacked_bytes: 0 };
        writer.add_frame(first)?;
        Ok(writer)
    }

    pub fn add_frame(&mut self, entries: &[(&str, &[u8])]) -> io::Result<()> {
        let mut blocks = Vec::new();
        for &(path, contents) in entries {
            admit(path, contents.len() as u64, &mut self.unpacked_bytes)?;
            let mut header = tar::Header::new_ustar();
            header.set_path(path)?;
            header.set_size(contents.len() as u64);
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(0);
            header.set_cksum();
            blocks.extend_from_slice(header.as_bytes());
            blocks.extend_from_slice(contents);
            blocks.resize(blocks.len().next_multiple_of(BLOCK), 0);
        }
        self.compress(&blocks)
    }

    pub fn finish(mut self) -> io::Result<Vec<u8>> {
        self.compress(&[0; 2 * BLOCK])?;
        let hash = blake3::hash(&self.file);
        self.file.extend(SEAL.iter().chain(hash.as_bytes()));
        Ok(self.file)
    }

    fn compress(&mut self, blocks: &[u8]) -> io::Result<()> {
        let mut encoder = zstd::Encoder::new(&mut self.file, 12)?;
        encoder.include_checksum(true)?;
        encoder.set_pledged_src_size(Some(blocks.len() as u64))?;
        encoder.write_all(blocks)?;
        encoder.finish().map(drop)
    }
}

/// Counts an entry against the limits, alike in writing and in reading.
pub fn admit(path: &str, size: u64, total: &mut u64) -> io::Result<()> {
    if size > MAX_ENTRY_BYTES {
        return Err(io::Error::other(format!("{path} is over {} MiB", MAX_ENTRY_BYTES >> 20)));
    }
    *total += size + 2 * BLOCK as u64;
    check_total(*total)
}

fn check_total(bytes: u64) -> io::Result<()> {
    if bytes > MAX_UNPACKED_BYTES {
        return Err(io::Error::other(format!("it unpacks to over {} MiB", MAX_UNPACKED_BYTES >> 20)));
    }
    Ok(())
}

/// Into memory: no path in the archive ever reaches the file system.
pub fn unpack(bytes: &[u8]) -> io::Result<Entries> {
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
        let mut contents = Vec::with_capacity(entry.size() as usize);
        entry.read_to_end(&mut contents)?;
        if entries.insert(path.clone(), contents).is_some() {
            return Err(io::Error::other(format!("{path:?} is there twice")));
        }
    }
    // zstd checks its own checksum, which covers the manifest, only at the very end.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(entries)
}
