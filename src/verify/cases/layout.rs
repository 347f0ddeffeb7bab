//! Strides, head counts, head dims and sizes.

use super::{Case, DECODING, Sizes};
use crate::{
    problem::{
        Causal, DType,
        Operand::{self, K, KGrad, Out, OutGrad, Q, QGrad, V, VGrad},
        Problem,
    },
    verify::case::Storage,
};

pub const ALL: &[Operand] = &[Q, K, V, Out, OutGrad, QGrad, KGrad, VGrad];

pub fn strides(shape: Sizes) -> Vec<Case> {
    let stored = |name, operands, storage| shape.case(name).stored(operands, storage);
    let offset = |offset| Storage { offset, ..Storage::CONTIGUOUS };
    let fused = |heads: u32| Storage { padding: [0, 8 - heads, 0, 0], ..Storage::ordered([0, 2, 1, 3]) };
    let heads = |name, heads, heads_k, heads_v| {
        let builder = shape.with_heads(DType::Bf16, [1, heads], 64);
        shape.case(name).change(|_| builder.heads_k_and_v(heads_k, heads_v))
    };
    vec![
        shape.case("contiguous"),
        stored("batch_length_heads", ALL, Storage::ordered([0, 2, 1, 3])),
        stored("length_batch_heads", ALL, Storage::ordered([2, 0, 1, 3])),
        stored("heads_batch_length", &[Q, Out, QGrad], Storage::ordered([1, 0, 2, 3])),
        stored("fused_projection", &[Q, QGrad], fused(4)).stored(&[K, V, KGrad, VGrad], fused(2)),
        stored("cropped_from_nan", ALL, Storage::padded([0, 1, 37, 8])),
        stored("broadcast_batch", &[K, V], Storage::broadcast(&[0])),
        stored("broadcast_heads", &[K, V], Storage::broadcast(&[1])),
        stored("broadcast_queries", &[Q], Storage::broadcast(&[0, 1, 2])),
        stored("broadcast_keys_and_dim", &[K], Storage::broadcast(&[2]))
            .stored(&[V], Storage::broadcast(&[3])),
        stored("last_stride_2", ALL, Storage { step: 2, ..Storage::CONTIGUOUS }),
        stored("dim_outermost", ALL, Storage::ordered([3, 0, 1, 2])),
        stored("odd_row_stride", ALL, Storage::padded([0, 0, 0, 3])),
        stored("pointers_off_by_1", ALL, offset(1)),
        stored("pointers_off_by_2", ALL, offset(2)),
        stored("pointers_off_by_4", ALL, offset(4)),
        stored("output_off_by_3", &[Out], offset(3)),
        shape.case_of("fp32_off_by_1", DType::F32, 64).stored(ALL, offset(1)),
        heads("ungrouped_heads", 3, 3, 3),
        heads("groups_of_7", 7, 1, 1),
        heads("k_and_v_heads_differ", 6, 2, 3),
    ]
}

pub fn head_dims(shape: Sizes) -> Vec<Case> {
    let dims: &[(usize, usize)] = if shape.name != DECODING.name {
        &[
            (1, 1),
            (5, 5),
            (16, 16),
            (40, 40),
            (40, 72),
            (72, 72),
            (128, 128),
            (192, 128),
            (32, 200),
            (203, 203),
            (256, 256),
            (512, 512),
            (1024, 1024),
        ]
    } else {
        &[(5, 5), (72, 72), (128, 128), (192, 128), (256, 256), (576, 512)]
    };
    let case = |&(dim, dim_v): &(usize, usize)| {
        let shrink = dim.div_ceil(256) as u32;
        let shape = Sizes { len_q: shape.len_q.div_ceil(shrink), len_k: shape.len_k / shrink, ..shape };
        let case = shape.case_of(&format!("d{dim}_{dim_v}"), DType::Bf16, dim);
        case.change(|it| it.head_dim_v(dim_v)).stored(ALL, Storage::padded([0, 0, 1, 8]))
    };
    dims.iter().map(case).collect()
}

pub fn sizes() -> Vec<Case> {
    let sized =
        |name: &str, dtype, q_shape, len_k| Case::new(name, Problem::builder(dtype, q_shape).len_k(len_k));
    let bf16 = |name: &str, q_shape, len_k| sized(name, DType::Bf16, q_shape, len_k);
    let long_cache = |name, len_q| {
        let mut case = bf16(name, [1, 8, len_q, 128], 4099).change(|it| it.heads_kv(1));
        case.sm_count = 40;
        case
    };
    let mut cases = vec![
        bf16("no_batch", [0, 2, 5, 64], 7),
        bf16("no_heads", [2, 0, 5, 64], 7),
        bf16("no_queries", [2, 2, 0, 64], 7),
        bf16("no_keys", [2, 2, 5, 64], 0),
        bf16("no_keys_under_a_mask", [2, 2, 5, 64], 0).change(|it| it.mask(DType::Bool)),
        bf16("no_value_dim", [2, 2, 5, 64], 7).change(|it| it.head_dim_v(0)),
        bf16("no_query_dim", [2, 2, 5, 0], 7).change(|it| it.head_dim_v(64)),
        bf16("many_short_heads", [9, 8, 64, 16], 64).stored(ALL, Storage::ordered([0, 2, 1, 3])),
        bf16("windows_of_49", [21, 3, 49, 32], 49),
        sized("fp32_20_on_10", DType::F32, [5, 8, 20, 64], 10).stored(ALL, Storage::ordered([2, 0, 1, 3])),
        sized("fp32_8_by_8", DType::F32, [1, 1, 8, 8], 8),
        long_cache("one_query_on_a_long_cache", 1),
        long_cache("33_queries_on_a_long_cache", 33),
        long_cache("129_queries_on_a_long_cache", 129).change(|it| it.len_k(1500)).set(|it| it.shape[1] = 1),
    ];
    // Schedules group heads by how much of them fits in the cache, and few counts divide evenly.
    for (heads, heads_kv, len_k) in [(7, 7, 400), (11, 11, 330), (10, 5, 700)] {
        let case = bf16(&format!("{heads}_heads_beyond_the_cache"), [1, heads, 140, 64], len_k);
        let mut case = case.change(|it| it.heads_kv(heads_kv).causal(Causal::TopLeft).deterministic());
        case.sm_count = 4;
        cases.push(case);
    }
    for (len_q, len_k) in [(1, 1), (1, 65), (65, 1), (64, 64), (129, 127), (256, 256), (385, 37), (17, 513)] {
        let case = |suffix| bf16(&format!("ragged_{len_q}_on_{len_k}{suffix}"), [1, 3, len_q, 64], len_k);
        cases.extend([case(""), case("_causal").change(|it| it.causal(Causal::BottomRight))]);
    }
    cases
}
