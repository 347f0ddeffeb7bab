//! Configs other than the defaults: a sample that covers each search space, and the shipped winners.

use std::collections::HashSet;

use super::{BACKWARD, Case, DECODING, RAGGED, Sizes, spiked};
use crate::{
    arch::{Arch, Target},
    db::Database,
    error::Result,
    kernels::{self, Config, Family, Knob},
    problem::{Causal, DType, Operand},
    verify::inputs::mask_element,
    workload::{Outline, Packing, Pattern, Workload},
};

/// Keeps the suite's time flat as the database grows.
const MOST_WINNERS: usize = 32;
const MOST_BACKWARD_WINNERS: usize = 12;

/// With several of even the largest tiles each way.
const MANY_TILES: Sizes = Sizes { len_q: 397, len_k: 603, sm_count: 2, ..RAGGED };
const SHORT: Sizes = Sizes { name: "short", len_q: 29, len_k: 45, ..MANY_TILES };
const MANY_TILES_BACKWARD: Sizes = Sizes { len_q: 269, len_k: 395, ..BACKWARD };
const SHORT_BACKWARD: Sizes = Sizes { name: "short_backward", is_backward: true, ..SHORT };

/// The kinds of problem that a sample is spread over.
fn kinds(shape: Sizes) -> Vec<Case> {
    let kind =
        |name, dtype, head_dim| spiked(shape.case_of(name, dtype, head_dim)).change(|it| it.heads_kv(1));
    let causal = |case: Case| case.change(|it| it.causal(Causal::BottomRight));
    let documents = |[_, head, query, key]: [u32; 4], normal: f32| match (query / 150 + key / 130) % 3 {
        0 => 0.0,
        1 if head > 0 => normal,
        _ => f32::NEG_INFINITY,
    };
    let mut kinds = vec![
        kind("d64", DType::Bf16, 64),
        causal(kind("d64_causal", DType::F16, 64)),
        kind("d128", DType::F16, 128),
        causal(kind("d128_causal", DType::Bf16, 128)),
        kind("additive", DType::Bf16, 64).change(|it| it.mask(DType::Bf16)).filled(Operand::Mask, documents),
        causal(kind("boolean_causal", DType::Bf16, 64).change(|it| it.mask(DType::Bool)))
            .filled(Operand::Mask, move |index, normal| f32::from(documents(index, normal) >= 0.0)),
        // Rows that TMA can load.
        kind("aligned_bias", DType::Bf16, 64)
            .change(|it| it.mask(DType::Bf16).len_k(600))
            .filled(Operand::Mask, documents),
        kind("d16", DType::Bf16, 16),
        kind("fp32", DType::F32, 32),
    ];
    kinds.push(kind("dropout", DType::Bf16, 64).change(|it| it.dropout(0.5)));
    // On both sides of each length up to which sequences go to another kernel.
    let packed = |case: Case, heads, lengths: &[i32]| {
        let lengths: Vec<_> = lengths.iter().map(|&length| [length; 2]).collect();
        case.set(|it| it.shape[1] = heads).with_sequences(&lengths)
    };
    kinds.push(packed(causal(kind("packed", DType::Bf16, 128)), 2, &[33, 128, 0, 32, 97, 270, 64]));
    kinds.push(
        packed(causal(kind("packed_window", DType::Bf16, 64)), 16, &[5, 140]).change(|it| it.window(40, 0)),
    );
    if shape.is_backward {
        kinds.push(kind("deterministic", DType::Bf16, 128).change(|it| it.deterministic()));
    } else {
        let steps = &[[shape.len_q.min(140) as i32, 150], [1, 530]];
        let paged = |name| causal(kind(name, DType::Bf16, 64)).on_cache(16, steps);
        kinds.extend([paged("paged"), paged("latent").change(|it| it.head_dim_v(128).latent())]);
    }
    kinds
}

