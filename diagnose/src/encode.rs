//! From the JSON that [`decode`](crate::decode) writes back to packets.

pub(crate) mod from_json;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use rdma_cep::mad::roce::{Flow, PORT};
use rdma_cep::transport::Recorder;
use serde_json::{Map, Value as Json};

use self::from_json::{message, route};

type Object = Map<String, Json>;

const MAX_OBJECT: u64 = 1 << 20;

/// Writes each message of `input` as a line of hex. `warn` is told of each object that is left out.
pub fn to_hex(
    input: impl Read,
    mut output: impl Write,
    warn: impl FnMut(String),
) -> anyhow::Result<()> {
    for_each_message(input, warn, |object| Ok(writeln!(output, "{}", hex(object)?)?))?;
    Ok(output.flush()?)
}

/// The same, as a pcap file.
pub fn to_pcap(
    input: impl Read,
    output: impl Write,
    warn: impl FnMut(String),
) -> anyhow::Result<()> {
    let mut pcap = Pcap { output: Some(output), started: None };
    for_each_message(input, warn, |object| pcap.write(object))?;
    let (mut recorder, _) =
        pcap.started.context("the input has only path queries, and no CM message")?;
    Ok(recorder.flush()?)
}

fn for_each_message(
    input: impl Read,
    mut warn: impl FnMut(String),
    mut write: impl FnMut(&Object) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let input = BufReader::new(DecodeReaderBytesBuilder::new().strip_bom(true).build(input));
    let mut input = Counted { input, newlines: 0, is_in_array: false };
    for number in 1u64.. {
        let which = || format!("object {number}");
        let Some(object) = next_object(&mut input).with_context(which)? else {
            ensure!(number > 1, "the input is empty: give the output of `cepctl decode --json`");
            break;
        };
        if object.get("message").is_some_and(|name| name == "SA") {
            warn(format!("object {number} is a path query, which is left out"));
        } else {
            write(&object).with_context(which)?;
        }
    }
    Ok(())
}

/// Counts the lines that the parser has taken, which reads a byte at a time.
struct Counted<R> {
    input: R,
    newlines: usize,
    is_in_array: bool,
}

impl<R: BufRead> Counted<R> {
    /// Passes over what lies between objects: space, and the brackets and commas of an array of them.
    fn skip_to_object(&mut self) -> anyhow::Result<()> {
        loop {
            match (self.input.fill_buf()?.first(), self.is_in_array) {
                (Some(b'\n'), _) => self.newlines += 1,
                (Some(b' ' | b'\t' | b'\r'), _) | (Some(b','), true) => {}
                (Some(b'['), false) | (Some(b']'), true) => self.is_in_array ^= true,
                (None, true) => bail!("the input ends inside an array: it lacks its `]`"),
                _ => return Ok(()),
            }
            self.input.consume(1);
        }
    }
}

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(buffer)?;
        self.newlines += buffer[..len].iter().filter(|byte| **byte == b'\n').count();
        Ok(len)
    }
}

/// It may span lines, as `jq` prints it.
fn next_object(input: &mut Counted<impl BufRead>) -> anyhow::Result<Option<Object>> {
    input.skip_to_object()?;
    let lines_before = input.newlines;
    let mut objects = serde_json::Deserializer::from_reader(input.take(MAX_OBJECT)).into_iter();
    objects.next().transpose().map_err(|error| {
        // The parser counts from where it began.
        let (words, line) = (error.to_string(), lines_before + error.line().max(1));
        let why = words.split(" at line ").next().unwrap_or_default();
        anyhow!("it is not a JSON object of under 1 MiB: {why} at line {line}")
    })
}

/// The IP packet, or the MAD alone if the object names no IP addresses.
fn hex(object: &Object) -> anyhow::Result<String> {
    let (mad, route) = (message(object)?, route(object)?);
    if !route.is_roce() || !object.contains_key("source") {
        return Ok(const_hex::encode(mad));
    }
    Ok(const_hex::encode(Flow::along(&route, PORT, PORT)?.packet(&mad, 0).as_bytes()))
}

/// A file whose link type is known only from its first message.
struct Pcap<W: Write> {
    /// Until that message.
    output: Option<W>,
    /// From then on, with whether the file is of RoCE.
    started: Option<(Recorder<W>, bool)>,
}

impl<W: Write> Pcap<W> {
    fn write(&mut self, object: &Object) -> anyhow::Result<()> {
        let (mad, route) = (message(object)?, route(object)?);
        if let Some(output) = self.output.take() {
            let start = if route.is_roce() { Recorder::new } else { Recorder::infiniband };
            self.started = Some((start(output)?, route.is_roce()));
        }
        let (recorder, is_roce) =
            self.started.as_mut().expect("a failure to start ends the encoding");
        ensure!(*is_roce == route.is_roce(), "one file cannot have both LIDs and IP addresses");
        // The file has whole microseconds, and the half rounds to the nearest.
        let seconds = object.get("time").and_then(Json::as_f64).unwrap_or_default() + 5e-7;
        let time = Duration::try_from_secs_f64(seconds)
            .ok()
            .and_then(|since| SystemTime::UNIX_EPOCH.checked_add(since))
            .context("time must be in seconds since 1970")?;
        Ok(recorder.sent(time, &route, &mad)?)
    }
}
