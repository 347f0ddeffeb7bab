//! Scales, extreme scores and dtypes.

use super::{Case, Sizes, spiked};
use crate::{
    problem::{
        Causal::BottomRight,
        DType::{Bf16, Bool, F8E4M3, F8E5M2, F16, F32},
        Operand::{K, Mask, Q, V},
    },
    verify::case::Storage,
};

pub fn extremes(shape: Sizes) -> Vec<Case> {
    let causal = |name| shape.case(name).change(|it| it.causal(BottomRight));
    let first_column =
        |value: f32| move |[.., column]: [u32; 4], normal| if column == 0 { value } else { normal };
    let nan_query = |case: Case| {
        case.filled(
            Q,
            |[_, head, query, column], normal| {
                if [head, query, column] == [1, 1, 9] { f32::NAN } else { normal }
            },
        )
    };
    // Kernels walk the keys in either direction, and some wait for a large rise before they rescale.
    let sloped = |[batch, head, key, column]: [u32; 4], normal| match column {
        0 => key as f32 * [0.04, 0.09][head as usize] * [1.0, -1.0][batch as usize],
        _ => 0.1 * normal,
    };
    let mut cases = vec![
        causal("scale_0").change(|it| it.scale(0.0)),
        causal("negative_scale").change(|it| it.scale(-0.3)),
        shape.case("tiny_scale").change(|it| it.scale(1e-30)),
        shape
            .case("below_minus_100")
            .filled(Q, first_column(-32.0))
            .filled(K, first_column(32.0))
            .filled(V, |_, normal| normal + 4.0),
        shape.case_of("sloped_in_fp16", F16, 64).filled(Q, first_column(8.0)).filled(K, sloped),
        spiked(shape.case("spikes")),
        spiked(shape.case("spikes_masked").change(|it| it.mask(Bool))),
        spiked(shape.case_of("spikes_in_fp32", F32, 64)),
        nan_query(shape.case("nan_query")),
        nan_query(causal("nan_query_causal")),
        nan_query(shape.case("nan_query_masked").change(|it| it.mask(Bool))),
        sharp(shape.case("softcap").change(|it| it.softcap(5.0))),
        shape.case("softcap_of_1e30").change(|it| it.softcap(1e30)),
        shape.case("softcap_of_1e38").change(|it| it.softcap(1e38)),
        shape.case("softcap_of_the_largest_float").change(|it| it.softcap(f32::MAX)),
        shape
            .case("softcap_of_the_smallest_float")
            .change(|it| it.softcap(f32::MIN_POSITIVE).scale(8.0))
            .filled(Q, |[_, _, query, _], normal| if query % 2 == 0 { 0.0 } else { normal }),
        causal("softcap_causal").change(|it| it.softcap(30.0)),
        shape.case("softcap_with_negative_scale").change(|it| it.softcap(2.0).scale(-0.3)),
    ];
    let only_first = |[.., column]: [u32; 4], _| if column == 0 { 1024.0 } else { 0.0 };
    for dtype in [Bf16, F32] {
        let case = |name| shape.case_of(&format!("{dtype}_{name}"), dtype, 64);
        cases.push(case("all_133120").filled(Q, |_, _| 133_120.0).filled(K, |_, _| 133_120.0));
        cases.push(case("below_minus_2e5").filled(Q, first_column(-1600.0)).filled(K, only_first));
    }
    // Odd rows see nothing of the first and last blocks, and then only such scores.
    let middle = |[.., query, key]: [u32; 4], _| f32::from(query % 2 == 0 || (130..190).contains(&key));
    let masked = shape.case("below_minus_2e5_after_hidden_blocks").change(|it| it.mask(Bool));
    cases.push(masked.filled(Q, first_column(-1600.0)).filled(K, only_first).filled(Mask, middle));
    cases
}

/// Three times normal, which puts most of a row's weight on a few keys.
pub fn sharp(case: Case) -> Case {
    [Q, K, V].into_iter().fold(case, |case, operand| case.filled(operand, |_, normal| 3.0 * normal))
}

pub fn dtypes(shape: Sizes) -> Vec<Case> {
    let fp8 = |name, dtype, kv_dtype| {
        shape.case_of(name, dtype, 64).change(|it| it.allow_lowp_kv(kv_dtype, 0.7, 1.9))
    };
    let without_gradients = [
        fp8("bf16_on_e4m3", Bf16, F8E4M3),
        fp8("fp16_on_e5m2", F16, F8E5M2),
        fp8("e4m3_near_its_limits", Bf16, F8E4M3)
            .filled(K, |_, normal| 0.01 * normal)
            .filled(V, |_, normal| (200.0 * normal).clamp(-448.0, 448.0))
            .change(|it| it.scale(20.0)),
        fp8("e4m3_cache", Bf16, F8E4M3).change(|it| it.causal(BottomRight)).with_key_lengths(&[300, 41]),
        fp8("e5m2_off_by_1", Bf16, F8E5M2).stored(&[K, V], Storage { offset: 1, ..Storage::CONTIGUOUS }),
    ];
    let mut cases: Vec<_> = without_gradients.into_iter().filter(|_| !shape.is_backward).collect();
    cases.push(shape.case_of("fp32_causal_d128", F32, 128).change(|it| it.causal(BottomRight)));
    for dtype in [Bf16, F16, F32] {
        cases.push(shape.case_of(&dtype.to_string(), dtype, 64));
        cases.push(sharp(shape.case_of(&format!("{dtype}_sharp"), dtype, 64)));
    }
    // With so few terms plain attention has next to no error, and with such values the scores' shows.
    for head_dim in [3, 8] {
        let case = shape.case_of(&format!("fp32_within_9_d{head_dim}"), F32, head_dim);
        let spread = |case: Case, operand| case.filled(operand, |_, normal| 9.0 * normal.tanh());
        cases.push([Q, K, V].into_iter().fold(case, spread));
    }
    cases
}
