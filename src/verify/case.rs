//! A problem together with what its tensors hold.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    inputs::{Inputs, Noise, usual_element},
    tensor::HostTensor,
};
use crate::{
    arch::{Arch, Target},
    error::Result,
    problem::{Layout, Operand, Options, Problem, ProblemBuilder},
};

/// Makes an element from its index and a standard normal number.
type Element = Arc<dyn Fn([u32; 4], f32) -> f32 + Send + Sync>;

/// Until told otherwise its elements are normal, and a boolean mask is true for half of them.
#[derive(Clone)]
pub struct Case {
    pub name: String,
    builder: ProblemBuilder,
    elements: BTreeMap<Operand, Element>,
    key_lengths: Vec<i32>,
    /// So few that each block of a persistent kernel takes several tiles.
    pub sm_count: u32,
    /// Too large to hold on the host, to check in full, or to simulate.
    pub is_huge: bool,
    /// A problem on the same inputs that must give the same bits.
    pub twin: Option<ProblemBuilder>,
    /// Whether to run it with its mask prepared too, which must give the same bits.
    pub also_prepared: bool,
    /// Whether to run it with what some rows do not depend on changed, which must leave them their bits.
    pub also_disturbed: bool,
    /// Whether a backward call is given a gradient of the log-sum-exp.
    has_lse_grad: bool,
}

/// How a tensor lies in memory.
#[derive(Clone, Copy, Debug)]
pub struct Storage {
    /// The axes, from the outermost in memory.
    pub order: [usize; 4],
    /// How much longer each axis of the buffer is than that of the tensor.
    pub padding: [u32; 4],
    /// The stride of the innermost axis.
    pub step: usize,
    pub broadcast: [bool; 4],
    /// How many elements the tensor starts after an aligned address.
    pub offset: u32,
}

impl Storage {
    pub const CONTIGUOUS: Self =
        Self { order: [0, 1, 2, 3], padding: [0; 4], step: 1, broadcast: [false; 4], offset: 0 };

    pub fn ordered(order: [usize; 4]) -> Self {
        Self { order, ..Self::CONTIGUOUS }
    }

    pub fn padded(padding: [u32; 4]) -> Self {
        Self { padding, ..Self::CONTIGUOUS }
    }

    pub fn broadcast(axes: &[usize]) -> Self {
        Self { broadcast: [0, 1, 2, 3].map(|axis| axes.contains(&axis)), ..Self::CONTIGUOUS }
    }

    fn strides(&self, sizes: [u32; 4]) -> [usize; 4] {
        let (mut strides, mut stride) = ([0; 4], self.step);
        for axis in self.order.into_iter().rev().filter(|&axis| !self.broadcast[axis]) {
            strides[axis] = stride;
            stride *= (sizes[axis] + self.padding[axis]) as usize;
        }
        strides
    }
}

impl Case {
    pub fn new(name: impl Into<String>, builder: ProblemBuilder) -> Self {
        let (name, elements, key_lengths) = (name.into(), Default::default(), Vec::new());
        Self {
            name,
            builder,
            elements,
            key_lengths,
            sm_count: 3,
            is_huge: false,
            twin: None,
            also_prepared: false,
            also_disturbed: false,
            has_lse_grad: false,
        }
    }

    pub fn problem(&self) -> Result<Problem> {
        self.builder.build()
    }

    pub fn target(&self, arch: Arch) -> Target {
        Target { arch, sm_count: self.sm_count }
    }

    pub fn named(self, name: String) -> Self {
        Self { name, ..self }
    }

    pub fn change(self, change: impl FnOnce(ProblemBuilder) -> ProblemBuilder) -> Self {
        Self { builder: change(self.builder), ..self }
    }

    /// For what the builder has no setter of its own, such as the dtype and Q's shape.
    pub fn set(self, change: impl FnOnce(&mut Options)) -> Self {
        self.change(|builder| builder.with(change))
    }

    /// Call it once the sizes and the mask are settled.
    pub fn stored(self, operands: &[Operand], storage: Storage) -> Self {
        let Ok(problem) = self.problem() else { return self };
        let store = |builder: ProblemBuilder, &operand| match problem.layout(operand) {
            Some(layout) => builder
                .strides(operand, storage.strides(layout.sizes))
                .alignment(operand, (storage.offset * layout.dtype.bytes()) as usize),
            None => builder,
        };
        self.change(|builder| operands.iter().fold(builder, store))
    }

    pub fn filled(
        mut self,
        operand: Operand,
        element: impl Fn([u32; 4], f32) -> f32 + Send + Sync + 'static,
    ) -> Self {
        self.elements.insert(operand, Arc::new(element));
        self
    }

    /// Repeated over the batch. K and V are NaN past each length.
    pub fn with_key_lengths(self, key_lengths: &[i32]) -> Self {
        Self { key_lengths: key_lengths.to_vec(), ..self.change(ProblemBuilder::key_lengths) }
    }

    pub fn disturbed_too(self) -> Self {
        Self { also_disturbed: true, ..self }
    }

    pub fn with_lse_grad(self) -> Self {
        Self { has_lse_grad: true, ..self }
    }

    pub fn inputs(&self) -> Result<Inputs> {
        let problem = self.problem()?;
        let seed = blake3::hash(self.name.as_bytes()).as_bytes()[..8]
            .iter()
            .fold(0, |all, &byte| all << 8 | u64::from(byte));
        if self.is_huge {
            return Ok(Inputs::random(&problem, seed));
        }
        let tensor = |operand, layout: Layout| {
            let (noise, lengths) = (Noise::new(seed, operand), &self.key_lengths);
            // Memory that batch entries or keys share is needed by some of them.
            let unshared = (0..3).step_by(2).all(|axis| layout.strides[axis] != 0 || layout.sizes[axis] == 1);
            let is_cut = problem.rules.key_lengths && unshared && matches!(operand, Operand::K | Operand::V);
            let element = self.elements.get(&operand);
            HostTensor::from_fn(layout, |index @ [batch, _, row, _]| {
                let normal = noise.normal(Noise::position(index));
                match element {
                    _ if is_cut && row as i32 >= lengths[batch as usize % lengths.len()] => f32::NAN,
                    Some(element) => element(index, normal),
                    None => usual_element(operand, &layout, normal),
                }
            })
        };
        let mut inputs = Inputs::new(&problem, seed, &self.key_lengths, tensor);
        let lse_grad = problem.layout(Operand::LseGrad).filter(|_| self.has_lse_grad);
        inputs.tensors.extend(lse_grad.map(|&layout| (Operand::LseGrad, tensor(Operand::LseGrad, layout))));
        Ok(inputs)
    }
}
