//! Speech recognition with Whisper.

use std::collections::BTreeMap;
use std::path::Path;

use tensor_core::{DType, Tensor};
use tensor_graph::pretrained::{
    EncoderInput, FinishReason, GenerationConfig, GeneratorOptions, Request, RequestId, TokenEvent,
    TokenGenerator,
};

use super::TranscribeOptions;
use super::config::{parse_generation_config, read_generation_settings};
use super::whisper_tokens::WhisperTokens;
use crate::Result;
use crate::pretrained::{Audio, AudioProcessor, LoadOptions, Pretrained, Storage, Tokenizer};

/// Timestamps count the outputs of the encoder, whose stride is 2.
const FRAMES_PER_TIMESTAMP: usize = 2;

/// A run of speech.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Segment {
    /// The start, in seconds from that of the audio.
    pub start_seconds: f64,
    /// The end, in seconds from the start of the audio.
    pub end_seconds: f64,
    /// The text, usually with a leading space.
    pub text: String,
    /// The tokens of the text, without timestamps.
    pub tokens: Vec<u32>,
}

/// The result of one transcription.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Transcript {
    /// The text of all segments, without surrounding whitespace.
    pub text: String,
    /// The code of the spoken language, such as `de`. An English-only model has none.
    pub language: Option<String>,
    /// The segments. Without timestamps, one covers all of the audio.
    pub segments: Vec<Segment>,
}

/// The progress of one transcription. Each window of audio gives one event.
#[derive(Debug)]
#[non_exhaustive]
pub struct TranscriptEvent {
    /// The request.
    pub request: RequestId,
    /// The new segments.
    pub segments: Vec<Segment>,
    /// The duration of the audio that is transcribed so far.
    pub processed_seconds: f64,
    /// Set in the last event of a request: its whole result, or why it failed.
    pub result: Option<Result<Transcript>>,
}

/// The state of one transcription.
#[derive(Debug)]
struct Job {
    /// The ID of the first window, which identifies the transcription.
    id: Option<RequestId>,
    /// The request of each window, without the window's features.
    template: Request,
    features: Tensor,
    /// The frames of audio, without padding.
    frame_count: usize,
    window_start: usize,
    window_tokens: Vec<u32>,
    transcript: Transcript,
}

/// Transcribes or translates speech of any length with a Whisper model.
///
/// ```no_run
/// use tensor_io::pretrained::{Audio, TranscribeOptions, Transcriber};
///
/// let mut transcriber = Transcriber::load("openai/whisper-tiny")?;
/// let audio = Audio::read_wav("speech.wav")?;
/// println!("{}", transcriber.transcribe(&audio, &TranscribeOptions::new())?.text);
/// # Ok::<(), tensor_io::Error>(())
/// ```
#[derive(Debug)]
pub struct Transcriber {
    /// The settings of later requests, such as `num_beams`: at first, those of the model.
    pub config: GenerationConfig,
    tokenizer: Tokenizer,
    processor: AudioProcessor,
    tokens: WhisperTokens,
    engine: TokenGenerator,
    /// Transcriptions by the ID of their current window.
    jobs: BTreeMap<RequestId, Job>,
    /// Events that no call has returned yet.
    events: Vec<TranscriptEvent>,
}

