use std::{collections::HashSet, process::Command};

use super::*;
use crate::{
    arch::Target,
    db::{Dispatcher, Source},
    kernels,
    problem::{DType, Operand},
    render::render,
    workload::Outline,
};

fn launch(arch: &str, block_q: u32) -> Launch {
    let problem = Problem::builder(DType::Bf16, [1, 1, 512, 16]).build().unwrap();
    let config = Config::from_names("portable", [("block_q", block_q)]).unwrap();
    let program = kernels::program(&problem, &config, &Target::typical(arch.parse().unwrap())).unwrap();
    program.launches().last().unwrap().clone()
}

fn bundle(order: [usize; 3]) -> Bundle {
    let mut bundle = Bundle::default();
    for (arch, block_q) in order.map(|index| [("sm_90", 64), ("sm_90", 128), ("sm_80", 64)][index]) {
        bundle.add(&launch(arch, block_q), format!("{arch} {block_q}").as_bytes(), "13.0").unwrap();
    }
    bundle
}

fn sample() -> Vec<u8> {
    bundle([0, 1, 2]).to_bytes().unwrap()
}

fn refusal(bytes: &[u8]) -> String {
    Bundle::from_bytes(bytes.to_vec(), "mine").and_then(|it| it.check_cubins()).unwrap_err().to_string()
}

/// With the kernels of these configs, and their names for cubins.
fn packed_for(shapes: &[(Problem, &str)]) -> Bundle {
    let mut bundle = Bundle::default();
    for (problem, config) in shapes {
        let shape = PackedShape::new("a shape", Arch::SM_90, problem, &config.parse().unwrap());
        for program in shape.programs().unwrap() {
            program
                .launches()
                .for_each(|launch| bundle.add(launch, launch.kernel.name.as_bytes(), "13.0").unwrap());
        }
        bundle.shapes_mut().insert(shape);
    }
    Bundle::from_bytes(bundle.to_bytes().unwrap(), "mine").unwrap()
}

fn dispatcher(bundle: &Bundle, sm_count: u32) -> Dispatcher {
    let shipped = [(Source::Shipped, Database::shipped().unwrap())];
    Dispatcher::new(Target { arch: Arch::SM_90, sm_count }, None, shipped)
        .with_packed(bundle.packed(Arch::SM_90))
}

#[test]
fn the_same_contents_give_the_same_bytes_and_read_back() {
    assert_eq!(sample(), bundle([2, 1, 0]).to_bytes().unwrap());
    let read = Bundle::from_bytes(sample(), "mine").unwrap();
    assert_eq!(read.cubin(&launch("sm_80", 64)).unwrap().as_deref(), Some(&b"sm_80 64"[..]));
    assert_eq!(read.cubin(&launch("sm_80", 128)).unwrap(), None);
    assert_eq!(read.to_bytes().unwrap(), sample());
}

#[test]
fn tar_reads_a_bundle_and_what_tar_writes_is_read() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("ours.tar"), zstd::decode_all(&sample()[..]).unwrap()).unwrap();
    let script = "tar -xf ours.tar && tar --format=ustar -cf - kernels/* records.toml manifest.toml";
    let theirs = Command::new("sh").args(["-c", script]).current_dir(&folder).output().unwrap();
    assert!(theirs.status.success() && theirs.stderr.is_empty(), "{theirs:?}");
    let read = Bundle::from_bytes(zstd::encode_all(&theirs.stdout[..], 1).unwrap(), "theirs").unwrap();
    assert_eq!(read.to_bytes().unwrap(), sample());
}

#[test]
fn a_cubin_serves_any_values_but_never_a_mended_kernel() {
    let (mut bundle, mut launch) = (Bundle::default(), launch("sm_90", 64));
    let listing =
        self::bundle([0, 1, 2]).listings().find(|it| it.stands_for(&launch.kernel)).unwrap().clone();
    let unmended = KernelId::of_source(&(render(&launch).unwrap() + "int fault;"), Arch::SM_90);
    bundle.list(Listing { id: Some(unmended), ..listing });
    assert!(!bundle.has(&launch) && bundle.has_outdated(&launch));
    assert_eq!(bundle.cubin(&launch).unwrap(), None);

    bundle.add(&launch, b"mended", "13.0").unwrap();
    launch.blocks += 1;
    assert_eq!(bundle.cubin(&launch).unwrap().as_deref(), Some(&b"mended"[..]));
    assert!(!bundle.has_outdated(&launch) && bundle.listings().count() == 2);
}

#[test]
fn damage_is_found_on_opening_or_changes_nothing() {
    let whole = sample();
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 1 << (at % 8);
        for damaged in [flipped, whole[..at].to_vec()] {
            match Bundle::from_bytes(damaged, "mine") {
                Ok(read) => assert_eq!(read.to_bytes().unwrap(), whole, "byte {at}"),
                Err(refusal) => assert!(refusal.to_string().starts_with("mine"), "{refusal}"),
            }
        }
    }
}

