//! Downloads from the Hugging Face Hub.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{env, fs, io, iter, thread};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, HFResult, RepoTypeModel};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::error::{Error, Result};

/// The default of `HF_HUB_DOWNLOAD_TIMEOUT`, the longest wait for the server's next bytes.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// The number of retries of a request that fails transiently.
const MAX_RETRIES: usize = 2;
/// Smaller files download too quickly for a progress bar.
const MIN_PROGRESS_BYTES: u64 = 1 << 20;

/// The parts of `owner/name/file.gguf@revision`.
pub(super) struct HubName<'a> {
    repository: &'a str,
    pub(super) gguf_file: Option<&'a str>,
    revision: &'a str,
}

impl<'a> HubName<'a> {
    pub(super) fn parse(text: &'a str) -> Option<Self> {
        let (path, revision) = text.split_once('@').unwrap_or((text, "main"));
        let is_valid_segment = |segment: &str| {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
            !segment.is_empty() && !segment.starts_with('.') && segment.chars().all(is_allowed)
        };
        let (repository, gguf_file) = match path.match_indices('/').nth(1) {
            Some((slash, _)) => (&path[..slash], Some(&path[slash + 1..])),
            None => (path, None),
        };
        let is_valid = path.split('/').chain(revision.split('/')).all(is_valid_segment)
            && path.ends_with(".gguf") == gguf_file.is_some();
        is_valid.then_some(Self { repository, gguf_file, revision })
    }
}

pub(super) struct Repository {
    client: HFRepositorySync<RepoTypeModel>,
    state: Mutex<State>,
}

struct State {
    /// The requested revision, and after the first file its commit.
    revision: String,
    /// The result of each lookup.
    files: HashMap<String, Option<PathBuf>>,
    connection: Connection,
}

#[derive(PartialEq)]
enum Connection {
    Unknown,
    Online,
    /// Only the cache is read, for the given reason.
    Offline(String),
}

impl Repository {
    pub(super) fn open(name: &HubName<'_>) -> Result<Self> {
        let client = HFClient::builder().retry_max_attempts(MAX_RETRIES).build_sync();
        let to_error = |error| Error::invalid(format!("cannot use `HF_ENDPOINT`: {error}"));
        let (owner, repository) = hf_hub::split_id(name.repository);
        let connection = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
            .into_iter()
            .find(|variable| is_flag_set(variable))
            .map_or(Connection::Unknown, |name| Connection::Offline(format!("`{name}` is set")));
        let state = State { revision: name.revision.into(), files: HashMap::new(), connection };
        Ok(Self { client: client.map_err(to_error)?.model(owner, repository), state: state.into() })
    }

    pub(super) fn find_file(&self, name: &str) -> Result<Option<PathBuf>> {
        let state = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = state.files.get(name) {
            return Ok(known.clone());
        }
        let path = self.fetch_file(name, state)?;
        // The cache stores a file as `snapshots/COMMIT/NAME`.
        let depth = Path::new(name).components().count();
        let commit = path.as_deref().and_then(|path| path.ancestors().nth(depth)?.file_name());
        if let Some(commit) = commit {
            state.revision = commit.to_string_lossy().into_owned();
        }
        state.files.insert(name.into(), path.clone());
        Ok(path)
    }

    pub(super) fn explain_missing_file(&self, description: &str) -> String {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        match &state.connection {
            Connection::Offline(reason) => {
                format!("{description} is not in the cache, and {reason}")
            }
            _ if state.files.values().any(Option::is_some) => {
                format!("the repository has no {description}")
            }
            _ => format!(
                "no directory has this name, and the Hub has no such repository with a \
                 {description} at revision {}",
                state.revision
            ),
        }
    }

    fn fetch_file(&self, name: &str, state: &mut State) -> Result<Option<PathBuf>> {
        let request = self.client.download_file().filename(name).revision(&state.revision);
        let read_cache = || request.clone().local_files_only(true).send();
        if let Connection::Offline(_) = state.connection {
            return Ok(read_cache().ok());
        }
        let error = match self.download_file(name, &state.revision, &mut state.connection) {
            Ok(path) => return Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => {
                state.connection = Connection::Online;
                return Ok(None);
            }
            Err(error) => error,
        };
        let is_unreachable = match &error {
            HFError::Request { source, .. } => source.is_connect() || source.is_timeout(),
            HFError::Io(error) => error.kind() == io::ErrorKind::TimedOut,
            _ => false,
        };
        match read_cache() {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            // A model that is already in the cache loads without a network, as in offline mode.
            Err(_)
                if is_unreachable
                    && state.connection == Connection::Unknown
                    && state.files.values().any(Option::is_some) =>
            {
                let reason = format!("the Hub is unreachable: {}", describe_causes(&error));
                state.connection = Connection::Offline(reason);
                Ok(None)
            }
            Err(_) => Err(convert_error(name, &error, is_unreachable)),
        }
    }

