//! Ends the [`background`] compiles before the process exits, as they would crash under NVRTC's destructors.
//!
//! `exit` runs the destructors of its own thread, and then its handlers, the latest first. NVRTC adds handlers
//! as it compiles, so one of ours comes before only those of earlier compiles.

use super::background;

struct Guard;

impl Drop for Guard {
    fn drop(&mut self) {
        background::close();
    }
}

/// It runs as this library is loaded, as the main thread may never plan a call.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = guard_main_thread;

/// Does nothing on another thread, whose end is not that of the process.
pub extern "C" fn guard_main_thread() {
    thread_local!(static GUARD: Guard = const { Guard });
    if rustix::thread::gettid() == rustix::process::getpid() {
        // It fails only once the guard has done its work.
        let _ = GUARD.try_with(|_| ());
    }
}

/// For an exit from any other thread. Call it after each compile.
pub fn guard_other_threads() {
    extern "C" fn close() {
        background::close();
    }
    // SAFETY: the function does not unwind, and `atexit` runs it before this library is unloaded.
    unsafe { libc::atexit(close) };
}
