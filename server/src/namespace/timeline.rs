//! The stored timeline of a namespace. Every change of policies or forces is written with it.

use std::time::SystemTime;

use fuseboard_core::link::Timeline;
use prost_types::Timestamp;

use crate::StoreError;
use crate::store::{Op, Store, decode, stored};

const KEY: &str = "timeline";

/// A namespace without a stored timeline starts one at the latest of the `dates` of its changes.
pub(super) async fn load(store: &dyn Store, dates: Vec<Timestamp>) -> Result<Timeline, StoreError> {
    let Some(value) = store.get(KEY).await? else {
        let dates = dates.into_iter().filter_map(|date| SystemTime::try_from(date).ok());
        return Ok(Timeline::new(dates.max().map(nanos).into_iter().collect()));
    };
    Ok(Timeline::new(decode::<stored::Timeline>(KEY, value)?.changes))
}

pub(crate) fn record(timeline: &Timeline) -> Op {
    Op::put(KEY.to_owned(), &stored::Timeline { changes: timeline.changes().to_vec() })
}

pub(crate) fn unix_nanos() -> u64 {
    nanos(SystemTime::now())
}

fn nanos(date: SystemTime) -> u64 {
    date.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}
