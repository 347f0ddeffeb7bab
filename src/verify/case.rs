//! A problem together with what its tensors hold.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    cache,
    inputs::{Inputs, Integers, Noise, usual_element},
    tensor::HostTensor,
};
use crate::{
    arch::{Arch, Target},
    error::Result,
    problem::{Layout, Operand, Options, Problem, ProblemBuilder},
    reference::Sequences,
};

/// Makes an element from its index and a standard normal number.
type Element = Arc<dyn Fn([u32; 4], f32) -> f32 + Send + Sync>;

/// Until told otherwise its elements are normal, and a boolean mask is true for half of them.
#[derive(Clone)]
pub struct Case {
    pub name: String,
    builder: ProblemBuilder,
    elements: BTreeMap<Operand, Element>,
    integers: Integers,
    /// So few that each block of a persistent kernel takes several tiles.
    pub sm_count: u32,
    /// Too large to hold on the host, to check in full, or to simulate.
    pub is_huge: bool,
    /// A problem on the same inputs that must give the same bits.
    pub twin: Option<ProblemBuilder>,
    /// Whether to run it with its mask or its schedule prepared too, which must give the same bits.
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
        let (name, elements, integers) = (name.into(), Default::default(), Integers::new());
        Self {
            name,
            builder,
            elements,
            integers,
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
        self.change(ProblemBuilder::key_lengths).with_integers(Operand::KeyLengths, key_lengths)
    }

    /// Lengths or offsets, repeated as far as the tensor goes.
    pub fn with_integers(mut self, operand: Operand, numbers: &[i32]) -> Self {
        self.integers.insert(operand, numbers.to_vec());
        self
    }

    /// A packed batch of just these sequences, each of so many queries and keys.
    pub fn with_sequences(self, lengths: &[[i32; 2]]) -> Self {
        let [queries, keys] = [0, 1].map(|axis| {
            let ends = lengths.iter().scan(0, |end, it| {
                *end += it[axis];
                Some(*end)
            });
            [0].into_iter().chain(ends).collect::<Vec<_>>()
        });
        let longest = |axis: usize| lengths.iter().map(|it| it[axis] as usize).max().unwrap_or(0);
        let [len_q, len_k] = [&queries, &keys].map(|offsets| offsets[lengths.len()] as usize);
        self.set(|it| (it.shape[0], it.shape[2], it.len_k) = (1, len_q, Some(len_k)))
            .change(|it| it.packed(lengths.len()).max_lengths(longest(0), longest(1)))
            .with_integers(Operand::QueryOffsets, &queries)
            .with_integers(Operand::KeyOffsets, &keys)
    }

    /// Just these sequences on a cache, each of so many queries and stored keys, with room for some more. They are
    /// packed, and their pages of `page_keys` lie in random order. With 0, the cache is contiguous.
    pub fn on_cache(self, page_keys: usize, lengths: &[[i32; 2]]) -> Self {
        const SPARE_KEYS: usize = 40;
        let keys: Vec<_> = lengths.iter().map(|it| it[1]).collect();
        let rooms = keys.iter().map(|&count| count as usize + SPARE_KEYS);
        let pages = rooms.clone().map(|room| room.div_ceil(page_keys.max(1))).sum();
        self.with_sequences(lengths)
            .with_key_lengths(&keys)
            .set(|it| (it.len_k, it.max_len_k) = (rooms.max(), None))
            .change(|it| if page_keys == 0 { it.cache() } else { it.paged(pages, page_keys) })
    }

    pub fn prepared_too(self) -> Self {
        Self { also_prepared: true, ..self }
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
            return Ok(Inputs::random_with(&problem, seed, self.integers.clone()));
        }
        let mut integers = self.integers.clone();
        if problem.is_on_cache() {
            cache::add_usual_integers(&problem, seed, &mut integers);
        }
        let counts = Inputs::new(&problem, seed, &integers, |_, it| HostTensor::from_bytes(it, Vec::new()));
        let filled = problem.is_on_cache().then(|| cache::filled_places(&counts));
        let is_ragged = problem.is_packed() || problem.rules.key_lengths;
        let entries = (0..problem.batch()).take_while(|_| is_ragged);
        let sequences: Vec<_> = entries.map(|batch| Sequences::of(&problem, &counts, batch)).collect();
        let is_unused = |operand, [batch, _, row, _]: [u32; 4]| {
            if let (Some(filled), Operand::K | Operand::V) = (&filled, operand) {
                return filled.as_ref().is_some_and(|it| !it.contains(&[batch, row]));
            }
            let own = sequences.get(batch as usize).and_then(Option::as_ref);
            own.is_some_and(|own| match operand {
                Operand::K | Operand::V => own.of_key(row).is_none(),
                Operand::Q | Operand::QLatent | Operand::OutGrad => own.of_query(row).is_none(),
                _ => false,
            })
        };
        let tensor = |operand, layout: Layout| {
            let noise = Noise::new(seed, operand);
            // Memory that batch entries or keys share is needed by some of them.
            let unshared = [0, 2].iter().all(|&axis| layout.distinct().sizes[axis] == layout.sizes[axis]);
            let element = self.elements.get(&operand);
            HostTensor::from_fn(layout, |index| {
                let normal = noise.normal(Noise::position(index));
                match element {
                    _ if unshared && is_unused(operand, index) => f32::NAN,
                    Some(element) => element(index, normal),
                    None => usual_element(operand, &layout, normal),
                }
            })
        };
        let mut inputs = Inputs::new(&problem, seed, &integers, tensor);
        let lse_grad = problem.layout(Operand::LseGrad).filter(|_| self.has_lse_grad);
        inputs.tensors.extend(lse_grad.map(|&layout| (Operand::LseGrad, tensor(Operand::LseGrad, layout))));
        Ok(inputs)
    }
}
