//! The file formats: every version stays readable, damage is refused, and size costs little.

mod examples;

use std::{fs, hint::black_box, time::Duration};

use proptest::{prelude::*, sample::Index};
use sdpa_tune::{
    ErrorKind, Result,
    internals::{
        arch::{Arch, Target},
        bundle::{Bundle, PackedShape},
        db::{Database, Dispatcher, Record, Source},
        workload::{Outline, Workload, suite},
    },
};

const DATABASE: &str = include_str!("database-1.toml");
const SUITE: &str = include_str!("suite-1.toml");
/// Written with `sdpa-tune bundle`. Every later release must read it, so never write it anew.
const BUNDLE: &[u8] = include_bytes!("bundle-2.bundle");
/// The input and the outputs of a run of release 0.1.0 on an H100.
const RELEASED_SUITE: &str = include_str!("released/suite-1.toml");
const RELEASED_DATABASE: &str = include_str!("released/database-1.toml");
const RELEASED_BUNDLE: &[u8] = include_bytes!("released/bundle-1.bundle");

#[test]
fn a_version_1_database_is_read_whole() {
    let database = Database::parse(DATABASE, "fixture").unwrap();
    assert!(database.to_string().lines().skip(1).eq(DATABASE.lines().skip(1)), "{database}");
    for record in database.records() {
        record.checked().unwrap();
    }
}

#[test]
fn a_version_1_suite_keeps_its_meaning() {
    let shapes: Vec<_> =
        suite::parse(SUITE.as_bytes(), "fixture").unwrap().iter().map(Workload::to_string).collect();
    let own = [
        "fp16/e4m3 b2 h8/2 s1x4096 d192/128 softcap window:256+key-lengths",
        "bf16 b4 h8 s1024 d64 causal documents:4:min dropout backward deterministic",
        "bf16 b2 h8 s2048 d64 causal documents:4:min dropout backward deterministic",
    ];
    assert_eq!(shapes[suite::load("fp32").unwrap().len()..], own);
}

/// A record names only its pattern, so its time and its rate depend on these staying as they are.
#[test]
fn a_pattern_keeps_its_lengths() {
    let text = "[[problem]]\nheads = 1\nhead_dim = 8\nbatch = 5\ntokens = 310\nlen_q = 160\n\
                lengths = ['equal', 'spread', 'one-long']";
    let queries = |it: &Workload| it.sequences().iter().map(|[queries, _]| *queries).collect::<Vec<_>>();
    let made: Vec<_> = suite::parse(text.as_bytes(), "mine").unwrap().iter().map(queries).collect();
    assert_eq!(made, [[62; 5], [10, 80, 20, 160, 40], [12, 76, 21, 160, 41]]);
}

#[test]
fn the_released_suite_keeps_its_meaning() {
    let workloads = suite::parse(RELEASED_SUITE.as_bytes(), "fixture").unwrap();
    let shapes = [
        "bf16 b1 h21/3 s35 d160 dropout backward",
        "bf16 b5 h49/7 s40 d192 backward",
        "bf16 b5 h20/4 s2500 d128 causal",
        "bf16 b5 h20/4 s2500 d128 causal backward",
        "bf16 b38 h4/2 s92 d64 causal",
        "bf16 b12 h16 s1370 d80",
    ];
    assert_eq!(workloads.iter().map(Workload::to_string).collect::<Vec<_>>(), shapes);
}

#[test]
fn the_released_database_serves_its_suite_though_stale_and_a_rewrite_loses_nothing() {
    let database = Database::parse(RELEASED_DATABASE, "fixture").unwrap();
    assert!(database.records().len() == 6 && database.records().all(Record::is_stale));
    let dispatcher = dispatcher(&database);
    for workload in suite::parse(RELEASED_SUITE.as_bytes(), "fixture").unwrap() {
        let choice = dispatcher.lookup(&workload.problem().unwrap(), None).unwrap();
        let record = database.records().find(|record| record.workload == workload).unwrap();
        assert!(choice.origin.is_exact() && choice.config == record.checked().unwrap().1, "{workload}");
    }

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tuning.toml");
    fs::write(&path, RELEASED_DATABASE).unwrap();
    Database::update(&path, |_| ()).unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), RELEASED_DATABASE);
}

/// `tests/cli/stored.rs` serves their shapes.
#[test]
fn a_bundle_of_any_version_opens_whole() {
    for (bytes, counts) in [(RELEASED_BUNDLE, [8, 7, 15]), (BUNDLE, [2, 1, 2])] {
        let bundle = Bundle::from_bytes(bytes, "fixture").unwrap();
        bundle.check_cubins().unwrap();
        let usable_records = bundle.database().records().filter(|record| record.checked().is_ok());
        assert_eq!(
            [bundle.packed(Arch::SM_90).count(), usable_records.count(), bundle.listings().count()],
            counts
        );
        for shape in bundle.shapes() {
            let programs = shape.programs().unwrap();
            let mut launches = programs.iter().flat_map(|program| program.launches());
            assert!(bytes == BUNDLE || !launches.any(|launch| bundle.has(launch)), "{}", shape.name);
        }
    }
}

