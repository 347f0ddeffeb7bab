//! Mask rules and mask tensors.

use super::{Case, RAGGED, Sizes};
use crate::{
    problem::{
        Causal::{BottomRight, TopLeft},
        DType::{self, Bf16, Bool, F16, F32},
        Operand::{K, Mask, Q, V},
        Problem,
    },
    verify::{case::Storage, tensor::lowest},
};

/// The mask is broadcast along `axes`, and its gradient is summed over them.
pub fn trained(case: Case, axes: &[usize]) -> Case {
    let Some(mask) = case.problem().ok().and_then(|it| it.mask) else { return case };
    let shape = std::array::from_fn(|axis| if axes.contains(&axis) { 1 } else { mask.sizes[axis] as usize });
    case.change(|it| it.mask_grad(shape)).stored(&[Mask], Storage::broadcast(axes))
}

pub fn rules(shape: Sizes) -> Vec<Case> {
    let keys = shape.len_k as i32;
    let causal = |name, corner| shape.case(name).change(|it| it.causal(corner));
    let window = |name, before, after| shape.case(name).change(|it| it.window(before, after));
    let few_keys = shape.len_q as usize / 3;
    vec![
        causal("top_left", TopLeft),
        causal("bottom_right", BottomRight),
        causal("top_left_on_few_keys", TopLeft).change(|it| it.len_k(few_keys)),
        causal("bottom_right_on_few_keys", BottomRight).change(|it| it.len_k(few_keys)),
        window("window", 70, 9),
        window("window_of_one_key", 0, 0),
        window("window_past_the_keys", 5, 5).change(|it| it.len_k(few_keys)),
        window("window_open_before", usize::MAX, 9),
        window("window_open_after", 70, usize::MAX),
        window("window_open_after_past_the_keys", 5, usize::MAX).change(|it| it.len_k(few_keys)),
        window("window_from_the_bottom_right", 70, 9).change(|it| it.diagonal(BottomRight)),
        window("window_without_bounds", usize::MAX, usize::MAX),
        causal("sliding_window", BottomRight).change(|it| it.window(150, 0)),
        shape.case("chunks").change(|it| it.chunk(50)),
        shape.case("chunks_of_one_key").change(|it| it.chunk(1)),
        shape.case("chunks_on_tile_edges").change(|it| it.chunk(128)),
        shape.case("chunks_past_the_keys").change(|it| it.chunk(24).len_k(few_keys)),
        causal("chunks_of_a_cache", BottomRight).change(|it| it.chunk(100)).with_key_lengths(&[keys - 7, 2]),
        shape.case("key_lengths").with_key_lengths(&[keys - 100, 37]),
        shape.case("key_lengths_of_0_and_1").with_key_lengths(&[0, 1]),
        shape.case("key_lengths_on_tile_edges").with_key_lengths(&[256, 129]),
        shape.case("key_lengths_out_of_range").with_key_lengths(&[i32::MAX, i32::MIN]),
        causal("growing_cache", BottomRight).with_key_lengths(&[keys - 7, 2]),
        causal("growing_cache_with_window", BottomRight)
            .change(|it| it.window(40, 0))
            .with_key_lengths(&[150, keys]),
    ]
}

pub fn tensors(shape: Sizes) -> Vec<Case> {
    [layouts(shape), hidden_keys(shape), biases(shape), lowest_fills(shape)].into_iter().flatten().collect()
}

