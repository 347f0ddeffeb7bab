//! Judges an output without downloading it, which would take longer than timing it.

use crate::{
    arch::Target,
    cuda::{Addresses, Buffer, Executable, Stream},
    error::Result,
    plan::{Address, Kernel, Launch, Params, Program, Role, Step, Value},
    problem::{DType, Layout},
    reference::Row,
    verify::{Expected, Mismatch, read_row, row_offset},
};

pub const SOURCE: &str = include_str!("inspect.cu");

const WORD_BYTES: u64 = 2;
/// The sizes of `Request` and `Findings` in the kernel.
const REQUEST_BYTES: u64 = 40;
const FINDINGS_BYTES: u64 = 16;

/// What is known of an output that is right.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Inspected {
    /// The largest absolute error in the sampled rows.
    pub error: f64,
    /// Equal for outputs with equal bits.
    pub digest: u64,
}

/// The kernel in `inspect.cu`, set up for one output.
pub struct Inspector {
    executable: Executable,
    scratch: Buffer,
    /// Where the findings start in `scratch`. The gathered rows follow them, up to its end.
    findings_at: usize,
    gathered: Layout,
}

impl Inspector {
    /// `out` has no gaps, and `cubin` is of [`SOURCE`].
    pub fn new(stream: &Stream, cubin: &[u8], out: &Layout, expected: &Expected) -> Result<Self> {
        let rows: Vec<Row> = expected.outputs()[0].rows().collect();
        let sizes = [1, 1, rows.len() as u32, out.sizes[3]];
        let gathered = Layout::new(out.dtype, sizes, Layout::contiguous_strides(sizes), 16);
        let (program, findings_at) = program(&gathered, &stream.device().target());
        let scratch = Buffer::new(stream.device(), program.workspace_bytes as usize)?;
        stream.write(&scratch, 0, bytemuck::cast_slice(&request(out, &rows)))?;
        Ok(Self {
            executable: Executable::load(stream.device(), program, |_| Ok(cubin))?,
            scratch,
            findings_at,
            gathered,
        })
    }

    /// # Safety
    /// `addresses` has the output that this was set up for, and all that writes it has finished.
    pub unsafe fn inspect(
        &self,
        stream: &Stream,
        addresses: Addresses,
        expected: &Expected,
    ) -> Result<Result<Inspected, Mismatch>> {
        let addresses = addresses.with(Role::Workspace, self.scratch.address());
        // SAFETY: the caller's promise, and `scratch` has the size that the program asks for.
        unsafe { self.executable.run(stream.raw(), &addresses) }?;
        let mut bytes = vec![0; self.scratch.bytes() - self.findings_at];
        stream.read(&self.scratch, self.findings_at, &mut bytes)?;

        let (findings, rows) = bytes.split_at(FINDINGS_BYTES as usize);
        let [not_finite, digest] = bytemuck::pod_read_unaligned::<[u64; 2]>(findings);
        let row = |index| read_row(&self.gathered, rows, [0, 0, index]).collect();
        let sampled = expected.outputs()[0].check_rows((0..self.gathered.sizes[2]).map(row));
        let unwritten = format!("{not_finite} elements of the output are unwritten or not finite");
        Ok(match (sampled, not_finite) {
            (Ok(accuracy), 0) => Ok(Inspected { error: accuracy.error, digest }),
            (Ok(_), _) => Err(Mismatch(unwritten)),
            (Err(mismatch), 0) => Err(mismatch),
            (Err(mismatch), _) => Err(Mismatch(format!("{unwritten}; {mismatch}"))),
        })
    }
}

/// The kernel's `Request`, followed by its `row_starts`.
fn request(out: &Layout, rows: &[Row]) -> Vec<u64> {
    let words_per_element = u64::from(out.dtype.bytes()) / WORD_BYTES;
    let header = [
        out.span_bytes() / WORD_BYTES,
        u64::from(out.sizes[3]) * words_per_element,
        words_per_element - 1,
        if out.dtype == DType::F16 { 0x7c00 } else { 0x7f80 },
        rows.len() as u64,
    ];
    header.into_iter().chain(rows.iter().map(|&row| row_offset(out, row) / WORD_BYTES)).collect()
}

/// The steps, and where the findings start in their workspace.
fn program(gathered: &Layout, target: &Target) -> (Program, usize) {
    let mut program = Program::default();
    let request = program.reserve(REQUEST_BYTES + 8 * u64::from(gathered.sizes[2]));
    let findings = program.reserve(FINDINGS_BYTES + gathered.span_bytes());
    let after = |address: Address, bytes| Address { offset: address.offset + bytes, ..address };
    let pointers = [
        ("out", Role::Out.into()),
        ("request", request),
        ("row_starts", after(request, REQUEST_BYTES)),
        ("findings", findings),
        ("gathered", after(findings, FINDINGS_BYTES)),
    ];
    let kernel = Kernel {
        name: "inspect",
        revision: 0,
        arch: target.arch,
        threads: 256,
        shared_bytes: 0,
        constants: Vec::new(),
    };
    let params = Params(pointers.map(|(name, address)| (name, Value::Pointer(address))).into());
    program.steps = vec![
        Step::Zero { at: findings, bytes: FINDINGS_BYTES },
        Step::Launch(Launch { kernel, blocks: 4 * target.sm_count, params }),
    ];
    (program, findings.offset as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{arch::Arch, cuda::Compiler};

    #[test]
    fn the_kernel_compiles_and_its_structs_have_the_sizes_assumed_here() {
        let sizes = format!("sizeof(Request) == {REQUEST_BYTES} && sizeof(Findings) == {FINDINGS_BYTES}");
        Compiler::load().unwrap().compile(&format!("{SOURCE}static_assert({sizes});"), Arch::SM_90).unwrap();
    }

    #[test]
    fn a_request_counts_in_words() {
        let out = |dtype| Layout::new(dtype, [2, 3, 5, 8], [120, 8, 24, 1], 16);
        assert_eq!(request(&out(DType::F16), &[[0, 1, 0], [1, 0, 2]]), [240, 8, 0, 0x7c00, 2, 8, 168]);
        assert_eq!(request(&out(DType::F32), &[[1, 0, 2]]), [480, 16, 1, 0x7f80, 1, 336]);
    }
}
