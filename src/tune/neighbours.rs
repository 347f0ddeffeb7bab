//! The latest winners of this run, for shapes like theirs to start from.

use std::collections::VecDeque;

use crate::{
    arch::Target,
    db::Shape,
    kernels::{self, Config},
    problem::Problem,
};

/// A suite lists like shapes together, so older winners add little.
const REMEMBERED: usize = 1024;
const SUGGESTED: usize = 2;

#[derive(Default)]
pub struct Neighbours(VecDeque<(Shape, Config)>);

impl Neighbours {
    pub fn add(&mut self, problem: &Problem, winner: Config, target: &Target) {
        self.0.truncate(REMEMBERED - 1);
        self.0.push_front((Shape::of(problem, target), winner));
    }

    /// The winners of the nearest shapes of the problem's regime, where they are legal for it.
    pub fn nearest(&self, problem: &Problem, target: &Target) -> Vec<Config> {
        let shape = Shape::of(problem, target);
        let is_like = |other: &Shape| other.regime == shape.regime && shape.distance(other).is_finite();
        let mut like: Vec<_> = self.0.iter().filter(|(other, _)| is_like(other)).collect();
        like.sort_by(|(one, _), (other, _)| shape.distance(one).total_cmp(&shape.distance(other)));
        let winners = like.into_iter().map(|(_, config)| config);
        winners
            .filter(|config| kernels::program(problem, config, target).is_ok())
            .take(SUGGESTED)
            .cloned()
            .collect()
    }
}
