//! Which of the family's configs to try, and which to use untried.

use super::{BLOCK_KS, Knobs, can_share_bias, estimate, fp8};
use crate::{
    arch::Target,
    kernels::{
        arguments::{sharing_heads, vary},
        invariant, mask, packed,
        schedule::{is_decoding, usual_rows},
    },
    problem::{DType, Layout, Problem},
};

/// The usual heights of a tile, each with its usual width.
fn tile_sizes(problem: &Problem) -> &'static [(u32, u32)] {
    match problem.widest_head_dim() {
        ..=64 => &[(64, 128), (128, 128), (192, 128), (256, 64)],
        65..=128 => &[(64, 128), (128, 128), (192, 64)],
        _ => &[(64, 64), (128, 64)],
    }
}

/// Of the tile sizes, the one that should end first.
pub fn rule_of_thumb(problem: &Problem, target: &Target) -> Knobs {
    if problem.is_invariant() {
        return invariant_rule_of_thumb(problem, target);
    }
    if problem.is_fp8() {
        return fp8::rule_of_thumb(problem, target);
    }
    if problem.is_on_cache() {
        return on_cache(problem);
    }
    let scan = mask::scan_pays(problem);
    // More than two consumers have no registers to spare for a mask's values.
    let only_bits = |mask: Layout| mask.dtype == DType::Bool && scan && !problem.rules.key_lengths;
    let tallest = problem.mask.map_or(256, |mask| if only_bits(mask) { 192 } else { 128 });
    // Nor for dropout's numbers or a function's. And a taller tile would straddle a block mask's usual blocks.
    let tallest = if problem.dropout() > 0.0 || problem.functions.is_some() { 128 } else { tallest };
    let sizes = tile_sizes(problem).iter().filter(|(block_q, _)| *block_q <= tallest);
    let choices = sizes.map(|&(block_q, block_k)| usual_knobs(problem, block_q, block_k));
    let typical = problem.typical();
    let time = |knobs: &Knobs| estimate::microseconds(knobs, &typical, target);
    let whole =
        choices.clone().min_by_key(|knobs| time(knobs).to_bits()).expect("64 rows are never too tall");
    let split = choices.flat_map(|knobs| with_split_keys(knobs, problem, target));
    // Splitting takes two more kernels and a workspace, so it must be well ahead.
    split
        .min_by_key(|knobs| time(knobs).to_bits())
        .filter(|it| time(it) < 0.8 * time(&whole))
        .unwrap_or(whole)
}

/// Its lengths are unknown, so no estimate tells sizes apart. The tallest tile needs long prompts, and has registers
/// to spare only with no options on its scores.
fn on_cache(problem: &Problem) -> Knobs {
    let options = &problem.options;
    let is_plain = problem.softcap().is_none()
        && problem.dropout() == 0.0
        && !options.alibi_slopes
        && problem.functions.is_none();
    let (block_q, block_k, stages) = match problem.widest_head_dim() {
        65..=128 if is_decoding(problem) => (64, 64, 4),
        65..=128 if is_plain && usual_rows(problem) >= 1024 => (192, 64, 3),
        _ => {
            let (block_q, block_k) = tile_sizes(problem)[usize::from(!is_decoding(problem))];
            (block_q, block_k, 2)
        }
    };
    Knobs { stages, ..usual_knobs(problem, block_q, block_k) }
}

fn space_on_cache(problem: &Problem) -> Vec<Knobs> {
    let mut space = vec![on_cache(problem)];
    let sizes = tile_sizes(problem).iter().filter(|(block_q, _)| (*block_q == 64) == is_decoding(problem));
    let narrower = |&(block_q, block_k): &(u32, u32)| [(block_q, block_k), (block_q, block_k.min(64))];
    vary(&mut space, &Vec::from_iter(sizes.flat_map(narrower)), |knobs, size| {
        (knobs.block_q, knobs.block_k) = size
    });
    vary(&mut space, if is_decoding(problem) { &[3, 4] } else { &[2, 3] }, |knobs, value| {
        knobs.stages = value
    });
    // These hardly bear on the sizes, so they are tried on the rule of thumb's.
    let usual = on_cache(problem);
    space.extend([
        Knobs { q_regs: true, q_stages: 1, ..usual },
        Knobs { chain: !usual.chain, ..usual },
        Knobs { dynamic: false, ..usual },
    ]);
    space.extend((usual.cache_producer(problem).warps() == 1).then_some(Knobs { gather: true, ..usual }));
    space
}

