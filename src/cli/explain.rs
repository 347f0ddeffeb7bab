//! `sdpa-tune explain`: what dispatch picks, and why.

use clap::Args;
use serde_json::json;

use super::{model, options::Options, output, suite::warn_of_corner};
use crate::{
    bundle::Bundle,
    db::{Choice, Dispatcher},
    error::Result,
    kernels::{Family, families_for},
    kind::Kind,
    plan::{Step, distinct_launches},
    problem::Problem,
    workload::{Grid, Workload, model::Model},
};

#[derive(Args, Debug)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    grid: Grid,

    #[command(flatten)]
    model: model::Arguments,
}

pub fn run(options: &Options, Arguments { grid, model }: &Arguments) -> Result<()> {
    match model.read(grid)? {
        Some((model, workloads)) => explain_model(options, &model, &workloads),
        None => explain_problem(options, &grid.one_workload()?),
    }
}

fn explain_model(options: &Options, model: &Model, workloads: &[Workload]) -> Result<()> {
    let (dispatcher, bundle) = options.dispatcher_and_bundle(&options.find_gpu()?)?;
    let (mut rows, mut shapes) = (Vec::new(), Vec::new());
    for workload in workloads {
        let problem = workload.problem()?;
        let choice = dispatcher.lookup(&problem, None).map_err(|cause| cause.about(workload))?;
        let (shape, config) = (workload.to_string(), choice.config.to_string());
        let in_bundle = bundle.as_ref().map(|it| state_in(it, &dispatcher, &problem, &choice));
        shapes.push(json!({ "shape": shape, "problem": workload, "config": config, "bundle": in_bundle }));
        let in_bundle = in_bundle.map(|state| format!("; the bundle {state}")).unwrap_or_default();
        rows.push([shape, config, format!("{}{in_bundle}", choice.origin.source())]);
    }
    if options.json {
        return output::print_json(&json!({ "layers": model.layers, "shapes": shapes }));
    }
    output::print_table(["shape", "config", "from"], rows)
}

fn explain_problem(options: &Options, workload: &Workload) -> Result<()> {
    warn_of_corner([workload]);
    let gpu = options.find_gpu()?;
    let problem = workload.problem()?;
    let (dispatcher, bundle) = options.dispatcher_and_bundle(&gpu)?;
    let choice = dispatcher.lookup(&problem, None)?;
    let Choice { config, origin, program } = &*choice;

    let device = match &gpu.device {
        Ok(device) => format!("{}, {}", device.name(), gpu.target.arch),
        Err(_) => format!("{} with {} SMs assumed, as it is not here", gpu.target.arch, gpu.target.sm_count),
    };
    let steps: Vec<_> = program.steps.iter().filter(is_run).map(describe).collect();
    let others = families_for(&problem).filter(|family| family.name() != config.family().name());
    let if_forced = |family: &'static dyn Family| match dispatcher.lookup(&problem, Some(family)) {
        Ok(choice) => format!("{}, from {}", choice.config, choice.origin),
        Err(cause) => format!("{} is unsupported, because {cause}", family.name()),
    };
    let others: Vec<_> = others.map(if_forced).collect();

    let (kind, in_bundle) =
        (Kind::of(&problem), bundle.map(|it| state_in(&it, &dispatcher, &problem, &choice)));
    let kernels = distinct_launches(dispatcher.variants_of(&kind).iter().map(|it| &*it.program)).len();

    if options.json {
        return output::print_json(&json!({
            "shape": workload.to_string(),
            "problem": workload,
            "kind": kind.to_string(),
            "kernels_of_kind": kernels,
            "bundle": in_bundle,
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
        (
            "kind",
            format!("{kind}, which has {} for all batches and lengths", output::count(kernels, "kernel")),
        ),
        ("GPU", device),
        ("config", config.to_string()),
        ("from", origin.to_string()),
        ("workspace", output::size(program.workspace_bytes)),
    ];
    let steps = steps.into_iter().map(|step| ("step", step));
    let others = others.into_iter().map(|other| ("not chosen", other));
    lines
        .into_iter()
        .chain(in_bundle.map(|state| ("bundle", state)))
        .chain(steps)
        .chain(others)
        .try_for_each(|(label, text)| output::print(format_args!("{label:12}{text}")))
}

/// What a program with the bundle and no NVRTC does with the call.
fn state_in(bundle: &Bundle, dispatcher: &Dispatcher, problem: &Problem, choice: &Choice) -> String {
    let Some(launch) = bundle.first_missing(&choice.program) else {
        return "has this call's kernels".to_owned();
    };
    let outcome = match dispatcher.fall_back(problem, None, choice, |launch| bundle.has(launch)) {
        Some(lesser) => format!("falls back to `{}`, which may be much slower", lesser.config),
        None => "fails".to_owned(),
    };
    format!("{}. Unless it may compile, the call {outcome}", bundle.lack(launch, problem))
}

fn is_run(step: &&Step) -> bool {
    !matches!(step, Step::Launch(launch) if launch.blocks == 0)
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
