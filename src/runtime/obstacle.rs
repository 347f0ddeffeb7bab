//! Whether a GPU can be served at all, for callers that have another way to compute attention.

use crate::{
    bundle::Bundle,
    cuda::{Compiler, Demand, Device, Fit, Version},
    error::Result,
    files,
};

/// Why no kernel of ours can run on a GPU, as a phrase that completes "a tensor is". This makes no context.
pub fn device_obstacle(ordinal: usize) -> Option<String> {
    check(ordinal).err().map(|cause| format!("on a GPU that sdpa-tune cannot use ({cause})"))
}

/// A missing NVRTC or a bad file is no obstacle: it is a fault of the installation, which planning reports.
fn check(ordinal: usize) -> Result<()> {
    let arch = Device::arch_of(ordinal)?;
    let demand = Demand::of([arch]);
    let may_be_bundled = |path: std::path::PathBuf| {
        Bundle::read(&path).map_or(true, |bundle| bundle.listings_for(arch).next().is_some())
    };
    // In this order, as a program with a bundle must not wait for the search for NVRTC.
    if demand.fit(Version::OLDEST) == Fit::TooOld
        && !files::path_variable("SDPA_TUNE_BUNDLE").is_some_and(may_be_bundled)
        && demand.best_fit() == Some(Fit::TooOld)
    {
        Compiler::for_gpu(arch)?;
    }
    Ok(())
}
