//! Which namespace and which instance a path names.
//!
//! No client library escapes a `/` in an id. Jersey and `eureka-js-client` leave `%20` as it is.
//! The latter and older Spring Cloud releases join the id to the URL as text, so that a `?` or `#`
//! ends the path.

use std::borrow::Cow;

use fuseboard_core::name::DEFAULT_NAMESPACE;
use fuseboard_core::registry::{Key, Registry, unescaped};
use percent_encoding::percent_decode_str;

/// The routes below an instance.
const SUBROUTES: [&str; 2] = ["status", "metadata"];

/// Splits `/eureka[/ns/NAME][/v2]/ROUTE` into the namespace and the route's decoded segments, or
/// returns `None` for a path outside the API. Clients join URLs carelessly, so empty segments do
/// not count. An instance's id is one segment, whatever slashes it holds.
pub(crate) fn split(path: &str) -> Option<(Cow<'_, str>, Vec<Cow<'_, str>>)> {
    let segments = path.strip_prefix("/eureka/")?.split('/').filter(|text| !text.is_empty());
    let mut route = segments.map(decode).peekable();
    let namespace = match route.next_if_eq("ns") {
        Some(_) => route.next()?,
        None => DEFAULT_NAMESPACE.into(),
    };
    route.next_if_eq("v2");
    let mut route: Vec<_> = route.collect();
    let id = match &route[..] {
        [apps, _, _, .., last] if apps == "apps" && SUBROUTES.contains(&&**last) => {
            2..route.len() - 1
        }
        [apps, _, _, ..] if apps == "apps" => 2..route.len(),
        [instances, _, ..] if instances == "instances" => 1..route.len(),
        _ => return Some((namespace, route)),
    };
    // A registration's id is trimmed too.
    let joined = route[id.clone()].join("/").trim().to_owned();
    route.splice(id, [joined.into()]);
    Some((namespace, route))
}

fn decode(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}

/// Refuses an id that some client could not put into a path.
pub(super) fn check_id(id: &str) -> Result<(), String> {
    let sent = unescaped(id);
    let why = if id.contains(['?', '#']) {
        "holds `?` or `#`"
    } else if sent.split('/').any(|part| ["", ".", ".."].contains(&part)) {
        "has a part between slashes that is empty, `.` or `..`"
    } else if sent.rsplit_once('/').is_some_and(|(_, last)| SUBROUTES.contains(&last)) {
        "ends in `/status` or `/metadata`"
    } else {
        return Ok(());
    };
    Err(format!("instanceId: {id:?} {why}, so clients could not renew it; choose another id"))
}

/// The instance, registered or absent, that an id from a path stands for. `app` may be `""` for any.
pub(super) fn resolve(registry: &Registry, app: &str, id: &str) -> Key {
    let exact = Key::new(app, id);
    if registry.known(&exact).is_some() {
        return exact;
    }
    let same = registry.sent_as(app, &unescaped(id)).find(|key| key.id() == id);
    let alike =
        || registry.sent_as(app, &id.replace('\\', "/")).find(|key| key.id().contains(['%', '\\']));
    same.or_else(alike).cloned().unwrap_or(exact)
}
