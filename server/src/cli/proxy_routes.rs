//! The routes file, with which one proxy serves several dependencies.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use serde::Deserialize;

use super::input::{self, Input};
use super::values;
use fuseboard::proxy::Route;

const MAX_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    routes: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    resource: String,
    listen: String,
    to: String,
    #[serde(default)]
    per_method: bool,
    upstream_ca: Option<PathBuf>,
    #[serde(default)]
    upstream_http2: bool,
}

impl Entry {
    fn check(self, folder: &Path) -> anyhow::Result<Route> {
        Ok(Route {
            resource: values::name(&self.resource).context("resource")?,
            listen: values::listen_address(&self.listen).context("listen")?,
            to: self.to.parse().context("to")?,
            per_method: self.per_method,
            upstream_ca: self.upstream_ca.map(|path| folder.join(path)),
            upstream_http2: self.upstream_http2,
        })
    }
}

/// The routes in the file's order. Paths in it start from its own folder.
pub(crate) fn load(path: &Path) -> anyhow::Result<Vec<Route>> {
    let Input { origin, text, damaged } = input::read(path, "a routes file", MAX_BYTES)?;
    ensure!(!damaged, "{origin}: this is not UTF-8 text; save it as UTF-8");
    let file: File = serde_saphyr::from_str(&text)
        .map_err(|error| anyhow!("{origin}: {}", error.without_snippet()))?;
    ensure!(!file.routes.is_empty(), "{origin}: `routes` is empty");
    let folder = path.parent().unwrap_or(Path::new(""));
    let mut routes: Vec<Route> = Vec::new();
    for (number, entry) in (1..).zip(file.routes) {
        let route = entry.check(folder).with_context(|| format!("{origin}: route {number}"))?;
        ensure!(
            route.listen.port() == 0 || routes.iter().all(|other| other.listen != route.listen),
            "{origin}: route {number}: an earlier route listens on {}; each needs its own address",
            route.listen
        );
        routes.push(route);
    }
    Ok(routes)
}
