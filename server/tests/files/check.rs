use serde_json::{Value, json};

use crate::{run, utf16};

const PARENT: &[u8] = b"policies:\n  db: {rate_limit: {limit: 9, per: 1s, scope: fleet}}\n";
const CHILD: &[u8] = b"policies:\n  db/x:\n    rate_limit: {limit: 1}\n";

#[test]
fn files_folders_and_standard_input_are_read_as_one() {
    let files: [(&str, &[u8]); 5] = [
        ("p/a.YML", CHILD),
        ("p/team/b.json", br#"{"policies": {"cache": {}}}"#),
        ("p/README.md", b"not: [yaml"),
        ("p/.hidden/a.yaml", CHILD),
        ("stdin", PARENT),
    ];
    assert_eq!(run("check p p/a.YML -", &files).unwrap(), "ok: 3 policies, 0 alerts\n");
}

#[test]
fn a_name_in_two_files_names_both() {
    assert_eq!(
        run("check .", &[("a.yaml", CHILD), ("b.yaml", CHILD)]).unwrap_err(),
        "error: ./b.yaml:2: policies.db/x: already defined in ./a.yaml\n"
    );
}

#[test]
fn an_incomplete_merge_is_placed_unless_the_files_are_partial() {
    let files: [(&str, &[u8]); 2] = [("a.yaml", b"policies: {a: {}}"), ("b.yaml", CHILD)];
    let error = run("check .", &files).unwrap_err();
    assert!(error.starts_with("error: ./b.yaml:3: policies.db/x.rate_limit: `per`"), "{error}");
    assert_eq!(run("check . --partial", &files).unwrap(), "ok: 2 policies, 0 alerts\n");
}

#[test]
fn what_is_printed_reads_back_the_same() {
    let file = json!({
        "policies": {
            "*": {"timeout": "1s 500ms", "retry": {"on": ["*", "503", "null"], "budget": "off"}},
            "007": {"breaker": {"failure_rate": 12.5, "probes": 3}, "hedge": "off"},
            "<<": {"idempotent": [], "bulkhead": {}, "callers": {"no": {"mode": "shadow"}}},
            "Client#find(String, int): 支付": {},
        },
        "alerts": {"a": {"resource": "*", "state": "open", "notify": ["ops"]}},
    });
    let yaml = run("check - -o yaml", &[("stdin", file.to_string().as_bytes())]).unwrap();
    let json = run("check - -o json", &[("stdin", yaml.as_bytes())]).unwrap();
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), file);
}

#[test]
fn encodings_and_line_ends_make_no_difference() {
    let text = "# ours\r\npolicies:\r\n  支付: {timeout: 1s}\r\n";
    let read = |bytes: &[u8]| run("check - -o json", &[("stdin", bytes)]).unwrap();
    assert_eq!(read(&utf16(text)), read(text.as_bytes()));
    assert_eq!(read(text.replace('\n', "").as_bytes()), read(text.as_bytes()));
}

#[test]
fn what_cannot_be_read_is_named() {
    let huge = vec![b'#'; (40 << 20) + 1];
    for (path, bytes, cause) in [
        ("p/f", &huge[..], "p/f: a policy file is at most 40 MiB"),
        ("p/f", b"policies:\n  caf\xe9: {}", "p/f:2: this is not UTF-8"),
        ("p/f", b"# to do\n", "p/f: empty"),
        ("p", b"", "p: no .yaml, .yml or .json files"),
        ("gone.yaml", b"", "cannot read gone.yaml"),
    ] {
        let error = run(&format!("check {path}"), &[("p/f", bytes)]).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn more_than_a_namespace_holds_is_refused_without_a_server() {
    let list = vec!["x".repeat(200); 256].join(", ");
    let policies =
        String::from_iter((0..41).map(|n| format!("  p{n}: {{idempotent: [{list}]}}\n")));
    let error = run("check f", &[("f", format!("policies:\n{policies}").as_bytes())]).unwrap_err();
    assert!(error.contains("a namespace holds at most 2 MiB"), "{error}");
}

#[test]
fn the_errors_of_all_files_are_listed_by_line() {
    let a = b"policies:\n  a:\n    retry: {on: [timeouts]}\n    timeout: 500\n    hedge: {}\n";
    let files: [(&str, &[u8]); 3] =
        [("a.yaml", a), ("b.yaml", b"alerts:\n  x: {}"), ("c.yaml", CHILD)];
    let error = run("check a.yaml b.yaml c.yaml", &files).unwrap_err();
    let places: Vec<_> = error.lines().filter_map(|line| line.split(": ").nth(1)).collect();
    assert_eq!(places, ["a.yaml:3", "a.yaml:4", "a.yaml:5", "b.yaml:2", "c.yaml:3"], "{error}");
}

#[test]
fn a_key_without_effect_fails_only_a_strict_check() {
    let files: [(&str, &[u8]); 1] = [("f", b"policies:\n  a:\n    breaker: {slow_call_rate: 50}")];
    assert_eq!(run("check f", &files).unwrap(), "ok: 1 policy, 0 alerts\n");
    assert_eq!(
        run("check f --strict", &files).unwrap_err(),
        "error: f:3: policies.a.breaker.slow_call_rate: has no effect without `slow_call`\n"
    );
    assert!(run("check f --strict --partial", &files).is_ok());
}
