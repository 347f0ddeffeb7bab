//! Runs checks on a GPU.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use super::{
    check::Check,
    device::DeviceTensors,
    output::Accuracy,
    run::{Backend, Run, Stop},
    tensor::POISON,
};
use crate::{
    arch::Target,
    cache::Cache,
    cuda::{Buffer, Compiler, Device, Executable, Function, Stream},
    error::{ErrorKind, Result, ensure},
    files::cache_dir,
    plan::{Kernel, Launch, Program},
    problem::Operand,
    threads::{cores, lock},
};

/// No case takes a second, even under compute-sanitizer.
const TIME_LIMIT: Duration = Duration::from_secs(15);

/// Runs one call at a time, so that a fault is charged to the check that caused it.
pub struct Gpu {
    device: Device,
    compiler: &'static Compiler,
    cache: Cache,
    state: Mutex<State>,
}

struct State {
    stream: Stream,
    functions: HashMap<Kernel, Arc<Function>>,
    is_lost: bool,
}

impl Gpu {
    pub fn new(device: &Device) -> Result<Self> {
        let state = State { stream: Stream::new(device)?, functions: HashMap::new(), is_lost: false };
        Ok(Self {
            device: device.clone(),
            compiler: device.compiler()?,
            cache: Cache::new(cache_dir()),
            state: state.into(),
        })
    }

    /// After a kernel has faulted or hung, only another process can use the GPU.
    pub fn is_lost(&self) -> bool {
        self.state().is_lost
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn function(&self, state: &mut State, launch: &Launch) -> Result<Arc<Function>> {
        if !state.functions.contains_key(&launch.kernel) {
            let cubin = self.cache.cubin(self.compiler, launch)?;
            state
                .functions
                .insert(launch.kernel.clone(), Arc::new(self.device.load(&launch.kernel, &cubin.bytes)?));
        }
        Ok(state.functions[&launch.kernel].clone())
    }
}

impl Backend for Gpu {
    fn hardware(&self) -> Option<Target> {
        Some(self.device.target())
    }

    fn compile(&self, launch: &Launch) -> Result<(), Stop> {
        Ok(self.cache.cubin(self.compiler, launch).map(drop)?)
    }

    fn run(&self, call: &Run) -> Result<Vec<Vec<u8>>, Stop> {
        // Outside the lock, in case a kernel was not foreseen.
        let is_new = |launch: &&Launch| !self.state().functions.contains_key(&launch.kernel);
        let programs = call.forward.into_iter().chain([call.program]);
        programs.flat_map(Program::launches).filter(is_new).try_for_each(|launch| self.compile(launch))?;
        let mut state = self.state();
        if state.is_lost {
            return Err(Stop::Skipped("an earlier kernel faulted or hung".to_owned()));
        }
        let mut load = |program: &Program| {
            Executable::new(&self.device, program.clone(), |launch| self.function(&mut state, launch))
        };
        let (forward, executable) = (call.forward.map(&mut load).transpose()?, load(call.program)?);
        let tensors = match DeviceTensors::new(
            &state.stream,
            call.inputs,
            call.program.workspace_bytes,
            call.with_stats,
        ) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                return Err(Stop::Skipped(error.to_string()));
            }
            tensors => tensors?,
        };
        let workspace = Buffer::new(&self.device, call.forward.map_or(0, |it| it.workspace_bytes as usize))?;
        state.stream.fill(&workspace, POISON)?;
        let addresses = tensors.addresses();
        let first =
            forward.iter().map(|forward| (forward, addresses.with(Operand::Workspace, workspace.address())));
        let enqueued = first.chain([(&executable, addresses)]).try_for_each(|(executable, addresses)| {
            // SAFETY: the buffers are those of the programs' problem, and live until the stream is idle.
            unsafe { executable.run(state.stream.raw(), &addresses) }
        });
        if let Err(error) = wait_with_limit(&state.stream) {
            state.is_lost = true;
            // Freeing memory or a kernel would wait for the hung one.
            std::mem::forget((tensors, workspace, std::mem::take(&mut state.functions)));
            return Err(error.into());
        }
        enqueued?;
        Ok(tensors.read(&state.stream, call.fetch)?)
    }
}

fn wait_with_limit(stream: &Stream) -> Result<()> {
    let (start, end) = (Instant::now(), stream.record()?);
    while !end.is_complete()? {
        ensure!(start.elapsed() < TIME_LIMIT, Driver, "the kernel still runs after {TIME_LIMIT:?}");
        thread::sleep(start.elapsed() / 8);
    }
    Ok(())
}

/// What became of one check.
#[derive(Clone, Debug)]
pub struct Report {
    pub name: String,
    pub outcome: Result<Accuracy, Stop>,
}

/// Runs every check whose name contains `filter`, and reports them in order of name.
/// `progress` is given each report as it comes, and the number of checks.
pub fn sweep(device: &Device, filter: &str, progress: impl Fn(&Report, usize) + Sync) -> Result<Vec<Report>> {
    let gpu = Gpu::new(device)?;
    let mut checks = Check::all(device.target().arch)?;
    checks.retain(|check| check.name().contains(filter));
    ensure!(
        !checks.is_empty(),
        Invalid,
        "no check has `{filter}` in its name; try a family, or a group such as `rules`"
    );
    Check::compile_all(&checks, &gpu);

    let count = checks.len();
    let (waiting, reports) = (Mutex::new(checks.into_iter()), Mutex::new(Vec::new()));
    let next = || lock(&waiting).next();
    thread::scope(|scope| {
        for _ in 0..cores() {
            scope.spawn(|| {
                while let Some(check) = next() {
                    let report = Report { name: check.name().to_owned(), outcome: check.run(&gpu) };
                    progress(&report, count);
                    lock(&reports).push(report);
                }
            });
        }
    });
    let mut reports = reports.into_inner().unwrap_or_else(PoisonError::into_inner);
    reports.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(reports)
}
