//! A result that a kernel writes whole, or in parts for `sum_parts` to add up.

use crate::{
    arch::Target,
    error::{Result, ensure},
    kernels::arguments::{Arguments, Geometry},
    plan::{Address, Program, Value},
    problem::{DType, Layout, Operand},
};

pub struct Destination {
    operand: Operand,
    layout: Layout,
    /// How many there are, and where. Each is a batch of its own, in fp32, with rows of whole fours.
    parts: Option<(u32, Address)>,
}

impl Destination {
    pub fn new(operand: Operand, layout: Layout, parts: u32, program: &mut Program) -> Result<Self> {
        let mut destination = Self { operand, layout, parts: None };
        if parts > 1 {
            let fours = destination.fours();
            let all_batches = u64::from(parts) * u64::from(layout.sizes[0]);
            ensure!(
                fours.max(all_batches) < 1 << 30,
                Unsupported,
                "{operand:?} is too large to be summed in parts"
            );
            destination.parts = Some((parts, program.reserve(16 * fours * u64::from(parts))));
        }
        Ok(destination)
    }

    /// What the kernel stores.
    pub fn dtype(&self) -> DType {
        if self.parts.is_some() { DType::F32 } else { self.layout.dtype }
    }

    /// Whether the kernel may store four elements at a time.
    pub fn is_aligned(&self) -> bool {
        self.parts.is_some() || has_aligned_fours(&self.layout)
    }

    pub fn tensor(&self) -> Value {
        match self.parts {
            Some((_, at)) => {
                Value::Tensor(at, Layout::contiguous_strides(self.padded()).map(|stride| 4 * stride))
            }
            None => Value::tensor(self.operand, &self.layout),
        }
    }

    /// Adds the step that sums the parts, if there are any.
    pub fn finish(&self, target: &Target, program: &mut Program) {
        const THREADS: u32 = 128;
        let (Some((parts, at)), count @ 1..) = (self.parts, self.fours() as u32) else { return };
        let [_, heads, rows, width] = self.layout.sizes;
        let mut arguments = Arguments::new();
        arguments.constants.extend([
            ("Element", self.layout.dtype.into()),
            ("ALIGNED", has_aligned_fours(&self.layout).into()),
        ]);
        arguments.params.extend([
            ("result", Value::tensor(self.operand, &self.layout)),
            ("parts", Value::Pointer(at)),
            ("part_count", Value::count(parts)),
            ("count", Value::count(count)),
            ("width", Value::count(width)),
            ("fours", Value::Divisor(width.div_ceil(4))),
            ("rows", Value::Divisor(rows)),
            ("heads", Value::Divisor(heads)),
        ]);
        let geometry =
            Geometry { blocks: count.div_ceil(THREADS), threads: THREADS, shared_bytes: 0, wants_l1: true };
        program.steps.push(arguments.launch("sum_parts", target, geometry));
    }

    fn padded(&self) -> [u32; 4] {
        let [batch, heads, rows, width] = self.layout.sizes;
        [batch, heads, rows, width.next_multiple_of(4)]
    }

    fn fours(&self) -> u64 {
        self.padded().map(u64::from).into_iter().fold(1, u64::saturating_mul) / 4
    }
}

fn has_aligned_fours(layout: &Layout) -> bool {
    layout.vector_bytes() >= 4 * layout.dtype.bytes()
}
