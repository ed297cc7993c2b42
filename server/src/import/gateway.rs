//! Spring Cloud Gateway's filters, which name the breakers and commands that guard its routes.

use std::collections::{BTreeMap, BTreeSet};

use super::source::{Setting, Source, relaxed, unindexed};
use super::values::text;

/// Each filter of this `kind`, with the name that it guards calls under, if the file shows one.
///
/// A filter without a name takes its route's id, so a default filter comes once for each route.
pub(super) fn filters<'a>(source: &'a Source, kind: &str) -> Vec<(&'a Setting, Option<String>)> {
    let keys: BTreeMap<String, &Setting> =
        source.settings.iter().map(|it| (relaxed(&it.key), it)).collect();
    let value = |key: &str| source.refinement(keys.get(key).copied(), text);
    let (mut found, mut gateways) = (Vec::new(), BTreeSet::new());
    for (key, &setting) in &keys {
        let Some((_, argument)) = setting.gateway_filter().filter(|it| it.0 == kind) else {
            continue;
        };
        let filter = key.trim_end_matches(".name");
        let (parent, list) = unindexed(filter).rsplit_once('.').unwrap_or_default();
        let short = source.expand(argument).ok().filter(|name| !name.is_empty());
        let name = short.or_else(|| value(&format!("{filter}.args.name")));
        if name.is_some() || list != "defaultfilters" {
            found.push((setting, name.or_else(|| value(&format!("{parent}.id")))));
        } else if gateways.insert(parent) {
            let routes = format!("{parent}.routes");
            let below = keys.range(routes.clone()..).map(|(key, _)| key);
            let ids = below
                .take_while(|key| key.starts_with(&routes))
                .filter(|key| key.strip_suffix(".id").map(unindexed) == Some(routes.as_str()));
            let before = found.len();
            found.extend(ids.map(|key| (setting, value(key))));
            if found.len() == before {
                found.push((setting, None));
            }
        }
    }
    found
}
