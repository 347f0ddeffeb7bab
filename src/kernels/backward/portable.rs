//! The `portable-backward` family: the gradients of all that forward accepts, but fp8.

use super::{
    estimate::{self, Dq, PassCost},
    one_pass::OnePass,
    pass::{Assembly, Deal, FEWEST_STEPS, Pass, SPLIT_STEPS, TAIL_WAVES, fewest_steps_choices},
    pieces::{Pieces, Work},
    prepared::{Prepared, Sums},
};
use crate::{
    arch::Target,
    error::{Result, ensure},
    kernels::{
        Config, Family, Knob,
        arguments::{Geometry, vary},
        config::{SWITCH, knobs},
        estimate::Walks,
        has_clear_leader, mask,
        packed::{ANY_LENGTH, Lengths},
        portable::covering,
        warp_kernel::SECTION_BYTES,
    },
    plan::Program,
    problem::{DType, Problem},
};

pub struct PortableBackward;

knobs! {
    /// Queries or keys in a tile. This and the next three shrink where a pass is short or would not fit.
    tile_rows: u32 = &[64, 16, 32, 128],
    /// Keys or queries in a block.
    block_columns: u32 = &[32, 16, 64],
    /// Rows that one warp owns. With 32, each value read from shared memory is used twice.
    warp_rows: u32 = &[16, 32],
    /// Buffers that blocks pass through.
    stages: u32 = &[2, 3],
    /// A mask tensor is scanned first, so that hidden blocks are skipped.
    scan: bool = SWITCH,
    /// The pass by keys makes dQ too. Otherwise dQ takes a pass of its own.
    one_pass: bool = SWITCH,
    /// Where tiles of keys are few, their walks are split into no fewer steps than this.
    fewest_steps: u32 = SPLIT_STEPS,
}

impl Knobs {
    fn passes(&self, problem: &Problem, target: &Target) -> Vec<(Pass, Pieces)> {
        // The parts of fp32 operands leave fewer registers for gradients.
        let most_columns = if problem.dtype() == DType::F32 { 192 } else { 256 };
        let both_fit = problem.head_dim().next_multiple_of(16) + problem.head_dim_v() <= most_columns;
        let is_wide = self.one_pass && !both_fit;
        let shaped = |pass: Pass| {
            let by_keys = pass != Pass::Queries;
            let [len_q, len_k] = problem.max_lengths();
            let (rows, columns) = if by_keys { (len_k, len_q) } else { (len_q, len_k) };
            let (makes_dqk, makes_dv) = (pass.makes_dqk(), pass.makes_dv());
            // Where their counts differ, a head of K meets several of V, or the other way round.
            let rows_stay = !by_keys || problem.k.sizes[1] == problem.v.sizes[1];
            let adds_dq = self.one_pass;
            let work =
                Work { by_keys, makes_dqk, makes_dv, adds_dq, is_wide, needs_dp: makes_dqk, rows_stay };
            let (most_rows, warp_rows) = if is_wide { (64, 16) } else { (u32::MAX, self.warp_rows) };
            let pieces = Pieces {
                work,
                rows: covering(rows, self.tile_rows).clamp(work.least_side(), most_rows),
                columns: covering(columns, self.block_columns).max(work.least_side()),
                warp_rows,
                stages: self.stages,
                chunks: 1,
            };
            (pass, pieces.fitted(problem, target))
        };
        Pass::all(problem, both_fit || is_wide)
            .filter(|&pass| !self.one_pass || pass != Pass::Queries)
            .map(shaped)
            .collect()
    }

    fn one_pass(&self, problem: &Problem, passes: &[(Pass, Pieces)]) -> Result<Option<OnePass>> {
        if !self.one_pass {
            return Ok(None);
        }
        let fits = matches!(passes, [(Pass::KeysAndValues, pieces)] if pieces.is_resident());
        ensure!(
            fits && problem.dtype().is_half() && !problem.is_empty(),
            Unsupported,
            "one_pass needs fp16 or bf16, as many heads in K as in V, and head dims up to 256 that fit shared memory"
        );
        ensure!(
            Prepared::pads_little(problem),
            Unsupported,
            "one_pass needs longer sequences in a packed batch"
        );
        let one_pass = OnePass::new(problem, passes[0].1, self.scan);
        ensure!(
            one_pass.repeats_its_bits() || !problem.options.deterministic,
            Unsupported,
            "one_pass is deterministic only where one tile has all the keys, and skips no block"
        );
        Ok(Some(one_pass))
    }

