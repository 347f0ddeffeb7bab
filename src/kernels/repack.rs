//! Tensors whose layout keeps the fast loads from them, copied through the workspace.

use super::{
    arguments::{Arguments, Geometry},
    families_for,
};
use crate::{
    arch::Target,
    plan::{Address, Program, Step, TensorMap, Value},
    problem::{DType, Layout, Operand, Problem, Use},
};

const VECTOR_BYTES: u32 = 16;
const THREADS: u32 = 256;
/// Backward reads this many tensors that have a head dim.
const COPIES: usize = 5;

/// A call, as it is once those tensors are in the workspace.
pub struct Repacked {
    /// Its head dims are padded to whole vectors.
    pub problem: Problem,
    moves: Vec<Move>,
}

struct Move {
    operand: Operand,
    is_result: bool,
    /// The caller's. What it broadcasts is copied once.
    distinct: Layout,
    /// Of a row in the workspace.
    vectors: u32,
}

/// Whether TMA and the widest loads cannot take it.
pub fn is_awkward(layout: &Layout) -> bool {
    layout.vector_bytes() < VECTOR_BYTES || layout.batch_axes().rank() > TensorMap::BATCH_AXES
}

/// A copy of such keys would dwarf the call's other memory, and most of them may be unused.
fn has_long_keys(problem: &Problem) -> bool {
    let may_hide_most = problem.rules.key_lengths || problem.mask.is_some() || problem.is_packed();
    problem.len_k() / 2 > problem.len_q() && (may_hide_most || problem.len_q() <= 128)
}

impl Repacked {
    /// `None` if nothing needs it, or if it cannot be done.
    pub fn of(problem: &Problem) -> Option<Self> {
        let with_head_dim = || problem.layouts().filter(|(operand, _)| operand.spec().has_head_dim());
        // Kernels take more care over so few terms of fp32, and must know how few there are.
        let needs_own_dim = problem.dtype() == DType::F32 && problem.head_dim() < 8;
        if problem.is_empty()
            || problem.is_on_cache()
            || needs_own_dim
            || !with_head_dim().any(|(_, layout)| is_awkward(layout))
        {
            return None;
        }
        let padded = |dim: u32| dim.next_multiple_of(VECTOR_BYTES / problem.k.dtype.bytes());
        let (mut call, mut moves) = (problem.call(), Vec::new());
        call.options.scale = Some(problem.scale.into());
        call.options.shape[3] = padded(problem.head_dim()) as usize;
        call.options.head_dim_v = Some(padded(problem.head_dim_v()) as usize);
        for (operand, layout) in with_head_dim() {
            let (width, mut distinct) = (padded(layout.sizes[3]), layout.distinct());
            // All SMs would queue at one line of L2 for a lone row, as a sum's gradient is.
            if distinct.sizes[..3] == [1; 3] {
                distinct.sizes[2] = layout.sizes[2];
            }
            let [batch, heads, rows, _] = distinct.sizes;
            let mut strides = Layout::contiguous_strides([batch, heads, rows, width]);
            let entries = layout.batch_axes().packed(strides[0]);
            let gains_axes = entries.rank() <= TensorMap::BATCH_AXES;
            if layout.vector_bytes() == VECTOR_BYTES
                && width == layout.sizes[3]
                && !(is_awkward(layout) && gains_axes)
            {
                continue;
            }
            (1..3).filter(|&axis| distinct.sizes[axis] == 1).for_each(|axis| strides[axis] = 0);
            call.strides.insert(operand, strides.map(|stride| stride as usize));
            call.set_batch_axes(operand, Some(entries));
            call.alignment.remove(&operand);
            let is_result = operand.spec().use_in(&problem.options) == Use::Write;
            moves.push(Move {
                operand,
                is_result,
                distinct,
                vectors: width * layout.dtype.bytes() / VECTOR_BYTES,
            });
        }
        let can_be_numbered = moves.iter().all(|it| it.threads() < 1 << 30);
        let problem = call.build().ok().filter(|_| can_be_numbered && !moves.is_empty())?;
        Some(Self { problem, moves })
    }

