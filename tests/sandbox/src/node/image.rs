//! The images. All share one layer, with busybox and the running executable, and differ in their tag.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use hyper::body::Bytes;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::app::{BE_THE_APP, TAG};
use crate::programs::{architecture, output_of};

pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
/// The repository of the image that holds a pod's namespaces.
pub const PAUSE: &str = "pause";

#[derive(Clone)]
pub struct Blob {
    pub digest: String,
    pub bytes: Bytes,
}

impl Blob {
    fn new(bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        let digest = format!("sha256:{}", crate::hex(digest(&SHA256, &bytes).as_ref()));
        Self { digest, bytes }
    }

    fn descriptor(&self, media_type: &str) -> Value {
        json!({"mediaType": media_type, "digest": self.digest, "size": self.bytes.len()})
    }
}

pub struct Layer(pub Blob);

impl Layer {
    pub fn build(state: &Path, busybox: &Path) -> Result<Self> {
        let root = state.join("image");
        for folder in ["bin", "tmp"] {
            fs::create_dir_all(root.join(folder))?;
        }
        fs::set_permissions(root.join("tmp"), fs::Permissions::from_mode(0o1777))?;
        let text_of = |command: &mut Command| anyhow::Ok(String::from_utf8(output_of(command)?)?);

        fs::copy(busybox, root.join("bin/busybox"))?;
        for applet in text_of(Command::new(busybox).arg("--list"))?.lines() {
            if applet != "busybox" {
                symlink("busybox", root.join("bin").join(applet))?;
            }
        }
        fs::copy("/proc/self/exe", root.join("app"))?;
        let libraries = text_of(Command::new("ldd").arg(root.join("app")))?;
        for library in libraries.split_whitespace() {
            if let Some((folder, _)) = library.strip_prefix('/').and_then(|it| it.rsplit_once('/'))
            {
                fs::create_dir_all(root.join(folder))?;
                fs::copy(library, root.join(&library[1..]))?;
            }
        }
        let archive = output_of(
            Command::new("tar")
                .args(["-cf", "-", "."])
                .current_dir(&root),
        )?;
        fs::remove_dir_all(root)?;
        Ok(Self(Blob::new(archive)))
    }

    /// The manifest and the configuration of an image.
    pub fn image(&self, repository: &str, tag: &str) -> [Blob; 2] {
        let entrypoint = if repository.rsplit('/').next() == Some(PAUSE) {
            ["/bin/sleep", "365d"]
        } else {
            ["/app", BE_THE_APP]
        };
        let config = json!({
            "architecture": architecture(),
            "os": "linux",
            "config": {"Entrypoint": entrypoint, "Env": ["PATH=/bin", format!("{TAG}={tag}")]},
            "rootfs": {"type": "layers", "diff_ids": [self.0.digest]},
        });
        let config = Blob::new(config.to_string());
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": config.descriptor("application/vnd.oci.image.config.v1+json"),
            "layers": [self.0.descriptor("application/vnd.oci.image.layer.v1.tar")],
        });
        [Blob::new(manifest.to_string()), config]
    }
}
