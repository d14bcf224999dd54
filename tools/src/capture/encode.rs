//! `cepctl encode`: from the JSON of `decode` back to packets.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use rdma_cep::mad::roce::{Flow, PORT};
use rdma_cep::transport::Recorder;
use serde_json::{Map, Value as Json};

use super::from_json::{message, route};
use super::input::warn;
use crate::cli::EncodeArgs;
use crate::output;

type Object = Map<String, Json>;

const MAX_OBJECT: u64 = 1 << 20;

pub(crate) fn run(args: &EncodeArgs) -> anyhow::Result<()> {
    let input: Box<dyn Read> = match args.file.as_os_str() == "-" {
        true => Box::new(io::stdin()),
        false => Box::new(
            File::open(&args.file)
                .with_context(|| format!("cannot open {}", args.file.display()))?,
        ),
    };
    let mut input = BufReader::new(DecodeReaderBytesBuilder::new().strip_bom(true).build(input));
    let (mut output, mut pcap) = (BufWriter::new(io::stdout().lock()), Pcap::default());
    for number in 1u64.. {
        let which = || format!("object {number}");
        let Some(object) = next_object(&mut input).with_context(which)? else {
            ensure!(number > 1, "the input is empty: give the output of `cepctl decode --json`");
            break;
        };
        if object.get("message").is_some_and(|name| name == "SA") {
            warn(format_args!("object {number} is a path query, which is left out"));
        } else if let Some(path) = &args.pcap {
            pcap.write(path, &object).with_context(which)?;
        } else {
            writeln!(output, "{}", hex(&object).with_context(which)?)?;
        }
    }
    pcap.started.map(|(mut recorder, _)| recorder.flush()).transpose()?;
    Ok(output.flush()?)
}

/// It may span lines, as `jq` prints it.
fn next_object(input: &mut impl BufRead) -> anyhow::Result<Option<Object>> {
    let mut objects = serde_json::Deserializer::from_reader(input.take(MAX_OBJECT)).into_iter();
    objects.next().transpose().context("it is not a JSON object of under 1 MiB")
}

/// The IP packet, or the MAD alone if the object names no IP addresses.
fn hex(object: &Object) -> anyhow::Result<String> {
    let (mad, route) = (message(object)?, route(object)?);
    if !route.is_roce() || !object.contains_key("source") {
        return Ok(const_hex::encode(mad));
    }
    let [from, to] = [route.local_gid, route.remote_gid].map(|gid| SocketAddr::new(gid.ip(), PORT));
    Ok(const_hex::encode(Flow::new(from, to)?.packet(&mad, 0).as_bytes()))
}

/// A file whose link type is known only from its first message.
#[derive(Default)]
struct Pcap {
    /// Also whether it is of RoCE.
    started: Option<(Recorder<BufWriter<File>>, bool)>,
}

impl Pcap {
    fn write(&mut self, path: &Path, object: &Object) -> anyhow::Result<()> {
        let (mad, route) = (message(object)?, route(object)?);
        let start = if route.is_roce() { Recorder::new } else { Recorder::infiniband };
        let (recorder, is_roce) = match &mut self.started {
            Some(started) => started,
            None => self.started.insert((start(output::create(path)?)?, route.is_roce())),
        };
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
