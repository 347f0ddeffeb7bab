//! Dropout and the attention weights, in either direction.

use super::{Case, Sizes, masks::marked, scores::sharp, spiked};
use crate::{
    problem::{
        Causal::BottomRight,
        DType::{Bf16, Bool, F8E4M3, F16, F32},
        Operand::{self, Mask, WeightsGrad},
        Weights::{Averaged, PerHead},
    },
    verify::{case::Storage, tensor::lowest},
};

pub fn dropout(shape: Sizes) -> Vec<Case> {
    let dropping = |case: Case| case.change(|it| it.dropout(0.5));
    let case = |name| dropping(shape.case(name));
    let mut cases = vec![
        case("a_tenth").change(|it| it.dropout(0.1)),
        // With few weights that count, one wrong draw shows.
        sharp(case("half")),
        case("all").change(|it| it.dropout(1.0)),
        // Tiles then start at keys that are no multiple of their size.
        case("growing_cache_with_window")
            .change(|it| it.causal(BottomRight).window(40, 0))
            .with_key_lengths(&[149, shape.len_k as i32 - 6]),
        case("bool_mask").change(|it| it.mask(Bool)),
        dropping(shape.case_of("fp32", F32, 64)),
        dropping(shape.case_of("causal_d128", Bf16, 128)).change(|it| it.causal(BottomRight)),
    ];
    if !shape.is_backward {
        cases.extend([
            case("k_and_v_heads_differ").change(|it| it.heads_k_and_v(1, 2)),
            case("key_lengths").with_key_lengths(&[shape.len_k as i32 - 101, 37]),
            spiked(dropping(shape.case_of("spikes_in_fp16", F16, 64))),
            case("e4m3").change(|it| it.allow_lowp_kv(F8E4M3, 0.7, 1.9)),
        ]);
    }
    cases
}

/// A forward call returns them, and a backward call is given their gradient.
pub fn weights(shape: Sizes) -> Vec<Case> {
    let keys = shape.len_k as i32;
    let mut cases = Vec::new();
    for (kind, weights) in [("per_head", PerHead), ("averaged", Averaged)] {
        let case_of = |name: &str, dtype, head_dim| {
            let case = shape.case_of(&format!("{kind}_{name}"), dtype, head_dim);
            // About as large as what reaches a weight through the output.
            case.change(|it| it.weights(weights)).filled(WeightsGrad, |_, normal| 16.0 * normal)
        };
        let case = |name| case_of(name, Bf16, 64);
        let stored = |name, storage| case(name).stored(&[Operand::Weights, WeightsGrad], storage);
        let left_padded = |[batch, _, query, key]: [u32; 4]| key > 150 * batch && query != 1;
        cases.extend([
            case("plain"),
            stored("cropped", Storage { offset: 1, ..Storage::padded([0, 1, 3, 6]) }),
            marked(case("left_padded_with_min").change(|it| it.mask(Bf16)), lowest(Bf16), left_padded),
            case("dropout_and_rules")
                .change(|it| it.dropout(0.5).causal(BottomRight).window(40, 0))
                .with_key_lengths(&[keys - 6, 2]),
        ]);
        if shape.is_backward {
            cases.push(case("of_a_sum").stored(&[WeightsGrad], Storage::broadcast(&[0, 1, 2, 3])));
        } else if weights == PerHead {
            cases.extend([
                stored("transposed", Storage::ordered([0, 1, 3, 2])),
                case("e4m3").change(|it| it.allow_lowp_kv(F8E4M3, 0.7, 1.9)),
                sharp(case("softcap").change(|it| it.softcap(5.0))),
                case("no_value_dim").change(|it| it.head_dim_v(0)),
            ]);
        } else {
            let hidden =
                |[_, head, query, _]: [u32; 4], normal| f32::from(head != 1 && query != 1 && normal > 0.0);
            cases.extend([
                case("empty_rows").change(|it| it.mask(Bool)).filled(Mask, hidden),
                case_of("fp32", F32, 64),
                case_of("d203", Bf16, 203),
                case("no_keys").change(|it| it.len_k(0)),
            ]);
        }
    }
    cases
}
