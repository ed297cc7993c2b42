//! Encoded lists, shared by all the clients that poll for them.
//!
//! An answer holds every change that was made before its request. So while a registry keeps
//! changing, the clients that wait for a list share its next rendering. The exception is a long
//! list whose earlier renderings slow readers still hold: new readers then share the latest one.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};
use tonic::Status;

use super::body::Encoding;
use super::lists::{self, View};
use crate::namespace::Namespace;
use crate::request::task_failure;

const MAX_LISTS: usize = 1_024;
const MAX_BYTES: usize = 128 << 20;
/// The most that readers hold of one list, or two renderings if those are more.
const MAX_BYTES_HELD: usize = 32 << 20;
const MAX_RENDERINGS_AT_ONCE: usize = 2;
/// Renewals and the ageing of a delta change a list, and not the registry's version.
const MAX_AGE: Duration = Duration::from_secs(30);

pub(super) struct Cache {
    slots: Mutex<HashMap<CacheKey, Slot>>,
    renderers: Arc<Semaphore>,
}

type CacheKey = (Arc<str>, View, Encoding);

struct Slot {
    /// Held for as long as the list is being rendered.
    latest: Arc<tokio::sync::Mutex<Option<Rendered>>>,
    bytes: usize,
    used_at: Instant,
}

struct Rendered {
    /// A namespace that was forgotten and made again counts its versions afresh.
    from: Weak<Namespace>,
    version: u64,
    document: Option<Arc<Bytes>>,
    /// The renderings before it, for as long as somebody reads them.
    earlier: Vec<Weak<Bytes>>,
    at: Instant,
    took: Duration,
}

impl Rendered {
    /// This rendering and the earlier ones, if they have readers.
    fn held(&self) -> Vec<Weak<Bytes>> {
        let earlier = self.earlier.iter().filter(|it| it.strong_count() > 0).cloned();
        earlier.chain(self.being_read().map(Arc::downgrade)).collect()
    }

    fn being_read(&self) -> Option<&Arc<Bytes>> {
        self.document.as_ref().filter(|it| Arc::strong_count(it) > 1)
    }

    /// Whether one more rendering would let readers hold too much.
    fn must_be_shared(&self) -> bool {
        let held = self.held();
        let bytes: usize = held.iter().filter_map(Weak::upgrade).map(|it| it.len()).sum();
        self.being_read().is_some_and(|own| held.len() > 1 && bytes + own.len() > MAX_BYTES_HELD)
    }
}

impl Default for Cache {
    fn default() -> Self {
        Self { slots: Mutex::default(), renderers: Semaphore::new(MAX_RENDERINGS_AT_ONCE).into() }
    }
}

impl Cache {
    /// The encoded view of a namespace.
    pub(super) async fn get(
        self: &Arc<Self>,
        namespace: Arc<Namespace>,
        view: View,
        encoding: Encoding,
    ) -> Result<Option<Arc<Bytes>>, Status> {
        let wanted = namespace.with_state(|state, _| state.registry.table.version());
        let name = (Arc::clone(&namespace.name), view, encoding);
        let mut latest = self.slot(&name).lock_owned().await;
        if let Some(last) = latest.as_ref().filter(|it| it.from.as_ptr() == &raw const *namespace) {
            if (last.version >= wanted && last.at.elapsed() < MAX_AGE) || last.must_be_shared() {
                return Ok(last.document.clone());
            }
            // Waiting as long as the last rendering took limits a busy list to half of a core.
            sleep_until(last.at + last.took).await;
        }
        let permit = Arc::clone(&self.renderers).acquire_owned().await;
        let cache = Arc::clone(self);
        // It owns the slot's lock, so its work is kept even if this client hangs up.
        let rendering = spawn_blocking(move || {
            let (_permit, began) = (permit, Instant::now());
            let (version, document) = lists::document(&namespace, &name.1);
            let document = document.map(|document| encoding.encode(&document)).transpose()?;
            cache.set_size(&name, document.as_ref().map_or(0, Bytes::len));
            let document = document.map(Arc::new);
            let earlier = latest.as_ref().map(Rendered::held).unwrap_or_default();
            let (from, at, took) = (Arc::downgrade(&namespace), Instant::now(), began.elapsed());
            *latest =
                Some(Rendered { from, version, document: document.clone(), earlier, at, took });
            Ok(document)
        });
        rendering.await.map_err(task_failure)?
    }

    fn slot(&self, name: &CacheKey) -> Arc<tokio::sync::Mutex<Option<Rendered>>> {
        let (mut slots, used_at) = (self.slots.lock(), Instant::now());
        let new = || Slot { latest: Arc::default(), bytes: 0, used_at };
        let slot = slots.entry(name.clone()).or_insert_with(new);
        slot.used_at = used_at;
        let latest = Arc::clone(&slot.latest);
        if slots.len() > MAX_LISTS {
            evict(&mut slots);
        }
        latest
    }

    fn set_size(&self, name: &CacheKey, bytes: usize) {
        let mut slots = self.slots.lock();
        if let Some(slot) = slots.get_mut(name) {
            slot.bytes = bytes;
        }
        evict(&mut slots);
    }
}

/// Drops the least recently used lists. The last one stays, whatever its size.
fn evict(slots: &mut HashMap<CacheKey, Slot>) {
    let mut bytes: usize = slots.values().map(|slot| slot.bytes).sum();
    while (slots.len() > MAX_LISTS || (bytes > MAX_BYTES && slots.len() > 1))
        && let Some((name, slot)) = slots.iter().min_by_key(|(_, slot)| slot.used_at)
    {
        bytes -= slot.bytes;
        slots.remove(&name.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_is_shared_only_while_two_renderings_of_it_have_readers() {
        let render = |bytes, earlier| Rendered {
            from: Weak::new(),
            version: 0,
            document: Some(Arc::new(vec![0; bytes].into())),
            earlier,
            at: Instant::now(),
            took: Duration::ZERO,
        };
        for (bytes, long) in [(MAX_BYTES_HELD, true), (1 << 20, false)] {
            let first = render(bytes, Vec::new());
            let first_reader = first.document.clone();
            assert!(!first.must_be_shared());
            let second = render(bytes, first.held());
            drop(first);
            assert!(!second.must_be_shared());
            let _second_reader = second.document.clone();
            assert_eq!(second.must_be_shared(), long);
            drop(first_reader);
            assert!(!second.must_be_shared());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn past_either_bound_the_lists_asked_for_longest_ago_go() {
        let cache = Cache::default();
        let encoding = Encoding::accepted(&http::HeaderMap::new());
        let name = |n: usize| (n.to_string().into(), View::All, encoding);
        for n in (0..MAX_LISTS).chain([0, MAX_LISTS]) {
            cache.slot(&name(n));
            tokio::time::advance(Duration::from_millis(1)).await;
        }
        let kept = |n| cache.slots.lock().contains_key(&name(n));
        assert!(kept(0) && !kept(1) && kept(2) && kept(MAX_LISTS));
        cache.set_size(&name(2), MAX_BYTES);
        cache.set_size(&name(0), 1);
        assert!(kept(0) && !kept(2) && kept(3));
    }
}
