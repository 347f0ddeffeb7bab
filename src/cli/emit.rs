//! `sdpa-tune emit`: a kernel's source.

use clap::Args;

use super::{artifacts::Pick, options::Options, output, suite::warn_of_corner};
use crate::{
    error::{Result, error, suggestion},
    kernels::Config,
    render::render,
    workload::Grid,
};

#[derive(Args, Debug)]
pub struct Arguments {
    /// This config, as in "hopper block_q=128 block_k=128 pingpong" [default: what dispatch picks]
    #[arg(long)]
    config: Option<Config>,

    /// Which kernel, where a call launches several [default: the one that attends]
    #[arg(long, value_name = "NAME")]
    kernel: Option<String>,

    #[command(flatten)]
    grid: Grid,
}

pub fn run(options: &Options, arguments: &Arguments) -> Result<()> {
    let (workload, gpu) = (arguments.grid.one_workload()?, options.find_gpu()?);
    warn_of_corner([&workload]);
    let pick = match &arguments.config {
        Some(config) => Pick::of_config(workload.clone(), config.clone(), &gpu.target)?,
        None => Pick::of_dispatch(workload.clone(), &options.dispatcher_and_bundle(&gpu)?.0)?,
    };
    let launches: Vec<_> = pick.program.launches().collect();
    let names: Vec<_> = launches.iter().map(|launch| launch.kernel.name).collect();
    let index = match &arguments.kernel {
        Some(asked) => names.iter().position(|name| name == asked).ok_or_else(|| {
            error!(Invalid, "this call launches no kernel `{asked}`; {}", suggestion(asked, &names))
        })?,
        None => names
            .iter()
            .position(|name| name.starts_with("hopper_") || name.starts_with("warp_"))
            .unwrap_or(0),
    };
    if names.len() > 1 && arguments.kernel.is_none() {
        output::note(format_args!("This is {}; --kernel chooses among {}.", names[index], names.join(", ")));
    }
    let (arch, source) = (gpu.target.arch, render(launches[index])?);
    output::print(format_args!(
        "// Problem: {workload}, on {arch}\n// Config: {}\n\n{}",
        pick.config,
        source.trim()
    ))
}