/// Each usual height, with the block that an invariant call needs.
fn invariant_tiles(problem: &Problem) -> impl Iterator<Item = Knobs> {
    let sizes = tile_sizes(problem).iter().filter(|(block_q, _)| *block_q <= 192 || !problem.is_on_cache());
    sizes.map(|&(block_q, _)| {
        let knobs = usual_knobs(problem, block_q, invariant::BLOCK_K);
        // With no chain, a tall tile has registers left for the sums of its stretches.
        let knobs = Knobs { chain: knobs.chain && block_q <= 128, ..knobs };
        // Where a tile merges many, all their sums in shared memory are worth more than a second Q.
        let merges_many = problem.is_on_cache() || problem.typical().len_k() > 2048;
        let q_stages = if merges_many && !knobs.chain { 1 } else { knobs.q_stages };
        let is_narrow = problem.widest_head_dim() <= 64;
        let deep = Some(Knobs { stages: 3, ..knobs })
            .filter(|it| (is_narrow || block_q == 64) && it.check(problem).is_ok());
        deep.unwrap_or(Knobs { q_stages, ..knobs })
    })
}

fn invariant_rule_of_thumb(problem: &Problem, target: &Target) -> Knobs {
    let (mut tiles, typical) = (invariant_tiles(problem), problem.typical());
    let chosen = match problem.is_on_cache() {
        true => tiles.find(|knobs| knobs.block_q == on_cache(problem).block_q),
        false => tiles.min_by_key(|knobs| estimate::microseconds(knobs, &typical, target).to_bits()),
    };
    chosen.expect("a cache has one of the usual heights")
}

fn invariant_space(problem: &Problem, target: &Target) -> Vec<Knobs> {
    let usual = invariant_rule_of_thumb(problem, target);
    let is_useful = |it: &Knobs| it.block_q == usual.block_q || it.block_q.min(usual.block_q) > 64;
    let mut space: Vec<_> = invariant_tiles(problem).filter(is_useful).collect();
    vary(&mut space, &[(2, true), (2, false), (1, false)], |knobs, it| (knobs.q_stages, knobs.chain) = it);
    vary(&mut space, &[2, 3, 4], |knobs, value| knobs.stages = value);
    // These hardly bear on the others, so they are tried on the rule of thumb's.
    space.extend([Knobs { pingpong: false, ..usual }, Knobs { dynamic: !usual.dynamic, ..usual }]);
    if problem.is_packed() && !problem.is_on_cache() {
        space
            .extend(packed::short_len_choices(problem).iter().map(|&short_len| Knobs { short_len, ..usual }));
    }
    space
}

/// Each way to split that gives another number of splits.
fn with_split_keys(knobs: Knobs, problem: &Problem, target: &Target) -> Vec<Knobs> {
    let mut choices =
        Vec::from([0, 1, 2, 3].map(|tiles_per_sm| Knobs { tiles_per_sm, o_shared: false, ..knobs }));
    choices.dedup_by_key(|it| it.splits(problem, target));
    choices.into_iter().skip(1).filter(|it| it.check(problem).is_ok()).collect()
}

pub fn plain_knobs(problem: &Problem, block_q: u32, block_k: u32) -> Knobs {
    Knobs {
        block_q,
        block_k,
        stages: 2,
        q_stages: 2,
        q_regs: false,
        o_shared: !problem.is_on_cache(),
        pingpong: block_q > 64,
        chain: problem.mask.is_none(),
        dynamic: problem.is_uneven(),
        section_mib: 16,
        scan: mask::scan_pays(problem),
        bias_shared: false,
        pack: usual_pack(problem),
        short_len: packed::usual_short_len(problem),
        tiles_per_sm: 0,
        gather: false,
        quantise: false,
    }
}

fn usual_knobs(problem: &Problem, block_q: u32, block_k: u32) -> Knobs {
    let (knobs, bias_shared) = (plain_knobs(problem, block_q, block_k), is_per_head(problem));
    let choices = [
        Knobs { bias_shared, ..knobs },
        Knobs { bias_shared, block_k: 64, ..knobs },
        Knobs { q_stages: 1, chain: false, ..knobs },
        Knobs { q_stages: 1, chain: false, o_shared: false, ..knobs },
    ];
    choices.into_iter().find(|knobs| knobs.check(problem).is_ok()).expect("the last fits every head dim")
}

/// A tile of several heads has fewer queries, so it wastes less at a diagonal and at a sequence's end.
fn may_gain_by_packing(problem: &Problem) -> bool {
    let is_short = problem.len_q() <= 128;
    let has_edges = problem.is_packed()
        || if is_short { sharing_heads(problem) > 1 } else { problem.rules.differ_by_query() };
    // On a cache, a tile always holds the whole group.
    has_edges && problem.mask.is_none() && !problem.is_on_cache()
}

/// Also where no heads share K and V, so that the record serves shapes whose heads do.
pub fn usual_pack(problem: &Problem) -> u32 {
    if may_gain_by_packing(problem) { 8 } else { 1 }
}

/// A mask with its own values for each head is nearly always a bias.
fn is_per_head(problem: &Problem) -> bool {
    can_share_bias(problem) && problem.mask.is_some_and(|mask| mask.strides[1] != 0)
}

