//! `fuseboard proxy`: the sidecar's options and routes file.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use fuseboard::proxy::{Origin, Proxy, Route};
use serde::Deserialize;

use crate::cli::connection::ClientOptions;
use crate::cli::input::{self, Input};
use crate::cli::logging::Logging;
use crate::cli::{output, policy_files, process, values};

const MAX_ROUTES_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
#[command(override_usage = "fuseboard proxy --listen <ADDR> --to <URL> --resource <NAME> [OPTIONS]
       fuseboard proxy --routes <FILE> [OPTIONS]")]
#[command(after_help = "Examples:
  fuseboard proxy --listen 127.0.0.1:9001 --to http://payments:8080 --resource payments
  fuseboard proxy --listen 127.0.0.1:9002 --to fuseboard://stock --resource stock
  fuseboard proxy --routes routes.yaml --service checkout")]
pub(crate) struct Args {
    #[command(flatten)]
    route: OneRoute,
    /// A YAML file of several dependencies, in place of the options above
    #[arg(long, value_name = "FILE", conflicts_with = "OneRoute")]
    routes: Option<PathBuf>,
    /// The calling service, as policies and operators know it
    #[arg(long, env = "FUSEBOARD_SERVICE", value_name = "NAME")]
    #[arg(default_value = "proxy", value_parser = values::name)]
    service: String,
    /// A policy file that holds until the server says otherwise, key by key
    #[arg(long, value_name = "FILE")]
    defaults: Option<PathBuf>,
    /// How long calls under way may take to finish after SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "25s", value_parser = values::duration)]
    drain: Duration,
    /// Listen beyond loopback, so that anyone who can connect may call the dependency
    #[arg(long)]
    insecure: bool,
    #[command(flatten)]
    logging: Logging,
    #[command(flatten)]
    client: ClientOptions,
}

#[derive(clap::Args)]
struct OneRoute {
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDR", value_parser = values::listen_address)]
    #[arg(required_unless_present = "routes")]
    listen: Option<SocketAddr>,
    /// The dependency, as http://HOST:PORT, https://HOST:PORT or fuseboard://SERVICE
    #[arg(long, value_name = "URL", required_unless_present = "routes")]
    to: Option<Origin>,
    /// The dependency's name in policies
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    #[arg(required_unless_present = "routes")]
    resource: Option<String>,
    /// Guard each HTTP or gRPC method as a resource of its own, below that name
    #[arg(long)]
    per_method: bool,
    /// A PEM file of authorities to trust beside the system's
    #[arg(long, value_name = "FILE")]
    upstream_ca_file: Option<PathBuf>,
    /// Speak only HTTP/2 to the dependency, as gRPC calls always do
    #[arg(long)]
    upstream_http2: bool,
}

impl OneRoute {
    fn complete(self) -> Option<Route> {
        Some(Route {
            listen: self.listen?,
            to: self.to?,
            resource: self.resource?,
            per_method: self.per_method,
            upstream_ca: self.upstream_ca_file,
            upstream_http2: self.upstream_http2,
        })
    }
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let routes = match &args.routes {
        Some(path) => load_routes(path)?,
        None => vec![args.route.complete().context("give --listen, --to and --resource")?],
    };
    for Route { listen, resource, .. } in &routes {
        ensure!(
            args.insecure || listen.ip().to_canonical().is_loopback(),
            "{listen} is not a loopback address, and anyone who reaches it could call `{resource}`\n\
             Listen on 127.0.0.1, or add --insecure if only trusted hosts can reach it."
        );
    }
    let mut agent = args.client.agent(&args.service);
    if let Some(path) = args.defaults {
        let (defaults, _) = policy_files::load_complete(&[path])?;
        agent = agent.defaults(output::yaml(&defaults)?);
    }
    let _flush = args.logging.start()?;
    if let Err(error) = process::raise_open_files() {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
    let stop = process::stop_signal()?;
    let agent = agent.start()?;
    let proxy = Proxy::start(&agent, &routes).await?;
    for addr in proxy.addrs() {
        // The service needs its proxy whether or not anybody reads this line.
        let _ = output::print(format_args!("listening on {addr}"));
    }
    proxy.serve(args.drain, stop).await;
    agent.shutdown().await;
    Ok(())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RoutesFile {
    routes: Vec<RouteEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RouteEntry {
    resource: String,
    listen: String,
    to: String,
    #[serde(default)]
    per_method: bool,
    upstream_ca: Option<PathBuf>,
    #[serde(default)]
    upstream_http2: bool,
}

impl RouteEntry {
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
fn load_routes(path: &Path) -> anyhow::Result<Vec<Route>> {
    let Input { origin, text, is_lossy } = input::read(path, "a routes file", MAX_ROUTES_BYTES)?;
    ensure!(!is_lossy, "{origin}: this is not UTF-8 text; save it as UTF-8");
    let file: RoutesFile = serde_saphyr::from_str(&text)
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
