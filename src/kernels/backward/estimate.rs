//! About how long a backward call takes: its passes side by side, and the launches around them.

use super::pass::Pass;
use crate::{
    kernels::estimate::{Load, Memory},
    problem::Problem,
};

const LAUNCH_US: f32 = 2.2;
const PASS_US: f32 = 0.9;

/// The fit is of rectangular batches in fp16 and bf16.
pub fn covers(problem: &Problem) -> bool {
    let is_narrow = problem.widest_head_dim() <= 256;
    problem.dtype().is_half() && is_narrow && !problem.is_packed() && !problem.is_empty()
}

pub struct PassCost {
    pub pass: Pass,
    pub splits: u32,
    pub load: Load,
}

/// What becomes of dQ in a pass by keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dq {
    OwnPass,
    Whole,
    Summed { is_cleared_late: bool },
}

pub fn microseconds(problem: &Problem, passes: &[PassCost], dq: Dq) -> f32 {
    let [q, out] = [problem.head_dim(), problem.head_dim_v()].map(|dim| problem.rows() as f32 * dim as f32);
    let [key, value] =
        [problem.k, problem.v].map(|it| it.sizes.iter().map(|&size| size as f32).product::<f32>());
    let launch = |bytes: f32| LAUNCH_US + Memory::streaming_us(bytes);
    // In elements of 16 bits: what is cleared, what the pass moves, and what is rounded.
    let (cleared, moved, rounded) = match dq {
        Dq::OwnPass => (0.0, 0.0, None),
        Dq::Whole => (0.0, q, None),
        Dq::Summed { is_cleared_late: true } => (0.0, 2.0 * q, Some(3.0 * q)),
        Dq::Summed { is_cleared_late: false } => (2.0 * q, 4.0 * q, Some(3.0 * q)),
    };
    let mut us = launch(2.0 * (2.0 * out + cleared)) + rounded.map_or(0.0, |it| launch(2.0 * it));
    let mut bytes = 2.0 * moved;
    for &PassCost { pass, splits, .. } in passes {
        let of_qk = if pass == Pass::Queries { q } else { key };
        let results = [(pass.makes_dqk(), of_qk), (pass.makes_dv(), value)];
        bytes += 2.0 * (q + out + key + f32::from(pass.makes_dqk()) * value);
        for (_, elements) in results.into_iter().filter(|&(is_made, _)| is_made) {
            let parts = if splits > 1 { 4.0 * splits as f32 * elements } else { 0.0 };
            bytes += parts.max(2.0 * elements);
            us += if splits > 1 { Memory::streaming_us(parts + 2.0 * elements) } else { 0.0 };
        }
        us += if splits > 1 { LAUNCH_US } else { 0.0 };
    }
    let loads: Vec<_> = passes.iter().map(|it| it.load).collect();
    us + PASS_US * passes.len() as f32 + Load::microseconds(&loads, bytes, problem)
}

#[cfg(test)]
mod tests {
    use crate::{
        arch::Target,
        kernels::{self, Config},
        problem::{DType, Problem, ProblemBuilder},
    };

    fn rule_of_thumb(builder: ProblemBuilder, arch: &str) -> Config {
        let target = Target::typical(arch.parse().unwrap());
        kernels::default_config(&builder.backward().build().unwrap(), &target).unwrap()
    }

    fn is_one_pass(config: &Config) -> bool {
        config.knobs().any(|(knob, value)| knob.name == "one_pass" && value == 1)
    }

    /// The first three won by at least a tenth on an H100. The last stands for long sequences.
    #[test]
    fn the_rule_of_thumb_takes_the_form_that_was_measured_fastest() {
        for (shape, family, one_pass) in [
            ([170, 16, 48, 128], "portable-backward", true),
            ([256, 8, 100, 64], "portable-backward", true),
            ([16, 16, 330, 64], "hopper-backward", true),
            ([8, 16, 4096, 128], "hopper-backward", true),
        ] {
            let config = rule_of_thumb(Problem::builder(DType::Bf16, shape), "sm_90");
            assert_eq!((config.family().name(), is_one_pass(&config)), (family, one_pass), "{shape:?}");
        }
    }

    #[test]
    fn ampere_and_ada_take_one_pass_over_long_sequences_unless_they_must_repeat_their_bits() {
        for arch in ["sm_80", "sm_89"] {
            let long = Problem::builder(DType::Bf16, [8, 16, 4096, 64]);
            assert!(is_one_pass(&rule_of_thumb(long.clone(), arch)), "{arch}");
            assert!(!is_one_pass(&rule_of_thumb(long.deterministic(), arch)), "{arch}");
        }
    }
}
