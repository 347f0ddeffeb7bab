//! The `sdpa-tune` command: one file a subcommand, and what they share.

mod artifacts;
mod bundle;
mod cache;
mod crew;
mod doctor;
mod emit;
mod explain;
mod gpu;
mod mask_file;
mod merge;
mod model;
mod nvrtc;
mod options;
mod output;
mod probe;
mod progress;
mod report;
mod shard;
mod suite;
mod tune;
mod tune_arguments;
mod tuned;
mod untimed;
mod verify;

use std::ffi::OsString;

use clap::{CommandFactory, Parser, Subcommand};
use options::Options;

use crate::{
    error::{Result, ensure},
    log::start_logging,
    tune::{GpuRig, is_worker, serve},
};

/// Generates attention kernels for an NVIDIA GPU, measures them, and remembers the fastest.
///
/// With no command it tunes a model, a suite or a problem. Without the GPU it compiles the kernels that are
/// known to be good, and measures nothing. A list for a problem's flag, as in `--len-q 1024,4096`,
/// multiplies out.
#[derive(Debug, Parser)]
#[command(name = "sdpa-tune", version)]
struct CommandLine {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    tune: tune_arguments::Arguments,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Measure a model, a suite or a problem, and store the winners; also what runs with no command
    Tune(tune_arguments::Arguments),
    /// Print the CUDA source of a problem's kernel
    Emit(emit::Arguments),
    /// Show what dispatch picks for a problem or a model, and why
    Explain(explain::Arguments),
    /// Race every family on a problem, with its mask and without
    Probe(probe::Arguments),
    /// Check every kernel family against an f64 reference on this GPU
    Verify(verify::Arguments),
    /// Pack records and compiled kernels for machines that have only a driver
    Bundle(bundle::Arguments),
    /// Add the records of other databases to yours
    Merge(merge::Arguments),
    /// Write a database's measurements as one HTML page
    Report(report::Arguments),
    /// Show, clear or fill the cache of compiled kernels
    Cache(cache::Arguments),
    /// Check the driver, the GPUs, NVRTC and our files
    Doctor,
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// Runs the `sdpa-tune` command and returns its exit status. The first argument is the program's name.
/// `own_command` is a program and its first arguments that start this command afresh, as a worker.
pub fn command_line(
    own_command: impl IntoIterator<Item = impl Into<OsString>>,
    arguments: impl IntoIterator<Item = impl Into<OsString>>,
) -> u8 {
    if is_worker() {
        start_logging(false);
        return exit_status(serve::<GpuRig>());
    }
    let mut line = match CommandLine::try_parse_from(arguments.into_iter().map(Into::into)) {
        Ok(line) => line,
        Err(usage) => {
            // There is nowhere else to say it.
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    line.options.own_command = own_command.into_iter().map(Into::into).collect();
    start_logging(false);
    exit_status(run(line))
}

fn exit_status(result: Result<()>) -> u8 {
    match result {
        Ok(()) => 0,
        Err(cause) => {
            output::note(format_args!("error: {cause}"));
            1
        }
    }
}

fn run(CommandLine { command, options, tune }: CommandLine) -> Result<()> {
    ensure!(
        command.is_none() || tune == tune_arguments::Arguments::default(),
        Invalid,
        "flags before a command are for tuning alone; put them after the command"
    );
    if options.fetch_nvrtc {
        nvrtc::fetch(options.wanted_archs())?;
    }
    match command {
        None => tune::run(&options, &tune),
        Some(Command::Tune(arguments)) => tune::run(&options, &arguments),
        Some(Command::Emit(arguments)) => emit::run(&options, &arguments),
        Some(Command::Explain(arguments)) => explain::run(&options, &arguments),
        Some(Command::Probe(arguments)) => probe::run(&options, &arguments),
        Some(Command::Verify(arguments)) => verify::run(&options, &arguments),
        Some(Command::Bundle(arguments)) => bundle::run(&options, &arguments),
        Some(Command::Merge(arguments)) => merge::run(&options, &arguments),
        Some(Command::Report(arguments)) => report::run(&options, &arguments),
        Some(Command::Cache(arguments)) => cache::run(&options, &arguments),
        Some(Command::Doctor) => doctor::run(&options),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut CommandLine::command(), "sdpa-tune", &mut script);
            output::print(String::from_utf8_lossy(&script).trim_end())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_consistent() {
        CommandLine::command().debug_assert();
    }

    #[test]
    fn tuning_bundles_the_kinds_only_of_shapes_that_were_named() {
        let reach = |line: &str| CommandLine::parse_from(line.split(' ')).tune.reach();
        for line in ["sdpa-tune", "sdpa-tune --gpu sm_90 --budget 2m", "sdpa-tune --len-q 2k --sizes-only"] {
            assert_eq!(reach(line), bundle::Reach::SizesOnly, "{line}");
        }
        for line in ["sdpa-tune --suite default", "sdpa-tune --len-q 2k", "sdpa-tune --model config.json"] {
            assert_eq!(reach(line), bundle::Reach::Kinds, "{line}");
        }
    }
}
