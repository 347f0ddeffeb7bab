//! The step that merges results by their log-sum-exp.

use super::arguments::{Arguments, Geometry};
use crate::{
    arch::Target,
    plan::{Program, Value},
    problem::{BatchAxes, DType, MergeBuilder, MergeTensor, Merging},
};

const THREADS: u32 = 256;

/// One for each kernel that merges results of this dtype, or into it.
pub fn merge_programs(dtype: DType, target: &Target) -> impl Iterator<Item = Program> + use<'_> {
    let merge =
        move |[of_parts, of_out]: [DType; 2]| MergeBuilder::new(of_parts, [1; 5]).out_dtype(of_out).build();
    let pairs = [[dtype; 2], [DType::F32, dtype], [dtype, DType::F32]];
    pairs.into_iter().flat_map(merge).map(|merging| merge_program(&merging, target))
}

/// Each tensor's address is that of its [`MergeTensor::operand`].
pub fn merge_program(merging: &Merging, target: &Target) -> Program {
    let [batch, heads, rows, width] = merging.sizes();
    let (all_rows, fours) = (batch * heads * rows, width.div_ceil(4).max(1));
    let mut arguments = Arguments::new();
    let [of_parts, of_out] = merging.dtypes();
    arguments.constants.extend([("Part", of_parts.into()), ("Element", of_out.into())]);
    let tensor = |it: MergeTensor| (it.name(), Value::tensor(it.operand(), merging.layout(it)));
    arguments.params.extend(MergeTensor::ALL.map(tensor));
    let part_bytes = |it| Value::Batch(BatchAxes::flat(2, merging.part_bytes(it)));
    arguments.params.extend([
        ("out_parts", part_bytes(MergeTensor::Outs)),
        ("lse_parts", part_bytes(MergeTensor::Lses)),
        ("is_aligned", Value::Int(merging.has_aligned_fours().into())),
        ("parts", Value::count(merging.parts())),
        ("all_rows", Value::count(all_rows)),
        ("fours", Value::count(fours)),
        ("width", Value::count(width)),
        ("heads", Value::Divisor(heads.max(1))),
        ("rows", Value::Divisor(rows.max(1))),
    ]);
    let blocks = (u64::from(all_rows) * u64::from(fours)).div_ceil(THREADS.into()) as u32;
    let geometry = Geometry { blocks, threads: THREADS, shared_bytes: 0, wants_l1: true };
    Program { steps: vec![arguments.launch("merge_results", target, geometry)], ..Program::default() }
}
