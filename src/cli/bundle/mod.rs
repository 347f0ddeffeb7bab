//! `sdpa-tune bundle`: records and cubins in one file.

mod inspect;
mod kinds;
mod packer;

use std::path::{Path, PathBuf};

use clap::Args;
pub use inspect::unserved_contents;
pub use packer::{Destination, Packer, Reach};
use serde_json::json;

use super::{gpu::warn_if_unmeasured, nvrtc, options::Options, output, suite::Selection};
use crate::{
    arch::Arch,
    bundle::Bundle,
    cuda::Compiler,
    db::{Database, Record},
    error::{Result, ensure},
    problem::Problem,
};

/// With a suite, a model or a problem it packs what dispatch picks for those at any batch and length, and the
/// forward call of each backward one. Otherwise it packs every record of the database and every shipped one, of the
/// architectures that --gpu or --arch name, or of all.
#[derive(Args, Debug)]
#[group(skip)]
pub struct Arguments {
    /// The file to write, which keeps the shapes that it has [default: out/kernels.bundle, or the one to upgrade]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,

    /// In place of --gpu: several architectures, as in sm_80,sm_90, whatever GPU is here
    #[arg(long, value_name = "ARCH", value_delimiter = ',')]
    arch: Vec<Arch>,

    /// Start from this bundle, and add the kernels that its shapes need under this release
    #[arg(long, value_name = "FILE")]
    upgrade: Option<PathBuf>,

    /// Show the shapes and kernels of a bundle
    #[arg(long, value_name = "FILE", conflicts_with_all = ["out", "arch", "upgrade", "call", "suite", "model", "Grid"])]
    list: Option<PathBuf>,

    /// Check that a bundle is sound, and serves its shapes and any given ones under this release
    #[arg(long, value_name = "FILE", conflicts_with_all = ["out", "upgrade", "list"])]
    verify: Option<PathBuf>,

    /// Pack or check only the kernels of the problems' own batches and lengths
    #[arg(long, conflicts_with = "list")]
    sizes_only: bool,

    /// A problem as the error about a missing kernel spells it; may be repeated
    #[arg(long, value_name = "TOML")]
    call: Vec<Problem>,

    #[command(flatten)]
    selection: Selection,
}

impl Arguments {
    /// Each with a name for people.
    fn problems(&self) -> Result<Vec<(String, Problem)>> {
        let workloads = self.selection.workloads()?.into_iter().flatten();
        let calls = self.call.iter().map(|problem| Ok((problem.to_string(), *problem)));
        workloads.map(|workload| Ok((workload.to_string(), workload.problem()?))).chain(calls).collect()
    }

    fn destinations(&self, options: &Options, user: &Database) -> Result<Vec<Destination>> {
        if self.arch.is_empty() {
            let gpu = options.find_gpu()?;
            let name = gpu.name(user)?.map(str::to_owned);
            return Ok(vec![Destination { target: gpu.target, gpu: name }]);
        }
        self.arch.iter().copied().for_each(warn_if_unmeasured);
        Ok(self.arch.iter().copied().map(Destination::typical).collect())
    }

    /// Those that --arch or --gpu name, if any.
    fn archs(&self, options: &Options) -> Vec<Arch> {
        self.arch.iter().copied().chain(options.gpu.as_ref().map(|gpu| gpu.arch)).collect()
    }

    fn add_every_record(&self, options: &Options, user: &Database, packer: &mut Packer) -> Result<()> {
        let mut all = Database::shipped()?.clone();
        user.records().for_each(|record| all.insert(record.clone()));
        let archs = self.archs(options);
        for &arch in &archs {
            ensure!(
                all.records().any(|record| record.measured_on.arch == arch),
                Invalid,
                "there are no records to pack for {arch}; tune first, or give --suite or a problem"
            );
        }
        let is_wanted = |record: &&Record| archs.is_empty() || archs.contains(&record.measured_on.arch);
        all.records().filter(is_wanted).for_each(|record| packer.add_record(record));
        Ok(())
    }
}

pub fn run(options: &Options, arguments: &Arguments) -> Result<()> {
    ensure!(options.gpu.is_none() || arguments.arch.is_empty(), Invalid, "give one of --gpu and --arch");
    if let Some(path) = &arguments.list {
        return inspect::list(options, path);
    }
    let problems = arguments.problems()?;
    let reach = if arguments.sizes_only { Reach::SizesOnly } else { Reach::Kinds };
    let destinations = |user: &Database| {
        if problems.is_empty() { Ok(Vec::new()) } else { arguments.destinations(options, user) }
    };
    if let Some(path) = &arguments.verify {
        let destinations = destinations(&Database::default())?;
        return inspect::verify(options, path, &arguments.archs(options), &problems, &destinations, reach);
    }

    let path =
        arguments.out.as_deref().or(arguments.upgrade.as_deref()).unwrap_or("out/kernels.bundle".as_ref());
    let (start, user) = (arguments.upgrade.as_deref().map(Bundle::read).transpose()?, options.database()?);
    let destinations = destinations(&user)?;
    // Better found before the work than after it.
    Bundle::read_replaceable(path)?;
    if let Some(start) = start.as_ref().filter(|_| problems.is_empty()) {
        inspect::check_archs(start, &arguments.archs(options))?;
    }
    let mut packer = Packer::new(start.unwrap_or_default(), &user, reach)?;
    if problems.is_empty() {
        packer.name_all_kinds();
    }
    for destination in &destinations {
        problems.iter().try_for_each(|(name, problem)| packer.add_problem(name, problem, destination))?;
    }
    if problems.is_empty() && arguments.upgrade.is_none() {
        arguments.add_every_record(options, &user, &mut packer)?;
    }
    let bundle = packer.write(path, |archs| {
        if options.fetch_nvrtc {
            nvrtc::fetch(archs.clone())?;
        }
        nvrtc::toolchain(Compiler::for_archs(archs))
    })?;

    if options.json {
        return output::print_json(&json!({
            "file": path.display().to_string(),
            "shape_count": bundle.shapes().len(),
            "kind_count": bundle.covered_kinds().len(),
            "record_count": bundle.database().records().len(),
            "kernel_count": bundle.listings().count(),
        }));
    }
    output::print(format_args!("{} holds {}. {}", path.display(), contents(&bundle), coverage(&bundle, path)))
}

/// A sentence on what it serves.
pub fn coverage(bundle: &Bundle, path: &Path) -> String {
    let kinds = output::count(bundle.covered_kinds().len(), "kind");
    match bundle.uncovered_shapes().len() {
        0 => format!("It covers {kinds} of call, at any batch and length."),
        shapes => format!(
            "It covers {kinds} of call, and has {} at no other batch or length; `sdpa-tune bundle --upgrade {}` covers those too.",
            output::count(shapes, "shape"),
            path.display()
        ),
    }
}

/// `2 shapes, 1 record and 3 kernels`
pub fn contents(bundle: &Bundle) -> String {
    format!(
        "{}, {} and {}",
        output::count(bundle.shapes().len(), "shape"),
        output::count(bundle.database().records().len(), "record"),
        output::count(bundle.listings().count(), "kernel")
    )
}