    /// Downloads on another thread, because the client has no timeout of its own.
    fn download_file(
        &self,
        name: &str,
        revision: &str,
        connection: &mut Connection,
    ) -> HFResult<PathBuf> {
        let (sender, messages) = mpsc::channel();
        let (client, filename, revision) =
            (self.client.clone(), name.to_owned(), revision.to_owned());
        thread::Builder::new().spawn(move || {
            let reporter = Arc::new(Reporter { sender, expected_bytes: AtomicU64::new(0) });
            let request = client.download_file().filename(filename).revision(revision);
            let result = request.progress(reporter.clone()).send().and_then(|path| {
                verify_size(path, reporter.expected_bytes.load(Ordering::Relaxed))
            });
            // The receiver is gone after a timeout.
            let _ = reporter.sender.send(Message::Finished(result));
        })?;

        let timeout = (env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok())
            .and_then(|seconds| Duration::try_from_secs_f64(seconds.parse().ok()?).ok())
            .unwrap_or(DEFAULT_TIMEOUT);
        let mut bar = ProgressBar::hidden();
        loop {
            match messages.recv_timeout(timeout) {
                Ok(Message::Started(total_bytes)) => {
                    *connection = Connection::Online;
                    bar = create_progress_bar(name, total_bytes);
                }
                Ok(Message::Received(byte_count)) => bar.set_position(byte_count),
                Ok(Message::Finished(result)) => return result,
                Err(RecvTimeoutError::Timeout) => {
                    let reason =
                        format!("no data arrived for {timeout:?} (`HF_HUB_DOWNLOAD_TIMEOUT`)");
                    return Err(io::Error::new(io::ErrorKind::TimedOut, reason).into());
                }
                Err(error) => return Err(io::Error::other(error).into()),
            }
        }
    }
}

enum Message {
    /// The size of the file.
    Started(u64),
    /// The number of bytes so far.
    Received(u64),
    Finished(HFResult<PathBuf>),
}

struct Reporter {
    sender: Sender<Message>,
    /// The size that the server announced, or 0.
    expected_bytes: AtomicU64,
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let _ = self.sender.send(match *event {
            DownloadEvent::Start { total_bytes, .. } => {
                self.expected_bytes.store(total_bytes, Ordering::Relaxed);
                Message::Started(total_bytes)
            }
            DownloadEvent::Progress { ref files } => {
                Message::Received(files.iter().map(|file| file.bytes_completed).sum())
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                Message::Received(bytes_completed)
            }
            DownloadEvent::Complete => return,
        });
    }
}

/// Removes the file from the cache if it has the wrong size. The client stores any response body,
/// even an error page, or one that a closed connection has truncated.
fn verify_size(path: PathBuf, expected_bytes: u64) -> HFResult<PathBuf> {
    let actual_bytes = fs::metadata(&path)?.len();
    if expected_bytes == 0 || actual_bytes == expected_bytes {
        return Ok(path);
    }
    // The snapshot's file is a link to a blob, or on Windows a copy of it.
    let blob = fs::canonicalize(&path)?;
    fs::remove_file(&path)?;
    let _ = fs::remove_file(blob);
    let reason = format!("the server sent {actual_bytes} bytes, expected {expected_bytes}");
    Err(io::Error::new(io::ErrorKind::InvalidData, reason).into())
}

fn create_progress_bar(name: &str, total_bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
    match style {
        Ok(style)
            if total_bytes >= MIN_PROGRESS_BYTES
                && !is_flag_set("HF_HUB_DISABLE_PROGRESS_BARS") =>
        {
            let bar = ProgressBar::new(total_bytes).with_style(style);
            bar.with_message(name.to_owned()).with_finish(ProgressFinish::AndClear)
        }
        _ => ProgressBar::hidden(),
    }
}

fn convert_error(name: &str, error: &HFError, is_unreachable: bool) -> Error {
    let (kind, cause) = match error {
        HFError::AuthRequired { context } | HFError::Forbidden { context } => {
            let cause = match context.error_code.as_deref() {
                Some("GatedRepo") => {
                    "the repository is gated; accept its terms on the Hub, and set `HF_TOKEN`"
                }
                _ => {
                    "no directory has this name, and the repository is missing, private or gated; \
                     check the name and `HF_TOKEN`"
                }
            };
            (io::ErrorKind::PermissionDenied, cause)
        }
        _ if is_unreachable => (
            io::ErrorKind::NetworkUnreachable,
            "it is not in the cache, and the Hub is unreachable",
        ),
        HFError::Request { .. } => {
            (io::ErrorKind::ConnectionAborted, "the download was interrupted")
        }
        _ => (io::ErrorKind::Other, "the download failed"),
    };
    io::Error::new(kind, format!("cannot get {name}: {cause}: {}", describe_causes(error))).into()
}

/// Formats `error` and its root cause, which an HTTP client's message omits.
fn describe_causes(error: &HFError) -> String {
    let causes = iter::successors(std::error::Error::source(error), |cause| cause.source());
    causes.last().map_or_else(|| error.to_string(), |root| format!("{error}: {root}"))
}

fn is_flag_set(variable: &str) -> bool {
    env::var(variable)
        .is_ok_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "on" | "yes"))
}
