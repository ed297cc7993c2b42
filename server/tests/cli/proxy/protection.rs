//! A proxy keeps its protection when its server comes back with the wrong data, or not at all, and
//! when nobody reads its log.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::{fs, io};

use fuseboard_agent::Agent;
use fuseboard_agent::registry::Registration;

use super::rig::{Dependency, Sidecar, exchange};
use crate::harness::{Process, Site, assert_has, eventually};

const ONE_AN_HOUR: &str =
    "policies: { payments: { rate_limit: { limit: 1, per: 1h, scope: agent } } }";

fn is_refused_by(proxy: &Sidecar, guard: &str) -> bool {
    proxy.get("/").contains(&format!("fuseboard-refused: {guard}"))
}

/// The warning of `status` that holds `text`, once there is one.
fn warning(site: &Site, text: &str) -> String {
    eventually("the server warns", || site.run("status").stderr.contains(text));
    assert_has(&site.run("agents").stderr, text);
    site.json("status")["warnings"][0].as_str().unwrap().to_owned()
}

fn copy(site: &Site, from: &str, to: &str) {
    let copied = Command::new("cp").args(["-R", from, to]).current_dir(&site.folder).status();
    assert!(copied.unwrap().success());
}

#[test]
fn an_empty_store_replaces_no_policy_or_force_until_it_has_a_revision() {
    let ((site, server), upstream) = (Site::serving(), Dependency::start());
    site.apply(ONE_AN_HOUR);
    site.ok("force payments open --forever");
    let proxy = Sidecar::start(&site, &upstream.address, "");
    eventually("the force acts", || is_refused_by(&proxy, "breaker_open"));
    server.kill();

    let server = site.serve("--data empty");
    proxy.process.stderr.find("this agent keeps its own policies");
    assert_has(&warning(&site, "new store without policies"), "revision 1 and 1 force");
    assert_has(&site.ok("agents"), "it keeps revision 1");
    let page = exchange(&site.address, "GET /api/warnings HTTP/1.1\nhost: localhost", "");
    assert_has(&page, "new store without policies");
    assert!(is_refused_by(&proxy, "breaker_open"));

    // A force on the new store acts, and the policies stay.
    site.ok("force payments disabled --forever");
    eventually("the limit acts", || is_refused_by(&proxy, "rate_limit"));

    // So they do in the cache.
    proxy.process.signal("TERM");
    let proxy = Sidecar::start(&site, &upstream.address, "");
    warning(&site, "new store without policies");
    eventually("the limit acts again", || is_refused_by(&proxy, "rate_limit"));

    // The kept force is back when the new one goes.
    site.ok("reset payments");
    eventually("the kept force acts", || is_refused_by(&proxy, "breaker_open"));

    site.write("other.yaml", "policies: { mail: {} }");
    site.ok("apply other.yaml --wait");
    assert!((0..5).all(|_| proxy.works()));
    assert_eq!(site.json("status")["warnings"], serde_json::json!([]));
    drop(server);
}

#[test]
fn a_copy_from_before_the_last_start_is_refused_until_it_is_accepted() {
    let ((site, server), upstream) = (Site::serving(), Dependency::start());
    site.apply("policies: { payments: { timeout: 5s } }");
    server.signal("TERM");
    copy(&site, "fuseboard-data", "copy");
    let server = site.serve("");
    let proxy = Sidecar::start(&site, &upstream.address, "--service checkout");
    site.ok("force payments open --forever");
    eventually("the force acts", || is_refused_by(&proxy, "breaker_open"));
    server.kill();

    let _server = site.serve("--data copy");
    assert_has(&warning(&site, "refused by 1 agent"), "`fuseboard accept`");
    assert_has(&site.ok("agents"), "an earlier state of its store");
    let metrics = exchange(&site.address, "GET /metrics HTTP/1.1\nhost: localhost", "");
    assert_has(&metrics, "fuseboard_agents_not_following{namespace=\"default\"} 1");

    // Neither a later revision there nor a restart from the cache makes up for the lost force.
    site.write("later.yaml", "policies: { payments: { timeout: 6s } }");
    let waited = site.run("apply later.yaml --wait");
    assert_eq!(waited.code, Some(1));
    assert_has(&waited.stderr, "checkout");
    assert!(is_refused_by(&proxy, "breaker_open"));
    let restarted = Sidecar::start(&site, &upstream.address, "--service checkout");
    warning(&site, "refused by 2 agents");
    assert!(is_refused_by(&restarted, "breaker_open"));

    site.ok("accept --wait --message 'The disk failed'");
    assert!(proxy.works() && restarted.works());
    assert_has(&site.ok("history"), "accepted as the current state: The disk failed");
}

