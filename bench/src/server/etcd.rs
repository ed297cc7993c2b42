//! One etcd with its default settings, and the two calls of its API that are timed.

use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use futures_util::{StreamExt, stream};
use prost::Message;
use tonic::Request;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::Channel;
use tonic_prost::ProstCodec;

use crate::deliveries::Deliveries;
use crate::process::{ServerProcess, free_address};

/// A `PutRequest`, and without a value a `WatchCreateRequest`.
#[derive(Message)]
struct Entry {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Message)]
struct WatchRequest {
    #[prost(message, optional, tag = "1")]
    create: Option<Entry>,
}

#[derive(Message)]
struct WatchResponse {
    #[prost(bool, tag = "3")]
    created: bool,
    #[prost(message, repeated, tag = "11")]
    events: Vec<()>,
}

fn entry(value: String) -> Entry {
    Entry { key: "policies".into(), value }
}

pub(super) async fn start() -> anyhow::Result<ServerProcess> {
    let [clients, peers] = [free_address()?, free_address()?];
    let arguments = format!(
        "--listen-client-urls http://{clients} --advertise-client-urls http://{clients} \
         --listen-peer-urls http://{peers} --initial-advertise-peer-urls http://{peers} \
         --initial-cluster default=http://{peers}"
    );
    let mut program = Command::new("etcd");
    program.args(arguments.split(' ')).stderr(Stdio::null());
    ServerProcess::start_at(program, clients).await
}

pub(super) async fn put(channel: Channel, value: String) -> anyhow::Result<()> {
    let (mut client, path) =
        (Grpc::new(channel), PathAndQuery::from_static("/etcdserverpb.KV/Put"));
    client.ready().await?;
    client.unary::<_, (), _>(Request::new(entry(value)), path, ProstCodec::default()).await?;
    Ok(())
}

/// Begins a watch, in which each later put is one delivery.
pub(super) async fn watch(channel: Channel, deliveries: Deliveries) -> anyhow::Result<()> {
    let (mut client, path) =
        (Grpc::new(channel), PathAndQuery::from_static("/etcdserverpb.Watch/Watch"));
    let create = WatchRequest { create: Some(entry(String::new())) };
    let request = Request::new(stream::iter([create]).chain(stream::pending()));
    client.ready().await?;
    let call = client.streaming::<_, _, WatchResponse, _>(request, path, ProstCodec::default());
    let mut news = call.await?.into_inner();
    ensure!(news.message().await?.context("the watch ended")?.created, "etcd refused a watch");
    tokio::spawn(async move {
        while let Ok(Some(news)) = news.message().await {
            deliveries.add(news.events.len());
        }
    });
    Ok(())
}