#[test]
fn altered_entries_are_named_whether_or_not_they_are_unpacked_at_once() {
    let cubin = cubin_path(&checksum(b"sm_80 64"));
    for (path, contents, words) in
        [(&cubin[..], "other", "does not match"), (MANIFEST, "format = 3", "has format 3")]
    {
        let mut entries = archive::unpack(&sample()).unwrap();
        entries.insert(path.to_owned(), contents.into());
        let entries: Vec<_> = entries.iter().map(|(path, bytes)| (&path[..], &bytes[..])).collect();
        let (cubins, texts) = entries.split_at(3);
        let mut framed = archive::Writer::new(texts).unwrap();
        cubins.chunks(1).for_each(|cubin| framed.add_frame(cubin).unwrap());
        let framed = framed.finish().unwrap();
        for bytes in [&framed[..], &framed[..framed.len() - 40]] {
            let message = refusal(bytes);
            assert!(message.contains(path) && message.contains(words), "{message}");
        }
    }
}

#[test]
fn a_header_past_the_limits_is_refused_unread() {
    for (path, size, words) in [
        ("../out", 0, "inside the archive"),
        ("/out", 0, "inside the archive"),
        ("huge", MAX_ENTRY_BYTES + 1, "is over 256 MiB"),
    ] {
        let mut header = tar::Header::new_ustar();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_size(size);
        header.set_cksum();
        let message = refusal(&zstd::encode_all(&header.as_bytes()[..], 1).unwrap());
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_packed_shape_is_served_at_any_sm_count_with_no_miss() {
    let step = Outline { len_q: 1, ..Outline::new(DType::Bf16, [24, 16, 4096, 128]) }.problem().unwrap();
    let config = "decode block_k=16 stages=4 tiles_per_sm=4 teams=1";
    let (bundle, mut launch_counts) = (packed_for(&[(step, config)]), HashSet::new());
    for sm_count in [16, 78, 114, 132, 144, 200] {
        let choice = dispatcher(&bundle, sm_count).lookup(&step, None).unwrap();
        assert_eq!((&choice.config, choice.origin.source()), (&config.parse().unwrap(), Source::Bundle));
        assert!(choice.program.launches().all(|launch| bundle.has(launch)), "{sm_count} SMs");
        launch_counts.insert(choice.program.launches().count());
    }
    assert_eq!(launch_counts.len(), 2, "some of these GPUs split the keys, and some do not");
}

#[test]
fn a_config_packed_for_awkward_strides_is_no_choice_for_clean_ones() {
    let clean = Problem::builder(DType::Bf16, [4, 16, 4096, 128]);
    let awkward = clean.clone().alignment(Operand::K, 2).build().unwrap();
    let config = kernels::default_config(&awkward, &Target::typical(Arch::SM_90)).unwrap();
    let dispatcher = dispatcher(&packed_for(&[(awkward, &config.to_string())]), 132);
    assert_eq!(dispatcher.lookup(&awkward, None).unwrap().origin.source(), Source::Bundle);
    assert_eq!(dispatcher.lookup(&clean.build().unwrap(), None).unwrap().config.family().name(), "hopper");
}

#[test]
fn a_miss_falls_back_to_a_packed_config_and_remembers_it() {
    let square = |length, head_dim| Problem::builder(DType::Bf16, [4, 16, length, head_dim]).build().unwrap();
    let bundle = packed_for(&[(square(512, 128), "hopper block_q=64 block_k=32")]);
    let (dispatcher, is_at_hand) = (dispatcher(&bundle, 132), |launch: &Launch| bundle.has(launch));
    let longer = square(30_000, 128);
    let wanted = dispatcher.lookup(&longer, None).unwrap();
    assert!(!wanted.program.launches().all(is_at_hand));
    let lesser = dispatcher.fall_back(&longer, None, &wanted, is_at_hand).unwrap();
    assert!(lesser.origin.is_fallback() && dispatcher.lookup(&longer, None).unwrap().config == lesser.config);
    assert!(dispatcher.fall_back(&longer, kernels::family("portable").ok(), &wanted, is_at_hand).is_none());
    assert!(dispatcher.fall_back(&square(512, 64), None, &wanted, is_at_hand).is_none());
}

#[test]
fn a_shape_outlives_a_retired_knob() {
    let problem = Problem::builder(DType::Bf16, [4, 16, 512, 128]).build().unwrap();
    let config = "hopper block_q=64 chain".parse().unwrap();
    let mut shape = PackedShape::new("a shape", Arch::SM_90, &problem, &config);
    shape.config += " bygone=3 forgotten";
    assert_eq!(shape.config().unwrap(), config);
}

#[test]
fn a_driver_that_is_too_old_is_told_both_versions() {
    let (bundle, [old, new]) = (bundle([0, 1, 2]), [12, 13].map(|major| Version::new(major, 4)));
    let message = bundle.check_driver(Arch::SM_90, old).unwrap_err().to_string();
    assert!(message.contains("NVRTC 13.0") && message.contains("CUDA 12.4"), "{message}");
    bundle.check_driver(Arch::SM_90, new).unwrap();
    bundle.check_driver("sm_89".parse().unwrap(), old).unwrap();
}
