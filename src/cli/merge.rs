//! `sdpa-tune merge`: the records of many databases in one.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::{options::Options, output};
use crate::{
    db::{DatabaseFile, MAX_BYTES},
    error::Result,
};

/// The result goes to --db, whose own records take part. Of two records of one problem on one kind of
/// GPU it keeps a usable one, then one of this release's kernels, then the faster, so the order of
/// the files does not matter. A record's comments come with it. If any file cannot be read, nothing is written.
#[derive(Args, Debug)]
#[group(skip)]
pub struct Arguments {
    /// The databases to take records from
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

pub fn run(options: &Options, arguments: &Arguments) -> Result<()> {
    let (path, mut incoming, mut unchecked_bytes) = (options.database_path()?, DatabaseFile::default(), 0);
    for file in &arguments.files {
        let read = DatabaseFile::read(file)?;
        if read.database.records().len() == 0 {
            tracing::warn!("{} has no records", file.display());
        }
        incoming.merge(read);
        // Many files could fill the memory before their sum was refused.
        unchecked_bytes += file.metadata().map_or(0, |file| file.len());
        if unchecked_bytes > MAX_BYTES / 2 {
            unchecked_bytes = 0;
            incoming.text(&path)?;
        }
    }
    let (mut records, mut added, mut replaced) = (0, 0, 0);
    DatabaseFile::update(&path, |file| {
        let before = file.database.clone();
        file.merge(incoming);
        records = file.database.records().len();
        added = records - before.records().len();
        replaced = before.records().filter(|record| !file.database.contains(record)).count();
    })?;
    let file = path.display().to_string();
    if options.json {
        let summary = json!({ "file": file, "records": records, "added": added, "replaced": replaced });
        return output::print_json(&summary);
    }
    let records = output::count(records, "record");
    output::print(format_args!("{file} holds {records}: {added} added and {replaced} replaced."))
}