/// Masks together with other features. One shape is enough for most, so they take the `cheap` one.
pub fn combinations(full: Sizes, cheap: Sizes) -> Vec<Case> {
    let case = |name: &str, dtype| masked(cheap, name, dtype);
    let all_true = |shape, name| marked(masked(shape, name, Bool), 0.0, |_| true);
    let twinned = |mut case: Case, twin| {
        case.twin = Some(twin);
        case
    };
    let whole_rows = |[.., query, _]: [u32; 4], _| [0.0, lowest(Bf16), f32::NEG_INFINITY][query as usize % 3];
    // So long that a tile's blocks are listed in several rounds.
    let cache = Problem::builder(Bf16, [1, 2, 1, 64]).heads_kv(1).len_k(33_100).mask(Bool);
    let mut cases = vec![
        twinned(
            all_true(full, "all_true_and_causal").change(|it| it.causal(BottomRight)),
            full.problem(Bf16, 64).causal(BottomRight),
        ),
        twinned(
            all_true(cheap, "all_true_and_key_lengths").with_key_lengths(&[cheap.len_k as i32 - 70, 37]),
            cheap.problem(Bf16, 64).key_lengths(),
        ),
        case("bool_and_key_lengths_of_0_and_1", Bool).with_key_lengths(&[0, 1]),
        marked(case("true_only_past_the_key_lengths", Bool), 0.0, |[.., key]| key >= 200)
            .with_key_lengths(&[200, 70]),
        // In the first entry the fills count, as the keys that would outweigh them do not exist.
        case("min_is_all_that_key_lengths_leave", Bf16).with_key_lengths(&[150, 290]).filled(
            Mask,
            |[.., key], _| match key {
                ..150 => lowest(Bf16),
                150..290 => 0.0,
                _ => f32::NAN,
            },
        ),
        case("min_and_infinity_shared_by_keys", Bf16)
            .filled(Mask, whole_rows)
            .stored(&[Mask], Storage::broadcast(&[3])),
        case("bool_on_k_and_v_heads_that_differ", Bool).change(|it| it.heads_k_and_v(1, 2)),
        case("bool_on_e4m3", Bool).change(|it| it.allow_lowp_kv(DType::F8E4M3, 0.7, 1.9)),
        marked(case("long_static_cache", Bool).change(|_| cache), 0.0, |[_, head, _, key]| {
            key < 200 + 170 * head || key > 33_000
        }),
    ];
    cases.extend(lone_elements(cheap));
    // Only rows of an even length are read in pairs.
    cases.extend([Bool, F32].map(|dtype| {
        case(&format!("{dtype}_even_keys"), dtype).change(|it| it.len_k(cheap.len_k as usize + 1))
    }));
    cases
}

/// The scan settles 8 rows by 512 keys at once where all are alike. Here one differs, near their edges.
fn lone_elements(like: Sizes) -> Vec<Case> {
    const KEYS: [u32; 9] = [0, 1, 255, 256, 496, 511, 512, 1008, 1023];
    let shape = Sizes { heads: 2, len_q: 73, len_k: 1101, ..like };
    let is_lone = |[batch, head, query, key]: [u32; 4]| {
        let band = query / 8 + head;
        query % 8 == (band + 3 * batch) % 8 && key == KEYS[(band + batch) as usize % KEYS.len()]
    };
    let telling_values = |[.., key, _]: [u32; 4], normal| if KEYS.contains(&key) { 100.0 } else { normal };
    let both = |(dtype, fill)| {
        let case = |name| masked(shape, &format!("{dtype}_lone_{name}_keys"), dtype);
        [
            marked(case("visible"), fill, is_lone),
            marked(case("hidden"), fill, move |index| !is_lone(index)).filled(V, telling_values),
        ]
    };
    [(Bool, 0.0), (Bf16, f32::NEG_INFINITY), (F32, lowest(F32))].into_iter().flat_map(both).collect()
}

