//! The `--image` flags: what `start` sets, and what `wait` expects.

use std::str::FromStr;

use serde_json::{Value, json};

use super::failure::Failure;
use crate::model::{Object, json::*, template};

const LISTS: [&str; 2] = ["containers", "initContainers"];

/// `CONTAINER=IMAGE`. The container may be `*`, or be left out if there is only one.
#[derive(Clone, Debug)]
pub struct Image {
    container: Option<String>,
    image: String,
}

impl FromStr for Image {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (container, image) = text
            .split_once('=')
            .map_or((None, text), |(name, image)| (Some(name.to_owned()), image));
        if image.is_empty() || !image.chars().all(|it| it.is_ascii_graphic()) {
            return Err(format!(
                "{image:?} is not an image; write CONTAINER=IMAGE, such as app=web:1.9"
            ));
        }
        Ok(Self {
            container,
            image: image.to_owned(),
        })
    }
}

/// `app=web:1.9, proxy=envoy:1.30`
pub fn describe(images: &[Image]) -> String {
    let written = images.iter().map(|it| match &it.container {
        Some(container) => format!("{container}={}", it.image),
        None => it.image.clone(),
    });
    written.collect::<Vec<_>>().join(", ")
}

/// A template of `workload` with these images. It fails if one is for no container of it.
pub fn set_all(images: &[Image], workload: &Object, template: &Value) -> Result<Value, Failure> {
    let names: Vec<&str> = LISTS
        .iter()
        .flat_map(|list| items(&template["spec"][list]))
        .map(|it| text(&it["name"]))
        .collect();
    let refuse = |message: String| {
        let known = format!("Its containers are {}.", names.join(", "));
        Err(Failure::usage(message).hint(known))
    };
    let mut new = template.clone();
    for Image { container, image } in images {
        let wanted = match (container.as_deref(), items(&template["spec"]["containers"])) {
            (Some(name), _) if name == "*" || names.contains(&name) => name,
            (Some(name), _) => return refuse(format!("{workload} has no container {name:?}")),
            (None, [only]) => text(&only["name"]),
            (None, _) => {
                return refuse(format!(
                    "say which container gets {image}: --image CONTAINER={image}"
                ));
            }
        };
        for list in LISTS {
            let containers = new
                .get_mut("spec")
                .and_then(|it| it.get_mut(list)?.as_array_mut());
            for container in containers.into_iter().flatten() {
                if wanted == "*" || container["name"] == wanted {
                    set(container, &["image"], &**image);
                }
            }
        }
    }
    Ok(new)
}

/// Whether a template of `workload` has all these images.
pub fn are_in(images: &[Image], workload: &Object, template: &Value) -> bool {
    set_all(images, workload, template).is_ok_and(|wanted| wanted == *template)
}

/// Whether the images are among those that a record lists for a release, which are shortened.
pub fn are_listed(images: &[Image], listed: &str) -> bool {
    images.iter().all(|it| {
        let short = template::images(&json!({"spec": {"containers": [{"image": it.image}]}}));
        listed.split(", ").any(|it| it == short)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Kind;

    #[test]
    fn every_image_must_be_in_the_container_that_it_names() {
        let template = json!({"spec": {
            "containers": [{"name": "app", "image": "web:2"}],
            "initContainers": [{"name": "migrate", "image": "tools:2"}],
        }});
        let workload = Object::new(Kind::DEPLOYMENT, json!({}));
        for (flags, expected) in [
            ("web:2", true),
            ("app=web:2 migrate=tools:2", true),
            ("app=web:2 migrate=tools:3", false),
            ("app=web:20", false),
            ("migrate=web:2", false),
            ("*=web:2", false),
            ("ap=web:2", false),
        ] {
            let images: Vec<Image> = flags.split(' ').map(|it| it.parse().unwrap()).collect();
            assert_eq!(are_in(&images, &workload, &template), expected, "{flags}");
        }
    }
}
