//! Large files, under a cap on memory that is to their size as 4 GiB is to the largest legal database.

use super::*;

const BYTES: usize = 16 << 20;

fn capped(sandbox: &Sandbox, line: &str) -> Finished {
    let script = format!("ulimit -c 0; ulimit -d {}; exec sdpa-tune {line}", 16 * BYTES / 1024);
    finish(&mut sandbox.shell(&script))
}

/// As many numbered parts as take [`BYTES`], less a little.
fn many(part: impl Fn(usize) -> String) -> String {
    (0..(BYTES - 1000) / part(1_000_000).len()).map(part).collect()
}

#[test]
fn a_database_is_read_and_written_in_a_few_times_its_size() {
    let sandbox = Sandbox::with_record();
    let usual = Database::read(&sandbox.path("mine.toml")).unwrap().records().next().unwrap().to_string();
    let least = "{problem={batch=2,heads=1,len_q=1,head_dim=8},config={family='portable'},time_us=1,\
        measured_on={gpu='',arch='90',sm_count=1,nvrtc='',templates=''}},";
    // By their batch size.
    let numbered = |record: &str| many(|number| record.replacen('2', &(number + 1).to_string(), 1));
    let write = |records| fs::write(sandbox.path("large"), format!("format = 1\n{records}")).unwrap();
    for records in [format!("record=[{}]", numbered(least)), numbered(&format!("# Ours.\n{usual}"))] {
        write(records);
        capped(&sandbox, &format!("explain {PROBLEM} --db large")).succeeded();
        capped(&sandbox, "merge large --db large").succeeded();
    }
    capped(&sandbox, "report --db large").succeeded();
}

#[test]
fn a_large_suite_is_read_or_refused() {
    let sandbox = Sandbox::new();
    let fill = |suite: String| {
        fs::write(sandbox.path("large"), suite).unwrap();
        capped(&sandbox, "bundle --verify absent --gpu sm_90 --suite large")
    };
    let problem = "[[problem]]\nbatch = 1\nheads = 1\nlen_q = 1\nhead_dim = 8\n";
    fill(format!("{problem}{}", many(|_| "#\n".to_owned()))).refused("cannot read absent");
    fill(many(|_| problem.to_owned())).refused("over 100000 problems");
    fill(format!("{problem}len_k = [{}]", many(|_| "1,".to_owned())))
        .refused("line 1: what starts here is over");
}

#[test]
fn a_large_manifest_is_read_in_a_few_times_its_size() {
    let sandbox = Sandbox::new();
    let mut bundle = Bundle::from_bytes(RELEASED_BUNDLE, "fixture").unwrap();
    let shape = bundle.shapes().first().unwrap().clone();
    let count = BYTES / 64;
    let numbered = |number: usize| PackedShape {
        name: number.to_string(),
        call: String::new(),
        config: String::new(),
        ..shape
    };
    bundle.shapes_mut().extend((0..count).map(numbered));
    bundle.write(&sandbox.path("large")).unwrap();
    capped(&sandbox, "bundle --verify large --gpu sm_89").refused("nothing for sm_89");
}
