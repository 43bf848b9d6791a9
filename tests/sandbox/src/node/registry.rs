//! A registry on the node's loopback. It makes an image for any name and tag when that is first pulled.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use http::{Response, StatusCode};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use super::app::Markers;
use super::image::{Blob, Layer, MANIFEST_TYPE};
use crate::{RUNTIME, lock};

pub const ADDRESS: &str = "127.0.0.1:5000";

struct Registry {
    layer: Layer,
    by_digest: HashMap<String, Blob>,
    /// By repository and tag.
    pulls: HashMap<String, u64>,
}

pub fn start(layer: Layer) -> Result<()> {
    let listener = RUNTIME.block_on(TcpListener::bind(ADDRESS))?;
    let registry = Arc::new(Mutex::new(Registry {
        by_digest: [(layer.0.digest.clone(), layer.0.clone())].into(),
        pulls: HashMap::new(),
        layer,
    }));
    RUNTIME.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let registry = registry.clone();
            let service = service_fn(move |request| {
                std::future::ready(reply(lock(&registry).find(request.uri().path())))
            });
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    });
    Ok(())
}

fn reply(found: Result<Blob, StatusCode>) -> http::Result<Response<Full<Bytes>>> {
    match found {
        // Only a manifest's type is read.
        Ok(Blob { digest, bytes }) => Response::builder()
            .header("content-type", MANIFEST_TYPE)
            .header("content-length", bytes.len())
            .header("docker-content-digest", digest)
            .body(Full::new(bytes)),
        Err(status) => Response::builder().status(status).body(Full::default()),
    }
}

impl Registry {
    /// The path is `/v2/REPOSITORY/manifests/TAG`, or ends in a digest.
    fn find(&mut self, path: &str) -> Result<Blob, StatusCode> {
        let (folder, reference) = path.rsplit_once('/').ok_or(StatusCode::NOT_FOUND)?;
        match folder.strip_suffix("/manifests") {
            Some(repository) if !reference.contains(':') => self.resolve(repository, reference),
            _ => self
                .by_digest
                .get(reference)
                .cloned()
                .ok_or(StatusCode::NOT_FOUND),
        }
    }

    /// containerd asks for the tag once in each pull.
    fn resolve(&mut self, repository: &str, tag: &str) -> Result<Blob, StatusCode> {
        let markers = Markers::new(tag);
        let pulls = self.pulls.entry(format!("{repository}:{tag}")).or_default();
        *pulls += 1;
        if markers.has("nopull") {
            return Err(StatusCode::NOT_FOUND);
        }
        if *pulls <= markers.number("latepull", 1).unwrap_or(0) {
            return Err(StatusCode::SERVICE_UNAVAILABLE);
        }
        let [manifest, config] = self.layer.image(repository, tag);
        for blob in [manifest.clone(), config] {
            self.by_digest.insert(blob.digest.clone(), blob);
        }
        Ok(manifest)
    }
}
