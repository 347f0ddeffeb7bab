//! Streams, events and graphs. Work is done at once, so only a capture tells streams apart.

use std::{
    collections::BTreeMap,
    ffi::c_int,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::{Outcome, give, require, require_context};

type Graph = Vec<Arc<dyn Fn() -> Outcome + Send + Sync>>;

/// By the handle of their stream.
fn captures() -> MutexGuard<'static, BTreeMap<usize, Graph>> {
    static CAPTURES: Mutex<BTreeMap<usize, Graph>> = Mutex::new(BTreeMap::new());
    CAPTURES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn enqueue(stream: usize, work: impl Fn() -> Outcome + Send + Sync + 'static) -> Outcome {
    require_context()?;
    if let Some(graph) = captures().get_mut(&stream) {
        graph.push(Arc::new(work));
        return Ok(());
    }
    work()
}

fn new_handle() -> Outcome<usize> {
    // The lowest are those of the default streams.
    static NEXT: AtomicUsize = AtomicUsize::new(16);
    require_context().map(|()| NEXT.fetch_add(1, Relaxed))
}

entry_points! {
    fn cuStreamCreate(stream: *mut usize, _: u32) { give(stream, new_handle()?) }
    fn cuStreamDestroy_v2(_: usize) { Ok(()) }
    fn cuStreamSynchronize(stream: usize) { require(!captures().contains_key(&stream), "no wait in a capture") }
    fn cuStreamWaitEvent(_: usize, _: usize, _: u32) { Ok(()) }

    fn cuEventCreate(event: *mut usize, _: u32) { give(event, new_handle()?) }
    fn cuEventRecord(_: usize, _: usize) { Ok(()) }
    fn cuEventSynchronize(_: usize) { Ok(()) }
    fn cuEventDestroy_v2(_: usize) { Ok(()) }

    fn cuThreadExchangeStreamCaptureMode(_: usize) { Ok(()) }
    fn cuStreamBeginCapture_v2(stream: usize, _: c_int) {
        require(captures().insert(stream, Graph::new()).is_none(), "one capture at a time")
    }
    fn cuStreamEndCapture(stream: usize, graph: *mut *mut Graph) {
        let captured = captures().remove(&stream);
        require(captured.is_some(), "a capture to end")?;
        give(graph, Box::into_raw(Box::new(captured.unwrap_or_default())))
    }
    fn cuGraphInstantiateWithFlags(instance: *mut *mut Graph, graph: &Graph, _: u64) {
        give(instance, Box::into_raw(Box::new(graph.clone())))
    }
    fn cuGraphLaunch(instance: &Graph, _: usize) { instance.iter().try_for_each(|work| work()) }
    fn cuGraphDestroy(graph: Box<Graph>) {
        drop(graph);
        Ok(())
    }
    fn cuGraphExecDestroy(instance: Box<Graph>) {
        drop(instance);
        Ok(())
    }
}
