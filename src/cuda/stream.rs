//! Streams, memory, events and graphs of our own, for tuning and verifying.
//!
//! cudarc's own would track each buffer's use with events, which a captured graph cannot wait for.

use std::ptr;

use cudarc::driver::{result, sys};

use super::{
    Device, RawStream,
    driver::{During, entry_point},
};
use crate::error::{Result, ensure};

/// A stream that does not wait for the default one.
#[derive(Debug)]
pub struct Stream {
    device: Device,
    handle: RawStream,
}

/// Device memory, aligned to 256 bytes.
#[derive(Debug)]
pub struct Buffer {
    device: Device,
    address: u64,
    bytes: usize,
}

/// A moment in a stream.
#[derive(Debug)]
pub struct Event {
    device: Device,
    handle: sys::CUevent,
}

/// Captured work that can be replayed.
#[derive(Debug)]
pub struct Graph {
    device: Device,
    handle: sys::CUgraphExec,
}

/// Frees a handle in its context when dropped. After a fault that fails, with nothing left to free.
macro_rules! owns_handle {
    ($type:ty, $field:ident, $destroy:path) => {
        impl Drop for $type {
            fn drop(&mut self) {
                let _current = self.device.enter();
                // SAFETY: the handle is ours, and not used again.
                let _ = unsafe { $destroy(self.$field) };
            }
        }
    };
}

owns_handle!(Stream, handle, result::stream::destroy);
owns_handle!(Buffer, address, result::free_sync);
owns_handle!(Event, handle, result::event::destroy);
owns_handle!(Graph, handle, result::graph::exec_destroy);

// SAFETY: any thread may use a stream.
unsafe impl Send for Stream {}
// SAFETY: the driver serialises calls on one.
unsafe impl Sync for Stream {}
// SAFETY: any thread may use an event.
unsafe impl Send for Event {}
// SAFETY: any thread may use a graph, one at a time.
unsafe impl Send for Graph {}

impl Buffer {
    /// Memory of any contents.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let _current = device.enter()?;
        // SAFETY: it is only ever read as bytes. The driver refuses a size of zero.
        let address =
            unsafe { result::malloc_sync(bytes.max(1)) }.during(format_args!("allocating {bytes} bytes"))?;
        Ok(Self { device: device.clone(), address, bytes })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn address_of(&self, offset: usize, bytes: usize) -> Result<u64> {
        let size = self.bytes;
        ensure!(
            offset.saturating_add(bytes) <= size,
            Invalid,
            "{bytes} bytes at {offset} leave a buffer of {size}"
        );
        Ok(self.address + offset as u64)
    }
}

impl Stream {
    pub fn new(device: &Device) -> Result<Self> {
        let _current = device.enter()?;
        let handle =
            result::stream::create(result::stream::StreamKind::NonBlocking).during("creating a stream")?;
        Ok(Self { device: device.clone(), handle })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn raw(&self) -> RawStream {
        self.handle
    }

    /// Waits for all work so far. A kernel's fault shows here.
    pub fn synchronize(&self) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: the stream is alive.
        unsafe { result::stream::synchronize(self.handle) }.during("running on the GPU")
    }

    /// Copies `bytes` to an offset in the buffer, and waits.
    pub fn write(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let (_current, to) = (self.device.enter()?, buffer.address_of(offset, bytes.len())?);
        if !bytes.is_empty() {
            // SAFETY: the range is in the buffer, and `bytes` outlives the wait.
            unsafe { result::memcpy_htod_async(to, bytes, self.handle) }.during("copying to the GPU")?;
        }
        self.synchronize()
    }

    /// Fills `bytes` from an offset in the buffer, once all work so far has run.
    pub fn read(&self, buffer: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (_current, from) = (self.device.enter()?, buffer.address_of(offset, bytes.len())?);
        if !bytes.is_empty() {
            // SAFETY: the range is in the buffer, and `bytes` outlives the wait.
            unsafe { result::memcpy_dtoh_async(bytes, from, self.handle) }.during("copying from the GPU")?;
        }
        self.synchronize()
    }

    /// Sets every byte. 0xff makes a NaN of every float type.
    pub fn fill(&self, buffer: &Buffer, byte: u8) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: the range is the allocation.
        unsafe { result::memset_d8_async(buffer.address, byte, buffer.bytes.max(1), self.handle) }
            .during("filling a buffer")
    }

    /// Repeats the `period` bytes at `offset` until the buffer ends.
    pub fn repeat(&self, buffer: &Buffer, offset: usize, period: usize) -> Result<()> {
        let (_current, from) = (self.device.enter()?, buffer.address_of(offset, period)?);
        let (mut filled, total) = (period, buffer.bytes - offset);
        while 0 < filled && filled < total {
            let bytes = filled.min(total - filled);
            // SAFETY: both ranges are in the buffer, and they do not overlap.
            unsafe { result::memcpy_dtod_async(from + filled as u64, from, bytes, self.handle) }
                .during("copying on the GPU")?;
            filled += bytes;
        }
        Ok(())
    }

    /// Marks the end of the work so far.
    pub fn record(&self) -> Result<Event> {
        let _current = self.device.enter()?;
        let handle =
            result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT).during("creating an event")?;
        let event = Event { device: self.device.clone(), handle };
        // SAFETY: both are alive.
        unsafe { result::event::record(handle, self.handle) }.during("recording an event")?;
        Ok(event)
    }

    /// Records what `enqueue` puts on this stream, without running it. Other threads are not affected.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let _current = self.device.enter()?;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive, and `graph` is destroyed once, after its last use.
        unsafe {
            result::stream::begin_capture(self.handle, mode).during("starting a capture")?;
            let enqueued = enqueue();
            let graph = result::stream::end_capture(self.handle).during("capturing a graph");
            let instance = enqueued.and(graph.clone()).and_then(|graph| {
                let mut handle = ptr::null_mut();
                sys::cuGraphInstantiateWithFlags(&mut handle, graph, 0).during("instantiating a graph")?;
                Ok(Graph { device: self.device.clone(), handle })
            });
            if let Ok(graph) = graph {
                let _ = result::graph::destroy(graph);
            }
            instance
        }
    }
}

impl Event {
    /// Whether the stream has got this far.
    pub fn is_complete(&self) -> Result<bool> {
        let _current = self.device.enter()?;
        // SAFETY: the event is alive.
        match unsafe { sys::cuEventQuery(self.handle) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.during("running on the GPU").map(|()| true),
        }
    }

    /// Waits for this event, and gives the device's time from `start` to it.
    pub fn microseconds_since(&self, start: &Event) -> Result<f64> {
        let _current = self.device.enter()?;
        // SAFETY: the event is alive.
        unsafe { result::event::synchronize(self.handle) }.during("running on the GPU")?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the pointer is to a local.
        let read = |elapsed: unsafe extern "C" fn(_, _, _) -> sys::CUresult| {
            unsafe { elapsed(&raw mut milliseconds, start.handle, self.handle) }.result()
        };
        entry_point(|it| it.elapsed_milliseconds).and_then(read).during("reading the GPU's clock")?;
        Ok(1e3 * f64::from(milliseconds))
    }
}

impl Graph {
    /// Enqueues the captured work.
    ///
    /// # Safety
    /// Every buffer and kernel that it uses is alive until it has run.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: the caller's promise.
        unsafe { result::graph::launch(self.handle, stream.handle) }.during("launching a graph")
    }
}
