//! The HTTP that a guest speaks with MMDS.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use http::StatusCode;
use httparse::{EMPTY_HEADER, Header, Request, Status};
use serde_json::Value;

use super::{Settings, Store};

/// The limit on a request, with its headers and its body. It is Firecracker's.
pub const MAX_REQUEST_BYTES: usize = 2500;
/// No request within the limit has more headers.
const MAX_HEADERS: usize = MAX_REQUEST_BYTES / "a:\n".len();
const TOKEN_PATH: &str = "/latest/api/token";
const TOKEN_HEADERS: &[&str] = &["X-metadata-token", "X-aws-ec2-metadata-token"];
const LIFETIME_HEADERS: &[&str] =
    &["X-metadata-token-ttl-seconds", "X-aws-ec2-metadata-token-ttl-seconds"];
const LIFETIME_SECONDS: RangeInclusive<u64> = 1..=21_600;
const JSON: &str = "application/json";

/// Answers a guest's requests.
pub struct Responder {
    settings: Settings,
    store: Store,
}

/// The answer to one request.
pub struct Answer {
    /// The length of the request.
    pub consumed: usize,
    /// The whole response.
    pub response: Vec<u8>,
    /// Whether the connection is to be closed after it.
    pub is_last: bool,
}

struct Reply {
    status: StatusCode,
    content_type: &'static str,
    /// A further header, with the end of its line.
    header: String,
    body: String,
}

impl Reply {
    fn text(status: StatusCode, body: impl Into<String>) -> Self {
        Self { status, content_type: "text/plain", header: String::new(), body: body.into() }
    }

    fn not_found(path: &str) -> Self {
        Self::text(StatusCode::NOT_FOUND, format!("MMDS has nothing at {path}"))
    }

    fn into_answer(self, consumed: usize, is_last: bool) -> Answer {
        let Self { status, content_type, header, body } = self;
        let connection = if is_last { "close" } else { "keep-alive" };
        let response = format!(
            "HTTP/1.1 {status}\r\nConnection: {connection}\r\nContent-Type: {content_type}\r\n\
             Content-Length: {}\r\n{header}\r\n{body}",
            body.len()
        );
        Answer { consumed, response: response.into(), is_last }
    }
}

impl Responder {
    /// Creates a responder that serves the data of `store`.
    pub fn new(settings: Settings, store: Store) -> Self {
        Self { settings, store }
    }

    /// Answers the request that `input` starts with, or returns `None` if that is not whole yet.
    /// With [`MAX_REQUEST_BYTES`] of input there is always an answer.
    pub fn answer(&self, input: &[u8], now: Instant) -> Option<Answer> {
        let refuse =
            |status, cause: String| Some(Reply::text(status, cause).into_answer(input.len(), true));
        let input = &input[..input.len().min(MAX_REQUEST_BYTES)];
        let mut headers = vec![EMPTY_HEADER; MAX_HEADERS];
        let mut request = Request::new(&mut headers);
        let length = match request.parse(input) {
            Ok(Status::Complete(head)) => match body_length(&request) {
                Some(body) => head.saturating_add(body),
                None => {
                    return refuse(
                        StatusCode::BAD_REQUEST,
                        "a body needs a valid Content-Length".into(),
                    );
                }
            },
            Ok(Status::Partial) => input.len() + 1,
            Err(error @ httparse::Error::Version) => {
                return refuse(StatusCode::NOT_IMPLEMENTED, error.to_string());
            }
            Err(error) => return refuse(StatusCode::BAD_REQUEST, error.to_string()),
        };
        if length > MAX_REQUEST_BYTES {
            let cause = format!("the request is over the limit of {MAX_REQUEST_BYTES} bytes");
            return refuse(StatusCode::PAYLOAD_TOO_LARGE, cause);
        }
        // A client takes the body of a reply to `HEAD` for the start of the next reply.
        let is_last = request.version == Some(0)
            || request.method == Some("HEAD")
            || has_value(&request, "Connection", "close");
        (length <= input.len()).then(|| self.reply(&request, now).into_answer(length, is_last))
    }

    fn reply(&self, request: &Request<'_, '_>, now: Instant) -> Reply {
        let Some(path) = request.path.and_then(plain_path) else {
            return Reply::text(StatusCode::BAD_REQUEST, "the path must start with /");
        };
        let status = match request.method {
            Some("GET") => return self.read(request, &path, now),
            Some("PUT") => return self.issue_token(request, &path, now),
            Some("PATCH" | "DELETE") => StatusCode::METHOD_NOT_ALLOWED,
            _ => StatusCode::NOT_IMPLEMENTED,
        };
        Reply {
            header: "Allow: GET, PUT\r\n".into(),
            ..Reply::text(status, "MMDS takes only GET and PUT")
        }
    }

