//! The shapes and shared memory of `templates/attention/pieces.cuh`.

use std::iter::successors;

use super::prepared::GROUP_BYTES;
use crate::{
    arch::Target,
    kernels::{
        arguments::{Arguments, Geometry, SharedMemory},
        warp_estimate::WarpWork,
        warp_kernel::{FRAGMENT_REGISTERS, copy_bytes},
    },
    plan::{Constant, Value},
    problem::{DType, Operand, Problem},
};

/// The widest piece. One gradient of that width takes half of a thread's registers.
const WIDEST: u32 = 256;

/// What a kernel does with its pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    pub by_keys: bool,
    pub makes_dqk: bool,
    pub makes_dv: bool,
    /// By keys, it makes each block's dQ too, from a copy of dS in shared memory.
    pub adds_dq: bool,
    /// Two warps share each fragment's rows, and all take P and dS from shared memory. Each then holds half as
    /// many sums.
    pub is_wide: bool,
    pub needs_dp: bool,
    /// Whether the operands that have a tile's rows are the same in all of its steps.
    pub rows_stay: bool,
}

impl Work {
    fn column_warps(&self) -> u32 {
        1 + u32::from(self.is_wide)
    }

    /// Of a tile and of a block.
    pub fn least_side(&self) -> u32 {
        16 * self.column_warps()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pieces {
    pub work: Work,
    pub rows: u32,
    pub columns: u32,
    pub warp_rows: u32,
    pub stages: u32,
    /// The fewest that the head dims allow, if this is lower.
    pub chunks: u32,
}

impl Pieces {
    /// The largest shape, up to this one, that fits a thread's registers and the GPU's shared memory.
    pub fn fitted(self, problem: &Problem, target: &Target) -> Self {
        let fewest = problem.widest_head_dim().div_ceil(WIDEST);
        let start =
            Self { chunks: self.chunks.max(fewest), warp_rows: self.warp_rows.min(self.rows), ..self };
        let least = self.work.least_side();
        let narrow = successors(Some(start), |it| match *it {
            Self { warp_rows: 32, .. } if Self { columns: 16, ..*it }.spills(problem) => {
                Some(Self { warp_rows: 16, ..*it })
            }
            Self { columns: 32.., .. } if it.spills(problem) => Some(Self { columns: it.columns / 2, ..*it }),
            _ => None,
        });
        let mut shapes = successors(narrow.last(), |it| {
            Some(match *it {
                Self { stages: 3.., .. } => Self { stages: 2, ..*it },
                Self { columns: 64.., .. } => Self { columns: 32, ..*it },
                Self { warp_rows: 32, .. } => Self { warp_rows: 16, rows: it.rows / 2, ..*it },
                Self { rows: 128.., .. } => Self { rows: 64, ..*it },
                Self { columns, .. } if columns > least => Self { columns: columns / 2, ..*it },
                Self { rows, .. } if rows > least => Self { rows: it.rows / 2, ..*it },
                _ => Self { chunks: 2 * it.chunks, ..*it },
            })
        });
        let fits = |it: &Self| it.lay_out(problem, &mut Vec::new()) <= target.arch.shared_bytes();
        shapes.find(fits).expect("chunks shrink until they fit")
    }

    /// The chunks that a tile's gradients have, each of which is a thread block's.
    pub fn slices(&self, problem: &Problem) -> u32 {
        let [chunk, chunk_v] = self.widths(problem);
        let of_dqk = if self.work.makes_dqk { problem.head_dim().div_ceil(chunk) } else { 1 };
        of_dqk.max(if self.work.makes_dv { problem.head_dim_v().div_ceil(chunk_v) } else { 1 })
    }

    pub fn threads(&self) -> u32 {
        32 * self.rows / self.warp_rows * self.work.column_warps()
    }

    /// Adds the arguments, and returns the geometry of a launch.
    pub fn attach(&self, problem: &Problem, blocks: u32, arguments: &mut Arguments) -> Geometry {
        let [chunk, chunk_v] = self.widths(problem);
        let out_grad = *problem.layout(Operand::OutGrad).unwrap_or(&problem.q);
        let weights_grad = problem
            .layout(Operand::WeightsGrad)
            .copied()
            .filter(|_| self.work.needs_dp || !self.work.makes_dv);
        arguments.constants.extend([
            ("KvElement", problem.k.dtype.into()),
            ("TEAM_THREADS", self.threads().into()),
            ("ROW_TILES", (self.warp_rows / 16).into()),
            ("COLUMN_WARPS", self.work.column_warps().into()),
            ("STAGES", self.stages.into()),
            ("CHUNKS", self.chunks.into()),
            ("CHUNK", chunk.into()),
            ("CHUNK_V", chunk_v.into()),
            ("RESIDENT", self.is_resident().into()),
            ("NEEDS_DP", self.work.needs_dp.into()),
            ("WEIGHTS_GRAD", weights_grad.is_some().into()),
            ("Q_VECTOR", copy_bytes(&[problem.q]).into()),
            ("KV_VECTOR", copy_bytes(&[problem.k, problem.v]).into()),
            ("OUT_GRAD_VECTOR", copy_bytes(&[out_grad]).into()),
        ]);
        if is_wide_biased_fp32(problem) {
            arguments.constants.push(("WIDE_BIASED_FP32", true.into()));
        }
        arguments.params.extend([
            ("q", Value::tensor(Operand::Q, &problem.q)),
            ("k", Value::tensor(Operand::K, &problem.k)),
            ("v", Value::tensor(Operand::V, &problem.v)),
            ("out_grad", Value::tensor(Operand::OutGrad, &out_grad)),
        ]);
        if let Some(layout) = weights_grad {
            arguments.params.extend([
                ("weights_grad", Value::tensor(Operand::WeightsGrad, &layout)),
                ("head_share", Value::Float(head_share(problem, layout.sizes[1]))),
            ]);
        }
        Geometry {
            blocks,
            threads: self.threads(),
            shared_bytes: self.lay_out(problem, &mut arguments.constants),
            wants_l1: false,
        }
    }

    pub fn is_resident(&self) -> bool {
        self.work.rows_stay && self.chunks == 1
    }

    /// Of a chunk of Q and K, and of V.
    pub fn widths(&self, problem: &Problem) -> [u32; 2] {
        let step = if problem.k.dtype.is_fp8() || self.work.is_wide { 32 } else { 16 };
        [problem.head_dim(), problem.head_dim_v()]
            .map(|dim| dim.div_ceil(self.chunks).max(1).next_multiple_of(step))
    }

    fn spills(&self, problem: &Problem) -> bool {
        self.registers(problem) > FRAGMENT_REGISTERS
    }

    /// Of a thread's fragments.
    fn registers(&self, problem: &Problem) -> u32 {
        let [chunk, chunk_v] = self.widths(problem);
        if self.work.is_wide {
            return chunk.max(chunk_v) / 2 + self.columns * 5 / 8;
        }
        let sums = (u32::from(self.work.makes_dqk) * chunk + u32::from(self.work.makes_dv) * chunk_v) / 2;
        let per_column_quarters = if problem.dtype() == DType::F32 { 8 } else { 5 };
        self.warp_rows / 16 * (sums + self.columns * per_column_quarters / 4)
    }

    /// `sums_dq` is whether a block's dQ is added to sums.
    pub fn warp_work(&self, problem: &Problem, sums_dq: bool) -> WarpWork {
        let ([qk, v], Work { makes_dqk, makes_dv, needs_dp, adds_dq, .. }) =
            (self.widths(problem), self.work);
        let (scores, results) =
            (qk + u32::from(needs_dp) * v, u32::from(makes_dqk) * qk + u32::from(makes_dv) * v);
        WarpWork {
            warps: self.threads() / 32,
            warp_rows: self.warp_rows,
            columns: self.columns,
            column_warps: self.work.column_warps(),
            depth: scores + results,
            loaded_depth: scores,
            column_width: qk + v,
            dq: (u32::from(adds_dq) * qk, sums_dq),
            is_backward: true,
            registers: self.registers(problem),
            shared_bytes: self.lay_out(problem, &mut Vec::new()),
        }
    }

    /// Appends the offsets of the kernel's shared memory, and returns its size.
    fn lay_out(&self, problem: &Problem, constants: &mut Vec<(&'static str, Constant)>) -> u32 {
        let Work { by_keys, makes_dv, needs_dp, .. } = self.work;
        let [pitch, pitch_v] = self.widths(problem).map(|width| width * problem.dtype().bytes() + 16);
        let (mut resident, mut slot) = (SharedMemory::default(), SharedMemory::default());
        let rows = if self.is_resident() { &mut resident } else { &mut slot };
        constants.extend([
            ("ROW_QK_AT", rows.take(self.rows * pitch)),
            ("ROW_VDO_AT", rows.take(u32::from(needs_dp) * self.rows * pitch_v)),
            ("COLUMN_QK_AT", slot.take(self.columns * pitch)),
            ("COLUMN_VDO_AT", slot.take(u32::from(needs_dp || makes_dv) * self.columns * pitch_v)),
            ("STATS_AT", slot.take(u32::from(by_keys) * self.columns / 16 * GROUP_BYTES)),
            ("SLOT_BYTES", slot.bytes.into()),
            ("RING_AT", resident.take(self.stages * slot.bytes)),
        ]);
        for (name, is_copied) in [("DS_AT", self.work.adds_dq), ("WEIGHTS_AT", self.work.is_wide)] {
            constants.extend(is_copied.then(|| (name, resident.take(self.rows * (2 * self.columns + 16)))));
        }
        resident.bytes
    }
}

/// Forward may then have summed a score in another order, and a bias hides how large its roundings are.
fn is_wide_biased_fp32(problem: &Problem) -> bool {
    let is_biased = problem.mask.is_some_and(|mask| mask.dtype != DType::Bool)
        || problem.layout(Operand::AlibiSlopes).is_some()
        || problem.functions.is_some_and(|it| matches!(it.code(), [Some(_), ..]));
    problem.dtype() == DType::F32 && problem.widest_head_dim() > 128 && is_biased
}

/// What each head counts for in weights that have `heads` heads.
pub fn head_share(problem: &Problem, heads: u32) -> f32 {
    if heads == 1 { (problem.heads().max(1) as f32).recip() } else { 1.0 }
}
