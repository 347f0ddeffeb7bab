//! `bundle --list` and `bundle --verify`. Neither needs NVRTC or a GPU.

use std::{
    collections::{HashMap, hash_map::Entry},
    path::Path,
};

use serde_json::json;

use super::{Destination, Reach, coverage};
use crate::{
    arch::Arch,
    bundle::{Bundle, Listing, PackedShape},
    cli::{options::Options, output},
    db::{Database, Dispatcher},
    error::{Result, ensure},
    kind::{Kind, Part},
    plan::Program,
    problem::Problem,
};

pub fn list(options: &Options, path: &Path) -> Result<()> {
    let bundle = Bundle::read(path)?;
    if options.json {
        let workloads: Vec<_> = bundle.database().records().map(|record| &record.workload).collect();
        let kernels: Vec<_> = bundle.listings().collect();
        let kinds = bundle.covered_kinds().into_iter();
        let kinds: Vec<_> =
            kinds.map(|(arch, kind)| json!({ "arch": arch, "name": kind.to_string() })).collect();
        return output::print_json(
            &json!({ "shapes": bundle.shapes(), "kinds": kinds, "records": workloads, "kernels": kernels }),
        );
    }
    let mut shapes: Vec<_> = bundle.shapes().iter().collect();
    shapes.sort_by_key(|shape| (shape.arch, &shape.name));
    let shape = |it: &PackedShape| [it.arch.to_string(), printable(&it.name), printable(&it.config)];
    output::print_table(["GPU", "shape", "config"], shapes.into_iter().map(shape))?;
    output::print("")?;
    let kinds = bundle.covered_kinds().into_iter().map(|(arch, kind)| [arch.to_string(), kind.to_string()]);
    output::print_table(["GPU", "kind"], kinds)?;
    output::print("")?;
    let kernel = |it: &Listing| {
        [
            it.arch.to_string(),
            printable(&it.name),
            it.threads.to_string(),
            output::size(it.shared_bytes.into()),
            printable(&it.nvrtc),
            it.id.map_or("none, so never run".to_owned(), |id| id.to_string()[..12].to_owned()),
        ]
    };
    let headings = ["GPU", "kernel", ">threads", ">shared memory", "NVRTC", "id"];
    output::print_table(headings, bundle.listings().map(kernel))?;
    output::print(format_args!(
        "\n{} holds {}. {}",
        path.display(),
        super::contents(&bundle),
        coverage(&bundle, path)
    ))
}

fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Checks the file, and that this release finds the kernels of its shapes, its kinds and the `asked` problems.
pub fn verify(
    options: &Options,
    path: &Path,
    archs: &[Arch],
    asked: &[(String, Problem)],
    destinations: &[Destination],
    reach: Reach,
) -> Result<()> {
    let bundle = Bundle::read(path)?;
    bundle.check_cubins()?;
    if asked.is_empty() {
        check_archs(&bundle, archs)?;
    }
    let mut unserved = unserved_contents(&bundle)?;
    let stale = unserved.len();
    for destination in destinations {
        let dispatcher = dispatcher(&bundle, destination)?;
        for (name, problem) in asked {
            let why = [problem.forward()?, *problem]
                .iter()
                .find_map(|it| lack_in_problem(&bundle, &dispatcher, it, reach));
            unserved.extend(why.map(|why| format!("{name} on {}: {why}", destination.target.arch)));
        }
    }

    let file = path.display().to_string();
    if options.json {
        let sizes_only: Vec<_> = bundle.uncovered_shapes().into_iter().map(|shape| &shape.name).collect();
        output::print_json(
            &json!({ "file": file, "ok": unserved.is_empty(), "unserved": unserved, "sizes_only": sizes_only }),
        )?;
    } else if unserved.is_empty() {
        output::print(format_args!(
            "{file} is sound, and holds {}. {}",
            super::contents(&bundle),
            coverage(&bundle, path)
        ))?;
    } else {
        unserved.iter().try_for_each(|line| output::print(printable(line)))?;
    }
    ensure!(
        unserved.is_empty(),
        Unavailable,
        "{file} does not serve {}; run `sdpa-tune bundle --upgrade {file}`{}",
        if unserved.len() == 1 {
            "1 shape or kind".to_owned()
        } else {
            format!("{} shapes or kinds", unserved.len())
        },
        if unserved.len() > stale { " with the same GPUs and problems" } else { "" }
    );
    Ok(())
}

