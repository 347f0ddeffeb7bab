//! The `hopper` family: warpgroup products fed by the copy engine, on sm_90.

use super::{
    Config, Family, Knob,
    arguments::{Arguments, SharedMemory},
    config::{SWITCH, knobs},
};
use crate::{
    arch::{Arch, Target},
    error::{Result, ensure},
    plan::{Kernel, Launch, Params, Program, Role, Step, TensorMap, Value},
    problem::{Operand, Problem},
};

pub struct Hopper;

const BLOCK_QS: &[u32] = &[128, 64, 192, 256];
const BLOCK_KS: &[u32] = &[128, 32, 48, 64, 80, 96, 112, 144, 160, 176, 192, 208, 256];

knobs! {
    /// Query rows in a tile: 64 for each consumer warpgroup.
    block_q: u32 = BLOCK_QS,
    /// Keys in a block.
    block_k: u32 = BLOCK_KS,
    /// Buffers for blocks of K, and as many for V.
    stages: u32 = &[2, 3, 4],
    /// Buffers for Q.
    q_stages: u32 = &[1, 2, 3],
    /// Q is held in registers, which frees its buffer for the next tile.
    q_regs: bool = SWITCH,
    /// The output goes through shared memory and the copy engine.
    o_shared: bool = SWITCH,
    /// Consumers take turns to issue their products.
    pingpong: bool = SWITCH,
    /// A tile's first product is issued with the last of the tile before.
    chain: bool = SWITCH,
    /// Row maxima are found only when weights overflow without them.
    skip_max: bool = SWITCH,
    /// Tiles are taken from a counter, not dealt in advance.
    dynamic: bool = SWITCH,
    /// How much of K and V the tiles in flight may span, where long tiles go first.
    section_mib: u32 = &[16, 4, 8, 32],
}

impl Knobs {
    fn groups(&self) -> u32 {
        self.block_q / 64
    }

    /// Registers of a (consumer, producer) thread. Together they fill the register file.
    fn registers(&self) -> (u32, u32) {
        match self.groups() {
            1 => (255, 255),
            2 => (240, 24),
            3 => (160, 32),
            _ => (112, 32),
        }
    }

    /// Appends the offsets of the kernel's shared memory, and returns its size.
    fn lay_out(&self, problem: &Problem, arguments: &mut Arguments) -> u32 {
        let tile_bytes = |rows: u32, columns: u32| rows * 2 * columns.next_multiple_of(64);
        let q_bytes = tile_bytes(self.block_q, problem.head_dim());
        let k_bytes = tile_bytes(self.block_k, problem.head_dim());
        let v_bytes = tile_bytes(self.block_k, problem.head_dim_v());
        let o_bytes = if self.o_shared { tile_bytes(self.block_q, problem.head_dim_v()) } else { 0 };
        let mut shared = SharedMemory::default();
        arguments.constants.extend([
            ("Q_BYTES", q_bytes.into()),
            ("K_BYTES", k_bytes.into()),
            ("V_BYTES", v_bytes.into()),
            ("Q_AT", shared.take(self.q_stages * q_bytes)),
            ("K_AT", shared.take(self.stages * k_bytes)),
            ("V_AT", shared.take(self.stages * v_bytes)),
            ("O_AT", shared.take(o_bytes)),
            ("JOBS_AT", shared.take(16 * self.q_stages)),
            ("Q_BARRIERS_AT", shared.take(16 * self.q_stages)),
            ("K_BARRIERS_AT", shared.take(16 * self.stages)),
            ("V_BARRIERS_AT", shared.take(16 * self.stages)),
        ]);
        shared.bytes
    }

    fn check(&self, problem: &Problem) -> Result<()> {
        /// Addresses, counters and the softmax's state.
        const OTHER_REGISTERS: u32 = 20;
        let q = if self.q_regs { problem.head_dim().div_ceil(16) * 4 } else { 0 };
        let needed = problem.head_dim_v() / 2 + self.block_k * 3 / 4 + q + OTHER_REGISTERS;
        let (owned, _) = self.registers();
        ensure!(needed <= owned, Unsupported, "it needs about {needed} registers a thread, and has {owned}");
        ensure!(!self.pingpong || self.groups() > 1, Unsupported, "pingpong needs a block_q of 128 or more");
        ensure!(
            !self.chain || self.q_regs || self.q_stages > 1,
            Unsupported,
            "chain needs q_regs or two q_stages"
        );
        Ok(())
    }
}

