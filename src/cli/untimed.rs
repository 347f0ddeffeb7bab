//! What the tuning command does where the GPU is absent: all but measure.

use std::collections::HashSet;

use serde_json::json;

use super::{
    artifacts::{Artifacts, Pick},
    bundle::Reach,
    gpu::{Gpu, warn_if_unmeasured},
    options::{self, Options},
    output,
    shard::Shard,
    tune_arguments::Arguments,
};
use crate::{
    db::Database,
    error::{Error, Result},
    plan::{Constant, Kernel},
    tune::Built,
    workload::{Workload, suite},
};

/// As many as compile in about a minute on two cores.
const MOST_KERNELS: usize = 32;

/// `absence` says why there is no GPU, and `chosen` is what the command line asked for.
pub fn run(
    options: &Options,
    arguments: &Arguments,
    gpu: &Gpu,
    absence: &Error,
    chosen: Option<Vec<Workload>>,
    shard: Shard,
) -> Result<()> {
    let arch = gpu.target.arch;
    warn_if_unmeasured(arch);
    // Of one GPU: the named one if it has any, or else the first of its architecture.
    let (shipped, none) = (Database::shipped()?, Database::default());
    let of_arch = || shipped.records().filter(|record| record.measured_on.arch == arch);
    let name = gpu.name(&none)?.or_else(|| of_arch().map(|record| record.measured_on.gpu.as_str()).min());
    let shipped = of_arch().filter(|record| Some(record.measured_on.gpu.as_str()) == name);
    // Given configs are only shown to compile. All of their kinds would take many minutes.
    let reach = if arguments.configs.is_empty() { arguments.reach() } else { Reach::SizesOnly };
    let (what, picks) = match (chosen, Pick::of_records(shipped)) {
        (None, winners) if arguments.configs.is_empty() && !winners.is_empty() => {
            let all = winners.len();
            let sample = covering_sample(winners, MOST_KERNELS);
            (format!("{} of the {all} shipped winners", sample.len()), sample)
        }
        (chosen, _) if !arguments.configs.is_empty() => {
            let workloads = chosen.map_or_else(|| suite::load("default"), Ok)?;
            let pairs =
                workloads.iter().flat_map(|it| arguments.configs.iter().map(move |config| (it, config)));
            let picks = pairs
                .map(|(workload, config)| Pick::of_config(workload.clone(), config.clone(), &gpu.target));
            ("the given configs".to_owned(), picks.collect::<Result<_>>()?)
        }
        (Some(workloads), _) => ("what dispatch picks".to_owned(), dispatched(options, gpu, workloads)?),
        (None, _) => {
            let picks = dispatched(options, gpu, suite::load("default")?)?;
            let what = format!("a sample of what dispatch picks, as no measurements of {arch} are shipped");
            (what, covering_sample(picks, MOST_KERNELS))
        }
    };
    Artifacts::earlier_bundle(arguments.out(), &gpu.target)?;
    let artifacts = Artifacts::compile(gpu.toolchain()?, &shard.select(picks))?;
    let written = artifacts.write(arguments.out(), &gpu.target, reach)?;

    if options.json {
        let shape = |(pick, built): &(Pick, Built)| {
            let (shape, config) = (pick.workload.to_string(), pick.config.to_string());
            json!({ "shape": shape, "problem": pick.workload, "config": config, "resources": built.resources() })
        };
        let shapes: Vec<_> = artifacts.built.iter().map(shape).collect();
        output::print_json(&json!({ "measured": false, "reason": absence.to_string(), "shapes": shapes }))?;
    } else {
        let cells = |(pick, built): &(Pick, Built)| {
            let resources = built.resources();
            [
                pick.workload.to_string(),
                pick.config.to_string(),
                resources.registers.to_string(),
                output::size(resources.shared_bytes.into()),
            ]
        };
        output::print_table(
            ["shape", "config", ">registers", ">shared memory"],
            artifacts.built.iter().map(cells),
        )?;
    }
    output::note(format_args!("Compiled {what}. {written}\nMeasured nothing: {absence}."));
    Ok(())
}

fn dispatched(options: &Options, gpu: &Gpu, workloads: Vec<Workload>) -> Result<Vec<Pick>> {
    // With the GPU this command would have created the database, so it need not exist.
    let user = options.database_or_empty()?;
    let dispatcher = options::dispatcher_for(gpu.target, gpu.name(&user)?, &user)?;
    workloads.into_iter().map(|workload| Pick::of_dispatch(workload, &dispatcher)).collect()
}

/// The picks that need at most `most_kernels` kernels between them. Those kernels are chosen in turn
/// for the most values of constants that none before has, so the same picks give the same sample.
fn covering_sample(mut picks: Vec<Pick>, most_kernels: usize) -> Vec<Pick> {
    fn kernels(pick: &Pick) -> impl Iterator<Item = &Kernel> {
        pick.program.launches().map(|launch| &launch.kernel)
    }
    fn traits(pick: &Pick) -> impl Iterator<Item = (&'static str, (&'static str, Constant))> {
        kernels(pick).flat_map(|kernel| kernel.constants.iter().map(|&constant| (kernel.name, constant)))
    }
    let (mut covered, mut sample) = (HashSet::new(), HashSet::<Kernel>::new());
    loop {
        let missing = |pick: &Pick| kernels(pick).filter(|kernel| !sample.contains(kernel)).count();
        let affordable =
            picks.iter().filter(|pick| (1..=most_kernels - sample.len()).contains(&missing(pick)));
        let novelty = |pick: &&Pick| traits(pick).filter(|it| !covered.contains(it)).count();
        let Some(next) = affordable.max_by_key(novelty) else { break };
        covered.extend(traits(next));
        sample.extend(kernels(next).cloned());
    }
    picks.retain(|pick| kernels(pick).all(|kernel| sample.contains(kernel)));
    picks
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        arch::{Arch, Target},
        kernels,
    };

    #[test]
    fn a_small_sample_still_has_every_head_dim_and_a_large_one_has_all() {
        let target = Target::typical(Arch::SM_90);
        let pick = |workload: Workload| {
            let config = kernels::default_config(&workload.problem().unwrap(), &target).unwrap();
            Pick::of_config(workload, config, &target).unwrap()
        };
        let picks: Vec<_> = suite::load("dense").unwrap().into_iter().map(pick).collect();
        assert_eq!(covering_sample(picks.clone(), 100).len(), picks.len());

        let sample = covering_sample(picks, 4);
        let kernels: HashSet<_> =
            sample.iter().flat_map(|pick| pick.program.launches()).map(|it| &it.kernel).collect();
        let head_dims: HashSet<_> = sample.iter().map(|pick| pick.workload.head_dim).collect();
        assert_eq!((kernels.len(), head_dims.len()), (4, 3));
    }
}
