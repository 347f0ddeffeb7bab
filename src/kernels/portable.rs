//! The `portable` family: any layout, head dim and GPU, and fp32.

use std::iter::successors;

use super::{
    Config, Family, Knob,
    arguments::{keys_in_reach, vary},
    config::{SWITCH, knobs},
    estimate::{COMBINE_US, Load, Walks},
    has_clear_leader, invariant, mask, packed,
    warp_kernel::{Packing, WarpKernel},
};
use crate::{
    arch::{Arch, Target},
    error::{Result, ensure},
    plan::Program,
    problem::{DType, Problem},
};

pub struct Portable;

/// The rule of thumb's `block_q`, `block_k` and `warp_rows`.
const TILES: [(u32, u32, u32); 5] = [(128, 32, 32), (128, 64, 32), (128, 64, 16), (64, 64, 16), (64, 32, 16)];

knobs! {
    /// Query rows in a tile.
    block_q: u32 = &[64, 16, 32, 128, 256],
    /// Keys in a block.
    block_k: u32 = &[64, 16, 32, 128],
    /// Rows that one warp owns. With 32, each value read from shared memory is used twice.
    warp_rows: u32 = &[16, 32],
    /// Warps that share those rows and halve the columns, so that a wide V needs the scores only once.
    sides: u32 = &[1, 2],
    /// Buffers that pieces of K and V pass through.
    stages: u32 = &[2, 3, 4],
    /// Tiles in a thread block: for short queries, several heads.
    teams: u32 = &[1, 2, 4],
    /// A mask tensor is scanned first, so that hidden blocks are skipped.
    scan: bool = SWITCH,
    /// Keys are split until each SM has about this many tiles. With 0, or in a packed batch, they never are.
    tiles_per_sm: u32 = &[0, 1, 2, 4],
}

const PLAIN: Knobs = Knobs {
    block_q: 64,
    block_k: 32,
    warp_rows: 16,
    sides: 1,
    stages: 2,
    teams: 1,
    scan: false,
    tiles_per_sm: 0,
};

impl Knobs {
    fn kernel(&self) -> WarpKernel {
        WarpKernel {
            warps: self.block_q / self.warp_rows,
            dim_splits: self.sides,
            row_tiles: self.warp_rows / 16,
            block_k: self.block_k,
            stages: self.stages,
            teams: self.teams,
            scan: self.scan,
            packing: None,
        }
    }

    /// Of each tile's keys.
    fn splits(&self, problem: &Problem, target: &Target) -> u32 {
        /// A split must pay for its fp32 results.
        const FEWEST_KEYS: u32 = 128;
        if problem.is_packed() || problem.is_invariant() || self.teams > 1 {
            return 1;
        }
        let wanted = u64::from(self.tiles_per_sm * target.sm_count) / self.kernel().teams_per_split(problem);
        (wanted as u32).min(keys_in_reach(problem) / FEWEST_KEYS).max(1)
    }

    /// The fit is of tiles with several warps and blocks, in fp16 and bf16.
    fn microseconds(&self, problem: &Problem, target: &Target) -> Option<f32> {
        const START_US: f32 = 4.0;
        let is_narrow = problem.widest_head_dim() <= 256;
        let is_long = problem.len_q() > 64 && problem.len_k() > 64;
        if !(problem.dtype().is_half() && is_narrow && is_long && self.teams * self.sides == 1) {
            return None;
        }
        let (kernel, splits) = (self.kernel(), self.splits(problem, target));
        let load =
            kernel.warp_work(problem).load(Walks::of(problem, kernel.tiling(), splits), problem, target);
        let rows =
            problem.rows() as f32 + (problem.batch() * problem.k.sizes[1]) as f32 * problem.len_k() as f32;
        let bytes = 2.0 * rows * (problem.head_dim() + problem.head_dim_v()) as f32;
        Some(
            if splits > 1 { START_US + COMBINE_US } else { START_US }
                + Load::microseconds(&[load], bytes, problem),
        )
    }

