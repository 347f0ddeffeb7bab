//! Turns checks into tests, for the simulated suite and the GPU's alike.

use std::{env, time::Instant};

use libtest_mimic::{Arguments, Completion, Trial};
use sdpa_tune::internals::{
    arch::Arch,
    verify::{Backend, Check, Stop},
};

/// Every check, or with `SDPA_TUNE_TEST_CONFIG` every case under that config.
pub fn checks(arch: Arch) -> sdpa_tune::Result<Vec<Check>> {
    match env::var("SDPA_TUNE_TEST_CONFIG") {
        Ok(config) => Ok(Check::all_under(arch, &config.parse()?)),
        Err(_) => Check::all(arch),
    }
}

pub fn trial<T>(name: String, run: impl FnOnce() -> Result<T, Stop> + Send + 'static) -> Trial {
    Trial::ignorable_test(name, move || match run() {
        Ok(_) => Ok(Completion::Completed),
        Err(Stop::Skipped(reason)) => Ok(Completion::ignored_with(reason)),
        Err(Stop::Failed(reason)) => Err(reason.into()),
    })
}

/// Compiles on every core, where tests that share a kernel would wait for each other.
pub fn compile_selected<'a>(
    arguments: &Arguments,
    tests: impl IntoIterator<Item = &'a (Trial, Check)>,
    backend: &dyn Backend,
) {
    let will_run =
        |trial| !(arguments.list || arguments.is_filtered_out(trial) || arguments.is_ignored(trial));
    let selected = tests.into_iter().filter(|(trial, _)| will_run(trial)).map(|(_, check)| check);
    let start = Instant::now();
    let count = Check::compile_all(selected, backend);
    if count > 0 {
        eprintln!("{count} kernels ready in {:.1?}", start.elapsed());
    }
}
