//! Reading one capture or several, in the order of their times.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, Cursor, Read};

use super::clocks::{Nanos, Sample, duration};
use super::stories::Stories;
use super::twins::Twins;
use crate::capture::{Capture, CaptureError, Summary};

/// So much of the files' starts is read twice, to compare their clocks.
const SAMPLED_BYTES: u64 = 32 << 20;
const SAMPLED_FRAMES: u64 = 200_000;

/// How to read captures.
#[derive(Debug, Clone, Copy)]
pub struct Options {
    /// The UDP port that carries RoCEv2.
    pub udp_port: u16,
    /// Whether a packet that comes twice in one file was sent twice, however soon that is.
    pub keeps_repeats: bool,
}

enum File<'a> {
    /// Opening it takes memory, so it waits for the time of its first packet.
    Waiting(Box<dyn Read + 'a>),
    Open(Box<Capture<'a>>),
    Done(Result<Summary, CaptureError>),
}

/// Gives an error again, after the bytes that came before it.
struct Failed(Option<io::Error>);

impl Read for Failed {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().map_or(Ok(0), Err)
    }
}

/// Reads the parts of a ring buffer, the captures of two ends, or both. Frames are numbered in the
/// order of their times. It also gives what became of each input.
pub fn read<'a>(
    inputs: Vec<impl Read + 'a>,
    Options { udp_port, keeps_repeats }: Options,
) -> (Stories, Vec<Result<Summary, CaptureError>>) {
    let share = inputs.len().max(1) as u64;
    let sampled = |mut input: Box<dyn Read + 'a>| {
        let mut start = Vec::new();
        let result = (&mut input).take(SAMPLED_BYTES / share).read_to_end(&mut start);
        let sample = Sample::of(&start[..], SAMPLED_FRAMES / share, udp_port);
        // A terminal would be read again after its end.
        let has_ended = (start.len() as u64) < SAMPLED_BYTES / share;
        let rest = if has_ended { Box::new(Failed(result.err())) } else { input };
        (sample, File::Waiting(Box::new(Cursor::new(start).chain(rest))))
    };
    let (samples, mut files): (Vec<_>, Vec<_>) =
        inputs.into_iter().map(|it| sampled(Box::new(it))).unzip();
    let leads = leads_of(&samples);
    let twins = match samples.as_slice() {
        [only] => only.doubling().filter(|_| !keeps_repeats).map(|it| Twins::new(Some(it))),
        _ => leads.iter().any(Option::is_some).then(|| Twins::new(None)),
    };
    let mut stories = Stories::new(
        twins,
        leads.iter().flatten().copied().max_by_key(|it| it.abs()),
        keeps_repeats,
    );

    let lead = |index: usize| leads[index].unwrap_or(0);
    let start = |(index, sample): (usize, &Sample)| {
        Reverse((sample.span.as_ref().map_or(0, |span| span.start() - lead(index)), index))
    };
    let (mut queue, mut frames): (BinaryHeap<_>, _) =
        (samples.iter().enumerate().map(start).collect(), 0);
    drop(samples);
    while let Some(Reverse((_, index))) = queue.pop() {
        let until = queue.peek().map_or(Nanos::MAX, |Reverse((time, _))| *time);
        let next = files[index].read_until(
            until.saturating_add(lead(index)),
            udp_port,
            &mut frames,
            &mut |mut item| {
                item.time = item.time.map(|time| duration(time.as_nanos() as Nanos - lead(index)));
                stories.take(index, &item);
                Ok(())
            },
        );
        queue.extend(next.map(|time| Reverse((time - lead(index), index))));
    }
    stories.finish();
    let done = |file| if let File::Done(result) = file { Some(result) } else { None };
    let mut results: Vec<_> = files.into_iter().filter_map(done).collect();
    results.iter_mut().flatten().for_each(|summary| summary.has_companion = stories.messages > 0);
    (stories, results)
}

/// How far each file's clock is ahead of the first that has the same packets, if one has.
fn leads_of(samples: &[Sample]) -> Vec<Option<Nanos>> {
    let mut leads: Vec<Option<Nanos>> = Vec::new();
    for sample in samples {
        let through = |(earlier, lead): (&Sample, &Option<Nanos>)| {
            Some(earlier.lead_of(sample)? + lead.unwrap_or(0))
        };
        leads.push(samples.iter().zip(&leads).find_map(through));
    }
    leads
}

impl File<'_> {
    /// Gives `sink` the frames up to the time `until`, numbered on from `frames`. It gives the time of the next.
    fn read_until(
        &mut self,
        until: Nanos,
        udp_port: u16,
        frames: &mut u64,
        sink: &mut crate::capture::Sink<'_>,
    ) -> Option<Nanos> {
        let opened = match std::mem::replace(self, Self::Done(Ok(Summary::default()))) {
            Self::Waiting(input) => Capture::open(input, udp_port).map(Box::new),
            Self::Open(capture) => Ok(capture),
            Self::Done(_) => unreachable!("a file that is done has no place in the queue"),
        };
        let mut next = None;
        let result = opened.and_then(|mut capture| {
            let of_others = frames.saturating_sub(capture.summary.frames);
            let time = |capture: &Capture<'_>| capture.next_time().map(|it| it.as_nanos() as Nanos);
            while time(&capture).is_some_and(|time| time <= until) {
                let advanced = capture.advance(&mut |mut item| {
                    item.number += of_others;
                    sink(item)
                });
                *frames = of_others + capture.summary.frames;
                advanced?;
            }
            next = time(&capture);
            Ok(capture)
        });
        *self = match result {
            Ok(capture) if next.is_some() => Self::Open(capture),
            result => Self::Done(result.map(|capture| capture.summary)),
        };
        next
    }
}
