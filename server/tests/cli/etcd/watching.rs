//! Servers learn of each other from a watch, which outlasts etcd's faults.

use serde_json::json;

use super::rig::{Etcd, Member, Node, has_metric};
use crate::durability::copy;
use crate::furniture::Webhook;
use crate::harness::{Site, eventually};

fn watchers(member: &Member) -> f64 {
    member.metric("etcd_debugging_mvcc_watcher_total ")
}

/// `site` gets no request meanwhile, so only its watch can tell it.
fn assert_sees_a_server_come_and_go(site: &Site, etcd: &Etcd) {
    let mut other = Node::start(Webhook::closed().site(), etcd);
    eventually("it sees the other join", || has_metric(site, "fuseboard_cluster_servers 2"));
    other.process.take().unwrap().signal("TERM");
    eventually("it sees the other leave", || has_metric(site, "fuseboard_cluster_servers 1"));
}

#[test]
#[ignore = "needs etcd"]
fn an_idle_cluster_does_not_poll_and_sees_changes_after_a_compaction() {
    let etcd = Etcd::start(1);
    let node = Node::start(Webhook::closed().site(), &etcd);
    node.site.apply("policies: { db: {} }");
    let calls = |method| {
        etcd.members[0].metric(&format!("grpc_server_started_total{{grpc_method=\"{method}\""))
    };
    // Renewals are the clock. Polling would read as often as it renews.
    let (reads, renewals) = (calls("Range"), calls("LeaseKeepAlive"));
    eventually("time passes", || calls("LeaseKeepAlive") >= renewals + 40.0);
    let reads = calls("Range") - reads;
    println!("{reads} reads in 40 renewals");
    assert!(reads < 10.0);

    let latest = &etcd.call("kv/range", json!({"key": "AA=="})).unwrap()["header"]["revision"];
    etcd.call("kv/compaction", json!({"revision": latest, "physical": true})).unwrap();
    assert_sees_a_server_come_and_go(&node.site, &etcd);
    assert_eq!(calls("Watch"), 2.0, "one for each server");
}

#[test]
#[ignore = "needs etcd"]
fn the_watch_leaves_a_frozen_member() {
    let mut etcd = Etcd::start(3);
    // A server begins with the first. Freezing a follower does not cost it its lease.
    etcd.members.sort_by_cached_key(Member::is_leader);
    let node = Node::start(Webhook::closed().site(), &etcd);
    eventually("it watches", || watchers(&etcd.members[0]) == 1.0);
    let frozen = etcd.members.remove(0);
    frozen.process.as_ref().unwrap().send("STOP");
    assert_sees_a_server_come_and_go(&node.site, &etcd);
    frozen.process.as_ref().unwrap().send("CONT");
    eventually("the old watch is closed", || watchers(&frozen) == 0.0);
}

#[test]
#[ignore = "needs etcd"]
fn the_watch_resumes_after_etcd_goes_back_to_an_earlier_revision() {
    let (mut etcd, site) = (Etcd::start(1), Site::new());
    // The lease outlasts etcd's restart.
    let _server = site.serve(&format!("--etcd {} --etcd-lease 60s", etcd.urls()));
    let [data, saved] =
        ["m0.etcd", "saved"].map(|name| etcd.members[0].site.folder.path().join(name));
    etcd.members[0].process.take().unwrap().kill();
    copy(&data, &saved);
    etcd.run(&[]);
    (0..3).for_each(|_| assert_sees_a_server_come_and_go(&site, &etcd));

    etcd.members[0].process.take().unwrap().kill();
    std::fs::remove_dir_all(&data).unwrap();
    std::fs::rename(saved, data).unwrap();
    etcd.run(&[]);
    assert_sees_a_server_come_and_go(&site, &etcd);
}
