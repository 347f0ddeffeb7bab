//! `sdpa-tune merge`: the records of many databases in one.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::{options::Options, output};
use crate::{db::Database, error::Result};

/// The result goes to --db, whose own records take part. Of two records of one problem on one kind of
/// GPU it keeps a usable one, then one of this release's templates, then the faster, so the order of
/// the files does not matter. If any file cannot be read, nothing is written.
#[derive(Args, Debug)]
#[group(skip)]
pub struct Arguments {
    /// The databases to take records from
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

pub fn run(options: &Options, arguments: &Arguments) -> Result<()> {
    let (path, mut incoming) = (options.database_path()?, Database::default());
    for file in &arguments.files {
        let database = Database::read(file)?;
        if database.records().len() == 0 {
            tracing::warn!("{} has no records", file.display());
        }
        incoming.merge(&database);
    }
    let (mut records, mut added, mut replaced) = (0, 0, 0);
    Database::update(&path, |database| {
        let before = database.clone();
        database.merge(&incoming);
        records = database.records().len();
        added = records - before.records().len();
        replaced = before.records().filter(|record| !database.contains(record)).count();
    })?;
    let file = path.display().to_string();
    if options.json {
        let summary = json!({ "file": file, "records": records, "added": added, "replaced": replaced });
        return output::print_json(&summary);
    }
    let records = output::count(records, "record");
    output::print(format_args!("{file} holds {records}: {added} added and {replaced} replaced."))
}
