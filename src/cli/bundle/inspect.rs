//! `bundle --list` and `bundle --verify`. Neither needs NVRTC or a GPU.

use std::path::Path;

use serde_json::json;

use super::Destination;
use crate::{
    arch::Arch,
    bundle::{Bundle, Listing, PackedShape},
    cli::{options::Options, output},
    db::{Database, Dispatcher, Source},
    error::{Result, ensure},
    plan::Program,
    problem::Problem,
};

pub fn list(options: &Options, path: &Path) -> Result<()> {
    let bundle = Bundle::read(path)?;
    if options.json {
        let workloads: Vec<_> = bundle.database().records().map(|record| &record.workload).collect();
        let kernels: Vec<_> = bundle.listings().collect();
        return output::print_json(
            &json!({ "shapes": bundle.shapes(), "records": workloads, "kernels": kernels }),
        );
    }
    let mut shapes: Vec<_> = bundle.shapes().iter().collect();
    shapes.sort_by_key(|shape| (shape.arch, &shape.name));
    let shape = |it: &PackedShape| [it.arch.to_string(), printable(&it.name), printable(&it.config)];
    output::print_table(["GPU", "shape", "config"], shapes.into_iter().map(shape))?;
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
    output::print(format_args!("\n{} holds {}.", path.display(), super::contents(&bundle)))
}

fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Checks the file, and that this release finds the kernels of its shapes and of the `asked` problems.
pub fn verify(
    options: &Options,
    path: &Path,
    archs: &[Arch],
    asked: &[(String, Problem)],
    destinations: &[Destination],
) -> Result<()> {
    let bundle = Bundle::read(path)?;
    bundle.check_cubins()?;
    if asked.is_empty() {
        check_archs(&bundle, archs)?;
    }
    let mut unserved = unserved_contents(&bundle);
    let stale = unserved.len();
    for Destination { target, gpu } in destinations {
        let databases = [(Source::Bundle, bundle.database()), (Source::Shipped, Database::shipped()?)];
        let dispatcher = Dispatcher::new(*target, gpu.as_deref(), databases);
        let dispatcher = dispatcher.with_packed(bundle.packed(target.arch));
        for (name, problem) in asked {
            for problem in [problem.forward()?, *problem] {
                if dispatcher.settle(&problem, None, |launch| bundle.has(launch)).is_none() {
                    let why = match dispatcher.lookup(&problem, None) {
                        Ok(choice) => lack(&bundle, &choice.program).unwrap_or_default(),
                        Err(cause) => cause.to_string(),
                    };
                    unserved.push(format!("{name} on {}: {why}", target.arch));
                    break;
                }
            }
        }
    }

    let file = path.display().to_string();
    if options.json {
        output::print_json(&json!({ "file": file, "ok": unserved.is_empty(), "unserved": unserved }))?;
    } else if unserved.is_empty() {
        output::print(format_args!("{file} is sound, and holds {}.", super::contents(&bundle)))?;
    } else {
        unserved.iter().try_for_each(|line| output::print(printable(line)))?;
    }
    ensure!(
        unserved.is_empty(),
        Unavailable,
        "{file} does not serve {}; run `sdpa-tune bundle --upgrade {file}`{}",
        output::count(unserved.len(), "shape"),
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

/// A line for each shape that was packed and that this release would have to compile for.
pub fn unserved_contents(bundle: &Bundle) -> Vec<String> {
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
    bundle.shapes().iter().cloned().chain(of_records).filter_map(unserved).collect()
}

fn lack(bundle: &Bundle, program: &Program) -> Option<String> {
    let launch = program.launches().find(|launch| !bundle.has(launch))?;
    let state = if bundle.has_outdated(launch) { "of another release" } else { "missing" };
    Some(format!("{} is {state}", launch.kernel.name))
}
