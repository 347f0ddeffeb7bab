//! Plans a problem, then runs it on the caller's stream.

mod builder;
mod loader;
mod mask;
mod merge;
mod obstacle;
mod plan;
mod raw;
mod schedule;
mod tensors;

use std::{fmt, sync::Arc};

pub use builder::{OnMiss, RuntimeBuilder};
use cudarc::driver::CudaContext;
use loader::Loader;
pub use mask::{MaskScan, PreparedMask};
pub use merge::Merge;
pub use obstacle::device_obstacle;
pub use plan::Plan;
pub use raw::RawTensors;
use rayon::prelude::*;
pub use schedule::Scheduler;
pub use tensors::{Element, Tensors};

use crate::{
    cuda::Executable,
    db::{Choice, Dispatcher},
    error::{ErrorKind, Result},
    kernels::{self, Family},
    plan::Program,
    problem::{DType, MergeBuilder, Problem},
    workload::Workload,
};

/// Finds the best known kernel for a problem on one GPU. Make one, and share it between threads.
///
/// Kernels stay loaded for as long as the GPU's context lives, as a CUDA graph may still hold them.
///
/// ```no_run
/// use sdpa_tune::{DType, Problem, Runtime};
///
/// let plan = Runtime::new(0)?.plan(&Problem::builder(DType::Bf16, [2, 8, 1024, 64]).build()?)?;
/// println!("{}, from {}", plan.family(), plan.origin());
/// # Ok::<(), sdpa_tune::Error>(())
/// ```
pub struct Runtime {
    dispatcher: Dispatcher,
    loader: Loader,
}

impl Runtime {
    /// A runtime on the primary context of GPU `ordinal`, with the defaults of [`RuntimeBuilder`].
    pub fn new(ordinal: usize) -> Result<Self> {
        Self::builder().device(ordinal).build()
    }

    /// Chooses the GPU, the database, a bundle and the cache.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder::default()
    }

    /// The context that plans run in. Their streams and tensors must belong to it.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.loader.device().context()
    }

    /// Looks up the problem's config and loads its kernels. It never tunes.
    ///
    /// A kernel that is in neither the bundle nor the cache is compiled, which takes seconds,
    /// unless [`OnMiss`] says otherwise. From then on planning is cheap enough to repeat on every step
    /// of a decode loop.
    ///
    /// The error is [`Unsupported`](ErrorKind::Unsupported) if no kernel serves the problem on this GPU, and
    /// [`Unavailable`](ErrorKind::Unavailable) if one does that cannot or may not be compiled.
    pub fn plan(&self, problem: &Problem) -> Result<Plan> {
        self.plan_among(problem, None)
    }

    /// Like [`plan`](Self::plan), with only the kernels of one family: `"hopper"`, `"portable"`,
    /// `"decode"` or `"latent"`. A backward problem gets `"hopper-backward"` for the first, and `"portable-backward"` for
    /// the others. Later releases keep these names, and may add more.
    pub fn plan_with_family(&self, problem: &Problem, family: &str) -> Result<Plan> {
        self.plan_among(problem, Some(kernels::family_for(family, problem)?))
    }

    /// Loads the kernel that prepares the problem's mask. Nothing else of the problem matters.
    pub fn plan_mask_scan(&self, problem: &Problem) -> Result<MaskScan> {
        let device = self.loader.device();
        let mut program = kernels::scan_program(problem, &device.target())?;
        // A bundle that has no scan has no kernel that reads a summary either.
        if program.launches().any(|launch| self.loader.is_out_of_reach(launch)) {
            program = Program::default();
        }
        MaskScan::new(
            problem,
            Executable::new(device, program, |launch| self.loader.function(launch, problem))?,
        )
    }

    /// Loads the kernel that makes the schedules of a problem on a cache. Of that problem, only the sequences, the
    /// heads, the most queries and a window's width matter.
    pub fn plan_scheduler(&self, problem: &Problem) -> Result<Scheduler> {
        let device = self.loader.device();
        let program = kernels::schedule_program(problem, &device.target())?;
        let executable = Executable::new(device, program, |launch| self.loader.function(launch, problem))?;
        Ok(Scheduler { problem: problem.prepared(), executable })
    }

    /// Loads the kernel that merges results. A bundle has it for the dtype of each of its calls on a cache.
    pub fn plan_merge(&self, merge: &MergeBuilder) -> Result<Merge> {
        let (device, merging) = (self.loader.device(), merge.build()?);
        // For the message of a miss: a call whose kernels include this one.
        let dtype = merging.dtypes().into_iter().find(|it| it.is_half()).unwrap_or(DType::F32);
        let bringer = Problem::builder(dtype, [1, 1, 1, 64]).cache().build()?;
        let program = kernels::merge_program(&merging, &device.target());
        let executable = Executable::new(device, program, |launch| self.loader.function(launch, &bringer))?;
        Ok(Merge { merging, executable })
    }

    pub(crate) fn dispatcher(&self) -> &Dispatcher {
        &self.dispatcher
    }

    fn plan_among(&self, problem: &Problem, family: Option<&'static dyn Family>) -> Result<Plan> {
        let load = |choice: Arc<Choice>| -> Result<Plan> {
            let function = |launch: &_| self.loader.function(launch, problem);
            let executable = Executable::new(self.loader.device(), choice.program.clone(), function)?;
            tracing::trace!("{} from {}", choice.config, choice.origin);
            Ok(Plan { problem: *problem, choice, executable })
        };
        load(self.dispatcher.lookup(problem, family)?).or_else(|cause| {
            if cause.kind() != ErrorKind::Unavailable {
                return Err(cause);
            }
            // A lesser config that needs no compiling is better than none.
            let lesser = self.dispatcher.settle(problem, family, |launch| self.loader.is_at_hand(launch));
            load(lesser.ok_or(cause)?)
        })
    }

    /// Loads the kernels of each workload, and of the forward call before a backward one.
    fn warm_up(&self, workloads: &[Workload]) -> Result<()> {
        let warm = |workload: &Workload| {
            let planned =
                workload.problem().and_then(|it| self.plan(&it.forward()?).and_then(|_| self.plan(&it)));
            planned.map(drop).map_err(|cause| cause.about(format_args!("warming up {workload}")))
        };
        // A pool of our own, so that no threads stay behind in the caller's process.
        match rayon::ThreadPoolBuilder::new().build() {
            Ok(pool) => pool.install(|| workloads.par_iter().with_max_len(1).try_for_each(warm)),
            Err(_) => workloads.iter().try_for_each(warm),
        }
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Runtime").field("gpu", &self.loader.device().name()).finish_non_exhaustive()
    }
}
