//! Real files with arbitrary damage, given to the policy and import readers.

use std::cell::Cell;
use std::fs;

use fastrand::Rng;
use fuseboard_core::policy::PolicySet;

use crate::for_each_seed;
use crate::values::{pick, wild_float, wild_integer, wild_text};
use fuseboard::import::{Environment, Syntax, convert};

const FILES_PER_SEED: usize = 150;
const EVERY_KEY: &str = "\
policies:
  db:
    mode: enforce
    timeout: 2s
    deadline: 5s
    idempotent: [POST]
    failures:
      record: ['*']
      ignore: [http.4*]
    breaker:
      window_calls: 100
      minimum_calls: 20
      failure_rate: 50
      slow_call: 1s
      slow_call_rate: 100
      open_for: 5s
      open_multiplier: 2
      max_open_for: 5m
      probes: 3
      probe_timeout: 30s
      ramp: 1s
      quorum: 50
    retry:
      max_attempts: 3
      wait: 100ms
      multiplier: 2
      max_wait: 10s
      jitter: 50
      budget:
        percent: 20
        min_per_second: 10
    rate_limit:
      limit: 600
      per: 1m
      scope: fleet
    bulkhead:
      max_concurrent: 25
      max_queue: 100
    callers:
      batch: { timeout: 30s, breaker: { window: 10s } }
  db/shard: { retry: off, hedge: { after: 50ms } }
alerts:
  errors: { resource: db, errors: { more_than: 100, within: 1m }, notify: [ops] }
";

#[test]
fn the_policy_reader_takes_or_refuses_any_file() {
    let taken = Cell::new(0);
    for_each_seed(8, 64, async |seed| {
        let mut random = Rng::with_seed(seed);
        for _ in 0..FILES_PER_SEED {
            match PolicySet::parse(&damage(EVERY_KEY, &mut random), "the.yaml") {
                Ok(set) => {
                    set.resolve_for("db/shard", "batch", &set);
                    taken.set(taken.get() + 1);
                }
                Err(error) => assert!(error.to_string().contains("the.yaml"), "{error}"),
            }
        }
    });
    assert!(taken.get() > 0, "no file got past the checks");
}

#[test]
fn the_import_reader_takes_or_refuses_any_file() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../server/tests/files/import/examples");
    let mut paths = Vec::from_iter(fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()));
    paths.sort();
    let taken = Cell::new(0);
    for_each_seed(8, 64, async |seed| {
        let mut random = Rng::with_seed(seed);
        for path in paths.iter().cycle().take(FILES_PER_SEED) {
            let is_yaml = path.extension().is_some_and(|ending| ending == "yml");
            let syntax = if is_yaml { Syntax::Yaml } else { Syntax::Properties };
            let text = damage(&fs::read_to_string(path).unwrap(), &mut random);
            let result = convert(&text, "file", syntax, &Environment::default());
            taken.set(taken.get() + usize::from(result.is_ok()));
        }
    });
    assert!(taken.get() > 0, "no file got past the checks");
}

fn damage(text: &str, random: &mut Rng) -> String {
    let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
    for _ in 0..random.usize(1..4) {
        let (at, other) = (random.usize(..lines.len()), random.usize(..lines.len()));
        let line = lines[at].clone();
        let (before, after) = line.split_at(line.floor_char_boundary(random.usize(..=line.len())));
        lines[at] = match (random.u8(..10), line.find([':', '='])) {
            (0, _) => lines[other].clone(),
            (1, _) => before.to_owned(),
            (2, _) => format!("{before}{}{after}", value(random)),
            (3, _) | (_, None) => value(random),
            (_, Some(end)) => format!("{} {}", &line[..=end], value(random)),
        };
    }
    lines.join(pick(random, &["\n", "\n", "\r\n"]))
}

fn value(random: &mut Rng) -> String {
    const SYNTAX: [&str; 18] = [
        "off",
        "~",
        "{}",
        "[]",
        "---",
        "#---",
        "&a [*a]",
        "*a",
        "<<: *a",
        "!!binary x",
        "? ",
        "|",
        "\"",
        "\\",
        "\\u12",
        "${a:${a}}",
        "@a@",
        "\u{feff}",
    ];
    let unit = pick(random, &["", "", "", "ns", "ms", "s", "h", "d", "y", "%"]);
    match random.u8(..20) {
        0..6 => format!("{}{unit}", wild_integer(random)),
        6..9 => format!("{:?}{unit}", wild_float(random)),
        9 => format!("PT{}{}", wild_integer(random), pick(random, &["S", "H", ".999999999999S"])),
        10..13 => wild_text(random),
        13 => pick(random, &["[", "{a: ", "- ", "${", "${a:", "a."]).repeat(random.usize(..3_000)),
        // Each level repeats the one before it eight times.
        14 => {
            (0..12).fold("[&a0 x".to_owned(), |text, level| {
                format!("{text}, &a{} [{}]", level + 1, format!("*a{level},").repeat(8))
            }) + "]"
        }
        _ => pick(random, &SYNTAX).to_owned(),
    }
}
