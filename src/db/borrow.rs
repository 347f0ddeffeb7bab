//! Ranks the records of one regime for a problem: its own first, then those that it may borrow.

use std::sync::Arc;

use super::{
    Record, Source,
    shape::{Shape, Tiles},
};
use crate::{
    arch::Target,
    kernels::{self, Config, Family},
    problem::Problem,
    workload::Pattern,
};

/// Past this distance the rule of thumb knows more than a record.
const CUT_OFF: f32 = 4.5;
/// The same, where the rule of thumb is close to tuning.
const NEAR_CUT_OFF: f32 = 1.5;
/// The distance that is as bad as an estimate of 1% more time.
const PER_PERCENT: f32 = 0.6;

/// A usable record, prepared for comparing.
pub struct Entry {
    pub record: Arc<Record>,
    pub source: Source,
    pub shape: Shape,
    pub config: Config,
    tiles: Tiles,
    /// Added to the distance, so that the better source wins among records about as near.
    handicap: f32,
}

impl Entry {
    /// `gpu` is the device's name, where there is a device.
    pub fn new(
        record: &Arc<Record>,
        source: Source,
        target: &Target,
        gpu: Option<&str>,
    ) -> crate::Result<Self> {
        let (problem, config) = record.checked()?;
        let other_gpu = gpu.map_or(record.measured_on.target() != *target, |it| it != record.measured_on.gpu);
        // Tensors of one shape look alike at dispatch, and few real ones are without structure.
        let unusual = record.workload.mask.tensor.is_some_and(|tensor| tensor.pattern == Pattern::Random);
        Ok(Self {
            record: record.clone(),
            source,
            shape: Shape::of(&problem, target),
            tiles: Tiles::of(&config),
            config,
            handicap: 0.1 * f32::from(source as u8) + 0.5 * f32::from(other_gpu) + 0.05 * f32::from(unusual),
        })
    }
}

/// The entries that were measured on this very shape, the best first. Some may lack a tensor of the problem.
pub fn exact<'a>(
    entries: impl Iterator<Item = &'a Entry>,
    (problem, shape): (&Problem, &Shape),
) -> Vec<&'a Entry> {
    let mut exact: Vec<_> = entries.filter(|entry| shape.is_measured_by(&entry.shape)).collect();
    exact.sort_by_cached_key(|entry| {
        let theirs = entry.record.workload.problem().map(Problem::prepared);
        let is_same_call = theirs.is_ok_and(|it| it == problem.prepared());
        (!shape.has_tensors_of(&entry.shape), entry.source, entry.handicap.to_bits(), !is_same_call)
    });
    exact
}

/// The entries of other shapes that promise more than the rule of thumb, the best first. All sources
/// compete. `family` is the only one that the caller will take, if it names one.
pub fn borrowed<'a>(
    entries: impl Iterator<Item = &'a Entry>,
    (problem, shape): (&Problem, &Shape),
    family: Option<&'static dyn Family>,
    target: &Target,
) -> Vec<&'a Entry> {
    let Ok(usual) = kernels::default_config_of(problem, family, target) else { return Vec::new() };
    let cut_off = if usual.family().has_close_rule_of_thumb() { NEAR_CUT_OFF } else { CUT_OFF };
    let is_near = |entry: &Entry, distance: f32| {
        // Tiles that won on short sequences are slow on one long one, unless their family divides by length.
        let outgrown = !entry.config.family().is_fastest_at_scale()
            && match usual.family().is_fastest_at_scale() {
                true => !shape.is_within_double(&entry.shape) || shape.may_outgrow(&entry.shape),
                false => entry.shape.is_short() && shape.may_outgrow(&entry.shape),
            };
        distance <= cut_off && !outgrown && !shape.is_measured_by(&entry.shape)
    };
    // An estimate pads one length to whole tiles. On a ragged batch it would change its mind at every step.
    let estimate =
        |problem: &Problem, config| kernels::estimate(problem, config, target).filter(|_| !shape.is_ragged());
    let near: Vec<_> = entries
        .filter(|entry| {
            entry.source != Source::Shipped || entry.config.family().serves_other_shapes(&entry.config)
        })
        .map(|entry| (entry, shape.distance(&entry.shape)))
        .filter(|&(entry, distance)| is_near(entry, distance))
        .map(|(entry, distance)| (entry, distance, estimate(problem, &entry.config)))
        .collect();

    let estimates = near.iter().map(|&(entry, _, us)| (&entry.config, us));
    let estimates = estimates.chain([(&usual, estimate(problem, &usual))]);
    let mut rivals: Vec<_> = estimates.filter_map(|(config, us)| Some((config, us?))).collect();
    rivals.sort_by_key(|(_, us)| us.to_bits());
    let is_legal = |config: &Config| *config == usual || kernels::program(problem, config, target).is_ok();
    let favourite = rivals.into_iter().find(|(config, _)| is_legal(config));
    let penalty = |entry: &'a Entry, distance: f32, us: Option<f32>| {
        let Some((us, (rival, rival_us))) = us.zip(favourite) else {
            return shape.padding_penalty(&entry.shape, entry.tiles);
        };
        let behind = |us: f32, rival_us: f32| 100.0 * (us / rival_us).ln().max(0.0);
        // As far as it was behind by estimate on the shape where it won, the estimate is wrong near there.
        let theirs = entry.record.workload.problem().ok();
        let there = theirs.and_then(|it| estimate(&it, &entry.config).zip(estimate(&it, rival)));
        let excused =
            there.map_or(0.0, |(us, rival_us)| behind(us, rival_us)) * (-(distance / 2.0).powi(2)).exp2();
        PER_PERCENT * (behind(us, rival_us) - excused).max(0.0)
    };
    let mut ranked: Vec<_> = near
        .iter()
        .map(|&(entry, distance, us)| (entry, distance + penalty(entry, distance, us)))
        .filter(|&(_, distance)| distance <= cut_off)
        .collect();
    ranked.sort_by_key(|(entry, distance)| (distance + entry.handicap).to_bits());
    ranked.into_iter().map(|(entry, _)| entry).collect()
}
