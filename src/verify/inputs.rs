//! Seeded contents for a problem's tensors.

use super::tensor::HostTensor;
use crate::{
    problem::{DType, Layout, Operand, Problem},
    reference::{Elements, Row},
};

/// Everything that a call reads.
#[derive(Clone, Debug)]
pub struct Inputs {
    pub problem: Problem,
    pub q: HostTensor,
    pub k: HostTensor,
    pub v: HostTensor,
    pub mask: Option<HostTensor>,
    /// One for each batch entry, where the problem has that rule.
    pub key_lengths: Option<Vec<i32>>,
}

impl Inputs {
    /// Cheap at any size: normal values, a random mask, and key lengths from a quarter to all.
    pub fn random(problem: &Problem, seed: u64) -> Self {
        let noise = |operand| Noise::new(seed, operand);
        let normal = |operand, layout| HostTensor::repeating(layout, |at| noise(operand).normal(at));
        let mask = |layout: Layout| match layout.dtype {
            DType::Bool => {
                HostTensor::repeating(layout, |at| f32::from(noise(Operand::Mask).chance(at, 0.5)))
            }
            _ => normal(Operand::Mask, layout),
        };
        let (keys, last) = (u64::from(problem.len_k()), u64::from(problem.batch().max(2)) - 1);
        let key_length = |batch: u32| (keys - (keys - keys / 4) * u64::from(batch) / last) as i32;
        Self {
            problem: *problem,
            q: normal(Operand::Q, problem.q),
            k: normal(Operand::K, problem.k),
            v: normal(Operand::V, problem.v),
            mask: problem.mask.map(mask),
            key_lengths: problem
                .rules
                .key_lengths
                .then(|| (0..problem.batch()).rev().map(key_length).collect()),
        }
    }

    /// `None` for the output, and for a mask that the problem lacks.
    pub fn tensor(&self, operand: Operand) -> Option<&HostTensor> {
        match operand {
            Operand::Q => Some(&self.q),
            Operand::K => Some(&self.k),
            Operand::V => Some(&self.v),
            Operand::Mask => self.mask.as_ref(),
            Operand::Out => None,
        }
    }
}

impl Elements for Inputs {
    fn row(&self, operand: Operand, row: Row, count: u32) -> Vec<f32> {
        self.tensor(operand).map_or_else(Vec::new, |tensor| tensor.row(row, count))
    }

    fn key_length(&self, batch: u32) -> i32 {
        self.key_lengths.as_ref().map_or(i32::MAX, |lengths| lengths[batch as usize])
    }
}

/// Random numbers that depend only on a seed and a position, so any order of asking gives the same.
#[derive(Clone, Copy, Debug)]
pub struct Noise(u64);

impl Noise {
    pub fn new(seed: u64, operand: Operand) -> Self {
        Self(fastrand::Rng::with_seed(seed.wrapping_mul(8) + operand as u64).u64(..))
    }

    /// A position for an element, whatever the tensor's strides.
    pub fn position(index: [u32; 4]) -> u64 {
        index
            .into_iter()
            .fold(0_u64, |position, index| position.wrapping_mul(1_000_003).wrapping_add(index.into()))
    }

    pub fn normal(self, position: u64) -> f32 {
        let mut random = self.at(position);
        (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos()
    }

    pub fn chance(self, position: u64, probability: f32) -> bool {
        self.at(position).f32() < probability
    }

    fn at(self, position: u64) -> fastrand::Rng {
        // The generator mixes neighbouring seeds poorly in its first output.
        fastrand::Rng::with_seed(self.0 ^ position.wrapping_mul(0x9e37_79b9_7f4a_7c15)).fork()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_noise_is_standard_normal_and_uncorrelated() {
        let draw = |operand| (0..40_000).map(move |at| f64::from(Noise::new(7, operand).normal(at)));
        let mean = |values: Vec<f64>| values.iter().sum::<f64>() / values.len() as f64;
        assert!(mean(draw(Operand::Q).collect()).abs() < 0.02);
        assert!((mean(draw(Operand::Q).map(|x| x * x).collect()) - 1.0).abs() < 0.03);
        for (other, lag) in [(Operand::K, 0), (Operand::Q, 1)] {
            assert!(
                mean(draw(Operand::Q).zip(draw(other).skip(lag)).map(|(x, y)| x * y).collect()).abs() < 0.02
            );
        }
    }
}
