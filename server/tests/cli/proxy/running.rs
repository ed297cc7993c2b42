//! The proxy as a process: its settings, its routes and its end.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use super::rig::{Dependency, Sidecar, get, next_address, rest, send};
use crate::harness::{Site, assert_has, eventually};

#[test]
fn a_call_that_streams_both_ways_outlasts_sigterm() {
    let (site, dependency) = (Site::new(), Dependency::start());
    let proxy = Sidecar::start(&site, &dependency.address, "--drain 1h");
    let head = "POST /echo HTTP/1.1\ntransfer-encoding: chunked";
    let mut call = send(&proxy.address, head, "6\r\nfirst\n\r\n");
    assert!(BufReader::new(&call).lines().any(|line| line.unwrap() == "first"));

    proxy.process.send("TERM");
    eventually("the port closes", || TcpStream::connect(&proxy.address).is_err());
    call.write_all(b"4\r\nlast\r\n0\r\n\r\n").unwrap();
    assert_has(&rest(call), "last\r\n0\r\n\r\n");
    assert_eq!(proxy.process.wait().code, Some(0));
}

#[test]
fn a_call_that_never_ends_does_not_outlast_the_drain() {
    let (site, dependency) = (Site::new(), Dependency::start());
    let proxy = Sidecar::start(&site, &dependency.address, "--drain 50ms");
    let call = send(&proxy.address, "GET /hang HTTP/1.1", "");
    eventually("the call arrives", || dependency.calls() == 1);
    assert_eq!(proxy.process.signal("TERM").code, Some(0));
    assert_eq!(rest(call), "");
}

#[test]
fn the_manuals_routes_file_serves_each_dependency_on_its_own_address() {
    let (site, payments, stock) = (Site::new(), Dependency::start(), Dependency::start());
    let manual = include_str!("../../../../docs/proxy.md");
    let routes = manual.split("```").find_map(|block| block.strip_prefix("yaml\nroutes:")).unwrap();
    let routes = routes
        .replace(":9001", ":0")
        .replace(":9002", ":0")
        .replace("payments.internal:8080", &payments.address)
        .replace("stock.internal:50051", &stock.address);
    site.write("routes.yaml", &format!("\u{feff}routes:{routes}").replace('\n', "\r\n"));
    let proxy = site.spawn("proxy --routes routes.yaml");
    for dependency in [payments, stock] {
        assert_has(&get(&next_address(&proxy), "/"), &dependency.address);
    }
}

#[test]
fn a_setting_that_cannot_work_is_refused_with_its_cause() {
    let (site, spare) = (Site::new(), Site::new());
    let at = &spare.address;
    site.write("empty.pem", "");
    site.write("defaults.yaml", "policies:\n  payments: { timeout: 5 }");
    for (code, options, cause) in [
        (2, String::new(), "--to <URL>".to_owned()),
        (2, format!("--to {at}"), "http://HOST:PORT".into()),
        (2, format!("--to http://me:secret@{at}"), "password".into()),
        (2, "--to http://127.0.0.1:99999".into(), "port".into()),
        (2, "--to fuseboard://stock:80".into(), "a service has no port".into()),
        (2, "--routes routes.yaml".into(), "cannot be used with".into()),
        (1, format!("--to http://{at}"), format!("{at} is the proxy's own address")),
        (1, format!("--to http://{at} --upstream-ca-file empty.pem"), "not https".into()),
        (1, format!("--to https://{at} --upstream-ca-file empty.pem"), "no PEM certificate".into()),
        (1, format!("--to http://{at} --defaults defaults.yaml"), "defaults.yaml:2".into()),
    ] {
        let command = format!("proxy --listen {at} --resource payments {options}");
        assert_has(&site.fails(code, &command), &cause);
    }
    let route = format!("{{ resource: a, listen: '{at}', to: '{}' }}", site.url());
    for (routes, cause) in [
        (String::new(), "`routes` is empty"),
        (route.replace("to:", "too:"), "unknown field `too`"),
        (route.replace("http:", "ftp:"), "route 1: to: write it as"),
        (format!("{route}, {route}"), "route 2: an earlier route listens on"),
    ] {
        site.write("routes.yaml", &format!("routes: [{routes}]"));
        assert_has(&site.fails(1, "proxy --routes routes.yaml"), cause);
    }
}