impl Transcriber {
    /// Loads a Hub name or a directory, with the weights as they are stored.
    ///
    /// # Errors
    /// As for [`LoadOptions::load`] and [`new`](Self::new).
    #[doc(alias = "from_pretrained")]
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        Self::new(
            &LoadOptions::new().storage(Storage::AsStored).load(&name)?,
            GeneratorOptions::new(),
        )
    }

    /// Creates a transcriber with the current weights of `pretrained`, which it shares.
    ///
    /// # Errors
    /// If the model is not Whisper, an option is invalid, or a configuration file is missing or has
    /// a setting that is not implemented.
    pub fn new(pretrained: &Pretrained, options: GeneratorOptions) -> Result<Self> {
        let Pretrained { model, params, source, .. } = pretrained;
        let (processor, tokenizer) =
            (AudioProcessor::load_from(source)?, Tokenizer::load_from(source)?);
        let settings = read_generation_settings(source)?;
        Ok(Self {
            config: parse_generation_config(&settings, source, &tokenizer)?,
            tokenizer,
            processor,
            tokens: WhisperTokens::parse(&settings)?,
            engine: TokenGenerator::new(model, params, options)?,
            jobs: BTreeMap::new(),
            events: Vec::new(),
        })
    }

    /// Transcribes all of `audio`. Other requests advance too, and the next [`step`](Self::step)
    /// returns their events.
    ///
    /// # Errors
    /// As for [`submit`](Self::submit) and [`step`](Self::step), or if the request fails.
    pub fn transcribe(&mut self, audio: &Audio, options: &TranscribeOptions) -> Result<Transcript> {
        let request = self.submit(audio, options)?;
        loop {
            self.advance_jobs().inspect_err(|_| self.cancel(request))?;
            let mut events = self.events.extract_if(.., |event| event.request == request);
            if let Some(result) = events.find_map(|event| event.result) {
                return result;
            }
        }
    }

    /// Queues a transcription, for [`step`](Self::step) to advance together with others.
    ///
    /// # Errors
    /// If the model does not have the language or task, or a setting is invalid.
    pub fn submit(&mut self, audio: &Audio, options: &TranscribeOptions) -> Result<RequestId> {
        let features = self.processor.preprocess(audio)?;
        let has_timestamps = features.shape()[1] > self.processor.window_frame_count()
            || options.has_timestamps.or(self.tokens.defaults.has_timestamps).unwrap_or(false);
        let template = Request {
            config: self.config.clone(),
            prompt_choices: self.tokens.create_prompt_choices(options, has_timestamps)?,
            timestamp_rules: has_timestamps.then_some(self.tokens.timestamp_rules),
            ..Request::default()
        };
        self.submit_window(Job {
            id: None,
            template,
            features,
            frame_count: (audio.seconds() / self.processor.frame_seconds()) as usize,
            window_start: 0,
            window_tokens: Vec::new(),
            transcript: Transcript::default(),
        })
    }

    /// Starts the queued windows that fit in the batch, and generates one token for each.
    ///
    /// # Errors
    /// If the device fails. The failure of a single request is reported in its event instead.
    pub fn step(&mut self) -> Result<Vec<TranscriptEvent>> {
        self.advance_jobs()?;
        Ok(std::mem::take(&mut self.events))
    }

    /// Removes a request, which gets no further events. An unknown or finished one is ignored.
    pub fn cancel(&mut self, request: RequestId) {
        for (window, _) in self.jobs.extract_if(.., |_, job| job.id == Some(request)) {
            self.engine.cancel(window);
        }
        self.events.retain(|event| event.request != request);
    }

    /// Returns whether every request has had its last event.
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty() && self.events.is_empty()
    }

    fn submit_window(&mut self, mut job: Job) -> Result<RequestId> {
        let (shape, window_len) = (job.features.shape(), self.processor.window_frame_count());
        let len = window_len.min(shape[1] - job.window_start);
        let mut window = Tensor::zeros(DType::F32, [shape[0], window_len])?;
        window.view_mut()?.narrow(1, 0, len)?.assign(&job.features.narrow(
            1,
            job.window_start,
            len,
        )?)?;
        let encoder_input = Some(EncoderInput::Features(window));
        let window_id = self.engine.submit(Request { encoder_input, ..job.template.clone() })?;
        job.id.get_or_insert(window_id);
        self.jobs.insert(window_id, job);
        Ok(window_id)
    }

    fn advance_jobs(&mut self) -> Result<()> {
        for TokenEvent { request: window_id, tokens, finish, .. } in self.engine.step()? {
            self.jobs.entry(window_id).and_modify(|job| job.window_tokens.extend(tokens));
            let Some(finish) = finish else { continue };
            let Some(job) = self.jobs.remove(&window_id) else { continue };
            let request = job.id.unwrap_or(window_id);
            let processed_seconds = job.window_start as f64 * self.processor.frame_seconds();
            let event =
                finish.map_err(Into::into).and_then(|x| self.finish_window(request, job, x));
            self.events.push(event.unwrap_or_else(|error| TranscriptEvent {
                request,
                segments: Vec::new(),
                processed_seconds,
                result: Some(Err(error)),
            }));
        }
        Ok(())
    }

    /// Converts a window's tokens to segments, and submits the next window if audio remains.
    fn finish_window(
        &mut self,
        request: RequestId,
        mut job: Job,
        reason: FinishReason,
    ) -> Result<TranscriptEvent> {
        let mut tokens = std::mem::take(&mut job.window_tokens);
        if reason == FinishReason::EndOfSequence {
            tokens.pop();
        }
        // Later windows keep the language of the first.
        let choices = &mut job.template.prompt_choices;
        *choices =
            tokens.drain(..choices.len().min(tokens.len())).map(|token| vec![token]).collect();
        job.transcript.language =
            choices.first().and_then(|x| self.tokens.find_language_code(x[0]));

        let first_timestamp = self.tokens.timestamp_rules.no_timestamps_token_id + 1;
        let window_len =
            self.processor.window_frame_count().min(job.frame_count - job.window_start);
        let (runs, consumed_len) = match job.template.timestamp_rules {
            Some(_) => split_at_timestamps(&tokens, first_timestamp, window_len),
            None => (vec![(&tokens[..], [0, window_len])], window_len),
        };
        let to_seconds =
            |frame: usize| (job.window_start + frame) as f64 * self.processor.frame_seconds();
        let mut segments = Vec::new();
        for (run, frames) in runs {
            let tokens: Vec<_> =
                run.iter().copied().filter(|&token| token < first_timestamp).collect();
            let (text, [start_seconds, end_seconds]) =
                (self.tokenizer.decode(&tokens)?, frames.map(to_seconds));
            segments.push(Segment { start_seconds, end_seconds, text, tokens });
        }
        let processed_seconds = to_seconds(consumed_len.min(job.frame_count - job.window_start));
        job.transcript.segments.extend(segments.iter().cloned());
        job.window_start += consumed_len;
        let result = if job.window_start < job.frame_count {
            self.submit_window(job).map(|_| None)?
        } else {
            let text: String =
                job.transcript.segments.iter().map(|segment| &*segment.text).collect();
            Some(Ok(Transcript { text: text.trim().into(), ..job.transcript }))
        };
        Ok(TranscriptEvent { request, segments, processed_seconds, result })
    }
}

