//! `--pull`, and registries that are slow or have stalled. The registry is a server of the test's
//! own, on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ebb_integration_tests::eventually_within;
use ebb_integration_tests::lab::Kernel;
use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::ebb;
use parking_lot::Mutex;
use serde_json::Value;

use super::bad_input::assert_refused;
use super::cache_files;
use super::layouts::{Layout, digest_in, name_in};

const PROMISED_TIMEOUT: Duration = Duration::from_secs(60);
/// The first byte of a TLS handshake, which skopeo tries before plain HTTP.
const TLS_HANDSHAKE: u8 = 0x16;

#[derive(Clone, Copy, Default, PartialEq)]
enum Behaviour {
    #[default]
    Normal,
    /// The registry closes each connection at once.
    Down,
    StallsOnTheManifest,
    StallsInTheLayer,
    /// The registry sends the layer byte by byte, and takes longer than the timeout in all.
    Slow,
}

#[derive(Default)]
struct State {
    layout: Layout,
    /// The descriptor that every tag names.
    tagged: Value,
    behaviour: Behaviour,
    connections: usize,
}

pub struct Registry {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Registry {
    /// Starts a registry whose image has the name `first`.
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let registry = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        registry.push("first");
        let state = Arc::clone(&registry.state);
        thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                let state = Arc::clone(&state);
                // An error means that skopeo has gone, which the test sees for itself.
                thread::spawn(move || serve(&stream, &state).ok());
            }
        });
        registry
    }

    /// Moves the tags to an index, whose image for amd64 has this name.
    fn push(&self, name: &str) {
        let State { layout, tagged, .. } = &mut *self.state.lock();
        let images = [("386", "386"), ("amd64/v2", "v2"), ("amd64", name)];
        let images = images.map(|(platform, name)| layout.image(platform, name));
        *tagged = layout.index(&images);
    }

    fn behave(&self, behaviour: Behaviour) {
        self.state.lock().behaviour = behaviour;
    }

    pub fn reference(&self, end: &str) -> String {
        format!("{}/job{end}", self.address)
    }

    pub fn digest(&self) -> String {
        digest_in(&self.state.lock().tagged).into()
    }

    pub fn connections(&self) -> usize {
        self.state.lock().connections
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    state.lock().connections += 1;
    let behaviour = state.lock().behaviour;
    let mut input = BufReader::new(stream);
    if behaviour == Behaviour::Down || input.fill_buf()?.starts_with(&[TLS_HANDSHAKE]) {
        return Ok(());
    }
    let request: Vec<_> =
        (&mut input).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let path = request.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default();
    let is_manifest = path.contains("/manifests/");
    let body = {
        let State { layout, tagged, .. } = &*state.lock();
        let name = path.rsplit('/').next().unwrap();
        let digest = if is_manifest && !name.contains(':') { digest_in(tagged) } else { name };
        layout.blobs.get(digest).cloned().unwrap_or_default()
    };
    let mut wait_for_the_client_to_go = || input.fill_buf().map(drop);
    if is_manifest && behaviour == Behaviour::StallsOnTheManifest {
        return wait_for_the_client_to_go();
    }
    let document: Value = serde_json::from_slice(&body).unwrap_or_default();
    let media_type = document["mediaType"].as_str().unwrap_or("application/octet-stream");
    let length = body.len();
    write!(
        stream,
        "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: {media_type}\r\nContent-Length: {length}\r\n\r\n"
    )?;
    let is_layer = length > 0 && document.is_null();
    match behaviour {
        Behaviour::StallsInTheLayer if is_layer => {
            stream.write_all(&body[..length / 2])?;
            wait_for_the_client_to_go()
        }
        Behaviour::Slow if is_layer => body.iter().try_for_each(|&byte| {
            thread::sleep(PROMISED_TIMEOUT.mul_f64(1.1 / length as f64));
            stream.write_all(&[byte])
        }),
        _ => stream.write_all(&body),
    }
}

#[track_caller]
pub fn pull(flags: &str, reference: &str) -> PathBuf {
    Running::start(&mut ebb(&format!("image add {flags} {reference}"))).succeed().trim_end().into()
}

#[test]
fn a_cached_image_is_used_without_asking_the_registry() {
    let registry = Registry::start();
    let image = pull("", &registry.reference(":latest"));
    assert_eq!(name_in(&image), "first");
    let by_digest = format!("@{}", registry.digest());
    let connections = registry.connections();
    registry.push("second");
    for flags in ["", "--pull missing", "--pull never"] {
        for end in [":latest", "", &by_digest] {
            assert_eq!(pull(flags, &registry.reference(end)), image, "{flags} {end}");
        }
    }
    assert_eq!(registry.connections(), connections);
}

#[test]
fn pull_always_follows_a_tag_and_fails_if_the_registry_does() {
    let registry = Registry::start();
    let reference = registry.reference(":1");
    assert_eq!(name_in(&pull("--pull always", &reference)), "first");
    registry.push("second");
    assert_eq!(name_in(&pull("--pull always", &reference)), "second");
    registry.behave(Behaviour::Down);
    assert_refused(ebb("image add --pull always").arg(&reference), 1, "skopeo has failed");
    assert_eq!(name_in(&pull("", &reference)), "second");
}

#[test]
fn pull_never_refuses_an_image_that_is_not_cached() {
    let registry = Registry::start();
    for end in [":1".into(), format!("@{}", registry.digest())] {
        let reference = registry.reference(&end);
        assert_refused(ebb("image add --pull never").arg(&reference), 1, "not in the cache");
        let mut run = ebb(&format!("run --pull never --image {reference} --kernel"));
        assert_refused(run.arg(Kernel::Cloud.path()).args(["--", "true"]), 125, "not in the cache");
    }
    assert_eq!((registry.connections(), cache_files()), (0, Vec::new()));
}

/// The cases take a minute each, so they run in parallel.
#[test]
fn a_stalled_pull_is_given_up_within_a_minute_and_a_slow_one_goes_on() {
    let start = |behaviour| {
        let registry = Registry::start();
        registry.push(if behaviour == Behaviour::Slow { "slow" } else { "stalled" });
        registry.behave(behaviour);
        let pull = Running::start(ebb("image add").arg(registry.reference(":1")));
        (pull, Instant::now() + PROMISED_TIMEOUT)
    };
    let (slow, _) = start(Behaviour::Slow);
    // The last two are for one image, so one of them waits for the other's pull.
    let stalls =
        [Behaviour::StallsOnTheManifest, Behaviour::StallsInTheLayer, Behaviour::StallsInTheLayer];
    for (mut stalled, deadline) in stalls.map(start) {
        let left = deadline.saturating_duration_since(Instant::now());
        eventually_within(left, "ebb to give up", || stalled.has_ended(), |&has_ended| has_ended);
        let ended = stalled.wait();
        assert!(
            ended.status == Some(1) && ended.stderr.contains("the registry has stalled"),
            "{ended:?}"
        );
    }
    assert_eq!(name_in(slow.succeed().trim_end().as_ref()), "slow");
    assert!(!cache_files().iter().any(|kind| kind == "pull" || kind == "lock"));
}
