//! Kubernetes' rules for labels and namespaces.

use super::schema::MAX_NAME_LEN;
use crate::api::check_name;

const RULE: &str =
    "use at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";

pub fn check_label(key: &str, value: &str) -> Result<(), String> {
    let name = match key.split_once('/') {
        Some((prefix, name)) => {
            check_name(prefix, 253).map_err(|problem| format!("the prefix {problem}"))?;
            name
        }
        None => key,
    };
    if !is_word(name) {
        Err(format!("{name:?} is not a valid label name: {RULE}"))
    } else if !value.is_empty() && !is_word(value) {
        Err(format!("{value:?} is not a valid label value: {RULE}"))
    } else {
        Ok(())
    }
}

pub fn check_namespace(name: &str) -> Result<(), String> {
    if name.contains('.') || check_name(name, MAX_NAME_LEN).is_err() {
        return Err(format!(
            "{name:?} is not a valid namespace: use at most 63 lower-case letters, digits and '-'"
        ));
    }
    Ok(())
}

fn is_word(text: &str) -> bool {
    let letter = |c: char| c.is_ascii_alphanumeric();
    text.len() <= MAX_NAME_LEN
        && text.starts_with(letter)
        && text.ends_with(letter)
        && text.chars().all(|c| letter(c) || "-_.".contains(c))
}
