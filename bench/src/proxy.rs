//! The proxy beside nginx. Each has one core; wrk and the upstream share another.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::process::Command;

use crate::process::{ServerProcess, free_address, fuseboard};
use crate::samples::Samples;

const PROXY_CORE: &str = "1";
const OTHER_CORE: &str = "0";
const CONNECTIONS: &str = "64";
const ROUNDS: usize = 11;
const SECONDS: u32 = 1;
const POLICY: &str = "policies: { shop: { timeout: 2s, breaker: {} } }";

pub(crate) async fn run() -> anyhow::Result<()> {
    println!("Small answers through a proxy on one core, over {CONNECTIONS} connections:");
    let folder = tempfile::tempdir()?;
    let answer = format!("return 200 '{}';", "x".repeat(100));
    let (_upstream, upstream) = nginx(folder.path(), OTHER_CORE, "", &answer).await?;
    let pool = format!(
        "upstream shop {{ server {upstream}; keepalive 256; keepalive_requests 1000000000; }}"
    );
    let pass = "proxy_pass http://shop; proxy_http_version 1.1; proxy_set_header Connection '';";
    let (peer, _) = nginx(folder.path(), PROXY_CORE, &pool, pass).await?;

    let server = ServerProcess::server()?;
    server.apply(POLICY).await?;
    let mut program = pinned(PROXY_CORE);
    program.arg(fuseboard()?).args(["proxy", "--listen", "127.0.0.1:0", "--resource", "shop"]);
    program.args(["--to", &format!("http://{upstream}"), "--server", &server.url]);
    program.args(["--log-level", "warn"]);
    let ours = ServerProcess::start(program)?;

    // For each, the time from one answer to the next, and the proxy's processor time for one.
    let mut figures: [[Samples; 2]; 2] = Default::default();
    for _ in 0..ROUNDS {
        for (proxy, [gaps, costs]) in [&ours, &peer].into_iter().zip(&mut figures) {
            let before = proxy.processor_time()?;
            let (requests, rate) = wrk(&proxy.url).await?;
            gaps.add(Duration::from_secs(1).div_f64(rate));
            costs.add(proxy.processor_time()?.saturating_sub(before) / requests);
        }
    }
    for (name, [gaps, costs]) in ["Fuseboard:", "nginx:    "].into_iter().zip(&figures) {
        let (rate, cost) = (1.0 / gaps.percentile(50).as_secs_f64(), costs.percentile(50));
        println!("  {name} {rate:.0} requests a second, {cost:.1?} of its core each");
    }
    println!("  {:.2} times nginx's requests a second", figures[1][0].ratio_to(&figures[0][0]));
    Ok(())
}

fn pinned(core: &str) -> std::process::Command {
    let mut program = std::process::Command::new("taskset");
    program.args(["--cpu-list", core]);
    program
}

/// One process that logs no requests and closes no connections, and the address that it serves.
async fn nginx(
    folder: &Path,
    core: &str,
    upstreams: &str,
    location: &str,
) -> anyhow::Result<(ServerProcess, SocketAddr)> {
    let address = free_address()?;
    let scratch = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|module| format!("{module}_temp_path {module};"))
        .concat();
    let text = format!(
        "daemon off; master_process off; pid nginx.pid;
         events {{ worker_connections 1024; }}
         http {{
           access_log off; keepalive_requests 1000000000; {scratch} {upstreams}
           server {{ listen {address}; location / {{ {location} }} }}
         }}"
    );
    let file = folder.join(format!("{}.conf", address.port()));
    fs::write(&file, text)?;
    let mut program = pinned(core);
    program.args(["nginx", "-e", "stderr", "-p", ".", "-c"]).arg(file);
    Ok((ServerProcess::start_at(program, address).await?, address))
}

/// How many requests were answered, and how many a second. All must succeed.
async fn wrk(url: &str) -> anyhow::Result<(u32, f64)> {
    let mut program = Command::from(pinned(OTHER_CORE));
    program.args(["wrk", "-t1", "-c", CONNECTIONS, "-d", &SECONDS.to_string(), url]);
    let output = program.output().await.context("cannot run taskset")?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    let clean = !text.contains("Non-2xx") && !text.contains("Socket errors");
    ensure!(output.status.success() && clean, "wrk failed: {text}");
    let requests = text.lines().find_map(|line| line.split_once(" requests in "));
    let rate = text.lines().find_map(|line| line.strip_prefix("Requests/sec:"));
    let ((requests, _), rate) = requests.zip(rate).with_context(|| format!("wrk said: {text}"))?;
    Ok((requests.trim().parse()?, rate.trim().parse()?))
}