/// With keys enough that every family's default config scans, and queries so few that all serve them.
pub fn prepared(heads: u32) -> Vec<Case> {
    let shape = Sizes { name: "scanned", heads, len_q: 70, len_k: 1101, ..RAGGED };
    let decoding = Sizes { name: "decoding", len_q: 3, sm_count: 14, ..shape };
    // Hidden, mixed and clear cells, which lie elsewhere for each batch entry and head.
    let stripe = |[batch, head, query, key]: [u32; 4]| {
        key.wrapping_sub(300 * batch + 70 * head + query) < 400 && (key < 800 || key % 3 == 0)
    };
    let left_padded = |[batch, _, query, key]: [u32; 4]| key > 600 * batch && query != 1;
    let cases = [
        marked(masked(shape, "bool_stripes", Bool), 0.0, stripe),
        marked(masked(decoding, "bool_stripes", Bool), 0.0, stripe),
        marked(shape.case_of("fp32_bool_stripes", F32, 64).change(|it| it.mask(Bool)), 0.0, stripe),
        marked(masked(shape, "bool_shared_by_queries", Bool), 0.0, stripe)
            .stored(&[Mask], Storage::broadcast(&[1, 2])),
        marked(masked(shape, "left_padded_with_min_and_causal", Bf16), lowest(Bf16), left_padded)
            .change(|it| it.causal(BottomRight)),
        masked(shape, "bias_shared_by_the_batch_and_causal", Bf16)
            .change(|it| it.causal(BottomRight))
            .filled(Mask, move |index, normal| if stripe(index) { normal } else { f32::NEG_INFINITY })
            .stored(&[Mask], Storage::broadcast(&[0])),
    ];
    let prepared = |mut case: Case| {
        case.also_prepared = true;
        case
    };
    cases.map(prepared).into()
}

fn masked(shape: Sizes, name: &str, dtype: DType) -> Case {
    shape.case(name).change(|it| it.mask(dtype))
}

/// A mask that leaves `visible` keys as they are, and has `fill` at the others.
pub fn marked(case: Case, fill: f32, visible: impl Fn([u32; 4]) -> bool + Send + Sync + 'static) -> Case {
    let is_boolean = case.problem().is_ok_and(|it| it.mask.is_some_and(|mask| mask.dtype == Bool));
    case.filled(Mask, move |index, _| match (is_boolean, visible(index)) {
        (true, visible) => f32::from(visible),
        (false, true) => 0.0,
        (false, false) => fill,
    })
}

fn layouts(shape: Sizes) -> Vec<Case> {
    let storages = [
        ("contiguous", Storage::CONTIGUOUS),
        ("aligned_rows", Storage::padded([0, 0, 0, shape.len_k.next_multiple_of(16) - shape.len_k])),
        ("cropped", Storage { offset: 1, ..Storage::padded([0, 1, 3, 6]) }),
        ("transposed", Storage::ordered([0, 1, 3, 2])),
        ("shared_by_heads", Storage::broadcast(&[1])),
        ("shared_by_the_batch", Storage::broadcast(&[0])),
        ("shared_by_queries", Storage::broadcast(&[1, 2])),
        ("shared_by_keys", Storage::broadcast(&[3])),
    ];
    let stored =
        |dtype, (name, storage)| masked(shape, &format!("{dtype}_{name}"), dtype).stored(&[Mask], storage);
    let mut cases: Vec<_> =
        [Bool, Bf16].iter().flat_map(|&dtype| storages.map(|it| stored(dtype, it))).collect();
    cases.extend(storages[1..3].iter().map(|&storage| stored(F32, storage)));
    cases
}

fn hidden_keys(shape: Sizes) -> Vec<Case> {
    let (last, shift) = (shape.len_k - 1, shape.len_k - shape.len_q);
    let mut cases = Vec::new();
    for dtype in [Bool, Bf16] {
        let case = |name| masked(shape, &format!("{dtype}_{name}"), dtype);
        let hide = f32::NEG_INFINITY;
        let mut all_visible = marked(case("all_visible"), hide, |_| true);
        all_visible.twin = (dtype == Bool).then(|| shape.problem(Bf16, 64));
        cases.extend([
            all_visible,
            marked(case("all_hidden"), hide, |_| false),
            marked(case("empty_rows"), hide, |[_, head, query, _]| {
                head != 1 && query % 3 != 1 && query < 150
            }),
            marked(case("only_the_last_key"), hide, move |[.., key]| key == last),
            marked(case("first_tiles_hidden"), hide, move |[batch, .., key]| key > last - 40 - 90 * batch),
            marked(case("middle_tiles_hidden"), hide, move |[.., key]| key < 3 || key > last - 70),
            marked(case("band"), hide, move |[.., query, key]| (query + shift).wrapping_sub(key) < 140)
                .stored(&[Mask], Storage::broadcast(&[0, 1])),
            marked(case("one_hidden_score"), hide, |[.., query, key]| (query, key) != (2, 127))
                .filled(V, |[.., key, _], normal| if key == 127 { 100.0 } else { normal }),
            outweighed(case("hidden_key_scores_1e5"), 1e5, hide),
            case("and_causal").change(|it| it.causal(BottomRight)),
        ]);
    }
    cases.push(masked(shape, "bool_and_key_lengths", Bool).with_key_lengths(&[200, 65]));
    cases.push(masked(shape, "bool_of_any_nonzero_byte", Bool).filled(Mask, |_, normal| 90.0 * normal));
    cases
}

