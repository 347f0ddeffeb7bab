//! A suite that running programs add their calls to. It is only ever appended to, under a lock.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::Mutex,
};

use crate::{
    error::{Error, Result, error},
    kind::Kind,
    problem::{DType, Problem},
    threads::lock,
    workload::{LengthPattern, Mask, Outline, Workload, suite},
};

/// Calls that differ only in their sizes keep them exactly, up to this many.
const MAX_EXACT_SIZES: usize = 8;
const HEADER: &str = "# The shapes that a program used. Tune them with `sdpa-tune --suite THIS_FILE`.\n";

/// Threads and processes may share its file.
#[derive(Debug)]
pub struct Recorder {
    path: PathBuf,
    /// What the file had when it was last read.
    known: Mutex<Vec<Workload>>,
}

impl Recorder {
    /// Creates the file, or checks that it is a suite.
    pub fn new(path: &Path) -> Result<Self> {
        let mut recorder = Self { path: path.to_owned(), known: Mutex::default() };
        recorder.known = Mutex::new(recorder.open()?.1);
        Ok(recorder)
    }

    /// Makes sure that a bundle of the suite covers this problem. `pattern` is what its mask
    /// holds, as a suite spells that. `key_offsets` are those of a packed batch, or the running sums of
    /// a cache's lengths, or empty if they are not known. A
    /// problem with a size of 0 has nothing to tune, and is left out.
    pub fn add(&self, problem: &Problem, pattern: Option<&str>, key_offsets: &[i64]) -> Result<()> {
        if problem.is_empty() || problem.sequences() == 0 {
            return Ok(());
        }
        let pattern = pattern.map(str::parse::<Mask>).transpose()?.and_then(|mask| mask.tensor);
        let call = Workload::exact(problem, pattern)?;
        let mut known = lock(&self.known);
        if missing_entry(&call, &known).is_none() {
            return Ok(());
        }
        // Another process may have added it since.
        let mut file;
        (file, *known) = self.open()?;
        if let Some(entry) = missing_entry(&call, &known) {
            let entry = with_nearest_lengths(entry, key_offsets);
            append(&mut file, &table_of(&entry)?).map_err(|cause| self.refusal(cause))?;
            known.push(entry);
        }
        Ok(())
    }

    /// The file, locked until it is dropped, and its workloads.
    fn open(&self) -> Result<(File, Vec<Workload>)> {
        let read = || -> io::Result<(File, Vec<u8>)> {
            let (mut file, mut bytes) =
                (File::options().read(true).append(true).create(true).open(&self.path)?, Vec::new());
            file.lock()?;
            let found = file.metadata()?;
            if !found.is_file() || found.len() > suite::MAX_BYTES {
                return Err(io::Error::other(format!(
                    "it is not a plain file of up to {} MiB",
                    suite::MAX_BYTES >> 20
                )));
            }
            file.read_to_end(&mut bytes)?;
            if bytes.is_empty() {
                append(&mut file, &format!("{HEADER}format = {}\n", suite::FORMAT))?;
            }
            Ok((file, bytes))
        };
        let (file, mut bytes) = read().map_err(|cause| self.refusal(cause))?;
        // What we append must leave a suite. This one is too large for any GPU, so it hides no recorded one.
        let probe = Workload::from(Outline::new(DType::Bf16, [1, 1 << 14, 1 << 14, 1 << 10]));
        bytes.extend(table_of(&probe)?.bytes());
        let mut workloads = suite::parse(&bytes, "the file").map_err(|cause| self.refusal(cause))?;
        workloads.retain(|workload| *workload != probe);
        Ok((file, workloads))
    }

    fn refusal(&self, reason: impl std::fmt::Display) -> Error {
        error!(File, "cannot record to {}: {reason}; name another file", self.path.display())
    }
}

