//! `decode` and `explain` end on any input, with items or an error.
#![no_main]

use std::io::sink;

use rdma_cep_diagnose::capture;
use rdma_cep_diagnose::decode::{Decoder, Format};
use rdma_cep_diagnose::explain::{self, Filter, Options, Report};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut last, mut decoder) = (0, Decoder::new(Format::Text));
    let result = capture::read(bytes, 4791, &mut |item| {
        assert!(item.number > std::mem::replace(&mut last, item.number));
        decoder.write(&item, &mut sink()).map(drop)
    });
    if let Err(error) = result {
        assert!(!error.to_string().contains(char::is_control), "{error:?}");
    }
    // Twice the same file stands for the two ends.
    let files = vec![bytes; 1 + bytes.len() % 2];
    let (stories, _) = explain::read(files, Options { udp_port: 4791, keeps_repeats: false });
    Report::new(&stories, &Filter::default()).unwrap().write_text(&mut sink()).unwrap();
});
