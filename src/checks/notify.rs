//! Formats a notice as plain JSON, for Slack or for Teams, and sends it.

use std::time::Duration;

use http::HeaderValue;
use serde_json::{Value, json};

use super::{
    Receiver, Target,
    http::{Request, send},
};
use crate::{
    api::{Endpoint, Format, Notice, Notification, Record, Topic, variables},
    cluster::Cluster,
    engine::checks::variables::plain,
    text::clean,
};

const TIMEOUT: Duration = Duration::from_secs(10);

/// One notice, formatted for one receiver.
pub struct Message {
    /// The same on every attempt, so that the receiver can drop a repeat.
    id: String,
    namespace: String,
    endpoint: Endpoint,
    body: Value,
}

/// Why a message did not arrive.
pub struct Undelivered {
    pub why: String,
    /// The receiver refused this message itself. Do not retry it, or it would hold up the next.
    pub permanent: bool,
}

/// The commands that a person may run next. An approval names its revision and step, so one that is
/// run late cannot pass another gate.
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
    // A rollback of an undo would keep the revision that someone wants to be rid of.
    let back = record
        .status
        .way_back()
        .is_none()
        .then(|| format!("rollback {subject}"));
    let commands = [onward].into_iter().chain(back);
    commands
        .map(|it| format!("kubectl rollouts {it}"))
        .collect()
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
    let message = clean(&notice.message);
    let images = clean(&notice.images);
    let commands = commands(record, notice);
    let title = format!(
        "{}/{}: {images} {}",
        record.namespace,
        record.name,
        headline(notice.topic)
    );
    let footer = format!("context {} · id {id}", clean(context));
    match format {
        Format::Json => {
            let is_warning = matches!(
                notice.topic,
                Topic::CheckFailed
                    | Topic::Stalled
                    | Topic::RollingBack
                    | Topic::RolledBack
                    | Topic::Bypassed
            );
            json!({
                "id": id,
                "event": notice.topic,
                "time": notice.at,
                "name": record.name,
                "namespace": record.namespace,
                "context": context,
                "workload": record.workload().to_string(),
                "phase": notice.phase,
                "revision": notice.revision,
                "checksum": notice.revision,
                "images": images,
                "step": notice.step,
                "message": message,
                "command": commands.first(),
                // As in Flagger's event webhook.
                "metadata": {
                    "eventMessage": message,
                    "eventType": if is_warning { "Warning" } else { "Normal" },
                    "timestamp": notice.at.timestamp_millis().to_string(),
                },
            })
        }
        Format::Slack => slack(&title, &message, &commands, &footer),
        Format::Teams => teams(&title, &message, &commands, &footer),
    }
}

fn slack(title: &str, message: &str, commands: &[String], footer: &str) -> Value {
    // Mentions such as `<!channel>`, and links, are made of these characters. The rest of Slack's
    // markup has no effect in a plain text block.
    let escaped = |text: &str| {
        text.replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;")
    };
    let plain_text =
        |text: &str| json!({"type": "plain_text", "text": escaped(text), "emoji": false});
    let section = |text: Value| json!({"type": "section", "text": text});
    let mut blocks = Vec::new();
    for text in [title, message].into_iter().filter(|it| !it.is_empty()) {
        blocks.push(section(plain_text(text)));
    }
    for command in commands {
        blocks.push(section(
            json!({"type": "mrkdwn", "text": format!("```{command}```")}),
        ));
    }
    blocks.push(json!({"type": "context", "elements": [plain_text(footer)]}));
    let lines: Vec<&str> = [title, message]
        .into_iter()
        .chain(commands.iter().map(String::as_str))
        .chain([footer])
        .collect();
    json!({"text": escaped(&lines.join("\n")), "mrkdwn": false, "blocks": blocks})
}

fn teams(title: &str, message: &str, commands: &[String], footer: &str) -> Value {
    // Unlike a TextBlock, a TextRun is not read as Markdown.
    let block = |text: &str, key: &str, style: &str| {
        json!({
            "type": "RichTextBlock",
            "inlines": [{"type": "TextRun", "text": text, (key): style}],
        })
    };
    let mut body = vec![
        block(title, "weight", "Bolder"),
        block(message, "size", "Default"),
    ];
    body.extend(commands.iter().map(|it| block(it, "fontType", "Monospace")));
    body.push(block(footer, "size", "Small"));
    json!({
        "type": "message",
        "attachments": [{
            "contentType": "application/vnd.microsoft.card.adaptive",
            "content": {"type": "AdaptiveCard", "version": "1.2", "body": body},
        }],
    })
}

/// The notification's endpoint, with `$(name)` and `$(namespace)` filled into its URL.
pub fn endpoint(record: &Record, notification: &Notification) -> Endpoint {
    let value = |variable: &str| match variable {
        "name" => Some(record.name.clone()),
        _ => Some(record.namespace.clone()),
    };
    Endpoint {
        url: notification
            .url
            .as_ref()
            .map(|it| variables::expand(it, value)),
        ..notification.endpoint()
    }
}

impl Message {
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
            let mut target =
                Target::resolve(cluster, &self.namespace, &self.endpoint, Receiver::Other).await?;
            if let Ok(id) = HeaderValue::try_from(&self.id) {
                target.headers.insert("idempotency-key", id);
            }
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
                permanent: matches!(status, 400 | 413 | 422),
            }),
            Err(why) => Err(Undelivered {
                why,
                permanent: false,
            }),
        }
    }
}
