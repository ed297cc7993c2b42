//! Ten proxies that share one breaker.

use super::rig::{Dependency, Sidecar};
use crate::harness::{Process, Site, assert_has, eventually};

const REFUSED: &str = "fuseboard-refused: breaker_open";

fn fleet(open_for: &str, upstreams: [&str; 10]) -> (Site, Process, [Sidecar; 10]) {
    let (site, server) = Site::serving();
    let breaker = format!("{{ window_calls: 20, minimum_calls: 10, open_for: {open_for} }}");
    site.apply(&format!("policies: {{ payments: {{ breaker: {breaker} }} }}"));
    let proxies = upstreams.map(|upstream| Sidecar::spawn(&site, upstream, "")).map(Sidecar::ready);
    eventually("the server knows the callers", || site.status("payments")["callers"] == 10);
    (site, server, proxies)
}

#[test]
fn ten_proxies_trip_together_and_recover_together() {
    let dependency = Dependency::start();
    let (site, _server, proxies) = fleet("2s", [&dependency.address; 10]);
    assert!(proxies.iter().all(Sidecar::works));
    let watch = site.spawn("watch payments -o json");
    watch.stdout.find("closed");

    dependency.set_failing(true);
    let (busy, idle) = proxies.split_at(8);
    eventually("the fleet trips", || {
        assert!(!busy.iter().any(Sidecar::works));
        site.status("payments")["state"] != "closed"
    });
    // These two make too few calls to open a breaker of their own.
    for proxy in idle {
        assert!((0..8).any(|_| {
            eventually("the fleet is open", || site.status("payments")["state"] == "open");
            proxy.get("/").contains(REFUSED)
        }));
    }
    assert_has(&watch.stdout.next(), "tripped");

    dependency.set_failing(false);
    eventually("every proxy lets calls through", || {
        proxies.iter().filter(|proxy| proxy.works()).count() == 10
    });
    watch.stdout.find("probes_succeeded");
    assert_eq!(site.status("payments")["state"], "closed");
}

#[test]
fn three_proxies_whose_upstream_is_dead_do_not_disturb_the_other_seven() {
    let (dependency, dead) = (Dependency::start(), Site::new());
    let mut upstreams = [dependency.address.as_str(); 10];
    upstreams[..3].fill(&dead.address);
    let (site, _server, proxies) = fleet("1h", upstreams);
    let (cut_off, healthy) = proxies.split_at(3);

    eventually("the three stop calling, and the server knows it", || {
        assert!(healthy.iter().all(Sidecar::works));
        let refusing = cut_off.iter().filter(|proxy| proxy.get("/").contains(REFUSED)).count();
        refusing == 3 && site.status("payments")["locally_open"] == 3
    });
    for _ in 0..20 {
        assert!(healthy.iter().all(Sidecar::works));
    }
    assert_eq!(site.status("payments")["state"], "closed");
}
