//! Calls on a paged cache, their schedules, and merging.

use sdpa_tune::{MergeBuilder, MergeTensor};

use super::*;

const HEADS: usize = 4;
const DIM: usize = 64;
const PAGE: usize = 16;
/// Of each of two sequences, whose pages alternate in the cache.
const PAGES: usize = 40;
const ROOM: usize = PAGES * PAGE;

fn steps() -> ProblemBuilder {
    let builder = Problem::builder(DType::Bf16, [2, HEADS, 1, DIM]).heads_kv(1);
    builder.paged(2 * PAGES, PAGE).len_k(ROOM).key_lengths()
}

/// As [`Buffers`], but each value is the number of its page within its sequence.
struct Paged {
    stream: Arc<CudaStream>,
    q: CudaSlice<bf16>,
    k: CudaSlice<bf16>,
    v: CudaSlice<bf16>,
    out: CudaSlice<bf16>,
    table: CudaSlice<i32>,
    lengths: CudaSlice<i32>,
    workspace: CudaSlice<u8>,
}

impl Paged {
    fn new(runtime: &Runtime, plan: &Plan, lengths: [i32; 2]) -> Result<Self, Failed> {
        let stream = runtime.context().new_stream()?;
        let values: Vec<_> =
            (0..2 * ROOM * DIM).map(|at| bf16::from_f32((at / DIM / PAGE / 2) as f32)).collect();
        let table: Vec<_> = (0..2 * PAGES).map(|at| (at % PAGES * 2 + at / PAGES) as i32).collect();
        Ok(Self {
            q: stream.alloc_zeros(2 * HEADS * DIM)?,
            k: stream.alloc_zeros(values.len())?,
            v: stream.clone_htod(&values)?,
            out: stream.alloc_zeros(2 * HEADS * DIM)?,
            table: stream.clone_htod(&table)?,
            lengths: stream.clone_htod(&lengths)?,
            workspace: stream.alloc_zeros(plan.workspace_bytes())?,
            stream,
        })
    }

    fn tensors(&mut self) -> Tensors<'_> {
        let tensors = Tensors::new(&self.q, &self.k, &self.v, &mut self.out).page_table(&self.table);
        tensors.key_lengths(&self.lengths).workspace(&mut self.workspace)
    }

    fn check(&self, expected: [f32; 2]) -> Outcome {
        assert_near(&self.stream, &self.out, |at| expected[at / HEADS / DIM])
    }
}

fn sum_of_values(keys: i32) -> f32 {
    (0..keys).map(|key| (key / PAGE as i32) as f32).sum()
}

pub fn one_graph_schedules_and_serves_any_lengths() -> Outcome {
    let (runtime, problem) = (Runtime::new(0)?, steps().scheduled().build()?);
    // SAFETY: one stream does all the work.
    unsafe { runtime.context().disable_event_tracking() };
    let (scheduler, plan) = (runtime.plan_scheduler(&problem)?, runtime.plan(&problem)?);
    let mut paged = Paged::new(&runtime, &plan, [0, 0])?;
    let stream = paged.stream.clone();
    let mut schedule = stream.alloc_zeros::<u8>(scheduler.schedule_bytes())?;
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let enqueued = scheduler
        .run(&stream, Tensors::lengths().key_lengths(&paged.lengths), &mut schedule)
        .and_then(|()| plan.run(&stream, paged.tensors().schedule(&schedule)));
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags_enum(0));
    enqueued?;
    let graph = graph?.ok_or("nothing was captured")?;
    for lengths in [[ROOM as i32, 17], [40, 555]] {
        stream.memcpy_htod(&lengths, &mut paged.lengths)?;
        graph.launch()?;
        paged.check(lengths.map(|keys| sum_of_values(keys) / keys as f32))?;
    }
    Ok(())
}

