//! An index of instances by id, as it arrives in a URL's path from a client that does not escape it.

use std::collections::BTreeSet;

use percent_encoding::percent_decode_str;

use super::Key;

/// What arrives of an id that a client did not escape. Node.js also sends `\` as `/`.
pub fn unescaped(id: &str) -> String {
    percent_decode_str(id).decode_utf8_lossy().replace('\\', "/")
}

/// One entry for each instance of its owner.
#[derive(Debug, Default)]
pub(super) struct Ids(BTreeSet<(String, Key)>);

impl Ids {
    pub(super) fn insert(&mut self, key: &Key) {
        self.0.insert(entry(key));
    }

    pub(super) fn remove(&mut self, key: &Key) {
        self.0.remove(&entry(key));
    }

    pub(super) fn find(&self, service: &str, sent: &str) -> impl Iterator<Item = &Key> + use<'_> {
        let first = (sent.trim().to_owned(), Key::new(service, ""));
        let (sent, service) = (first.0.clone(), first.1.service.clone());
        self.0
            .range(first..)
            .take_while(move |(id, key)| {
                *id == sent && (service.is_empty() || key.service == service)
            })
            .map(|(_, key)| key)
    }
}

fn entry(key: &Key) -> (String, Key) {
    (unescaped(key.id()).trim().to_owned(), key.clone())
}
