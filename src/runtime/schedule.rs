//! Divides the work of a step once, for all of its layers.

use std::ffi::c_void;

use cudarc::driver::{CudaStream, DevicePtrMut};

use super::{RawTensors, Tensors, plan::check_stream, raw::Needs, tensors::Access};
use crate::{
    cuda::{Addresses, Executable},
    error::Result,
    plan::Binder,
    problem::{Operand, Problem},
};

/// All that a schedule is made from.
const LENGTHS: [Operand; 4] =
    [Operand::KeyLengths, Operand::KeyStarts, Operand::QueryOffsets, Operand::QueryLengths];

/// Makes the schedules of calls on a [cache](crate::ProblemBuilder::cache).
///
/// Such a call first divides its work by the lengths on the device. The layers of a model can share that. A
/// schedule serves every [`scheduled`](crate::ProblemBuilder::scheduled) problem with as many sequences and heads,
/// whatever its head dims, window and config, for as long as each sequence keeps its number of queries. Other key
/// lengths only cost speed. With any other schedule, all results are NaN.
///
/// ```no_run
/// use sdpa_tune::{DType, Problem, Runtime, Tensors, half::bf16};
///
/// let runtime = Runtime::new(0)?;
/// let problem = Problem::builder(DType::Bf16, [2, 8, 1, 64]).len_k(4096).cache().key_lengths();
/// let problem = problem.scheduled().build()?;
/// let (scheduler, plan) = (runtime.plan_scheduler(&problem)?, runtime.plan(&problem)?);
///
/// let stream = runtime.context().default_stream();
/// let lengths = stream.clone_htod(&[4000, 17])?;
/// let mut schedule = stream.alloc_zeros::<u8>(scheduler.schedule_bytes())?;
/// scheduler.run(&stream, Tensors::lengths().key_lengths(&lengths), &mut schedule)?;
///
/// let zeros = |rows: usize| stream.alloc_zeros::<bf16>(2 * rows * 8 * 64);
/// let (q, k, v, mut out) = (zeros(1)?, zeros(4096)?, zeros(4096)?, zeros(1)?);
/// let mut workspace = stream.alloc_zeros::<u8>(plan.workspace_bytes())?;
/// for _layer in 0..32 {
///     let tensors = Tensors::new(&q, &k, &v, &mut out).key_lengths(&lengths).schedule(&schedule);
///     plan.run(&stream, tensors.workspace(&mut workspace))?;
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Scheduler {
    pub(super) problem: Problem,
    pub(super) executable: Executable,
}

impl Scheduler {
    /// The size of a schedule.
    pub fn schedule_bytes(&self) -> usize {
        self.executable.program().workspace_bytes as usize
    }

    /// Enqueues the making of `schedule`, which must be aligned to 16 bytes. It reads the key lengths and
    /// starts, and the query offsets and lengths, of `lengths`, as far as the problem has them. Like
    /// [`Plan::run`](super::Plan::run), it checks them, does not allocate or wait, and can be captured.
    pub fn run(
        &self,
        stream: &CudaStream,
        mut lengths: Tensors<'_>,
        schedule: &mut impl DevicePtrMut<u8>,
    ) -> Result<()> {
        let device = self.executable.device();
        check_stream(device, stream)?;
        Access::Write(schedule).check(Operand::Schedule, &self.needs(), stream)?;
        // Before the slices are bound, and until they are released: cudarc switches context for both.
        let _current = device.enter()?;
        let (raw, _read) = lengths.bind(&self.needs(), stream)?;
        let (to, _written) = schedule.device_ptr_mut(stream);
        // SAFETY: each slice is of this context and large enough, and cudarc keeps its memory until this has run.
        unsafe { self.run_raw(stream.cu_stream().cast(), &raw, to) }
    }

    /// Like [`run`](Self::run), for memory and streams that cudarc does not own.
    ///
    /// # Safety
    /// `stream` and the lengths are as for [`Plan::run_raw`](super::Plan::run_raw). `schedule` is of
    /// [`schedule_bytes`](Self::schedule_bytes) that overlap nothing else, and stays valid until this has run.
    pub unsafe fn run_raw(&self, stream: *mut c_void, lengths: &RawTensors, schedule: u64) -> Result<()> {
        self.needs().check_address(Operand::Schedule, schedule)?;
        let mut addresses = Addresses::default().with(Operand::Workspace, schedule);
        for operand in LENGTHS {
            self.needs().check_address(operand, lengths.addresses.address(operand))?;
            addresses.set(operand, lengths.addresses.address(operand));
        }
        // SAFETY: the caller's promise.
        unsafe { self.executable.run(stream.cast(), &addresses) }
    }

    pub(super) fn needs(&self) -> Needs<'_> {
        Needs { schedule_bytes: self.schedule_bytes() as u64, ..Needs::of(&self.problem) }
    }
}
