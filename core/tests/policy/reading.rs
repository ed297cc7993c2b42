use std::time::Duration;

use fuseboard_core::policy::{MAX_FILE_BYTES, PolicySet};

use crate::{refusal, set};

#[test]
fn an_error_gives_file_line_key_and_the_nearest_spelling() {
    let error = refusal("policies:\n  db:\n    breaker:\n      probes: 1\n      failureRate: 5\n");
    assert!(
        error.starts_with(
            "f:5: policies.db.breaker.failureRate: unknown key; did you mean `failure_rate`?"
        ),
        "{error}"
    );
    assert_eq!(
        refusal("policies:\r\n  db:\r\n    timeout: 1s\r\n    timeout: 2s\r\n"),
        "f:4: policies.db.timeout: duplicate key; the first is on line 3"
    );
}

#[test]
fn an_impossible_value_is_refused_with_its_cause() {
    for (policy, cause) in [
        ("breaker: {window_calls: 0}", "window_calls: must be from 1 to 100000, not 0"),
        ("breaker: {window: 0s}", "window: must be from 10ms to 1h, not 0s"),
        ("breaker: {window: 1s, window_calls: 5}", "one setting"),
        (
            "breaker: {failure_rate: 150}",
            "failure_rate: must be a percentage from 1 to 100, not 150",
        ),
        ("breaker: {failure_rate: 0.5}", "looks like a fraction"),
        ("breaker: {failure_rate: NaN}", "not NaN"),
        ("breaker: {failure_rate: .nan}", "failure_rate: expected a percentage"),
        ("breaker: {open_multiplier: 2%}", "expected a number"),
        ("breaker: {probes: -1}", "expected a whole number from 1 to 1000, found `-1`"),
        ("breaker: {probes: 2.5}", "expected a whole number"),
        ("breaker: {window_calls: 1.000}", "expected a whole number"),
        ("breaker: {scope: flete}", "did you mean `fleet`?"),
        ("retry: {attempts: 2}", "did you mean `max_attempts`?"),
        ("remarks: none", "unknown key; valid here: mode, "),
        ("timeout: 500", "`500` needs a unit"),
        ("timeout: 1M", "minutes or months"),
        ("timeout: -1s", "expected a duration"),
        ("timeout: 99999999999999999999999h", "expected a duration"),
        ("retry: ", "or `{}` for none, found no value; `off` switches it off"),
        ("retry: on", "or `{}` for none, found `on`"),
        ("retry: {on: timeout}", "expected a list"),
        ("retry: {on: [http.*.x]}", "`*` can only end"),
        ("retry: {on: [*]}", "in quotes"),
        ("timeout: !env LIMIT", "tags such as"),
        ("callers: {a: {callers: {b: {}}}}", "callers.a.callers: a caller cannot have callers"),
        ("callers: {\"\\e[2J\": {}}", "callers.\\u{1b}[2J: a name must be printable"),
    ] {
        let error = refusal(&format!("policies:\n  db:\n    {policy}\n"));
        assert!(error.starts_with("f:3: ") && error.contains(cause), "{policy}: {error}");
    }
    assert!(refusal("policies:\n\tdb: {}\n").contains("not tabs"));
    assert!(refusal("policies:\n  db:\n    mode:\u{a0}shadow\n    retry: {}").contains("no-break"));
    assert!(refusal("// ours\n{\n  \"policies\": {}\n}").contains("starts with `#`"));
}

#[test]
fn an_incomplete_alert_is_refused() {
    for (alert, cause) in [
        ("state: open, notify: [ops]", "`resource` is required"),
        ("resource: db, notify: [ops]", "exactly one of"),
        ("resource: db, state: open", "at least one receiver"),
        ("resource: db, errors: {more_than: 1}, notify: [ops]", "errors: `within` is required"),
    ] {
        let error = refusal(&format!("alerts:\n  a: {{{alert}}}"));
        assert!(error.starts_with("f:2: alerts.a") && error.contains(cause), "{error}");
    }
}

#[test]
fn every_spelling_of_a_value_reads_the_same() {
    let clean =
        set("db: {timeout: 90s, retry: off, breaker: {failure_rate: 50, window_calls: 1000}}");
    for other in [
        "db: {timeout: 1m 30s, retry: OFF, breaker: {failure_rate: 50%, window_calls: 1_000}}",
        "db: {timeout: 90 S, retry: false, breaker: {failure_rate: '50 %', window_calls: 1000.0}}",
        "db: {timeout: 1.5 minutes, retry: 'off', breaker: {failure_rate: '50', window_calls: 1e3}}",
    ] {
        assert_eq!(set(other), clean, "{other}");
    }
}

#[test]
fn names_that_look_like_other_types_stay_as_spelled() {
    let set = set("007: {}, 7: {}, 1.10: {}, no: {}, null: {}");
    assert_eq!(set.as_map().keys().collect::<Vec<_>>(), ["007", "1.10", "7", "no", "null"]);
}

#[test]
fn json_may_have_tabs_a_byte_order_mark_and_surrogate_pairs() {
    let json =
        "\u{feff}{\n\t\"policies\":\t{\n\t\t\"a\\/\\ud83d\\ude00\":{\"timeout\":\"1s\"}\n\t}\n}";
    assert_eq!(PolicySet::parse(json, "f").unwrap(), set("a/😀: {timeout: 1s}"));
}

#[test]
fn anchors_merge_keys_and_documents_are_followed() {
    let text = "---\npolicies:\n  a: &a {timeout: 1s, mode: shadow}\n  b: {timeout: 2s, <<: *a}\n\
                ---\npolicies: {c: {}}\n---\n";
    let expected = set("a: {timeout: 1s, mode: shadow}, b: {timeout: 2s, mode: shadow}, c: {}");
    assert_eq!(PolicySet::parse(text, "f").unwrap(), expected);
    assert_eq!(
        refusal("policies: {a: {}}\n---\npolicies: {a: {}}"),
        "f:3: policies.a: already defined in an earlier document"
    );
}

#[test]
fn files_that_are_too_large_or_too_deep_are_refused() {
    assert_eq!(refusal(&"#".repeat(MAX_FILE_BYTES + 1)), "f: a policy file is at most 40 MiB");
    assert!(refusal(&"- a\n".repeat(2_400_000)).contains("more keys and values"));
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
    let bomb = "a0: &a0 x\n".to_owned() + &(1..20).map(level).collect::<String>();
    assert!(refusal(&bomb).contains("aliases expand"));
    let link = |n: usize| format!("  a{n}: &a{n} {{callers: {{x: *a{}}}}}\n", n - 1);
    let chain = "policies:\n  a0: &a0 {}\n".to_owned() + &(1..500).map(link).collect::<String>();
    assert!(refusal(&chain).contains("levels deep"));
    assert!(refusal("policies: &a {x: *a}").contains("cannot hold itself"));
    assert!(refusal(&"- ".repeat(100_000)).starts_with("f:1: "));
}

#[test]
fn a_file_holds_five_thousand_policies_and_no_more() {
    let file = |count: usize| {
        let policy =
            |n| format!("  p{n}: {{timeout: 2s, breaker: {{probes: 5}}, retry: {{on: [a]}}}}\n");
        "policies:\n".to_owned() + &(0..count).map(policy).collect::<String>()
    };
    let set = PolicySet::parse(&file(5_000), "f").unwrap();
    assert_eq!(set.resolve("p4999").timeout, Some(Duration::from_secs(2)));
    assert_eq!(refusal(&file(5_001)), "f:1: policies: at most 5000 are allowed, not 5001");
}
