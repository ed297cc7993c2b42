//! A server that starts while etcd is away, or is not as its settings expect.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tonic::Status;

use super::rig::{Etcd, is_serving};
use crate::harness::{Process, Site, assert_has, eventually};
use crate::ledger::RUNTIME;

fn serve_as_root(site: &Site, etcd: &Etcd, password: &str) -> Process {
    site.write("password", password);
    site.serve(&format!("--etcd {} --etcd-user root --etcd-password-file password", etcd.urls()))
}

fn enable_authentication(etcd: &Etcd, password: &str) {
    etcd.call("auth/user/add", json!({"name": "root", "password": password})).unwrap();
    etcd.call("auth/user/grant", json!({"user": "root", "role": "root"})).unwrap();
    etcd.call("auth/enable", json!({})).unwrap();
}

#[test]
#[ignore = "needs etcd"]
fn a_server_waits_for_an_etcd_that_is_away_and_can_be_stopped_meanwhile() {
    let mut etcd = Etcd::new(1, "http", "");
    let sites = [Site::new(), Site::new()];
    let [waiting, stopped] =
        sites.each_ref().map(|site| site.spawn(&format!("serve --etcd {}", etcd.urls())));
    for (server, site) in [&waiting, &stopped].into_iter().zip(&sites) {
        server.stdout.find("listening on");
        assert_has(&server.stderr.find("waiting for etcd"), &etcd.urls());
        eventually("health says that it is not serving", || !is_serving(site));
    }
    assert_eq!(stopped.signal("TERM").code, Some(0));

    etcd.run(&[]);
    eventually("it joins", || is_serving(&sites[0]));
    sites[0].apply("policies: { db: {} }");
}

#[test]
#[ignore = "needs etcd"]
fn a_user_is_unused_until_authentication_is_turned_on() {
    let (etcd, site) = (Etcd::start(1), Site::new());
    let _server = serve_as_root(&site, &etcd, "secret");
    site.apply("policies: { db: {} }");
    enable_authentication(&etcd, "secret");
    assert_has(&etcd.call("kv/range", json!({"key": "AA=="})).unwrap_err(), "user name is empty");
    eventually("it logs in", || site.run("force db open --forever").code == Some(0));
}

#[test]
#[ignore = "needs etcd"]
fn the_watch_resumes_after_etcd_has_forgotten_its_token() {
    let (mut etcd, site) = (Etcd::start(1), Site::new());
    enable_authentication(&etcd, "secret");
    let _server = serve_as_root(&site, &etcd, "secret");
    etcd.members[0].process.take().unwrap().kill();
    etcd.run(&[]);
    eventually("it watches", || {
        etcd.members[0].metric("etcd_debugging_mvcc_watcher_total ") == 1.0
    });
}

#[test]
#[ignore = "needs etcd"]
fn a_wrong_password_is_named_even_if_etcd_was_away_at_the_start() {
    let (mut etcd, site) = (Etcd::start(1), Site::new());
    enable_authentication(&etcd, "secret");
    etcd.members[0].process.take().unwrap().kill();
    let server = serve_as_root(&site, &etcd, "mistaken");
    etcd.run(&[]);
    assert_has(&server.stderr.find("cannot join the cluster"), "invalid user ID or password");
    assert_has(&site.fails(1, "get"), "invalid user ID or password");
    assert!(!is_serving(&site));
}

#[test]
#[ignore = "needs etcd"]
fn a_server_exits_if_etcd_holds_a_newer_format() {
    let etcd = Etcd::start(1);
    let [key, format_2] = [&b"fuseboard/meta"[..], &[8, 2]].map(|it| BASE64_STANDARD.encode(it));
    etcd.call("kv/put", json!({"key": key, "value": format_2})).unwrap();
    assert_has(&Site::new().fails(1, &format!("serve --etcd {}", etcd.urls())), "in format 2");
}

#[test]
#[ignore = "needs etcd"]
fn a_learner_is_passed_over_for_the_next_member() {
    let etcd = Etcd::start(1);
    // What a learner of etcd 3.6 answers.
    let refuse = async || {
        Status::failed_precondition("etcdserver: rpc not supported for learner")
            .into_http::<axum::body::Body>()
    };
    let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let learner = listener.local_addr().unwrap();
    RUNTIME.spawn(axum::serve(listener, axum::Router::new().fallback(refuse)).into_future());

    let site = Site::new();
    let _server = site.serve(&format!("--etcd http://{learner},{}", etcd.urls()));
    site.apply("policies: { db: {} }");
}
