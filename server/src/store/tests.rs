//! The contract of the trait, which every store must pass, and then what is particular to sled.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::namespace_store::{self, NamespaceStore};
use super::revisions::{Log, Retention};
use super::stored::{Content, Meta, Revision, content};
use super::*;
use crate::cluster::tests::LocalEtcd;

fn put(key: &str, value: &'static str) -> Op {
    Op::Put(key.to_owned(), value.into())
}

async fn keys(store: &dyn Store, prefix: &str, after: &str, limit: usize) -> Vec<String> {
    store.range(prefix, after, limit).await.unwrap().into_iter().map(|(key, _)| key).collect()
}

/// 5,000 policies of about 400 bytes, of which the one at `changed` is unlike the others.
fn full(filler: u8, changed: usize) -> Content {
    let entry = |n| content::Entry {
        name: format!("policy-{n:04}"),
        owner: "default".into(),
        value: vec![filler; if n == changed { 450 } else { 400 }].into(),
    };
    Content { policies: (0..5_000).map(entry).collect(), alerts: vec![entry(0)] }
}

fn numbered(number: u64) -> Revision {
    Revision { number, ..Revision::default() }
}

async fn chunk_bytes(store: &dyn Store) -> usize {
    let chunks = store.range("chunk/", "", usize::MAX).await.unwrap();
    chunks.iter().map(|(_, value)| value.len()).sum()
}

/// Lets so many writes through and fails the rest, as a crash would.
struct Crashing(Arc<dyn Store>, AtomicUsize);

#[tonic::async_trait]
impl Store for Crashing {
    async fn get(&self, key: &str) -> Result<Option<Bytes>, StoreError> {
        self.0.get(key).await
    }

    async fn range(&self, p: &str, a: &str, n: usize) -> Result<Vec<(String, Bytes)>, StoreError> {
        self.0.range(p, a, n).await
    }

    async fn write(&self, batch: Batch) -> Result<(), StoreError> {
        let left = self.1.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |n| n.checked_sub(1));
        left.map_err(|_| StoreError::Failed("crashed".into()))?;
        self.0.write(batch).await
    }

    async fn close(&self) {}
}

/// Runs each check on a fresh store of each kind.
macro_rules! contract {
    ($(async fn $name:ident($store:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn check($store: Arc<dyn Store>) $body

            #[tokio::test]
            async fn on_sled() {
                let folder = tempfile::tempdir().unwrap();
                check(Arc::new(SledStore::open(folder.path()).await.unwrap())).await;
            }

            #[tokio::test]
            #[ignore = "needs etcd"]
            async fn on_etcd() {
                let etcd = LocalEtcd::start().await;
                check(etcd.store("unowned", 0)).await;
            }
        }
    )*};
}

