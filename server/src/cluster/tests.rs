//! An etcd for one test, and what only a real one can show.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use super::*;
use crate::store::namespace_store::NamespaceStore;
use crate::store::{Op, Store};

pub(crate) struct LocalEtcd {
    client: Arc<Client>,
    process: Child,
    _data: tempfile::TempDir,
}

impl LocalEtcd {
    pub(crate) async fn start() -> Self {
        let ports = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [url, peer] = ports.map(|port| format!("http://{}", port.local_addr().unwrap()));
        let data = tempfile::tempdir().unwrap();
        let process = Command::new("etcd")
            .args(["--listen-client-urls", &url, "--advertise-client-urls", &url])
            .args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer])
            .args(["--initial-cluster", &format!("default={peer}"), "--data-dir"])
            .arg(data.path())
            .stderr(Stdio::null())
            .spawn()
            .expect("etcd must be installed");
        let client = Arc::new(Client::new(&Etcd::new([url]).unwrap()).unwrap());
        let etcd = Self { client, process, _data: data };
        let ready = async { while etcd.client.get("any").await.is_err() {} };
        tokio::time::timeout(Duration::from_secs(60), ready).await.expect("etcd did not start");
        etcd
    }

    async fn freeze(&self) {
        self.signal("STOP");
        while self.answers_within(client::READ_TIMEOUT).await {}
    }

    async fn answers_within(&self, limit: Duration) -> bool {
        self.client.renew(1, limit).await.is_ok()
    }

    fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub(crate) fn store(&self, fence: &str, revision: i64) -> Arc<dyn Store> {
        let fence = (fence.to_owned(), revision);
        Arc::new(EtcdStore::new(Arc::clone(&self.client), fence, CancellationToken::new()))
    }
}

impl Drop for LocalEtcd {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn etcd_takes_no_write_from_an_owner_whose_lease_has_ended() {
    let etcd = LocalEtcd::start().await;
    let client = &etcd.client;
    let lease = client.grant(Duration::from_secs(600)).await.ok().unwrap().0.id;
    let claim = client.write_if(("owner", 0), vec![client.put("owner", "", lease)]).await;
    let store = etcd.store("owner", claim.ok().flatten().unwrap());
    store.write_all(vec![Op::Put("key".into(), "owned".into())]).await.unwrap();
    client.revoke(lease).await;
    store.write_all(vec![Op::Put("key".into(), "deposed".into())]).await.unwrap_err();
    assert_eq!(store.get("key").await.unwrap().unwrap(), "owned");
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_closed_namespace_store_blames_etcd_only_while_etcd_is_silent() {
    let etcd = LocalEtcd::start().await;
    let store: &dyn Store =
        &NamespaceStore::open(etcd.store("unowned", 0), "default").await.unwrap();
    store.close().await;
    let refusal = async || store.write_all(vec![Op::Delete("key".into())]).await.unwrap_err();
    etcd.freeze().await;
    assert!(refusal().await.to_string().contains("etcd at http://127.0.0.1:"));
    etcd.signal("CONT");
    store.get("key").await.unwrap();
    assert!(refusal().await.to_string().ends_with("closing here; try again"));
    let unknown_lease = 1;
    etcd.client.revoke(unknown_lease).await;
    assert!(refusal().await.to_string().ends_with("closing here; try again"));
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_lease_counts_from_the_try_that_etcd_answered() {
    let etcd = LocalEtcd::start().await;
    etcd.freeze().await;
    // It thaws in the middle of the grant's second try.
    let thaw = async {
        assert!(!etcd.answers_within(client::READ_TIMEOUT).await);
        assert!(!etcd.answers_within(client::READ_TIMEOUT / 2).await);
        etcd.signal("CONT");
        tokio::time::Instant::now()
    };
    let began = tokio::time::Instant::now();
    let (granted, thawed) = tokio::join!(biased; etcd.client.grant(Duration::from_secs(3)), thaw);
    assert!((began + client::READ_TIMEOUT..=thawed).contains(&granted.ok().unwrap().1));
}

#[test]
fn a_compaction_is_overdue_after_many_bytes_or_after_both_hours_and_many_revisions() {
    let checkpoint =
        compaction::Checkpoint { revision: 1, at: tokio::time::Instant::now(), written: 0 };
    let overdue = |hours, revision, mebibytes: u64| {
        let at = checkpoint.at + Duration::from_hours(hours);
        checkpoint.is_overdue(&compaction::Checkpoint { revision, at, written: mebibytes << 20 })
    };
    assert!(!overdue(2, 1_000_000, 200) && !overdue(100, 1_000, 1));
    assert!(overdue(3, 20_000, 1) && overdue(0, 300, 256));
}
