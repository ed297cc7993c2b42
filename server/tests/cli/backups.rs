//! `backup` and `restore`, and the files of format 1 that every later release must open.

use std::fs;
use std::io::{Write, read_to_string};
use std::net::TcpStream;
use std::path::{Path, PathBuf};

use fuseboard_proto::v1::policies_client::PoliciesClient;
use fuseboard_proto::v1::registry_client::RegistryClient;
use fuseboard_proto::v1::{ApplyRequest, CancelRequest, RegisterRequest, Registration};
use serde_json::{Value, json};

use crate::durability::copy;
use crate::furniture::{Webhook, assert_furnished, furnish};
use crate::harness::{Callers, Process, Site, assert_has, eventually};
use crate::ledger::{RUNTIME, channel, file};

const CONFIG: &str = "--config server.yaml";

pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn names(result: &Value) -> Vec<&str> {
    result["namespaces"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap()).collect()
}

/// A stopped site with all the furniture in `fuseboard-data`, and in the file `backup`.
fn furnished() -> Site {
    let site = Webhook::closed().site();
    let server = site.serve(CONFIG);
    furnish(&site);
    assert_eq!(names(&site.json("backup backup")), ["billing", "default"]);
    server.signal("TERM");
    site
}

fn assert_restores_whole(backup: &Path) {
    let hook = Webhook::closed();
    let site = hook.site();
    let server = site.serve(CONFIG);
    copy(backup, &site.folder.path().join("backup"));
    let printed = site.ok("restore backup --message moving");
    println!("{printed}");
    assert_has(&printed, "Restored 2 namespaces from backup.");
    server.kill();
    let _server = site.serve(CONFIG);
    assert_furnished(&site, &hook);
    assert_has(&site.ok("history --limit 1"), "moving");
}

#[test]
fn a_backup_holds_no_secret_and_brings_everything_to_another_server() {
    let site = furnished();
    let backup = site.folder.path().join("backup");
    assert!(!String::from_utf8_lossy(&fs::read(&backup).unwrap()).contains("marker-123"));
    assert_restores_whole(&backup);
}

#[test]
fn a_backup_of_format_1_is_restored_whole() {
    assert_restores_whole(&fixture("format-1/backup"));
}

