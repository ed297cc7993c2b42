//! Who compacts etcd, and what works once it is at its quota.

use base64::prelude::{BASE64_STANDARD, Engine};
use fuseboard_proto::v1::ApplyRequest;
use fuseboard_proto::v1::policies_client::PoliciesClient;
use serde_json::{Value, json};

use super::rig::{Etcd, Node, curl, has_metric};
use crate::furniture::{Webhook, assert_furnished, furnish};
use crate::harness::{Site, assert_has, eventually};
use crate::ledger::{RUNTIME, channel, file};

fn put(etcd: &Etcd, key: &str, bytes: usize) -> Result<Value, String> {
    let [key, value] = [key.into(), vec![0; bytes]].map(|it| BASE64_STANDARD.encode(it));
    etcd.call("kv/put", json!({"key": key, "value": value}))
}

fn revision(etcd: &Etcd) -> Value {
    etcd.call("kv/range", json!({"key": "AA=="})).unwrap()["header"]["revision"].clone()
}

fn keeps(etcd: &Etcd, revision: &Value) -> bool {
    let found = etcd.call("kv/range", json!({"key": "AA==", "revision": revision}));
    found.inspect_err(|why| assert_has(why, "has been compacted")).is_ok()
}

#[test]
#[ignore = "needs etcd"]
fn an_etcd_that_holds_only_our_keys_is_compacted_as_it_is_written() {
    let etcd = Etcd::start(1);
    let Node { site, .. } = &Node::start(Webhook::closed().site(), &etcd);
    let mut version = 0;
    let mut write_megabyte = || {
        version += 1;
        let policy = file(0, version).policies.into_values().next().unwrap();
        let policies = (0..600).map(|n| (format!("p{n}"), policy.clone())).collect();
        let request = ApplyRequest { policies, ..Default::default() };
        RUNTIME.block_on(PoliciesClient::new(channel(&site.url())).apply(request)).unwrap();
    };
    for _ in 0..2 {
        let before = revision(&etcd);
        (0..4).for_each(|_| write_megabyte());
        eventually("it is compacted", || !keeps(&etcd, &before));
    }
    assert_has(&site.ok("get p599 --revision 1"), "v1-");
    assert!(has_metric(site, "fuseboard_etcd_not_compacted 0"));
}

#[test]
#[ignore = "needs etcd"]
fn a_shared_etcd_keeps_its_history_and_is_reported_until_somebody_compacts_it() {
    // One sorts before the prefix, and one after.
    for key in ["/registry/pods", "fuseboard0"] {
        let etcd = Etcd::start(1);
        put(&etcd, key, 1).unwrap();
        let node = Node::start(Webhook::closed().site(), &etcd);
        let warning = node.process.as_ref().unwrap().stderr.find("not being compacted");
        assert_has(&warning, "--auto-compaction-retention");
        assert!(has_metric(&node.site, "fuseboard_etcd_not_compacted 1"));
        assert!(keeps(&etcd, &json!(1)));

        etcd.call("kv/compaction", json!({"revision": revision(&etcd)})).unwrap();
        eventually("it is content", || has_metric(&node.site, "fuseboard_etcd_not_compacted 0"));
    }
}

#[test]
#[ignore = "needs etcd"]
fn at_the_quota_a_server_starts_and_reads_backups_and_the_advice_work() {
    let (mut etcd, hook) =
        (Etcd::new(1, "http", "--quota-backend-bytes 8000000"), Webhook::closed());
    etcd.run(&[]);
    put(&etcd, "other", 1).unwrap();
    let mut owner = Node::start(hook.site(), &etcd);
    furnish(&owner.site);
    eventually("etcd is full", || {
        put(&etcd, "other", 500_000).is_err_and(|why| why.contains("space exceeded"))
    });
    let only_reads = |site: &Site| {
        assert_has(&site.ok("get"), "timeout: 2s");
        assert_has(&site.ok("get -n billing"), "timeout: 5s");
        assert_eq!(site.status("search")["state"], "forced_open");
        assert_has(&site.ok("instances"), "bad disk");
        site.ok("backup full");
        let refusal = site.fails(1, "force db open --forever");
        assert_has(&refusal, "is at its quota");
        assert!(has_metric(site, "fuseboard_store_writable 0"));
        refusal
    };
    only_reads(&owner.site);
    // A server that starts now has no lease. It forwards while there is an owner, and then reads.
    let late = Node::start(hook.site(), &etcd);
    only_reads(&late.site);
    assert_eq!(owner.process.take().unwrap().signal("TERM").code, Some(0));
    eventually("it has seen the owner go", || {
        has_metric(&late.site, "fuseboard_cluster_servers 0")
    });
    let advice = only_reads(&late.site);
    assert!(!late.owns("default"));
    let eureka = curl(&late.site, &[], &format!("{}/eureka/apps", late.site.url()));
    assert_has(&eureka.unwrap_err(), "is at its quota");

    assert_has(&advice, "If it is still full, raise");
    // The calls that the advised commands make.
    let compact = advice.split_once("`etcdctl compact --physical ").unwrap().1;
    let revision = compact.split_once('`').unwrap().0;
    etcd.call("kv/compaction", json!({"revision": revision, "physical": true})).unwrap();
    etcd.call("maintenance/defragment", json!({})).unwrap();
    let alarms = etcd.call("maintenance/alarm", json!({"action": "GET"})).unwrap();
    let member = &alarms["alarms"][0]["memberID"];
    let disarm = json!({"action": "DEACTIVATE", "alarm": "NOSPACE", "memberID": member});
    etcd.call("maintenance/alarm", disarm).unwrap();
    eventually("it takes the namespaces", || late.owns("default") && late.owns("billing"));
    late.site.ok("force db open --forever");
    assert!(has_metric(&late.site, "fuseboard_store_writable 1"));
    assert_furnished(&late.site, &hook);

    let hook = Webhook::closed();
    let single = hook.site();
    let _server = single.serve("--config server.yaml");
    late.site.ok(&format!("restore full --server {}", single.url()));
    assert_furnished(&single, &hook);
}