/// Where no problem is given, so that naming an architecture that a bundle lacks is no silent success.
pub fn check_archs(bundle: &Bundle, archs: &[Arch]) -> Result<()> {
    for &arch in archs {
        ensure!(
            bundle.shapes().iter().any(|shape| shape.arch == arch)
                || bundle.database().records().any(|record| record.measured_on.arch == arch),
            Unavailable,
            "the bundle has nothing for {arch}; add that with --upgrade, and --suite or a problem"
        );
    }
    Ok(())
}

/// A line for each shape or kind that was packed and that this release would have to compile for.
pub fn unserved_contents(bundle: &Bundle) -> Result<Vec<String>> {
    let of_records =
        bundle.database().records().filter(|_| bundle.shapes().is_empty()).filter_map(|record| {
            let (problem, config) = record.checked().ok()?;
            Some(PackedShape::new(&record.workload, record.measured_on.arch, &problem, &config))
        });
    let unserved = |shape: PackedShape| {
        let why = match shape.programs() {
            Ok(programs) => programs.iter().find_map(|program| lack(bundle, program))?,
            Err(cause) => cause.to_string(),
        };
        Some(format!("{} on {}: {why}", shape.name, shape.arch))
    };
    let mut lines: Vec<_> = bundle.shapes().iter().cloned().chain(of_records).filter_map(unserved).collect();
    let mut dispatchers = HashMap::new();
    for (arch, kind) in bundle.covered_kinds() {
        let dispatcher = match dispatchers.entry(arch) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(dispatcher(bundle, &Destination::typical(arch))?),
        };
        let why = lack_in_parts(bundle, dispatcher, &kind.parts());
        lines.extend(why.map(|why| format!("the kind {kind} on {arch}: {why}")));
    }
    Ok(lines)
}

/// As on a machine with no database of its own.
fn dispatcher(bundle: &Bundle, Destination { target, gpu }: &Destination) -> Result<Dispatcher> {
    bundle.dispatcher(*target, gpu.as_deref(), &Database::default())
}

/// Asks dispatch about sizes all over these parts, and names the first that would need a compile.
fn lack_in_parts(bundle: &Bundle, dispatcher: &Dispatcher, parts: &[Part]) -> Option<String> {
    let variants = parts.iter().flat_map(|part| dispatcher.variants_of_part(part));
    let mut problems = parts.iter().flat_map(Part::probes).chain(variants.map(|it| it.problem));
    problems.find_map(|problem| {
        let why = lack(bundle, &dispatcher.lookup(&problem, None).ok()?.program)?;
        let ([len_q, len_k], batch) = (problem.max_lengths(), problem.sequences());
        Some(format!("with a batch of {batch} and {len_q} queries on {len_k} keys, {why}"))
    })
}

fn lack_in_problem(
    bundle: &Bundle,
    dispatcher: &Dispatcher,
    problem: &Problem,
    reach: Reach,
) -> Option<String> {
    let choice = match dispatcher.lookup(problem, None) {
        Ok(choice) => choice,
        Err(cause) => return Some(cause.to_string()),
    };
    match bundle.first_missing(&choice.program) {
        Some(launch) => Some(format!("the bundle {}", bundle.lack(launch, problem))),
        None if reach == Reach::SizesOnly => None,
        // Single steps may be of a causal kind as well as of another.
        None if problem.options.has_single_steps() => lack_in_parts(bundle, dispatcher, &[Part::of(problem)]),
        None => lack_in_parts(bundle, dispatcher, &Kind::of(problem).parts()),
    }
}

fn lack(bundle: &Bundle, program: &Program) -> Option<String> {
    let launch = bundle.first_missing(program)?;
    let state = if bundle.has_outdated(launch) { "of another release" } else { "missing" };
    Some(format!("{} is {state}", launch.kernel.name))
}
