//! `portable-backward` with dQ from its pass by keys.

use super::{BACKWARD, Case, Sizes, layout::ALL};
use crate::{
    error::Result,
    kernels::Config,
    problem::{
        Causal::{BottomRight, TopLeft},
        DType::{Bf16, Bool},
    },
    verify::case::Storage,
};

/// One tile has all the keys.
const SHORT: Sizes = Sizes { heads: 4, len_q: 77, len_k: 50, ..BACKWARD };

/// One warp cannot hold both dK and dV.
fn wide(name: &str, sizes: Sizes) -> Case {
    sizes.case_of(name, Bf16, 176)
}

pub fn in_one_pass() -> Result<Vec<(Case, Config)>> {
    let config: Config = "portable-backward tile_rows=64 block_columns=32 one_pass".parse()?;
    let mut split = Sizes { len_q: 600, ..SHORT }.case("split");
    split.sm_count = 24;
    let cases = [
        SHORT.case("whole").change(|it| it.deterministic()),
        SHORT.case("whole_and_causal").change(|it| it.causal(TopLeft)),
        SHORT.case("whole_off_by_1").stored(ALL, Storage { offset: 1, ..Storage::CONTIGUOUS }),
        SHORT.case("with_unvisited_blocks").change(|it| it.causal(BottomRight).len_k(33)),
        SHORT.case("with_no_keys_in_an_entry").with_key_lengths(&[0, 41]),
        split,
        BACKWARD.case("summed"),
        wide("wide", BACKWARD).change(|it| it.causal(BottomRight).dropout(0.1)),
        wide("wide_and_masked", BACKWARD).change(|it| it.mask(Bool).softcap(2.0)),
        wide("wide_and_split", Sizes { len_q: 600, sm_count: 24, ..SHORT }).change(|it| it.head_dim_v(100)),
        wide("wide_and_whole", Sizes { len_k: 20, ..SHORT }).change(|it| it.deterministic()),
        BACKWARD.case("summed_with_idle_warps").change(|it| it.causal(BottomRight)),
    ];
    Ok(cases.map(|case| (case.clone().named(format!("one_pass::{}", case.name)), config.clone())).into())
}
