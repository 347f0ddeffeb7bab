//! The `latent` family: latent attention on warpgroup products, on sm_90.

use super::{
    Config, Family, Knob,
    arguments::{Arguments, Geometry, SharedMemory, vary},
    config::{SWITCH, knobs},
    hopper::{
        producer::{CacheProducer, TASK_BYTES},
        supports_operands,
    },
};
use crate::{
    arch::Target,
    error::{Result, ensure},
    plan::Program,
    problem::{Operand, Problem},
};

pub struct Latent;

const BLOCK_Q: u32 = 64;
/// Of a thread of each consumer, and of the producer.
const REGISTERS: (u32, u32) = (224, 56);

knobs! {
    /// Keys in a block.
    block_k: u32 = &[64, 32],
    /// Buffers for blocks.
    stages: u32 = &[2, 3, 4],
    /// Jobs are taken from a counter, not dealt in advance.
    dynamic: bool = SWITCH,
    /// Keys come through cp.async even where their pages suit TMA.
    gather: bool = SWITCH,
}

const USUAL: Knobs = Knobs { block_k: 64, stages: 2, dynamic: true, gather: false };

impl Family for Latent {
    fn name(&self) -> &'static str {
        "latent"
    }

    fn knobs(&self) -> &'static [Knob] {
        Knobs::ALL
    }

    fn decisive_knobs(&self) -> [&'static [&'static str]; 2] {
        [&["block_k", "gather"], &[]]
    }

    fn supports(&self, problem: &Problem, target: &Target) -> Result<()> {
        ensure!(problem.is_latent(), Unsupported, "latent takes only latent attention");
        let (dim, dim_v) = (problem.head_dim(), problem.head_dim_v());
        ensure!(
            dim <= 64 && dim_v > 0 && dim_v.is_multiple_of(128),
            Unsupported,
            "latent takes a head dim of up to 64, and for V a multiple of 128, not {dim} and {dim_v}"
        );
        supports_operands(
            problem,
            target,
            &[Operand::Q, Operand::QLatent, Operand::K, Operand::V, Operand::Out],
        )
    }

    fn default_config(&self, _: &Problem, _: &Target) -> Config {
        USUAL.into_config(&Self)
    }

    fn search_space(&self, _: &Problem, _: &Target) -> Vec<Config> {
        let mut space = vec![USUAL];
        vary(&mut space, &[(64, 2), (64, 3), (32, 4)], |knobs, it| (knobs.block_k, knobs.stages) = it);
        vary(&mut space, &[true, false], |knobs, value| knobs.dynamic = value);
        vary(&mut space, &[false, true], |knobs, value| knobs.gather = value);
        space.into_iter().map(|knobs| knobs.into_config(&Self)).collect()
    }

    fn program(&self, problem: &Problem, config: &Config, target: &Target) -> Result<Program> {
        let Knobs { block_k, stages, dynamic, gather } = Knobs::of(config);
        let producer = CacheProducer::new(problem, [BLOCK_Q, block_k], gather);
        let row_bytes = 2 * (problem.head_dim_v() + 64);
        let (mut arguments, mut shared) =
            (Arguments::for_attention(problem, producer.tiling), SharedMemory::default());
        arguments.constants.extend([
            ("STAGES", stages.into()),
            ("Q_STAGES", 1.into()),
            ("FP8", false.into()),
            ("CONSUMER_REGISTERS", REGISTERS.0.into()),
            ("PRODUCER_REGISTERS", REGISTERS.1.into()),
            ("Q_BYTES", (BLOCK_Q * row_bytes).into()),
            ("K_BYTES", (block_k * row_bytes).into()),
            ("Q_AT", shared.take(BLOCK_Q * row_bytes)),
            ("K_AT", shared.take(stages * block_k * row_bytes)),
            ("HANDOVER_AT", shared.take(128 * (block_k + 16))),
            ("TASKS_AT", shared.take(TASK_BYTES)),
            ("Q_BARRIERS_AT", shared.take(16)),
            ("K_BARRIERS_AT", shared.take(16 * stages)),
            ("BLOCKS_AT", shared.take(4 * producer.warps() * stages)),
        ]);
        target.arch.check_shared(shared.bytes)?;
        let geometry =
            Geometry { blocks: target.sm_count, threads: 384, shared_bytes: shared.bytes, wants_l1: false };
        producer.program("hopper_latent", (arguments, geometry), dynamic, problem, target)
    }
}
