//! The log on stderr: what `-v` asks for, and all that the controller says.
//!
//! | Level | From | What |
//! |---|---|---|
//! | error, warn, info | `-v 0` | The controller's log, and a driver's warning that a history is lost |
//! | debug | `-v 4` | Decisions |
//! | trace | `-v 6` | Requests |
//!
//! Events of other crates are dropped, since they may hold headers, bodies or whole URLs.

use std::{fmt, io::Write};

use chrono::{Local, SecondsFormat, Utc};
use serde_json::Value;
use tracing::{
    Event, Level, Subscriber,
    field::{Field, Visit},
    span::{Attributes, Id},
};
use tracing_subscriber::{
    Layer,
    filter::Targets,
    layer::{Context, SubscriberExt},
    registry::LookupSpan,
};

use crate::text::clean;

/// The most detailed level that `-v` with this number shows. The numbers are kubectl's.
pub fn level(verbosity: u32) -> Level {
    match verbosity {
        0..4 => Level::INFO,
        4..6 => Level::DEBUG,
        6.. => Level::TRACE,
    }
}

/// How each event becomes one line.
#[derive(Clone, Copy)]
pub enum Format {
    /// `10:31:02.123 DEBUG wait rollout=web detail="two words"`
    Text,
    /// An object with `time`, `level`, `message` and the event's fields.
    Json,
}

pub fn start(level: Level, format: Format) {
    let only_ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    let subscriber = tracing_subscriber::registry().with(only_ours).with(format);
    tracing::subscriber::set_global_default(subscriber).ok();
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Format {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let span = context.event_span(event);
        let of_span = span.and_then(|span| span.extensions().get::<Fields>().cloned());
        let mut fields = of_span.unwrap_or_default();
        event.record(&mut fields);
        let level = *event.metadata().level();
        let line = match self {
            Self::Text => fields.into_text(level),
            Self::Json => fields.into_json(level),
        };
        // Even JSON leaves some characters unescaped that a terminal would act on.
        let line = clean(&line) + "\n";
        std::io::stderr().write_all(line.as_bytes()).ok();
    }
}

#[derive(Clone, Default)]
struct Fields {
    message: String,
    others: Vec<(&'static str, Value)>,
}

impl Fields {
    fn into_text(self, level: Level) -> String {
        let time = Local::now().format("%H:%M:%S%.3f");
        let mut line = format!("{time} {level} {}", self.message);
        for (name, value) in self.others {
            let word = value
                .as_str()
                .filter(|text| !text.is_empty() && !text.contains([' ', '"']));
            line += &match word {
                Some(word) => format!(" {name}={word}"),
                None => format!(" {name}={value}"),
            };
        }
        line
    }

    fn into_json(self, level: Level) -> String {
        let time = Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true);
        let common = [
            ("time", time.into()),
            ("level", level.as_str().to_lowercase().into()),
            ("message", self.message.into()),
        ];
        Value::from_iter(self.others.into_iter().chain(common)).to_string()
    }
}

impl Visit for Fields {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.others.push((field.name(), value.into()));
    }

    fn record_u128(&mut self, field: &Field, value: u128) {
        self.record_u64(field, value.try_into().unwrap_or(u64::MAX));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => value.clone_into(&mut self.message),
            name => self.others.push((name, value.into())),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
