use fuseboard_core::policy::PolicyFile;
use prost::Message;
use v1::policy::Breaker;

use super::*;

const FILE: &str = "
policies:
  a:
    mode: shadow
    timeout: 1s 500ms
    deadline: off
    idempotent: []
    failures: { ignore: [http.4*] }
    breaker: { window: 10s, slow_call: 1s, failure_rate: 12.5, quorum: 0, ramp: 0s, scope: agent }
    retry: { on: [], budget: off }
    hedge: { after: 50ms }
    rate_limit: { limit: 6, per: 1m, scope: fleet, strict: false }
    bulkhead: {}
    callers: { batch: { timeout: off, retry: off, breaker: { slow_call: off } } }
  b: {}
alerts:
  c: { resource: a, errors: { more_than: 0, within: 1m, classes: [x] }, notify: [ops] }
  d: { resource: '*', state: open, notify: [ops] }
  e: { resource: a, refused: { percent: 12.5, within: 1m, minimum_refused: 3 }, notify: [ops] }
";

#[test]
fn absent_off_empty_and_zero_all_survive_the_wire() {
    let mut file = PolicyFile::parse(FILE, "f").unwrap();
    let explicit = Policy::from(&file.to_set().unwrap().resolve("a"));
    file.policies.insert("explicit".to_owned(), explicit);
    for policy in file.policies.values() {
        let wire = v1::Policy::decode(&*v1::Policy::from(policy).encode_to_vec()).unwrap();
        assert_eq!(&Policy::try_from(wire).unwrap(), policy);
    }
    for rule in file.alerts.values() {
        assert_eq!(&AlertRule::try_from(v1::AlertRule::from(rule)).unwrap(), rule);
    }
}

#[test]
fn an_impossible_value_names_its_field() {
    let seconds = |seconds| Some(prost_types::Duration { seconds, nanos: 0 });
    let none = Breaker::default();
    for (breaker, field) in [
        (Breaker { window_calls: Some(0), ..none }, ".window_calls"),
        (Breaker { window: seconds(0), ..none }, ".window"),
        (Breaker { failure_rate: Some(150.0), ..none }, ".failure_rate"),
        (Breaker { failure_rate: Some(0.5), ..none }, ".failure_rate"),
        (Breaker { failure_rate: Some(f64::NAN), ..none }, ".failure_rate"),
        (Breaker { ramp: seconds(-1), ..none }, ".ramp"),
        (Breaker { open_for: seconds(i64::MAX), ..none }, ".open_for"),
        (Breaker { scope: 9, ..none }, ".scope"),
        (Breaker { slow_call: seconds(1), slow_call_off: true, ..none }, ".slow_call"),
        (Breaker { off: true, probes: Some(1), ..none }, ""),
    ] {
        let caller = v1::Policy { breaker: Some(breaker), ..Default::default() };
        let wire =
            v1::Policy { callers: [("web".to_owned(), caller)].into(), ..Default::default() };
        let error = Policy::try_from(wire).unwrap_err().to_string();
        assert!(error.starts_with(&format!("callers.web.breaker{field}: ")), "{error}");
    }
}