contract! {
    async fn a_batch_puts_and_deletes(store) {
        store.write_all(vec![put("a", "1"), put("b", "2")]).await.unwrap();
        store.write_all(vec![Op::Delete("a".into()), put("b", "3")]).await.unwrap();
        assert_eq!(store.get("a").await.unwrap(), None);
        assert_eq!(store.get("b").await.unwrap().unwrap(), "3");
    }

    async fn a_range_keeps_to_its_prefix_in_order_and_in_pages(store) {
        let ops = ["b/2", "a/1", "b/1", "b0", "b/3"].map(|key| put(key, ""));
        store.write_all(ops.into()).await.unwrap();
        assert_eq!(keys(&*store, "b/", "", 2).await, ["b/1", "b/2"]);
        assert_eq!(keys(&*store, "b/", "b/2", 2).await, ["b/3"]);
    }

    async fn a_namespace_sees_only_its_active_slot_until_it_switches(store) {
        let open = async |name| NamespaceStore::open(store.clone(), name).await.unwrap();
        let (own, other) = (open("a").await, open("a/b").await);
        for (slot, key) in [(&own, "old"), (&own.inactive_slot(), "new"), (&other, "other")] {
            <dyn Store>::write_all(slot, vec![put(key, "")]).await.unwrap();
        }
        assert_eq!(keys(&open("a").await, "", "", 9).await, ["old"]);
        own.switch_slot().await.unwrap();
        assert!(<dyn Store>::write_all(&own, vec![put("late", "")]).await.is_err());
        own.clear().await.unwrap();
        own.remove_from_catalog().await.unwrap();
        assert_eq!(keys(&open("a").await, "", "", 9).await, ["new"]);
        assert_eq!(keys(&*store, "data/", "", 9).await.len(), 2);
        assert_eq!(namespace_store::namespaces(&*store).await.unwrap(), ["a", "a/b"]);
    }

    async fn a_closed_store_refuses_calls(store) {
        store.close().await;
        assert!(store.write_all(vec![put("a", "1")]).await.is_err());
    }

    async fn the_epoch_rises_and_the_id_stays(store) {
        let first = begin_epoch(&*store).await.unwrap();
        assert_eq!((first.epoch, first.store_id.len()), (1, 32));
        assert_eq!(begin_epoch(&*store).await.unwrap(), Meta { epoch: 2, ..first });
    }

    async fn records_of_a_newer_format_are_refused(store) {
        let newer = Meta { format: FORMAT + 1, ..Meta::default() };
        store.write_all(vec![Op::put(records::META.into(), &newer)]).await.unwrap();
        assert!(matches!(begin_epoch(&*store).await, Err(StoreError::NewerFormat(2))));
    }

    async fn a_small_change_to_a_full_namespace_writes_little(store) {
        let mut log = Log::default();
        log.append(&*store, numbered(1), full(1, 0), None).await.unwrap();
        let before = chunk_bytes(&*store).await;
        let (mut log, _) = Log::read(&*store, 1).await.unwrap();
        log.append(&*store, numbered(2), full(1, 2_500), None).await.unwrap();
        assert!(chunk_bytes(&*store).await - before < before / 20);
        assert!(Log::read(&*store, 1).await.unwrap().1 == full(1, 0));
        assert!(Log::read(&*store, 2).await.unwrap().1 == full(1, 2_500));
    }

    async fn a_write_that_breaks_off_leaves_the_previous_revision(store) {
        let mut log = Log::default();
        log.append(&*store, numbered(1), full(1, 0), None).await.unwrap();
        let crashing = Crashing(store.clone(), AtomicUsize::new(1));
        log.append(&crashing, numbered(2), full(2, 0), None).await.unwrap_err();
        assert_eq!(Log::head(&*store).await.unwrap(), Some(1));

        let (mut log, content) = Log::read(&*store, 1).await.unwrap();
        assert!(content == full(1, 0));
        log.append(&*store, numbered(2), full(3, 0), None).await.unwrap();
        assert!(Log::read(&*store, 2).await.unwrap().1 == full(3, 0));
    }

    async fn history_is_trimmed_by_count_and_by_size_and_keeps_shared_chunks(store) {
        let mut log = Log::default();
        for number in 1..=4 {
            log.append(&*store, numbered(number), full(1, 1_000 * number as usize), None).await.unwrap();
        }
        log.trim(&*store, Retention { revisions: 2, bytes: u64::MAX }).await.unwrap();
        assert_eq!(keys(&*store, "revision/", "", 9).await.len(), 2);
        assert!(Log::read(&*store, 3).await.unwrap().1 == full(1, 3_000));

        log.append(&*store, numbered(5), full(2, 0), None).await.unwrap();
        log.trim(&*store, Retention { revisions: 9, bytes: 1 << 20 }).await.unwrap();
        assert_eq!(keys(&*store, "revision/", "", 9).await.len(), 1);
        assert_eq!(chunk_bytes(&*store).await, prost::Message::encoded_len(&full(2, 0)));
    }
}

#[test]
fn a_batch_is_no_larger_than_etcd_takes() {
    let batch = |count, bytes| Batch::new(vec![Op::Put("k".into(), vec![0; bytes].into()); count]);
    assert!(batch(128, 1).is_ok() && batch(14, 100_000).is_ok());
    assert!(batch(129, 1).is_err() && batch(16, 100_000).is_err() && batch(1, 128 << 10).is_err());
}

async fn closed_folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    SledStore::open(folder.path()).await.unwrap().close().await;
    folder
}

#[tokio::test]
async fn a_folder_of_a_newer_format_is_refused() {
    let folder = closed_folder().await;
    fs::write(folder.path().join("FORMAT"), "fuseboard store format 7\n").unwrap();
    assert!(matches!(SledStore::open(folder.path()).await, Err(StoreError::NewerFormat(7))));
}

#[tokio::test]
async fn a_folder_that_lost_its_data_does_not_open_as_empty() {
    let folder = closed_folder().await;
    fs::remove_dir_all(folder.path().join("sled")).unwrap();
    for _ in 0..2 {
        assert!(matches!(SledStore::open(folder.path()).await, Err(StoreError::Damaged(_))));
    }
}