#[test]
fn a_later_version_says_to_upgrade() {
    let later = |text: &str| text.replace("format = 1", "format = 2\nnovelty = true");
    let bundle = with_tar(BUNDLE, |tar| replace(tar, b"format = 2", b"format = 3"));
    for (refusal, known) in [
        (Database::parse(later(DATABASE), "theirs").unwrap_err(), 1),
        (suite::parse(later(SUITE).as_bytes(), "theirs").unwrap_err(), 1),
        (Bundle::from_bytes(bundle, "theirs").unwrap_err(), 2),
    ] {
        let ending = format!("has format {}, and this release reads {known}; upgrade sdpa-tune", known + 1);
        let refusal = refusal.to_string();
        assert!(refusal.starts_with("theirs") && refusal.ends_with(&ending), "{refusal}");
    }
}

fn replace(bytes: &mut [u8], old: &[u8], new: &[u8]) {
    let at = bytes.windows(old.len()).position(|window| window == old).unwrap();
    bytes[at..][..new.len()].copy_from_slice(new);
}

/// The bundle, changed beneath its compression and seal, so that they do not catch it.
fn with_tar(bundle: &[u8], change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut tar = zstd::decode_all(bundle).unwrap();
    change(&mut tar);
    zstd::encode_all(&tar[..], 1).unwrap()
}

#[derive(Clone, Debug)]
enum Damage {
    Truncate(Index),
    Flip(Index, u8),
    Remove(Index, usize),
    Insert(Index, Vec<u8>),
    /// In place of a number, so that the file still parses.
    Number(Index, &'static str),
}

impl Damage {
    fn apply(&self, bytes: &mut Vec<u8>) {
        let length = bytes.len();
        match self {
            _ if length == 0 => {}
            Self::Truncate(at) => bytes.truncate(at.index(length)),
            Self::Flip(at, bit) => bytes[at.index(length)] ^= 1 << bit,
            Self::Remove(at, count) => {
                drop(bytes.drain(at.index(length)..length.min(at.index(length) + count)))
            }
            Self::Insert(at, new) => drop(bytes.splice(at.index(length)..at.index(length), new.clone())),
            Self::Number(at, new) => {
                let is_start = |&at: &usize| b" [:".contains(&bytes[at - 1]) && bytes[at].is_ascii_digit();
                let Some(start) = (at.index(length).max(1)..length).find(is_start) else { return };
                let digits = bytes[start..].iter().take_while(|byte| b"0123456789.".contains(byte)).count();
                bytes.splice(start..start + digits, new.bytes());
            }
        }
    }
}

fn damages() -> impl Strategy<Value = Vec<Damage>> {
    const NUMBERS: &[&str] = &[
        "0",
        "1",
        "-1",
        "7",
        "65536",
        "536870912",
        "4294967295",
        "9223372036854775807",
        "1e308",
        "nan",
        "inf",
    ];
    let at = any::<Index>;
    let damage = prop_oneof![
        1 => at().prop_map(Damage::Truncate),
        2 => (at(), 0..8_u8).prop_map(|(at, bit)| Damage::Flip(at, bit)),
        1 => (at(), 1..200_usize).prop_map(|(at, count)| Damage::Remove(at, count)),
        1 => (at(), prop::collection::vec(any::<u8>(), 1..8)).prop_map(|(at, new)| Damage::Insert(at, new)),
        5 => (at(), prop::sample::select(NUMBERS)).prop_map(|(at, new)| Damage::Number(at, new)),
    ];
    prop::collection::vec(damage, 1..4)
}

fn damaged(whole: impl Into<Vec<u8>>, damages: &[Damage]) -> Vec<u8> {
    let mut bytes = whole.into();
    damages.iter().for_each(|damage| damage.apply(&mut bytes));
    bytes
}

/// What was read, after checking that any refusal names the file.
fn unless_refused<T>(read: Result<T>) -> Option<T> {
    let check = |cause: &sdpa_tune::Error| {
        assert!(cause.kind() == ErrorKind::File && cause.to_string().starts_with("theirs"), "{cause:?}")
    };
    read.inspect_err(check).ok()
}

fn dispatcher(database: &Database) -> Dispatcher {
    Dispatcher::new(Target::typical(Arch::SM_90), None, [(Source::User, database)])
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_database_is_refused_or_serves_and_is_rewritten_whole(damages in damages()) {
        let Some(database) = unless_refused(Database::parse(damaged(DATABASE, &damages), "theirs")) else { return Ok(()) };
        let text = database.to_string();
        prop_assert_eq!(Database::parse(&text, "ours").unwrap().to_string(), text);
        let dispatcher = dispatcher(&database);
        for record in Database::parse(DATABASE, "fixture").unwrap().records() {
            dispatcher.lookup(&record.workload.forward().unwrap().problem().unwrap(), None).unwrap();
        }
    }

    #[test]
    fn a_damaged_suite_is_refused_or_has_only_valid_problems(damages in damages()) {
        for workload in unless_refused(suite::parse(&damaged(SUITE, &damages), "theirs")).unwrap_or_default() {
            workload.problem().unwrap();
        }
    }

    #[test]
    fn a_damaged_bundle_is_refused_or_gives_only_the_cubins_that_were_packed(damages in damages(), beneath: bool, is_released in prop::bool::weighted(0.2)) {
        let packed = if is_released { RELEASED_BUNDLE } else { BUNDLE };
        // Beneath, the damage goes to the manifest and the records, which is where the parsing is.
        let in_texts = |tar: &mut Vec<u8>| {
            let end = tar.windows(8).position(|window| window == b"kernels/").unwrap();
            let mut texts = damaged(&tar[..end], &damages);
            texts.resize(end, 0);
            tar[..end].copy_from_slice(&texts);
        };
        let bytes = if beneath { with_tar(packed, in_texts) } else { damaged(packed, &damages) };
        let Some(bundle) = unless_refused(Bundle::from_bytes(bytes, "theirs")) else { return Ok(()) };
        bundle.check_cubins().unwrap();
        let whole = Bundle::from_bytes(packed, "fixture").unwrap();
        prop_assert!(bundle.listings().all(|it| whole.listings().any(|packed| packed.checksum == it.checksum)));
        prop_assert!(beneath || bundle.listings().eq(whole.listings()) && bundle.shapes() == whole.shapes());
        let dispatcher = dispatcher(bundle.database()).with_packed(bundle.packed(Arch::SM_90));
        for (problem, _) in whole.packed(Arch::SM_90) {
            dispatcher.lookup(&problem, None).unwrap();
        }
    }
}

/// The time that this thread has run, which other work on the machine does not add to.
fn thread_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap()
}

