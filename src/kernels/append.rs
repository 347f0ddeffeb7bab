//! The step that writes new keys and values into a cache, before the call attends to them.

use super::arguments::{Arguments, Geometry};
use crate::{
    arch::Target,
    error::{Result, ensure},
    plan::{Address, Program, Value},
    problem::{Layout, Operand, Problem},
};

const THREADS: u32 = 256;
/// Elements for each thread.
const EACH: u32 = 4;

/// The program of `attend`, behind that step if the call has one. Queries that are turned go through the
/// workspace, so `attend` is asked about contiguous ones.
pub fn before(
    problem: &Problem,
    target: &Target,
    attend: impl FnOnce(&Problem) -> Result<Program>,
) -> Result<Program> {
    if problem.options.new_keys.is_none() || problem.sequences() == 0 {
        return attend(problem);
    }
    let (mut program, turned) = match problem.options.rotary {
        None => (attend(problem)?, None),
        Some(_) => {
            let mut call = problem.call();
            call.strides.remove(&Operand::Q);
            call.alignment.remove(&Operand::Q);
            let inner = call.build()?;
            let mut program = attend(&inner)?;
            let room = program.reserve(inner.q.span_bytes());
            program.relocate(Operand::Q, room);
            (program, Some((inner.q, room)))
        }
    };
    let (arguments, blocks) = arguments(problem, turned)?;
    if blocks > 0 {
        let geometry = Geometry { blocks, threads: THREADS, shared_bytes: 0, wants_l1: true };
        program.steps.insert(0, arguments.launch("append_keys", target, geometry));
    }
    Ok(program)
}

/// With the number of thread blocks.
fn arguments(problem: &Problem, turned: Option<(Layout, Address)>) -> Result<(Arguments, u32)> {
    let sources = [Operand::NewK, Operand::NewV, Operand::Q].map(|it| (it, problem.tensor(it)));
    let elements = sources.map(|(_, it)| u64::from(it.sizes[1]) * u64::from(it.sizes[3]));
    let pieces = elements.map(|count| count.div_ceil((THREADS * EACH).into()));
    let mut end = 0_u64;
    let block_ends = [0, 1, 2].map(|which| {
        let [entries, _, rows, _] = sources[which].1.sizes.map(u64::from);
        let is_copied = which < 2 || turned.is_some();
        end = end.saturating_add(if is_copied { (entries * rows).saturating_mul(pieces[which]) } else { 0 });
        end
    });
    ensure!(
        end < 1 << 30 && elements.iter().all(|&count| count < 1 << 30),
        Unsupported,
        "it appends more than a launch can number; split the batch"
    );

    let mut arguments = Arguments::new();
    arguments.sequences(problem);
    arguments.pages(problem);
    arguments.constants.extend([
        ("Element", problem.dtype().into()),
        ("KvElement", problem.k.dtype.into()),
        ("EACH", EACH.into()),
        ("ROTARY", turned.is_some().into()),
    ]);
    let params = &mut arguments.params;
    params.extend(sources.map(|(operand, layout)| ("sources", Value::tensor(operand, &layout))));
    params.extend([Operand::K, Operand::V].map(|it| ("targets", Value::tensor_if_any(problem, it))));
    let (queries, room) = turned.unwrap_or((problem.q, Operand::Workspace.into()));
    params.push(("targets", Value::Tensor(room, queries.byte_strides())));
    params.extend(sources.map(|(_, it)| ("head_counts", Value::count(it.sizes[1]))));
    params.extend(sources.map(|(_, it)| ("widths", Value::Divisor(it.sizes[3].max(1)))));
    params.extend(pieces.map(|count| ("pieces", Value::Divisor(count.max(1) as u32))));
    params.extend(block_ends.map(|end| ("block_ends", Value::count(end as u32))));
    params
        .extend([Operand::KScales, Operand::VScales].map(|it| ("scales", Value::tensor_if_any(problem, it))));
    params.extend([problem.k_scale(), problem.v_scale()].map(|scale| ("scale", Value::Float(scale))));
    params.extend([
        ("heads", Value::count(problem.heads())),
        ("rotary_positions", Value::Pointer(Operand::RotaryPositions.into())),
        ("queries_advance", Value::Int(problem.rules.differ_by_query().into())),
    ]);
    if let Some(table) = problem.layout(Operand::RotaryCos) {
        params.extend(
            [Operand::RotaryCos, Operand::RotarySin].map(|it| (it.name(), Value::tensor_if_any(problem, it))),
        );
        params.extend([
            ("positions", Value::count(table.sizes[2])),
            ("pairs", Value::count(table.sizes[3])),
            ("interleaved", Value::Int(problem.options.rotary_interleaved.into())),
        ]);
        arguments.constants.push(("Rotary", table.dtype.into()));
    }
    Ok((arguments, end as u32))
}
