//! Judges outputs without downloading them, which would take longer than timing them.

use serde::{Deserialize, Serialize};

use crate::{
    arch::Target,
    cuda::{Addresses, Buffer, Executable, Stream},
    error::Result,
    plan::{Address, Kernel, Launch, Params, Program, Step, Value},
    problem::{DType, Layout, Operand},
    reference::Row,
    verify::{Expected, Mismatch, Output, read_row, row_offset},
};

pub const SOURCE: &str = include_str!("inspect.cu");

const WORD_BYTES: u64 = 2;
/// The sizes of `Request` and `Findings` in the kernel.
const REQUEST_BYTES: u64 = 48;
const FINDINGS_BYTES: u64 = 16;

/// What is known of outputs that are right.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inspected {
    /// The largest absolute error in the sampled rows.
    pub error: f64,
    /// Equal for outputs with equal bits. It leaves out those that need not repeat.
    pub digest: u64,
}

/// The kernel in `inspect.cu`, set up for each output of a call.
pub struct Inspector(Vec<Station>);

struct Station {
    executable: Executable,
    scratch: Buffer,
    /// Where the findings start in `scratch`. The gathered rows follow them, up to its end.
    findings_at: usize,
}

impl Inspector {
    /// The outputs start as poison, and `cubin` is of [`SOURCE`].
    pub fn new(stream: &Stream, cubin: &[u8], expected: &Expected) -> Result<Self> {
        let station = |output: &Output| {
            let rows: Vec<Row> = output.rows().collect();
            let (program, findings_at) =
                program(output.operand, &gathered(output), &stream.device().target());
            let scratch = Buffer::new(stream.device(), program.workspace_bytes as usize)?;
            stream.write(
                &scratch,
                0,
                bytemuck::cast_slice(&request(output.operand, &output.layout, &rows)),
            )?;
            Ok(Station {
                executable: Executable::load(stream.device(), program, |_| Ok(cubin))?,
                scratch,
                findings_at,
            })
        };
        expected.outputs().iter().map(station).collect::<Result<_>>().map(Self)
    }

    /// # Safety
    /// `addresses` has the outputs that this was set up for, and all that writes them has finished.
    pub unsafe fn inspect(
        &self,
        stream: &Stream,
        addresses: Addresses,
        expected: &Expected,
    ) -> Result<Result<Inspected, Mismatch>> {
        let report = |Station { executable, scratch, findings_at }: &Station| {
            let addresses = addresses.with(Operand::Workspace, scratch.address());
            // SAFETY: the caller's promise, and `scratch` has the size that the program asks for.
            unsafe { executable.run(stream.raw(), &addresses) }?;
            let mut bytes = vec![0; scratch.bytes() - findings_at];
            stream.read(scratch, *findings_at, &mut bytes).map(|()| bytes)
        };
        Ok(judge(expected, &self.0.iter().map(report).collect::<Result<Vec<_>>>()?))
    }
}

/// Of an output's sampled rows, one after another.
fn gathered(output: &Output) -> Layout {
    let sizes = [1, 1, output.rows().count() as u32, output.layout.sizes[3]];
    Layout::new(output.layout.dtype, sizes, Layout::contiguous_strides(sizes), 16)
}

/// Each output's report is the kernel's `Findings`, followed by the gathered rows.
fn judge(expected: &Expected, reports: &[Vec<u8>]) -> Result<Inspected, Mismatch> {
    let mut all = Inspected { error: 0.0, digest: 0 };
    for (output, report) in expected.outputs().iter().zip(reports) {
        let ((findings, rows), gathered) = (report.split_at(FINDINGS_BYTES as usize), gathered(output));
        let [not_finite, digest] = bytemuck::pod_read_unaligned::<[u64; 2]>(findings);
        let row = |index| read_row(&gathered, rows, [0, 0, index]).collect();
        // The gaps between elements must still hold poison, which is not finite.
        let Layout { dtype, sizes, .. } = output.layout;
        let gaps = output.layout.span_bytes() / u64::from(dtype.bytes())
            - sizes.map(u64::from).iter().product::<u64>();
        let unwritten = match not_finite.checked_sub(gaps) {
            Some(count) => format!("{count} elements of {:?} are unwritten or not finite", output.operand),
            None => format!("gaps in {:?} are written", output.operand),
        };
        match (output.check_rows((0..gathered.sizes[2]).map(row)), not_finite.abs_diff(gaps)) {
            (Ok(accuracy), 0) => all.error = all.error.max(accuracy.error),
            (Ok(_), _) => return Err(Mismatch(unwritten)),
            (Err(mismatch), 0) => return Err(mismatch),
            (Err(mismatch), _) => return Err(Mismatch(format!("{unwritten}; {mismatch}"))),
        }
        if output.repeats {
            all.digest = all.digest.rotate_left(1) ^ digest;
        }
    }
    Ok(all)
}

