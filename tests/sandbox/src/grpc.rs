//! Unary gRPC over cleartext HTTP/2: the framing that pods and clients share, and the client.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use h2::RecvStream;
use h2::client::SendRequest;
use http::{HeaderMap, Request};
use hyper::body::Bytes;
use tokio::net::TcpStream;

pub const CONTENT_TYPE: &str = "application/grpc";

/// An uncompressed `google.protobuf.Empty`: a flag byte and a length of 0.
pub const EMPTY: Bytes = Bytes::from_static(&[0; 5]);

/// Reads a body to its end, and fails unless it is exactly one message.
pub async fn read_message(body: &mut RecvStream) -> Result<()> {
    let mut bytes = Vec::new();
    while let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
        bytes.extend(chunk);
    }
    let ([_, length @ ..], message) = bytes.split_first_chunk::<5>().context("no gRPC message")?;
    ensure!(
        u32::from_be_bytes(*length) as usize == message.len(),
        "not one whole gRPC message"
    );
    Ok(())
}

pub struct Channel(SendRequest<Bytes>);

/// How a call ended.
pub struct Outcome {
    pub status: u16,
    pub headers: HeaderMap,
    pub error: Option<String>,
}

impl Channel {
    pub async fn open(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) = h2::client::handshake(stream).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub async fn call(
        &self,
        host: &str,
        path: &str,
        metadata: &[(String, String)],
    ) -> Result<Outcome> {
        let request = Request::post(format!("http://{host}{path}"))
            .header("content-type", CONTENT_TYPE)
            .header("te", "trailers");
        let request = metadata.iter().fold(request, |request, (name, value)| {
            request.header(name, value)
        });
        let (response, mut sending) = self
            .0
            .clone()
            .ready()
            .await?
            .send_request(request.body(())?, false)?;
        // A gateway that refuses the call may have closed the stream already, and its answer says more.
        let _ = sending.send_data(EMPTY, true);
        let (head, mut body) = response.await?.into_parts();
        let message = read_message(&mut body).await;
        // A call that fails at once has its status among the headers.
        let trailers = body.trailers().await?.unwrap_or_default();
        let error = match trailers
            .get("grpc-status")
            .or(head.headers.get("grpc-status"))
        {
            Some(code) if code == "0" => message.err().map(|error| error.to_string()),
            Some(code) => Some(format!("gRPC status {}", code.to_str()?)),
            None => Some("no gRPC status".into()),
        };
        Ok(Outcome {
            status: head.status.as_u16(),
            headers: head.headers,
            error,
        })
    }
}