#[test]
fn a_restored_namespace_has_metrics_and_sends_its_alerts_before_anything_calls_on_it() {
    let hook = Webhook::closed();
    let site = hook.site();
    let _server = site.serve(CONFIG);
    copy(&fixture("format-1/backup"), &site.folder.path().join("backup"));
    site.ok("restore backup");
    let mut scrape = TcpStream::connect(&site.address).unwrap();
    write!(scrape, "GET /metrics HTTP/1.0\r\nhost: {}\r\n\r\n", site.address).unwrap();
    let metrics = read_to_string(scrape).unwrap();
    assert_has(&metrics, r#"fuseboard_revision{namespace="billing"} 2"#);
    assert_has(&metrics, r#"fuseboard_revision{namespace="default"} 3"#);
    hook.open();
    hook.expect("payments");
}

#[test]
fn a_folder_of_format_1_opens_whole() {
    let hook = Webhook::closed();
    let site = hook.site();
    copy(&fixture("format-1/store"), &site.folder.path().join("fuseboard-data"));
    let _server = site.serve(CONFIG);
    assert_furnished(&site, &hook);
}

#[test]
#[ignore = "writes into the source tree; run it once for each new format"]
fn write_the_fixtures_of_the_current_format() {
    let site = furnished();
    let marker = fs::read_to_string(site.folder.path().join("fuseboard-data/FORMAT")).unwrap();
    let folder = fixture(&format!("format-{}", marker.split_whitespace().last().unwrap()));
    fs::create_dir(&folder).expect("a format's fixtures are never rewritten");
    copy(&site.folder.path().join("backup"), &folder.join("backup"));
    copy(&site.folder.path().join("fuseboard-data"), &folder.join("store"));
}

#[test]
fn an_agent_at_revision_40_follows_a_restart_and_then_a_backup_of_revision_10() {
    let (site, server) = Site::serving();
    for version in 1..=40 {
        let apply =
            async { PoliciesClient::new(channel(&site.url())).apply(file(0, version)).await };
        RUNTIME.block_on(apply).unwrap();
        if version == 10 {
            site.ok("backup ten");
        }
    }
    let callers = Callers::connect(&site, 1);
    let admits = |count| {
        let permits: Vec<_> = (0..9).flat_map(|_| callers.guards[0].try_acquire()).collect();
        permits.len() == count
    };
    let obeys = |revision: u64| site.json("agents")["agents"][0]["revision"] == revision;
    eventually("it has revision 40", || obeys(40));
    server.kill();
    let _server = site.serve("");
    site.apply("policies: { payments: { bulkhead: { max_concurrent: 1 } } }");
    eventually("it obeys the edit", || obeys(41) && admits(1));

    assert_eq!(site.json("restore ten")["namespaces"][0]["revision"], 42);
    assert_eq!(site.json("get"), site.json("get --revision 10"));
    eventually("it drops what the backup lacks", || obeys(42) && admits(9));
    site.apply("policies: { payments: { bulkhead: { max_concurrent: 2 } } }");
    eventually("it obeys the next edit", || obeys(43) && admits(2));
}

fn two_namespaces() -> (Site, Process) {
    let (site, server) = Site::serving();
    site.apply("policies: { db: {} }");
    site.ok("apply policies.yaml -n billing");
    site.ok("backup all");
    (site, server)
}

#[test]
fn a_namespace_that_is_named_is_the_only_one_touched() {
    let (site, _server) = two_namespaces();
    assert_eq!(names(&site.json("backup one -n default")), ["default"]);
    assert_has(
        &site.fails(1, "backup one -n typo"),
        "the server has nothing in the namespace `typo`",
    );
    assert_has(
        &site.fails(1, "restore one -n billing"),
        "one has nothing in the namespace `billing`",
    );

    site.ok("force db open --forever");
    site.ok("force db open --forever -n billing");
    assert_eq!(names(&site.json("restore all --dry-run")), ["billing", "default"]);
    assert_eq!(names(&site.json("restore all -n billing")), ["billing"]);
    assert_eq!(site.json("status -n billing")["resources"][0]["state"], "closed");
    assert_eq!(site.status("db")["state"], "forced_open");
    assert_has(&site.run("restore one").stderr, "not in the backup, and unchanged: `billing`");
    assert_eq!(site.status("db")["state"], "closed");
}

#[test]
fn a_bad_file_is_named_for_what_it_is_and_restores_no_namespace() {
    let (site, _server) = two_namespaces();
    let whole = fs::read(site.folder.path().join("all")).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() - 40] ^= 1;
    let with_start = |line: &[u8]| [line, &whole["fuseboard backup format 1\n".len()..]].concat();
    for (bytes, why) in [
        (Vec::new(), "it is empty"),
        (whole[..whole.len() - 40].to_vec(), "it is truncated"),
        (flipped, "it is damaged: its checksum is wrong"),
        (b"policies: {}\n".to_vec(), "it is not a file from `fuseboard backup`"),
        (with_start(b"fuseboard backup format 2\n"), "it is in format 2, and this release reads"),
        (with_start(b"fuseboard backup format 1\r\n"), "it is damaged: its line ends were changed"),
    ] {
        fs::write(site.folder.path().join("bad"), bytes).unwrap();
        assert_has(&site.fails(1, "restore bad"), &format!("cannot restore from bad: {why}"));
    }
    assert_has(&site.fails(1, "restore missing"), "missing: No such file");
    assert_eq!(site.json("status -n billing")["revision"], 1);
}

#[test]
fn a_backup_that_fails_leaves_every_file_as_it_was() {
    let (site, server) = two_namespaces();
    let (empty, _empty_server) = Site::serving();
    let files = || {
        let entries = fs::read_dir(site.folder.path()).unwrap().map(|it| it.unwrap().path());
        entries.map(|path| (fs::read(&path).ok(), path)).collect::<std::collections::BTreeSet<_>>()
    };
    let before = files();
    assert_has(&site.fails(1, "backup policies.yaml"), "it exists and is not a backup");
    assert_has(&site.fails(1, "backup fuseboard-data"), "it is not a regular file");
    assert_has(&site.fails(1, "backup nowhere/all"), "there is no folder");
    assert_has(&site.fails(1, &format!("backup all --server {}", empty.url())), "nothing stored");
    server.kill();
    assert_has(&site.fails(1, "backup all"), "cannot reach");
    assert_eq!(files(), before);
    assert_has(&site.ok("restore all --dry-run"), "Would restore 2 namespaces");
}

#[test]
fn a_namespace_larger_than_a_grpc_message_goes_there_and_back() {
    let (site, _server) = Site::serving();
    for version in 1..=4 {
        let policy = file(0, version).policies.into_values().next().unwrap();
        let policies = (0..600).map(|n| (format!("p{n}"), policy.clone())).collect();
        let request = ApplyRequest { policies, ..Default::default() };
        let apply = async { PoliciesClient::new(channel(&site.url())).apply(request).await };
        RUNTIME.block_on(apply).unwrap();
    }
    assert!(site.json("backup large")["bytes"].as_u64() > Some(4 << 20));
    let (other, _other_server) = Site::serving();
    site.ok(&format!("restore large --server {}", other.url()));
    for revision in [1, 4] {
        let get = format!("get p599 --revision {revision}");
        assert_ne!(site.json(&get)["policies"], json!({}));
        assert_eq!(other.json(&get), site.json(&get));
    }
}

#[test]
fn a_restore_holds_in_a_namespace_that_once_stored_an_instance_and_is_empty() {
    let site = Webhook::closed().site();
    let _server = site.serve(CONFIG);
    RUNTIME.block_on(async {
        let mut registry = RegistryClient::new(channel(&site.url()));
        let (service, id) = ("shop".to_owned(), "a".to_owned());
        let own = Registration {
            service: service.clone(),
            id: id.clone(),
            host: "h".into(),
            ..Default::default()
        };
        registry
            .register(RegisterRequest { registration: Some(own), ..Default::default() })
            .await
            .unwrap();
        // A backup stores what is pending.
        site.ok("backup earlier");
        registry.cancel(CancelRequest { service, id, ..Default::default() }).await.unwrap();
    });
    copy(&fixture("format-1/backup"), &site.folder.path().join("backup"));
    site.ok("restore backup --message moving");
    assert_has(&site.ok("history --limit 1"), "moving");
}
