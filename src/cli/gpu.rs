//! The GPU that `--gpu` names, whether or not it is here.

use std::{collections::BTreeSet, str::FromStr, sync::Mutex};

use super::nvrtc;
use crate::{
    arch::{Arch, Product, Target},
    cuda::{Compiler, Device},
    db::Database,
    error::{Error, Result, error},
    threads::lock,
    tune::Toolchain,
};

#[derive(Clone, Debug)]
pub struct GpuName {
    pub arch: Arch,
    /// Where the name was a product's and not an architecture's.
    product: Option<Product>,
    text: String,
}

impl FromStr for GpuName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (arch, product): (Arch, _) = (text.parse()?, Product::named(text));
        let text = if product.is_some() { text.trim().to_uppercase() } else { arch.to_string() };
        Ok(Self { arch, product, text })
    }
}

impl GpuName {
    fn describes(&self, arch: Arch, device_name: &str) -> bool {
        arch == self.arch && self.product.as_ref().is_none_or(|product| product.describes(device_name))
    }
}

/// Once for each architecture that no shipped record is of.
pub fn warn_if_unmeasured(arch: Arch) {
    static WARNED_OF: Mutex<BTreeSet<Arch>> = Mutex::new(BTreeSet::new());
    let is_measured =
        Database::shipped().is_ok_and(|all| all.records().any(|it| it.measured_on.arch == arch));
    if !is_measured && lock(&WARNED_OF).insert(arch) {
        tracing::warn!(
            "{arch} is unmeasured: its kernels have run only in simulation, and shapes that you have not tuned get a \
             rule of thumb. Run `sdpa-tune verify` on such a GPU first"
        );
    }
}

/// Whether `--gpu` admits a GPU of this architecture and name. Without the flag any will do.
pub fn is_wanted(wanted: Option<&GpuName>, (arch, name): (Arch, &str)) -> bool {
    wanted.is_none_or(|wanted| wanted.describes(arch, name))
}

/// What a visible GPU is, or why it cannot be used.
pub fn describe(ordinal: usize, gpu: Result<(Arch, &str), &Error>) -> String {
    match gpu {
        Ok((arch, name)) => format!("GPU {ordinal} is {name}, {arch}"),
        Err(cause) => format!("GPU {ordinal}: {cause}"),
    }
}

/// The first wanted one of the `visible` GPUs, which come in order of their ordinals. `label` gives a GPU's
/// architecture and name.
pub fn first_wanted<T>(
    wanted: Option<&GpuName>,
    visible: impl IntoIterator<Item = Result<T>>,
    label: impl Fn(&T) -> (Arch, &str),
) -> Result<T> {
    let (mut others, mut failure) = (Vec::new(), None);
    for (ordinal, gpu) in visible.into_iter().enumerate() {
        others.push(describe(ordinal, gpu.as_ref().map(&label)));
        match gpu {
            Ok(gpu) if is_wanted(wanted, label(&gpu)) => return Ok(gpu),
            other => failure = failure.or(other.err()),
        }
    }
    Err(failure.filter(|_| wanted.is_none() || others.len() == 1).unwrap_or_else(|| {
        let wanted = wanted.map(|it| it.text.clone());
        error!(
            Unavailable,
            "no visible GPU is {} ({})",
            wanted.as_deref().unwrap_or("usable"),
            others.join("; ")
        )
    }))
}

/// The GPU that a command is about.
pub struct Gpu {
    pub target: Target,
    /// Or the reason why it is not here.
    pub device: Result<Device>,
    /// What `--gpu` says of one that is not here.
    absent: Option<GpuName>,
}

impl From<Device> for Gpu {
    fn from(device: Device) -> Self {
        Self { target: device.target(), device: Ok(device), absent: None }
    }
}

impl Gpu {
    pub fn absent(name: &GpuName, absence: &Error) -> Self {
        let target = name.product.as_ref().map_or(Target::typical(name.arch), |product| product.target);
        Self { target, device: Err(absence.clone()), absent: Some(name.clone()) }
    }

    /// What its driver may call it. If it is not here, those are the recorded GPUs that `--gpu` fits.
    pub fn possible_names<'a>(&'a self, user: &'a Database) -> Result<BTreeSet<&'a str>> {
        let Some(absent) = &self.absent else { return Ok(self.device.iter().map(Device::name).collect()) };
        let machines = user.records().chain(Database::shipped()?.records()).map(|it| &it.measured_on);
        Ok(machines.filter(|it| absent.describes(it.arch, &it.gpu)).map(|it| it.gpu.as_str()).collect())
    }

    /// The first of those, unless all that is known is an architecture.
    pub fn name<'a>(&'a self, user: &'a Database) -> Result<Option<&'a str>> {
        let is_vague = self.absent.as_ref().is_some_and(|absent| absent.product.is_none());
        Ok(if is_vague { None } else { self.possible_names(user)?.pop_first() })
    }

    /// Where the GPU is here, with an NVRTC whose kernels its driver runs.
    pub fn toolchain(&self) -> Result<Toolchain<'static>> {
        nvrtc::toolchain(
            self.device.as_ref().map_or_else(|_| Compiler::for_archs([self.target.arch]), Device::compiler),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_product_is_never_taken_for_another() {
        for (name, arch, device, expected) in [
            ("sm_90", "sm_90", "NVIDIA H200", true),
            ("9.0", "sm_90", "NVIDIA H100 80GB HBM3", true),
            ("sm_90", "sm_80", "NVIDIA A100-SXM4-80GB", false),
            ("a100", "sm_80", "NVIDIA A100-SXM4-80GB", true),
            ("H100", "sm_90", "NVIDIA H200", false),
            ("H20", "sm_90", "NVIDIA H200", false),
            ("H100 SXM", "sm_90", "NVIDIA H100 80GB HBM3", true),
            ("NVIDIA H100 80GB HBM3", "sm_90", "NVIDIA H100 80GB HBM3", true),
            ("NVIDIA H100 80GB HBM3", "sm_90", "NVIDIA H100 PCIe", false),
            ("A10", "sm_86", "NVIDIA A10G", false),
            ("RTX 4090", "sm_89", "NVIDIA GeForce RTX 4090", true),
        ] {
            let found = name.parse::<GpuName>().unwrap().describes(arch.parse().unwrap(), device);
            assert_eq!(found, expected, "{name} and {device}");
        }
    }
}