async fn reopened(folder: &std::path::Path) -> Vec<(String, Bytes)> {
    let store = SledStore::open(folder).await.unwrap();
    let entries = <dyn Store>::entries(&store, "").await.unwrap();
    store.close().await;
    entries
}

#[tokio::test]
async fn a_snapshot_or_a_copy_of_the_log_that_was_never_finished_is_ignored() {
    let folder = closed_folder().await;
    let store = SledStore::open(folder.path()).await.unwrap();
    <dyn Store>::write_all(&store, vec![put("a", "1")]).await.unwrap();
    store.close().await;
    for length in [0, 12, 13, 500] {
        let unfinished = ["sled/snap.7FFFFFFFFFFFFFFF.generating", "sled/db.new"];
        let unfinished = unfinished.map(|name| folder.path().join(name));
        unfinished.iter().for_each(|path| fs::write(path, vec![1; length]).unwrap());
        assert_eq!(reopened(folder.path()).await, [("a".into(), "1".into())]);
        assert!(!unfinished.iter().any(|path| path.exists()));
    }
}

#[tokio::test]
async fn a_first_start_that_ended_anywhere_in_sleds_settings_is_begun_again() {
    let conf = fs::read(closed_folder().await.path().join("sled/conf")).unwrap();
    for length in 0..conf.len() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("sled")).unwrap();
        fs::write(folder.path().join("sled/conf"), &conf[..length]).unwrap();
        assert_eq!(reopened(folder.path()).await, []);
    }
}

async fn until_writable(store: &dyn Store) {
    let writable = async {
        while store.last_error().is_some() {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(90), writable).await.unwrap();
}

/// Writes while sled's folder of blobs is away. A small write lands, and then its sync fails.
async fn write_without_blobs(store: &dyn Store, folder: &std::path::Path, ops: Vec<Op>) {
    let [blobs, away] = ["sled/blobs", "away"].map(|name| folder.join(name));
    fs::rename(&blobs, &away).unwrap();
    let error = store.write_all(ops).await.unwrap_err().to_string();
    fs::rename(away, blobs).unwrap();
    assert!(error.contains("writes resume by themselves"), "{error}");
}

#[tokio::test]
async fn a_write_that_failed_after_it_landed_is_never_read_and_is_undone() {
    let folder = tempfile::tempdir().unwrap();
    let store: &dyn Store = &SledStore::open(folder.path()).await.unwrap();
    store.write_all(vec![put("b", "old"), put("c", "old")]).await.unwrap();
    let before = store.entries("").await.unwrap();
    let ops = vec![put("a", "new"), Op::Delete("b".into()), put("c", "new")];
    write_without_blobs(store, folder.path(), ops).await;
    assert_eq!(store.get("a").await.unwrap(), None);
    assert_eq!(store.entries("").await.unwrap(), before);
    assert_eq!(keys(store, "", "", 1).await, ["b"]);

    until_writable(store).await;
    store.close().await;
    assert_eq!(reopened(folder.path()).await, before);
}

#[tokio::test]
async fn a_batch_that_fails_at_a_blob_leaves_no_part_behind_and_writes_resume() {
    let folder = tempfile::tempdir().unwrap();
    let store: &dyn Store = &SledStore::open(folder.path()).await.unwrap();
    let large = |n: u8| Op::Put(format!("large/{n}"), vec![n; 110_000].into());
    let mut partial = false;
    // Each round begins at another place in a segment of the log.
    for round in 0..6 {
        let filler = Op::Put("filler".into(), vec![round; 100_000].into());
        store.write_all(vec![filler]).await.unwrap();
        let before = store.entries("").await.unwrap();
        write_without_blobs(store, folder.path(), (0..12).map(large).collect()).await;

        // What a kill would leave now.
        let [copy, raw] = [(); 2].map(|()| {
            let copy = tempfile::tempdir().unwrap();
            let mut cp = std::process::Command::new("cp");
            cp.arg("-R").arg(folder.path().join(".")).arg(copy.path());
            assert!(cp.status().unwrap().success());
            copy
        });
        let raw = sled::Config::new().path(raw.path().join("sled")).flush_every_ms(None).open();
        partial |= !integrity::checksum_matches(&raw.unwrap()).unwrap();
        assert!(reopened(copy.path()).await == before);

        until_writable(store).await;
        assert!(store.entries("").await.unwrap() == before);
    }
    assert!(partial, "sled never kept a part of the batch");
    store.write_all((0..12).map(large).collect()).await.unwrap();
    store.close().await;
    assert_eq!(reopened(folder.path()).await.len(), 13);
}