#[test]
fn loading_100_000_records_is_linear_and_warm_lookup_does_not_notice_them() {
    let fixture = Database::parse(DATABASE, "fixture").unwrap();
    let record = fixture.records().find(|record| record.config.family == "hopper").unwrap();
    let problem = record.workload.problem().unwrap();
    let [(few, _), (many, lookup)] = [10_000, 100_000].map(|count| {
        let longer = |more: u32| Record {
            workload: Outline { len_k: 2000 + more, ..*record.workload }.into(),
            ..record.clone()
        };
        let text = (0..count).map(longer).collect::<Database>().to_string();
        let start = thread_time();
        let database = Database::parse(text, "large").unwrap();
        let dispatcher = dispatcher(&database);
        let load = thread_time() - start;
        assert_eq!(database.records().len(), count as usize);
        assert!(dispatcher.lookup(&problem, None).unwrap().origin.is_exact());

        let start = thread_time();
        (0..100_000).for_each(|_| drop(black_box(dispatcher.lookup(black_box(&problem), None))));
        let lookup = (thread_time() - start) / 100_000;
        println!("{count} records load in {load:.2?}; a warm lookup takes {lookup:?}");
        (load, lookup)
    });
    // Ten times, and then some for the processor's caches. Quadratic growth would be a hundred.
    assert!(many < 25 * few, "{few:?} and {many:?}");
    assert!(lookup < Duration::from_micros(1), "{lookup:?}");
}

#[test]
fn a_bundle_of_500_shapes_and_kernels_opens_in_a_part_of_a_first_call() {
    let mut bundle = Bundle::from_bytes(BUNDLE, "fixture").unwrap();
    let shape = bundle.shapes().iter().find(|shape| shape.config.starts_with("hopper")).unwrap().clone();
    let (config, launch) =
        (shape.config().unwrap(), shape.programs().unwrap()[0].launches().next().unwrap().clone());
    let record = bundle.database().records().next().unwrap().clone();
    let numbered = |number: u32| {
        let mut launch = launch.clone();
        launch.kernel.constants.push(("NUMBER", number.into()));
        launch
    };
    // Noise of the size that a cubin has when it is compressed.
    let mut cubin = [0; 8 << 10];
    for number in 0..500 {
        let workload = Outline { len_k: 3000 + number, ..*record.workload };
        bundle.shapes_mut().insert(PackedShape::new(
            workload,
            Arch::SM_90,
            &workload.problem().unwrap(),
            &config,
        ));
        bundle.database_mut().insert(Record { workload: workload.into(), ..record.clone() });
        fastrand::fill(&mut cubin);
        bundle.add(&numbered(number), &cubin, "13.0").unwrap();
    }
    let bytes = bundle.to_bytes().unwrap();

    let first_cubin = |bytes| {
        let start = thread_time();
        let bundle = Bundle::from_bytes(bytes, "large").unwrap();
        let dispatcher = dispatcher(bundle.database()).with_packed(bundle.packed(Arch::SM_90));
        dispatcher.lookup(&shape.problem().unwrap(), None).unwrap();
        assert_eq!(bundle.cubin(&numbered(499)).unwrap().unwrap()[..], cubin);
        thread_time() - start
    };
    let ready = vec![bytes; 5].into_iter().map(first_cubin).min().unwrap();
    println!("the first cubin was ready after {ready:.1?}");
    assert!(ready < Duration::from_millis(100));
}
