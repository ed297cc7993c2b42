//! The stored timeline of a namespace. Every change of policies or forces is written with it.

use std::time::SystemTime;

use fuseboard_core::link::Timeline;

use crate::StoreError;
use crate::store::{Op, Store, decode, stored};

const KEY: &str = "timeline";

pub(super) async fn load(store: &dyn Store) -> Result<Timeline, StoreError> {
    let record = store.get(KEY).await?.map(|value| decode::<stored::Timeline>(KEY, value));
    Ok(Timeline::new(record.transpose()?.unwrap_or_default().changes))
}

pub(crate) fn record(timeline: &Timeline) -> Op {
    Op::put(KEY.to_owned(), &stored::Timeline { changes: timeline.changes().to_vec() })
}

pub(crate) fn unix_nanos() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}
