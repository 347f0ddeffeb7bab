//! A database as its file has it: the records, and the comments that people added.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use serde::{Deserialize, de::IgnoredAny};

use super::{Database, FORMAT, Key, MAX_BYTES, Record, comments::Comments, key};
use crate::{
    error::{Result, ensure},
    files,
};

/// The first line, unless the file has comments of its own there.
pub(super) const BANNER: &str = "# Measured and written by sdpa-tune.";

/// Calls `each` with every record, or none for another part of the file, and with that part's text.
pub(super) fn parse(bytes: &[u8], name: &str, mut each: impl FnMut(Option<Record>, &str)) -> Result<()> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Part {
        #[serde(rename = "format")]
        _format: Option<IgnoredAny>,
        #[serde(default)]
        record: Vec<Record>,
    }
    let text = files::as_utf8(bytes, name)?;
    // As `touch` and `mktemp` leave it.
    if text.trim().is_empty() {
        return Ok(());
    }
    let has_format = files::check_format(text, name, FORMAT)?.is_some();
    for part in files::parse_parts(text, name) {
        let (Part { mut record, .. }, part) = part?;
        each(record.pop(), part.with_its_comments());
    }
    ensure!(has_format, File, "{name}, line 1: missing field `format`; start with `format = {FORMAT}`");
    Ok(())
}

#[derive(Default)]
pub struct DatabaseFile {
    pub database: Database,
    head: Comments,
    comments: BTreeMap<Key, Comments>,
}

impl DatabaseFile {
    pub fn read(path: &Path) -> Result<Self> {
        let mut file = Self::default();
        parse(&files::read_limited(path, MAX_BYTES)?, &path.display().to_string(), |record, text| {
            if text.contains('#') {
                let held =
                    record.as_ref().map_or(&mut file.head, |it| file.comments.entry(key(it)).or_default());
                held.append(Comments::of(text));
            }
            record.into_iter().for_each(|record| file.database.keep_better(Arc::new(record)));
        })?;
        Ok(file)
    }

    /// Reads the file, changes it and replaces it, while other processes wait to do the same. A
    /// file that does not parse is left as it is.
    pub fn update(path: &Path, change: impl FnOnce(&mut Self)) -> Result<()> {
        let _turn = files::lock(path)?;
        let mut file = if files::is_absent(path) { Self::default() } else { Self::read(path)? };
        change(&mut file);
        files::write_atomically(path, file.text(path)?.as_bytes())
    }

    /// Adds another file's records, each with its comments, also where the record that is here is better.
    pub fn merge(&mut self, other: Self) {
        self.database.merge(&other.database);
        for (key, comments) in other.comments {
            self.comments.entry(key).or_default().merge(comments);
        }
    }

    /// What would be written to `path`.
    pub fn text(&self, path: &Path) -> Result<String> {
        let mut text = if self.head.is_empty() { format!("{BANNER}\n") } else { String::new() };
        self.head.write_around(&format!("format = {FORMAT}"), &mut text);
        for (key, record) in &self.database.0 {
            text.push('\n');
            match self.comments.get(key) {
                Some(comments) => comments.write_around(&record.to_string(), &mut text),
                None => text += &record.to_string(),
            }
            ensure!(
                text.len() as u64 <= MAX_BYTES,
                File,
                "{} would be over {} MiB, and is left as it was; name another with --db",
                path.display(),
                MAX_BYTES >> 20
            );
        }
        Ok(text)
    }
}
