//! Plans a problem, then runs it on the caller's stream.

mod builder;
mod fallbacks;
mod loader;
mod mask;
mod merge;
mod named;
mod obstacle;
mod plan;
mod raw;
mod schedule;
mod tensors;

use std::{fmt, sync::Arc};

pub(crate) use builder::is_invariant_by_environment;
pub use builder::{OnMiss, RuntimeBuilder};
use cudarc::driver::CudaContext;
use fallbacks::Fallbacks;
use loader::Loader;
pub use mask::{MaskScan, PreparedMask};
pub use merge::Merge;
pub use named::{Buffer, Planned};
pub use obstacle::device_obstacle;
pub use plan::Plan;
pub use raw::RawTensors;
use rayon::prelude::*;
pub use schedule::Scheduler;
pub use tensors::{Element, Entry, Index, Tensors};

use crate::{
    cache::background::STACK_BYTES,
    cuda::Executable,
    db::{Choice, Dispatcher},
    error::{ErrorKind, Result, error},
    kernels::{self, Family},
    kind::{Kind, Part},
    plan::{Program, distinct_launches},
    problem::{DType, MergeBuilder, Problem},
    threads::cores,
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
    fallbacks: Fallbacks,
    /// Whether the environment makes every problem invariant.
    is_invariant: bool,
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
    /// unless [`OnMiss`] says otherwise. That sets the kernels for the problem's other batches and lengths compiling
    /// on [spare cores](RuntimeBuilder::compile_threads). From then on planning is cheap enough to repeat on every
    /// step of a decode loop.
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
        let (device, problem) = (self.loader.device(), &self.as_served(problem)?);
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

    /// How many of its plans so far are [fallbacks](crate::Origin::is_fallback). The first of each kind of call is
    /// logged as a warning.
    pub fn fallback_count(&self) -> u64 {
        self.fallbacks.count()
    }

    fn as_served(&self, problem: &Problem) -> Result<Problem> {
        if !self.is_invariant {
            return Ok(*problem);
        }
        problem.changed(|it| it.invariant = true).map_err(|cause| cause.about("under SDPA_TUNE_INVARIANT"))
    }

    fn plan_among(&self, problem: &Problem, family: Option<&'static dyn Family>) -> Result<Plan> {
        let problem = &self.as_served(problem)?;
        let load = |choice: Arc<Choice>| -> Result<Plan> {
            let function = |launch: &_| self.loader.function(launch, problem);
            let executable = Executable::new(self.loader.device(), choice.program.clone(), function)?;
            tracing::trace!("{} from {}", choice.config, choice.origin);
            self.fallbacks.add(&choice.origin);
            Ok(Plan { problem: *problem, choice, executable })
        };
        let wanted = self.dispatcher.lookup(problem, family)?;
        self.loader.prepare(&wanted.program, || {
            if family.is_some() { Vec::new() } else { self.programs_likely_after(problem) }
        });
        load(wanted.clone()).or_else(|cause| {
            if cause.kind() != ErrorKind::Unavailable {
                return Err(cause);
            }
            let is_at_hand = |launch: &_| self.loader.is_at_hand(launch);
            let lesser =
                self.dispatcher.fall_back(problem, family, &wanted, is_at_hand).ok_or(cause.clone())?;
            self.fallbacks.log(problem, &lesser.config, &cause);
            load(lesser)
        })
    }

    /// Those of each kind that is likely to come: the call's own, and that of a batch with no padding.
    fn programs_likely_after(&self, problem: &Problem) -> Vec<Vec<Arc<Program>>> {
        let of_kind = |problem: Problem| {
            // A single step that states no causality and has no mask does not tell what its prompts are like.
            if problem.options.has_single_steps()
                && problem.options.causal.is_none()
                && problem.mask.is_none()
            {
                let variants = self.dispatcher.variants_of_part(&Part::of(&problem));
                return variants.into_iter().map(|it| it.program).collect();
            }
            self.programs_of_kind(&problem)
        };
        [*problem].into_iter().chain(problem.unpadded()).map(of_kind).collect()
    }

    fn programs_of_kind(&self, problem: &Problem) -> Vec<Arc<Program>> {
        self.dispatcher.variants_of(&Kind::of(problem)).into_iter().map(|variant| variant.program).collect()
    }

    /// Loads the kernels of each workload's kind, and of the forward call's before a backward one.
    fn warm_up(&self, workloads: &[Workload]) -> Result<()> {
        let warm = |problem: &Problem| {
            let problem = &self.as_served(problem)?;
            self.plan(problem)?;
            let programs = self.programs_of_kind(problem);
            let launches = distinct_launches(programs.iter().map(Arc::as_ref));
            launches.par_iter().with_max_len(1).try_for_each(|launch| {
                match self.loader.function(launch, problem) {
                    // With no NVRTC, a bundle may have just the workload's own sizes.
                    Err(cause) if cause.kind() != ErrorKind::Unavailable => Err(cause),
                    _ => Ok(()),
                }
            })
        };
        let warm = |workload: &Workload| {
            let warmed = workload.problem().and_then(|it| [it.forward()?, it].par_iter().try_for_each(warm));
            warmed.map_err(|cause| cause.about(format_args!("warming up {workload}")))
        };

        // A pool of our own, so that no threads stay behind in the caller's process.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(cores()).stack_size(STACK_BYTES).build();
        let pool =
            pool.map_err(|cause| error!(Unavailable, "cannot start the threads that warm up: {cause}"))?;
        pool.install(|| workloads.par_iter().with_max_len(1).try_for_each(warm))
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Runtime").field("gpu", &self.loader.device().name()).finish_non_exhaustive()
    }
}