#[test]
fn a_restart_without_the_server_has_policies_and_instances_from_a_private_cache() {
    let ((site, server), upstream) = (Site::serving(), Dependency::start());
    site.apply(ONE_AN_HOUR);
    let address: std::net::SocketAddr = upstream.address.parse().unwrap();
    let agent = Agent::builder("payments").server(site.url()).namespace("default").no_cache();
    let listing = agent.start().unwrap().register(Registration::new(address.ip(), address.port()));
    listing.as_ref().unwrap().up();
    eventually("it is registered", || site.ok("instances payments").contains(" up "));
    let start = |service: &str| {
        let route = "--listen 127.0.0.1:0 --to fuseboard://payments --resource payments";
        Sidecar::ready(site.spawn(&format!("proxy {route} --service {service}")))
    };
    let first = start("checkout");
    eventually("a call works", || first.works());
    first.process.signal("TERM");
    server.kill();

    let second = start("checkout");
    assert!(second.works() && is_refused_by(&second, "rate_limit"));
    assert!(!is_refused_by(&start("another"), "rate_limit"));

    let folder = site.folder.path().join("cache/fuseboard");
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&folder), 0o700);
    assert!(fs::read_dir(folder).unwrap().all(|file| mode(&file.unwrap().path()) == 0o600));
}

#[test]
fn a_cache_can_be_moved_or_turned_off_and_an_unwritable_one_is_logged_once() {
    let (site, _server) = Site::serving();
    site.write("a-file", "");
    for (run, folder) in ["moved", "off", "a-file/below"].into_iter().enumerate() {
        let mut command = site.command("proxy --listen 127.0.0.1:0 --resource payments");
        command.args(["--to", &site.url()]).env("FUSEBOARD_CACHE_DIR", folder);
        let proxy = Sidecar::ready(Process::start(command));
        eventually("it connects", || site.ok("agents").contains("proxy"));
        for change in 0..3 {
            site.write("p.yaml", &format!("policies: {{ p{run}{change}: {{}} }}"));
            site.ok("apply p.yaml --wait");
        }
        let log = proxy.process.signal("TERM").stderr;
        assert_eq!(log.matches("cache").count().min(1), usize::from(run == 2), "{log}");
        assert!(log.matches("cannot be written").count() <= 1, "{log}");
    }
    let exists = |name| site.folder.path().join(name).exists();
    assert_eq!(["moved", "off", "cache"].map(exists), [true, false, false]);
}

#[test]
fn nothing_waits_for_a_log_that_nobody_reads_and_dropped_lines_are_counted() {
    let site = Site::new();
    let (unread, stderr) = io::pipe().unwrap();
    let mut command = site.command("serve --log-level debug");
    command.stderr(stderr);
    let server = Process::start(command);
    server.stdout.find("listening on");
    // Each connection that ends in the middle of a request is logged.
    let dropped = || {
        for _ in 0..500 {
            let mut socket = std::net::TcpStream::connect(&site.address).unwrap();
            io::Write::write_all(&mut socket, b"GET / HTTP/1.1\r\n").unwrap();
        }
        let request = "GET /metrics HTTP/1.1\nhost: localhost";
        let metrics = exchange(&site.address, request, "");
        assert_has(&metrics, "\nfuseboard_log_lines_dropped_total ");
        !metrics.contains("\nfuseboard_log_lines_dropped_total 0\n")
    };
    eventually("lines are dropped", dropped);
    site.apply(ONE_AN_HOUR);

    let mut lines = io::BufRead::lines(io::BufReader::new(unread));
    assert!(lines.any(|line| line.unwrap().contains("log lines were dropped")));
}

#[test]
fn a_store_of_format_1_is_dated_by_its_latest_change() {
    let ((site, server), upstream) = (Site::serving(), Dependency::start());
    site.apply(ONE_AN_HOUR);
    let _proxy = Sidecar::start(&site, &upstream.address, "");
    eventually("it connects", || site.json("agents")["agents"][0]["revision"] == 1);
    server.kill();
    copy(&site, crate::backups::fixture("format-1/store").to_str().unwrap(), "old");
    let _server = site.serve("--data old");
    let warning = warning(&site, "another, older store");
    assert_eq!(warning.matches(" of 20").count(), 2, "both states have a date: {warning}");
}
