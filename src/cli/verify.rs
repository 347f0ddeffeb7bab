//! `sdpa-tune verify`: the test cases, on the user's GPU.

use std::collections::BTreeMap;

use clap::Args;
use serde_json::{Value, json};

use super::{options::Options, output};
use crate::{
    error::{Result, ensure},
    verify::{Report, Stop, sweep},
};

#[derive(Args, Debug)]
pub struct Arguments {
    /// Run only the checks whose name, family::group::case, contains this
    filter: Option<String>,
}

pub fn run(options: &Options, arguments: &Arguments) -> Result<()> {
    let device = options.require_gpu()?;
    let progress = output::progress(0).with_message("compiling");
    let reports = sweep(&device, arguments.filter.as_deref().unwrap_or_default(), |report, count| {
        progress.set_length(count as u64);
        progress.set_message(report.name.clone());
        progress.inc(1);
    })?;
    progress.finish_and_clear();

    if options.json {
        let checks: Vec<_> = reports.iter().map(as_json).collect();
        output::print_json(&json!({ "gpu": device.name(), "checks": checks }))?;
    } else {
        print_summary(&reports)?;
    }
    let failed = reports.iter().filter(|report| matches!(report.outcome, Err(Stop::Failed(_)))).count();
    ensure!(failed == 0, Driver, "{failed} of {} checks failed on {}", reports.len(), device.name());
    Ok(())
}

/// Each check that did not pass, then a line for each group.
fn print_summary(reports: &[Report]) -> Result<()> {
    let mut groups = BTreeMap::<String, [usize; 3]>::new();
    for Report { name, outcome } in reports {
        let column = match outcome {
            Ok(_) => 0,
            Err(Stop::Failed(why)) => output::print(format_args!("FAILED {name}: {why}")).map(|()| 1)?,
            Err(Stop::Skipped(why)) => output::print(format_args!("skipped {name}: {why}")).map(|()| 2)?,
        };
        groups.entry(name.split("::").take(2).collect::<Vec<_>>().join("::")).or_default()[column] += 1;
    }
    let cells = |(group, counts): (String, [usize; 3])| {
        let [passed, failed, skipped] = counts.map(|count| count.to_string());
        [group, passed, failed, skipped]
    };
    output::print_table(["group", ">passed", ">failed", ">skipped"], groups.into_iter().map(cells))
}

fn as_json(Report { name, outcome }: &Report) -> Value {
    match outcome {
        Ok(it) => json!({ "name": name, "status": "passed", "error": it.error, "tolerance": it.tolerance }),
        Err(Stop::Failed(why)) => json!({ "name": name, "status": "failed", "reason": why }),
        Err(Stop::Skipped(why)) => json!({ "name": name, "status": "skipped", "reason": why }),
    }
}