/// For each family, few configs that together have every value of every knob. Knobs of up to three
/// values have each both with and without causality, and those of up to five also on a packed batch and on a cache.
pub fn covering_sample(arch: Arch) -> Result<Vec<(Case, Config)>> {
    let mut sample = Vec::new();
    for &family in kernels::families() {
        // The shapes that a family is meant for come first. The others cover only what is left.
        let mut shapes = match family.is_backward() {
            false => vec![MANY_TILES, SHORT, DECODING],
            true => vec![MANY_TILES_BACKWARD, SHORT_BACKWARD],
        };
        shapes.sort_by_key(|&shape| {
            let (problem, target) = (at_full_size(shape).case("").problem(), Target::typical(arch));
            !problem.is_ok_and(|it| family.supports(&it, &target).is_ok() && family.suits(&it, &target))
        });
        let (mut covered, first) = (HashSet::new(), sample.len());
        for shape in shapes {
            let choices = choices(family, shape, arch)?;
            loop {
                let news = |choice: &&Choice| choice.features.difference(&covered).count();
                let Some(best) = choices.iter().rev().max_by_key(news).filter(|it| news(it) > 0) else {
                    break;
                };
                covered.extend(best.features.iter().cloned());
                let name = format!("space::{:02}_{}", sample.len() - first, best.case.name);
                sample.push((best.case.clone().named(name), best.config.clone()));
            }
        }
    }
    Ok(sample)
}

/// A legal config for a case, and what running it would cover.
struct Choice {
    case: Case,
    config: Config,
    features: HashSet<String>,
}

/// Search spaces may be narrower for a small problem than for the real ones that it stands for.
fn at_full_size(shape: Sizes) -> Sizes {
    let grown = |length| if length > 64 { 4096 } else { length };
    Sizes { len_q: grown(shape.len_q), len_k: grown(shape.len_k), ..shape }
}

fn choices(family: &dyn Family, shape: Sizes, arch: Arch) -> Result<Vec<Choice>> {
    let mut choices = Vec::new();
    for (kind, (case, large)) in kinds(shape).into_iter().zip(kinds(at_full_size(shape))).enumerate() {
        let (problem, target) = (case.problem()?, case.target(arch));
        let feature = |(knob, value): (&Knob, u32)| {
            let causal = problem.rules.causal.is_some() && knob.values.len() <= 3;
            let setting = match problem.is_packed() && knob.values.len() <= 5 {
                true if problem.is_on_cache() => " paged",
                true => " packed",
                false if causal => " causal",
                false => "",
            };
            format!("{}={value}{setting}", knob.name)
        };
        for config in neighbourhood(family, &large, arch)? {
            if kernels::program(&problem, &config, &target).is_ok() {
                let features = config.knobs().map(feature).chain([format!("kind {kind}")]).collect();
                choices.push(Choice { case: case.clone(), config, features });
            }
        }
    }
    Ok(choices)
}

/// The search space, and for each value of each knob some configs that have it, searched or not.
fn neighbourhood(family: &dyn Family, case: &Case, arch: Arch) -> Result<Vec<Config>> {
    const VARIANTS: usize = 4;
    let (problem, target) = (case.problem()?, Target::typical(arch));
    if family.supports(&problem, &target).is_err() {
        return Ok(Vec::new());
    }
    let mut configs = vec![family.default_config(&problem, &target)];
    configs.extend(family.search_space(&problem, &target));
    let mut random = fastrand::Rng::with_seed(0);
    random.shuffle(&mut configs[1..]);
    configs.truncate(100);
    for knob in family.knobs() {
        for (&value, variant) in knob.values.iter().flat_map(|value| (0..VARIANTS).map(move |it| (value, it)))
        {
            let knobs = configs[0].knobs().map(|(other, default)| match other.name == knob.name {
                true => (other.name, value),
                false if variant > 0 && random.bool() => {
                    (other.name, other.values[random.usize(..other.values.len())])
                }
                false => (other.name, default),
            });
            let config = Config::from_names(family.name(), knobs)?;
            configs.push(config);
        }
    }
    Ok(configs)
}

/// Distinct winning kernels, evenly spaced through the database, each on a small problem of its kind.
pub fn winners(arch: Arch) -> Result<Vec<(Case, Config)>> {
    let (mut winners, mut seen) = (Vec::new(), HashSet::new());
    for record in Database::shipped()?.records().filter(|record| record.measured_on.arch == arch) {
        let (_, config) = record.checked()?;
        let mut case = shrunken(&record.workload)?;
        case.name += &format!("_on_{}", record.measured_on.gpu.replace(' ', "_"));
        // A config that is legal only at full size is checked by the tuner, each time that it wins.
        let Ok(program) = kernels::program(&case.problem()?, &config, &case.target(arch)) else { continue };
        if seen.insert(program.launches().map(|launch| launch.kernel.clone()).collect::<Vec<_>>()) {
            winners.push((case, config));
        }
    }
    let spaced = |all: Vec<(Case, Config)>, most: usize| {
        let count = all.len().min(most);
        (0..count).map(move |index| all[index * all.len() / count].clone())
    };
    let (backward, forward) = winners.into_iter().partition(|(_, config)| config.family().is_backward());
    Ok(spaced(forward, MOST_WINNERS).chain(spaced(backward, MOST_BACKWARD_WINNERS)).collect())
}