/// The kernel's `Request`, followed by its `row_starts`.
fn request(operand: Operand, out: &Layout, rows: &[Row]) -> Vec<u64> {
    let words_per_element = u64::from(out.dtype.bytes()) / WORD_BYTES;
    let header = [
        out.span_bytes() / WORD_BYTES,
        u64::from(out.sizes[3]) * words_per_element,
        out.strides[3] * words_per_element,
        words_per_element - 1,
        match (operand, out.dtype) {
            // With the first bit of the fraction, only NaN counts: a head that sees no key has -inf.
            (Operand::MaxScores, _) => 0x7fc0,
            (_, DType::F16) => 0x7c00,
            _ => 0x7f80,
        },
        rows.len() as u64,
    ];
    header.into_iter().chain(rows.iter().map(|&row| row_offset(out, row) / WORD_BYTES)).collect()
}

/// The steps, and where the findings start in their workspace.
fn program(operand: Operand, gathered: &Layout, target: &Target) -> (Program, usize) {
    let mut program = Program::default();
    let request = program.reserve(REQUEST_BYTES + 8 * u64::from(gathered.sizes[2]));
    let findings = program.reserve(FINDINGS_BYTES + gathered.span_bytes());
    let after = |address: Address, bytes| Address { offset: address.offset + bytes, ..address };
    let pointers = [
        ("out", operand.into()),
        ("request", request),
        ("row_starts", after(request, REQUEST_BYTES)),
        ("findings", findings),
        ("gathered", after(findings, FINDINGS_BYTES)),
    ];
    let kernel = Kernel {
        name: "inspect",
        arch: target.arch,
        threads: 256,
        shared_bytes: 0,
        wants_l1: false,
        constants: Vec::new(),
    };
    let params = Params(pointers.map(|(name, address)| (name, Value::Pointer(address))).into());
    program.steps = vec![
        Step::Fill { at: findings, words: FINDINGS_BYTES / 4, value: 0 },
        Step::Launch(Launch { kernel, blocks: 4 * target.sm_count, params }),
    ];
    (program, findings.offset as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{arch::Arch, cuda::Compiler, tune::Job, verify::HostTensor, workload::Outline};

    #[test]
    fn only_right_and_finite_outputs_pass() {
        // With one key, the output is V.
        let job = Job::new(Outline { len_k: 1, ..Outline::new(DType::Bf16, [1, 1, 4, 8]) }.into());
        let prepared = job.prepare(u64::MAX).unwrap();
        let (expected, values) = (&prepared.expected, prepared.inputs.tensors[&Operand::V].row([0, 0, 0], 8));
        let verdict = |not_finite: u64, slip: f32| {
            let element =
                |[_, _, row, column]: [u32; 4]| values[column as usize] + slip * f32::from(row == 3);
            let rows = HostTensor::from_fn(gathered(&expected.outputs()[0]), element);
            let report = [bytemuck::bytes_of(&[not_finite, 7]), rows.period()].concat();
            judge(expected, &[report]).map_err(|mismatch| mismatch.0)
        };
        assert_eq!(verdict(0, 0.0), Ok(Inspected { error: 0.0, digest: 7 }));
        assert!(verdict(0, 0.5).unwrap_err().contains("1 of 4 rows are wrong"));
        assert!(verdict(0, f32::NAN).unwrap_err().contains("is NaN"));
        assert!(verdict(5, 0.0).unwrap_err().starts_with("5 elements of Out are unwritten"));
    }

    #[test]
    fn the_kernel_compiles_and_its_structs_have_the_sizes_assumed_here() {
        let sizes = format!("sizeof(Request) == {REQUEST_BYTES} && sizeof(Findings) == {FINDINGS_BYTES}");
        Compiler::load().unwrap().compile(&format!("{SOURCE}static_assert({sizes});"), Arch::SM_90).unwrap();
    }

    #[test]
    fn a_request_counts_in_words() {
        let out = |dtype| Layout::new(dtype, [2, 3, 5, 8], [120, 8, 24, 1], 16);
        assert_eq!(
            request(Operand::Out, &out(DType::F16), &[[0, 1, 0], [1, 0, 2]]),
            [240, 8, 1, 0, 0x7c00, 2, 8, 168]
        );
        assert_eq!(request(Operand::Out, &out(DType::F32), &[[1, 0, 2]]), [480, 16, 2, 1, 0x7f80, 1, 336]);
        assert_eq!(request(Operand::MaxScores, &out(DType::F32), &[])[4], 0x7fc0);
    }
}