    /// The next thing to give up for shared memory or registers.
    fn smaller(&self) -> Option<Self> {
        Some(match *self {
            Self { stages: 3.., .. } => Self { stages: 2, ..*self },
            Self { block_k: 64.., .. } => Self { block_k: 32, ..*self },
            Self { warp_rows: 32, .. } => Self { warp_rows: 16, ..*self },
            Self { block_q: 128.., .. } => Self { block_q: 64, ..*self },
            Self { block_k: 32, .. } => Self { block_k: 16, ..*self },
            Self { block_q: 32.., .. } => Self { block_q: self.block_q / 2, ..*self },
            _ => return None,
        })
    }
}

/// For the sequences of a packed batch that have at most `short_len` queries and keys.
pub(super) fn for_short_sequences(short_len: u32, problem: &Problem) -> WarpKernel {
    let block_q = if short_len <= 32 { 32 } else { 64 };
    // A narrower block sums alike if it has all the keys.
    let block_k = if problem.is_invariant() && short_len > 32 { invariant::BLOCK_K } else { 32 };
    Knobs { block_q, block_k, stages: 3, ..PLAIN }.kernel()
}

/// The tallest tile that is of use and fits.
fn invariant_rule_of_thumb(problem: &Problem, target: &Target) -> Knobs {
    let shortest = Knobs { block_q: 16, block_k: invariant::BLOCK_K, ..PLAIN };
    // Short sequences of uneven lengths would leave most of a taller tile empty.
    let tallest =
        covering(problem.typical().len_q(), if packed::usual_short_len(problem) > 0 { 32 } else { 128 });
    let heights = [128, 64, 32].into_iter().filter(|&it| it <= tallest);
    let mut choices = heights.flat_map(|block_q| [3, 2].map(|stages| Knobs { block_q, stages, ..shortest }));
    choices.find(|knobs| knobs.kernel().check(problem, target).is_ok()).unwrap_or(shortest)
}

/// Whether a row of the output is more than one warp holds with ease.
fn is_wide(problem: &Problem) -> bool {
    problem.head_dim_v() * problem.dtype().bytes() > 512
}

/// The smallest tile that covers `length`, within `16..=most`.
pub(super) fn covering(length: u32, most: u32) -> u32 {
    length.next_power_of_two().clamp(16, most)
}

