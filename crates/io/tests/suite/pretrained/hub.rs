//! Downloads from a local mock of the Hub. The client reads environment variables, so it runs in a
//! child process.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{env, io, thread};

use super::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy, PartialEq)]
enum Behavior {
    Normal,
    Gated,
    Missing,
    /// Closes the connection in the middle of the weights.
    Interrupted,
    /// Answers the request for the weights with an error page.
    ErrorPage,
    /// Never finishes sending the weights.
    Stalled,
}

struct MockHub {
    endpoint: String,
    behavior: Arc<Mutex<Behavior>>,
    cache: TempDir,
}

impl MockHub {
    fn start() -> Result<Self> {
        let (listener, files) = (TcpListener::bind("127.0.0.1:0")?, get_case("bert").save()?);
        let endpoint = format!("http://{}", listener.local_addr()?);
        let files = ["config.json", "model.safetensors"]
            .map(|name| (name, fs::read(files.path().join(name)).unwrap()));
        let behavior = Arc::new(Mutex::new(Behavior::Normal));
        let current_behavior = behavior.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let behavior = *current_behavior.lock().unwrap();
                // The client may disconnect at any time.
                let _ = send_response(&stream, &files, behavior);
            }
        });
        Ok(Self { endpoint, behavior, cache: tempfile::tempdir()? })
    }

    /// Loads `owner/model` in a child process with the extra environment `variables`, and asserts
    /// that its report contains `expected`.
    #[track_caller]
    fn assert_load_reports(&self, behavior: Behavior, variables: &[(&str, &str)], expected: &str) {
        *self.behavior.lock().unwrap() = behavior;
        let mut command = Command::new(env::current_exe().unwrap());
        let is_inherited = |name: &str| !name.starts_with("HF_") && !name.contains("HUGGINGFACE");
        command.env_clear().envs(env::vars_os().filter(|x| is_inherited(&x.0.to_string_lossy())));
        command.env("HF_HOME", self.cache.path()).env("HF_ENDPOINT", &self.endpoint);
        command.env("NO_PROXY", "127.0.0.1").env("MOCK_HUB_MODEL", "owner/model");
        command.args(["--ignored", "--nocapture", "hub::report_load_result"]);
        let output = command.envs(variables.iter().copied()).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains(expected), "expected {expected:?} in: {report}");
    }
}

fn send_response(
    mut stream: &TcpStream,
    files: &[(&str, Vec<u8>)],
    behavior: Behavior,
) -> io::Result<()> {
    let mut lines = BufReader::new(stream).lines().map_while(io::Result::ok);
    let request = lines.next().unwrap_or_default();
    lines.find(String::is_empty);
    let send_header = |mut stream: &TcpStream, status_and_fields: &str| {
        write!(stream, "HTTP/1.1 {status_and_fields}\r\nConnection: close\r\n\r\n")
    };
    let file = files.iter().find(|(name, _)| request.contains(&format!("/{name} ")));
    let (name, contents) = match (behavior, file) {
        (Behavior::Gated, _) => return send_header(stream, "401 Error\r\nX-Error-Code: GatedRepo"),
        (Behavior::Missing, _) | (_, None) => return send_header(stream, "404 Error"),
        (_, Some(file)) => file,
    };
    let len = contents.len();
    let fields =
        format!("200 OK\r\nETag: \"{name}\"\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {len}");
    match behavior {
        _ if request.starts_with("HEAD") => send_header(stream, &fields),
        Behavior::ErrorPage if *name != "config.json" => {
            send_header(stream, "403 Error").and_then(|()| stream.write_all(b"expired"))
        }
        Behavior::Interrupted | Behavior::Stalled if *name != "config.json" => {
            send_header(stream, &fields).and_then(|()| stream.write_all(&contents[..len / 2]))?;
            // This read ends when the client disconnects.
            (behavior == Behavior::Stalled).then(|| lines.next());
            Ok(())
        }
        _ => send_header(stream, &fields).and_then(|()| stream.write_all(contents)),
    }
}

#[test]
#[ignore = "the other tests of this module run it in a child process"]
fn report_load_result() {
    let Some(name) = env::var_os("MOCK_HUB_MODEL") else { return };
    match Pretrained::load(name) {
        Ok(pretrained) => {
            get_case("bert").assert_output(&pretrained);
            println!("loaded; tokenizer: {:?}", pretrained.source.find_file("tokenizer.json"));
        }
        Err(error) => println!("{error}"),
    }
}

const LOADED: &str = "loaded; tokenizer: Ok(None)";

#[test]
fn failed_downloads_name_their_cause_and_leave_a_usable_cache() -> Result {
    let (hub, offline) = (MockHub::start()?, [("HF_HUB_OFFLINE", "1")]);
    hub.assert_load_reports(Behavior::Gated, &[], "the repository is gated");
    hub.assert_load_reports(Behavior::Missing, &[], "the Hub has no such repository");
    hub.assert_load_reports(Behavior::Interrupted, &[], "the download was interrupted");
    hub.assert_load_reports(Behavior::ErrorPage, &[], "the server sent 7 bytes");
    hub.assert_load_reports(
        Behavior::Stalled,
        &[("HF_HUB_DOWNLOAD_TIMEOUT", "0.3")],
        "no data arrived",
    );
    hub.assert_load_reports(
        Behavior::Normal,
        &offline,
        "is not in the cache, and `HF_HUB_OFFLINE`",
    );
    hub.assert_load_reports(Behavior::Normal, &[], LOADED);
    let snapshot = hub.cache.path().join("hub/models--owner--model/snapshots").join(COMMIT);
    assert!(snapshot.join("model.safetensors").exists());
    hub.assert_load_reports(Behavior::Missing, &offline, LOADED);
    Ok(())
}

#[test]
fn without_a_network_only_cached_models_load() -> Result {
    let hub = MockHub::start()?;
    // A connection holds its local port, on which nothing listens.
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let connection = TcpStream::connect(listener.local_addr()?)?;
    let closed_endpoint = format!("http://{}", connection.local_addr()?);
    let no_network = [("HF_ENDPOINT", &*closed_endpoint)];
    hub.assert_load_reports(Behavior::Normal, &no_network, "the Hub is unreachable");
    hub.assert_load_reports(Behavior::Normal, &[], LOADED);
    hub.assert_load_reports(Behavior::Normal, &no_network, LOADED);
    Ok(())
}