impl Family for Hopper {
    fn name(&self) -> &'static str {
        "hopper"
    }

    fn knobs(&self) -> &'static [Knob] {
        Knobs::ALL
    }

    fn supports(&self, problem: &Problem, target: &Target) -> Result<()> {
        ensure!(target.arch == Arch::SM_90, Unsupported, "hopper needs sm_90, not {}", target.arch);
        let dtype = problem.k.dtype;
        ensure!(dtype.is_half(), Unsupported, "hopper takes fp16 or bf16, not {dtype}");
        for dim in [problem.head_dim(), problem.head_dim_v()] {
            let fits = (8..=256).contains(&dim) && dim.is_multiple_of(8);
            ensure!(fits, Unsupported, "hopper takes head dims that are multiples of 8 up to 256, not {dim}");
        }
        ensure!(problem.len_k() > 0, Unsupported, "hopper needs at least one key");
        ensure!(problem.mask.is_none(), Unsupported, "hopper takes no mask tensor");
        let tensors = [
            (Operand::Q, problem.q),
            (Operand::K, problem.k),
            (Operand::V, problem.v),
            (Operand::Out, problem.out),
        ];
        for (operand, layout) in tensors {
            let aligned = layout.vector_bytes() == 16;
            ensure!(
                aligned,
                Unsupported,
                "hopper needs contiguous rows aligned to 16 bytes, which {operand:?} lacks"
            );
        }
        Ok(())
    }

    fn default_config(&self, problem: &Problem, target: &Target) -> Config {
        let widest = problem.head_dim().max(problem.head_dim_v());
        let tiles = |block_q| problem.batch() * problem.heads() * problem.len_q().div_ceil(block_q);
        let uneven = problem.rules.keys_after().is_some() || problem.rules.key_lengths;
        let narrow = Knobs {
            block_q: 128,
            block_k: 128,
            stages: 2,
            q_stages: 1,
            q_regs: true,
            o_shared: true,
            pingpong: true,
            chain: false,
            skip_max: true,
            dynamic: uneven,
            section_mib: 16,
        };
        let mut knobs = match widest {
            ..=64 if problem.len_q() > 1024 && tiles(192) > target.sm_count => {
                Knobs { block_q: 192, q_stages: 2, q_regs: false, ..narrow }
            }
            ..=128 => narrow,
            _ => Knobs { block_k: 64, q_regs: false, o_shared: false, ..narrow },
        };
        if problem.len_q() <= 64 || 2 * tiles(128) <= target.sm_count {
            knobs = Knobs { block_q: 64, pingpong: false, ..knobs };
        }
        knobs.into_config(&Self)
    }

    fn search_space(&self, problem: &Problem, target: &Target) -> Vec<Config> {
        let base = Knobs::of(&self.default_config(problem, target));
        let mut space = vec![base];
        let mut vary = |values: &[u32], set: fn(&mut Knobs, u32)| {
            let with = |mut knobs: Knobs, value| {
                set(&mut knobs, value);
                knobs
            };
            space =
                space.iter().flat_map(|&knobs| values.iter().map(move |&value| with(knobs, value))).collect();
        };
        vary(&[128, 192], |knobs, value| knobs.block_q = value);
        vary(&[64, 128], |knobs, value| knobs.block_k = value);
        vary(SWITCH, |knobs, value| knobs.chain = value != 0);
        vary(SWITCH, |knobs, value| knobs.skip_max = value != 0);
        space.into_iter().map(|knobs| knobs.into_config(&Self)).collect()
    }

    fn program(&self, problem: &Problem, config: &Config, target: &Target) -> Result<Program> {
        let knobs = Knobs::of(config);
        knobs.check(problem)?;
        let mut arguments = Arguments::of(problem);
        let tiles = arguments.schedule(problem, knobs.block_q, u64::from(knobs.section_mib) << 20);
        let (consumer_registers, producer_registers) = knobs.registers();
        arguments.constants.extend([
            ("BLOCK_K", knobs.block_k.into()),
            ("HEAD_DIM", problem.head_dim().into()),
            ("HEAD_DIM_V", problem.head_dim_v().into()),
            ("STAGES", knobs.stages.into()),
            ("Q_STAGES", knobs.q_stages.into()),
            ("Q_REGS", knobs.q_regs.into()),
            ("O_SHARED", knobs.o_shared.into()),
            ("PINGPONG", knobs.pingpong.into()),
            ("CHAIN", knobs.chain.into()),
            ("SKIP_MAX", knobs.skip_max.into()),
            ("CONSUMER_REGISTERS", consumer_registers.into()),
            ("PRODUCER_REGISTERS", producer_registers.into()),
        ]);
        let shared_bytes = knobs.lay_out(problem, &mut arguments);
        let limit = target.arch.shared_bytes();
        ensure!(
            shared_bytes <= limit,
            Unsupported,
            "it needs {shared_bytes} bytes of shared memory, and has {limit}"
        );

        // The counter is a run-time choice, so that one kernel serves few tiles and many.
        let mut program = Program::default();
        let counted = knobs.dynamic && tiles > target.sm_count;
        let counter = program.reserve(if counted { 4 } else { 0 });
        if counted {
            program.steps.push(Step::Zero { at: counter, bytes: 4 });
        }
        let map = |role, layout, box_rows| Value::Map(TensorMap { role, layout, box_rows });
        arguments.params.extend([
            ("dynamic", Value::Int(counted.into())),
            ("counter", Value::Pointer(counter)),
            ("out", Value::tensor(Role::Out, &problem.out)),
            ("q", map(Role::Q, problem.q, knobs.block_q)),
            ("k", map(Role::K, problem.k, knobs.block_k)),
            ("v", map(Role::V, problem.v, knobs.block_k)),
            ("out_map", map(Role::Out, problem.out, 16)),
        ]);
        let kernel = Kernel {
            name: "hopper_forward",
            revision: 1,
            arch: target.arch,
            threads: 128 * (1 + knobs.groups()),
            shared_bytes,
            constants: arguments.constants,
        };
        let blocks = tiles.min(target.sm_count);
        program.steps.push(Step::Launch(Launch { kernel, blocks, params: Params(arguments.params) }));
        Ok(program)
    }
}