    /// The rule of thumb: whether the products gain more than the copies cost. Its rates are set by judgement.
    pub fn pays(&self, original: &Problem, target: &Target) -> bool {
        // Operations in a microsecond of one SM.
        const WARPGROUP_RATE: f32 = 3.4e6;
        const WARP_RATE: f32 = 1.6e6;
        const ELEMENTWISE_RATE: f32 = 0.4e6;
        let is_of_keys = |it: &Move| matches!(it.operand, Operand::K | Operand::V);
        if has_long_keys(original) && self.moves.iter().any(is_of_keys) {
            return false;
        }
        // Forward loads each of its other tensors once.
        let is_reread = |it: &&Move| match original.is_backward() {
            true => !it.is_result && it.operand != Operand::Out,
            false => is_of_keys(it),
        };
        let loads_singly = |it: &Move| it.distinct.vector_bytes() < 4 || it.distinct.strides[3] != 1;
        let before =
            if self.moves.iter().filter(is_reread).any(loads_singly) { ELEMENTWISE_RATE } else { WARP_RATE };
        let mut fastest = families_for(original).filter(|it| it.is_fastest_at_scale());
        let has_warpgroups = fastest.any(|it| it.supports(&self.problem, target).is_ok());
        let after = if has_warpgroups { WARPGROUP_RATE } else { WARP_RATE };

        let typical = original.typical();
        let (len_q, len_k) = (typical.len_q(), typical.len_k());
        let keys = typical.rules.visible(len_q / 2, len_q, len_k).len() as f32;
        let products = if original.is_backward() { 5.0 } else { 2.0 };
        let operations =
            products * typical.rows() as f32 * keys * (typical.head_dim() + typical.head_dim_v()) as f32;
        operations * (before.recip() - after.recip()) / target.sm_count as f32 > self.microseconds(target)
    }

    /// About how long the copies take.
    pub fn microseconds(&self, target: &Target) -> f32 {
        const LAUNCH_US: f32 = 3.0;
        const SM_BYTES_PER_US: f32 = 8e3;
        let bytes: u64 = self.moves.iter().map(Move::bytes).sum();
        let launches = [false, true].map(|way| f32::from(self.moves.iter().any(|it| it.is_result == way)));
        LAUNCH_US * (launches[0] + launches[1]) + bytes as f32 / (SM_BYTES_PER_US * target.sm_count as f32)
    }

    /// Turns a program for [`problem`](Self::problem) into one for the call that it came from.
    pub fn around(&self, mut program: Program, target: &Target) -> Program {
        let mut placed: Vec<_> = self.moves.iter().map(|it| (it, program.reserve(it.bytes()))).collect();
        placed.iter().for_each(|(it, room)| program.relocate(it.operand, *room));
        let kind = |(it, _): &(&Move, Address)| (it.is_result, it.distinct.dtype.bytes());
        placed.sort_by_key(kind);
        for alike in placed.chunk_by(|one, next| kind(one) == kind(next)) {
            let place = if alike[0].0.is_result { program.steps.len() } else { 0 };
            program.steps.insert(place, launch(alike, target));
        }
        program
    }
}

impl Move {
    fn rows(&self) -> u64 {
        self.distinct.sizes[..3].iter().copied().map(u64::from).fold(1, u64::saturating_mul)
    }

    fn bytes(&self) -> u64 {
        self.rows() * u64::from(self.vectors * VECTOR_BYTES)
    }

    fn threads(&self) -> u64 {
        self.rows().div_ceil(32).saturating_mul((32 * self.vectors).into())
    }

    fn goes_down(&self) -> bool {
        let [.., row, column] = self.distinct.strides;
        (1..column).contains(&row)
    }
}

