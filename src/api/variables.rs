//! Variables in checks and custom routers. They are written `$(name)`, because Helm expands `{{ }}`
//! and Flux expands `${ }`.

/// What a custom router's patch may use.
pub const OF_ROUTERS: &[&str] = &[
    "name",
    "namespace",
    "revision",
    "step",
    "weight",
    "stableWeight",
    "mirror",
    "service",
    "canaryService",
];

/// What a check may use.
pub const OF_CHECKS: &[&str] = &[
    "name",
    "namespace",
    "revision",
    "step",
    "weight",
    "stableWeight",
    "service",
    "canaryService",
    "window",
    "pods",
];

/// The text before the first variable, its name, and the text after it.
fn next(text: &str) -> Option<(&str, &str, &str)> {
    text.match_indices("$(").find_map(|(at, _)| {
        let (name, rest) = text[at + 2..].split_once(')')?;
        (!name.is_empty() && name.chars().all(|it| it.is_ascii_alphabetic()))
            .then(|| (&text[..at], name, rest))
    })
}

pub fn names(text: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(next(text), |(_, _, rest)| next(rest)).map(|(_, name, _)| name)
}

/// What is wrong, if the text uses a variable that is not `known`.
pub fn unknown(text: &str, known: &[&str]) -> Option<String> {
    let name = names(text).find(|name| !known.contains(name))?;
    Some(format!(
        "$({name}) is no variable here; there are {}",
        known.join(", ")
    ))
}

/// Replaces each variable for which `value` has one. It makes one pass, so a value that looks like
/// a variable is not expanded again.
pub fn expand(mut text: &str, mut value: impl FnMut(&str) -> Option<String>) -> String {
    let mut done = String::new();
    while let Some((before, name, rest)) = next(text) {
        done += before;
        done += &value(name).unwrap_or_else(|| format!("$({name})"));
        text = rest;
    }
    done + text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_never_expanded_again_and_other_dollars_stay() {
        let value = |name: &str| (name == "a").then(|| "$(a)$(b)".to_owned());
        assert_eq!(
            expand("x$(a) $(1) $($(a)) $(b) $(", value),
            "x$(a)$(b) $(1) $($(a)$(b)) $(b) $("
        );
        assert_eq!(names("$(a)$(|b)$(c)").collect::<Vec<_>>(), ["a", "c"]);
    }
}