fn shrunken(workload: &Outline) -> Result<Case> {
    let shape = if workload.backward { MANY_TILES_BACKWARD } else { MANY_TILES };
    let mut small = Outline {
        batch: workload.batch.min(if workload.packing.is_some() { 4 } else { 2 }),
        heads: workload.heads / workload.heads_kv.max(1),
        heads_kv: 1,
        len_q: workload.len_q.min(shape.len_q),
        // Mask rows stay as aligned as they were.
        len_k: workload.len_k.min(shape.len_k / 16 * 16 + workload.len_k % 16),
        ..*workload
    };
    if let Some(Packing { pattern, tokens: [queries, keys] }) = workload.packing {
        if queries == keys {
            small.len_k = small.len_k.min(small.len_q);
        }
        let tokens = [small.len_q, small.len_k].map(|longest| pattern.usual_tokens(small.batch, longest));
        small.packing = Some(Packing { pattern, tokens });
    }
    if small.len_q > 64 {
        small.heads = small.heads.min(2);
    }
    if let Some(Pattern::Window(width)) = small.mask.tensor.as_mut().map(|tensor| &mut tensor.pattern) {
        *width = 200.min(*width);
    }
    small.mask.window = small.mask.window.map(|(before, after)| (before.min(200), after.min(200)));
    let name = format!("winners::{workload}").replace([' ', '/'], "_");
    let mut case = spiked(Case::new(name, small.builder()));
    case.sm_count = if small.len_q > 64 { shape.sm_count } else { DECODING.sm_count };
    if let Some((tensor, layout)) = small.mask.tensor.zip(small.problem()?.mask) {
        case = case.filled(Operand::Mask, mask_element(tensor, layout));
    }
    if small.packing.is_some() {
        let lengths = Workload::from(small).sequences().into_iter().map(|it| it.map(|length| length as i32));
        let lengths: Vec<_> = lengths.collect();
        case = match small.page {
            Some(keys) => case.on_cache(keys as usize, &lengths),
            None => case.with_sequences(&lengths),
        };
    }
    Ok(if small.mask.key_lengths { case.with_key_lengths(&[small.len_k as i32 / 4, i32::MAX]) } else { case })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sample_has_every_value_of_every_knob() {
        // Rounded calls have a looser error rule, so they are cases of their own.
        let mut sample = covering_sample(Arch::SM_90).unwrap();
        sample.extend(crate::verify::cases::quantised(Arch::SM_90).unwrap());
        let settings = |config: &Config| {
            let family = config.family().name();
            config.knobs().map(|(knob, value)| (family, knob.name, value)).collect::<Vec<_>>()
        };
        let sampled: HashSet<_> = sample.iter().flat_map(|(_, config)| settings(config)).collect();
        for family in kernels::families() {
            for knob in family.knobs() {
                for setting in knob.values.iter().map(|&value| (family.name(), knob.name, value)) {
                    assert!(sampled.contains(&setting), "{setting:?} is legal on none of `kinds`; add one");
                }
            }
        }
    }

    #[test]
    fn a_shrunken_packed_workload_is_small_and_still_ragged() {
        for workload in crate::workload::suite::load("packed").unwrap() {
            let small = shrunken(&workload).unwrap().inputs().unwrap().problem;
            let is_equal = workload.batch * workload.len_q == workload.rows()[0];
            assert!(small.is_packed() && small.rows() < 4000, "{workload}");
            assert_eq!(small.mean_lengths() == small.max_lengths(), is_equal, "{workload}");
        }
    }

    #[test]
    fn a_shrunken_workload_keeps_its_kind() {
        let mask = "key-lengths+documents:12:min".parse().unwrap();
        let workload = Outline {
            heads_kv: 8,
            causal: Some(Causal::TopLeft),
            mask,
            ..Outline::new(DType::F16, [9, 32, 8192, 72])
        };
        let (large, small) =
            (workload.problem().unwrap(), shrunken(&workload).unwrap().inputs().unwrap().problem);
        assert!(small.rows() < 2000 && small.len_k() < 1000);
        assert_eq!((small.rules, small.dtype(), small.head_dim()), (large.rules, large.dtype(), 72));
        assert_eq!(small.mask.unwrap().vector_bytes(), large.mask.unwrap().vector_bytes());
    }
}
