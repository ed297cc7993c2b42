//! Long lists are filtered and cut here, so that a browser only ever gets a screenful.

use serde::{Deserialize, Serialize};
use tonic::Status;

/// What a page's address says.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct ListQuery {
    pub(super) name: String,
    filter: String,
    offset: usize,
}

pub(super) const ROWS: usize = 50;

#[derive(Serialize)]
pub(super) struct Listing<T> {
    pub(super) rows: Vec<T>,
    offset: usize,
    size: usize,
    matching: usize,
    total: usize,
}

impl ListQuery {
    /// Up to `size` of the items whose `text` has every word of the filter, in any letter case.
    pub(super) fn page<T>(
        &self,
        mut items: Vec<T>,
        size: usize,
        text: impl Fn(&T) -> String,
    ) -> Listing<T> {
        let total = items.len();
        for word in self.filter.to_lowercase().split_whitespace() {
            items.retain(|item| text(item).to_lowercase().contains(word));
        }
        let matching = items.len();
        // A list may shrink while somebody looks at its end.
        let offset = self.offset.min(matching.saturating_sub(1) / size * size);
        let rows = items.into_iter().skip(offset).take(size).collect();
        Listing { rows, offset, size, matching, total }
    }
}

impl<T> Listing<T> {
    pub(super) fn map<U>(self, view: impl FnMut(T) -> U) -> Listing<U> {
        let Self { rows, offset, size, matching, total } = self;
        Listing { rows: rows.into_iter().map(view).collect(), offset, size, matching, total }
    }
}

/// A paged call's items, and the rest of its last answer. `page` also gives the next page's token.
pub(super) async fn all_pages<T, Rest, Page>(
    page: impl Fn(String) -> Page,
) -> Result<(Vec<T>, Rest), Status>
where
    Page: Future<Output = Result<(Vec<T>, Rest, String), Status>>,
{
    let (mut all, mut token) = (Vec::new(), String::new());
    loop {
        let (items, rest, next) = page(token).await?;
        all.extend(items);
        if next.is_empty() {
            return Ok((all, rest));
        }
        token = next;
        // A call in process never waits, and agents' reports need this thread too.
        tokio::task::yield_now().await;
    }
}