    fn read(&self, request: &Request<'_, '_>, path: &str, now: Instant) -> Reply {
        let is_valid = |token: &Header<'_>| self.store.tokens().is_valid(now, token.value);
        if self.settings.requires_token && !find(request, TOKEN_HEADERS).is_some_and(is_valid) {
            let cause = format!(
                "the request has no valid token; get one with PUT {TOKEN_PATH}, and send it as X-metadata-token"
            );
            return Reply::text(StatusCode::UNAUTHORIZED, cause);
        }
        let wants_json = has_value(request, "Accept", JSON) && !self.settings.is_always_text;
        let found = |body| Reply::text(StatusCode::OK, body);
        self.store.read(|data| match data.pointer(path.strip_suffix('/').unwrap_or(path)) {
            None => Reply::not_found(path),
            Some(value) if wants_json => Reply { content_type: JSON, ..found(value.to_string()) },
            Some(Value::String(text)) => found(text.clone()),
            Some(Value::Object(fields)) => {
                let line = |(key, value): (&String, &Value)| {
                    format!("{key}{}", if value.is_object() { "/" } else { "" })
                };
                found(fields.iter().map(line).collect::<Vec<_>>().join("\n"))
            }
            Some(_) => Reply::text(
                StatusCode::NOT_IMPLEMENTED,
                "only a string or an object can be read as text",
            ),
        })
    }

    fn issue_token(&self, request: &Request<'_, '_>, path: &str, now: Instant) -> Reply {
        // A proxy in the guest adds this header, and must not get a token for its clients.
        if find(request, &["X-Forwarded-For"]).is_some() {
            return Reply::text(StatusCode::BAD_REQUEST, "a PUT must not have X-Forwarded-For");
        }
        if path != TOKEN_PATH {
            return Reply::not_found(path);
        }
        let lifetime = find(request, LIFETIME_HEADERS).and_then(|header| {
            Some((
                header.name,
                number(header).filter(|seconds| LIFETIME_SECONDS.contains(seconds))?,
            ))
        });
        let Some((name, seconds)) = lifetime else {
            let (least, most) = LIFETIME_SECONDS.into_inner();
            let cause = format!("give X-metadata-token-ttl-seconds, from {least} to {most}");
            return Reply::text(StatusCode::BAD_REQUEST, cause);
        };
        match self.store.tokens().issue(now, Duration::from_secs(seconds)) {
            // EC2's clients read the lifetime from the reply.
            Some(token) => Reply {
                header: format!("{name}: {seconds}\r\n"),
                ..Reply::text(StatusCode::OK, token)
            },
            None => {
                Reply::text(StatusCode::INTERNAL_SERVER_ERROR, "the host gives no random bytes")
            }
        }
    }
}

fn find<'r>(request: &'r Request<'_, '_>, names: &[&str]) -> Option<&'r Header<'r>> {
    request
        .headers
        .iter()
        .find(|header| names.iter().any(|name| name.eq_ignore_ascii_case(header.name)))
}

fn has_value(request: &Request<'_, '_>, name: &str, value: &str) -> bool {
    find(request, &[name]).is_some_and(|header| header.value.eq_ignore_ascii_case(value.as_bytes()))
}

fn number<T: std::str::FromStr>(header: &Header<'_>) -> Option<T> {
    str::from_utf8(header.value).ok()?.parse().ok()
}

/// Returns `None` if the headers do not give the length of a body that follows.
fn body_length(request: &Request<'_, '_>) -> Option<usize> {
    let length = find(request, &["Content-Length"]).map_or(Some(0), number);
    length.filter(|_| !has_value(request, "Transfer-Encoding", "chunked"))
}

/// The path of a request's target, without any host, and with each run of slashes as one.
fn plain_path(target: &str) -> Option<String> {
    let path = match target.strip_prefix("http://") {
        Some(rest) => &rest[rest.find('/')?..],
        None => target,
    };
    let mut characters: Vec<_> = path.chars().collect();
    characters.dedup_by(|next, previous| [*previous, *next] == ['/'; 2]);
    path.starts_with('/').then(|| characters.into_iter().collect())
}
