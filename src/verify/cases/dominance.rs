//! Scores as trained models have them: rows that one key dominates, beside rows that it must not disturb.

use super::{Case, Sizes, scores::sharp};
use crate::problem::{
    Causal::BottomRight,
    DType::{Bf16, Bool, F16, F32},
    Operand::{K, Q},
    ProblemBuilder,
};

/// Each query gives one of four keys, spread over the blocks, a lead of 8 to 30 over the best of the rest.
/// All its scores are raised by one of `levels`.
fn led(case: Case, len_k: u32, levels: &'static [f32]) -> Case {
    const BEST_OF_THE_REST: f32 = 3.5;
    let leaders = [0, len_k / 3, 2 * len_k / 3, len_k - 1];
    case.filled(Q, |[.., query, column], normal| match column {
        ..4 if column == query % 4 => BEST_OF_THE_REST + 8.0 + (query * 7 % 23) as f32,
        ..4 => 0.0,
        4 => levels[query as usize % levels.len()],
        _ => normal,
    })
    // The default scale of head dim 64 undoes the 8.
    .filled(K, move |[.., key, column], normal| match column {
        ..4 => 8.0 * f32::from(key == leaders[column as usize]),
        4 => 8.0,
        _ => normal,
    })
}

pub fn leading_keys(shape: Sizes) -> Vec<Case> {
    let case = |name, dtype| led(shape.case_of(name, dtype, 64), shape.len_k, &[0.0]);
    let raised = |name, dtype| led(shape.case_of(name, dtype, 64), shape.len_k, &[250.0, -990.0, 9000.0]);
    vec![
        case("bf16", Bf16),
        case("fp16", F16),
        case("fp32", F32),
        case("causal", Bf16).change(|it| it.causal(BottomRight)),
        case("masked", Bf16).change(|it| it.mask(Bool)),
        case("dropout", Bf16).change(|it| it.dropout(0.5)),
        raised("large_scores", Bf16),
        raised("large_scores_in_fp16", F16),
    ]
}

/// Rows with all their weight on one key add nothing to dK, however large their queries. They are few, so that a
/// kernel must notice each one among ordinary rows.
pub fn sole_keys(shape: Sizes) -> Vec<Case> {
    // Their scores are exact, as the simulator's families sum in different orders.
    let element = |[_, head, query, column]: [u32; 4], normal| match column {
        _ if (query + 5 * head) % 67 == 0 => 3000.0 * f32::from(column == query % 4),
        ..5 => 0.0,
        _ => normal,
    };
    let case = |name| led(shape.case_of(name, F32, 64), shape.len_k, &[0.0]).filled(Q, element);
    vec![case("sole_keys"), case("sole_keys_with_lse_grad").with_lse_grad()]
}

pub fn isolated_rows(shape: Sizes) -> Vec<Case> {
    let case = |name, dtype| {
        let case = shape.case_of(name, dtype, 64).change(|it| it.causal(BottomRight)).disturbed_too();
        // Otherwise dQ is summed in no fixed order.
        if shape.is_backward { case.change(ProblemBuilder::deterministic) } else { case }
    };
    vec![
        case("normal", Bf16),
        sharp(case("sharp", Bf16)),
        led(case("led", Bf16), shape.len_k, &[0.0]),
        sharp(case("sharp_in_fp16", F16)),
        sharp(case("sharp_in_fp32", F32)),
    ]
}