pub fn a_step_appends_and_sees_its_own_key() -> Outcome {
    let runtime = Runtime::new(0)?;
    let plan = runtime.plan(&steps().append(1).build()?)?;
    let mut paged = Paged::new(&runtime, &plan, [32, 3])?;
    let (stream, before) = (paged.stream.clone(), paged.stream.clone_dtoh(&paged.v)?);
    let (new_k, new_v) =
        (stream.alloc_zeros::<bf16>(2 * DIM)?, stream.clone_htod(&[bf16::from_f32(100.0); 2 * DIM])?);
    let error = plan.run(&stream, paged.tensors().new_k(&new_k).new_v(&new_v)).unwrap_err();
    assert!(error.to_string().contains("Tensors::appending"), "{error}");

    let Paged { q, k, v, out, table, lengths, workspace, .. } = &mut paged;
    let tensors = Tensors::appending(&*q, k, v, out).page_table(&*table).key_lengths(&*lengths);
    plan.run(&stream, tensors.new_k(&new_k).new_v(&new_v).workspace(workspace))?;
    let after = stream.clone_dtoh(&paged.v)?;
    let changed: Vec<_> =
        (0..2 * ROOM).filter(|row| after[row * DIM..][..DIM] != before[row * DIM..][..DIM]).collect();
    assert_eq!(changed, [PAGE + 3, 4 * PAGE]);
    paged.check([32, 3].map(|keys| (sum_of_values(keys) + 100.0) / (keys + 1) as f32))
}

pub fn bad_schedules_and_tables_are_refused() -> Outcome {
    let (runtime, problem) = (Runtime::new(0)?, steps().scheduled().build()?);
    let (scheduler, plan) = (runtime.plan_scheduler(&problem)?, runtime.plan(&problem)?);
    let mut paged = Paged::new(&runtime, &plan, [1, 1])?;
    let stream = paged.stream.clone();
    let mut schedule = stream.alloc_zeros::<u8>(scheduler.schedule_bytes())?;
    let (lengths, short_table) = (stream.clone_htod(&[1, 1])?, stream.alloc_zeros::<i32>(PAGES)?);
    for (outcome, words) in [
        (scheduler.run(&stream, Tensors::lengths(), &mut schedule), "KeyLengths"),
        (
            scheduler.run(&stream, Tensors::lengths().key_lengths(&lengths), &mut schedule.slice_mut(16..)),
            "Schedule has",
        ),
        (plan.run(&stream, paged.tensors()), "Schedule"),
        (plan.run(&stream, paged.tensors().schedule(&schedule.slice(16..))), "Schedule has"),
        (plan.run(&stream, paged.tensors().schedule(&schedule).page_table(&short_table)), "PageTable has"),
        (runtime.plan_scheduler(&causal().build()?).map(drop), "the problem has no cache"),
    ] {
        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(words), "{error:?}");
    }
    Ok(())
}

pub fn parts_merge_by_their_log_sum_exp() -> Outcome {
    let runtime = Runtime::new(0)?;
    let stream = runtime.context().new_stream()?;
    // Each part is one row, repeated for five.
    let builder = MergeBuilder::new(DType::F32, [3, 1, 1, 5, 8]).out_dtype(DType::Bf16);
    let builder =
        builder.strides(MergeTensor::Outs, [8, 0, 0, 0, 1]).strides(MergeTensor::Lses, [1, 0, 0, 0, 1]);
    let merge = runtime.plan_merge(&builder)?;
    let outs = stream.clone_htod([[2.0, f32::NAN, 6.0].map(|it| [it; 8])].as_flattened().as_flattened())?;
    let lses = stream.clone_htod(&[900.0, f32::NEG_INFINITY, 900.0 + 3_f32.ln()])?;
    let (mut out, mut lse) = (stream.alloc_zeros::<bf16>(40)?, stream.alloc_zeros::<f32>(5)?);
    let error = merge.run(&stream, &outs, &lses, &mut out.slice_mut(8..), &mut lse).unwrap_err();
    assert!(error.to_string().contains("Out has 64 bytes and needs 80"), "{error}");
    merge.run(&stream, &outs, &lses, &mut out, &mut lse)?;
    assert!(stream.clone_dtoh(&lse)?.iter().all(|lse| (lse - 900.0 - 4_f32.ln()).abs() < 1e-3));
    assert_near(&stream, &out, |_| 5.0)
}
