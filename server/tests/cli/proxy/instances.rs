//! A proxy in front of a service in the registry.

use std::net::SocketAddr;

use fuseboard_agent::Agent;
use fuseboard_agent::registry::Registration;
use tonic::Code;
use tonic::transport::Endpoint;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use super::rig::{Dependency, Sidecar, exchange};
use crate::harness::{Site, assert_has, eventually};

fn agent(site: &Site) -> Agent {
    Agent::builder("payments").no_cache().server(site.url()).namespace("default").start().unwrap()
}

fn at(address: &str) -> Registration {
    let address: SocketAddr = address.parse().unwrap();
    Registration::new(address.ip(), address.port())
}

fn sidecar(site: &Site, to: &str) -> Sidecar {
    Sidecar::ready(site.spawn(&format!("proxy --listen 127.0.0.1:0 --to {to} --resource payments")))
}

#[test]
fn http_calls_are_spread_and_retried_elsewhere_with_or_without_the_server() {
    let (site, server) = Site::serving();
    site.apply("policies: { payments: { retry: { max_attempts: 2, wait: 1ms, budget: off } } }");
    let proxy = sidecar(&site, "fuseboard://Payments/v2");
    eventually("it hears of no instance", || proxy.get("/").contains("none is registered"));
    assert_has(&proxy.get("/"), "HTTP/1.1 502");

    let (agent, both) = (agent(&site), [Dependency::start(), Dependency::start()]);
    let listings = both.each_ref().map(|it| agent.register(at(&it.address)).unwrap());
    listings.iter().for_each(|listing| listing.up());
    eventually("both get calls", || proxy.works() && both.iter().all(|it| it.calls() > 0));
    assert_has(&proxy.get("/a?b"), "GET /v2/a?b");
    let moved = format!("GET /moved HTTP/1.1\nx-to: http://{}/v2/new", both[1].address);
    both[0].set_failing(true);
    assert_has(&exchange(&proxy.address, &moved, ""), "location: /new");

    server.kill();
    assert!((0..30).all(|_| proxy.works()));
}

#[test]
fn an_instance_with_tls_gets_no_plain_request() {
    let (site, _server) = Site::serving();
    let (proxy, plain) = (sidecar(&site, "fuseboard://payments"), Dependency::start());
    let listing = agent(&site).register(at(&plain.address).tls()).unwrap();
    listing.up();
    eventually("it is called", || !proxy.get("/").contains("no instance"));
    assert_has(&proxy.get("/"), "HTTP/1.1 502");
    assert_eq!(plain.calls(), 0);
}

#[test]
fn grpc_calls_reach_an_instance() {
    let (site, _server) = Site::serving();
    let proxy = sidecar(&site, "fuseboard://payments");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let check = || {
        runtime.block_on(async {
            let endpoint = Endpoint::from_shared(format!("http://{}", proxy.address)).unwrap();
            HealthClient::new(endpoint.connect_lazy()).check(HealthCheckRequest::default()).await
        })
    };
    assert_eq!(check().unwrap_err().code(), Code::Unavailable);
    // The server's own health service stands in for a gRPC dependency.
    let listing = agent(&site).register(at(&site.address)).unwrap();
    listing.up();
    eventually("the instance answers", || check().is_ok());
}
