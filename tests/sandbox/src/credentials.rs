//! Tokens, keys and kubeconfig files. The API server makes its own certificate.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair};
use serde_json::{Value, json};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio_rustls::rustls::{self, ServerConfig};

/// Users who can sign in, and have no rights until a test binds a role to them.
pub const USERS: [&str; 3] = ["alice", "bob", "sam"];

pub const ADMIN: &str = "admin";
pub const CERTIFICATE: &str = "apiserver.crt";
pub const CERTIFICATE_KEY: &str = "apiserver.key";
/// The administrator's kubeconfig for processes inside the namespaces.
pub const INNER_KUBECONFIG: &str = "inner.kubeconfig";

/// The DER that precedes a P-256 point in a SubjectPublicKeyInfo.
const P256_HEADER: &[u8] =
    b"\x30\x59\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\x03\x42\x00";

pub struct Credentials {
    state: PathBuf,
    /// Random, because other users of the machine can reach the port.
    tokens: Vec<(&'static str, String)>,
}

impl Credentials {
    /// Writes the token file and the service-account key pair into `state`.
    pub fn create(state: &Path) -> Result<Self> {
        let tokens: Vec<_> = [ADMIN]
            .into_iter()
            .chain(USERS)
            .map(|user| (user, random_token()))
            .collect();
        let rows = tokens.iter().map(|(user, token)| {
            let group = if *user == ADMIN {
                "system:masters"
            } else {
                "developers"
            };
            format!("{token},{user},{user},{group}\n")
        });
        fs::write(state.join("tokens.csv"), rows.collect::<String>())?;

        let (algorithm, random) = (&ECDSA_P256_SHA256_ASN1_SIGNING, SystemRandom::new());
        let private =
            EcdsaKeyPair::generate_pkcs8(algorithm, &random).map_err(|error| anyhow!("{error}"))?;
        let pair = EcdsaKeyPair::from_pkcs8(algorithm, private.as_ref(), &random)
            .map_err(|error| anyhow!("{error}"))?;
        let public = [P256_HEADER, pair.public_key().as_ref()].concat();
        fs::write(
            state.join("accounts.key"),
            pem::encode(&pem::Pem::new("PRIVATE KEY", private.as_ref())),
        )?;
        fs::write(
            state.join("accounts.pub"),
            pem::encode(&pem::Pem::new("PUBLIC KEY", public)),
        )?;
        Ok(Self {
            state: state.into(),
            tokens,
        })
    }

    pub fn kubeconfig(&self, server: &str, user: &str, namespace: &str) -> String {
        let Some((_, token)) = self.tokens.iter().find(|(name, _)| *name == user) else {
            panic!("the sandbox has no user {user:?}; it has {USERS:?}");
        };
        let cluster =
            json!({"server": server, "certificate-authority": self.state.join(CERTIFICATE)});
        kubeconfig(cluster, user, json!({"token": token}), namespace)
    }
}

pub fn kubeconfig(cluster: Value, user: &str, credentials: Value, namespace: &str) -> String {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "sandbox",
        "clusters": [{"name": "sandbox", "cluster": cluster}],
        "users": [{"name": user, "user": credentials}],
        "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": user, "namespace": namespace}}],
    });
    format!("{config:#}\n")
}

/// TLS with the certificate that the API server made for itself, which is good for 127.0.0.1.
pub fn acceptor(state: &Path) -> Result<TlsAcceptor> {
    let chain = vec![CertificateDer::from_pem_file(state.join(CERTIFICATE))?];
    let key = PrivateKeyDer::from_pem_file(state.join(CERTIFICATE_KEY))?;
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, which a private network can spare"
    )]
    let builder =
        ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let config = builder
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    Ok(TlsAcceptor::from(Arc::new(config)))
}

pub fn random_token() -> String {
    let mut bytes = [0; 16];
    SystemRandom::new()
        .fill(&mut bytes)
        .expect("the system has randomness");
    crate::hex(&bytes)
}
