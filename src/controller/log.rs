//! One JSON object a line, on stderr.

use std::io::Write;

use chrono::{SecondsFormat, Utc};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{model::json::drop_nulls, text::clean};

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Info,
    Warn,
    Error,
}

pub fn log(level: Level, message: &str, mut fields: Value) {
    let time = Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true);
    json_patch::merge(
        &mut fields,
        &json!({"time": time, "level": level, "message": message}),
    );
    drop_nulls(&mut fields);
    // JSON leaves some characters as they are that a terminal would act on.
    writeln!(std::io::stderr(), "{}", clean(&fields.to_string())).ok();
}