/// Of copies in one direction, whose elements have one size.
fn launch(copies: &[(&Move, Address)], target: &Target) -> Step {
    let (first, _) = copies[0];
    let mut first_blocks = [0; COPIES + 1];
    for index in 0..COPIES {
        let blocks = copies.get(index).map_or(0, |(it, _)| it.threads().div_ceil(THREADS.into()));
        first_blocks[index + 1] = first_blocks[index] + blocks as u32;
    }
    // Only the size of an element counts, so dtypes share kernels.
    let element = match first.distinct.dtype.bytes() {
        1 => DType::F8E4M3,
        2 => DType::Bf16,
        _ => DType::F32,
    };
    let mut arguments = Arguments::new();
    arguments.constants.extend([
        ("Element", element.into()),
        ("COPIES", (COPIES as u32).into()),
        ("UNPACKS", first.is_result.into()),
    ]);
    let mut array = |name, value: fn(&Move, Address) -> Value| {
        // No thread block takes those past the last.
        arguments
            .params
            .extend(copies.iter().cycle().take(COPIES).map(|&(it, room)| (name, value(it, room))));
    };
    array("tensor", |it, _| Value::tensor(it.operand, &it.distinct));
    array("packed", |_, room| Value::Pointer(room));
    array("all_rows", |it, _| Value::count(it.rows() as u32));
    array("heads", |it, _| Value::Divisor(it.distinct.sizes[1]));
    array("rows", |it, _| Value::Divisor(it.distinct.sizes[2]));
    array("width", |it, _| Value::count(it.distinct.sizes[3]));
    array("vectors", |it, _| Value::Divisor(it.vectors));
    array("goes_down", |it, _| Value::Int(it.goes_down().into()));
    arguments.params.extend(first_blocks[..COPIES].iter().map(|&block| ("first_block", Value::count(block))));
    let geometry =
        Geometry { blocks: first_blocks[COPIES], threads: THREADS, shared_bytes: 0, wants_l1: true };
    arguments.launch("repack", target, geometry)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        arch::Arch,
        kernels::{self, default_config},
        problem::ProblemBuilder,
    };

    fn bf16(shape: [usize; 4]) -> ProblemBuilder {
        Problem::builder(DType::Bf16, shape)
    }

    fn channels_first(shape @ [_, heads, length, dim]: [usize; 4]) -> ProblemBuilder {
        let strides = [heads * length * dim, length * dim, 1, length];
        [Operand::Q, Operand::K, Operand::V].into_iter().fold(bf16(shape), |all, it| all.strides(it, strides))
    }

    /// The rule of thumb's family, and whether it repacks.
    fn choice(builder: &ProblemBuilder, arch: &str) -> (&'static str, bool) {
        let config =
            default_config(&builder.build().unwrap(), &Target::typical(arch.parse().unwrap())).unwrap();
        (config.family().name(), config.repacks())
    }

    #[test]
    fn a_copy_is_made_where_it_is_far_cheaper() {
        let summed = bf16([2, 16, 4096, 128]).backward().strides(Operand::OutGrad, [0; 4]);
        assert_eq!(choice(&summed, "sm_90"), ("hopper-backward", true));
        assert_eq!(choice(&summed, "sm_80"), ("portable-backward", true));
        assert_eq!(choice(&bf16([2, 16, 2048, 33]), "sm_90"), ("hopper", true));
        assert_eq!(choice(&bf16([2, 16, 2048, 100]), "sm_90"), ("hopper", true));
        assert_eq!(choice(&channels_first([2, 1, 6240, 384]), "sm_90"), ("portable", true));
    }

    #[test]
    fn no_copy_is_made_of_what_is_aligned_small_read_once_or_a_cache() {
        let step = bf16([8, 32, 1, 33]).len_k(32768);
        let odd_queries = bf16([2, 16, 2048, 64]).alignment(Operand::Q, 2);
        for (builder, arch) in [
            (bf16([2, 16, 2048, 40]).strides(Operand::K, [0, 0, 120, 1]), "sm_90"),
            (bf16([1, 4, 64, 33]), "sm_90"),
            (step, "sm_90"),
            (bf16([8, 128, 1, 33]).heads_kv(1).len_k(1 << 17), "sm_90"),
            (bf16([8, 32, 1024, 100]).len_k(1 << 17).key_lengths(), "sm_90"),
            (bf16([8, 32, 1024, 100]).len_k(1 << 15).mask(DType::Bool), "sm_90"),
            (odd_queries, "sm_80"),
        ] {
            assert!(!choice(&builder, arch).1, "{builder:?}");
        }
    }

    #[test]
    fn the_gradient_of_a_sum_takes_one_head() {
        let (plain, target) = (bf16([2, 16, 4096, 128]).backward(), Target::typical(Arch::SM_90));
        let [plain, summed] = [plain.clone(), plain.strides(Operand::OutGrad, [0; 4])].map(|builder| {
            let problem = builder.build().unwrap();
            kernels::program(&problem, &default_config(&problem, &target).unwrap(), &target).unwrap()
        });
        assert_eq!((summed.workspace_bytes - plain.workspace_bytes) / 1024, 4096 * 256 / 1024);
        assert!(summed.launches().skip(1).map(|it| &it.kernel).eq(plain.launches().map(|it| &it.kernel)));
    }
}
