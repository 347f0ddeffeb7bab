//! The cases of the simulated suite and the huge ones on a GPU, and the simulator against that GPU.
//!
//! It needs no checkout, so the binary can be copied to a GPU host.

mod simulator;

use std::{
    collections::HashSet,
    env,
    error::Error,
    fs,
    process::{Command, ExitCode},
    sync::{Arc, LazyLock, Mutex},
};

use libtest_mimic::{Arguments, Trial};
use sdpa_tune::internals::{
    arch::Arch,
    cuda::Device,
    verify::{Check, Gpu, Invariance, Stop},
};
use simulator::{Simulator, harness};

/// The cases on which the simulator is compared with the GPU. Together they use every instruction.
const COMPARED: [&str; 10] = [
    "::layout::contiguous",
    "::dims::d72_",
    "::dims::d256_",
    "::rules::growing_cache::",
    "::masks::bool_band",
    "::dtypes::fp16_sharp",
    "::dtypes::fp32_sharp",
    "::dtypes::bf16_on_e4m3",
    "::space::00_",
    "::fp8::d128_",
];

/// Names a file that lists the tests which an earlier process could not run.
const LEFT_OVER: &str = "SDPA_TUNE_TEST_LEFT_OVER";
/// How many more processes may be started, each after a fault or hang.
const RESTARTS: &str = "SDPA_TUNE_TEST_RESTARTS";

static SIMULATOR: LazyLock<Result<Simulator, String>> =
    LazyLock::new(|| Ok(Simulator::new(simulated_gpu::seed()?, Box::new(Ok))));

struct Suite {
    /// Or why there is none.
    gpu: Result<Gpu, String>,
    left_over: Mutex<Vec<String>>,
}

impl Suite {
    fn gpu(&self) -> Result<&Gpu, Stop> {
        self.gpu.as_ref().map_err(|reason| Stop::Skipped(reason.clone()))
    }

    fn test(self: &Arc<Self>, check: &Check, compares: bool) -> (Trial, Check) {
        let name = format!("{}{}", if compares { "agreement::" } else { "" }, check.name());
        let (suite, own) = (self.clone(), check.clone());
        let trial = harness::trial(name.clone(), move || {
            let gpu = suite.gpu()?;
            let outcome = match compares {
                _ if gpu.is_lost() => Err(Stop::Skipped("left to the next process".to_owned())),
                true => own.compare(SIMULATOR.as_ref().map_err(|reason| Stop::Failed(reason.clone()))?, gpu),
                false => own.run(gpu),
            };
            if matches!(outcome, Err(Stop::Skipped(_))) && gpu.is_lost() {
                suite.left_over.lock().unwrap().push(name);
            }
            outcome
        });
        (trial, check.clone())
    }

    /// A fault spoils the GPU for the whole process, so another runs the remaining tests.
    fn run_left_over(&self) -> Result<(), Box<dyn Error>> {
        let names = self.left_over.lock().unwrap();
        let restarts: u32 = env::var(RESTARTS).map_or(Ok(5), |count| count.parse())?;
        if names.is_empty() {
            return Ok(());
        }
        if restarts == 0 {
            return Err(format!("{} tests did not run, after too many faults", names.len()).into());
        }
        let list = tempfile::NamedTempFile::new()?;
        fs::write(&list, names.join("\n"))?;
        let mut command = Command::new(env::current_exe()?);
        command
            .args(env::args_os().skip(1))
            .env(LEFT_OVER, list.path())
            .env(RESTARTS, (restarts - 1).to_string());
        Ok(command.status().map(drop)?)
    }
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let arguments = Arguments::from_args();
    let device = Device::open(0);
    let arch = device.as_ref().map_or(Arch::SM_90, |device| device.target().arch);
    let checks = harness::checks(arch)?;
    // A GPU with no NVRTC is a broken setup, not a reason to skip.
    let gpu = match &device {
        Ok(device) => Ok(Gpu::new(device)?),
        Err(reason) if env::var_os(LEFT_OVER).is_some() => return Err(reason.clone().into()),
        Err(reason) => {
            eprintln!("{reason}");
            Err("no GPU".to_owned())
        }
    };
    let suite = Arc::new(Suite { gpu, left_over: Mutex::default() });

    // The comparisons go first, as they wait longest for the host's compiler.
    let compared = checks.iter().filter(|check| COMPARED.iter().any(|part| check.name().contains(part)));
    let mut tests: Vec<_> = compared.map(|check| suite.test(check, true)).collect();
    tests.extend(checks.into_iter().map(|check| suite.test(&check, false)));
    if let Some(list) = env::var_os(LEFT_OVER) {
        let text = fs::read_to_string(list)?;
        let names: HashSet<_> = text.lines().collect();
        tests.retain(|(trial, _)| names.contains(trial.name()));
    }
    if let Ok(gpu) = &suite.gpu {
        harness::compile_selected(&arguments, &tests, gpu);
    }
    let properties = Invariance::all(arch, simulated_gpu::seed()?, true).into_iter().map(|property| {
        let suite = suite.clone();
        harness::trial(property.name(), move || property.run(suite.gpu()?))
    });
    let properties = properties.filter(|_| env::var_os(LEFT_OVER).is_none());
    let trials = properties.chain(tests.into_iter().map(|(trial, _)| trial));
    let conclusion = libtest_mimic::run(&arguments, trials.collect());
    suite.run_left_over()?;
    Ok(conclusion.exit_code())
}
