//! A problem, and what to race on it.

use std::time::Duration;

use crate::{
    arch::Target,
    db::Search,
    error::{Result, ensure},
    kernels::{self, Config},
    plan::Program,
    problem::{Operand, Problem, ProblemBuilder},
    verify::{Expected, HostTensor, Inputs, forward_program},
    workload::Workload,
};

const INPUT_SEED: u64 = 1;

#[derive(Clone, Debug)]
pub struct Job {
    pub workload: Workload,
    /// A mask tensor that stands in for the workload's.
    pub own_mask: Option<HostTensor>,
    /// These are timed whatever the budget, and even if they spill. The first is sure to be in the final.
    pub starters: Vec<Config>,
    /// A partial search has only the starters, and all of them are in the final.
    pub search: Search,
}

/// A job's inputs and their reference.
pub struct Prepared {
    pub inputs: Inputs,
    pub expected: Expected,
    /// Timed calls take turns on so many copies of K and V.
    pub copies: u32,
}

impl Job {
    /// With nothing to race yet.
    pub fn new(workload: Workload) -> Self {
        Self { workload, own_mask: None, starters: Vec::new(), search: Search::Partial }
    }

    pub fn problem(&self) -> Result<Problem> {
        let problem = self.workload.problem()?;
        let Some(mask) = self.own_mask.as_ref().map(HostTensor::layout) else { return Ok(problem) };
        let strides = mask.strides.map(|stride| stride as usize);
        let mut call = problem.call();
        call.set_batch_axes(Operand::Mask, None);
        ProblemBuilder(call).mask(mask.dtype).strides(Operand::Mask, strides).build()
    }

    /// The call that gives a backward problem its output and row statistics.
    pub(super) fn forward_program(&self, target: &Target) -> Result<Option<Program>> {
        forward_program(&self.problem()?, target)
    }

    pub fn inputs(&self) -> Result<Inputs> {
        let mut inputs = Inputs::of_workload(&self.workload, INPUT_SEED)?;
        inputs.tensors.extend(self.own_mask.clone().map(|mask| (Operand::Mask, mask)));
        Ok(Inputs { problem: self.problem()?, ..inputs })
    }

    /// Tensors that the GPU cannot hold are refused before they are made, as they might exhaust the
    /// host's memory first.
    pub(super) fn prepare(&self, gpu_bytes: u64) -> Result<Prepared> {
        let bytes: u64 = self.problem()?.layouts().map(|(_, layout)| layout.span_bytes()).sum();
        ensure!(
            bytes <= gpu_bytes,
            OutOfMemory,
            "the tensors take {} MiB, and the GPU has {}",
            bytes >> 20,
            gpu_bytes >> 20
        );
        let inputs = self.inputs()?.with_dominated_rows();
        let expected = Expected::sampled_rows(&inputs);
        Ok(Prepared { copies: self.copies(&inputs.problem, gpu_bytes - bytes), inputs, expected })
    }

    /// A model reads many other layers' keys between two steps of one, so decoding must not find them in L2.
    fn copies(&self, problem: &Problem, spare_bytes: u64) -> u32 {
        /// Twice the largest L2.
        const BYTES_IN_TURN: f64 = 256e6;
        const MOST_COPIES: u64 = 256;
        let Some(bytes) = self.workload.decoding_bytes() else { return 1 };
        let room = (spare_bytes / 8) / (problem.k.span_bytes() + problem.v.span_bytes()).max(1);
        ((BYTES_IN_TURN / bytes).ceil() as u64).min(room).clamp(1, MOST_COPIES) as u32
    }

    pub fn add_starter(&mut self, config: Config) {
        if !self.starters.contains(&config) {
            self.starters.push(config);
        }
    }

    /// The starters, then the other candidates, those most like a starter first.
    pub(super) fn configs(&self, target: &Target) -> Result<Vec<Config>> {
        if self.search == Search::Partial {
            return Ok(self.starters.clone());
        }
        let problem = self.problem()?;
        let mut others = kernels::candidates(&problem, target)?;
        others.retain(|config| !self.starters.contains(config));
        others.sort_by_cached_key(|config| {
            // So that a family with no starter has its turn too.
            let own_default = kernels::default_config_of(&problem, Some(config.family()), target);
            self.starters.iter().chain(&own_default).filter_map(|known| config.knobs_apart(known)).min()
        });
        Ok([self.starters.clone(), others].concat())
    }

    /// How long the few calls of a check may take before they count as hanging.
    pub(super) fn time_limit(&self) -> Duration {
        // A thousandth of the rate of a good kernel, and no kernel that works is as slow.
        const SLOWEST_FLOPS: f64 = 5e11;
        Duration::from_secs_f64(5.0 + self.workload.flops() / SLOWEST_FLOPS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{arch::Arch, error::ErrorKind, problem::DType, workload::Outline};

    #[test]
    fn a_mask_past_the_gpus_memory_is_never_made() {
        let job = |length| {
            let workload = Outline::new(DType::Bf16, [1, 1, length, 8]);
            Job::new(Outline { mask: "random".parse().unwrap(), ..workload }.into())
        };
        let refusal = |length| job(length).prepare(80 << 30).err().map(|cause| cause.kind());
        assert_eq!((refusal(64), refusal(1_000_000)), (None, Some(ErrorKind::OutOfMemory)));
    }

    #[test]
    fn decoding_takes_turns_on_more_keys_than_l2_holds() {
        let copies = |len_q, len_k, spare_bytes| {
            let outline = Outline { len_k, ..Outline::new(DType::Bf16, [1, 8, len_q, 128]) };
            Job::new(outline.into()).copies(&outline.problem().unwrap(), spare_bytes)
        };
        // A key and its value are 4 KiB.
        assert_eq!([64, 4096, 65_536].map(|keys| copies(1, keys, 80 << 30)), [256, 16, 1]);
        assert_eq!([copies(4096, 4096, 80 << 30), copies(1, 4096, 400 << 20), copies(1, 4096, 0)], [1, 3, 1]);
    }

    #[test]
    fn a_search_spreads_out_from_its_starters_and_leaves_nobody_out() {
        let (workload, target) = (Outline::new(DType::Bf16, [4, 16, 4096, 64]), Target::typical(Arch::SM_90));
        let all = kernels::candidates(&workload.problem().unwrap(), &target).unwrap();
        let mut hoppers = all.iter().filter(|it| it.family().name() == "hopper").cloned();
        let starters = vec![hoppers.next().unwrap(), hoppers.next_back().unwrap()];
        let job = Job { starters: starters.clone(), search: Search::Usual, ..Job::new(workload.into()) };
        let configs = job.configs(&target).unwrap();
        assert!(configs.len() == all.len() && all.iter().all(|it| configs.contains(it)));
        let nearest = |config| starters.iter().filter_map(|starter| starter.knobs_apart(config)).min();
        let distances: Vec<_> = configs.iter().filter_map(nearest).collect();
        assert!(distances.is_sorted() && distances[..3] == [0, 0, 1], "{distances:?}");
    }
}