    /// `None` if they are illegal.
    fn microseconds(&self, problem: &Problem, target: &Target) -> Option<f32> {
        let passes = self.passes(problem, target);
        let dq = match self.one_pass(problem, &passes).ok()? {
            None => Dq::OwnPass,
            Some(it) if it.repeats_its_bits() => Dq::Whole,
            Some(_) => Dq::Summed { is_cleared_late: false },
        };
        let cost = |(pass, pieces, deal): (Pass, Pieces, Deal)| {
            let (splits, work) =
                (deal.splits(problem), pieces.warp_work(problem, matches!(dq, Dq::Summed { .. })));
            PassCost {
                pass,
                splits,
                load: work.load(Walks::of(problem, deal.tiling, splits), problem, target),
            }
        };
        Some(estimate::microseconds(
            problem,
            &Vec::from_iter(dealt(&passes, (problem, target), &ANY_LENGTH, self.fewest_steps).map(cost)),
            dq,
        ))
    }
}

/// Each pass with how it is dealt out.
fn dealt<'a>(
    passes: &'a [(Pass, Pieces)],
    (problem, target): (&'a Problem, &'a Target),
    lengths: &'a Lengths,
    fewest_steps: u32,
) -> impl Iterator<Item = (Pass, Pieces, Deal)> + 'a {
    passes.iter().map(move |&(pass, pieces)| {
        let deal = Deal {
            tiling: pass.tiling(problem, pieces.rows, pieces.columns),
            slots: (target.sm_count * 256 / pieces.threads()).div_ceil(pieces.slices(problem)),
            passes: passes.len() as u32,
            takes_any_splits: true,
            section_bytes: SECTION_BYTES,
            tail_waves: TAIL_WAVES,
            lengths: lengths.clone(),
            fewest_steps,
        };
        (pass, pieces, deal)
    })
}

fn add_passes(
    assembly: &mut Assembly<'_>,
    passes: Vec<(Pass, Pieces)>,
    lengths: &Lengths,
    one_pass: Option<OnePass>,
    fewest_steps: u32,
) -> Result<()> {
    let (problem, target, prepared) = (assembly.problem, assembly.target, assembly.prepared);
    dealt(&passes, (problem, target), lengths, fewest_steps).try_for_each(|(pass, pieces, deal)| {
        let slices = pieces.slices(problem);
        assembly.add_pass(pass, deal, |mut arguments, jobs| {
            arguments.constants.extend([("SLICES", slices.into()), ("ADDS_DQ", one_pass.is_some().into())]);
            if let Some(one_pass) = one_pass {
                one_pass.attach(problem, &prepared, &mut arguments);
            }
            let geometry = pieces.attach(problem, jobs * slices, &mut arguments);
            arguments.launch("warp_backward", target, Geometry { wants_l1: true, ..geometry })
        })
    })
}

/// For the short sequences of a packed batch, which `hopper-backward` leaves.
pub(super) fn add_short_passes(assembly: &mut Assembly<'_>, lengths: &Lengths) -> Result<()> {
    let tile_rows = if *lengths.end() <= 64 { 32 } else { 64 };
    let knobs = Knobs {
        tile_rows,
        block_columns: 32,
        warp_rows: 16,
        stages: 2,
        scan: false,
        one_pass: false,
        fewest_steps: FEWEST_STEPS,
    };
    let passes = knobs.passes(assembly.problem, assembly.target);
    add_passes(assembly, passes, lengths, None, knobs.fewest_steps)
}

