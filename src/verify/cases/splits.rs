//! Ways of splitting keys that no other case is large enough for a family to choose.

use super::{Case, DECODING, Sizes, dominance, heads, masks, scores};
use crate::{
    arch::Arch,
    error::Result,
    kernels::{self, Config},
    problem::DType,
};

/// Two tiles of each head, and SMs for three splits of each or, with two `tiles_per_sm`, six.
const FEW_TILES: Sizes = Sizes { heads: 2, len_q: 131, sm_count: 24, ..DECODING };

/// Rules and masks that leave a split nothing, and whatever is merged or counted once for a row.
const CHOSEN: &[&str] = &[
    "rules::bottom_right",
    "rules::top_left",
    "rules::window",
    "rules::key_lengths",
    "rules::key_lengths_of_0_and_1",
    "masks::bool_stripes",
    "dominance::bf16",
    "dominance::fp16",
    "dominance::dropout",
    "dominance::large_scores",
    "scores::spikes",
    "scores::nan_query",
    "sinks::usual",
    "sinks::far_above_and_below",
    "max_scores::under_spikes",
];

/// Those that `portable` runs too. It merges its splits as `decode` does, but with two fragments in a warp.
const OF_PORTABLE: &[&str] = &["rules::bottom_right", "dominance::dropout", "sinks::usual"];

/// Heads that share lines of memory take their splits in another order.
const OF_NARROW_HEADS: [(Sizes, usize, &str); 3] = [
    (DECODING, 40, "decode block_k=32 stages=3 tiles_per_sm=4 teams=4"),
    (DECODING, 264, "decode block_k=32 stages=3 tiles_per_sm=4 teams=2"),
    (FEW_TILES, 40, "portable block_q=128 block_k=32 warp_rows=32 tiles_per_sm=2"),
];

pub fn split_keys(arch: Arch) -> Result<Vec<(Case, Config)>> {
    let stripes = masks::marked(FEW_TILES.case("bool_stripes"), 0.0, |[batch, _, query, key]| {
        query % 5 != 0 && key.wrapping_sub(query) < 60 + 600 * batch
    });
    let groups = [
        ("rules", masks::rules(FEW_TILES)),
        ("masks", vec![stripes.change(|it| it.mask(DType::Bool))]),
        ("dominance", dominance::leading_keys(FEW_TILES)),
        ("scores", scores::extremes(FEW_TILES)),
        ("sinks", heads::sinks(FEW_TILES)),
        ("max_scores", heads::max_scores(FEW_TILES)),
    ];
    let (hopper, mut found) = (kernels::family("hopper")?, Vec::new());
    for (group, case) in
        groups.into_iter().flat_map(|(group, all)| all.into_iter().map(move |it| (group, it)))
    {
        let name = format!("{group}::{}", case.name.trim_end_matches("::decoding"));
        if OF_PORTABLE.contains(&&name[..]) {
            let config = "portable block_q=128 block_k=32 warp_rows=32 tiles_per_sm=2";
            found.push((case.clone().named(format!("splits::{name}")), config.parse()?));
        }
        if CHOSEN.contains(&&name[..]) && hopper.supports(&case.problem()?, &case.target(arch)).is_ok() {
            let pack = if name == "rules::bottom_right" { 2 } else { 1 };
            let config =
                format!("hopper block_q=128 block_k=64 q_stages=2 pingpong chain pack={pack} tiles_per_sm=2");
            found.push((case.named(format!("splits::{name}")), config.parse()?));
        }
    }
    for (sizes, dim_v, config) in OF_NARROW_HEADS {
        let case = sizes.case_of("", DType::Bf16, 40).change(|it| it.head_dim_v(dim_v));
        found.push((case.named(format!("splits::dims::d40_{dim_v}")), config.parse()?));
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_chosen_case_exists_and_is_split() {
        let cases = split_keys(Arch::SM_90).unwrap();
        assert_eq!(cases.len(), CHOSEN.len() + OF_PORTABLE.len() + OF_NARROW_HEADS.len());
        for (case, config) in cases {
            let program =
                kernels::program(&case.problem().unwrap(), &config, &case.target(Arch::SM_90)).unwrap();
            assert_eq!(program.launches().last().unwrap().kernel.name, "combine_splits", "{}", case.name);
        }
    }
}
