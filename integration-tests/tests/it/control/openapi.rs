//! Checks that `docs/openapi.json` and the server agree.

use std::collections::BTreeSet;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::with_kvm_and;
use serde_json::Value;

fn description() -> Value {
    serde_json::from_str(include_str!("../../../../docs/openapi.json")).unwrap()
}

/// Validates `value` against `schema`, with the subset of JSON Schema that the file uses. A field
/// that the schema does not list is an error. `place` names the value in a failure.
fn check(description: &Value, schema: &Value, value: &Value, place: &str) {
    if let Some(reference) = schema["$ref"].as_str() {
        return check(
            description,
            description.pointer(&reference[1..]).expect(reference),
            value,
            place,
        );
    }
    assert!(
        schema["enum"].as_array().is_none_or(|choices| choices.contains(value)),
        "{place} is {value}"
    );
    match (schema["type"].as_str(), value) {
        (Some("object"), Value::Object(fields)) => {
            for name in schema["required"].as_array().into_iter().flatten() {
                assert!(fields.contains_key(name.as_str().unwrap()), "{place} lacks {name}");
            }
            for (name, field) in fields {
                let described =
                    schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]);
                check(description, described, field, &format!("{place}.{name}"));
            }
        }
        (Some("array"), Value::Array(items)) => {
            items.iter().for_each(|item| check(description, &schema["items"], item, place))
        }
        (None, _) if *schema == true => {}
        (Some("integer"), Value::Number(number)) if number.is_u64() => {}
        (Some("string"), Value::String(_)) | (Some("boolean"), Value::Bool(_)) => {}
        _ => panic!("{place} is {value}, but is described as {schema}"),
    }
}

fn check_reply(description: &Value, operation: &Value, (status, body): (u16, Value), place: &str) {
    let response = &operation["responses"][status.to_string()];
    let response = response["$ref"]
        .as_str()
        .map_or(response, |reference| description.pointer(&reference[1..]).unwrap());
    assert!(response.is_object(), "{place} gave {status}: {body}");
    match response["content"].as_object().and_then(|content| content.values().next()) {
        Some(media) => check(description, &media["schema"], &body, place),
        None => assert_eq!(body, "", "{place}"),
    }
}

/// Validates the reply to every `GET`. Other tests call this on guests whose replies have fields
/// that the built-in guest's lack.
pub fn check_every_get(api: &Api) {
    let description = description();
    for (path, operations) in description["paths"].as_object().unwrap() {
        if let Some(operation) = operations.get("get") {
            check_reply(&description, operation, (200, api.get(path)), path);
        }
    }
}

/// One method of one path in the file.
struct Operation<'a> {
    method: &'a str,
    /// The path as the file has it, such as `/drives/{id}`.
    template: &'a str,
    /// The path with its parameters filled in.
    path: String,
    spec: &'a Value,
}

#[test]
fn the_openapi_file_and_the_server_have_the_same_routes_and_bodies() {
    with_kvm_and(&["curl"], || {
        let image = tempfile::NamedTempFile::new().unwrap();
        image.as_file().set_len(4096).unwrap();
        let flags = format!("--disk {0},ro --pmem {0}", image.path().display());
        let (guest, api) = super::start("described", &flags);
        let description = description();
        let refusal = api.request("GET", "/nothing", "").1;
        let listing =
            refusal["fault_message"].as_str().unwrap().split_once("ebb serves: ").unwrap().1;
        let served = listing.split(", ").flat_map(|route| {
            let (methods, path) = route.split_once(' ').unwrap();
            methods.split('|').map(move |method| (method.to_owned(), path.to_owned()))
        });

        let mut operations = Vec::new();
        for (path, item) in description["paths"].as_object().unwrap() {
            for method in ["GET", "PUT", "POST", "PATCH", "DELETE"] {
                let id = if path.starts_with("/pmem") { "pmem0" } else { "disk0" };
                let concrete = path.replace("{holder}", "trim").replace("{id}", id);
                match item.get(method.to_lowercase()) {
                    Some(spec) => {
                        operations.push(Operation { method, template: path, path: concrete, spec })
                    }
                    None => {
                        let reply = api.request(method, &concrete, "{}").1.to_string();
                        let causes = ["Invalid request method", "not support"];
                        assert!(causes.iter().any(|cause| reply.contains(cause)), "{reply}");
                    }
                }
            }
        }
        let described = operations.iter().map(|it| (it.method.to_owned(), it.template.to_owned()));
        assert_eq!(served.collect::<BTreeSet<_>>(), described.collect());

        // A patch needs something to apply to, and the request that stops the guest must come last.
        operations.sort_by_key(|it| (it.path.ends_with("/stop"), it.method == "PATCH"));
        for Operation { method, path, spec: operation, .. } in operations {
            let media = &operation["requestBody"]["content"]["application/json"];
            let mut body = String::new();
            if media.is_object() {
                check(&description, &media["schema"], &media["example"], &path);
                let is_open = media["schema"]["additionalProperties"] == true;
                let refused =
                    api.request(method, &path, if is_open { "{" } else { r#"{"unknown": 1}"# });
                assert_eq!(refused.0, 400);
                check_reply(&description, operation, refused, &path);
                body = media["example"].to_string();
            }
            let reply = api.request(method, &path, &body);
            // These are refused because this guest has no tap, no vsock device and no init, and
            // may not create files, or because the request has no `Upgrade` header.
            let is_refused = path.starts_with("/network-interfaces")
                || path.contains("/snapshot")
                || path.ends_with("/vsock")
                || path.ends_with("/drop-behind")
                || path.ends_with("/ending");
            assert!(reply.0 < 300 || is_refused, "{method} {path}: {reply:?}");
            check_reply(&description, operation, reply, &path);
        }
        guest.succeed();
    });
}
