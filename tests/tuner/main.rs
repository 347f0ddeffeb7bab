//! The tuning command, through real worker processes: on a scripted device, and on a GPU if there is one.
//!
//! This executable is also the command under test and its workers, so the product needs no hook for tests.

mod from_model;
mod off_suite;
mod on_gpu;
mod on_script;
mod sandbox;
mod scripted;

use std::{env, process::ExitCode};

use libtest_mimic::Arguments;
use sdpa_tune::internals::tune::{is_worker, serve};

/// For the tests that draw shapes.
fn seed() -> u64 {
    env::var("SDPA_TUNE_TEST_SEED").map_or(0, |seed| seed.parse().unwrap())
}

fn main() -> ExitCode {
    if is_worker() {
        let is_scripted = env::var_os(scripted::VARIABLE).is_some();
        if is_scripted { serve::<scripted::Scripted>() } else { serve::<on_gpu::Planted>() }.unwrap();
        ExitCode::SUCCESS
    } else if env::var_os(sandbox::IS_COMMAND).is_some() {
        sdpa_tune::command_line(env::current_exe().ok(), env::args_os()).into()
    } else {
        let trials = on_script::trials().into_iter().chain(on_gpu::trials());
        libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
    }
}
