//! `sdpa-tune report`: a database as one HTML page that needs no other file.

mod charts;

use std::{collections::BTreeMap, path::PathBuf};

use charts::{Chart, Point};
use clap::Args;
use serde::Serialize;
use tera::{Context, Tera};

use super::{options::Options, output};
use crate::{
    db::{Database, Record},
    error::{Result, ensure, error},
    files,
    kernels::Config,
};

/// Tera escapes every value that a template of this name is given.
const PAGE: (&str, &str) = ("page.html", include_str!("page.html"));
const PAGE_START: &str = "<!doctype html>\n<!-- Written by sdpa-tune. -->";
/// More than the tuner fits in a database. Their page takes 2 GiB to make.
const MAX_RECORDS: usize = 500_000;
/// The gain that fills its bar.
const FULL_GAIN: f64 = 1.5;
/// The multiple of the winner's time at the far end of a spread's scale.
const FULL_SPREAD: f64 = 4.0;

/// It shows the records of --db, of the architecture that --gpu names or of all. Until you have any
/// records of your own, it shows the shipped ones.
#[derive(Args, Debug)]
#[group(skip)]
pub struct Arguments {
    /// The page to write
    #[arg(long, value_name = "FILE", default_value = "out/report.html")]
    out: PathBuf,
}

#[derive(Serialize)]
struct Section {
    gpu: String,
    facts: Vec<Fact>,
    charts: Vec<Chart>,
    rows: Vec<Row>,
    rejections: Vec<Rejected>,
    /// Records that dispatch skips, and why.
    unusable: Vec<Fact>,
}

#[derive(Serialize)]
struct Fact {
    name: String,
    value: String,
}

#[derive(Serialize)]
struct Rejected {
    cause: String,
    count: u64,
    meaning: &'static str,
}

#[derive(Serialize)]
struct Row {
    shape: String,
    config: String,
    time: String,
    rate: String,
    traffic: String,
    gain: String,
    gain_percent: f64,
    runner_up: String,
    /// Where the quartiles and the slowest lie on the scale, in percent.
    spread: Option<[f64; 4]>,
    candidates: String,
}

pub fn run(options: &Options, arguments: &Arguments) -> Result<()> {
    let own = options.database()?;
    let (database, name) = if own.records().len() > 0 || options.names_database() {
        (&own, options.database_path()?.display().to_string())
    } else {
        (Database::shipped()?, "the shipped database".to_owned())
    };
    let arch = options.gpu.as_ref().map(|gpu| gpu.arch);
    let is_wanted = |record: &&Record| arch.is_none_or(|arch| arch == record.measured_on.arch);
    let records: Vec<_> = database.records().filter(is_wanted).collect();
    let of_arch = arch.map_or(String::new(), |arch| format!(" of {arch}"));
    ensure!(
        !records.is_empty(),
        Invalid,
        "{name} has no records{of_arch}; tune first, or name another with --db"
    );
    ensure!(
        records.len() <= MAX_RECORDS,
        Invalid,
        "{name} has over {MAX_RECORDS} records{of_arch}, more than a page shows; split it"
    );

    files::check_replaceable(&arguments.out, PAGE_START.as_bytes(), "report")?;
    files::write_atomically(&arguments.out, page(&name, &records)?.as_bytes())?;
    let file = arguments.out.display().to_string();
    if options.json {
        return output::print_json(&serde_json::json!({ "file": file, "records": records.len() }));
    }
    output::print(format_args!("{file} shows {} of {name}.", output::count(records.len(), "record")))
}

/// `records` are in a database's order, so those of one GPU are together.
fn page(name: &str, records: &[&Record]) -> Result<String> {
    let same_gpu = |one: &&Record, other: &&Record| {
        (one.measured_on.arch, &one.measured_on.gpu) == (other.measured_on.arch, &other.measured_on.gpu)
    };
    let mut context = Context::new();
    context.insert("name", name);
    context.insert("release", env!("CARGO_PKG_VERSION"));
    context.insert("sections", &records.chunk_by(same_gpu).map(Section::of).collect::<Result<Vec<_>>>()?);
    let mut tera = Tera::new();
    let page = tera.add_raw_templates([PAGE]).and_then(|()| tera.render(PAGE.0, &context));
    page.map_err(|cause| error!(File, "cannot make the page: {cause}"))
}

