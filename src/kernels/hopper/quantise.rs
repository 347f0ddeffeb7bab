//! The steps that round a 16-bit call's inputs to E4M3, and the 8-bit call that then follows.

use super::fp8::STRETCH;
use crate::{
    arch::Target,
    error::{Result, ensure},
    kernels::arguments::{Arguments, Geometry, group},
    plan::{Address, Program, Value},
    problem::{DType, Layout, Operand, Problem},
};

const INPUTS: [Operand; 3] = [Operand::Q, Operand::K, Operand::V];
const THREADS: u32 = 512;

/// The call on the rounded tensors, which are contiguous.
pub fn rounded_call(problem: &Problem) -> Result<Problem> {
    ensure!(problem.options.allow_fp8, Unsupported, "quantise needs a call that allows fp8");
    // Such keys may hold anything, and would spoil the mean and the scales.
    let (len_q, len_k) = (problem.len_q(), problem.len_k());
    let [first, last] = [0, len_q.saturating_sub(1)].map(|row| problem.rules.visible(row, len_q, len_k));
    ensure!(
        first.start == 0 && last.end == len_k,
        Unsupported,
        "quantise needs each key to be seen by some query"
    );
    let mut call = problem.call();
    (call.options.fp8_q, call.options.kv_dtype) = (true, Some(DType::F8E4M3));
    for operand in INPUTS {
        call.strides.remove(&operand);
        call.alignment.remove(&operand);
        call.set_batch_axes(operand, None);
    }
    let rounded = call.build()?;
    let has_whole_rows = INPUTS.iter().all(|&it| rounded.tensor(it).vector_bytes() == 16);
    ensure!(has_whole_rows, Unsupported, "quantise needs head dims that are multiples of 16");
    Ok(rounded)
}

/// About how long the steps take. They read each element twice and write it, and a thread block is slow over its stretch.
pub fn microseconds(problem: &Problem) -> f32 {
    const START_US: f32 = 30.0;
    const ELEMENTS_PER_US: f32 = 0.5e6;
    let elements = |it: Operand| problem.tensor(it).sizes.map(|size| size as f32).iter().product::<f32>();
    START_US + INPUTS.map(elements).iter().sum::<f32>() / ELEMENTS_PER_US
}

/// What those steps leave in the workspace.
pub struct Quantised {
    tensors: [(Layout, Address); 3],
    scales: [Value; 3],
    mean_scores: Address,
}

impl Quantised {
    /// Sets its room aside.
    pub fn new(rounded: &Problem, program: &mut Program) -> Self {
        let tensors = INPUTS.map(|it| rounded.tensor(it)).map(|it| (it, program.reserve(it.span_bytes())));
        let scales = tensors.map(|(Layout { sizes: [batch, heads, rows, _], .. }, _)| {
            let sizes = [batch, heads, rows.div_ceil(STRETCH), 1];
            let layout = Layout::new(DType::F32, sizes, Layout::contiguous_strides(sizes), 16);
            Value::Tensor(program.reserve(layout.span_bytes()), layout.byte_strides())
        });
        Self { tensors, scales, mean_scores: program.reserve(4 * rounded.rows()) }
    }

    /// For `fp8_scales.cuh`.
    pub fn attach(&self, arguments: &mut Arguments) {
        arguments.params.extend(["q_stretches", "k_stretches", "v_stretches"].into_iter().zip(self.scales));
        arguments.params.push(("mean_scores", Value::Pointer(self.mean_scores)));
    }

    /// Turns a program for the rounded call into one for `problem`.
    pub fn before(&self, mut program: Program, problem: &Problem, target: &Target) -> Program {
        INPUTS.iter().zip(&self.tensors).for_each(|(&operand, &(_, room))| program.relocate(operand, room));
        let lanes = problem.widest_head_dim().div_ceil(8).next_power_of_two();
        let key_heads = problem.batch() * problem.k.sizes[1];
        let means = program.reserve(u64::from(key_heads) * u64::from(32 * lanes));
        let arguments = || {
            let mut arguments = Arguments::new();
            arguments.constants.extend([("Element", problem.dtype().into()), ("LANES", lanes.into())]);
            arguments.params.push(("means", Value::Pointer(means)));
            arguments
        };
        let geometry =
            |blocks| Geometry { blocks, threads: THREADS, shared_bytes: 32 * THREADS, wants_l1: true };

        let mut averaging = arguments();
        averaging.params.extend([
            ("k", Value::tensor(Operand::K, &problem.k)),
            ("heads", Value::Divisor(problem.k.sizes[1])),
            ("len_k", Value::count(problem.len_k())),
            ("head_dim", Value::count(problem.head_dim())),
        ]);

        let (mut rounding, sizes) = (arguments(), self.tensors.map(|(it, _)| it.sizes));
        rounding.constants.push(("STRETCH", STRETCH.into()));
        let (params, mut blocks) = (&mut rounding.params, 0);
        params.extend(INPUTS.map(|it| ("sources", Value::tensor(it, &problem.tensor(it)))));
        params.extend(self.tensors.map(|(it, room)| ("targets", Value::Tensor(room, it.byte_strides()))));
        params.extend(self.scales.map(|it| ("scales", it)));
        params.extend(sizes.map(|it| ("heads", Value::Divisor(it[1]))));
        params.extend(sizes.map(|it| ("rows", Value::count(it[2]))));
        params.extend(sizes.map(|it| ("stretches", Value::Divisor(it[2].div_ceil(STRETCH)))));
        params.extend(sizes.map(|it| ("widths", Value::count(it[3]))));
        for [batch, heads, rows, _] in sizes {
            params.push(("first_block", Value::count(blocks)));
            blocks += batch * heads * rows.div_ceil(STRETCH);
        }
        params.extend([
            ("group_k", Value::Divisor(group(problem, problem.k.sizes[1]))),
            ("scale", Value::Float(problem.scale)),
            ("mean_scores", Value::Pointer(self.mean_scores)),
        ]);
        let steps = [
            averaging.launch("average_keys", target, geometry(key_heads)),
            rounding.launch("quantise", target, geometry(blocks)),
        ];
        program.steps.splice(0..0, steps);
        program
    }
}
