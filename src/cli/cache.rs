//! `sdpa-tune cache`: the compiled kernels on disk.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use clap::{Args, Subcommand};
use serde_json::json;

use super::{
    nvrtc,
    options::{self, Options},
    output,
    suite::Selection,
};
use crate::{
    error::{Result, ensure, error},
    kernels,
    kind::Kind,
    plan::distinct_launches,
    tune::INSPECTOR_SOURCE,
    verify::{Check, forward_program},
};

#[derive(Args, Debug)]
#[group(skip)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Remove every compiled kernel
    Clear,
    /// Compile ahead of time, with no GPU; a copy of the folder serves any machine with the same NVRTC
    Fill(Box<Fill>),
}

#[derive(Args, Debug)]
struct Fill {
    /// Every config that tuning may try on the problems, besides the one that dispatch picks
    #[arg(long)]
    candidates: bool,

    /// Only the kernels of the problems' own batches and lengths
    #[arg(long)]
    sizes_only: bool,

    /// The kernels of `verify`, or of its checks whose name contains FILTER; may be repeated
    #[arg(long, value_name = "FILTER", num_args = 0..=1, default_missing_value = "")]
    verify: Vec<String>,

    #[command(flatten)]
    selection: Selection,
}

pub fn run(options: &Options, arguments: &Arguments) -> Result<()> {
    let (cache, folder) = (nvrtc::cache(), folder()?.display().to_string());
    match &arguments.action {
        None => {}
        Some(Action::Clear) => {
            cache.shrink_to(0).map_err(|cause| error!(File, "cannot clear {folder}: {cause}"))?
        }
        Some(Action::Fill(fill)) => fill.run(options)?,
    }
    let (entries, limit) = (cache.entries(), cache.limit_bytes());
    let bytes = entries.iter().map(|entry| entry.bytes).sum();
    if options.json {
        let summary =
            json!({ "folder": folder, "kernel_count": entries.len(), "bytes": bytes, "limit_bytes": limit });
        return output::print_json(&summary);
    }
    let (kernels, size) = (output::count(entries.len(), "kernel"), output::size(bytes));
    output::print(format_args!("{folder} holds {kernels}: {size} of at most {} MiB.", limit >> 20))
}

pub fn folder() -> Result<&'static Path> {
    let uncached =
        || error!(File, "kernels stay in memory; set SDPA_TUNE_CACHE to a folder that only you can write");
    nvrtc::cache().folder().ok_or_else(uncached)
}

impl Fill {
    fn run(&self, options: &Options) -> Result<()> {
        let (workloads, gpu) = (self.selection.workloads()?.unwrap_or_default(), options.find_gpu()?);
        ensure!(
            !workloads.is_empty() || !self.verify.is_empty() && !self.candidates,
            Invalid,
            "there is nothing to compile; give --suite, a problem or --verify"
        );
        let (user, mut programs) = (options.database_so_far()?, Vec::new());
        // Each GPU of an architecture may pick other kernels.
        let names: BTreeSet<_> =
            gpu.possible_names(&user)?.into_iter().map(Some).chain([gpu.name(&user)?]).collect();
        for name in names {
            let dispatcher = options::dispatcher_for(gpu.target, name, &user)?;
            let forwards = workloads.iter().map(|it| it.forward()).collect::<Result<Vec<_>>>()?;
            for workload in forwards.into_iter().chain(workloads.iter().cloned()) {
                let problem = workload.problem()?;
                let choice = dispatcher.lookup(&problem, None);
                programs.push(choice.map_err(|cause| cause.about(workload))?.program.clone());
                if !self.sizes_only {
                    programs
                        .extend(dispatcher.variants_of(&Kind::of(&problem)).into_iter().map(|it| it.program));
                }
            }
        }
        for workload in workloads.iter().filter(|_| self.candidates) {
            let problem = workload.problem()?;
            programs.extend(forward_program(&problem, &gpu.target)?.map(Arc::new));
            for config in kernels::candidates(&problem, &gpu.target)? {
                programs.push(Arc::new(kernels::program(&problem, &config, &gpu.target)?));
            }
        }
        for filter in &self.verify {
            let mut checks = Check::all(gpu.target.arch)?;
            checks.retain(|check| check.name().contains(filter));
            ensure!(!checks.is_empty(), Invalid, "no check has `{filter}` in its name");
            programs.extend(checks.iter().flat_map(Check::programs).map(Arc::new));
        }

        let toolchain = gpu.toolchain()?;
        if self.candidates {
            toolchain.cache.compile(toolchain.compiler, INSPECTOR_SOURCE, gpu.target.arch)?;
        }
        let launches = distinct_launches(programs.iter().map(Arc::as_ref));
        output::note(format_args!("Compiling {}.", output::count(launches.len(), "kernel")));
        let builder = nvrtc::compile_all(toolchain, &launches);
        programs.iter().try_for_each(|program| builder.build(program).map(drop))?;
        let unwritten = nvrtc::cache().unwritten_count();
        ensure!(
            unwritten == 0,
            File,
            "{} could not be stored; free the disk, raise SDPA_TUNE_CACHE_MIB or set SDPA_TUNE_CACHE",
            output::count(unwritten, "kernel")
        );
        Ok(())
    }
}