pub fn space(problem: &Problem, target: &Target) -> Vec<Knobs> {
    if problem.is_invariant() {
        return invariant_space(problem, target);
    }
    if problem.is_fp8() {
        return fp8::space(problem, target);
    }
    if problem.is_on_cache() {
        return space_on_cache(problem);
    }
    let base = rule_of_thumb(problem, target);
    let typical = problem.typical();
    let rows = typical.len_q() * base.packed_heads(problem);
    let useful = |block_q: u32| {
        block_q == base.block_q
            || (128..rows + 64).contains(&block_q)
            || problem.is_packed() && block_q == 128
    };
    let heights = tile_sizes(problem).iter().map(|&(block_q, _)| block_q).filter(|&block_q| useful(block_q));
    let lean =
        Knobs { q_stages: 1, o_shared: false, pingpong: false, chain: false, bias_shared: false, ..base };
    let mut space: Vec<_> = heights.flat_map(|block_q| widths(problem, Knobs { block_q, ..lean })).collect();

    if is_per_head(problem) {
        for knobs in &mut space {
            knobs.bias_shared = true;
        }
    }
    vary(&mut space, mask::scan_choices(problem), |knobs, value| knobs.scan = value);
    // With few keys a tile is soon done, and Q must be fetched further ahead.
    let deepest = if keys_of_tile(&typical, &base) <= 256 { 3 } else { 2 };
    let q_buffers = [(true, 1), (false, 2), (false, 1), (false, deepest)];
    vary(&mut space, &q_buffers, |knobs, q| (knobs.q_regs, knobs.q_stages) = q);
    // One slot that is read to the end is only for where two leave no room for the output.
    space.retain(|knobs| {
        knobs.q_regs
            || knobs.q_stages > 1
            || Knobs { q_stages: 2, o_shared: true, ..*knobs }.check(problem).is_err()
    });
    for knobs in &mut space {
        knobs.o_shared = knobs.tiles_per_sm == 0 && Knobs { o_shared: true, ..*knobs }.check(problem).is_ok();
    }
    vary(&mut space, &[2, 3], |knobs, value| knobs.stages = value);
    vary(&mut space, &[false, true], |knobs, value| knobs.chain = value);
    vary(&mut space, &[false, true], |knobs, value| knobs.pingpong = value || knobs.groups() > 2);
    // Fetching Q early seldom pays without `chain`.
    space.retain(|knobs| knobs.chain || knobs.q_stages < 3 && (!knobs.q_regs || knobs.stages == 2));
    // These hardly bear on the other knobs, so they are tried on the rule of thumb's.
    let mut others = vec![base];
    if problem.is_packed() {
        vary(&mut others, packed::short_len_choices(problem), |knobs, value| knobs.short_len = value);
        vary(&mut others, &[true, false], |knobs, value| knobs.dynamic = value);
    }
    if base.packed_heads(problem) > 1 {
        vary(&mut others, &[1, 8], |knobs, value| knobs.pack = value);
    }
    space.extend(others);
    // And each height, split in each way and not at all, where that promises about as much.
    let time = |knobs: &Knobs| estimate::microseconds(knobs, &typical, target);
    let usual = tile_sizes(problem).iter().filter(|(block_q, _)| *block_q <= base.block_q.max(128));
    for whole in usual.map(|&(block_q, block_k)| usual_knobs(problem, block_q, block_k)) {
        let ways = with_split_keys(whole, problem, target)
            .into_iter()
            .chain((base.tiles_per_sm > 0).then_some(whole));
        space.extend(ways.filter(|it| time(it) < 1.3 * time(&base)));
    }
    space
}

/// The most that a tile sees, where its blocks start with its window.
fn keys_of_tile(problem: &Problem, knobs: &Knobs) -> u32 {
    let (rules, pack) = (problem.rules, knobs.packed_heads(problem));
    match rules.band().filter(|_| pack > 1) {
        Some((before, after)) => {
            problem.len_k().min(before.next_multiple_of(16) + knobs.block_q / pack + after)
        }
        None => problem.len_k(),
    }
}

/// The blocks worth trying under a tile: the usual ones, and for few keys the one that wastes least.
fn widths(problem: &Problem, knobs: Knobs) -> Vec<Knobs> {
    let with = |block_k| Knobs { block_k, ..knobs };
    let fits = |block_k: &u32| with(*block_k).check(problem).is_ok();
    let usual: &[u32] = match (problem.mask, knobs.groups(), problem.widest_head_dim()) {
        (Some(_), ..) => &[128, 64],
        (None, ..=2, ..=128) | (None, 3, ..=64) => &[128],
        (None, 3, _) => &[80, 64],
        _ => &[96, 80, 64],
    };
    // A block costs about as much as 16 more keys.
    let keys = keys_of_tile(&problem.typical(), &knobs);
    let cost = |block_k: &u32| keys.div_ceil(*block_k) * (block_k + 16);
    let ragged = problem.mask.is_none() && keys < 1024;
    // The sequences of a packed batch end anywhere.
    let narrow = (ragged && problem.is_packed()).then_some(64).filter(fits);
    let thrifty = BLOCK_KS.iter().copied().filter(fits).min_by_key(cost).filter(|_| ragged);
    usual.iter().copied().filter(fits).chain(thrifty).chain(narrow).map(with).collect()
}
