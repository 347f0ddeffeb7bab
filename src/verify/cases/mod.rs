//! The cases that every family must pass wherever it supports the problem.
//!
//! Each distinct kernel costs a compile, so a case is bf16 with head dim 64 unless its point is
//! another dtype or dim.

mod backward;
mod cache;
mod configs;
mod dominance;
mod fp8;
mod functions;
mod heads;
mod huge;
mod invariant;
mod layout;
mod masks;
mod nested;
mod one_pass;
mod packed;
mod pairs;
mod random;
mod scores;
mod splits;
mod weights;

pub use configs::{covering_sample, winners};
pub use fp8::quantised;
pub use one_pass::in_one_pass;
pub use pairs::pairs;
pub use splits::split_keys;

use super::case::Case;
use crate::problem::{
    DType,
    Operand::{K, Q, V},
    Problem, ProblemBuilder,
};

/// Sizes that no tile divides. Most cases run in both shapes, so that they reach every family.
#[derive(Clone, Copy, Debug)]
struct Sizes {
    name: &'static str,
    /// Each two share a head of K and V.
    heads: u32,
    len_q: u32,
    len_k: u32,
    sm_count: u32,
    is_backward: bool,
}

const RAGGED: Sizes =
    Sizes { name: "ragged", heads: 4, len_q: 203, len_k: 333, sm_count: 3, is_backward: false };
/// With enough SMs that keys are split.
const DECODING: Sizes = Sizes { name: "decoding", len_q: 3, len_k: 901, sm_count: 14, ..RAGGED };
/// Smaller, as a score costs four times as much.
const BACKWARD: Sizes =
    Sizes { name: "backward", heads: 2, len_q: 163, len_k: 277, sm_count: 2, is_backward: true };

type Group = (&'static str, Vec<Case>);

impl Sizes {
    fn problem(self, dtype: DType, head_dim: usize) -> ProblemBuilder {
        self.with_heads(dtype, [2, self.heads as usize], head_dim).heads_kv(self.heads as usize / 2)
    }

    fn with_heads(self, dtype: DType, [batch, heads]: [usize; 2], head_dim: usize) -> ProblemBuilder {
        let builder =
            Problem::builder(dtype, [batch, heads, self.len_q as usize, head_dim]).len_k(self.len_k as usize);
        if self.is_backward { builder.backward() } else { builder }
    }

    fn case_of(self, name: &str, dtype: DType, head_dim: usize) -> Case {
        let mut case = Case::new(format!("{name}::{}", self.name), self.problem(dtype, head_dim));
        case.sm_count = self.sm_count;
        case
    }

    fn case(self, name: &str) -> Case {
        self.case_of(name, DType::Bf16, 64)
    }
}

/// Every fifth query scores two keys so highly that a kernel must rescale what it has summed, whichever
/// way it walks. Normal scores never take that branch. The two score alike, so rounding excuses nothing.
fn spiked(case: Case) -> Case {
    let is_spike = |key| key == 170 || key == 430;
    case.filled(
        Q,
        |[.., query, column], normal| if column > 0 { normal } else { 16.0 * f32::from(query % 5 == 0) },
    )
    .filled(K, move |[.., key, column], normal| match (is_spike(key), column) {
        (true, 0) => 24.0,
        (false, 1..) => normal,
        _ => 0.0,
    })
    .filled(V, move |[.., key, _], normal| if is_spike(key) { 0.1 * normal } else { normal })
}

/// Every case that runs under each family's default config.
pub fn all() -> Vec<Case> {
    let in_both_shapes =
        |cases: fn(Sizes) -> Vec<Case>| [RAGGED, DECODING].into_iter().flat_map(cases).collect();
    let groups: Vec<Group> = vec![
        ("layout", in_both_shapes(layout::strides)),
        ("dims", in_both_shapes(layout::head_dims)),
        ("nested", [RAGGED, DECODING, BACKWARD].into_iter().flat_map(nested::cases).collect()),
        ("sizes", layout::sizes()),
        ("rules", in_both_shapes(masks::rules)),
        ("masks", in_both_shapes(masks::tensors)),
        ("masks::combined", masks::combinations(RAGGED, DECODING)),
        ("prepared", masks::prepared(RAGGED.heads)),
        ("scores", in_both_shapes(scores::extremes)),
        ("dominance", in_both_shapes(dominance::leading_keys)),
        ("isolation", in_both_shapes(dominance::isolated_rows)),
        ("dtypes", in_both_shapes(scores::dtypes)),
        ("dropout", in_both_shapes(weights::dropout)),
        ("weights", in_both_shapes(weights::weights)),
        ("sinks", in_both_shapes(heads::sinks)),
        ("alibi", in_both_shapes(heads::alibi)),
        ("max_scores", in_both_shapes(heads::max_scores)),
        ("fp8_scales", in_both_shapes(heads::scales)),
        ("packed", [RAGGED, BACKWARD].into_iter().flat_map(packed::cases).collect()),
        ("packed::malformed", [RAGGED, BACKWARD].into_iter().flat_map(packed::malformed).collect()),
        ("packed::split", packed::split(BACKWARD)),
        ("cache", cache::cases()),
        ("cache::balanced", cache::balanced()),
        ("cache::latent", cache::latent()),
        ("cache::appending", cache::appending()),
        ("cache::malformed", cache::malformed()),
        ("functions", functions::cases()),
        ("fp8", fp8::cases()),
        ("invariant", invariant::cases()),
        ("random", random::cases()),
        ("huge", huge::cases()),
    ];
    let named = |(group, cases): Group| {
        cases.into_iter().map(move |case| {
            let name = format!("{group}::{}", case.name);
            case.named(name)
        })
    };
    groups.into_iter().chain(backward::groups()).flat_map(named).collect()
}