/// The tokens of a segment, and its first and last frame in the window.
type TimedRun<'a> = (&'a [u32], [usize; 2]);

/// Splits a window's tokens between adjacent timestamps. Also returns the number of frames that the
/// runs cover: a last segment that the window cuts off is left to the next window.
fn split_at_timestamps(
    tokens: &[u32],
    first_timestamp: u32,
    window_len: usize,
) -> (Vec<TimedRun<'_>>, usize) {
    let to_frame =
        |token: &u32| Some(token.checked_sub(first_timestamp)? as usize * FRAMES_PER_TIMESTAMP);
    let runs = tokens.chunk_by(|a, b| to_frame(a).is_none() || to_frame(b).is_none());
    let mut runs: Vec<TimedRun> = runs
        .map(|run| {
            let end = run[1..].iter().rev().find_map(to_frame);
            (run, [to_frame(&run[0]).unwrap_or(0), end.unwrap_or(window_len)])
        })
        .collect();
    let is_complete =
        matches!(tokens, [.., a, b] if to_frame(a).is_none() && to_frame(b).is_some());
    if is_complete || runs.len() < 2 {
        return (runs, window_len);
    }
    runs.pop();
    let consumed_len = runs.last().map_or(window_len, |(_, [_, end])| *end);
    (runs, consumed_len.max(1))
}
