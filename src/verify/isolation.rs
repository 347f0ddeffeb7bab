//! A row's bits depend on its own query and on the keys that it sees, and on nothing else.

use super::{
    inputs::Inputs,
    output::{Mismatch, Output},
    tensor::{HostTensor, row_bytes},
};
use crate::problem::{Operand, Problem};

/// Such rows share their warps with both later and disturbed ones.
fn is_watched(problem: &Problem, query: u32) -> bool {
    query.is_multiple_of(2) && query <= problem.len_q() / 2
}

/// The inputs with the other queries changed, and the keys and values that no watched row sees. The factors
/// lead those rows down every slow path of a softmax.
pub fn disturbed(inputs: &Inputs) -> Inputs {
    let problem = &inputs.problem;
    let seen = problem.rules.visible(problem.len_q() / 2, problem.len_q(), problem.len_k());
    let changed = |operand, factor: &(dyn Fn(u32) -> f32 + Sync)| {
        let tensor = &inputs.tensors[&operand];
        let element = |[batch, head, row, column]: [u32; 4]| {
            tensor.columns([batch, head, row], column..column + 1)[0] * factor(row)
        };
        (operand, HostTensor::from_fn(*tensor.layout(), element))
    };
    let of_query = |query| match is_watched(problem, query) {
        true => 1.0,
        false => [-3.0, 8.0, 700.0][query as usize / 16 % 3],
    };
    let of_key = |key| if key < seen.end { 1.0 } else { -20.0 };
    let mut disturbed = inputs.clone();
    disturbed.tensors.extend([
        changed(Operand::Q, &of_query),
        changed(Operand::K, &of_key),
        changed(Operand::V, &of_key),
    ]);
    disturbed
}

/// Compares the watched rows in the spans of an output that has one for each query.
pub fn check(problem: &Problem, output: &Output, calm: &[u8], disturbed: &[u8]) -> Result<(), Mismatch> {
    let differs = |row: &_| {
        let bytes = row_bytes(&output.layout, *row);
        let bytes = bytes.start as usize..bytes.end as usize;
        calm[bytes.clone()] != disturbed[bytes]
    };
    match output.rows().filter(|row| is_watched(problem, row[2])).find(differs) {
        Some(row) => {
            Err(Mismatch(format!("other rows and unseen keys change row {row:?} of {:?}", output.operand)))
        }
        None => Ok(()),
    }
}
