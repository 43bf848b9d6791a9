//! Words the errors of the client for people.

use std::error::Error;

use super::{ApiError, Fault};

impl ApiError {
    pub(super) fn new(attempt: String, server: &str, error: &kube::Error) -> Self {
        let (fault, cause) = match error {
            kube::Error::Api(status) => match status.code {
                401 => (
                    Fault::Unauthorized,
                    "the API server does not accept the credentials; log in again".to_owned(),
                ),
                code => {
                    let fault = match code {
                        403 => Fault::Forbidden,
                        404 => Fault::NotFound,
                        409 if status.reason == "AlreadyExists" => Fault::Exists,
                        409 | 410 => Fault::Conflict,
                        429 => Fault::Throttled,
                        400..500 if code != 408 => Fault::Refused,
                        _ => Fault::Unknown,
                    };
                    let message = status.message.trim();
                    (
                        fault,
                        if message.is_empty() {
                            format!("the API server answered {code}")
                        } else {
                            crate::api::clip(message)
                        },
                    )
                }
            },
            other if is_auth(other) => (
                Fault::Unauthorized,
                format!("cannot get credentials: {}", root_cause(other)),
            ),
            other => (
                Fault::Unknown,
                format!(
                    "cannot reach the API server at {server}: {}",
                    root_cause(other)
                ),
            ),
        };
        Self {
            fault,
            attempt,
            cause,
        }
    }
}

pub(super) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |error| (*error).source())
}

fn is_auth(error: &kube::Error) -> bool {
    causes(error).any(|it| it.is::<kube::client::AuthError>())
}

pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    causes(error)
        .last()
        .map(ToString::to_string)
        .unwrap_or_default()
}