/// Offsets that are malformed or unknown leave the pattern that the sizes suggest.
fn with_nearest_lengths(entry: Workload, key_offsets: &[i64]) -> Workload {
    let length = |ends: &[i64]| u32::try_from(ends[1].checked_sub(ends[0])?).ok();
    let lengths: Option<Vec<_>> = key_offsets.windows(2).map(length).collect();
    match lengths.filter(|it| it.len() == entry.batch as usize) {
        Some(lengths) => {
            let pattern = LengthPattern::nearest(&lengths, entry.len_k);
            entry
                .with_length_pattern(pattern)
                .with_keys_in_use(lengths.into_iter().fold(0, u32::saturating_add))
        }
        None => entry,
    }
}

/// What a suite lacks to stand for `call`: the shortest spelling of its kind.
///
/// Sizes that keep changing are rounded up to a power of two. A call that short keys cannot spell is kept as it is,
/// and then stands for all of its kind that round alike. So the suite stays short. A packed batch is never rounded,
/// as that would change its mean length: it stands for those near it.
fn missing_entry(call: &Workload, known: &[Workload]) -> Option<Workload> {
    let kind = Kind::of(&call.problem().ok()?);
    let is_of_kind = |it: &Workload| it.problem().is_ok_and(|problem| Kind::of(&problem) == kind);
    let unsized_outline = |it: &Outline| Outline { packing: None, batch: 0, len_q: 0, len_k: 0, ..*it };
    let alike: Vec<_> =
        known.iter().filter(|it| unsized_outline(it) == unsized_outline(call) && is_of_kind(it)).collect();
    if call.packing.is_some() {
        let own = || Some(call.shortened()).filter(is_of_kind).unwrap_or_else(|| call.clone());
        return (!alike.iter().any(|it| is_packed_alike(it, call))).then(own);
    }
    let is_changing = alike.len() >= MAX_EXACT_SIZES && !alike.iter().any(|it| ***it == **call);
    let bucket = |it: &Outline| {
        let [batch, len_q, len_k] = [it.batch, it.len_q, it.len_k].map(u32::next_power_of_two);
        match it.is_decoding() {
            _ if is_changing => Outline { batch, len_q, len_k, ..*it },
            true => Outline { len_k, ..*it },
            false => *it,
        }
    };
    match Workload::from(bucket(call)) {
        rounded if is_of_kind(&rounded) => Some(rounded).filter(|it| !alike.contains(&it)),
        rounded => (!alike.iter().any(|it| bucket(it) == *rounded)).then(|| call.clone()),
    }
}

/// Within a doubling in rows and in mean length. The longest sequence changes more from batch to batch.
fn is_packed_alike(one: &Outline, other: &Outline) -> bool {
    let sizes = |it: &Outline| {
        let ([queries, keys], sequences) = (it.rows().map(f64::from), f64::from(it.batch));
        let [len_q, len_k] = [it.len_q, it.len_k].map(|longest| f64::from(longest).sqrt());
        // No kernel on a cache depends on the keys in use.
        [queries, queries / sequences, if it.page.is_some() { 1.0 } else { keys / sequences }, len_q, len_k]
    };
    sizes(one).into_iter().zip(sizes(other)).all(|(one, other)| one <= 2.0 * other && other <= 2.0 * one)
}

fn table_of(workload: &Workload) -> Result<String> {
    let mut keys =
        toml::to_string(workload).map_err(|cause| error!(File, "cannot spell {workload}: {cause}"))?;
    if *workload != workload.shortened() {
        // In one line, where the serializer gives a call and its strides tables of their own.
        let pattern = workload.mask.tensor.map(|it| format!("mask = \"{it}\"\n")).unwrap_or_default();
        let lengths =
            workload.packing.map(|it| format!("lengths = \"{}\"\n", it.pattern)).unwrap_or_default();
        keys = format!("call = {}\n{pattern}{lengths}", workload.problem()?);
    }
    Ok(format!("\n[[problem]]\n{keys}"))
}

/// All of it, or none.
fn append(file: &mut File, text: &str) -> io::Result<()> {
    let before = file.metadata()?.len();
    file.write_all(text.as_bytes()).or_else(|cause| file.set_len(before).and(Err(cause)))
}

#[cfg(test)]
mod tests;
