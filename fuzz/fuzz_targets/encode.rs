//! `cepctl encode` takes any JSON, or says what is wrong with it.
#![no_main]

use rdma_cep_diagnose::encode;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(error) = encode::to_pcap(bytes, std::io::sink(), drop) {
        assert!(!error.to_string().contains(char::is_control), "{error:?}");
    }
});