/// Every seventh key scores exactly `score`, has large values, and is masked by `fill`.
fn outweighed(case: Case, score: f32, fill: f32) -> Case {
    let is_special = |key: u32| key % 7 == 3;
    marked(case, fill, move |[.., key]| !is_special(key))
        .filled(Q, |[.., column], normal| if column == 0 { 8.0 } else { normal })
        .filled(K, move |[.., key, column], normal| match (is_special(key), column) {
            (true, 0) => score,
            (false, 1..) => normal,
            _ => 0.0,
        })
        .filled(V, move |[.., key, _], normal| normal + if is_special(key) { 4.0 } else { 0.0 })
}

fn biases(shape: Sizes) -> Vec<Case> {
    let corner = |[.., query, key]: [u32; 4], _| f32::from(query < 2 && key < 100);
    let fp32 = |name, dtype| shape.case_of(name, F32, 64).change(|it| it.mask(dtype));
    vec![
        masked(shape, "zeros_and_ones", Bf16).filled(Mask, corner),
        fp32("fp32_zeros_and_ones", F32).filled(Mask, corner),
        fp32("fp32_boolean_corner", Bool).filled(Mask, corner),
        masked(shape, "negative_zero", Bf16).filled(Mask, |_, normal| 0_f32.copysign(normal)),
        outweighed(masked(shape, "fill_of_100", Bf16), 100.0, -100.0),
        outweighed(masked(shape, "fill_of_10000", Bf16), 9984.0, -9984.0),
        masked(shape, "bias_with_hidden_keys", Bf16).filled(Mask, |[.., key], normal| {
            if key / 100 == 1 || normal < -1.0 { f32::NEG_INFINITY } else { normal }
        }),
        masked(shape, "bias_after_softcap", Bf16).change(|it| it.softcap(1.5)),
        masked(shape, "bias_with_scale_0", Bf16).change(|it| it.scale(0.0)),
        masked(shape, "bool_with_negative_scale", Bool).change(|it| it.scale(-0.2)),
    ]
}

/// A lowest number is an ordinary one: it matters where a row has nothing else.
fn lowest_fills(shape: Sizes) -> Vec<Case> {
    let shift = shape.len_k - shape.len_q;
    let left_padded =
        move |[batch, _, query, key]: [u32; 4]| key <= query + shift && key > batch * (shift + 1);
    let offset_values = |case: Case| case.filled(V, |_, normal| normal + 2.0);
    let mut cases = Vec::new();
    for (dtype, mask) in [(Bf16, Bf16), (Bf16, F32), (F16, F16), (F32, F32)] {
        let case = shape.case_of(&format!("{dtype}_left_padded_with_{mask}_min"), dtype, 64);
        cases.push(offset_values(marked(case.change(|it| it.mask(mask)), lowest(mask), left_padded)));
    }
    let padding = move |[batch, .., key]: [u32; 4]| key > batch * (shift + 1);
    let causal = masked(shape, "min_is_all_that_causality_leaves", Bf16).change(|it| it.causal(BottomRight));
    cases.push(offset_values(marked(causal, lowest(Bf16), padding)));
    cases.push(marked(masked(shape, "fill_of_1e9", F32), -1e9, padding));
    cases.push(
        offset_values(masked(shape, "min_beside_infinity", Bf16))
            .filled(Mask, |[.., key], _| if key < 130 { f32::NEG_INFINITY } else { lowest(Bf16) }),
    );
    cases
}
