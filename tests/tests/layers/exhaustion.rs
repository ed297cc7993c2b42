//! A caller that runs out of its own resources.

use std::fs::File;
use std::future::ready;
use std::process::Command;
use std::{env, io, iter};

use axum::body::Body;
use fuseboard_agent::State;
use fuseboard_agent::layer::{HttpLayer, ReqwestMiddleware};
use http::{Request, Response};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use libc::{EADDRINUSE, EADDRNOTAVAIL, ECONNRESET, EMFILE, ENFILE, ENOBUFS, ENOMEM};
use tower::{Layer, ServiceExt, service_fn};

use crate::rig::grpc::{self, layer};
use crate::rig::{Port, TOUCHY, agent, spans, state};

#[tokio::test]
async fn a_lack_of_descriptors_ports_memory_or_buffers_counts_as_nothing() {
    let own =
        [EMFILE, ENFILE, EADDRNOTAVAIL, EADDRINUSE, ENOMEM, ENOBUFS].map(|it| (it, "ignored"));
    for (code, outcome) in own.into_iter().chain([(ECONNRESET, "transport")]) {
        let fails = move |_| ready(Err::<Response<Body>, _>(io::Error::from_raw_os_error(code)));
        let client = HttpLayer::new(&agent(&[TOUCHY]), "shop").layer(service_fn(fails));
        client.oneshot(Request::new(Body::empty())).await.unwrap_err();
        assert_eq!(spans::outcomes(), [outcome], "{code}");
    }
}

/// It runs itself again in a process of its own, where it can use up every descriptor.
#[tokio::test]
async fn real_clients_without_descriptors_leave_the_breaker_closed() {
    const CHILD: &str = "FUSEBOARD_TEST_FEW_DESCRIPTORS";
    if env::var_os(CHILD).is_none() {
        let script = r#"ulimit -n 64 && exec "$0" real_clients_without_descriptors"#;
        let mut child = Command::new("sh");
        let ran = child.args(["-c", script]).arg(env::current_exe().unwrap()).env(CHILD, "1");
        let said = String::from_utf8(ran.output().unwrap().stdout).unwrap();
        return assert!(said.contains("ok. 1 passed"), "{said}");
    }
    let (agent, port) = (agent(&[TOUCHY]), Port::new());
    let hyper = Client::builder(TokioExecutor::new()).build_http();
    let hyper = HttpLayer::new(&agent, "shop").layer(hyper);
    let reqwest = reqwest::Client::builder().no_proxy().build().unwrap();
    let guards = ReqwestMiddleware::new(&agent, "shop");
    let reqwest = reqwest_middleware::ClientBuilder::new(reqwest).with(guards).build();
    let _all: Vec<_> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
    for url in [port.url(), port.url().replace("127.0.0.1", "localhost")] {
        hyper.clone().oneshot(Request::get(&url).body(String::new()).unwrap()).await.unwrap_err();
        reqwest.get(&url).send().await.unwrap_err();
        grpc::Client::new(layer(&agent), &url).call("Charge").await.unwrap_err();
    }
    assert_eq!(spans::outcomes(), ["ignored"; 6]);
    assert_eq!(state(&agent, "shop"), State::Closed);
}
