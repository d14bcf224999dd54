//! Any bytes either parse, and can then be read and shown, or give an error.
#![no_main]

use rdma_mad::sa::SaMad;
use rdma_mad::{IpCmHeader, Mad, Rej};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match Mad::parse(bytes) {
    Ok(mad) => {
        assert_eq!(mad.as_bytes(), bytes);
        assert!(bytes.ends_with(mad.pdata()) && format!("{mad:?}").is_ascii());
        mad.message().for_each_field(|_, value| assert!(value.to_string().is_ascii()));
        let _ = (mad.ece(), mad.get().and_then(Rej::redirect));
        let _ = IpCmHeader::parse(mad.pdata())
            .map(|(header, _)| (header.source(), header.destination()));
    }
    Err(error) => {
        assert!(!error.to_string().is_empty());
        if let Some(mad) = SaMad::parse(bytes) {
            assert!(mad.as_bytes() == bytes && format!("{mad:?}").is_ascii());
            let _ =
                mad.path_record().map(|record| (record.path(), record.packet_life().duration()));
        }
    }
});
