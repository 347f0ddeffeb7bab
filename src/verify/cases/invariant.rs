//! Invariant calls are as right as others. `Invariance` compares their bits.

use super::{Case, DECODING, RAGGED, Sizes, dominance, heads, scores};
use crate::problem::{Causal::BottomRight, ProblemBuilder};

/// Three stretches, which one job merges.
const WHOLE: Sizes = Sizes { heads: 2, len_q: 131, len_k: 1100, ..RAGGED };
/// A job for each.
const SPLIT: Sizes = Sizes { len_k: 1100, ..DECODING };

pub fn cases() -> Vec<Case> {
    let in_sizes = |sizes: Sizes| {
        let plain = |case: &Case| {
            let is_usual = |name| case.name.starts_with(name);
            ["bf16", "fp16", "large_scores", "spikes", "nan_query", "far_above_and_below"]
                .into_iter()
                .any(is_usual)
        };
        let groups = [dominance::leading_keys(sizes), scores::extremes(sizes), heads::sinks(sizes)];
        groups.into_iter().flatten().filter(plain)
    };
    let causal = |name, dim| WHOLE.case(name).set(|it| it.shape[3] = dim).change(|it| it.causal(BottomRight));
    let on_cache = |name, dim| causal(name, dim).on_cache(16, &[[1, 2700], [135, 700], [2, 0], [1, 513]]);
    let others = [
        causal("d20_", 20),
        causal("d128_", 128),
        causal("d256_", 256),
        causal("clamped_key_lengths", 64).with_key_lengths(&[-5, 9999]),
        on_cache("paged", 64).prepared_too(),
        on_cache("paged_d20_", 20),
    ];
    let cases = [WHOLE, SPLIT].into_iter().flat_map(in_sizes).chain(others);
    let is_covered = |case: &Case| case.problem().is_ok();
    cases.map(|it| it.change(ProblemBuilder::invariant)).filter(is_covered).collect()
}
