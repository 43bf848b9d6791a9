//! A notice as JSON, for Slack and for Teams.

use std::time::Duration;

use http::HeaderValue;
use serde_json::{Value, json};

use super::{
    Target,
    http::{Request, send},
};
use crate::{
    api::{Endpoint, Format, Notice, Notification, Record, Topic, variables},
    cluster::Cluster,
    engine::checks::probe::plain,
    text::clean,
};

const TIMEOUT: Duration = Duration::from_secs(10);

/// One notice for one receiver.
pub struct Letter {
    id: String,
    namespace: String,
    endpoint: Endpoint,
    body: Value,
}

pub struct Undelivered {
    pub why: String,
    /// The receiver objects to this very message, so it must not hold up the next.
    pub for_good: bool,
}

/// What a person would run next. An approval names its revision and step, so a late one passes nothing else.
fn commands(record: &Record, notice: &Notice) -> Vec<String> {
    let subject = format!(
        "{} -n {} --revision {}",
        record.name,
        record.namespace,
        plain(&notice.revision.0)
    );
    let onward = match notice.topic {
        Topic::WaitingForApproval => format!("promote {subject} --step {}", notice.step),
        Topic::Stalled | Topic::Paused => format!("continue {subject}"),
        _ => return Vec::new(),
    };
    [onward, format!("rollback {subject}")]
        .map(|it| format!("kubectl rollouts {it}"))
        .to_vec()
}

fn headline(topic: Topic) -> &'static str {
    match topic {
        Topic::Started => "has started",
        Topic::WaitingForApproval => "waits for approval",
        Topic::Approved => "was approved",
        Topic::StepPassed => "passed a step",
        Topic::Paused => "was paused",
        Topic::CheckFailed => "failed a check",
        Topic::Stalled => "has stopped and needs a person",
        Topic::RollingBack => "is rolling back",
        Topic::RolledBack => "was rolled back",
        Topic::Superseded => "was superseded",
        Topic::Bypassed => "got past its gates",
        Topic::Completed => "is released",
    }
}

fn body(record: &Record, notice: &Notice, format: Format, id: &str, context: &str) -> Value {
    let (message, images, commands) = (
        clean(&notice.message),
        clean(&notice.images),
        commands(record, notice),
    );
    let title = format!(
        "{}/{}: {images} {}",
        record.namespace,
        record.name,
        headline(notice.topic)
    );
    let footer = format!("context {} · id {id}", clean(context));
    match format {
        Format::Json => {
            let is_bad = matches!(
                notice.topic,
                Topic::CheckFailed
                    | Topic::Stalled
                    | Topic::RollingBack
                    | Topic::RolledBack
                    | Topic::Bypassed
            );
            // As in Flagger's event webhook.
            let metadata = json!({"eventMessage": message, "eventType": if is_bad { "Warning" } else { "Normal" }, "timestamp": notice.at.timestamp_millis().to_string()});
            json!({
                "id": id, "event": notice.topic, "time": notice.at, "name": record.name, "namespace": record.namespace,
                "context": context, "workload": record.workload().to_string(), "phase": notice.phase,
                "revision": notice.revision, "checksum": notice.revision, "images": images, "step": notice.step,
                "message": message, "command": commands.first(), "metadata": metadata,
            })
        }
        Format::Slack => {
            // `<!channel>` and links are made of these. Plain text blocks leave the rest of its markup alone.
            let escaped = |text: &str| {
                text.replace('&', "&amp;")
                    .replace('<', "&lt;")
                    .replace('>', "&gt;")
            };
            let words =
                |text: &str| json!({"type": "plain_text", "text": escaped(text), "emoji": false});
            let section = |text: Value| json!({"type": "section", "text": text});
            let code = commands
                .iter()
                .map(|it| section(json!({"type": "mrkdwn", "text": format!("```{it}```")})));
            let blocks: Vec<Value> = ([&title, &message]
                .into_iter()
                .filter(|it| !it.is_empty())
                .map(|it| section(words(it))))
            .chain(code)
            .chain([json!({"type": "context", "elements": [words(&footer)]})])
            .collect();
            let whole: Vec<&str> = [&title, &message]
                .into_iter()
                .chain(&commands)
                .chain([&footer])
                .map(String::as_str)
                .collect();
            json!({"text": escaped(&whole.join("\n")), "mrkdwn": false, "blocks": blocks})
        }
        Format::Teams => {
            // Unlike a TextBlock, a TextRun is not read as Markdown.
            let run = |text: &str, key: &str, style: &str| json!({"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text, (key): style}]});
            let body: Vec<Value> = [
                run(&title, "weight", "Bolder"),
                run(&message, "size", "Default"),
            ]
            .into_iter()
            .chain(commands.iter().map(|it| run(it, "fontType", "Monospace")))
            .chain([run(&footer, "size", "Small")])
            .collect();
            let card = json!({"type": "AdaptiveCard", "version": "1.2", "body": body});
            json!({"type": "message", "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": card}]})
        }
    }
}

pub fn endpoint(record: &Record, notification: &Notification) -> Endpoint {
    let value = |name: &str| {
        Some(
            if name == "name" {
                &record.name
            } else {
                &record.namespace
            }
            .clone(),
        )
    };
    Endpoint {
        url: notification
            .url
            .as_ref()
            .map(|it| variables::expand(it, value)),
        ..notification.endpoint()
    }
}

impl Letter {
    pub fn new(
        record: &Record,
        notice: &Notice,
        notification: &Notification,
        context: &str,
    ) -> Self {
        let id = format!(
            "{}-{}",
            plain(record.uid.get(..8).unwrap_or("0")),
            notice.number
        );
        let body = body(record, notice, notification.format, &id, context);
        Self {
            id,
            namespace: record.namespace.clone(),
            endpoint: endpoint(record, notification),
            body,
        }
    }

    pub async fn send(&self, cluster: &Cluster) -> Result<(), Undelivered> {
        let work = async {
            let mut target = Target::of(cluster, &self.namespace, &self.endpoint).await?;
            target.headers.extend(
                HeaderValue::try_from(&self.id)
                    .map(|it| (http::HeaderName::from_static("idempotency-key"), it)),
            );
            let reply = send(cluster, &target, Request::json(&self.body)).await?;
            Ok((reply.status, reply.summary(&target)))
        };
        match tokio::time::timeout(TIMEOUT, work)
            .await
            .unwrap_or_else(|_| Err(format!("no answer within {TIMEOUT:?}")))
        {
            Ok((200..300, _)) => Ok(()),
            Ok((status, why)) => Err(Undelivered {
                why,
                for_good: matches!(status, 400 | 413 | 422),
            }),
            Err(why) => Err(Undelivered {
                why,
                for_good: false,
            }),
        }
    }
}
