//! The file formats: those of version 1 stay readable, damage is refused, and size costs little.

use std::{hint::black_box, time::Duration};

use proptest::{prelude::*, sample::Index};
use sdpa_tune::{
    ErrorKind, Result,
    internals::{
        arch::{Arch, Target},
        bundle::{Bundle, Shape},
        db::{Database, Dispatcher, Record, Source},
        workload::{Workload, suite},
    },
};

const DATABASE: &str = include_str!("database-1.toml");
const SUITE: &str = include_str!("suite-1.toml");
const BUNDLE: &[u8] = include_bytes!("bundle-1.bundle");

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

#[test]
fn a_version_1_bundle_opens_and_its_shapes_can_be_rebuilt() {
    let bundle = Bundle::from_bytes(BUNDLE, "fixture").unwrap();
    bundle.check_cubins().unwrap();
    assert_eq!(bundle.database().records().len(), 1);
    assert_eq!(bundle.shapes().len(), 3);
    assert!(bundle.listings().count() >= 3);
    for shape in bundle.shapes() {
        shape.programs().unwrap();
    }
}

#[test]
fn a_later_version_says_to_upgrade() {
    let later = |text: &str| text.replace("format = 1", "format = 2\nnovelty = true");
    let refusals = [
        Database::parse(later(DATABASE), "theirs").unwrap_err(),
        suite::parse(later(SUITE).as_bytes(), "theirs").unwrap_err(),
        Bundle::from_bytes(with_tar(|tar| replace(tar, b"format = 1", b"format = 2")), "theirs").unwrap_err(),
    ];
    for refusal in refusals.map(|refusal| refusal.to_string()) {
        assert!(
            refusal.starts_with("theirs")
                && refusal.ends_with("has format 2, and this release reads 1; upgrade sdpa-tune"),
            "{refusal}"
        );
    }
}

fn replace(bytes: &mut [u8], old: &[u8], new: &[u8]) {
    let at = bytes.windows(old.len()).position(|window| window == old).unwrap();
    bytes[at..][..new.len()].copy_from_slice(new);
}

/// The bundle, changed beneath its compression and seal, so that they do not catch it.
fn with_tar(change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut tar = zstd::decode_all(BUNDLE).unwrap();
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
            dispatcher.lookup(&record.workload.forward().problem().unwrap(), None).unwrap();
        }
    }

    #[test]
    fn a_damaged_suite_is_refused_or_has_only_valid_problems(damages in damages()) {
        for workload in unless_refused(suite::parse(&damaged(SUITE, &damages), "theirs")).unwrap_or_default() {
            workload.problem().unwrap();
        }
    }

    #[test]
    fn a_damaged_bundle_is_refused_or_gives_only_the_cubins_that_were_packed(damages in damages(), beneath: bool) {
        // Beneath, the damage goes to the manifest and the records, which is where the parsing is.
        let in_texts = |tar: &mut Vec<u8>| {
            let end = tar.windows(8).position(|window| window == b"kernels/").unwrap();
            let mut texts = damaged(&tar[..end], &damages);
            texts.resize(end, 0);
            tar[..end].copy_from_slice(&texts);
        };
        let bytes = if beneath { with_tar(in_texts) } else { damaged(BUNDLE, &damages) };
        let Some(bundle) = unless_refused(Bundle::from_bytes(bytes, "theirs")) else { return Ok(()) };
        bundle.check_cubins().unwrap();
        let whole = Bundle::from_bytes(BUNDLE, "fixture").unwrap();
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
            workload: Workload { len_k: 2000 + more, ..record.workload },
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
    let shape = bundle.shapes().iter().find(|shape| shape.arch == Arch::SM_90).unwrap().clone();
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
        let workload = Workload { len_k: 3000 + number, ..record.workload };
        bundle.shapes_mut().insert(Shape::new(workload, Arch::SM_90, &workload.problem().unwrap(), &config));
        bundle.database_mut().insert(Record { workload, ..record.clone() });
        fastrand::fill(&mut cubin);
        bundle.add(&numbered(number), &cubin, "13.0");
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