impl Section {
    fn of(records: &[&Record]) -> Result<Self> {
        let (mut points, mut rows, mut unusable) = (Vec::new(), Vec::new(), Vec::new());
        let (mut gains, mut rejected) = (Vec::new(), BTreeMap::<_, u64>::new());
        for record in records {
            let config = match record.checked() {
                Ok((_, config)) => config,
                Err(cause) => {
                    unusable.push(Fact::new(&record.workload, cause));
                    continue;
                }
            };
            let rate = output::teraflops(record.workload.flops(), record.time_us);
            rows.push(Row::of(record, &config, rate));
            let rate = output::gigabytes_a_second(&record.workload, record.time_us).unwrap_or(rate);
            points.push(Point { workload: record.workload.clone(), family: config.family().name(), rate });
            gains.extend(record.gain());
            for (cause, &count) in &record.candidates.rejected {
                *rejected.entry(cause).or_default() += u64::from(count);
            }
        }

        let mut facts = vec![Fact::new(if rows.len() == 1 { "shape" } else { "shapes" }, rows.len())];
        if let Some(most) = gains.iter().copied().reduce(f64::max) {
            let mean = (gains.iter().map(|gain| gain.ln()).sum::<f64>() / gains.len() as f64).exp();
            facts.push(Fact::new("mean gain over the default", format_args!("×{mean:.3}")));
            facts.push(Fact::new("largest gain", format_args!("×{most:.3}")));
        }
        let timed = records.iter().map(|record| u64::from(record.candidates.timed)).sum();
        let older = records.iter().filter(|record| record.is_stale()).count();
        let counts = [
            ("candidates timed", timed),
            ("rejected", rejected.values().sum()),
            ("measured on other kernels", older as u64),
        ];
        facts
            .extend(counts.into_iter().filter(|&(_, count)| count > 0).map(|(name, it)| Fact::new(name, it)));

        let machine = &records[0].measured_on;
        Ok(Self {
            gpu: format!("{} ({}, {} SMs)", machine.gpu, machine.arch, machine.sm_count),
            facts,
            charts: charts::all(&points)?,
            rows,
            rejections: rejected
                .into_iter()
                .map(|(cause, count)| Rejected { cause: cause.clone(), count, meaning: meaning(cause) })
                .collect(),
            unusable,
        })
    }
}

impl Fact {
    fn new(name: impl ToString, value: impl ToString) -> Self {
        Self { name: name.to_string(), value: value.to_string() }
    }
}

impl Row {
    fn of(record: &Record, config: &Config, rate: f64) -> Self {
        let Record { workload, time_us, runner_up_us, candidates, .. } = record;
        let percent = |share: f64| if share > 0.0 { (1e3 * share.min(1.0)).round() / 10.0 } else { 0.0 };
        let place = |us: f64| percent((us / time_us).log(FULL_SPREAD));
        let timed = candidates.spread_us.map(|[_, _, median, _, slowest]| {
            format!(
                "{} timed: median ×{:.2}, slowest ×{:.2}",
                candidates.timed,
                median / time_us,
                slowest / time_us
            )
        });
        let rejected = candidates.rejected.iter().map(|(cause, count)| format!("{count} {cause}"));
        Self {
            shape: workload.to_string(),
            config: config.to_string(),
            time: output::time(*time_us),
            traffic: output::gigabytes_a_second(workload, *time_us)
                .map_or(String::new(), |it| format!("{it:.0}")),
            rate: format!("{rate:.1}"),
            gain: record.gain().map_or("-".to_owned(), |gain| format!("×{gain:.3}")),
            gain_percent: record.gain().map_or(0.0, |gain| percent((gain - 1.0) / (FULL_GAIN - 1.0))),
            runner_up: runner_up_us
                .map_or("-".to_owned(), |us| format!("{:+.1}%", 100.0 * (us / time_us - 1.0))),
            spread: candidates.spread_us.map(|[_, rest @ ..]| rest.map(place)),
            candidates: timed.into_iter().chain(rejected).collect::<Vec<_>>().join("; "),
        }
    }
}

/// A file may name causes that this release does not know.
fn meaning(cause: &str) -> &'static str {
    match cause {
        "unsupported" => "The config is illegal for the shape",
        "spills" => "Its registers spill to memory",
        "serialized" => "The assembler serialised its products, or ignored its register counts",
        "out-of-memory" => "The GPU had too little free memory",
        "does-not-compile" => "NVRTC refused it",
        "wrong" => "Its result was too far from the reference",
        "faults" => "It crashed the GPU's context",
        "hangs" => "It ran past the time limit",
        "failed" => "The driver refused to load or launch it",
        _ => "",
    }
}