impl Family for PortableBackward {
    fn name(&self) -> &'static str {
        "portable-backward"
    }

    fn knobs(&self) -> &'static [Knob] {
        Knobs::ALL
    }

    fn decisive_knobs(&self) -> [&'static [&'static str]; 2] {
        [&["scan"], &["tile_rows", "block_columns", "one_pass"]]
    }

    fn is_backward(&self) -> bool {
        true
    }

    fn supports(&self, _: &Problem, _: &Target) -> Result<()> {
        Ok(())
    }

    fn default_config(&self, problem: &Problem, target: &Target) -> Config {
        let widest = problem.widest_head_dim();
        let block_columns = match problem.dtype() {
            DType::F32 if widest > 128 => 16,
            dtype if dtype.is_half() && widest <= 64 => 64,
            _ => 32,
        };
        let (scan, fewest_steps) = (mask::scan_pays(problem), fewest_steps_choices(problem, 64, target)[0]);
        let usual = Knobs {
            tile_rows: 64,
            block_columns,
            warp_rows: 16,
            stages: 2,
            scan,
            one_pass: false,
            fewest_steps,
        };
        if !estimate::covers(problem) {
            return usual.into_config(&Self);
        }
        let mut choices = vec![usual];
        vary(&mut choices, &[64, 128], |knobs, value| knobs.tile_rows = value);
        let narrower = if (65..=128).contains(&widest) { block_columns } else { block_columns / 2 };
        vary(&mut choices, &[block_columns, narrower], |knobs, value| knobs.block_columns = value);
        vary(&mut choices, &[false, true], |knobs, value| knobs.one_pass = value);
        choices.extend((widest > 128).then_some(Knobs { block_columns: 64, one_pass: true, ..usual }));
        // An SM holds two such tiles only if the assembler happens to save registers. They pay where they spare sums.
        let spares_sums = problem.len_k() <= 128 || problem.len_q() <= 64;
        choices.retain(|it| !it.one_pass || it.tile_rows == 64 || spares_sums && it.block_columns < 64);
        let timed = choices.into_iter().filter_map(|it| Some((it, it.microseconds(problem, target)?)));
        timed.min_by_key(|(_, us)| us.to_bits()).map_or(usual, |(knobs, _)| knobs).into_config(&Self)
    }

    fn estimate(&self, problem: &Problem, config: &Config, target: &Target) -> Option<f32> {
        estimate::covers(problem).then(|| Knobs::of(config).microseconds(problem, target))?
    }

    fn with_other_splits(&self, config: &Config) -> Vec<Config> {
        let with = |&fewest_steps| Knobs { fewest_steps, ..Knobs::of(config) }.into_config(&Self);
        SPLIT_STEPS.iter().map(with).collect()
    }

    fn search_space(&self, problem: &Problem, target: &Target) -> Vec<Config> {
        if has_clear_leader(problem, target) {
            return Vec::new();
        }
        let mut space = vec![Knobs::of(&self.default_config(problem, target))];
        let tiles = [(64, 16), (128, 16), (64, 32), (128, 32), (32, 16), (32, 32), (16, 16)];
        // Some sequences of a packed batch are far shorter than the longest.
        vary(&mut space, &tiles[..if problem.is_packed() { 7 } else { 4 }], |knobs, tile| {
            (knobs.tile_rows, knobs.warp_rows) = tile
        });
        vary(&mut space, &[16, 32, 64], |knobs, value| knobs.block_columns = value);
        vary(&mut space, mask::scan_choices(problem), |knobs, value| knobs.scan = value);
        vary(&mut space, &[false, true], |knobs, value| knobs.one_pass = value);
        vary(&mut space, fewest_steps_choices(problem, 64, target), |knobs, value| {
            knobs.fewest_steps = value
        });
        let mut seen = Vec::new();
        space.retain(|knobs| {
            let shape = (knobs.passes(problem, target), knobs.scan, knobs.fewest_steps);
            !seen.contains(&shape) && {
                seen.push(shape);
                true
            }
        });
        space.into_iter().map(|knobs| knobs.into_config(&Self)).collect()
    }

    fn program(&self, problem: &Problem, config: &Config, target: &Target) -> Result<Program> {
        let knobs = Knobs::of(config);
        let passes = knobs.passes(problem, target);
        let by_keys = passes.iter().filter(|(_, pieces)| pieces.work.by_keys);
        let block_q = by_keys.map(|(_, pieces)| pieces.columns).fold(16, u32::max);
        let one_pass = knobs.one_pass(problem, &passes)?;
        let sums = one_pass.map_or_else(Sums::default, |it| it.sums(problem));
        let mut assembly = Assembly::new(problem, target, knobs.scan, block_q, sums)?;
        assembly.add_delta_terms()?;
        add_passes(&mut assembly, passes, &ANY_LENGTH, one_pass, knobs.fewest_steps)?;
        if let Some(one_pass) = one_pass {
            one_pass.finish(&mut assembly);
        }
        assembly.finish()
    }
}
