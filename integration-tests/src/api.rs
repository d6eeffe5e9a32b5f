//! A client for a guest's control socket.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::process::output_of;
use crate::product::runtime_dir;

/// The path of a control socket.
pub struct Api(pub PathBuf);

impl Api {
    /// The socket of a guest that this thread started.
    pub fn of(name: &str) -> Self {
        Self(runtime_dir().join(format!("{name}.sock")))
    }

    /// Sends a request with curl, and returns the status and the body of the reply. A body that is
    /// not JSON comes back as a string.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: &str) -> (u16, Value) {
        let mut curl = Command::new("curl");
        curl.args(["-sS", "-m", "60", "-w", "%{http_code}", "-X", method, "--unix-socket"])
            .arg(&self.0);
        if !body.is_empty() {
            curl.args(["--data-raw", body]);
        }
        let output = output_of(curl.arg(format!("http://localhost{path}")));
        let (body, status) = output.split_at(output.len() - 3);
        (status.parse().unwrap(), serde_json::from_str(body).unwrap_or_else(|_| body.into()))
    }

    /// The body of a `GET` that must succeed.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let (status, body) = self.request("GET", path, "");
        assert_eq!(status, 200, "{path}: {body}");
        body
    }

    /// Returns the body of a `GET`, or `None` if the request fails. This does not use curl, which
    /// is too heavy to poll with.
    pub fn fetch(&self, path: &str) -> Option<String> {
        self.send("GET", path, "")
    }

    /// Sends any request without curl. Returns the reply's body, or `None` if the request fails.
    pub fn send(&self, method: &str, path: &str, body: &str) -> Option<String> {
        let mut stream = UnixStream::connect(&self.0).ok()?;
        stream.set_read_timeout(Some(crate::TIMEOUT / 4)).ok()?;
        let request =
            format!("{method} {path} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).ok()?;
        let mut stream = BufReader::new(stream);
        let mut reply = String::new();
        stream.read_line(&mut reply).ok()?;
        // Firecracker keeps the connection open after a reply with no body, so reading to the end
        // would block.
        if reply.contains(" 204 ") {
            return Some(String::new());
        }
        stream.read_to_string(&mut reply).ok()?;
        let (head, body) = reply.split_once("\r\n\r\n")?;
        head.starts_with("HTTP/1.0 2").then(|| body.into())
    }

    /// A number in `GET /ebb/v1/guest`, by its JSON pointer.
    #[track_caller]
    pub fn status(&self, pointer: &str) -> u64 {
        let status: Value = serde_json::from_str(&self.fetch("/ebb/v1/guest").unwrap()).unwrap();
        status.pointer(pointer).and_then(Value::as_u64).unwrap_or_else(|| panic!("{status}"))
    }

    /// Sends a request that must be answered with 204 No Content.
    #[track_caller]
    pub fn change(&self, method: &str, path: &str, body: Value) {
        assert_eq!(
            self.request(method, path, &body.to_string()),
            (204, "".into()),
            "{method} {path}"
        );
    }
}
