//! `sdpa-tune doctor`: what is here, what is missing, and the remedy.

use serde_json::json;

use super::{bundle::unserved_contents, cache, options::Options, output};
use crate::{
    bundle::Bundle,
    cache::{background, limit_mib},
    cuda::{Compiler, Device, driver_version},
    db::Database,
    error::{Result, ensure, error},
    files, kernels, log,
    runtime::{OnMiss, is_invariant_by_environment},
    workload::suite,
};

pub fn run(options: &Options) -> Result<()> {
    let mut checks = vec![("driver", driver_version().map(|version| format!("runs CUDA {version}")))];
    let device = options.device();
    if driver_version().is_ok() {
        let others = 0..Device::count().unwrap_or(0);
        checks.extend(
            others.map(|ordinal| ("GPU", Device::open(ordinal).and_then(|it| describe(ordinal, &it)))),
        );
        checks.extend(device.clone().err().map(|cause| ("GPU", Err(cause))));
    }
    let compiler =
        device.as_ref().map_or_else(|_| Compiler::for_archs(options.wanted_archs()), Device::compiler);
    checks.push(("NVRTC", compiler.map(|it| format!("{} at {}", it.version(), it.path().display()))));

    checks.push(("cache", cache::folder().map(|folder| folder.display().to_string())));
    let name = options.database_path().map_or("no home folder".to_owned(), |path| path.display().to_string());
    let user = options.database().and_then(|database| Ok(format!("{name}: {}", survey(&database, &name)?)));
    checks.push(("database", user));
    if let Some(path) = files::path_variable("SDPA_TUNE_BUNDLE") {
        let name = path.display().to_string();
        let contents = |bundle: Bundle| {
            bundle.check_cubins()?;
            if let Ok(device) = &device {
                bundle.check_driver(device.target().arch, device.driver_version())?;
            }
            if let Some(shape) = unserved_contents(&bundle)?.first() {
                return Err(error!(File, "{name}: {shape}; run `sdpa-tune bundle --upgrade {name}`"));
            }
            let kernels = output::count(bundle.listings().count(), "kernel");
            Ok(format!("{name}: {kernels}, {}", survey(bundle.database(), &name)?))
        };
        checks.push(("bundle", Bundle::read(&path).and_then(contents)));
    }
    checks.extend(variables(device.as_ref().ok()).into_iter().map(|found| ("variables", found)));
    checks.push(("shipped", Database::shipped().and_then(|shipped| survey(shipped, "the shipped database"))));

    // A machine that serves from a bundle need not compile.
    let has_bundle = checks.iter().any(|(name, found)| *name == "bundle" && found.is_ok());
    let is_problem = |(name, found): &(&str, Result<_>)| {
        found.is_err() && !(has_bundle && ["NVRTC", "cache"].contains(name))
    };
    let detail = |found: &Result<String>| found.clone().unwrap_or_else(|cause| cause.to_string());
    if options.json {
        let entry =
            |check: &_| json!({ "ok": !is_problem(check), "check": check.0, "detail": detail(&check.1) });
        output::print_json(&json!({ "checks": checks.iter().map(entry).collect::<Vec<_>>() }))?;
    } else {
        for check @ (name, found) in &checks {
            let verdict =
                if is_problem(check) { "PROBLEM" } else { found.as_ref().map_or("unneeded", |_| "ok") };
            output::print(format_args!("{verdict:9}{name:10}{}", detail(found)))?;
        }
    }
    let problems = checks.iter().filter(|check| is_problem(check)).count();
    ensure!(problems == 0, Unavailable, "found {}", output::count(problems, "problem"));
    Ok(())
}

/// Each fault in the variables that no other check reads, or else what they make a program do.
fn variables(device: Option<&Device>) -> Vec<Result<String>> {
    let is_set = |name| files::path_variable(name).is_some();
    let on_miss = OnMiss::of_environment().and_then(|policy| {
        ensure!(
            policy == OnMiss::Compile || is_set("SDPA_TUNE_BUNDLE") || is_set("SDPA_TUNE_WARM_UP"),
            Invalid,
            "SDPA_TUNE_ON_MISS is fail, and every call would miss; set SDPA_TUNE_BUNDLE or SDPA_TUNE_WARM_UP"
        );
        Ok(if policy == OnMiss::Compile { "compiles" } else { "fails" })
    });
    let warm_up = files::path_variable("SDPA_TUNE_WARM_UP").map_or(Ok(0), |suite| {
        count_served(&suite.to_string_lossy(), device).map_err(|cause| cause.about("SDPA_TUNE_WARM_UP"))
    });
    let others = limit_mib().and(background::usual_threads(true)).and(is_invariant_by_environment());
    match (on_miss, warm_up, others, log::level()) {
        (Ok(on_miss), Ok(shapes), Ok(_), Ok(_)) => {
            vec![Ok(format!(
                "a program warms up {}, and {on_miss} on a miss",
                output::count(shapes, "shape")
            ))]
        }
        (on_miss, warm_up, limit, level) => {
            [on_miss.err(), warm_up.err(), limit.err(), level.err()].into_iter().flatten().map(Err).collect()
        }
    }
}

/// The shapes of a suite, or the first that the GPU has no kernel for.
fn count_served(suite: &str, device: Option<&Device>) -> Result<usize> {
    let workloads = suite::load(suite)?;
    if let Some(target) = device.map(Device::target) {
        for workload in &workloads {
            kernels::default_config(&workload.problem()?, &target).map_err(|cause| cause.about(workload))?;
        }
    }
    Ok(workloads.len())
}

fn describe(ordinal: usize, device: &Device) -> Result<String> {
    let (name, target, (free, total)) = (device.name(), device.target(), device.memory()?);
    let (arch, sm_count) = (target.arch, target.sm_count);
    Ok(format!("{ordinal}: {name}, {arch}, {sm_count} SMs, {} of {} MiB free", free >> 20, total >> 20))
}

/// How many records there are, or the first that cannot be used.
fn survey(database: &Database, name: &str) -> Result<String> {
    for record in database.records() {
        let unusable = |cause| error!(File, "{name}: the record of {} is skipped: {cause}", record.workload);
        record.checked().map_err(unusable)?;
    }
    let mut findings = output::count(database.records().len(), "record");
    let stale = database.records().filter(|record| record.is_stale()).count();
    if stale > 0 {
        findings += &format!(", {stale} measured on other kernels and used as hints");
    }
    let retired = database.retired_knobs();
    if !retired.is_empty() {
        findings += &format!("; knobs that this release lacks are ignored: {retired:?}");
    }
    Ok(findings)
}
