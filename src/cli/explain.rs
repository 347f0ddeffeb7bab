//! `sdpa-tune explain`: what dispatch picks, and why.

use serde_json::json;

use super::{options::Options, output};
use crate::{
    db::Choice,
    error::Result,
    kernels::{Family, families_for},
    plan::Step,
    workload::Grid,
};

pub fn run(options: &Options, grid: &Grid) -> Result<()> {
    let (workload, gpu) = (grid.one_workload()?, options.find_gpu()?);
    let (problem, dispatcher) = (workload.problem()?, options.dispatcher(&gpu)?);
    let choice = dispatcher.lookup(&problem, None)?;
    let Choice { config, origin, program } = &*choice;

    let device = match &gpu.device {
        Ok(device) => format!("{}, {}", device.name(), gpu.target.arch),
        Err(_) => format!("{} with {} SMs assumed, as it is not here", gpu.target.arch, gpu.target.sm_count),
    };
    let steps: Vec<_> = program.steps.iter().map(describe).collect();
    let others = families_for(&problem).filter(|family| family.name() != config.family().name());
    let if_forced = |family: &'static dyn Family| match dispatcher.lookup(&problem, Some(family)) {
        Ok(choice) => format!("{}, from {}", choice.config, choice.origin),
        Err(cause) => format!("{} is unsupported, because {cause}", family.name()),
    };
    let others: Vec<_> = others.map(if_forced).collect();

    if options.json {
        return output::print_json(&json!({
            "shape": workload.to_string(),
            "problem": workload,
            "gpu": device,
            "config": config.to_string(),
            "origin": origin.to_string(),
            "exact": origin.is_exact(),
            "steps": steps,
            "workspace_bytes": program.workspace_bytes,
            "other_families": others,
        }));
    }
    let lines = [
        ("shape", workload.to_string()),
        ("GPU", device),
        ("config", config.to_string()),
        ("from", origin.to_string()),
        ("workspace", output::size(program.workspace_bytes)),
    ];
    let steps = steps.into_iter().map(|step| ("step", step));
    let others = others.into_iter().map(|other| ("not chosen", other));
    lines
        .into_iter()
        .chain(steps)
        .chain(others)
        .try_for_each(|(label, text)| output::print(format_args!("{label:12}{text}")))
}

fn describe(step: &Step) -> String {
    match step {
        Step::Fill { words, .. } => format!("fill {}", output::size(4 * words)),
        Step::Launch(launch) => format!(
            "{}: {} of {} threads, {} of shared memory",
            launch.kernel.name,
            output::count(launch.blocks as usize, "block"),
            launch.kernel.threads,
            output::size(launch.kernel.shared_bytes.into())
        ),
    }
}
