//! `sdpa-tune tune`, which is also what runs with no command: tune, store and show the winners.

use std::{collections::HashMap, path::Path, time::Instant};

use serde_json::json;

use super::{
    artifacts::{Artifacts, Pick},
    bundle::{Packer, Reach},
    crew::{Crew, Size},
    gpu::warn_if_unmeasured,
    options::{self, Options},
    output,
    progress::Progress,
    shard::Shard,
    tune_arguments::Arguments,
    tuned::Tuned,
    untimed,
};
use crate::{
    bundle::Bundle,
    db::{Database, Machine, Search},
    error::{Result, ensure},
    tune::{self, Budget, Cause, Limits, Rejection},
    workload::{Workload, suite},
};

pub fn run(options: &Options, arguments: &Arguments) -> Result<()> {
    let budget = arguments.budget.map(|length| Budget { start: Instant::now(), length });
    let (chosen, shard) =
        (arguments.selection.workloads()?, arguments.shard.map_or_else(Shard::of_scheduler, Ok)?);
    if shard != Shard::WHOLE {
        output::note(format_args!("This is shard {shard}."));
    }
    match Crew::gather(options, Size::All)? {
        Ok(crew) => {
            let workloads = shard.select(chosen.map_or_else(|| suite::load("default"), Ok)?);
            measure(options, arguments, crew, &workloads, Limits { budget, candidate: arguments.time_limit })
        }
        Err(absence) => {
            untimed::run(options, arguments, &options.absent_gpu(&absence)?, &absence, chosen, shard)
        }
    }
}

fn measure(
    options: &Options,
    arguments: &Arguments,
    crew: Crew,
    workloads: &[Workload],
    limits: Limits,
) -> Result<()> {
    let (Crew { workers, toolchain, machine }, path) = (crew, options.database_path()?);
    let (target, mut database) = (machine.target(), Database::default());
    // A file that cannot be read or written is better found before the work than after it.
    let earlier_bundle = Artifacts::earlier_bundle(arguments.out(), &target)?;
    Database::update(&path, |held| database = held.clone())?;
    let dispatcher = options::dispatcher_for(target, Some(&machine.gpu), &database)?;

    let (mut lines, mut jobs) = (HashMap::new(), Vec::new());
    // A budget that does not reach all goes first to the shapes that have no record.
    let mut in_turn: Vec<_> =
        workloads.iter().map(|it| (it.clone(), arguments.earlier(&database, &machine, it))).collect();
    in_turn.sort_by_key(|(_, earlier)| earlier.is_some());
    for (workload, earlier) in in_turn {
        let kept = earlier.filter(|(_, it)| it.candidates.search >= arguments.search());
        if let Some((config, record)) = kept {
            lines.insert(workload, Tuned::kept(config, record));
            continue;
        }
        match arguments.job(workload.clone(), &target, &dispatcher) {
            Ok(job) => jobs.push(job),
            Err(cause) => drop(lines.insert(workload.clone(), Tuned::without_winner(workload, cause.into()))),
        }
    }
    if limits.budget.is_some() {
        // The bundle needs them, and after the search no time is left.
        Artifacts::compile(toolchain, &Pick::of_records(lines.values().filter_map(Tuned::record)))?;
        let mut packer = Packer::new(Bundle::default(), &database, Reach::SizesOnly)?;
        packer.keep(&earlier_bundle)?;
        packer.finish(toolchain)?;
    }
    drop((database, dispatcher, earlier_bundle));
    let gpus = match workers.len().min(jobs.len()) {
        0 | 1 => machine.gpu.clone(),
        count => format!("{count} × {}", machine.gpu),
    };
    warn_if_unmeasured(target.arch);
    let deadline = limits.budget.map(|budget| budget.start + budget.length);
    let progress = Progress::new(jobs.len(), deadline);
    let begin = |index: usize| progress.begin(index, &jobs[index].workload);
    let ended = tune::run(workers, toolchain, &jobs, limits, begin, |outcomes| {
        let measured = |(index, outcome): (usize, _)| {
            let line = Tuned::measured(jobs[index].workload.clone(), outcome, &machine);
            progress.end(index, &line, || line.warn_of_rejections(&arguments.configs));
            line
        };
        let finished: Vec<_> = outcomes.into_iter().map(measured).collect();
        let stored =
            Database::update(&path, |database| finished.iter().for_each(|line| line.store(database)));
        lines.extend(finished.into_iter().map(|line| (line.workload.clone(), line)));
        stored
    });
    drop(progress);

    let unreached = if ended.is_ok() {
        Rejection::out_of_time()
    } else {
        Rejection::new(Cause::Untried, "the run failed")
    };
    let line = |workload: &Workload| {
        lines.remove(workload).unwrap_or_else(|| Tuned::without_winner(workload.clone(), unreached.clone()))
    };
    let lines: Vec<_> = workloads.iter().map(line).collect();
    if options.json {
        let shapes: Vec<_> = lines.iter().map(Tuned::json).collect();
        let Machine { gpu, arch, sm_count, nvrtc, .. } = &machine;
        let machine = json!({ "gpu": gpu, "arch": arch, "sm_count": sm_count, "nvrtc": nvrtc });
        output::print_json(&json!({ "measured": true, "measured_on": machine, "shapes": shapes }))?;
    } else {
        output::print_table(
            ["shape", "winner", ">time", ">TFLOP/s", ">GB/s", ">gain"],
            lines.iter().map(Tuned::cells),
        )?;
    }
    ended?;
    summarise(&lines, &gpus, &path, arguments.search());
    let records: Vec<_> = lines.iter().filter_map(Tuned::record).collect();
    if !records.is_empty() {
        let winners = Artifacts::compile(toolchain, &Pick::of_records(records))?;
        let deadline = deadline.filter(|_| arguments.reach() == Reach::Kinds);
        output::note(winners.write(
            arguments.out(),
            &target,
            deadline.map_or(arguments.reach(), Reach::KindsBy),
        )?);
    }
    let failed = lines.iter().filter(|line| line.record().is_none() && !line.is_untried()).count();
    ensure!(failed == 0, Unsupported, "found no winner for {}, as shown", output::count(failed, "shape"));
    Ok(())
}

fn summarise(lines: &[Tuned], gpus: &str, path: &Path, asked: Search) {
    let count = |counts: &dyn Fn(&Tuned) -> bool| lines.iter().filter(|line| counts(line)).count();
    let shapes = |count| output::count(count, "shape");
    let (kept, untried) = (count(&Tuned::is_kept), count(&Tuned::is_untried));
    let tuned = count(&|line| line.record().is_some()) - kept;
    output::note(format_args!("Tuned {} on {gpus} into {}.", shapes(tuned), path.display()));
    if kept > 0 {
        output::note(format_args!("Kept {} from earlier runs; --again tunes those too.", shapes(kept)));
    }
    let hurried = count(&|line| line.record().is_some_and(|record| record.candidates.search < asked));
    if hurried + untried > 0 {
        output::note(format_args!(
            "The budget cut the search short for {}, and did not reach {untried}; run this again to go on, with no --again.",
            shapes(hurried)
        ));
    }
}