impl Family for Portable {
    fn name(&self) -> &'static str {
        "portable"
    }

    fn knobs(&self) -> &'static [Knob] {
        Knobs::ALL
    }

    fn decisive_knobs(&self) -> [&'static [&'static str]; 2] {
        [&["sides", "scan"], &["block_q", "block_k"]]
    }

    fn supports(&self, problem: &Problem, _: &Target) -> Result<()> {
        ensure!(!problem.k.dtype.is_fp8(), Unsupported, "portable takes no fp8 K and V");
        ensure!(!problem.is_on_cache(), Unsupported, "portable takes no cache");
        Ok(())
    }

    fn default_config(&self, problem: &Problem, target: &Target) -> Config {
        if problem.is_invariant() {
            return invariant_rule_of_thumb(problem, target).into_config(&Self);
        }
        let (is_packed, problem) = (problem.is_packed(), &problem.typical());
        let fills_gpu = problem.rows() >= 256 * u64::from(target.sm_count);
        let narrow = problem.widest_head_dim() * problem.dtype().bytes() <= 256;
        let block_q = covering(problem.len_q(), if fills_gpu || !narrow { 128 } else { 64 });
        let usual = Knobs {
            block_q,
            block_k: covering(
                problem.len_k(),
                if problem.dtype() == DType::F32 || !narrow { 32 } else { 64 },
            ),
            warp_rows: if block_q == 128 && problem.head_dim_v() <= 64 { 32 } else { 16 },
            sides: 1,
            // Under three, the assembler for Blackwell spills wide rows of fp32.
            stages: if problem.dtype() == DType::F32 && !narrow && target.arch > Arch::SM_90 { 2 } else { 3 },
            teams: 1,
            scan: mask::scan_pays(problem),
            tiles_per_sm: 0,
        };
        let fits = |knobs: &Knobs| knobs.kernel().check(problem, target).is_ok();
        let paired = is_wide(problem).then(|| Knobs { block_q: block_q.min(64), sides: 2, ..usual });
        let mut choices =
            paired.into_iter().chain([usual]).flat_map(|knobs| successors(Some(knobs), Knobs::smaller));
        let usual = choices.find(fits).expect("the smallest fits every head dim on every GPU");
        // Twice the rows leave a warp no registers for a mask.
        let tiles = TILES.into_iter().filter(|&(.., warp_rows)| {
            warp_rows == 16 || problem.mask.is_none() && problem.functions.is_none()
        });
        let mut choices = vec![usual];
        vary(&mut choices, &Vec::from_iter(tiles), |knobs, it| {
            (knobs.block_q, knobs.block_k, knobs.warp_rows) = it
        });
        vary(&mut choices, &[3, 2], |knobs, value| knobs.stages = value);
        let timed =
            choices.into_iter().filter(fits).filter_map(|it| Some((it, it.microseconds(problem, target)?)));
        let whole = timed.min_by_key(|(_, us)| us.to_bits()).map_or(usual, |(knobs, _)| knobs);
        let split = Knobs { tiles_per_sm: 2, ..whole };
        let pays = !is_packed && problem.len_k() >= 512 && split.splits(problem, target) > 2;
        if pays { split } else { whole }.into_config(&Self)
    }

    fn estimate(&self, problem: &Problem, config: &Config, target: &Target) -> Option<f32> {
        let knobs = Some(Knobs::of(config)).filter(|it| it.block_q >= it.warp_rows)?;
        let tiles_per_sm = if problem.is_packed() { 0 } else { knobs.tiles_per_sm };
        Knobs { tiles_per_sm, ..knobs }.microseconds(&problem.typical(), target)
    }

    fn search_space(&self, problem: &Problem, target: &Target) -> Vec<Config> {
        let mut space = vec![Knobs::of(&self.default_config(problem, target))];
        // Warp products reach half the rate of warpgroup products, so they compete only while latency rules.
        if has_clear_leader(problem, target) {
            return Vec::new();
        }
        let (is_packed, problem) = (problem.is_packed(), &problem.typical());
        let (block_q, block_k) = (covering(problem.len_q(), 128), covering(problem.len_k(), 64));
        // Some sequences of a packed batch are far shorter than the typical one.
        let heights = [block_q, block_q / 2, block_q / 4].map(|rows| rows.max(16));
        vary(&mut space, &heights[..2 + usize::from(is_packed)], |knobs, value| knobs.block_q = value);
        let block_k = if is_wide(problem) { block_k.min(32) } else { block_k };
        if !problem.is_invariant() {
            vary(&mut space, &[block_k, (block_k / 2).max(16)], |knobs, value| knobs.block_k = value);
        }
        if is_wide(problem) {
            vary(&mut space, &[1, 2], |knobs, value| knobs.sides = value);
        }
        vary(&mut space, &[16, 32], |knobs, value| knobs.warp_rows = value);
        vary(&mut space, &[2, 3], |knobs, value| knobs.stages = value);
        if problem.len_q() <= 64 {
            vary(&mut space, &[1, 2, 4], |knobs, value| knobs.teams = value);
        }
        vary(&mut space, mask::scan_choices(problem), |knobs, value| knobs.scan = value);
        let split = [0, 1, 2, 4].map(|tiles_per_sm| Knobs { tiles_per_sm, ..space[0] });
        space.extend(
            split
                .into_iter()
                .filter(|it| it.tiles_per_sm == 0 || !is_packed && it.splits(problem, target) > 1),
        );
        space.into_iter().map(|knobs| knobs.into_config(&Self)).collect()
    }

    fn program(&self, problem: &Problem, config: &Config, target: &Target) -> Result<Program> {
        let knobs = Knobs::of(config);
        ensure!(knobs.block_q >= knobs.warp_rows, Unsupported, "block_q is smaller than warp_rows");
        let splits = knobs.splits(problem, target);
        let packing = (splits > 1).then_some(Packing { heads: 1, splits, prefetch_keys: 0 });
        WarpKernel { packing, ..knobs.kernel() }.program(problem, target)
    }
}
