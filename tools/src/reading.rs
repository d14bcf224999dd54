//! `cepctl decode`, `encode` and `explain`: the commands that read a file.

mod input;

use std::io::{self, BufWriter, IsTerminal, Write};

use anyhow::Context;
use rdma_cep::transport::OutputFile;
use rdma_cep_diagnose::decode::{Decoder, Format};
use rdma_cep_diagnose::explain::{self, Filter, Report, Stories};
use rdma_cep_diagnose::{capture, encode};

use self::input::{Input, Inputs, warn};
use crate::cli::{DecodeArgs, EncodeArgs, ExplainArgs, FilterArgs, Misuse};

pub(crate) fn decode(DecodeArgs { input: args, paths }: &DecodeArgs) -> anyhow::Result<()> {
    let inputs = Inputs::open(&args.files, None)?;
    // On a terminal, the messages themselves show the progress.
    let terminal = io::stdout().is_terminal();
    let eager = inputs.are_live() || terminal;
    let mut output = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let mut decoder = Decoder::new(match (args.json, paths) {
        (false, _) => Format::Text,
        (true, false) => Format::Json,
        (true, true) => Format::JsonWithPaths,
    });
    let mut write = |item: capture::Item<'_>| {
        decoder.write(&item, &mut output)?.into_iter().for_each(warn);
        if eager { output.flush() } else { Ok(()) }
    };
    let read = inputs.read(args.udp_port, !terminal, |files| {
        files.into_iter().map(|file| capture::read(file, args.udp_port, &mut write)).collect()
    });
    output.flush()?;
    read
}

pub(crate) fn encode(args: &EncodeArgs) -> anyhow::Result<()> {
    let input = Input::open(&args.file, args.pcap.as_deref())?.file;
    let Some(path) = &args.pcap else {
        return encode::to_hex(input, BufWriter::new(io::stdout().lock()), warn);
    };
    let (file, writer) = OutputFile::create(path)?;
    encode::to_pcap(input, writer, warn)?;
    Ok(file.keep()?)
}

pub(crate) fn explain(args: ExplainArgs) -> anyhow::Result<()> {
    let inputs = Inputs::open(&args.input.files, args.svg.as_deref())?.stopping_at_ctrl_c()?;
    let options =
        explain::Options { udp_port: args.input.udp_port, keeps_repeats: args.keep_repeats };
    let mut stories = Stories::default();
    let read = inputs.read(options.udp_port, true, |files| {
        let results;
        (stories, results) = explain::read(files, options);
        results
    });
    // A damaged file still has the stories before the damage.
    if stories.is_empty() && read.is_err() {
        return read;
    }
    let FilterArgs { host, port, service, outcome, finding, connection, limit } = args.filter;
    let filter = Filter { host, port, service, outcome, finding, connection, limit };
    let report = Report::new(&stories, &filter).map_err(|error| Misuse(error.to_string()))?;
    // The picture comes first, so that a reader who closes the pipe early still gets it.
    if let Some(path) = &args.svg {
        let (file, mut writer) = OutputFile::create(path)?;
        let written = report.write_svg(&mut writer).and_then(|()| writer.flush());
        written.with_context(|| format!("cannot write {}", path.display()))?;
        file.keep()?;
    }
    let mut output = BufWriter::new(io::stdout().lock());
    if args.input.json { report.write_json(&mut output) } else { report.write_text(&mut output) }?;
    output.flush()?;
    read
}
